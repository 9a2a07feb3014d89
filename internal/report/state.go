package report

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"monitord/internal/codec"
)

// Keys of the stored state. A prefix is followed by the job name.
const (
	summaryPrefix = "summary/"
	detailsPrefix = "details/"
	goodputPrefix = "goodput/"
	problemsKey   = "problems"
)

// maxSaveBytesPerSecond limits the average write rate of each key.
const maxSaveBytesPerSecond = 16 << 10

// minGoodputSaveInterval is the minimum time between two writes of a job's goodput. Steps that
// a crash loses in between are accounted for by the next step, like those that a log omits.
const minGoodputSaveInterval = 10 * time.Second

// saveState rate-limits the writes of one key to maxSaveBytesPerSecond.
type saveState struct {
	changed bool
	due     time.Time
}

// forceSave makes the next Save write the key.
func (s *saveState) forceSave() { *s = saveState{changed: true} }

// Save applies the retention time and returns the changed state by key; a nil value means delete. Alert
// changes are always included. Statistics are rate-limited, so they may lack the last steps after a crash.
func (h *History) Save() (map[string][]byte, error) { return h.save(false) }

// SaveAll is Save without the rate limit, for a clean shutdown.
func (h *History) SaveAll() (map[string][]byte, error) { return h.save(true) }

func (h *History) save(all bool) (map[string][]byte, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	now := h.now()
	h.expire(now)
	changes := make(map[string][]byte)
	for _, key := range h.deletedKeys {
		changes[key] = nil
	}
	h.deletedKeys = nil

	var failed error
	write := func(prefix, name string, s *saveState, minInterval time.Duration, value any) {
		if !s.changed || !all && now.Before(s.due) {
			return
		}
		state, err := codec.Marshal(value)
		if err != nil {
			failed = errors.Join(failed, fmt.Errorf("save report state %q: %w", prefix+name, err))
			return
		}
		changes[prefix+name] = state
		*s = saveState{due: now.Add(max(minInterval, time.Duration(len(state))*time.Second/maxSaveBytesPerSecond))}
	}
	for name, job := range h.jobs {
		write(summaryPrefix, name, &job.summarySaveState, 0, &job.jobSummary)
		write(detailsPrefix, name, &job.detailsSaveState, 0, job.details)
		write(goodputPrefix, name, &job.goodput.saveState, minGoodputSaveInterval, &job.goodput.tracker)
	}
	write(problemsKey, "", &h.problemsSaveState, 0, &h.problems)
	return changes, failed
}

// Load restores one key that Save returned. Keys may come in any order.
func (h *History) Load(key string, state []byte) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	var target any
	if name, ok := strings.CutPrefix(key, summaryPrefix); ok {
		target = &h.getOrCreateJob(name).jobSummary
		defer h.jobs[name].failPendingRootCauses()
	} else if name, ok := strings.CutPrefix(key, detailsPrefix); ok {
		target = &h.getOrCreateJob(name).details
	} else if name, ok := strings.CutPrefix(key, goodputPrefix); ok {
		target = &h.getOrCreateJob(name).goodput.tracker
	} else if key == problemsKey {
		target = &h.problems
	} else {
		return fmt.Errorf("load report state: unknown key %q", key)
	}
	if err := codec.Unmarshal(state, target); err != nil {
		return fmt.Errorf("load report state %q: %w", key, err)
	}
	return nil
}
