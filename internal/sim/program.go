package sim

// op is one operation that every rank of a stage runs in a step.
type op struct {
	activity activity
	// axis is set for communication.
	axis axis
	// async communication does not block the compute stream.
	async bool
	// after is the index of an async operation that must end first, or zero.
	after int
	// batch numbers the microbatch from one; zero for work outside them.
	batch int
	// cost is a kernel's or a transfer's time, in units of simulator.costNanos.
	cost float64
}

func (o *op) onDevice() bool { return o.activity < loading }

// Costs, in the units of op.cost.
const (
	layerCost     = 30 // one layer's kernels, forward and backward
	optimizerCost = 2  // per layer
	tensorCost    = 0.8
	expertCost    = 0.9
	pipelineCost  = 0.6
	gradientCost  = 4 // per layer
	scalarCost    = 0.03
	jobWideCost   = 0.3
)

// evaluationPasses is the length of an evaluation, in multiples of a step's microbatches.
const evaluationPasses = 6

// programBuilder builds the operations of one stage.
type programBuilder struct {
	*Job
	stage int
	ops   []op
	batch int
	// chunk is the model chunk that passes are added for.
	chunk int
	// await is the async operation that the next kernel needs, and reduced the
	// newest reduction of gradients.
	await, reduced int
}

func (j *Job) buildProgram(stage int, evaluate bool) []op {
	p := &programBuilder{Job: j, stage: stage}
	p.ops = append(p.ops, op{activity: loading})
	if j.Chunks > 1 {
		p.addInterleavedSchedule(j.Microbatches, true)
	} else {
		p.addSchedule()
	}
	p.addOptimizerStep()
	if evaluate {
		p.addEvaluation()
	}
	if !j.RunAhead {
		p.ops = append(p.ops, op{activity: synchronizing})
	}
	return append(p.ops, op{activity: saving})
}

func (p *programBuilder) addEvaluation() {
	if p.Chunks > 1 {
		p.addInterleavedSchedule(evaluationPasses*p.Microbatches, false)
	} else {
		for batch := range evaluationPasses * p.Microbatches {
			p.addExchange(upstream, recv)
			p.addForward(batch)
			p.addExchange(downstream, send)
		}
	}
	p.addComm(allReduce, worldAxis, scalarCost)
}

// addSchedule adds the microbatches. GPipe is 1F1B with only the warm-up phase.
func (p *programBuilder) addSchedule() {
	warmup := min(p.PP-p.stage-1, p.Microbatches)
	if p.GPipe {
		warmup = p.Microbatches
	}
	steady := p.Microbatches - warmup
	for batch := range warmup {
		p.addExchange(upstream, recv)
		p.addForward(batch)
		p.addExchange(downstream, send)
	}
	if steady > 0 {
		p.addExchange(upstream, recv)
	}
	for batch := range steady {
		p.addForward(warmup + batch)
		p.addExchange(downstream, send, recv)
		p.addBackward(batch)
		if batch < steady-1 {
			p.addExchange(upstream, recv, send)
		} else {
			p.addExchange(upstream, send)
		}
	}
	for batch := steady; batch < p.Microbatches; batch++ {
		p.addExchange(downstream, recv)
		p.addBackward(batch)
		p.addExchange(upstream, send)
	}
}

func (p *programBuilder) addForward(batch int) {
	p.batch = batch + 1
	if p.stage == 0 && p.chunk == 0 {
		p.addKernel(embedding, 0.2)
	}
	p.addLayers(func() {
		p.addKernel(norm, 0.3)
		p.addKernel(projection, 2.4)
		p.addKernel(attention, 2.8)
		p.addComm(allReduce, tensorAxis, tensorCost)
		p.addFeedForward(feedForward, 4)
		p.addKernel(activation, 0.5)
	})
	if p.stage == p.PP-1 && p.chunk == p.Chunks-1 {
		p.addKernel(head, 0.5+p.HeavyStage*layerCost*float64(p.Chunks*p.Layers))
		p.addKernel(loss, 0.3)
	}
}

