package report

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"monitord/internal/alert"
	"monitord/internal/profile"
)

const (
	// maxProblemPaths limits the files with problems. The least recently updated are evicted.
	maxProblemPaths = 2048
	// maxPathProblems limits the messages per file. The first half and the latest half are kept.
	maxPathProblems = 32
)

type problemLog struct {
	Paths map[string]*pathProblems `cbor:"Paths"`
	// Dropped counts the evicted files. DroppedAt is the time of the latest eviction.
	Dropped   int       `cbor:"Dropped"`
	DroppedAt time.Time `cbor:"DroppedAt"`
	// Added counts all problems, and is the sequence number in pathProblems.Order.
	Added int64 `cbor:"Added"`
}

type pathProblems struct {
	// Job is empty if the path belongs to no job.
	Job      string    `cbor:"Job,omitempty"`
	Messages []string  `cbor:"Messages"`
	Omitted  int       `cbor:"Omitted"`
	Seen     time.Time `cbor:"Seen"`
	Order    int64     `cbor:"Order"`
}

func (l *problemLog) add(job string, p profile.InputError, now time.Time) {
	file := l.Paths[p.Path]
	if file == nil {
		if len(l.Paths) >= maxProblemPaths {
			l.evictOldest(now)
		}
		file = &pathProblems{}
		l.Paths[p.Path] = file
	}
	l.Added++
	file.Seen, file.Order = now, l.Added
	file.Job = cmp.Or(job, file.Job)
	if slices.Contains(file.Messages, p.Message) {
		return
	}
	if len(file.Messages) == maxPathProblems {
		file.Messages = slices.Delete(file.Messages, maxPathProblems/2, maxPathProblems/2+1)
		file.Omitted++
	}
	file.Messages = append(file.Messages, p.Message)
}

// evictOldest drops an eighth of the files, which amortizes the sort.
func (l *problemLog) evictOldest(now time.Time) {
	orders := make([]int64, 0, len(l.Paths))
	for _, file := range l.Paths {
		orders = append(orders, file.Order)
	}
	slices.Sort(orders)
	dropped := len(orders) / 8
	maps.DeleteFunc(l.Paths, func(_ string, file *pathProblems) bool { return file.Order < orders[dropped] })
	l.Dropped, l.DroppedAt = l.Dropped+dropped, now
}

// expire removes the entries older than cutoff, and reports whether there were any.
func (l *problemLog) expire(cutoff time.Time) bool {
	before := len(l.Paths) + l.Dropped
	maps.DeleteFunc(l.Paths, func(_ string, file *pathProblems) bool { return file.Seen.Before(cutoff) })
	if l.DroppedAt.Before(cutoff) {
		l.Dropped = 0
	}
	return len(l.Paths)+l.Dropped != before
}

// Problem is input that was skipped.
type Problem struct {
	profile.InputError
	// Job is empty if the path belongs to no job.
	Job string `json:"job,omitempty"`
}

// list returns the problems sorted by path, then in insertion order.
func (l *problemLog) list() []Problem {
	list := []Problem{}
	for _, path := range slices.Sorted(maps.Keys(l.Paths)) {
		file := l.Paths[path]
		for _, message := range file.Messages {
			list = append(list, Problem{Path: path, Message: message, Job: file.Job})
		}
		if file.Omitted > 0 {
			message := alert.FormatCount(file.Omitted, "more problem") + " in this file not listed"
			list = append(list, Problem{Path: path, Message: message, Job: file.Job})
		}
	}
	if l.Dropped > 0 {
		list = append(
			list,
			Problem{Message: fmt.Sprintf("problems in %s not listed", alert.FormatCount(l.Dropped, "more file"))},
		)
	}
	return list
}
