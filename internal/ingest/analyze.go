package ingest

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"runtime"
	"slices"
	"strings"
	"sync"

	"monitord/internal/model"
	"monitord/internal/profile"
)

const (
	// minReadBytes is the smallest batch of a stream that has as much unread.
	minReadBytes = 512 << 10
	// streamsPerRound is the number of streams that one round takes from several jobs, to use all
	// cores. It is constant, so that the order of messages does not depend on the machine.
	streamsPerRound = 16
	maxWorkers      = 16
)

// UnrecognizedLogMessage is the problem of a log without a step line.
const UnrecognizedLogMessage = "no step line was recognised; if it is a training log, add a pattern to [logs]"

// ErrNothingFound is wrapped by the error of an analysis that found no training output.
var ErrNothingFound = errors.New("no profiler output could be read")

// Result holds the totals of an analysis.
type Result struct {
	Files int
	Bytes int64
	// Problems holds those that concern no job. The rest are in the messages.
	Problems []profile.InputError
	// UnrecognizedLogs lists the logs that are not empty and hold no training output, unless
	// another log of their job has steps.
	UnrecognizedLogs []string
}

// Analyze reads finished output. It calls deliver on the caller's goroutine, in an order that depends
// only on the files. If they hold no training output, the error lists the formats.
func Analyze(ctx context.Context, o Options, deliver func(*model.Message)) (Result, error) {
	r, err := newReader(o)
	if err != nil {
		return Result{}, err
	}
	listing, err := r.tree.Scan(ctx, r.tree.Roots()...)
	if err != nil {
		return Result{}, err
	}
	for _, pathErr := range listing.Errors {
		if errors.Is(pathErr.Err, fs.ErrNotExist) {
			return Result{}, fmt.Errorf("%s: no such directory or file; name the directory that the profiler writes to", pathErr.Path)
		}
	}
	p := r.buildPlan(listing)
	var hasOutput bool
	var firstProblems []profile.InputError
	err = r.execute(ctx, p, func(m *model.Message) {
		hasOutput = hasOutput || isTrainingOutput(m)
		if len(firstProblems) < profile.MaxProblems {
			firstProblems = append(firstProblems, m.Problems...)
		}
		deliver(m)
	})
	p.UnrecognizedLogs = listUnrecognizedLogs(p.feeds)
	if err == nil && !hasOutput {
		err = r.newNothingFoundError(slices.Concat(p.Problems, firstProblems), p.UnrecognizedLogs)
	}
	return p.Result, err
}

func listUnrecognizedLogs(feeds []*feed) (paths []string) {
	hasLoggedSteps := map[string]bool{}
	for _, f := range feeds {
		for _, s := range f.streams {
			hasLoggedSteps[s.job] = hasLoggedSteps[s.job] || s.isLog() && s.watermark > 0
		}
	}
	for _, f := range feeds {
		for _, s := range f.streams {
			if s.isLog() && !s.HasOutput && s.follower.BytesRead > 0 && !hasLoggedSteps[s.job] {
				paths = append(paths, s.Unit)
			}
		}
	}
	return paths
}

func (r *reader) newNothingFoundError(problems []profile.InputError, unrecognizedLogs []string) error {
	const maxListed = 5
	for _, path := range unrecognizedLogs {
		problems = append(problems, profile.InputError{Path: path, Message: UnrecognizedLogMessage})
	}
	var text strings.Builder
	for _, problem := range problems[:min(len(problems), maxListed)] {
		fmt.Fprintf(&text, "\n%s: %s", problem.Path, problem.Message)
	}
	text.WriteString("\nLooked for:")
	for _, format := range r.Formats {
		text.WriteString("\n  " + format.Name)
	}
	return fmt.Errorf("%w in %s%s", ErrNothingFound, strings.Join(r.Roots, ", "), &text)
}

