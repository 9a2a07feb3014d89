package sim

import "math"

// infinity is the time of an event that a hang prevents. It propagates through max
// and addition like any other time, without overflow.
const infinity = 1 << 60

const (
	// launchLatency is the time from a launch to its work on an idle device.
	launchLatency = 6_000
	// kernelGap separates queued work.
	kernelGap = 1_500
	// rankSpread is the largest relative difference between two healthy devices, or hosts.
	rankSpread = 0.02
	// expertSpread is the largest relative variation of the tokens routed to a rank.
	expertSpread = 0.2
	// compileSteps is the length of step 0's compilation, in steps.
	compileSteps = 6
)

// opTiming holds one rank's times for one op, in nanoseconds since the job's start.
// A host-only op has only start and end.
type opTiming struct {
	issue, launch, launched int64 // on the host
	start, end              int64
}

// rankState is the state of one rank.
type rankState struct {
	rank   int
	stage  *stage
	groups [axisCount]*group
	// deviceSpeed and hostSpeed are its constant factors on time.
	deviceSpeed, hostSpeed float64

	// host, compute and streamEnds are when the thread and each stream are next free.
	host, compute int64
	streamEnds    [axisCount]int64
	// queue is a ring of the end times of the newest launches.
	queue     []int64
	queueHead int

	// The rest describes the current step.
	faultEffect
	random      splitMix
	stepStart   int64
	pauseStart  int64
	expertShare float64
	// hostDelay precedes the op at hostDelayIndex.
	hostDelay      int64
	hostDelayIndex int
	// lengths holds each microbatch's relative sequence length.
	lengths []float64
	timings []opTiming
}

// stage holds the ranks that run one program, which advance in lockstep.
type stage struct {
	index                   int
	ranks                   []rankState
	ops                     []op
	trainOps, evaluationOps []op
	// opIndex is the next op. waiting is set once the ranks have issued it.
	opIndex int
	waiting bool
}

// simulator computes the times of a job step by step. An op depends only on ops that
// precede it in some program, so running the programs visits the ops in topological
// order, without an event queue.
type simulator struct {
	*Job
	ranks  []rankState
	stages []stage
	// ring points to the stages in order, and then to the first again.
	ring   []*stage
	groups []*group
	// linkFactors holds each slowed group's factor in the current step.
	linkFactors map[*group]float64
	// costNanos and dispatchNanos are the nanoseconds of one op.cost and of one launch.
	costNanos, dispatchNanos float64
	// stepCount counts the steps that these processes have run.
	stepCount int
}

func newSimulator(j *Job, start int64) *simulator {
	sim := &simulator{
		Job: j, ranks: make([]rankState, j.Ranks()), stages: make([]stage, j.PP),
		linkFactors: map[*group]float64{},
	}
	byRank, all := j.buildGroups()
	sim.groups = all
	perStage := j.TP * j.DP
	for i := range sim.stages {
		sim.stages[i] = stage{
			index: i, ranks: sim.ranks[i*perStage : (i+1)*perStage],
			trainOps: j.buildProgram(i, false), evaluationOps: j.buildProgram(i, true),
		}
	}
	for i := range j.PP + 1 {
		sim.ring = append(sim.ring, &sim.stages[i%j.PP])
	}
	sim.calibrate()
	for rank := range sim.ranks {
		random := newRandom(j.Seed, rankSeed, rank)
		s := &sim.stages[rank/perStage]
		sim.ranks[rank] = rankState{
			rank: rank, stage: s, groups: byRank[rank], host: start,
			deviceSpeed: 1 + rankSpread*random.uniform(), hostSpeed: 1 + rankSpread*random.uniform(),
			queue:   make([]int64, sim.queueDepth(s)),
			lengths: make([]float64, evaluationPasses*j.Microbatches+1),
		}
	}
	return sim
}

// calibrate scales costs so that a healthy step takes about StepTime.
func (sim *simulator) calibrate() {
	ops := sim.stages[sim.PP-1].trainOps
	var kernels, exposed float64
	for _, o := range ops {
		switch {
		case o.axis == noAxis:
			kernels += o.cost
		case !o.async:
			exposed += o.cost * sim.CommLoad
		}
	}
	bubble := float64(sim.Chunks*sim.Microbatches+sim.PP-1) / float64(sim.Chunks*sim.Microbatches)
	sim.costNanos = float64(sim.StepTime) / (1.04 * bubble * (kernels + exposed))
	sim.dispatchNanos = sim.HostLoad * kernels * sim.costNanos / float64(len(ops))
}

