package detect

import (
	"slices"

	"monitord/internal/alert"
	"monitord/internal/profile"
)

// Level is how far the evidence for a kind of alert has progressed in one feed.
type Level uint8

// The levels, in ascending order.
const (
	// NoEvidence: no subject is close to the detection threshold.
	NoEvidence Level = iota
	// Accumulating: a subject has exceeded the minimum effect in its latest steps.
	Accumulating
	// Detected: a subject has passed the threshold. Its alert may be delayed, or owned by another feed.
	Detected
)

// LevelReporter is a Detector whose evidence can inhibit another kind before its own alert fires.
type LevelReporter interface {
	Level() Level
}

// Level returns the level of the feed's detector for kind.
func (c *Context) Level(kind alert.Kind) Level {
	for _, d := range c.Detectors {
		if reporter, ok := d.(LevelReporter); ok && d.Kind() == kind {
			return reporter.Level()
		}
	}
	return NoEvidence
}

// inhibitionRule keeps an alert of kind target from starting while source explains the same slowdown.
type inhibitionRule struct {
	target, source alert.Kind
	// firing applies the rule while a source alert above info severity fires, in any feed.
	firing bool
	// maxLeadSteps, if set, exempts a firing source that began more than that many steps before the target.
	maxLeadSteps int64
	// level, if set, applies the rule from that level of the source in the same feed.
	level Level
}

// inhibitionRules makes one slowdown one alert, of the most specific kind.
var inhibitionRules = []inhibitionRule{
	{target: alert.StepRegression, source: alert.SlowRank, firing: true, level: Accumulating},
	{target: alert.StepRegression, source: alert.SlowLink, firing: true, level: Accumulating},
	{target: alert.StepRegression, source: alert.Stall, firing: true, maxLeadSteps: 5},
	{target: alert.Stall, source: alert.StepRegression, firing: true},
	{target: alert.Imbalance, source: alert.SlowRank, level: Detected},
}

// IsInhibited reports whether an alert of kind, with its onset at onsetStep, must not start now.
func (c *Context) IsInhibited(kind alert.Kind, onsetStep int64) bool {
	// A log cannot localize a slowdown, and usually shows it before the profile that can.
	if kind == alert.StepRegression && c.Feed == profile.TrainingLog && c.Job.IsProfiled {
		return true
	}
	return slices.ContainsFunc(inhibitionRules, func(rule inhibitionRule) bool {
		if rule.target != kind {
			return false
		}
		isRecent := func(a *alert.Alert) bool {
			return rule.maxLeadSteps == 0 || onsetStep-a.FirstStep <= rule.maxLeadSteps
		}
		return rule.firing && c.isFiring(rule.source, isRecent) ||
			rule.level != NoEvidence && c.Level(rule.source) >= rule.level
	})
}

// IsFiring reports whether an alert of kind fires above info severity, in any feed.
func (c *Context) IsFiring(kind alert.Kind) bool {
	return c.isFiring(kind, func(*alert.Alert) bool { return true })
}

// HasLocalizedFault reports whether a slow_rank or slow_link alert fires.
func (c *Context) HasLocalizedFault() bool {
	return c.IsFiring(alert.SlowRank) || c.IsFiring(alert.SlowLink)
}

// HasLocalizedFaultNear reports whether such an alert began within maxDistance steps of step.
func (c *Context) HasLocalizedFaultNear(step, maxDistance int64) bool {
	isNear := func(a *alert.Alert) bool { return max(a.FirstStep-step, step-a.FirstStep) <= maxDistance }
	return c.isFiring(alert.SlowRank, isNear) || c.isFiring(alert.SlowLink, isNear)
}

func (c *Context) isFiring(kind alert.Kind, matches func(*alert.Alert) bool) bool {
	for _, a := range c.Job.Tracker.Firing {
		if a.Kind == kind && a.Severity != alert.Info && matches(a) {
			return true
		}
	}
	return false
}
