// Package delivery sends the entries of outbox queues to one receiver: in order, at least once, and
// with exponential backoff after a failure.
package delivery

import (
	"context"
	"errors"
	"strings"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v7"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"monitord/internal/store"
)

const (
	initialRetryDelay = 100 * time.Millisecond
	maxRetryDelay     = 5 * time.Second
	maxRetryAfter     = 10 * time.Minute
	// drainTimeout is how long delivery continues after cancellation.
	drainTimeout = 5 * time.Second
)

// MaxQuotedBytes bounds the text of a response or a sample that is quoted in an error.
const MaxQuotedBytes = 300

// ErrUnfinished makes the worker call Route.Deliver again immediately, unless a route of higher
// priority has entries.
var ErrUnfinished = errors.New("delivery is not finished")

// Throttled is an error that specifies the retry delay.
type Throttled interface {
	error
	RetryAfter() time.Duration
}

// Route is a queue and its delivery function.
type Route struct {
	Queue *store.Queue
	// MaxBytes bounds the entries of one delivery, which has at least one.
	MaxBytes int
	// Deliver is called with the same entries until it returns nil. Its errors are logged and
	// displayed, so they must contain no secret.
	Deliver func(ctx context.Context, entries []store.Entry) error

	inFlight []store.Entry
	// rejectedCount is the number of items of inFlight that were passed to Reject.
	rejectedCount int64
}

// Status is the state of delivery to one receiver. It counts points, notifications or messages since
// the daemon started.
type Status struct {
	Name string `json:"name"`
	// Error is the latest failure, and FailingSince the time of the first. A success clears both.
	Error        string    `json:"error,omitempty"`
	FailingSince time.Time `json:"failing_since,omitzero"`
	Waiting      int64     `json:"waiting"`
	WaitingBytes int64     `json:"waiting_bytes"`
	Delivered    int64     `json:"delivered"`
	// Dropped counts items evicted from the outbox, and Rejected those that the receiver rejected
	// permanently.
	Dropped  int64 `json:"dropped"`
	Rejected int64 `json:"rejected"`
	// Rejection is the receiver's latest reason.
	Rejection string `json:"rejection,omitempty"`
}

// Worker serves one receiver.
type Worker struct {
	routes           []Route
	log              *zap.Logger
	rejectionLimiter rate.Sometimes

	// ready receives when a commit adds entries to any route's queue.
	ready chan struct{}
	// active is the route whose Deliver is running.
	active *Route

	mu           sync.Mutex
	status       Status
	failureCount int
}

// New returns a worker for routes, which are in order of descending priority.
func New(name string, log *zap.Logger, routes ...Route) *Worker {
	return &Worker{
		ready: make(chan struct{}, 1), routes: routes, log: log.With(zap.String("to", name)), status: Status{Name: name},
		rejectionLimiter: rate.Sometimes{First: 10, Interval: time.Minute},
	}
}

// Run delivers until ctx is cancelled. It then continues until the queues are empty, a delivery fails
// or drainTimeout has passed. The remaining entries stay in the outbox.
func (w *Worker) Run(ctx context.Context) {
	for i := range w.routes {
		w.routes[i].Queue.Notify(w.ready)
	}
	deliveryCtx, cancelDelivery := context.WithCancel(context.WithoutCancel(ctx))
	var deadline sync.WaitGroup
	defer deadline.Wait()
	defer cancelDelivery()
	deadline.Go(func() {
		select {
		case <-ctx.Done():
			sleep(deliveryCtx, drainTimeout)
			cancelDelivery()
		case <-deliveryCtx.Done():
		}
	})

	delays := backoff.NewExponentialBackOff()
	delays.InitialInterval, delays.MaxInterval = initialRetryDelay, maxRetryDelay
	delays.Multiplier, delays.RandomizationFactor = 2, 0.2
	for deliveryCtx.Err() == nil {
		// Check ctx before the queues, so that entries committed before cancellation are delivered.
		stopping := ctx.Err() != nil
		busy, err := w.deliverNext(deliveryCtx)
		var throttled Throttled
		switch {
		case err != nil && stopping:
			return
		case errors.As(err, &throttled) && throttled.RetryAfter() > 0:
			w.recordFailure(err)
			if !sleep(ctx, min(throttled.RetryAfter(), maxRetryAfter)) {
				return
			}
		case err != nil:
			w.recordFailure(err)
			sleep(ctx, delays.NextBackOff())
		case busy:
		case stopping:
			return
		default:
			delays.Reset()
			select {
			case <-w.ready:
			case <-ctx.Done():
			}
		}
	}
}

// deliverNext makes one attempt on the first route that has entries.
func (w *Worker) deliverNext(ctx context.Context) (busy bool, err error) {
	for i := range w.routes {
		route := &w.routes[i]
		if route.inFlight == nil {
			if route.inFlight, err = route.Queue.Peek(route.MaxBytes); err != nil {
				return false, err
			}
		}
		if route.inFlight == nil {
			continue
		}
		w.active = route
		if err = route.Deliver(ctx, route.inFlight); errors.Is(err, ErrUnfinished) {
			return true, nil
		} else if err != nil {
			return false, err
		}
		w.recordSuccess(route)
		// A failed Ack causes no redelivery, and the next Commit reports its cause.
		_ = route.Queue.Ack(route.inFlight[len(route.inFlight)-1].ID)
		route.inFlight = nil
		return true, nil
	}
	return false, nil
}

// sleep reports whether d passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

func (w *Worker) recordFailure(err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.failureCount == 0 {
		w.status.FailingSince = time.Now()
		w.log.Warn("delivery failed; the data stays in the outbox", zap.Error(err))
	}
	w.failureCount++
	w.status.Error = err.Error()
}

func (w *Worker) recordSuccess(route *Route) {
	w.mu.Lock()
	defer w.mu.Unlock()
	var itemCount int64
	for _, entry := range route.inFlight {
		itemCount += int64(entry.Items)
	}
	w.status.Delivered += max(0, itemCount-route.rejectedCount)
	route.rejectedCount = 0
	if w.failureCount > 0 {
		w.log.Info("delivery resumed",
			zap.Int("failed_attempts", w.failureCount), zap.Duration("after", time.Since(w.status.FailingSince)))
		w.failureCount, w.status.Error, w.status.FailingSince = 0, "", time.Time{}
	}
}

// Reject counts and logs items that the current Route.Deliver call drops. sample is one of them.
func (w *Worker) Reject(items int, sample string, reason error) {
	w.rejectionLimiter.Do(func() {
		w.log.Warn("permanently rejected; skipped", zap.Int("count", items), zap.String("sample", sample), zap.Error(reason))
	})
	w.mu.Lock()
	defer w.mu.Unlock()
	w.active.rejectedCount += int64(items)
	w.status.Rejected += int64(items)
	w.status.Rejection = reason.Error()
}

// Status may be called from any goroutine.
func (w *Worker) Status() Status {
	w.mu.Lock()
	status := w.status
	w.mu.Unlock()
	for i := range w.routes {
		queued := w.routes[i].Queue.Stats()
		status.Waiting += queued.Items
		status.WaitingBytes += queued.Bytes
		status.Dropped += queued.Dropped
	}
	return status
}

// Truncate shortens text to maxBytes and an ellipsis.
func Truncate(text string, maxBytes int) string {
	if len(text) <= maxBytes {
		return text
	}
	return strings.ToValidUTF8(text[:maxBytes], "") + "..."
}
