package points

import "time"

const day = 24 * time.Hour

// budgetShare is the percentage of Settings.MaxSeries up to which a measurement may add series.
// Measurements without one, including alerts, are never shed.
type budgetShare int

const (
	groupBudgetShare budgetShare = 50 // comm_group and link
	opBudgetShare    budgetShare = 75 // comm_op
	stepBudgetShare  budgetShare = 100
)

// seriesBudget counts the series that this daemon has created in InfluxDB.
type seriesBudget struct {
	// EvictedByDay counts the series of evicted jobs, by days since the epoch.
	EvictedByDay   map[int64]int
	changed        bool // EvictedByDay changed since Save
	seriesCount    int  // of active and evicted jobs
	shedPointCount int64
}

// admit reports whether the open point, whose tags must be complete, fits the budget. It cancels a point
// that would create a series above the limit for level.
func (r *Recorder) admit(j *jobState, level budgetShare) bool {
	series := r.points.seriesHash()
	if j.Series[series] {
		return true
	}
	if float64(r.budget.seriesCount) >= float64(r.settings.MaxSeries)*float64(level)/100 {
		r.budget.shedPointCount++
		r.points.cancel()
		return false
	}
	j.Series[series], j.changed = true, true
	r.budget.seriesCount++
	return true
}

func daysSinceEpoch(t time.Time) int64 { return t.Unix() / int64(day/time.Second) }

func (b *seriesBudget) addEvicted(series int, now time.Time) {
	if b.EvictedByDay == nil {
		b.EvictedByDay = map[int64]int{}
	}
	b.EvictedByDay[daysSinceEpoch(now)] += series
	b.changed = true
}

func (b *seriesBudget) expire(before time.Time) {
	for evictionDay, series := range b.EvictedByDay {
		if evictionDay < daysSinceEpoch(before) {
			delete(b.EvictedByDay, evictionDay)
			b.seriesCount -= series
			b.changed = true
		}
	}
}

// SeriesCount returns the number of series that count against the budget.
func (r *Recorder) SeriesCount() int { return r.budget.seriesCount }

// ShedPointCount returns the number of points dropped by the series budget since New.
func (r *Recorder) ShedPointCount() int64 { return r.budget.shedPointCount }
