package report

import (
	"cmp"
	"encoding/json"
	"io"
	"maps"
	"slices"
	"time"

	"monitord/internal/advisor"
	"monitord/internal/engine"
	"monitord/internal/goodput"
	"monitord/internal/model"
	"monitord/internal/profile"
)

// Document is an immutable snapshot of a History. Its JSON form is a public interface.
type Document struct {
	// Jobs is sorted by name.
	Jobs     []Job     `json:"jobs"`
	Problems []Problem `json:"problems"`
	// UnreadableDirectories lists the watched directories that a daemon currently cannot read.
	UnreadableDirectories []profile.InputError `json:"unreadable_directories,omitempty"`
	// FleetAlerts concern no single job.
	FleetAlerts []Alert `json:"fleet_alerts"`
	// Notes list the skipped analyses, and how to collect their input.
	Notes []string `json:"notes"`

	Live         bool     `json:"live"`
	Watching     []string `json:"watching"`
	InputFormats []string `json:"looks_for"`
}

// Job is one job's part of the report.
type Job struct {
	Job string `json:"job"`
	Counts
	// Alerts has the most urgent first.
	Alerts []Alert `json:"alerts"`
	// Verdict is the job's status in one sentence.
	Verdict string `json:"verdict"`
	// Notes list the skipped analyses, and how to collect their input.
	Notes []string `json:"notes"`
	// Stats is nil without profiler data, and Training without a log.
	Stats    *Stats    `json:"stats,omitempty"`
	Training *Training `json:"training,omitempty"`
	// Goodput is nil if the input has no timestamps.
	Goodput *goodput.Report `json:"goodput,omitempty"`
	// Advice and Baseline are set by the caller of History.Document.
	Advice   *advisor.Advice     `json:"advice,omitempty"`
	Baseline *advisor.Comparison `json:"baseline,omitempty"`
	// Charts is used by the page. It is nil if the statistics were omitted.
	Charts *Charts `json:"-"`
}

// Counts holds a job's size and status.
type Counts struct {
	Ranks int `json:"ranks" cbor:"ranks"`
	// IsRankCountUnknown is set if the input names no rank. Ranks is then 1.
	IsRankCountUnknown bool `json:"ranks_unknown,omitempty" cbor:"ranks_unknown,omitempty"`
	// Steps counts distinct steps.
	Steps int `json:"steps" cbor:"steps"`
	// World is the job's declared size, or zero.
	World int            `json:"world,omitempty" cbor:"world,omitempty"`
	Hosts int            `json:"host_count" cbor:"host_count"`
	Feeds []profile.Feed `json:"feeds" cbor:"feeds"`
	Ended bool           `json:"ended" cbor:"ended"`
	// LostFraction is the share of step time that firing alerts cost.
	LostFraction float64 `json:"lost_fraction" cbor:"lost_fraction"`
	// LastSeen is the wall time of the latest output. It is zero in a batch report.
	LastSeen time.Time `json:"last_seen,omitzero" cbor:"last_seen,omitzero"`

	// Outcome is that of the latest attempt.
	Outcome  model.Outcome `json:"outcome" cbor:"outcome,omitempty"`
	Attempts int           `json:"attempts" cbor:"attempts,omitempty"`
	// SchedulerID is empty unless the input states it.
	SchedulerID string `json:"scheduler_id,omitempty" cbor:"scheduler_id,omitempty"`
	// Excluded lists the input that is currently not evaluated, with the cause.
	Excluded []profile.InputError `json:"excluded,omitempty" cbor:"excluded,omitempty"`
	// NotEvaluated is the reason why no step could be evaluated, or empty.
	NotEvaluated string `json:"not_evaluated,omitempty" cbor:"not_evaluated,omitempty"`
}

func newCounts(status *engine.Status) Counts {
	return Counts{
		Ranks: status.Ranks, Steps: status.Steps, World: status.World, Hosts: len(status.Hosts), Feeds: status.Feeds,
		Ended: status.Ended, LostFraction: status.LostFraction, LastSeen: status.LastSeen,
		Outcome: status.Outcome, Attempts: len(status.Attempts), SchedulerID: status.SchedulerID,
		Excluded: status.Excluded, NotEvaluated: status.NotEvaluated, IsRankCountUnknown: status.IsRankCountUnknown,
	}
}

// withDefaults fills in the fields that a job lacks before its first Update, or in state format 1.
func (c Counts) withDefaults() Counts {
	c.Feeds = append([]profile.Feed{}, c.Feeds...)
	c.Attempts = max(c.Attempts, 1)
	c.Outcome = cmp.Or(c.Outcome, model.OutcomeUnknown)
	return c
}

// Stats holds a job's statistics from one feed, selected by compareFeedCoverage.
type Stats struct {
	Feed profile.Feed `json:"feed"`
	// Stages counts the sets of ranks that do the same work.
	Stages int `json:"stages"`
	// WarmUp is set when the means exclude a warm-up step.
	WarmUp bool `json:"warm_up_left_out"`
	// Mean is over all ranks.
	Mean    Breakdown `json:"mean"`
	Ranks   []Rank    `json:"per_rank"`
	CommOps CommOps   `json:"comm_ops"`
	// Transports is empty unless the feed records link traffic.
	Transports []Transport `json:"transports,omitempty"`

	// ops is a copy of each rank's totals, from which CommOps is built outside the lock.
	ops []rankOps
}

