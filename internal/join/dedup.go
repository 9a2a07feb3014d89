package join

import (
	"cmp"
	"slices"
)

// maxDeliveredIntervals bounds the intervals kept per rank for deduplication.
const maxDeliveredIntervals = 16

// deliveredInterval is a gapless run of one process's summaries. First and Last are the start times of its
// first and last summary.
type deliveredInterval struct {
	Process process `cbor:"Process"`
	First   int64   `cbor:"First"`
	Last    int64   `cbor:"Last"`
	// End and Step are the end time and step number of the last summary.
	End  int64 `cbor:"End"`
	Step int64 `cbor:"Step"`
	// MaxStep is the highest step number in the interval.
	MaxStep int64 `cbor:"Highest"`
}

// deliveredIntervals holds a rank's intervals in time order.
type deliveredIntervals []deliveredInterval

// add records the time range of e. duplicate is set if the same process has already delivered that range, and
// conflict if another process has.
func (all *deliveredIntervals) add(e *entry) (duplicate, conflict bool) {
	summary, extends := e.Summary, -1
	for i, interval := range *all {
		switch middle := summary.Start + int64(summary.Duration)/2; {
		case interval.Process.differs(e.Process):
			conflict = conflict || interval.First <= middle && middle < interval.End
		case interval.First <= summary.Start && summary.Start <= interval.Last && summary.Step <= interval.MaxStep:
			return true, false
		case summary.Start > interval.Last && interval.isAdjacentTo(e):
			extends = i
		}
	}
	if extends >= 0 {
		interval := &(*all)[extends]
		interval.Last, interval.End, interval.Step, interval.MaxStep = summary.Start, summary.End(), summary.Step, max(interval.MaxStep, summary.Step)
		return false, conflict
	}
	if len(*all) >= maxDeliveredIntervals {
		all.evictOldest()
	}
	index, _ := slices.BinarySearchFunc(*all, summary.Start, func(interval deliveredInterval, start int64) int { return cmp.Compare(interval.First, start) })
	*all = slices.Insert(*all, index, deliveredInterval{e.Process, summary.Start, summary.Start, summary.End(), summary.Step, summary.Step})
	return false, conflict
}

// isAdjacentTo reports whether e directly follows the interval.
func (interval *deliveredInterval) isAdjacentTo(e *entry) bool {
	if e.hasStepNumber() {
		return e.Summary.Step == interval.Step+1
	}
	return e.Summary.Start-interval.End <= int64(e.Summary.Duration)/2
}

// evictOldest merges the two oldest intervals, so the gap between them counts as delivered.
func (all *deliveredIntervals) evictOldest() {
	if first, second := &(*all)[0], &(*all)[1]; !first.Process.differs(second.Process) {
		second.First, second.Last, second.MaxStep = first.First, max(first.Last, second.Last), max(first.MaxStep, second.MaxStep)
	}
	*all = slices.Delete(*all, 0, 1)
}
