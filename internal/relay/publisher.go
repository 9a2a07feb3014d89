package relay

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"monitord/internal/store"
	"monitord/sink/delivery"
)

// Publisher sends the envelopes of a node. Run and Status may be called from any goroutine; the other
// methods belong to the committing goroutine.
type Publisher struct {
	node         string
	sender       uint64
	sent         [partitionCount]uint64
	pendingByJob map[string][][]byte // by job
	pendingBytes int

	connection *connection
	queue      *store.Queue
	worker     *delivery.Worker
	// published is the id of the last outbox entry that NATS acknowledged.
	published int64
	// unsynced holds the recently acknowledged entries, oldest first. reconnects is the connection's
	// count when they were last sent.
	unsynced      []publishedEntry
	unsyncedBytes int
	reconnects    uint64
}

// NATS acknowledges an envelope before it is on disk, because an fsync per envelope would limit a hub
// to a few hundred nodes. So a node retains the envelopes of the last resendWindow, and sends them
// again after a reconnect.
const (
	resendWindow   = 5 * syncInterval
	maxResendBytes = 16 << 20
)

type publishedEntry struct {
	entry  []byte
	sentAt time.Time
}

// NewPublisher starts connecting to servers, which need not be up. Run closes the connection.
func NewPublisher(servers, node string, settings Settings, outbox *store.Store, log *zap.Logger) (*Publisher, error) {
	options, err := settings.clientOptions(servers)
	if err != nil {
		return nil, err
	}
	p := &Publisher{node: node, sender: rand.Uint64(), pendingByJob: map[string][][]byte{}}
	if p.connection, err = dial(servers, "monitord node "+node, options); err != nil {
		return nil, err
	}
	p.queue = outbox.Queue("hub", store.Summaries)
	p.worker = delivery.New("hub", log.With(zap.String("url", Address(servers))),
		delivery.Route{Queue: p.queue, MaxBytes: 1 << 20, Deliver: p.deliver})
	return p, nil
}

// Add buffers a message of job until Enqueue. It keeps the slice.
func (p *Publisher) Add(job string, message []byte) {
	p.pendingByJob[job] = append(p.pendingByJob[job], message)
	p.pendingBytes += len(message)
}

// SendHeartbeat makes the next Enqueue create an envelope for job even if it has no message. It does
// nothing while delivery fails, so that heartbeats do not accumulate.
func (p *Publisher) SendHeartbeat(job string) {
	if _, due := p.pendingByJob[job]; !due && p.Status().FailingSince.IsZero() {
		p.pendingByJob[job] = nil
	}
}

// PendingBytes returns the size of the buffered messages.
func (p *Publisher) PendingBytes() int { return p.pendingBytes }

// Enqueue encodes the buffered messages into envelopes, each with health, which may be nil. Committing
// the batch starts the delivery.
func (p *Publisher) Enqueue(batch *store.Batch, health []byte) error {
	for _, job := range slices.Sorted(maps.Keys(p.pendingByJob)) {
		partition := partitionOf(job)
		for messages, first := p.pendingByJob[job], true; first || len(messages) > 0; first = false {
			count := countFittingMessages(messages)
			p.sent[partition]++
			e := Envelope{
				Node: p.node, Job: job, Messages: messages[:count], Health: health, Sender: p.sender, Seq: p.sent[partition],
			}
			// An outbox entry is the partition, in one byte, and then the envelope.
			entry, err := e.appendTo([]byte{byte(partition)})
			if err != nil {
				return err
			}
			batch.Append(p.queue, entry, count)
			messages = messages[count:]
		}
	}
	clear(p.pendingByJob)
	p.pendingBytes = 0
	return nil
}

// countFittingMessages returns how many of the messages go into the next envelope.
func countFittingMessages(messages [][]byte) int {
	size := 0
	for i, message := range messages {
		size += len(message)
		if i > 0 && size > targetEnvelopeBytes || i == maxMessages {
			return i
		}
	}
	return len(messages)
}

// deliver waits for the acknowledgement of each envelope before it sends the next, which preserves
// their order.
func (p *Publisher) deliver(ctx context.Context, entries []store.Entry) error {
	for _, entry := range entries {
		if entry.ID <= p.published {
			continue
		}
		if err := p.resend(ctx); err != nil {
			return err
		}
		switch err := p.publish(ctx, entry.Data); {
		case err == nil:
			p.retainForResend(entry.Data)
		case errors.Is(err, nats.ErrMaxPayload):
			sample := fmt.Sprintf("an envelope of %d bytes", len(entry.Data)-1)
			p.worker.Reject(entry.Items, sample, fmt.Errorf("%w; raise the server's max_payload", err))
		default:
			return err
		}
		p.published = entry.ID
	}
	return nil
}

func (p *Publisher) retainForResend(entry []byte) {
	now := time.Now()
	p.unsynced = append(p.unsynced, publishedEntry{entry, now})
	p.unsyncedBytes += len(entry)
	for len(p.unsynced) > 1 && (now.Sub(p.unsynced[0].sentAt) > resendWindow || p.unsyncedBytes > maxResendBytes) {
		p.unsyncedBytes -= len(p.unsynced[0].entry)
		p.unsynced[0] = publishedEntry{}
		p.unsynced = p.unsynced[1:]
	}
}

// resend repeats the unsynced entries after a reconnect, in case the server lost power. The hub
// discards duplicates.
func (p *Publisher) resend(ctx context.Context) error {
	if err := p.connection.checkConnected(); err != nil {
		return err
	}
	reconnects := p.connection.conn.Stats().Reconnects
	for i := 0; i < len(p.unsynced) && reconnects != p.reconnects; i++ {
		if err := p.publish(ctx, p.unsynced[i].entry); err != nil && !errors.Is(err, nats.ErrMaxPayload) {
			return err
		}
		p.unsynced[i].sentAt = time.Now()
	}
	p.reconnects = reconnects
	return nil
}

func (p *Publisher) publish(ctx context.Context, entry []byte) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	_, err := p.connection.js.Publish(ctx, subjectOf(int(entry[0])), entry[1:])
	if errors.Is(err, jetstream.ErrNoStreamResponse) {
		return errNoHub
	}
	return err
}

// Run delivers until ctx is cancelled, and then drains the queue.
func (p *Publisher) Run(ctx context.Context) {
	defer p.connection.conn.Close()
	p.worker.Run(ctx)
}

// Status counts messages, not envelopes.
func (p *Publisher) Status() delivery.Status { return p.worker.Status() }
