package points

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"monitord/internal/codec"
	"monitord/internal/profile"
)

// The saved state has these keys:
//
//	budget
//	job/JOB                                the catalog
//	window/FEED/ATTEMPT/MINUTE/0/JOB       the series, without their exact values
//	window/FEED/ATTEMPT/MINUTE/N/JOB       the values that one Save added, by series
//
// so that each exact value is written once, however often the window is saved.
const budgetKey = "budget"

func catalogKey(job string) string { return "job/" + job }

func windowKey(job string, id windowID, part int) string {
	return fmt.Sprintf("window/%s/%d/%d/%d/%s", id.feed, id.attempt, id.minute, part, job)
}

// Save returns the state that changed since the last call. A nil value means delete.
func (r *Recorder) Save() (map[string][]byte, error) {
	changes := r.deleted
	r.deleted = map[string][]byte{}
	var failure error
	put := func(key string, value any) {
		var err error
		changes[key], err = codec.Marshal(value)
		failure = errors.Join(failure, err)
	}
	if r.budget.changed {
		put(budgetKey, r.budget.EvictedByDay)
		r.budget.changed = false
	}
	for name, j := range r.jobs {
		if j.changed {
			put(catalogKey(name), &j.catalog)
			j.changed = false
		}
		for _, w := range j.windows {
			if !w.changed {
				continue
			}
			w.changed = false
			headers, chunk := w.takeUnsaved()
			put(windowKey(name, w.windowID, 0), headers)
			if len(chunk) > 0 {
				w.chunks++
				put(windowKey(name, w.windowID, w.chunks), chunk)
			}
		}
	}
	return changes, failure
}

func (w *window) takeUnsaved() (headers []opSeries, chunk map[int][]time.Duration) {
	headers, chunk = make([]opSeries, len(w.series)), map[int][]time.Duration{}
	for i, series := range w.series {
		values := series.Sketch.Values
		if series.savedValueCount < len(values) {
			chunk[i], series.savedValueCount = values[series.savedValueCount:], len(values)
		}
		headers[i] = *series
		headers[i].Sketch.Values = nil
	}
	return headers, chunk
}

// Load restores one key, in any order, into a new Recorder.
func (r *Recorder) Load(key string, state []byte) error {
	switch kind, rest, _ := strings.Cut(key, "/"); kind {
	case budgetKey:
		err := codec.Unmarshal(state, &r.budget.EvictedByDay)
		for _, series := range r.budget.EvictedByDay {
			r.budget.seriesCount += series
		}
		return err
	case "job":
		j := r.getOrCreateJob(rest)
		err := codec.Unmarshal(state, &j.catalog)
		r.budget.seriesCount += len(j.Series)
		return err
	case "window":
		return r.loadWindow(strings.SplitN(rest, "/", 5), state)
	}
	return fmt.Errorf("unknown state key %q", key)
}

func (r *Recorder) loadWindow(key []string, state []byte) error {
	if len(key) < 5 {
		return fmt.Errorf("window key has %d components, expected 5", len(key))
	}
	attempt, attemptErr := strconv.Atoi(key[1])
	minute, minuteErr := strconv.ParseInt(key[2], 10, 64)
	part, partErr := strconv.Atoi(key[3])
	if err := errors.Join(attemptErr, minuteErr, partErr); err != nil {
		return err
	}
	w := r.getOrCreateJob(key[4]).getOrCreateWindow(windowID{profile.Feed(key[0]), attempt, minute})
	w.chunks = max(w.chunks, part)

	var headers []opSeries
	var chunk map[uint32][]time.Duration
	var target any = &chunk
	if part == 0 {
		target = &headers
	}
	if err := codec.Unmarshal(state, target); err != nil {
		return err
	}
	for i, header := range headers {
		series := w.seriesAt(i)
		values := series.Sketch.Values
		*series, w.index[header.Key] = header, series
		series.restore(values)
	}
	for i, values := range chunk {
		w.seriesAt(int(i)).restore(values)
	}
	return nil
}

// seriesAt returns the series with index i, creating placeholders if part 0 is not loaded yet.
func (w *window) seriesAt(i int) *opSeries {
	for len(w.series) <= i {
		w.series = append(w.series, &opSeries{})
	}
	return w.series[i]
}

// restore appends stored values, unless the sketch has been converted to a histogram that includes them.
func (s *opSeries) restore(values []time.Duration) {
	if s.Sketch.Histogram == nil {
		s.Sketch.Values = append(s.Sketch.Values, values...)
		s.savedValueCount = len(s.Sketch.Values)
	}
}
