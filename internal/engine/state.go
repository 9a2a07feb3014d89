package engine

import (
	"errors"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"

	"monitord/internal/codec"
	"monitord/internal/join"
	"monitord/internal/profile"
)

// The saved state has these keys, which sort in the order in which they must be loaded:
//
//	evicted/JOB              the attempts of an evicted job
//	job/JOB
//	outage
//	pending/FEED/PAGE/JOB    one page of the summaries that await their frame
const (
	evictedPrefix = "evicted/"
	jobPrefix     = "job/"
	outageKey     = "outage"
	pagePrefix    = "pending/"
)

// Save returns the state that has changed since the last call, by key. A nil
// value means that the key is to be deleted.
func (e *Engine) Save() (map[string][]byte, error) {
	states := make(map[string]any, len(e.dirtyKeys))
	for key := range e.dirtyKeys {
		if name, isJob := strings.CutPrefix(key, jobPrefix); isJob {
			e.collectJobState(name, states)
		} else if key == outageKey {
			states[key] = &e.outage
		} else if evicted := e.evicted[strings.TrimPrefix(key, evictedPrefix)]; evicted != nil {
			states[key] = evicted
		} else {
			states[key] = nil
		}
	}
	// Iterating over a cleared map costs as much as its former size.
	e.dirtyKeys = make(map[string]bool)
	saved := make(map[string][]byte, len(states))
	for key, state := range states {
		saved[key] = nil
		if state == nil {
			continue
		}
		encoded, err := codec.Marshal(state)
		if err != nil {
			return nil, fmt.Errorf("encode the state of %s: %w", key, err)
		}
		saved[key] = encoded
	}
	return saved, nil
}

// collectJobState adds a job and its changed pages to states, and nil for those that no longer exist.
func (e *Engine) collectJobState(name string, states map[string]any) {
	states[jobPrefix+name] = nil
	for _, key := range e.pageKeys[name] {
		states[key] = nil
	}
	delete(e.pageKeys, name)
	j := e.jobs[name]
	if j == nil {
		return
	}
	states[j.key] = j
	for feed, joiner := range j.Joiners {
		for page, changed := range joiner.Pages() {
			key := fmt.Sprintf("%s%s/%016x/%s", pagePrefix, url.PathEscape(string(feed)), page.Number, name)
			e.pageKeys[name] = append(e.pageKeys[name], key)
			if changed {
				states[key] = page
			} else {
				delete(states, key)
			}
		}
	}
}

// Load restores what Save returned under a key. Keys must come in ascending order.
func (e *Engine) Load(key string, saved []byte) error {
	var err error
	switch {
	case strings.HasPrefix(key, jobPrefix):
		err = e.loadJob(strings.TrimPrefix(key, jobPrefix), saved)
	case strings.HasPrefix(key, pagePrefix):
		err = e.loadPage(key, saved)
	case strings.HasPrefix(key, evictedPrefix):
		evicted := new(evictedJob)
		e.evicted[strings.TrimPrefix(key, evictedPrefix)] = evicted
		err = codec.Unmarshal(saved, evicted)
	case key == outageKey:
		e.outage.isChanged = true
		err = codec.Unmarshal(saved, &e.outage)
	default:
		err = errors.New("unknown key")
	}
	if err != nil {
		return fmt.Errorf("decode the state of %s: %w", key, err)
	}
	return nil
}

func (e *Engine) loadJob(name string, saved []byte) error {
	j := newJob(e, name)
	j.Lifecycle.Phase = 0
	if err := codec.Unmarshal(saved, j); err != nil {
		return err
	}
	j.feeds = slices.Sorted(maps.Keys(j.Joiners))
	if j.Lifecycle.Phase == 0 {
		if err := j.migrateFormat1(saved); err != nil {
			return err
		}
	}
	if j.Lifecycle.Phase == phaseInactive {
		e.inactiveJobs[name] = j
	}
	e.jobs[name], e.changedJobs[name] = j, j
	j.beginCatchUp()
	e.timers.schedule(j, e.clock)
	return nil
}

func (e *Engine) loadPage(key string, saved []byte) error {
	parts := strings.SplitN(key, "/", 4)
	feed, _ := url.PathUnescape(parts[1])
	j := e.jobs[parts[len(parts)-1]]
	if j == nil || j.Joiners[profile.Feed(feed)] == nil {
		return errors.New("its job or feed is unknown")
	}
	page := new(join.Page)
	if err := codec.Unmarshal(saved, page); err != nil {
		return err
	}
	j.Joiners[profile.Feed(feed)].Restore(page)
	e.pageKeys[j.Name] = append(e.pageKeys[j.Name], key)
	return nil
}
