// Package points encodes frames, log steps, alerts and health as InfluxDB line protocol, with the schema
// in docs/metrics.md. It does no I/O and reads no clock: the same calls produce the same bytes, with or
// without Save and Load between them.
package points

import (
	"maps"
	"slices"
	"time"

	"monitord/internal/engine"
	"monitord/internal/join"
	"monitord/internal/profile"
	"monitord/internal/setting"
)

// Settings configures a Recorder.
type Settings struct {
	// MaxSeries limits the series cardinality; see budgetShare.
	MaxSeries int `toml:"max_series"`
	// SeriesRetention is how long an evicted job's series count against MaxSeries. They stay in InfluxDB
	// until its retention policy removes them.
	SeriesRetention setting.Duration `toml:"series_retention"`
	// PerRankLimit is the largest rank count for which comm_op is written per rank instead of per host.
	PerRankLimit int `toml:"per_rank_limit"`
}

// DefaultSettings returns a MaxSeries 20% below InfluxDB 1's default limit of a million series.
func DefaultSettings() Settings {
	return Settings{MaxSeries: 800_000, SeriesRetention: setting.For(30 * day), PerRankLimit: 256}
}

// Validate returns an error that names the first invalid key.
func (s Settings) Validate() error {
	switch {
	case s.MaxSeries < 1:
		return setting.Errorf("max_series", "is %d; it must be at least 1", s.MaxSeries)
	case s.PerRankLimit < 1:
		return setting.Errorf("per_rank_limit", "is %d; it must be at least 1", s.PerRankLimit)
	}
	return nil
}

// Recorder collects points until Take. It is not safe for concurrent use.
type Recorder struct {
	settings       Settings
	points, alerts lineEncoder
	jobs           map[string]*jobState
	budget         seriesBudget
	now            time.Time // time of the latest Tick
	// deleted holds the keys that the next Save deletes.
	deleted map[string][]byte

	// seriesCache is a scratch buffer of addCollectives.
	seriesCache []*opSeries
}

type jobState struct {
	name string
	catalog
	changed bool // catalog changed since Save
	windows []*window
	// lastGoodput is the latest goodput point written. It is not stored.
	lastGoodput goodputPoint
}

// catalog is the part of a job's state that seldom changes.
type catalog struct {
	Series map[uint64]bool             `cbor:"Series"`
	Feeds  map[profile.Feed]*feedState `cbor:"Feeds"`
	// RecentAlertPoints identifies the latest alert points.
	RecentAlertPoints []pointIdentity `cbor:"Stamps"`
}

type feedState struct {
	Attempt int `cbor:"Attempt"`
	// Ranks is the maximum of present and missing ranks over the attempt's frames.
	Ranks int `cbor:"Ranks"`
	// Groups holds, for each rank, the hashes of its communicators' names in the
	// order in which it first used them.
	Groups map[int][]uint64 `cbor:"Groups"`
	// IsBursty is set once a frame has arrived for a window that was already previewed. It disables
	// further previews.
	IsBursty bool `cbor:"Resumes"`
}

// New returns an empty Recorder.
func New(settings Settings) *Recorder {
	return &Recorder{settings: settings, jobs: map[string]*jobState{}, deleted: map[string][]byte{}}
}

// Configure replaces the settings.
func (r *Recorder) Configure(settings Settings) { r.settings = settings }

func (r *Recorder) getOrCreateJob(name string) *jobState {
	if r.jobs[name] == nil {
		r.jobs[name] = &jobState{name: name, Series: map[uint64]bool{}, Feeds: map[profile.Feed]*feedState{}}
	}
	return r.jobs[name]
}

func (j *jobState) getFeedState(f *join.Frame) *feedState {
	state := j.Feeds[f.Feed]
	if state == nil || state.Attempt != f.Attempt && !f.Late {
		state = &feedState{Attempt: f.Attempt, Groups: map[int][]uint64{}}
		j.Feeds[f.Feed], j.changed = state, true
	}
	if ranks := len(f.Ranks) + len(f.Missing); ranks > state.Ranks {
		state.Ranks, j.changed = ranks, true
	}
	return state
}

