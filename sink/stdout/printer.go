// Package stdout prints alerts from the outbox, as text or as JSON lines.
package stdout

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"os"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"monitord/internal/alert"
	"monitord/internal/codec"
	"monitord/internal/store"
	"monitord/sink/delivery"
)

const queueName = "stdout"

// Printer prints alerts from the outbox, so that a kill loses none and a blocked reader does not block
// the pipeline.
//
// Each entry is recorded as in flight just before it is written. If the process is killed in that
// state, the next process logs the alert instead of risking a duplicate line. Recording it after the
// write would not work, because a reader often runs before the write returns.
type Printer struct {
	out          io.Writer
	asJSON       bool
	onBrokenPipe func()
	log          *zap.Logger
	queue        *store.Queue
	worker       *delivery.Worker
	// unwritten is the remainder of an alert after a partial write.
	unwritten []byte
}

// NewPrinter returns a Printer that prints text, or one JSON object a line.
// It calls onBrokenPipe if a write to out fails with EPIPE.
func NewPrinter(out io.Writer, asJSON bool, onBrokenPipe func(), outbox *store.Store, log *zap.Logger) *Printer {
	p := &Printer{
		out: out, asJSON: asJSON, onBrokenPipe: onBrokenPipe, log: log, queue: outbox.Queue(queueName, store.Alerts),
	}
	// Without MaxBytes each delivery has one entry, so one in-flight id is sufficient.
	p.worker = delivery.New(queueName, log, delivery.Route{Queue: p.queue, Deliver: p.deliver})
	return p
}

// Enqueue adds changes of alerts to a batch.
func (p *Printer) Enqueue(batch *store.Batch, alerts []alert.Alert) error {
	for i := range alerts {
		encoded, err := codec.Marshal(&alerts[i])
		if err != nil {
			return err
		}
		batch.Append(p.queue, encoded, 1)
	}
	return nil
}

// Run prints until ctx is cancelled, and then drains the queue. It does not wait for a blocked write,
// which cannot be interrupted.
func (p *Printer) Run(ctx context.Context) { p.worker.Run(ctx) }

// Status may be called from any goroutine.
func (p *Printer) Status() delivery.Status { return p.worker.Status() }

func (p *Printer) deliver(ctx context.Context, entries []store.Entry) error {
	var a alert.Alert
	id := entries[0].ID
	err := codec.Unmarshal(entries[0].Data, &a)
	if err == nil && id <= p.queue.RecoveredInFlightID() {
		p.log.Warn("the previous process exited while printing this alert, so stdout may lack it",
			zap.String("id", a.ID), zap.String("alert", a.FormatText()))
		return nil
	}
	if err == nil && len(p.unwritten) == 0 {
		p.unwritten, err = p.render(a)
	}
	if err != nil {
		p.worker.Reject(1, a.ID, err)
		return nil
	}
	printed := make(chan error, 1)
	go func() { printed <- p.print(id) }()
	select {
	case err := <-printed:
		if errors.Is(err, unix.EPIPE) {
			p.onBrokenPipe()
		}
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (p *Printer) render(a alert.Alert) ([]byte, error) {
	if !p.asJSON {
		return []byte(a.FormatText()), nil
	}
	line, err := json.Marshal(a)
	if err != nil {
		return nil, err
	}
	return append(line, '\n'), nil
}

// print ignores a failure of SetInFlight, which only risks a duplicate line.
func (p *Printer) print(id int64) error {
	waitUntilWritable(p.out)
	_ = p.queue.SetInFlight(id)
	n, err := p.out.Write(p.unwritten)
	p.unwritten = p.unwritten[n:]
	if err != nil {
		_ = p.queue.SetInFlight(0)
	}
	return err
}

// waitUntilWritable keeps an entry from being in flight while the reader is blocked.
func waitUntilWritable(out io.Writer) {
	file, isFile := out.(*os.File)
	for waiting := isFile; waiting; {
		_, err := unix.Poll([]unix.PollFd{{Fd: int32(file.Fd()), Events: unix.POLLOUT}}, -1)
		waiting = errors.Is(err, unix.EINTR)
	}
}
