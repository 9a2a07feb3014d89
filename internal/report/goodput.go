package report

import (
	"fmt"
	"time"

	"monitord/internal/alert"
	"monitord/internal/goodput"
	"monitord/internal/join"
	"monitord/internal/model"
	"monitord/internal/profile"
)

// Priorities of the goodput sources, by how many categories each can distinguish.
const (
	profilerPriority = iota
	eventFilePriority
	textLogPriority
	checkpointFeedPriority
)

// incidentCategories maps the alert kinds that measure a slowdown to goodput categories.
var incidentCategories = map[alert.Kind]goodput.Category{
	alert.SlowRank:       goodput.SlowRank,
	alert.SlowLink:       goodput.SlowRank,
	alert.Stall:          goodput.Stall,
	alert.StepRegression: goodput.Unknown,
}

// jobGoodput translates a job's events for its goodput.Tracker, and caches the report.
type jobGoodput struct {
	tracker   goodput.Tracker
	saveState saveState
	// cached is valid for cachedWorldSize while isCached is set.
	cached          *goodput.Report
	cachedWorldSize int
	isCached        bool
}

func (g *jobGoodput) markChanged() { g.isCached, g.saveState.changed = false, true }

func (g *jobGoodput) report(worldSize int) *goodput.Report {
	if !g.isCached || worldSize != g.cachedWorldSize {
		g.cached, g.cachedWorldSize, g.isCached = g.tracker.Report(worldSize), worldSize, true
	}
	return g.cached
}

// newGoodputSource returns the source of a feed. stepSource applies only to log feeds.
func newGoodputSource(feed profile.Feed, stepSource profile.StepSource) goodput.Source {
	switch info := feed.Info(); {
	case info.Payload == profile.LogEntries && stepSource == profile.EventFile:
		return eventFileSource
	case info.Payload == profile.LogEntries:
		return logSource
	case info.ReportsCheckpoints:
		return goodput.Source{
			Name: string(feed), Priority: checkpointFeedPriority, Numbering: goodput.PerAttemptWithCheckpoints,
		}
	default:
		return goodput.Source{Name: string(feed), Priority: profilerPriority, Numbering: goodput.PerAttempt}
	}
}

// Event files have epoch times, and text logs local times in an unknown zone.
var (
	logSource       = goodput.Source{Name: "log", Priority: textLogPriority}
	eventFileSource = goodput.Source{Name: "tensorboard", Priority: eventFilePriority}
)

func (g *jobGoodput) addFrame(frame *join.Frame, attempt int) {
	if frame.Late || len(frame.Ranks) == 0 || frame.Start <= 0 || frame.Ranks[0].Boundary == model.Unsegmented {
		return
	}
	// Frame.Start is on the lowest rank's clock, so that rank's duration gives consecutive intervals.
	step := goodput.Step{
		Attempt: attempt, Number: frame.Step, Start: frame.Start, End: frame.Start + int64(frame.Ranks[0].Duration),
	}
	peerSelfTimes := frame.PeerSelfTimes()
	for i := range frame.Ranks {
		rank := &frame.Ranks[i]
		step.Checkpoint = max(step.Checkpoint, model.TimeOf(rank.IdleIn, model.CauseCheckpoint))
		step.Evaluation = max(step.Evaluation, model.TimeOf(rank.IdleIn, model.CauseEval))
		step.HostDelay = max(step.HostDelay,
			model.TimeOf(rank.IdleIn, model.CauseLoader)+model.TimeOf(rank.IdleIn, model.CauseGC))
		if peerSelfTimes[i] > 0 {
			step.RankExcess = max(step.RankExcess, rank.ComparedTime-peerSelfTimes[i])
		}
	}
	g.tracker.AddStep(newGoodputSource(frame.Feed, profile.StepLine), step)
	g.markChanged()
}