// Reread passes the records of sources to o.Tap again. It may be called while a Live runs.
func Reread(ctx context.Context, o Options, sources []model.Source) error {
	r, err := newReader(o)
	if err != nil {
		return err
	}
	p, err := r.planReread(ctx, sources)
	if err != nil {
		return err
	}
	err = r.execute(ctx, p, func(m *model.Message) {
		if m.State.IsExcluded() {
			p.Problems = append(p.Problems, m.Problems...)
		}
	})
	if err != nil || len(p.Problems) == 0 {
		return err
	}
	return fmt.Errorf("%s: %s", p.Problems[0].Path, p.Problems[0].Message)
}

// readResult is the output of one unit, or of one batch of a stream.
type readResult struct {
	messages  []model.Message
	byteCount int64
	isUnit    bool
}

// workerPool runs reads concurrently, and returns their results in the order of submission.
type workerPool struct {
	ctx       context.Context
	semaphore chan struct{}
	results   chan chan readResult
}

// submit starts read in group, unless the pool's context is cancelled.
func (p *workerPool) submit(group *sync.WaitGroup, read func() readResult) {
	if p.ctx.Err() != nil {
		return
	}
	result := make(chan readResult, 1)
	p.results <- result
	p.semaphore <- struct{}{}
	group.Go(func() {
		result <- read()
		<-p.semaphore
	})
}

func (r *reader) execute(ctx context.Context, p *plan, deliver func(*model.Message)) error {
	for i := range p.announcements {
		deliver(&p.announcements[i])
	}
	workers := &workerPool{
		ctx: ctx, semaphore: make(chan struct{}, min(runtime.GOMAXPROCS(0), maxWorkers)),
		results: make(chan chan readResult, 2*maxWorkers),
	}
	go func() {
		defer close(workers.results)
		r.submitUnits(workers, p.units)
		submitStreams(workers, p.feeds)
	}()
	var bytesRead int64
	for pending := range workers.results {
		result := <-pending
		if result.isUnit {
			result.messages = r.conflicts.filter(result.messages, true)
		}
		for i := range result.messages {
			deliver(&result.messages[i])
		}
		bytesRead += result.byteCount
		if r.Progress != nil {
			r.Progress(min(bytesRead, p.Bytes), p.Bytes)
		}
	}
	return ctx.Err()
}

func (r *reader) submitUnits(workers *workerPool, units []*unit) {
	var group sync.WaitGroup
	defer group.Wait()
	for _, u := range units {
		workers.submit(&group, func() readResult {
			messages, err := r.readUnit(workers.ctx, u)
			if err != nil {
				messages = []model.Message{u.newFailureMessage(err)}
			}
			age := r.ageOf(newestModTime(u.files))
			for i := range messages {
				messages[i].Age = age
			}
			return readResult{messages: messages, byteCount: u.size(), isUnit: true}
		})
	}
}

// submitStreams reads in rounds. Each round reads one batch of the streams that the pacers select.
func submitStreams(workers *workerPool, feeds []*feed) {
	for len(feeds) > 0 && workers.ctx.Err() == nil {
		var round sync.WaitGroup
		for i, streamCount := 0, 0; i < len(feeds) && streamCount < streamsPerRound; i++ {
			streamCount += len(feeds[i].streams)
			selected := feeds[i].selectStreams(selectEarliestPhases(feeds[i].streams))
			sortByReadPhase(selected)
			for _, s := range selected {
				workers.submit(&round, s.readFinishedBatch)
			}
		}
		round.Wait()
		for len(feeds) > 0 && !slices.ContainsFunc(feeds[0].streams, func(s *stream) bool { return s.hasMore }) {
			feeds = feeds[1:]
		}
	}
}

// readFinishedBatch reads one batch of finished output, and frees the decoder after the last.
func (s *stream) readFinishedBatch() readResult {
	unreadBytes := s.unreadBytes()
	messages := s.readBatch()
	s.follower.TakeCompletedFiles()
	if !s.hasMore {
		s.decoderState = decoderState{}
	}
	return readResult{messages: messages, byteCount: unreadBytes - s.unreadBytes()}
}
