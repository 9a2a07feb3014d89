package points

import (
	"strings"
	"time"

	"monitord/internal/alert"
	"monitord/internal/engine"
	"monitord/internal/goodput"
)

// HealthInterval is how often the dashboards expect Recorder.Health to be called.
const HealthInterval = 10 * time.Second

// Health is the daemon's status. Its counters are reset when the daemon starts.
type Health struct {
	Host   string        `cbor:"Host"`
	Uptime time.Duration `cbor:"Uptime"`
	// Lag is the time since reading last caught up with the input.
	Lag       time.Duration `cbor:"Lag"`
	Files     int64         `cbor:"Files"`
	ReadBytes int64         `cbor:"ReadBytes"`
	Problems  int64         `cbor:"Problems"`
	ShedBytes int64         `cbor:"ShedBytes"`
	// OutboxBytes is the size of undelivered items. Dropped counts the items lost to the outbox's size
	// limit, and Rejected those that a receiver permanently rejected.
	OutboxBytes int64 `cbor:"OutboxBytes"`
	Dropped     int64 `cbor:"Dropped"`
	Rejected    int64 `cbor:"Rejected"`
	StateBytes  int64 `cbor:"StateBytes"`
	MemoryBytes int64 `cbor:"MemoryBytes"`
	// Jobs is not relayed: a node evaluates no jobs.
	Jobs []JobHealth `cbor:"-"`
}

// JobHealth is a job's status. Resolved and historic alerts in it are ignored.
type JobHealth struct {
	engine.Status
	// Goodput is nil if unknown. A changed report must be a new value.
	Goodput *goodput.Report
}

// RecordHealth writes the current status with the wall-clock timestamp now: one point for the daemon, one per
// running job and one per firing alert. Dashboards use them to show an incident while a hung job writes no
// steps.
func (r *Recorder) RecordHealth(now time.Time, h Health) {
	l, timestamp := &r.points, now.UnixNano()
	all := map[alert.Severity]int{}
	var running int
	for _, j := range h.Jobs {
		firing := map[alert.Severity]int{}
		for i := range j.Alerts {
			a := &j.Alerts[i]
			if a.State != alert.Firing || a.Historic {
				continue
			}
			firing[a.Severity]++
			all[a.Severity]++
			l.begin("monitord")
			l.addTag("host", h.Host)
			l.addTag("job", j.Job)
			l.addTag("kind", string(a.Kind))
			l.addTag("scope", "alert")
			l.addTag("subject", a.Subject)
			l.addString("culprit_ranks", joinRanks(a.Ranks))
			l.addString("culprit_hosts", strings.Join(a.Hosts, ","))
			l.addAlertFields(a)
			l.end(timestamp + int64(i)) // alerts may have equal tags
		}
		if j.Job != "" {
			r.writeGoodput(&j, timestamp)
		}
		if j.Job == "" || j.Ended && len(firing) == 0 {
			continue
		}
		running++
		l.begin("monitord")
		l.addTag("host", h.Host)
		l.addTag("job", j.Job)
		l.addTag("scope", "job")
		l.addInt("ranks_seen", j.Ranks)
		if j.World > 0 {
			l.addInt("world", j.World)
			l.addRatio("coverage", float64(j.Ranks), float64(j.World))
		}
		l.addFloat("lost_fraction", j.LostFraction)
		l.addFiringCounts(firing)
		l.end(timestamp)
	}

	l.begin("monitord")
	l.addTag("host", h.Host)
	l.addTag("scope", "daemon")
	l.addInt64("uptime_s", int64(h.Uptime/time.Second))
	l.addMillis("lag_ms", h.Lag)
	l.addInt("jobs", running)
	l.addInt64("files", h.Files)
	l.addInt64("read_bytes", h.ReadBytes)
	l.addInt64("problems", h.Problems)
	l.addInt64("shed_bytes", h.ShedBytes)
	l.addInt("series", r.SeriesCount())
	l.addInt64("shed_points", r.ShedPointCount())
	l.addInt64("outbox_bytes", h.OutboxBytes)
	l.addInt64("dropped", h.Dropped)
	l.addInt64("rejected", h.Rejected)
	l.addInt64("state_bytes", h.StateBytes)
	l.addInt64("memory_bytes", h.MemoryBytes)
	l.addFiringCounts(all)
	l.end(timestamp)
}

func (l *lineEncoder) addFiringCounts(firing map[alert.Severity]int) {
	l.addInt("firing_critical", firing[alert.Critical])
	l.addInt("firing_warning", firing[alert.Warning])
	l.addInt("firing_info", firing[alert.Info])
}
