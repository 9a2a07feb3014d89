package crash

import (
	"cmp"
	"slices"
	"time"

	"monitord/internal/alert"
	"monitord/internal/profile"
)

const (
	// maxReports bounds the failure reports of one attempt. A large job has one from each rank.
	maxReports = 512
	// maxBufferedSteps is the number of step lines that a process can flush from its stdout buffer as it exits.
	maxBufferedSteps = 256
)

// report is one stream's statement about a failure.
type report struct {
	profile.Failure
	// Unit is the stream, and Node the launcher whose local ranks it uses.
	Unit string `cbor:"Unit"`
	Node string `cbor:"Node"`
	// SourceHost is the host on which the stream was written, if known.
	SourceHost string `cbor:"SourceHost,omitempty"`
	Path       string `cbor:"Path"`
	Line       int64  `cbor:"Line"`
	// Time is the stated time or zero, and Arrival the time of receipt, in epoch nanoseconds.
	Time      int64         `cbor:"Time"`
	Arrival   int64         `cbor:"Arrival"`
	Age       time.Duration `cbor:"Age"`
	IsTrusted bool          `cbor:"IsTrusted"`
	// LaterStepCount counts the steps that followed. Such a report shows no failure by itself.
	LaterStepCount int  `cbor:"LaterStepCount,omitempty"`
	IsHistoric     bool `cbor:"IsHistoric,omitempty"`
}

func newReport(event *Event) report {
	source := event.Source
	return report{
		Failure: *event.Failure, Unit: source.Unit, Node: cmp.Or(source.Launch.Agent, source.Unit), SourceHost: source.Host,
		Path: cmp.Or(event.Path, source.Unit), Line: event.Line, Time: event.Time, Arrival: event.Arrival.UnixNano(),
		IsTrusted: event.IsTrusted, IsHistoric: event.IsHistoric,
	}
}

// isExitStatus reports whether r gives only how a process exited, and no error.
func (r *report) isExitStatus() bool {
	return r.Exception == "" && r.Signature == "" && r.Certainty != profile.Logged
}

// showsFailure reports whether r is evidence that the attempt failed, and not only of why.
func (r *report) showsFailure() bool {
	return r.IsTrusted && r.LaterStepCount == 0 && r.Certainty != profile.Logged
}

// end is one stream's statement that the attempt has ended.
type end struct {
	Cause profile.EndCause `cbor:"Cause"`
	Unit  string           `cbor:"Unit"`
	Age   time.Duration    `cbor:"Age"`
}

// attempt holds the evidence and the alert state of one attempt.
type attempt struct {
	Index   int      `cbor:"Index"`
	Reports []report `cbor:"Reports,omitempty"`
	// HasDroppedReports is set once maxReports was exceeded. An exit status may then lack its error.
	HasDroppedReports bool `cbor:"HasDroppedReports,omitempty"`
	// Ends holds one entry for each cause.
	Ends []end `cbor:"Ends,omitempty"`
	// EndPath, EndLine and EndTime locate the first statement of a failure, for an attempt with no report.
	EndPath string `cbor:"EndPath,omitempty"`
	EndLine int64  `cbor:"EndLine,omitempty"`
	EndTime int64  `cbor:"EndTime,omitempty"`

	StepCount int64 `cbor:"StepCount"`
	LastStep  int64 `cbor:"LastStep"`
	// StepTime is the latest step time, and StepInterval the latest time between two reported steps.
	StepTime     time.Duration `cbor:"StepTime"`
	StepInterval time.Duration `cbor:"StepInterval"`
	// RunTime is the sum of the step times.
	RunTime time.Duration `cbor:"RunTime"`
	// StartTime and LastTime are the first and the latest timestamp of the stream StartUnit.
	StartTime int64  `cbor:"StartTime"`
	LastTime  int64  `cbor:"LastTime"`
	StartUnit string `cbor:"StartUnit"`

	// FailureAge is the time since the first report that still shows a failure.
	FailureAge time.Duration `cbor:"FailureAge"`
	// IsConfirmed is set once an uncaught exception has been followed by no progress for long enough.
	IsConfirmed bool `cbor:"IsConfirmed"`
	// IsModified is set while the alerts do not reflect the evidence.
	IsModified bool           `cbor:"IsModified"`
	IsHistoric bool           `cbor:"IsHistoric"`
	HasAlert   bool           `cbor:"HasAlert"`
	IsFiring   bool           `cbor:"IsFiring"`
	FiringTime time.Duration  `cbor:"FiringTime"`
	Onset      alert.Position `cbor:"Onset"`

	// Downtime is the FailureAge at which a later attempt made progress, or zero.
	Downtime time.Duration `cbor:"Downtime,omitempty"`

	// verdict caches the evaluation, or is nil.
	verdict *verdict
}

func (a *attempt) invalidate() { a.verdict, a.IsModified = nil, true }

func (a *attempt) addReport(r report) {
	a.invalidate()
	if r.Unit == a.StartUnit {
		a.LastTime = max(a.LastTime, r.Time)
	}
	if r.showsFailure() {
		a.IsHistoric = r.IsHistoric && (a.IsHistoric || !a.hasFailureReport())
	}
	// A later line of an exception's message refines it, and a replayed message repeats it.
	index := slices.IndexFunc(a.Reports, func(other report) bool {
		return other.Path == r.Path && other.Line == r.Line && other.Rank == r.Rank && other.PID == r.PID
	})
	if index >= 0 {
		r.Time = cmp.Or(r.Time, a.Reports[index].Time)
		a.Reports[index] = r
		return
	}
	a.Reports = append(a.Reports, r)
	if len(a.Reports) > maxReports {
		a.dropLeastUsefulReport()
	}
}

