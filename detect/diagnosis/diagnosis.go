// Package diagnosis classifies a slowdown: it accumulates how the affected steps
// differ from a reference, and names the bound and the cause.
package diagnosis

import (
	"cmp"
	"slices"

	"monitord/internal/alert"
	"monitord/internal/model"
)

const (
	// maxNames bounds the kernels, and the host activities, that a Diagnosis tracks.
	maxNames = 64
	// decayFactor is the weight that the sums keep at each new step.
	decayFactor = 0.95
	// minExplainedShare is the fraction of an excess that its cause must explain.
	minExplainedShare = 0.5
)

// Comparison is an actual and an expected value. Times are nanoseconds.
type Comparison struct {
	Name     string  `cbor:"Name"`
	Actual   float64 `cbor:"Actual"`
	Expected float64 `cbor:"Expected"`
}

// Excess returns Actual - Expected.
func (c Comparison) Excess() float64 { return c.Actual - c.Expected }

func (c Comparison) explains(excess float64) bool {
	return c.Excess() > 0 && c.Excess() >= minExplainedShare*excess
}

func (c *Comparison) accumulate(step Comparison) {
	c.Actual = decayFactor*c.Actual + step.Actual
	c.Expected = decayFactor*c.Expected + step.Expected
}

// comparisons is sorted by descending excess.
type comparisons []Comparison

func (list comparisons) accumulate(actual, expected []model.NameTime) comparisons {
	for i := range list {
		list[i].accumulate(Comparison{})
	}
	findOrAdd := func(name string) *Comparison {
		index := slices.IndexFunc(list, func(c Comparison) bool { return c.Name == name })
		if index < 0 {
			index = len(list)
			list = append(list, Comparison{Name: name})
		}
		return &list[index]
	}
	for _, a := range actual {
		findOrAdd(a.Name).Actual += float64(a.Time)
	}
	for _, e := range expected {
		findOrAdd(e.Name).Expected += float64(e.Time)
	}
	slices.SortStableFunc(list, func(a, b Comparison) int { return cmp.Compare(b.Excess(), a.Excess()) })
	return list[:min(len(list), maxNames)]
}

// Diagnosis holds exponentially decayed sums over the affected steps.
type Diagnosis struct {
	// Weight is the decayed number of steps.
	Weight   float64     `cbor:"Weight"`
	SelfTime Comparison  `cbor:"Own"`
	Device   Comparison  `cbor:"Device"`
	Kernels  comparisons `cbor:"Kernels"`
	Idle     comparisons `cbor:"Idle"`
	// EmptyQueue is the fraction of launches that found the device's queue empty.
	EmptyQueue Comparison `cbor:"Starved"`
	// ClockMHz is the core clock in the latest step.
	ClockMHz Comparison `cbor:"MHz"`
}

// Clone returns a copy that shares no memory with d.
func (d *Diagnosis) Clone() Diagnosis {
	clone := *d
	clone.Kernels, clone.Idle = slices.Clone(d.Kernels), slices.Clone(d.Idle)
	return clone
}

// Add adds an affected step and its reference, with their self times and device times.
func (d *Diagnosis) Add(actual, reference *model.StepSummary, selfTime, device Comparison) {
	d.Weight = decayFactor*d.Weight + 1
	d.SelfTime.accumulate(selfTime)
	d.Device.accumulate(device)
	d.EmptyQueue.accumulate(Comparison{Actual: emptyQueueFraction(actual), Expected: emptyQueueFraction(reference)})
	d.ClockMHz = Comparison{Actual: float64(actual.ClockMHz), Expected: float64(reference.ClockMHz)}
	d.Kernels = d.Kernels.accumulate(actual.Kernels, reference.Kernels)
	if actual.Capabilities.Has(model.HasCompute) {
		d.Idle = d.Idle.accumulate(actual.IdleIn, reference.IdleIn)
	} else {
		d.Idle = d.Idle.accumulate(listLoaderTime(actual), listLoaderTime(reference))
	}
}

// CompareDeviceTime compares the time in which two steps' devices had work other
// than communication, running or queued.
func CompareDeviceTime(actual, reference *model.StepSummary) Comparison {
	return Comparison{Actual: deviceTime(actual), Expected: deviceTime(reference)}
}

func deviceTime(s *model.StepSummary) float64 {
	if !s.Capabilities.Has(model.HasComm) || s.Unmatched > 0 {
		return float64(s.Compute + s.ExposedCopies) // queued work may be waiting for an unrecorded collective
	}
	return float64(s.Compute + s.ExposedCopies + model.TimeOf(s.IdleIn, model.CauseQueued))
}

func emptyQueueFraction(s *model.StepSummary) float64 {
	return float64(s.Starved) / float64(max(s.Launches, 1))
}

// listLoaderTime replaces IdleIn for an input without the device's idle time.
func listLoaderTime(s *model.StepSummary) []model.NameTime {
	return []model.NameTime{{Name: model.CauseLoader, Time: s.Loader}}
}

// ClassifyBound returns the side that carries the excess, as far as an input with capabilities can show.
func (d *Diagnosis) ClassifyBound(capabilities model.Capabilities) alert.Bound {
	switch {
	case !capabilities.Has(model.HasCompute):
		if len(d.Idle) > 0 && d.Idle[0].Excess() > minExplainedShare*d.SelfTime.Excess() {
			return alert.HostBound
		}
		return alert.UnknownBound
	case capabilities.Has(model.HasDevice) && d.Device.explains(d.SelfTime.Excess()):
		return alert.DeviceBound
	default:
		return alert.HostBound
	}
}
