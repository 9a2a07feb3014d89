package ingest

import (
	"cmp"
	"math"
	"slices"
	"time"

	"monitord/internal/archive"
)

const (
	// maxHeadScanBytes bounds the search for a stream's first step.
	maxHeadScanBytes = 32 << 20
	// tailScanBytes is the length of the end of a file that is searched for its last step.
	tailScanBytes = 1 << 20
	// maxScannedRecordStreams bounds the profiler streams of one allocation that are scanned.
	maxScannedRecordStreams = 4
	// maxRankStartSkew is the largest difference between the first timestamps of the logs of one attempt.
	maxRankStartSkew = int64(time.Minute)
)

// logOrder is the sort key of a log that existed before it was discovered.
type logOrder struct {
	stream *stream
	// sequences holds the log's allocationState.Sequence by family, and attempt its torchrun attempt.
	sequences [familyCount]int
	attempt   int
	steps     stepRange
	// period is the index of the log's group of first timestamps. Groups are over maxClockSkew apart.
	period  int
	modTime time.Time
}

// prepareBacklog places the allocations of the streams of one job directory that have not been read
// yet, and sets each log's readPhase so that earlier attempts are delivered first.
func (r *reader) prepareBacklog(streams []*stream) {
	var unread []*stream
	for _, s := range streams {
		if !s.isStarted() && s.unreadBytes() > 0 && (s.allocation != nil || s.isLog()) {
			unread = append(unread, s)
		}
	}
	if len(unread) < 2 {
		return
	}
	var logs []logOrder
	var allocations []*allocation
	streamCounts := map[*allocation]int{}
	for _, s := range unread {
		var needsEnd bool
		if a := s.allocation; a != nil {
			if streamCounts[a] == 0 {
				allocations = append(allocations, a)
			}
			streamCounts[a]++
			_, _, needsEnd = r.allocations.getState(a)
		}
		if s.isLog() {
			logs = append(logs, logOrder{stream: s, steps: s.scanExtent(needsEnd).Logged, modTime: s.newestModTime()})
		} else if needsEnd && streamCounts[s.allocation] <= maxScannedRecordStreams {
			s.scanExtent(true)
		}
	}
	r.allocations.placeAll(allocations)
	for _, s := range unread {
		if s.allocation != nil {
			s.job, _, _ = r.allocations.getState(s.allocation)
		}
	}
	lastPhase := 0
	for _, s := range streams {
		if s.isStarted() && s.isLog() && s.unreadBytes() > 0 {
			s.readPhase = max(s.readPhase, 1)
		}
		lastPhase = max(lastPhase, s.readPhase)
	}
	r.assignReadPhases(logs, lastPhase)
}

// scanExtent decodes a copy of the stream up to its first step, and its end too if needsEnd is set.
// It adds the result to the stream's allocation.
func (s *stream) scanExtent(needsEnd bool) (result extent) {
	scanner := s.newScanner()
	modTime := s.newestModTime().UnixNano()
	hasSkipped := false
	for scanner.hasMore {
		messages := scanner.advance(1)
		result.addMessages(messages, modTime)
		if s.allocation != nil {
			s.allocations.extend(s.allocation, messages, modTime)
		}
		if hasSkipped || !result.hasSteps() && scanner.follower.BytesRead < maxHeadScanBytes {
			continue
		}
		if !needsEnd {
			break
		}
		if scanner.unreadBytes() > 2*tailScanBytes {
			scanner.skipToEnd(tailScanBytes)
		}
		hasSkipped = true
	}
	return result
}

// assignReadPhases numbers logs from lastPhase+1 in the order of their attempts. Logs that may be
// those of the ranks of one attempt share a phase.
func (r *reader) assignReadPhases(logs []logOrder, lastPhase int) {
	for i := range logs {
		log := &logs[i]
		log.attempt = log.stream.launch.Attempt
		if a := log.stream.allocation; a != nil {
			_, state, _ := r.allocations.getState(a)
			log.sequences[a.family] = state.Sequence
		} else if !log.steps.HasSteps && log.stream.launch.Agent == "" {
			log.sequences[schedulerFamily] = math.MaxInt // A launcher's log reports on all attempts.
		}
		if !log.steps.HasSteps {
			log.steps.FirstStep, log.period = math.MaxInt64, math.MaxInt
		}
	}
	assignPeriods(logs)
	slices.SortFunc(logs, func(a, b logOrder) int {
		if order := cmp.Or(compareAttempts(&a, &b), a.modTime.Compare(b.modTime)); order != 0 {
			return order
		}
		return archive.CompareNatural(a.stream.Unit, b.stream.Unit)
	})
	for i := range logs {
		if i == 0 || compareAttempts(&logs[i-1], &logs[i]) != 0 || !startTogether(&logs[i-1].steps, &logs[i].steps) {
			lastPhase++
		}
		logs[i].stream.readPhase = lastPhase
	}
}

// assignPeriods sets the period of each log with steps, if all of those have timestamps.
func assignPeriods(logs []logOrder) {
	if slices.ContainsFunc(logs, func(log logOrder) bool { return log.steps.HasSteps && log.steps.FirstTime == 0 }) {
		return
	}
	slices.SortFunc(logs, func(a, b logOrder) int { return cmp.Compare(a.steps.FirstTime, b.steps.FirstTime) })
	period, previousTime := 0, int64(0)
	for i := range logs {
		if log := &logs[i]; log.steps.HasSteps {
			if log.steps.FirstTime-previousTime > int64(maxClockSkew) {
				period++
			}
			log.period, previousTime = period, log.steps.FirstTime
		}
	}
}

func compareAttempts(a, b *logOrder) int {
	return cmp.Or(slices.Compare(a.sequences[:], b.sequences[:]), cmp.Compare(a.attempt, b.attempt),
		cmp.Compare(a.period, b.period), cmp.Compare(a.steps.FirstStep, b.steps.FirstStep))
}

func startTogether(a, b *stepRange) bool {
	return max(a.FirstTime-b.FirstTime, b.FirstTime-a.FirstTime) <= maxRankStartSkew
}

// selectEarliestPhases returns the streams that have unread data and wait for no earlier phase, in the
// order of their phases. A stream that one batch reads to its end makes none wait.
func selectEarliestPhases(streams []*stream) []*stream {
	limit := math.MaxInt
	for _, s := range streams {
		if s.hasMore && s.readPhase > 0 && (s.isStarted() || !s.fitsInOneBatch()) {
			limit = min(limit, s.readPhase)
		}
	}
	selected := slices.DeleteFunc(slices.Clone(streams), func(s *stream) bool { return !s.hasMore || s.readPhase > limit })
	sortByReadPhase(selected)
	return selected
}

func sortByReadPhase(streams []*stream) {
	slices.SortStableFunc(streams, func(a, b *stream) int { return cmp.Compare(a.readPhase, b.readPhase) })
}
