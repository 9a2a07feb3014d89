package advisor

import (
	"maps"
	"slices"
	"time"

	"monitord/internal/join"
	"monitord/internal/model"
	"monitord/internal/profile"
)

// measure is one quantity that is summed for each rank.
type measure int

const (
	computeTime measure = iota
	exposedCommTime
	overlapTime
	waitTime
	idleTime
	aicpuTime
	memoryTime
	// clockLoss is the compute time that the job's peak clock would have saved.
	clockLoss
	// retryTime is the retried collectives' part of communication, by their count.
	retryTime
	// smallPacketTime is the transit that larger packets would have saved.
	smallPacketTime
	loaderIdle
	gcIdle
	syncIdle
	compileIdle
	checkpointIdle
	dispatchIdle
	// transferTime is the wall time in which the rank's links carried data.
	transferTime
	// expertTime is the time in the kernels that expertTokens counts.
	expertTime
	// These two are not durations.
	expertTokens
	clockMHz
	measures
)

// list is a family of named times.
type list int

const (
	kernels list = iota
	aicpuKernels
	hostOperators
	idleCauses
	collectives
	shapedKernels
	lists
)

const (
	// maxNames bounds each list of a run. Summaries list the largest times first, so those are kept.
	maxNames = 256
	// maxRoutes bounds the routes of one rank.
	maxRoutes = 64
	// Earlier steps count as warm-up when one of the first warmUpSteps steps is faster by warmUpRatio.
	warmUpSteps = 4
	warmUpRatio = 1.5
)

// run aggregates one attempt of one feed.
type run struct {
	attempt int
	feed    profile.FeedInfo
	// peakClockMHz is the highest core clock of any rank.
	peakClockMHz int
	has          dataSet
	// frameCount counts frames, warm-up included; steps and duration exclude warm-up, and decay.
	frameCount      int
	steps, duration float64
	ranks           map[int]*rankSums
	names           [lists]nameTable
	groups          map[groupKey]*groupSums
}

type nameTable struct {
	index map[string]int
	names []string
}

// total is a sum over steps, with its largest term.
type total struct {
	sum, peak float64
	peakStep  int64
}

func (t *total) add(value float64, step int64, decay float64) {
	t.sum, t.peak = t.sum*decay+value, t.peak*decay
	if value > t.peak {
		t.peak, t.peakStep = value, step
	}
}

type rankSums struct {
	rank, stage int
	has         dataSet
	steps       float64
	totals      [measures]total
	named       [lists][]float32 // by the index of run.names
	routes      map[route]*traffic
	expertGroup string
	settings    map[string]string
	lastStep    int64
}

func newRun(f *join.Frame, frameCount int) *run {
	return &run{attempt: f.Attempt, feed: f.Feed.Info(), frameCount: frameCount, ranks: make(map[int]*rankSums), groups: make(map[groupKey]*groupSums)}
}

// meanStepTime is the mean step time.
func (r *run) meanStepTime() float64 { return r.duration / r.steps }

func (r *run) wasWarmingUp(next *join.Frame) bool {
	return r.frameCount < warmUpSteps && r.meanStepTime() > warmUpRatio*float64(next.Duration)
}

func (r *run) add(f *join.Frame, decay float64) {
	r.frameCount++
	for i := range f.Ranks {
		r.peakClockMHz = max(r.peakClockMHz, f.Ranks[i].PeakClockMHz)
	}
	r.steps, r.duration = r.steps*decay+1, r.duration*decay+float64(f.Duration)
	for _, s := range f.Ranks {
		if !s.IsComplete() {
			continue
		}
		sums := r.ranks[s.Rank]
		if sums == nil {
			sums = &rankSums{rank: s.Rank}
			r.ranks[s.Rank] = sums
		}
		sums.has |= detectData(s.StepSummary)
		r.has |= sums.has
		sums.stage, sums.steps = s.Stage, sums.steps*decay+1
		for m, value := range r.computeMeasures(&s) {
			sums.totals[m].add(float64(value), f.Step, decay)
		}
		for l, times := range [lists][]model.NameTime{s.Kernels, s.AICPU, s.HostOps, s.IdleIn, sumByOperation(s.Collectives), nameShapedKernels(s.ShapedKernels)} {
			sums.named[l] = r.names[l].add(sums.named[l], times, float32(decay))
		}
		sums.settings, sums.lastStep = s.Settings, f.Step
		sums.addLinks(s.Links, f.Step, decay)
	}
	r.addGroups(f, decay)
	if r.has&expertData != 0 {
		r.assignExpertGroups(f)
	}
}

