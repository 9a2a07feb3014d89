package points

import (
	"slices"
	"time"

	"monitord/internal/join"
	"monitord/internal/profile"
	"monitord/internal/sketch"
)

const (
	windowWidth = time.Minute
	// previewIdleTime is the idle time after which an open window is written provisionally.
	previewIdleTime = 3 * time.Second
	// maxWindows limits a job's open windows. Only late frames open more than one per feed.
	maxWindows = 16
	// opTypes is the number of profile.Op values.
	opTypes = int(profile.SendRecv) + 1

	// The number of collectives per series up to which quartiles are exact.
	exactPerRank = 1 << 18
	exactPerHost = 64
)

// window holds the collectives of the steps that began in one minute.
type window struct {
	windowID
	series []*opSeries
	index  map[opKey]*opSeries

	idleSince time.Time // zero until the first Tick after a frame
	written   bool      // written since the last frame
	changed   bool      // changed since Save
	chunks    int       // number of value chunks saved
}

type windowID struct {
	feed    profile.Feed
	attempt int
	minute  int64
}

type opKey struct {
	Host  string     `cbor:"Host"`
	Rank  int        `cbor:"Rank"` // profile.Unknown for a whole host
	Group int        `cbor:"Group"`
	Op    profile.Op `cbor:"Op"`
}

// opSeries accumulates one comm_op point.
type opSeries struct {
	_               struct{} `cbor:",toarray"`
	Key             opKey
	Timestamp       int64
	GroupName       string
	Sketch          sketch.DurationSketch
	savedValueCount int // number of Sketch.Values already saved
}

func (j *jobState) getOrCreateWindow(id windowID) *window {
	for _, w := range j.windows {
		if w.windowID == id {
			return w
		}
	}
	w := &window{windowID: id, index: map[opKey]*opSeries{}}
	j.windows = append(j.windows, w)
	return w
}

// addCollectives selects the window by the frame's start time instead of each collective's end time, so
// that all ranks' windows hold the same steps despite clock skew.
func (r *Recorder) addCollectives(j *jobState, state *feedState, f *join.Frame) {
	id := windowID{f.Feed, f.Attempt, f.Start / int64(windowWidth)}
	if !slices.ContainsFunc(j.windows, func(w *window) bool { return w.windowID == id }) {
		atCapacity := len(j.windows) >= maxWindows
		r.closeWindowsIf(j, func(w *window) bool { return atCapacity || w.feed == f.Feed && !f.Late })
	}
	w := j.getOrCreateWindow(id)
	if w.written && !state.IsBursty {
		state.IsBursty, j.changed = true, true
	}
	w.changed, w.written, w.idleSince = true, false, time.Time{}

	perHost := state.Ranks > r.settings.PerRankLimit
	for i := range f.Ranks {
		s := &f.Ranks[i]
		key, exact, timestamp := opKey{Host: s.Host, Rank: s.Rank}, exactPerRank, s.Start
		if perHost {
			// Offset the timestamp, so that a late rank's point does not overwrite its host's earlier
			// point.
			key.Rank, exact, timestamp = profile.Unknown, exactPerHost, s.Start+int64(s.Rank)
		}
		// seriesCache avoids a map lookup per collective.
		r.seriesCache = append(r.seriesCache[:0], make([]*opSeries, (min(len(s.Groups), 1<<16)+1)*opTypes)...)
		for c := range s.Collectives {
			coll := &s.Collectives[c]
			group, op := min(int(coll.Group), len(s.Groups)), coll.Op
			if int(op) >= opTypes {
				op = profile.OtherOp
			}
			slot := &r.seriesCache[group*opTypes+int(op)]
			if *slot == nil {
				var name string
				if group < len(s.Groups) {
					name = s.Groups[group].Name
				}
				key.Group, key.Op = j.groupNumber(state, s.Rank, name), op
				if perHost || key.Group == maxGroups {
					name = ""
				}
				*slot = w.getOrCreateSeries(key, timestamp, name)
			}
			(*slot).Sketch.Add(coll.Duration, coll.Bytes, exact)
		}
	}
}

// getOrCreateSeries timestamps a new series with its first step instead of the minute, so that a reopened
// window adds a point and overwrites none.
func (w *window) getOrCreateSeries(key opKey, timestamp int64, groupName string) *opSeries {
	series := w.index[key]
	if series == nil {
		series = &opSeries{Key: key, Timestamp: timestamp, GroupName: groupName}
		w.index[key], w.series = series, append(w.series, series)
	}
	return series
}

func (r *Recorder) closeWindowsIf(j *jobState, shouldClose func(*window) bool) {
	j.windows = slices.DeleteFunc(j.windows, func(w *window) bool {
		if !shouldClose(w) {
			return false
		}
		r.writeWindow(j, w)
		for part := range w.chunks + 1 {
			r.deleted[windowKey(j.name, w.windowID, part)] = nil
		}
		return true
	})
}

func (r *Recorder) writeWindow(j *jobState, w *window) {
	if w.written {
		return
	}
	w.written = true
	l := &r.points
	for _, series := range w.series {
		l.begin("comm_op")
		l.addTag("feed", string(w.feed))
		l.addIntTag("group", series.Key.Group)
		l.addTag("host", series.Key.Host)
		l.addTag("job", j.name)
		l.addTag("op", series.Key.Op.String())
		l.addIntTag("rank", series.Key.Rank)
		if !r.admit(j, opBudgetShare) {
			continue
		}
		summary := sketch.Summarize(&series.Sketch)
		l.addInt("count", summary.Count)
		l.addNanosAsMillis("mean_ms", summary.Mean)
		l.addNanosAsMillis("std_ms", summary.Std)
		l.addNanosAsMillis("min_ms", summary.Min)
		l.addNanosAsMillis("q1_ms", summary.Q1)
		l.addNanosAsMillis("median_ms", summary.Median)
		l.addNanosAsMillis("q3_ms", summary.Q3)
		l.addNanosAsMillis("max_ms", summary.Max)
		l.addNanosAsMillis("sum_ms", summary.Sum)
		l.addTraffic(series.Sketch.Bytes, series.Sketch.SizedTime)
		if series.GroupName != "" {
			l.addString("group_name", series.GroupName)
		}
		l.addFlag("approximate", summary.Estimated)
		l.end(series.Timestamp)
	}
}