// queueDepth keeps the proportion of real jobs, whose steps have thousands of
// launches: the queue holds from half a step to a step and a half.
func (sim *simulator) queueDepth(s *stage) int {
	random := newRandom(sim.Seed, rankSeed)
	return int(float64(len(s.trainOps)) * (0.5 + random.uniform()))
}

// simulateStep runs one step on all ranks.
func (sim *simulator) simulateStep(step int) {
	sim.prepareStep(step)
	for moved := true; moved; {
		moved = false
		for i := range sim.stages {
			for s := &sim.stages[i]; s.opIndex < len(s.ops) && !s.waiting; moved = true {
				sim.runToComm(s)
			}
		}
	}
	sim.stepCount++
}

// stepEnd returns when the last device and host ended the current step.
func (sim *simulator) stepEnd() int64 {
	var end int64
	for i := range sim.ranks {
		end = max(end, sim.ranks[i].host, sim.ranks[i].compute)
	}
	return end
}

func (sim *simulator) prepareStep(step int) {
	evaluate := sim.hasFault(Evaluation, step)
	for i := range sim.stages {
		s := &sim.stages[i]
		s.opIndex, s.ops = 0, s.trainOps
		if evaluate {
			s.ops = s.evaluationOps
		}
	}
	clear(sim.linkFactors)
	for i := range sim.Faults {
		if f := &sim.Faults[i]; f.Kind == SlowLink && f.isActive(step) {
			for _, g := range sim.groups {
				if f.slowsGroup(g) {
					sim.linkFactors[g] = f.factorAt(step)
				}
			}
		}
	}
	for i := range sim.ranks {
		sim.prepareRank(&sim.ranks[i], step)
	}
}

func (sim *simulator) prepareRank(state *rankState, step int) {
	ops := len(state.stage.ops)
	if cap(state.timings) < ops {
		state.timings = make([]opTiming, ops)
	}
	state.timings = state.timings[:ops]
	state.stepStart = state.host
	state.random = newRandom(sim.Seed, stepSeed, state.rank, step)
	state.faultEffect = sim.computeFaultEffect(state.rank, step, ops-2)
	state.device *= state.deviceSpeed * (1 + 0.1*sim.Jitter*state.random.signed())
	state.dispatch *= state.hostSpeed
	if sim.stepCount < 3 { // caches and allocators warm up, differently on each rank
		state.device *= 1 + 0.1*state.random.uniform()/float64(1+3*sim.stepCount)
	}
	state.hostDelay, state.hostDelayIndex = sim.drawHostDelay(state.rank, step, ops)
	state.expertShare = 1 + expertSpread*state.random.signed()
	// A replica's tensor-parallel ranks and stages all see the same batch.
	batches := newRandom(sim.Seed, batchSeed, state.rank/sim.TP%sim.DP, step)
	state.lengths[0] = 1
	for i := 1; i < len(state.lengths); i++ {
		state.lengths[i] = 1 + sim.Uneven*batches.signed()
	}
}

// drawHostDelay returns a delay with mean HostNoise from a Lomax distribution of
// shape 2, as preemption causes, and the index of the op that it precedes.
func (sim *simulator) drawHostDelay(rank, step, opCount int) (delay int64, index int) {
	random := newRandom(sim.Seed, hostDelaySeed, rank, step)
	share := min(sim.HostNoise*(1/math.Sqrt(1-random.uniform())-1), 1)
	return int64(share * float64(sim.StepTime)), random.intN(opCount)
}

// runToComm advances a stage through its next communication, or leaves it waiting there.
func (sim *simulator) runToComm(s *stage) {
	last := s.opIndex
	for last < len(s.ops)-1 && s.ops[last].axis == noAxis {
		last++
	}
	for i := range s.ranks {
		for index := s.opIndex; index <= last; index++ {
			sim.issueOp(&s.ranks[i], index)
		}
	}
	s.opIndex = last
	participants := sim.ring[s.index : s.index+1]
	switch s.ops[last].axis {
	case noAxis:
		s.opIndex++
		return
	case upstream:
		previous := (s.index + sim.PP - 1) % sim.PP
		participants = sim.ring[previous : previous+2]
	case downstream:
		participants = sim.ring[s.index : s.index+2]
	case worldAxis:
		participants = sim.ring[:sim.PP]
	default: // the other groups lie within the stage
	}
	s.waiting = true
	sim.completeIfReady(participants, s.ops[last].axis)
}

