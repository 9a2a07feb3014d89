package daemon

import (
	"context"
	"sync"
)

// workerGroup is a set of goroutines that a component stops and waits for. They
// do not use the daemon's context, because they must outlive the final commit.
type workerGroup struct {
	cancel  context.CancelFunc
	running sync.WaitGroup
}

func startWorkers(functions ...func(context.Context)) *workerGroup {
	ctx, cancel := context.WithCancel(context.Background())
	group := &workerGroup{cancel: cancel}
	for _, run := range functions {
		group.running.Go(func() { run(ctx) })
	}
	return group
}

// stopWorkers cancels all groups before it waits for any, so that they drain concurrently. It skips nil groups.
func stopWorkers(groups ...*workerGroup) {
	for _, group := range groups {
		if group != nil {
			group.cancel()
			defer group.running.Wait()
		}
	}
}

// newForwarder returns a worker that converts the items of input into batches.
// convert runs concurrently with the main loop.
func newForwarder[T any](input <-chan T, output chan<- messageBatch, convert func(T) messageBatch) func(context.Context) {
	return func(ctx context.Context) {
		for {
			select {
			case item := <-input:
				select {
				case output <- convert(item):
				case <-ctx.Done():
					return
				}
			case <-ctx.Done():
				return
			}
		}
	}
}
