package advisor

import (
	"cmp"
	"maps"
	"slices"

	"monitord/internal/join"
	"monitord/internal/profile"
)

const (
	// minShare is the fraction of the step below which a finding is omitted.
	minShare = 0.01
	// minGap is the fraction of the mean above which a gap between ranks is significant.
	minGap = 0.05
	// maxPerKind bounds the findings of one kind, of which each stage can have one.
	maxPerKind = 4
	// recentDecay halves a step's weight in three steps.
	recentDecay = 0.8
)

// Advisor aggregates jobs' frames, in memory that does not grow with their steps.
// It is not safe for concurrent use.
type Advisor struct {
	decay float64
	jobs  map[string]map[profile.Feed]*run
}

// New returns an Advisor that gives equal weight to all steps after warm-up.
func New() *Advisor { return &Advisor{decay: 1, jobs: make(map[string]map[profile.Feed]*run)} }

// NewRecent returns an Advisor that describes the last few steps, for a daemon.
// Its state is not persisted: a few frames restore it after a restart.
func NewRecent() *Advisor {
	a := New()
	a.decay = recentDecay
	return a
}

// Frame adds one step. It keeps no reference to the frame.
func (a *Advisor) Frame(f *join.Frame) {
	if f.Late || f.Duration <= 0 || !slices.ContainsFunc(f.Ranks, join.RankStep.IsComplete) {
		return
	}
	if a.jobs[f.Job] == nil {
		a.jobs[f.Job] = make(map[profile.Feed]*run)
	}
	r := a.jobs[f.Job][f.Feed]
	if r == nil || r.attempt != f.Attempt {
		r = newRun(f, 0)
	} else if r.wasWarmingUp(f) {
		r = newRun(f, r.frameCount)
	}
	a.jobs[f.Job][f.Feed] = r
	r.add(f, a.decay)
}

// RemoveJob deletes a job's state.
func (a *Advisor) RemoveJob(job string) { delete(a.jobs, job) }

// Advise returns a job's findings in the given dimensions, or in all. An analysis
// that the job's profiler does not support is listed as skipped only if dimensions selects it.
func (a *Advisor) Advise(job string, dimensions ...Dimension) Advice {
	advice := Advice{Findings: []Finding{}, Skipped: []Skipped{}}
	var feed profile.FeedInfo
	if r := a.findRun(job, 0); r != nil {
		feed = r.feed
	}
	for i := range checks {
		c := &checks[i]
		if !c.dimension.isSelected(dimensions) {
			continue
		}
		if r := a.findRun(job, c.requiredData); r != nil {
			advice.Findings = append(advice.Findings, c.findAcrossJob(r)...)
			continue
		}
		skipped, listed := c.requiredData.describeSkipped(c.dimension, feed)
		if listed && (len(dimensions) > 0 || c.requiredData.isRecordableBy(feed)) && !slices.Contains(advice.Skipped, skipped) {
			advice.Skipped = append(advice.Skipped, skipped)
		}
	}
	sortFindings(advice.Findings)
	return advice
}

// AdviseRanks returns the findings in which the given ranks are worse than the best of
// their stages, for the alert that names them. It is never nil.
func (a *Advisor) AdviseRanks(job string, ranks []int) []Finding {
	findings := []Finding{}
	if len(ranks) == 0 {
		return findings
	}
	ranks = slices.Sorted(slices.Values(ranks))
	for i := range checks {
		if r := a.findRun(job, checks[i].requiredData); r != nil {
			findings = append(findings, checks[i].findWithinStages(r, ranks)...)
		}
	}
	sortFindings(findings)
	return findings
}

// listFeeds returns the job's feeds in the order of precedence.
func (a *Advisor) listFeeds(job string) []profile.Feed {
	return slices.SortedFunc(maps.Keys(a.jobs[job]), profile.CompareFeeds)
}

// findRun returns the run of the first feed that has the required data, or nil.
func (a *Advisor) findRun(job string, required dataSet) *run {
	for _, feed := range a.listFeeds(job) {
		if r := a.jobs[job][feed]; r.has&required == required {
			return r
		}
	}
	return nil
}

func sortFindings(findings []Finding) {
	slices.SortStableFunc(findings, func(a, b Finding) int { return cmp.Compare(b.AtStakeMs, a.AtStakeMs) })
}
