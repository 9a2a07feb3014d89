package engine

import (
	"slices"
	"time"

	"monitord/internal/model"
	"monitord/internal/profile"
)

// updateStall applies a profile feed's message to its rank's stall report. A stall is no progress.
func (j *job) updateStall(m *model.Message, now time.Time) {
	detector, origin := &j.Detectors.Hang, &m.Source.Origin
	if origin.Rank < 0 || !m.Source.Feed.Info().PhasesOnly {
		return
	}
	hasFinished := slices.ContainsFunc(m.LogEvents, func(e profile.LogEvent) bool { return e.End == profile.EndFinished })
	hasFailed := slices.ContainsFunc(m.LogEvents, func(e profile.LogEvent) bool {
		return e.Kind == profile.ProcessFailed || e.Kind == profile.JobEnded
	})
	switch {
	case m.Summary != nil || hasFinished:
		detector.DropStall(origin.Rank)
	case hasFailed:
		detector.FreezeStall(origin.Rank)
	case m.Stall != nil && j.Lifecycle.Phase != phaseEnded:
		if s := j.newStamp(m, m.Stall.Time, now); !j.Evidence.isSuperseded(&s) {
			detector.AddStall(origin, m.Stall, j.Lifecycle.Clock)
		}
	}
}
