package engine

import (
	"time"

	"monitord/internal/model"
)

// maxEvictedJobs bounds evictedJobs. The oldest entry is deleted first.
const maxEvictedJobs = 1000

// evictedJobs retains, by name, the attempts of the evicted jobs that failed or were cancelled, because a
// scheduler can take days to run their next attempt.
type evictedJobs map[string]*evictedJob

type evictedJob struct {
	Attempts []attemptRecord `cbor:"Attempts"`
	LastSeen time.Time       `cbor:"LastSeen"`
}

func (j *job) saveEvictedAttempts() {
	outcome, e := j.getOutcome(), j.engine
	if !j.HasOutput || j.isHistoric() || outcome != model.OutcomeFailed && outcome != model.OutcomeCancelled {
		return
	}
	if len(e.evicted) >= maxEvictedJobs {
		var oldest string
		for name, evicted := range e.evicted {
			if oldest == "" || evicted.LastSeen.Before(e.evicted[oldest].LastSeen) {
				oldest = name
			}
		}
		e.setEvicted(oldest, nil)
	}
	j.Attempts.getLatest().Outcome = outcome
	e.setEvicted(j.Name, &evictedJob{Attempts: j.Attempts.Records, LastSeen: j.LastSeen})
}

// restoreEvictedAttempts makes a new job continue the attempts of an evicted job with the same name.
func (j *job) restoreEvictedAttempts() {
	evicted := j.engine.evicted[j.Name]
	if evicted == nil {
		return
	}
	j.engine.setEvicted(j.Name, nil)
	t := &j.Attempts
	t.Records = evicted.Attempts[:clampAttempt(len(evicted.Attempts))]
	t.Records = append(t.Records, attemptRecord{})
	t.First = len(t.Records) - 1
	t.Latest, t.Logs.Latest = t.First, t.First
}

// setEvicted stores an entry, or deletes it if evicted is nil.
func (e *Engine) setEvicted(name string, evicted *evictedJob) {
	e.dirtyKeys[evictedPrefix+name] = true
	if evicted == nil {
		delete(e.evicted, name)
	} else {
		e.evicted[name] = evicted
	}
}
