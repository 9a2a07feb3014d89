package slowrank

import (
	"cmp"
	"math"
	"slices"

	"monitord/detect"
	"monitord/detect/changepoint"
	"monitord/detect/diagnosis"
	"monitord/internal/join"
	"monitord/internal/model"
)

// timeBreakdown holds a rank's times in one step.
type timeBreakdown struct {
	Self    float64 `cbor:"Own"`
	Compute float64 `cbor:"Compute"`
	Comm    float64 `cbor:"Comm"`
	// Host is the time in dispatch and in the loader.
	Host float64 `cbor:"Host"`
	// LoaderIdle is the part of Self that is idle time in the loader.
	LoaderIdle float64 `cbor:"LoaderIdle,omitempty"`
	// Overlap is the part of Compute that runs beside communication.
	Overlap float64 `cbor:"Overlap,omitempty"`
}

func (o *observation) breakdown() timeBreakdown {
	return timeBreakdown{
		Self: o.Self, Compute: float64(o.Compute), Comm: float64(o.Comm), Host: float64(o.Dispatch + o.Loader),
		LoaderIdle: float64(model.TimeOf(o.IdleIn, model.CauseLoader)), Overlap: float64(o.Overlap),
	}
}

// rankState is the Detector's state from a rank's earlier steps.
type rankState struct {
	Change changepoint.Detector `cbor:"Trend"`
	// IncidentKey is the key of the alert that names the rank, or empty.
	IncidentKey string `cbor:"Incident,omitempty"`
	// Pending accumulates the elevated steps before a detection, so that the cause rests on all of them.
	Pending *diagnosis.Diagnosis `cbor:"Pending,omitempty"`
	// OutlierCounts counts the rank's transient outliers by class, and Class is that of its latest excess.
	OutlierCounts [changepoint.ClassCount]int `cbor:"Strays"`
	Class         changepoint.Class           `cbor:"Cause"`

	// The previous step's self time, relative excess over the peer, and kernel count.
	LastSelf        float64                            `cbor:"Own"`
	LastOffset      float64                            `cbor:"Offset"`
	LastKernelCount int                                `cbor:"Kernels"`
	SelfNoise       changepoint.Noise                  `cbor:"OwnNoise"`
	OffsetNoise     changepoint.Noise                  `cbor:"OffsetNoise"`
	ClassNoise      [changepoint.ClassCount]classNoise `cbor:"ClassNoise"`
	// HadBarrier is set if the previous step had a barrier.
	HadBarrier bool `cbor:"HadBarrier,omitempty"`

	// Baseline and BaselineOffset are running means over HealthySteps steps.
	Baseline       timeBreakdown `cbor:"Usual"`
	BaselineOffset float64       `cbor:"Level"`
	HealthySteps   int           `cbor:"Healthy"`
	// InitialSteps holds the healthy steps until there are baselineSteps of them.
	InitialSteps []timeBreakdown `cbor:"Early,omitempty"`
	// HasLostRecords is set if one of those steps lacked a record.
	HasLostRecords bool `cbor:"HasLostRecords,omitempty"`

	// CollectiveCount is the expected number of collectives in a step. FewerSteps
	// counts the steps in a row with fewer, and FewerCount is the most in any of them.
	CollectiveCount int `cbor:"Colls"`
	FewerCount      int `cbor:"FewerColls"`
	FewerSteps      int `cbor:"Fewer"`

	ShortRun shortRunStats `cbor:"Hint"`
	collectiveRankState
}

func (d *Detector) getRankState(rank int) *rankState {
	state := d.Ranks[rank]
	if state == nil {
		state = &rankState{}
		d.Ranks[rank] = state
	}
	return state
}

func (s *rankState) hasBaseline() bool { return s.HealthySteps >= tuning.baselineSteps }

func (s *rankState) isReported() bool { return s.Change.Active != nil }

// observeCollectiveCount updates the expected number of collectives, and reports whether count reaches it.
func (s *rankState) observeCollectiveCount(count int) bool {
	if count >= s.CollectiveCount {
		s.CollectiveCount, s.FewerCount, s.FewerSteps = count, 0, 0
		return true
	}
	// The maximum, since a step with still fewer has lost records.
	s.FewerCount = max(s.FewerCount, count)
	s.FewerSteps++
	if s.FewerSteps > tuning.fewerCollectivesSteps {
		s.CollectiveCount, s.FewerCount, s.FewerSteps = s.FewerCount, 0, 0
	}
	return false
}

// addNoiseSample adds the difference from the previous step, if that did the same work.
func (s *rankState) addNoiseSample(o *observation) {
	offset := o.Excess() / o.scale
	hasPrevious := s.LastSelf != 0 && join.IsSimilarKernelCount(o.KernelCount, s.LastKernelCount)
	s.addClassNoiseSamples(o, hasPrevious)
	if hasPrevious {
		difference := (o.Self - s.LastSelf) / o.scale
		s.SelfNoise.Add(difference)
		if o.peer != nil || o.usesBaseline {
			difference = offset - s.LastOffset
		}
		s.OffsetNoise.Add(difference)
	}
	s.LastSelf, s.LastOffset, s.LastKernelCount = o.Self, offset, o.KernelCount
}