// dropLeastUsefulReport removes the newest report of the lowest value. The earliest reports are always kept.
func (a *attempt) dropLeastUsefulReport() {
	value := func(r *report) int {
		switch {
		case r.Secondary || r.LaterStepCount > 0:
			return 0
		case r.Certainty == profile.Logged || r.isExitStatus() && r.ExitCode == 1:
			return 1
		default:
			return 2
		}
	}
	worst := len(a.Reports) - 1
	for index := worst - 1; index >= maxReports/8; index-- {
		if value(&a.Reports[index]) < value(&a.Reports[worst]) {
			worst = index
		}
	}
	a.HasDroppedReports = true
	a.Reports = slices.Delete(a.Reports, worst, worst+1)
}

func (a *attempt) addEnd(event *Event) {
	a.invalidate()
	if event.End == profile.EndFinished {
		a.recordProgress(event.Source.Unit)
	}
	if event.End == profile.EndFailed && !a.hasEnd(event.End) {
		a.EndPath, a.EndLine, a.EndTime = event.Path, event.Line, cmp.Or(event.Time, event.Arrival.UnixNano())
		a.IsHistoric = event.IsHistoric
	}
	if !a.hasEnd(event.End) {
		a.Ends = append(a.Ends, end{Cause: event.End, Unit: event.Source.Unit})
	}
}

func (a *attempt) hasEnd(causes ...profile.EndCause) bool {
	return slices.ContainsFunc(a.Ends, func(e end) bool { return slices.Contains(causes, e.Cause) })
}

func (a *attempt) addStep(step *Step) {
	isNew := a.StepCount == 0 || step.Number > a.LastStep
	if isNew {
		stepCount := int64(1)
		if a.StepCount > 0 {
			stepCount = step.Number - a.LastStep
		}
		a.StepTime = cmp.Or(step.Duration, a.StepTime)
		a.StepInterval = time.Duration(min(float64(stepCount)*float64(a.StepTime), float64(maxFiringTime)))
		a.StepCount++
		a.LastStep, a.RunTime = step.Number, min(a.RunTime+a.StepInterval, 1<<62)
	}
	if a.StartTime == 0 {
		a.StartTime, a.StartUnit = step.Time, step.Unit
	}
	if step.Time > a.LastTime && step.Unit == a.StartUnit {
		a.LastTime = step.Time
	}
	if len(a.Reports)+len(a.Ends) == 0 {
		return
	}
	a.recordProgress(step.Unit)
	// A script may train again after its trainer has finished.
	endCount := len(a.Ends)
	a.Ends = slices.DeleteFunc(a.Ends, func(e end) bool {
		return isNew && (e.Cause == profile.EndFinished || e.Cause == profile.EndUnknown) && (e.Unit == step.Unit || e.Age >= reorderWindow)
	})
	if len(a.Ends) < endCount {
		a.invalidate()
	}
}

// recordProgress discounts the errors that the job has outlived, given that the stream unit shows progress.
func (a *attempt) recordProgress(unit string) {
	for index := range a.Reports {
		r := &a.Reports[index]
		isFinal := r.Certainty == profile.Exited && r.IsTrusted
		if isFinal || r.Unit != unit && r.Age < reorderWindow {
			continue
		}
		if r.LaterStepCount == 0 {
			a.invalidate()
		}
		r.LaterStepCount++
	}
	a.Reports = slices.DeleteFunc(a.Reports, func(r report) bool {
		return r.LaterStepCount > maxBufferedSteps || r.LaterStepCount > 0 && r.Certainty == profile.Logged
	})
	if !a.hasFailureReport() {
		a.FailureAge, a.IsConfirmed = 0, false
	}
}

func (a *attempt) hasFailureReport() bool {
	return slices.ContainsFunc(a.Reports, func(r report) bool { return r.showsFailure() })
}

// hasExited reports whether a launcher, a scheduler or a process has stated a failure.
func (a *attempt) hasExited() bool {
	return a.hasEnd(profile.EndFailed) ||
		slices.ContainsFunc(a.Reports, func(r report) bool { return r.IsTrusted && r.Certainty == profile.Exited })
}

func (a *attempt) awaitsConfirmation() bool {
	return !a.IsConfirmed && a.hasFailureReport() && !a.hasExited()
}

func (a *attempt) confirm() {
	if a.awaitsConfirmation() {
		a.IsConfirmed = true
		a.invalidate()
	}
}

func (a *attempt) advanceClock(elapsed time.Duration) {
	for index := range a.Reports {
		a.Reports[index].Age += elapsed
	}
	for index := range a.Ends {
		a.Ends[index].Age += elapsed
	}
	if !a.hasFailureReport() && !a.hasEnd(profile.EndFailed) {
		return
	}
	a.FailureAge += elapsed
	wait := startupConfirmationTime
	if a.StepInterval > 0 {
		wait = max(minConfirmationTime, confirmationIntervals*a.StepInterval)
	}
	if a.FailureAge >= wait {
		a.confirm()
	}
}

// measureRunTime returns how long the attempt had run, by its step times or by one stream's timestamps.
func (a *attempt) measureRunTime() time.Duration {
	if a.StartTime == 0 {
		return a.RunTime
	}
	return max(a.RunTime, time.Duration(a.LastTime-a.StartTime))
}
