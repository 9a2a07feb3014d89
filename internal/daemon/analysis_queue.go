package daemon

import (
	"context"
	"fmt"
	"slices"
	"time"

	"monitord/internal/alert"
	"monitord/internal/config"
	"monitord/internal/engine"
	"monitord/internal/join"
	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/internal/report"
)

const (
	maxQueuedAnalyses = 16
	// maxReferenceRanks is the number of ranks that are read in addition to the faulty one.
	maxReferenceRanks = 3
	// maxSourcesPerRank is the number of most recent files or streams that are tracked for a rank.
	maxSourcesPerRank = 4
)

// analysisQueue runs the root cause analysis of slow_rank alerts, one at a time.
type analysisQueue struct {
	history  *report.History
	stateDir string
	config   *config.Config
	requests chan queuedAnalysis
	sources  map[string]map[rankKey][]sourceStepRange // by job
}

type rankKey struct {
	feed profile.Feed
	rank int
}

// sourceStepRange is a source, and the range of steps that were read from it.
type sourceStepRange struct {
	source      model.Source
	first, last int64
}

type queuedAnalysis struct {
	analysisRequest
	alert alert.Alert
}

func newAnalysisQueue(history *report.History, stateDir string) *analysisQueue {
	return &analysisQueue{
		history: history, stateDir: stateDir, requests: make(chan queuedAnalysis, maxQueuedAnalyses),
		sources: map[string]map[rankKey][]sourceStepRange{},
	}
}

// recordSource records which source contains the step of m.
func (q *analysisQueue) recordSource(m *model.Message) {
	if m.Summary == nil || m.Summary.Step == profile.Unknown || m.Historic {
		return
	}
	if q.sources[m.Source.Job] == nil {
		q.sources[m.Source.Job] = map[rankKey][]sourceStepRange{}
	}
	key := rankKey{m.Source.Feed, m.Source.Rank}
	ranges := q.sources[m.Source.Job][key]
	step := m.Summary.Step
	if len(ranges) > 0 && ranges[0].source.Unit == m.Source.Unit {
		ranges[0].first, ranges[0].last = min(ranges[0].first, step), max(ranges[0].last, step)
		return
	}
	ranges = ranges[:min(len(ranges), maxSourcesPerRank-1)]
	q.sources[m.Source.Job][key] = slices.Insert(ranges, 0, sourceStepRange{m.Source, step, step})
}

func (q *analysisQueue) handleEvent(event engine.Event) {
	switch e := event.(type) {
	case engine.AlertChanged:
		if e.Frame != nil && isFiringSlowRank(&e.Alert) && !e.Alert.Historic {
			q.enqueue(e.Alert, e.Frame)
		}
	case engine.AlertHeld:
		if e.Frame != nil && isFiringSlowRank(&e.Alert) {
			q.enqueue(e.Alert, e.Frame)
		}
	case engine.JobEvicted:
		delete(q.sources, e.Job)
	}
}

// enqueue never blocks. frame is the one that raised the alert.
func (q *analysisQueue) enqueue(a alert.Alert, frame *join.Frame) {
	request := analysisRequest{
		Dirs: q.config.Dirs, Host: q.config.Host, StateDir: q.stateDir, FaultyRank: a.Ranks[0], Step: frame.Step,
		Bound: a.Bound, Cause: a.Cause,
		Since:  time.Unix(0, min(frame.Start, time.Now().UnixNano())).Add(-time.Minute - 2*frame.Duration),
		Tables: analysisTables{q.config.Watch, q.config.Logs, q.config.Explain},
	}
	containsStep := func(r sourceStepRange) bool { return r.first <= frame.Step && frame.Step <= r.last }
	for _, rank := range append(selectReferenceRanks(frame, request.FaultyRank), request.FaultyRank) {
		ranges := q.sources[a.Job][rankKey{frame.Feed, rank}]
		if i := slices.IndexFunc(ranges, containsStep); i >= 0 {
			request.Sources = append(request.Sources, ranges[i].source)
		}
	}
	switch {
	case len(request.Sources) < 2:
		q.recordResult(a, "", fmt.Errorf("found %d input sources with step number %d; rank %d and a rank that waits for it are required",
			len(request.Sources), frame.Step, request.FaultyRank))
	case len(q.requests) == cap(q.requests):
		q.recordResult(a, "", fmt.Errorf("the analysis queue is full (capacity %d)", cap(q.requests)))
	default:
		q.history.SetRootCause(a.Job, a.ID, report.RootCauseAnalysis{Status: report.AnalysisPending})
		q.requests <- queuedAnalysis{request, a}
	}
}

// selectReferenceRanks returns the rank that waited longest in each of the first groups of faultyRank.
func selectReferenceRanks(frame *join.Frame, faultyRank int) (ranks []int) {
	isFaulty := func(member int) bool { return frame.Ranks[member].Rank == faultyRank }
	for _, group := range frame.Groups {
		if len(ranks) < maxReferenceRanks && len(group.Waits) > 0 && slices.ContainsFunc(group.Members, isFaulty) {
			longest := group.Members[slices.Index(group.Waits, slices.Max(group.Waits))]
			if rank := frame.Ranks[longest].Rank; rank != faultyRank && !slices.Contains(ranks, rank) {
				ranks = append(ranks, rank)
			}
		}
	}
	return ranks
}

func (q *analysisQueue) run(ctx context.Context) {
	for {
		select {
		case request := <-q.requests:
			text, err := request.runInSubprocess(ctx)
			q.recordResult(request.alert, text, err)
		case <-ctx.Done():
			return
		}
	}
}

func (q *analysisQueue) recordResult(a alert.Alert, text string, err error) {
	outcome := report.RootCauseAnalysis{Status: report.AnalysisSucceeded, Text: text}
	if err != nil {
		outcome = report.RootCauseAnalysis{Status: report.AnalysisFailed, Text: err.Error()}
	}
	q.history.SetRootCause(a.Job, a.ID, outcome)
}