func (g *jobGoodput) addLogSteps(attempt int, steps []profile.LogStep) {
	for i := range steps {
		step := &steps[i]
		source := logSource
		if step.Source == profile.EventFile {
			source = eventFileSource
		}
		g.tracker.AddStep(source, goodput.Step{Attempt: attempt, Number: step.Step, End: step.Time})
	}
	g.markChanged()
}

func (g *jobGoodput) addLogEvent(feed profile.Feed, event *profile.LogEvent) {
	kind, isRelevant := toGoodputEventKind(event)
	if !isRelevant {
		return
	}
	g.tracker.AddEvent(
		newGoodputSource(feed, event.Source),
		goodput.Event{Kind: kind, Time: event.Time, Duration: event.Duration},
	)
	g.markChanged()
	// Unlike a step, an event cannot be reconstructed from later input.
	g.saveState.forceSave()
}

func toGoodputEventKind(event *profile.LogEvent) (kind goodput.EventKind, isRelevant bool) {
	switch event.Kind {
	case profile.ProcessStarted:
		return goodput.ProcessStarted, true
	case profile.CheckpointStarted:
		return goodput.CheckpointStarted, true
	case profile.CheckpointFinished:
		return goodput.CheckpointFinished, true
	case profile.CollectiveTimedOut:
		return goodput.TimedOut, true
	case profile.JobEnded:
		if event.End == profile.EndFailed {
			return goodput.ProcessFailed, true
		}
		return goodput.ProcessEnded, true
	case profile.ProcessFailed:
		if event.Failure != nil && event.Failure.Cause == profile.CauseTimeout {
			return goodput.TimedOut, true
		}
		return goodput.ProcessFailed, event.Failure != nil && event.Failure.Certainty > profile.Logged
	default:
		return 0, false
	}
}

// updateAlert applies an alert's current values.
func (g *jobGoodput) updateAlert(a *alert.Alert) {
	if !a.Severity.AtLeast(alert.Warning) {
		return
	}
	if a.Kind == alert.Hang && a.State == alert.Firing {
		g.tracker.MarkHang(time.Duration(a.Evidence.Numbers["silent_s"] * float64(time.Second)))
		g.markChanged()
		return
	}
	category, isSlowdown := incidentCategories[a.Kind]
	if !isSlowdown || a.FirstStep < 0 {
		return
	}
	incident := goodput.Incident{
		Category: category, FirstStep: a.FirstStep, LastStep: a.LastStep, LostFraction: a.LostFraction,
	}
	if !a.Since.IsZero() {
		incident.Since = a.Since.UnixNano()
	}
	if g.tracker.SetIncident(a.ID, incident) {
		g.markChanged()
	}
}

// Goodput returns a job's goodput, or nil if the job is unknown or its input has no
// timestamps. The caller must not modify the result.
func (h *History) Goodput(name string) *goodput.Report {
	h.mu.Lock()
	defer h.mu.Unlock()
	job := h.jobs[name]
	if job == nil {
		return nil
	}
	return job.goodput.report(job.Counts.World)
}

func (p *printer) printGoodput(report *goodput.Report) {
	if report == nil {
		return
	}
	title := fmt.Sprintf("Goodput: %.1f%% of %s", 100*report.Fraction, formatSeconds(report.WallSeconds))
	if hours := report.LostDeviceHours; hours != nil && *hours >= 0.05 {
		title += fmt.Sprintf(", %.1f device-hours lost", *hours)
	}
	p.printHeading("%s", title)
	var rows [][]string
	for _, category := range goodput.LostCategories {
		seconds := report.LostSeconds[category.String()]
		if share := 100 * seconds / report.WallSeconds; share >= 0.05 {
			rows = append(rows, []string{category.String(), formatSeconds(seconds), fmt.Sprintf("%.1f%%", share)})
		}
	}
	if len(rows) > 0 {
		p.printTable([]string{"<lost to", "time", "share"}, rows)
	}
}

func formatSeconds(seconds float64) string {
	duration := time.Duration(seconds * float64(time.Second))
	if duration >= time.Minute {
		return duration.Round(time.Second).String()
	}
	return Value(seconds).String() + "s"
}