// Charts holds a job's time series. A field without data is nil.
type Charts struct {
	// Recent has one column per step for the latest steps. Whole is the downsampled run, and is set only
	// if Recent does not cover all steps.
	Recent *HeatMap   `json:"recent,omitempty"`
	Whole  *HeatMap   `json:"whole,omitempty"`
	Log    []LogPoint `json:"log,omitempty"`
}

// Document returns the whole report.
func (h *History) Document() *Document { return h.buildDocument(func(string) bool { return true }) }

// Overview returns the report with the statistics of the named jobs only.
func (h *History) Overview(detailed ...string) *Document {
	return h.buildDocument(func(job string) bool { return slices.Contains(detailed, job) })
}

func (h *History) buildDocument(detailed func(job string) bool) *Document {
	h.documentMu.Lock()
	defer h.documentMu.Unlock()
	doc := h.snapshot(detailed)
	// This dominates the cost for a large job, so it runs without h.mu and does not block Frame.
	for i := range doc.Jobs {
		job := &doc.Jobs[i]
		if s := job.Stats; s != nil {
			s.CommOps, s.ops = buildCommOps(s.Ranks, s.ops), nil
			job.Notes = append(job.Notes, s.notes()...)
		}
	}
	return doc
}

func (h *History) snapshot(detailed func(job string) bool) *Document {
	h.mu.Lock()
	defer h.mu.Unlock()
	doc := &Document{
		Jobs: []Job{}, Problems: h.problems.list(), FleetAlerts: []Alert{}, Notes: []string{},
		Live: h.scope.Live, Watching: append([]string{}, h.scope.Watching...),
		InputFormats: append([]string{}, h.scope.InputFormats...),
	}
	for _, problem := range h.activeProblems {
		if slices.Contains(h.scope.Watching, problem.Path) {
			doc.UnreadableDirectories = append(doc.UnreadableDirectories, problem)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(h.jobs)) {
		history := h.jobs[name]
		if history.hasOnlyEvents() {
			continue
		}
		if name == fleetJobName {
			doc.FleetAlerts = h.listAlerts(history)
			continue
		}
		job := Job{
			Job: name, Counts: history.Counts.withDefaults(), Alerts: h.listAlerts(history), Notes: []string{},
			Goodput: history.goodput.report(history.Counts.World),
		}
		if !h.scope.Live {
			job.LastSeen = time.Time{}
		}
		job.Verdict = formatVerdict(&job)
		if history.details != nil && detailed(name) {
			history.details.fillStatistics(&job)
		}
		if history.details == nil && history.Evicted && job.Steps > 0 {
			job.Notes = append(job.Notes, droppedDetailsNote)
		}
		doc.Jobs = append(doc.Jobs, job)
	}
	return doc
}

func (h *History) listAlerts(job *jobHistory) []Alert {
	alerts := append([]Alert{}, job.Alerts...)
	for i := range alerts {
		alerts[i].Headline = alerts[i].FormatHeadline()
		alerts[i].Silenced = h.scope.Silenced != nil && h.scope.Silenced(alerts[i].Alert)
	}
	slices.SortFunc(alerts, compareUrgency)
	return alerts
}

// fillStatistics adds the statistics to job.
func (d *jobDetails) fillStatistics(job *Job) {
	job.Charts = &Charts{}
	if d.Log != nil {
		job.Training, job.Charts.Log = d.Log.training(), slices.Clone(d.Log.Points.all())
	}
	if len(d.Feeds) > 0 {
		slices.MaxFunc(slices.Collect(maps.Values(d.Feeds)), compareFeedCoverage).fillStatistics(job)
	}
	job.Notes = feedNotes(job, len(d.Feeds))
}

func (f *feedTotals) fillStatistics(job *Job) {
	ranks := f.sortedRanks()
	job.Stats = &Stats{Feed: f.Feed, WarmUp: f.WarmUp && f.Steps > 1, Ranks: make([]Rank, 0, len(ranks))}
	job.Stats.Transports = f.listTransports()
	var all stepTotals
	for _, rank := range ranks {
		job.Stats.Ranks = append(job.Stats.Ranks, rank.toRank(&rank.Total))
		job.Stats.Stages = max(job.Stats.Stages, rank.Stage+1)
		job.Stats.ops = append(job.Stats.ops, rank.Ops.clone())
		all.merge(&rank.Total)
	}
	job.Stats.Mean = all.breakdown()

	var named []*rankTotals
	for i := range job.Alerts {
		a := &job.Alerts[i]
		a.Compared = f.incidentMeans(a.ID, a.comparedRanks())
		for _, row := range a.Compared {
			if rank := f.Ranks[row.Rank]; len(named) < maxHeatRows && !slices.Contains(named, rank) {
				named = append(named, rank)
			}
		}
	}
	job.Charts.Recent = buildHeatMap(f.Heat.Recent, ranks, named)
	job.Charts.Whole = buildHeatMap(f.Heat.Whole, ranks, named)
}

// Job returns the named job, or nil.
func (d *Document) Job(name string) *Job {
	if i := slices.IndexFunc(d.Jobs, func(job Job) bool { return job.Job == name }); i >= 0 {
		return &d.Jobs[i]
	}
	return nil
}

// WriteJSON writes the document in the format of `analyze --json` and /api/v1/report.
func (d *Document) WriteJSON(w io.Writer) error { return json.NewEncoder(w).Encode(d) }