// Apply records the engine's events.
func (r *Recorder) Apply(events ...engine.Event) {
	for _, event := range events {
		switch e := event.(type) {
		case engine.FrameClosed:
			r.RecordFrame(e.Frame)
		case engine.StepsLogged:
			r.RecordLogSteps(e.Job, e.Steps, e.ReceivedAt)
		case engine.AlertChanged:
			r.RecordAlert(e.Alert)
		case engine.JobEnded:
			r.CloseWindows(e.Job)
		case engine.JobEvicted:
			r.EvictJob(e.Job)
		}
	}
}

// RecordFrame records one step. A late frame writes only per-rank points.
func (r *Recorder) RecordFrame(f *join.Frame) {
	if len(f.Ranks) == 0 {
		return
	}
	j := r.getOrCreateJob(f.Job)
	state := j.getFeedState(f)
	ratios := selfTimeRatios(f)
	r.writeSteps(j, f, ratios)
	r.addCollectives(j, state, f)
	if !f.Late {
		r.writeJob(f, ratios)
	}
	// The number of groups and links grows with the rank count, so large jobs are sampled.
	if every := (state.Ranks-1)/r.settings.PerRankLimit + 1; f.Step%int64(every) == 0 {
		r.writeLinks(j, f)
		if !f.Late {
			r.writeGroups(j, state, f)
		}
	}
}

// Tick closes the windows that have been idle for windowWidth. Finished output may have no end marker, so
// it also previews a window after previewIdleTime, unless the feed is bursty. Call it about once a second.
// Idle time is not counted for a job while isLagging, which may be nil, returns true.
func (r *Recorder) Tick(now time.Time, isLagging func(job string) bool) {
	r.now = now
	r.budget.expire(now.Add(-r.settings.SeriesRetention.Duration))
	for _, j := range r.jobs {
		waiting := len(j.windows) > 0 && isLagging != nil && isLagging(j.name)
		r.closeWindowsIf(j, func(w *window) bool {
			if w.idleSince.IsZero() || waiting {
				w.idleSince = now
			}
			idleTime := now.Sub(w.idleSince)
			if state := j.Feeds[w.feed]; idleTime >= previewIdleTime && state != nil && !state.IsBursty {
				r.writeWindow(j, w)
			}
			return idleTime >= windowWidth
		})
	}
}

// CloseWindows writes and closes the job's open windows. The job may resume later.
func (r *Recorder) CloseWindows(job string) {
	if j := r.jobs[job]; j != nil {
		r.closeWindowsIf(j, func(*window) bool { return true })
	}
}

// Preview writes the open windows without closing them. Call it on shutdown. If more frames arrive later,
// the complete points overwrite these.
func (r *Recorder) Preview() {
	for _, name := range slices.Sorted(maps.Keys(r.jobs)) {
		for _, w := range r.jobs[name].windows {
			r.writeWindow(r.jobs[name], w)
		}
	}
}

// EvictJob deletes the state of an evicted job.
func (r *Recorder) EvictJob(job string) {
	j := r.jobs[job]
	if j == nil {
		return
	}
	r.CloseWindows(job)
	r.budget.addEvicted(len(j.Series), r.now)
	r.deleted[catalogKey(job)] = nil
	delete(r.jobs, job)
}

// PendingBytes returns the number of buffered bytes.
func (r *Recorder) PendingBytes() int { return len(r.points.buf) + len(r.alerts.buf) }

// Take returns the lines buffered since the last call: alert points, and all other points. The slices are
// valid until the next call of any method.
func (r *Recorder) Take() (alerts, points []byte) { return r.alerts.take(), r.points.take() }
