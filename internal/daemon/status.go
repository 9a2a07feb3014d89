package daemon

import (
	runtimemetrics "runtime/metrics"
	"slices"
	"strings"
	"time"

	"monitord/internal/engine"
	"monitord/internal/goodput"
	"monitord/internal/hardware"
	"monitord/internal/points"
	"monitord/internal/profile"
	"monitord/internal/relay"
	"monitord/internal/report"
	"monitord/sink/delivery"
)

// Status is the response of /api/v1/status. Its counters start at zero when the daemon starts.
type Status struct {
	Version string `json:"version"`
	// Role is daemon, node or hub.
	Role    string    `json:"role"`
	Host    string    `json:"host"`
	Address string    `json:"address"`
	URL     string    `json:"url"`
	Started time.Time `json:"started"`
	Time    time.Time `json:"time"`
	// Paused is the reason why input is paused.
	Paused   string   `json:"paused,omitempty"`
	Watching []string `json:"watching"`

	// Files counts the streams that are tailed and the whole files that are still to be read.
	Files       int64 `json:"files"`
	ReadBytes   int64 `json:"read_bytes"`
	UnreadBytes int64 `json:"unread_bytes"`
	ShedBytes   int64 `json:"shed_bytes"`
	// LagSeconds is the time since reading was last caught up.
	LagSeconds float64 `json:"lag_seconds"`
	// Problems counts input errors, and ActiveProblems lists the conditions that still apply.
	Problems       int64                `json:"problems"`
	ActiveProblems []profile.InputError `json:"troubles,omitempty"`
	// MetadataCalls counts the stat and list calls on watched directories.
	MetadataCalls int64 `json:"metadata_calls"`

	StateDir    string `json:"state_dir"`
	StateBytes  int64  `json:"state_bytes"`
	OutboxBytes int64  `json:"outbox_bytes"`
	MemoryBytes int64  `json:"memory_bytes"`
	// Rebuilt is the reason why the daemon started with empty state.
	Rebuilt string `json:"rebuilt,omitempty"`

	// Hardware lists the configured sources of hardware evidence.
	Hardware []hardware.SourceStatus `json:"hardware,omitempty"`

	Deliveries []delivery.Status `json:"deliveries"`
	Relay      *RelayStatus      `json:"intake,omitempty"`
	// Report omits the statistics. It is nil on a node.
	Report *report.Document `json:"report,omitempty"`

	// jobs holds the jobs in memory. One without a name holds the alerts that concern all jobs.
	jobs []*engine.Status
	// getGoodput is set whenever jobs is.
	getGoodput func(job string) *goodput.Report
}

// RelayStatus describes the input of a hub.
type RelayStatus struct {
	relay.Status
	Nodes       int      `json:"nodes"`
	SilentNodes []string `json:"silent_nodes"`
}

// publishStatus replaces the snapshot that other goroutines read.
func (d *daemon) publishStatus() *Status {
	s := &Status{
		Version: d.Version, Role: "daemon", Host: d.Config.NodeName(),
		Address: d.server.Address(), URL: d.server.URL(), Started: d.startTime, Time: time.Now(),
		StateDir: d.stateDir, StateBytes: d.store.Size(), MemoryBytes: getMemoryUsage(), Deliveries: []delivery.Status{},
	}
	if d.commitError != nil {
		s.Paused = d.commitError.Error()
	}
	if err := d.store.Rebuilt(); err != nil {
		s.Rebuilt = err.Error()
	}
	for _, queue := range d.store.Stats() {
		s.OutboxBytes += queue.Bytes
	}
	s.Hardware = d.hardware.collector.Status()
	d.source.fillStatus(s)
	d.consumer.fillStatus(s)
	d.status.Store(s)
	return s
}

func getMemoryUsage() int64 {
	samples := []runtimemetrics.Sample{
		{Name: "/memory/classes/total:bytes"}, {Name: "/memory/classes/heap/released:bytes"},
	}
	runtimemetrics.Read(samples)
	return int64(samples[0].Value.Uint64() - samples[1].Value.Uint64())
}

func (s *Status) health() points.Health {
	h := points.Health{
		Host: s.Host, Uptime: s.Time.Sub(s.Started), Lag: time.Duration(s.LagSeconds * float64(time.Second)),
		Files: s.Files, ReadBytes: s.ReadBytes, Problems: s.Problems, ShedBytes: s.ShedBytes,
		OutboxBytes: s.OutboxBytes, StateBytes: s.StateBytes, MemoryBytes: s.MemoryBytes,
	}
	for _, receiver := range s.Deliveries {
		h.Dropped += receiver.Dropped
		h.Rejected += receiver.Rejected
	}
	h.Jobs = slices.Grow(h.Jobs, len(s.jobs))
	compareNames := func(a, b *engine.Status) int { return strings.Compare(a.Job, b.Job) }
	for _, j := range slices.SortedFunc(slices.Values(s.jobs), compareNames) {
		h.Jobs = append(h.Jobs, points.JobHealth{Status: *j, Goodput: s.getGoodput(j.Job)})
	}
	return h
}