func (r *run) computeMeasures(s *join.RankStep) [measures]time.Duration {
	m := [measures]time.Duration{
		computeTime: s.Compute, exposedCommTime: s.ExposedComm(), overlapTime: s.Overlap,
		idleTime: s.Idle(), memoryTime: s.MemoryCalls, smallPacketTime: estimateSmallPacketLoss(s.Links),
		expertTokens: time.Duration(s.ExpertTokens), clockMHz: time.Duration(s.ClockMHz),
	}
	if s.ExpertTokens > 0 {
		m[expertTime] = model.TimeOf(s.Kernels, "GroupedMatmul")
	}
	for _, link := range s.Links {
		m[transferTime] += link.Elapsed
	}
	if s.WaitKnown {
		m[waitTime] = s.Wait
	}
	for _, kernel := range s.AICPU {
		m[aicpuTime] += kernel.Time
	}
	if s.ClockMHz > 0 && s.ClockMHz < r.peakClockMHz {
		m[clockLoss] = scaleDuration(s.Compute, int64(r.peakClockMHz-s.ClockMHz), int64(r.peakClockMHz))
	}
	m[retryTime] = scaleDuration(s.Comm, int64(s.Retries), int64(max(s.Retries, len(s.Collectives))))
	for _, idle := range s.IdleIn {
		// Phase times cannot distinguish an idle device from one that works at the host's pace.
		if r.feed.PhasesOnly && slices.Contains(model.WorkPhases, idle.Name) {
			continue
		}
		if idleMeasure, ok := findIdleMeasure(idle.Name); ok {
			m[idleMeasure] += idle.Time
		}
	}
	return m
}

func scaleDuration(of time.Duration, some, all int64) time.Duration {
	return time.Duration(float64(of) * float64(some) / float64(max(all, 1)))
}

// findIdleMeasure reports false for idle time that another measure has, or that the host does not cause.
func findIdleMeasure(cause string) (measure, bool) {
	switch cause {
	case model.CauseLoader:
		return loaderIdle, true
	case model.CauseGC:
		return gcIdle, true
	case model.CauseSync:
		return syncIdle, true
	case model.CauseCompile:
		return compileIdle, true
	case model.CauseCheckpoint:
		return checkpointIdle, true
	case model.CauseMemory, model.CauseQueued, model.CauseEval:
		return 0, false
	}
	return dispatchIdle, true
}

func sumByOperation(colls model.Collectives) []model.NameTime {
	var sums [profile.SendRecv + 1]time.Duration
	for i := range colls {
		if op := int(colls[i].Op); op < len(sums) {
			sums[op] += colls[i].Duration
		}
	}
	var times []model.NameTime
	for op, sum := range sums {
		if sum > 0 {
			times = append(times, model.NameTime{Name: profile.Op(op).String(), Time: sum})
		}
	}
	return times
}

// add decays sums, adds times to them, and returns them.
func (t *nameTable) add(sums []float32, times []model.NameTime, decay float32) []float32 {
	for i := range sums {
		sums[i] *= decay
	}
	for _, named := range times {
		i, known := t.index[named.Name]
		if !known {
			if i = len(t.names); i >= maxNames {
				continue
			}
			if t.index == nil {
				t.index = make(map[string]int)
			}
			t.index[named.Name], t.names = i, append(t.names, named.Name)
		}
		for len(sums) <= i {
			sums = append(sums, 0)
		}
		sums[i] += float32(named.Time)
	}
	return sums
}

func (s *rankSums) mean(m measure) float64 { return s.totals[m].sum / s.steps }

// meanTimes returns a list's times per step, averaged over those of the ranks that have the list.
func (r *run) meanTimes(l list, ranks ...*rankSums) map[string]float64 {
	ranks = slices.DeleteFunc(slices.Clone(ranks), func(s *rankSums) bool { return len(s.named[l]) == 0 })
	means := make(map[string]float64)
	for _, s := range ranks {
		for i, sum := range s.named[l] {
			means[r.names[l].names[i]] += float64(sum) / s.steps / float64(len(ranks))
		}
	}
	return means
}

// sortedRanks lists, in ascending order, the ranks whose input had the data.
func (r *run) sortedRanks(required dataSet) []*rankSums {
	ranks := slices.SortedFunc(maps.Values(r.ranks), func(a, b *rankSums) int { return a.rank - b.rank })
	return slices.DeleteFunc(ranks, func(s *rankSums) bool { return !required.isMeasuredBy(s) })
}

// groupByStage returns sortedRanks, split by stage.
func (r *run) groupByStage(required dataSet) [][]*rankSums {
	ranks := r.sortedRanks(required)
	slices.SortStableFunc(ranks, func(a, b *rankSums) int { return a.stage - b.stage })
	var stages [][]*rankSums
	for i, s := range ranks {
		if i == 0 || s.stage != ranks[i-1].stage {
			stages = append(stages, nil)
		}
		stages[len(stages)-1] = append(stages[len(stages)-1], s)
	}
	return stages
}
