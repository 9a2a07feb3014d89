package scheduler

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"
)

// maxConcurrentCommands bounds the commands that run at once.
const maxConcurrentCommands = 4

// Poller queries the state of jobs in the background. It is not safe for concurrent use.
type Poller struct {
	log           *zap.Logger
	ctx           context.Context
	cancel        context.CancelFunc
	commands      sync.WaitGroup
	inFlightCount int
	results       chan queryResult
	// queries is keyed by name and id, so that a result for one attempt is not applied to the next.
	queries map[Job]*queryState
}

type queryState struct {
	startedAt           time.Time
	inFlight, isFailing bool
}

type queryResult struct {
	job       Job
	isRunning bool
	err       error
}

// NewPoller returns a Poller, which must be closed.
func NewPoller(log *zap.Logger) *Poller {
	p := &Poller{log: log, results: make(chan queryResult, maxConcurrentCommands), queries: map[Job]*queryState{}}
	p.ctx, p.cancel = context.WithCancel(context.Background())
	return p
}

// Poll passes the results that have arrived for jobs to onResult, and starts the queries that are
// due, least recent first. It never blocks. s.Command must not be empty.
func (p *Poller) Poll(s Settings, jobs []Job, now time.Time, onResult func(name string, isRunning bool)) {
	requested := make(map[Job]bool, len(jobs))
	for _, job := range jobs {
		requested[job] = true
	}
	for range len(p.results) {
		result := <-p.results
		query := p.queries[result.job]
		if result.err == nil && requested[result.job] {
			onResult(result.job.Name, result.isRunning)
		} else if result.err != nil && !query.isFailing {
			p.log.Warn("the scheduler command failed", zap.String("job", result.job.Name), zap.Error(result.err))
		}
		query.inFlight, query.isFailing = false, result.err != nil
		p.inFlightCount--
	}
	maps.DeleteFunc(p.queries, func(job Job, query *queryState) bool { return !query.inFlight && !requested[job] })

	var due []Job
	for _, job := range jobs {
		if p.queries[job] == nil {
			p.queries[job] = new(queryState)
		}
		if query := p.queries[job]; !query.inFlight && now.Sub(query.startedAt) >= s.Every.Duration {
			due = append(due, job)
		}
	}
	slices.SortStableFunc(due, func(a, b Job) int { return p.queries[a].startedAt.Compare(p.queries[b].startedAt) })
	for _, job := range due[:min(len(due), maxConcurrentCommands-p.inFlightCount)] {
		p.queries[job].startedAt, p.queries[job].inFlight = now, true
		p.inFlightCount++
		p.commands.Go(func() {
			isRunning, err := s.queryRunning(p.ctx, job)
			p.results <- queryResult{job, isRunning, err}
		})
	}
}

// Close kills the running commands, and waits for them.
func (p *Poller) Close() {
	p.cancel()
	p.commands.Wait()
}
