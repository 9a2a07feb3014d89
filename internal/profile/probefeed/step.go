package probefeed

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"monitord/internal/model"
)

const (
	// windowBlockSize is the number of ranks that an automatic window covers. In a larger job the
	// profiler slows only some ranks, so their profiled steps are not comparable.
	windowBlockSize = 8
	maxPhases       = 32
	maxPhaseTime    = 365 * 24 * time.Hour
)

var errImpossibleStep = errors.New("a step with a negative or impossible time")

// summarizeStep converts a step's phases. Time blocked on other ranks becomes Comm, so that
// the summary's self time is the rest of the step.
func summarizeStep(record *Record, worldSize int) (*model.StepSummary, error) {
	summary := &model.StepSummary{
		Step: record.Step, Start: record.Start, Duration: time.Duration(record.Duration),
		Capabilities: model.HasCompute | model.HasComm,
		Partial:      record.Partial || record.Profiled && worldSize > windowBlockSize,
		// The count is constant, since the probe cannot measure a step's amount of work.
		KernelCount: 1,
	}
	if record.Step < 0 || record.Start <= 0 || !isPossibleTime(record.Duration) || len(record.Phases) > maxPhases {
		return nil, errImpossibleStep
	}
	summary.HostOps, summary.Kernels = make([]model.NameTime, 0, len(record.Phases)), make([]model.NameTime, 0, len(model.WorkPhases))
	var hostTime int64
	for name, phase := range record.Phases {
		if !phase.isPossible() {
			return nil, errImpossibleStep
		}
		hostTime += phase.Host
		addPhase(summary, truncateName(name), &phase)
	}
	if hostTime > record.Duration+int64(time.Millisecond) {
		return nil, errImpossibleStep
	}
	for _, list := range [][]model.NameTime{summary.Kernels, summary.IdleIn, summary.HostOps} {
		slices.SortFunc(list, func(a, b model.NameTime) int { return cmp.Or(cmp.Compare(b.Time, a.Time), cmp.Compare(a.Name, b.Name)) })
	}
	return summary, nil
}

func isPossibleTime(nanoseconds int64) bool {
	return nanoseconds >= 0 && nanoseconds < int64(maxPhaseTime)
}

func (p *Phase) isPossible() bool {
	// RunQueue is a difference of two counters that the kernel updates late, so it can be slightly negative.
	for _, value := range [...]int64{p.Host, p.Wait, p.GC, max(p.RunQueue, 0), p.DeviceWait, p.DeviceBusy} {
		if !isPossibleTime(value) {
			return false
		}
	}
	return p.Device == nil || isPossibleTime(*p.Device)
}

// addPhase splits a phase's time into waiting, compute, garbage collection and other host time.
func addPhase(summary *model.StepSummary, name string, phase *Phase) {
	elapsed, wait, busy := phase.Host, phase.Wait+max(phase.RunQueue, 0), int64(0)
	if phase.Device != nil {
		summary.Capabilities |= model.HasDevice
		elapsed, wait, busy = *phase.Device, phase.DeviceWait, phase.DeviceBusy
	}
	summary.HostOps = addTime(summary.HostOps, name, phase.Host)
	switch name {
	case model.CauseCheckpoint, model.CauseEval:
		addIdleTime(summary, name, elapsed)
		return
	case "probe":
		wait = elapsed // a profiler window's start and export are not the rank's fault
	case model.CauseLoader:
		summary.Loader = time.Duration(max(phase.Host-phase.Wait, 0))
	}
	wait = min(wait, elapsed)
	busy = min(busy, elapsed-wait)
	collection := min(phase.GC, elapsed-wait-busy)
	rest := elapsed - wait - busy - collection
	if phase.Device == nil && slices.Contains(model.WorkPhases, name) {
		busy, rest = rest, 0
	}
	summary.Comm += time.Duration(wait)
	summary.RunQueue += time.Duration(max(phase.RunQueue, 0))
	summary.Compute += time.Duration(busy)
	summary.Kernels = addTime(summary.Kernels, name, busy)
	addIdleTime(summary, model.CauseGC, collection)
	if name == "other" {
		name = model.CausePause
	}
	addIdleTime(summary, name, rest)
}

func addIdleTime(summary *model.StepSummary, name string, nanoseconds int64) {
	summary.InteriorIdle += time.Duration(nanoseconds)
	summary.IdleIn = addTime(summary.IdleIn, name, nanoseconds)
}

func addTime(list []model.NameTime, name string, nanoseconds int64) []model.NameTime {
	if nanoseconds == 0 {
		return list
	}
	index := slices.IndexFunc(list, func(entry model.NameTime) bool { return entry.Name == name })
	if index < 0 {
		index, list = len(list), append(list, model.NameTime{Name: name, Count: 1})
	}
	list[index].Time += time.Duration(nanoseconds)
	return list
}