func (p *programBuilder) addBackward(batch int) {
	p.batch = batch + 1
	p.addLayers(func() {
		p.addKernel(activationGrad, 0.8)
		p.addFeedForward(feedForwardGrad, 8)
		p.addKernel(attentionGrad, 6)
		p.addKernel(projectionGrad, 4.6)
		p.addComm(allReduce, tensorAxis, tensorCost)
		p.addKernel(normGrad, 0.6)
		switch {
		case p.Reduction == Sharded:
			p.reduced = p.addAsyncComm(reduceScatter, gradientCost/2)
		case p.Reduction == Overlapped && batch == p.Microbatches-1:
			p.reduced = p.addAsyncComm(allReduce, gradientCost)
		}
	})
}

// addLayers calls layer once per layer of a chunk, and prefetches sharded weights one layer ahead.
func (p *programBuilder) addLayers(layer func()) {
	fetch := func() int {
		if p.Reduction != Sharded {
			return 0
		}
		return p.addAsyncComm(allGather, gradientCost/2)
	}
	next := fetch()
	for i := range p.Layers {
		p.await = next
		if i < p.Layers-1 {
			next = fetch()
		}
		layer()
	}
}

// addFeedForward adds a layer's feed-forward block, half of which runs in experts if there are any.
func (p *programBuilder) addFeedForward(kind activity, cost float64) {
	if !p.Experts {
		p.addKernel(kind, cost)
		return
	}
	p.addKernel(kind, cost/2)
	p.addComm(allToAll, expertAxis, expertCost)
	p.addKernel(experts, cost/2)
	p.addComm(allToAll, expertAxis, expertCost)
}

func (p *programBuilder) addOptimizerStep() {
	p.batch = 0
	if p.Reduction == AfterBackward {
		for range p.Chunks * p.Layers {
			p.addComm(allReduce, dataAxis, gradientCost)
		}
	}
	p.await = p.reduced
	p.addKernel(norm, 0.2)
	if p.JobWideReduction {
		p.addComm(allReduce, worldAxis, jobWideCost)
	}
	p.addComm(allReduce, worldAxis, scalarCost)
	p.addKernel(optimizer, optimizerCost*float64(p.Chunks*p.Layers))
}

func (p *programBuilder) addKernel(kind activity, cost float64) {
	p.ops = append(p.ops, op{activity: kind, cost: cost, batch: p.batch, after: p.await})
	p.await = 0
}

// addComm adds an operation, if the stage has a group on that axis, and reports whether it did.
func (p *programBuilder) addComm(kind activity, a axis, cost float64) bool {
	has := [axisCount]bool{
		tensorAxis: p.TP > 1, dataAxis: p.DP > 1, expertAxis: p.DP > 1,
		worldAxis: p.Ranks() > 1,
		upstream:  p.stage > 0 || p.Chunks > 1, downstream: p.stage < p.PP-1 || p.Chunks > 1,
	}
	if has[a] {
		p.ops = append(p.ops, op{activity: kind, axis: a, cost: cost, batch: p.batch})
	}
	return has[a]
}

// addAsyncComm adds an asynchronous data-parallel collective, and returns its index or zero.
func (p *programBuilder) addAsyncComm(kind activity, cost float64) int {
	if !p.addComm(kind, dataAxis, cost) {
		return 0
	}
	p.ops[len(p.ops)-1].async = true
	return len(p.ops) - 1
}

// addExchange adds sends and receives. Each matches its counterpart in the adjacent
// stage's program, so both list activations before gradients.
func (p *programBuilder) addExchange(a axis, kinds ...activity) {
	if p.BatchedSends {
		kinds = []activity{sendRecv}
	}
	for _, kind := range kinds {
		p.addComm(kind, a, pipelineCost)
	}
}