// completeIfReady completes the communication on axis a if all these stages wait at it.
func (sim *simulator) completeIfReady(stages []*stage, a axis) {
	first, rest := a, a
	if a == upstream || a == downstream {
		first, rest = downstream, upstream
	}
	for i, expectedAxis := 0, first; i < len(stages); i, expectedAxis = i+1, rest {
		if s := stages[i]; !s.waiting || s.ops[s.opIndex].axis != expectedAxis {
			return
		}
	}
	for i := range stages[0].ranks {
		if w := &stages[0].ranks[i]; w.groups[first].members[0] == w.rank {
			sim.completeTransfer(w.groups[first], w)
		}
	}
	for i := range stages {
		stages[i].waiting = false
		stages[i].opIndex++
	}
}

// completeTransfer ends the operation at which g's members wait, on all of them together.
func (sim *simulator) completeTransfer(g *group, first *rankState) {
	o := &first.stage.ops[first.stage.opIndex]
	var arrived int64
	var load float64
	for _, rank := range g.members {
		w := &sim.ranks[rank]
		arrived = max(arrived, w.timings[w.stage.opIndex].start)
		load = max(load, w.messageScale(o))
	}
	length := o.cost * sim.costNanos * sim.CommLoad * load * g.speed * (1 + 2*sim.Jitter*first.random.signed())
	if factor, slow := sim.linkFactors[g]; slow {
		length *= factor
	}
	for _, rank := range g.members {
		w := &sim.ranks[rank]
		own := &w.stage.ops[w.stage.opIndex]
		end := arrived + int64(length) + int64(w.random.intN(3_000))
		w.timings[w.stage.opIndex].end = end
		w.streamEnds[own.axis] = end
		if !own.async {
			w.compute = end
		}
		w.enqueue(end)
	}
}

// messageScale returns the size of a rank's message, relative to the nominal size.
func (state *rankState) messageScale(o *op) float64 {
	if o.activity == allToAll {
		return state.expertShare
	}
	return 1
}

func (state *rankState) enqueue(end int64) {
	state.queue[state.queueHead] = end
	state.queueHead++
	if state.queueHead == len(state.queue) {
		state.queueHead = 0
	}
}

// issueOp runs an op on the host and starts it on the device. completeTransfer sets
// the end of a communication.
func (sim *simulator) issueOp(state *rankState, index int) {
	o, t := &state.stage.ops[index], &state.timings[index]
	if index == state.pauseIndex {
		state.pauseStart = state.host
		state.host = min(state.host+state.pause, infinity)
	}
	if index == state.hostDelayIndex {
		state.host += state.hostDelay
	}
	if !o.onDevice() {
		sim.runOnHost(state, o, t)
		return
	}
	if sim.stepCount == 0 && index == 1 {
		state.host += int64(compileSteps * float64(sim.StepTime) * (1 + 0.3*state.random.signed()))
	}
	cost := sim.dispatchNanos * state.dispatch * (1 + 0.3*state.random.signed())
	call := int64(min(cost/4, 9_000))
	t.issue = state.host
	t.launch = t.issue + int64(cost) - call
	t.launched = max(t.launch, state.queue[state.queueHead]) + call // a full queue blocks the call
	state.host = t.launched

	ready := max(state.compute, state.streamEnds[o.axis])
	if o.after != 0 {
		ready = max(ready, state.timings[o.after].end)
	}
	t.start = max(t.launched+launchLatency, ready+kernelGap)
	if o.axis != noAxis {
		return
	}
	work := o.cost * sim.costNanos * state.device * state.lengths[o.batch] * (1 + sim.Jitter*state.random.signed())
	switch o.activity {
	case attention:
		work *= state.attention * state.lengths[o.batch]
	case attentionGrad:
		work *= state.lengths[o.batch]
	case experts:
		work *= state.expertShare
	default: // linear in the sequence length
	}
	if overlap := float64(state.streamEnds[dataAxis] - t.start); overlap > 0 {
		work += min(overlap/(1+sim.Contention), work) * sim.Contention
	}
	t.end = t.start + int64(work)
	state.compute = t.end
	state.enqueue(t.end)
}

func (sim *simulator) runOnHost(state *rankState, o *op, t *opTiming) {
	t.start = state.host
	switch {
	case o.activity == loading:
		state.host += int64(0.012*float64(sim.StepTime)*(1+0.3*state.random.signed())) + state.loader
	case o.activity == synchronizing:
		state.host = max(state.host, state.compute) + 2*launchLatency
	case state.checkpoint > 0:
		state.host = max(state.host, state.compute) + state.checkpoint
	}
	t.end = state.host
}
