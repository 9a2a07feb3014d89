package goodput

import (
	"math"
	"time"
)

// Category is a use of wall time.
type Category uint8

// The categories. The values are persisted.
const (
	Productive Category = iota
	Startup
	Redone
	Downtime
	Hang
	Checkpoint
	SlowRank
	Stall
	Unknown
	categoryCount
)

var categoryNames = [categoryCount]string{
	"productive", "startup", "redone", "downtime", "hang", "checkpoint", "slow_rank", "stall", "unknown",
}

// LostCategories lists every category except Productive.
var LostCategories = []Category{Startup, Redone, Downtime, Hang, Checkpoint, SlowRank, Stall, Unknown}

// String returns the category's name in JSON, InfluxDB and Prometheus.
func (c Category) String() string { return categoryNames[c] }

// breakdown is a duration per Category.
type breakdown [categoryCount]time.Duration

func (b *breakdown) total() time.Duration {
	var sum time.Duration
	for _, duration := range b {
		sum += duration
	}
	return sum
}

func (b *breakdown) add(other *breakdown) {
	for category, duration := range other {
		b[category] += duration
	}
}

// move reassigns up to limit from one category to another.
func (b *breakdown) move(from, to Category, limit time.Duration) {
	moved := max(0, min(b[from], limit))
	b[from] -= moved
	b[to] += moved
}

// Report is a job's goodput. Its JSON form is a public interface.
type Report struct {
	// Fraction is ProductiveSeconds / WallSeconds.
	Fraction          float64 `json:"fraction"`
	WallSeconds       float64 `json:"wall_s"`
	ProductiveSeconds float64 `json:"productive_s"`
	// LostSeconds has an entry for each of LostCategories, by name.
	LostSeconds map[string]float64 `json:"lost_s"`
	// LostDeviceHours is the lost time multiplied by the world size, or nil if that is unknown.
	LostDeviceHours *float64 `json:"lost_device_hours,omitempty"`
	// Source is the name of the source that the times come from.
	Source string `json:"source"`
	// Timeline is used by the page.
	Timeline Timeline `json:"-"`
}

// Timeline shows when the time was lost. It omits attempts before the latest maxRuns.
type Timeline struct {
	Start time.Time `json:"start"`
	// Segments are consecutive. Each holds the seconds of the categories that occur in it, by name.
	Segments []map[string]float64 `json:"segments"`
	// Attempts lists the attempts that completed a step.
	Attempts []Attempt `json:"attempts"`
}

// Attempt is the extent of one attempt. Its times are in seconds since Timeline.Start.
type Attempt struct {
	StartSeconds float64 `json:"start_s"`
	EndSeconds   float64 `json:"end_s"`
	FirstStep    int64   `json:"first_step"`
	LastStep     int64   `json:"last_step"`
}

// newReport returns nil if the account covers no time.
func newReport(source string, a *account, worldSize int) *Report {
	totals := a.totals()
	wall := totals.total()
	if wall <= 0 {
		return nil
	}
	report := &Report{
		Fraction:          math.Round(1e6*float64(totals[Productive])/float64(wall)) / 1e6,
		WallSeconds:       toSeconds(wall),
		ProductiveSeconds: toSeconds(totals[Productive]),
		LostSeconds:       make(map[string]float64, len(LostCategories)),
		Source:            source,
		Timeline:          Timeline{Start: time.Unix(0, a.start).UTC(), Attempts: a.attempts},
	}
	for _, category := range LostCategories {
		report.LostSeconds[category.String()] = toSeconds(totals[category])
	}
	if worldSize > 0 {
		report.LostDeviceHours = new(math.Round(1e6*(wall-totals[Productive]).Hours()*float64(worldSize)) / 1e6)
	}
	for _, segment := range a.segments {
		seconds := make(map[string]float64)
		for category, duration := range segment {
			if duration > 0 {
				seconds[Category(category).String()] = duration.Seconds()
			}
		}
		report.Timeline.Segments = append(report.Timeline.Segments, seconds)
	}
	return report
}

func toSeconds(duration time.Duration) float64 {
	return float64(duration.Round(time.Microsecond)/time.Microsecond) / 1e6
}
