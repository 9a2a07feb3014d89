package sim

// An interleaved schedule advances in ticks. In each, a stage runs at most one
// forward and one backward pass of a chunk, and then exchanges their results with
// its neighbours. Microbatches pass through the chunks in rounds of PP.

// findPass returns the microbatch and the chunk's ordinal in a stage's slot. It reports false for an empty slot.
func (p *programBuilder) findPass(slot, batchCount int) (batch, ordinal int, ok bool) {
	batch = slot/(p.PP*p.Chunks)*p.PP + slot%p.PP
	return batch, slot / p.PP % p.Chunks, slot >= 0 && batch < batchCount
}

func (p *programBuilder) findForward(stage, tick, batchCount int) (batch, chunk int, ok bool) {
	return p.findPass(tick-stage, batchCount)
}

// findBackward starts with the last chunk of the last stage, in the tick of its first forward pass.
func (p *programBuilder) findBackward(stage, tick, batchCount int) (batch, chunk int, ok bool) {
	batch, ordinal, ok := p.findPass(tick-(p.PP*p.Chunks-1)-(p.PP-1-stage), batchCount)
	return batch, p.Chunks - 1 - ordinal, ok
}

// addInterleavedSchedule adds batchCount microbatches, with backward passes if isTraining.
func (p *programBuilder) addInterleavedSchedule(batchCount int, isTraining bool) {
	backwardCount := 0
	if isTraining {
		backwardCount = batchCount
	}
	for tick := range (batchCount + 3*p.PP) * p.Chunks {
		if batch, chunk, ok := p.findForward(p.stage, tick, batchCount); ok {
			p.chunk = chunk
			p.addForward(batch)
		}
		if batch, _, ok := p.findBackward(p.stage, tick, backwardCount); ok {
			p.addBackward(batch)
		}
		// All stages visit the hops in one order, which excludes a deadlock: even ones, then odd ones.
		for parity := range 2 {
			for hop := parity; hop < p.PP; hop += 2 {
				p.addHopTransfers(hop, tick, batchCount, backwardCount)
			}
		}
	}
}

// addHopTransfers adds this stage's part in a tick's transfers between stage hop and the next one.
func (p *programBuilder) addHopTransfers(hop, tick, forwardCount, backwardCount int) {
	next := (hop + 1) % p.PP
	if p.stage != hop && p.stage != next {
		return
	}
	direction, activationOp, gradientOp := downstream, send, recv
	if p.stage == next {
		direction, activationOp, gradientOp = upstream, recv, send
	}
	var kinds []activity
	if _, chunk, ok := p.findForward(hop, tick, forwardCount); ok && (next > 0 || chunk < p.Chunks-1) {
		kinds = append(kinds, activationOp)
	}
	if _, chunk, ok := p.findBackward(next, tick, backwardCount); ok && (next > 0 || chunk > 0) {
		kinds = append(kinds, gradientOp)
	}
	if len(kinds) > 0 {
		p.addExchange(direction, kinds...)
	}
}