// stdDev returns the noise of the rank's relative excess. The minimum excludes
// both the noise that all ranks share and the noise of an unsteady peer.
func (s *rankState) stdDev() float64 {
	return min(math.Sqrt2*s.SelfNoise.StdDev(), s.OffsetNoise.StdDev())
}

// updateBaseline adds a healthy step.
func (s *rankState) updateBaseline(o *observation, floor float64) {
	s.HealthySteps++
	window := float64(min(s.HealthySteps, tuning.baselineWindow))
	s.BaselineOffset += (max(s.LastOffset, -floor) - s.BaselineOffset) / window
	step := o.breakdown()
	if s.HealthySteps <= tuning.baselineSteps {
		s.HasLostRecords = s.HasLostRecords || o.Unmatched > 0
		s.initBaseline(step, o.Capabilities.Has(model.HasCompute) && !s.HasLostRecords)
		return
	}
	limit := tuning.maxBaselineChange * max(s.Baseline.Self, 0)
	update := func(mean *float64, value float64) { *mean += min(max(value-*mean, -limit), limit) / window }
	update(&s.Baseline.Self, step.Self)
	update(&s.Baseline.Compute, step.Compute)
	update(&s.Baseline.Comm, step.Comm)
	update(&s.Baseline.Host, step.Host)
	update(&s.Baseline.Overlap, step.Overlap)
	update(&s.Baseline.LoaderIdle, step.LoaderIdle)
}

// initBaseline uses the second shortest of the initial steps: several may be
// warm-up, and one truncated. If self time is estimated, or lost records may have truncated more, it uses the median.
func (s *rankState) initBaseline(step timeBreakdown, isMeasured bool) {
	s.InitialSteps = append(s.InitialSteps, step)
	slices.SortFunc(s.InitialSteps, func(a, b timeBreakdown) int { return cmp.Compare(a.Self, b.Self) })
	index := (len(s.InitialSteps) - 1) / 2
	if isMeasured {
		index = min(index, 1)
	}
	s.Baseline = s.InitialSteps[index]
	if s.hasBaseline() {
		s.InitialSteps = nil
	}
}

// growth returns the step's differences from the rank's baseline, as fractions of
// the baseline's self time (at least minScale). It is zero without a baseline.
func (o *observation) growth() timeBreakdown {
	growth, _ := o.growthSince(tuning.baselineSteps)
	return growth
}

// growthSince is growth for a baseline of at least minSteps healthy steps. It reports false without one.
func (o *observation) growthSince(minSteps int) (timeBreakdown, bool) {
	baseline, step := o.state.Baseline, o.breakdown()
	if o.state.HealthySteps < minSteps || baseline.Self <= 0 {
		return timeBreakdown{}, false
	}
	scale := baseline.Self
	if o.minScale > 0 {
		scale = max(scale, o.scale)
	}
	return timeBreakdown{
		Self: (o.SelfLowerBound - baseline.Self) / scale, Compute: (step.Compute - baseline.Compute) / scale,
		Comm: (step.Comm - baseline.Comm) / scale, Host: (step.Host - baseline.Host) / scale,
		LoaderIdle: (step.LoaderIdle - baseline.LoaderIdle) / scale,
	}, true
}

// useBaseline replaces the rank's peer by an expected self time that derives from its baseline.
func (o *observation) useBaseline(expected float64) {
	o.peer, o.usesBaseline = nil, true
	o.Expected, o.scale = expected, max(expected, o.minScale, 1)
}

// findSlowedMajority returns the ranks of a stage whose growth exceeds floor, if
// they are more than half of it and on one node. Peers cannot show such a slowdown.
func findSlowedMajority(stage []*observation, floor float64, growthOf func(*observation) float64) []*observation {
	var slowed []*observation
	for _, o := range stage {
		if growthOf(o) > floor {
			slowed = append(slowed, o)
		}
	}
	if 2*len(slowed) <= len(stage) || !isOneNode(slowed) {
		return nil
	}
	return slowed
}

// measureOthersGrowth returns the growth of the ranks on other nodes than subject's
// or, in a job of one node, in other stages. Each field is a lower median, since
// a second faulty rank may be among them. It reports false if there are none.
func measureOthersGrowth(all []*observation, subject *observation) (timeBreakdown, bool) {
	isOther := func(o *observation) bool { return detect.NodeKey(o.Member) != detect.NodeKey(subject.Member) }
	if !slices.ContainsFunc(all, isOther) {
		isOther = func(o *observation) bool { return o.Stage != subject.Stage }
	}
	var self, compute, comm, host []float64
	for _, o := range all {
		if isOther(o) && o.state.hasBaseline() {
			g := o.growth()
			self, compute = append(self, g.Self), append(compute, g.Compute)
			comm, host = append(comm, g.Comm), append(host, g.Host)
		}
	}
	if len(self) == 0 {
		return timeBreakdown{}, false
	}
	return timeBreakdown{
		Self: lowerMedian(self), Compute: lowerMedian(compute), Comm: lowerMedian(comm), Host: lowerMedian(host),
	}, true
}

// lowerMedian sorts values.
func lowerMedian(values []float64) float64 {
	slices.Sort(values)
	return values[(len(values)-1)/2]
}
