package relay

import (
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"net"
	"path/filepath"
	"strconv"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"monitord/internal/codec"
)

const (
	retryInterval = 250 * time.Millisecond
	// senderRetention is how long the last sequence number of an inactive sender is kept.
	senderRetention = 7 * 24 * time.Hour
)

// Consumer receives envelopes on a hub. The committing goroutine uses it like this:
//
//	case d := <-c.Deliveries():
//		if e := c.Accept(d); e != nil { ... }
//	...
//	changes, err := c.Save() // into the batch
//	if store.Commit(&batch) == nil { c.AckSaved() }
//
// Run and Status may be called from any goroutine.
type Consumer struct {
	settings   Settings
	id         string
	log        *zap.Logger
	server     *embeddedServer // or nil
	address    string
	connection *connection
	deliveries chan Delivery

	seen    [partitionCount]map[uint64]sequenceRecord // by sender
	changed map[int]time.Time                         // by partition: the newest envelope's time, since Save
	// accepted holds the acknowledgement subjects since the last Save, and saved those that AckSaved
	// sends.
	accepted, saved  []string
	rejectionLimiter rate.Sometimes

	mu     sync.Mutex
	status Status
}

// sequenceRecord identifies a sender's newest envelope in a partition.
type sequenceRecord struct {
	_      struct{} `cbor:",toarray"`
	Seq    uint64
	Stored int64 // epoch seconds on NATS's clock
}

// Delivery is a received envelope that has not been deduplicated yet.
type Delivery struct {
	message     jetstream.Msg
	stored      time.Time
	backlog     uint64
	envelope    *Envelope
	decodeError error
}

// Messages lets a caller decode in advance. They must be discarded unless Accept returns their
// envelope.
func (d Delivery) Messages() [][]byte {
	if d.envelope == nil {
		return nil
	}
	return d.envelope.Messages
}

// Status is the state of a hub's input. It counts envelopes since the hub started.
type Status struct {
	// Connected is set while envelopes can arrive. Otherwise Error may give the reason.
	Connected bool   `json:"connected"`
	Error     string `json:"error,omitempty"`
	// Backlog counts the envelopes that are queued in NATS.
	Backlog  int64 `json:"backlog"`
	Accepted int64 `json:"accepted"`
	Repeated int64 `json:"repeated"`
	// Refused counts envelopes that were malformed or of an unknown version. Refusal is the latest
	// reason.
	Refused int64  `json:"refused"`
	Refusal string `json:"refusal,omitempty"`
	// Lost counts gaps in the sequence numbers, which the size limit of an outbox or of the stream
	// causes.
	Lost int64 `json:"lost"`
}

// NewConsumer starts the embedded server, with its files under stateDir, or
// else starts connecting to settings.URL, which need not be up.
func NewConsumer(settings Settings, stateDir string, log *zap.Logger) (c *Consumer, err error) {
	if err := settings.Validate(); err != nil {
		return nil, err
	}
	c = &Consumer{
		settings: settings, id: rand.Text(), log: log, address: Address(settings.URL),
		deliveries: make(chan Delivery, 16),
		changed:    map[int]time.Time{}, rejectionLimiter: rate.Sometimes{First: 10, Interval: time.Minute},
	}
	var options []nats.Option
	if settings.URL != "" {
		options, err = settings.clientOptions(settings.URL)
	} else if c.server, err = startEmbedded(settings, filepath.Join(stateDir, "nats"), log); err == nil {
		listening := c.server.options
		c.address = "nats://" + net.JoinHostPort(listening.Host, strconv.Itoa(listening.Port))
		options = c.server.clientOptions()
	}
	if err != nil {
		return nil, err
	}
	if c.connection, err = dial(settings.URL, "monitord hub", options); err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

// Address is where nodes reach this hub, without credentials.
func (c *Consumer) Address() string { return c.address }

// Run sends to Deliveries until ctx is cancelled.
func (c *Consumer) Run(ctx context.Context) {
	for {
		err := c.receive(ctx)
		if ctx.Err() != nil {
			return
		}
		c.recordDisconnect(err)
		select {
		case <-time.After(retryInterval):
		case <-ctx.Done():
			return
		}
	}
}

func (c *Consumer) recordDisconnect(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	// Only a failure to subscribe again is logged, not the interruption itself.
	if !c.status.Connected {
		if c.status.Error == "" {
			c.log.Warn("cannot receive from the nodes; retrying", zap.String("url", c.address), zap.Error(err))
		}
		c.status.Error = err.Error()
	}
	c.status.Connected = false
}

func (c *Consumer) recordSubscription(backlog uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.status.Error != "" {
		c.log.Info("receiving from the nodes again", zap.Uint64("backlog", backlog))
	}
	c.status.Connected, c.status.Error, c.status.Backlog = true, "", int64(backlog)
}

// Deliveries returns a channel whose items must each be passed to Accept, in order.
func (c *Consumer) Deliveries() <-chan Delivery { return c.deliveries }

// Accept returns the envelope, or nil if it is malformed or a duplicate.
func (c *Consumer) Accept(d Delivery) *Envelope {
	c.accepted = append(c.accepted, d.message.Reply())
	c.mu.Lock()
	defer c.mu.Unlock()
	c.status.Backlog = int64(d.backlog)
	if d.decodeError != nil {
		c.status.Refused++
		c.status.Refusal = d.decodeError.Error()
		c.rejectionLimiter.Do(func() { c.log.Warn("rejected an envelope", zap.Error(d.decodeError)) })
		return nil
	}

	e, partition := d.envelope, partitionOf(d.envelope.Job)
	last, known := c.seen[partition][e.Sender]
	if e.Seq <= last.Seq {
		c.status.Repeated++
		return nil
	}
	if known {
		c.status.Lost += int64(e.Seq - last.Seq - 1)
	} else if c.seen[partition] == nil {
		c.seen[partition] = map[uint64]sequenceRecord{}
	}
	c.seen[partition][e.Sender] = sequenceRecord{Seq: e.Seq, Stored: d.stored.Unix()}
	c.changed[partition] = d.stored
	c.status.Accepted++
	return e
}

// Save returns the sequence numbers that changed since the last call.
func (c *Consumer) Save() (map[string][]byte, error) {
	changes := map[string][]byte{}
	for partition, newest := range c.changed {
		cutoff := newest.Add(-senderRetention).Unix()
		maps.DeleteFunc(c.seen[partition], func(_ uint64, m sequenceRecord) bool { return m.Stored < cutoff })
		var err error
		if changes[strconv.Itoa(partition)], err = codec.Marshal(c.seen[partition]); err != nil {
			return nil, err
		}
	}
	clear(c.changed)
	c.saved, c.accepted = append(c.saved, c.accepted...), c.accepted[:0]
	return changes, nil
}

// Load restores one key of Save, before the first Accept.
func (c *Consumer) Load(key string, state []byte) error {
	partition, err := strconv.Atoi(key)
	if err != nil || partition < 0 || partition >= partitionCount {
		return fmt.Errorf("%q is not a partition", key)
	}
	return codec.Unmarshal(state, &c.seen[partition])
}

// AckSaved acknowledges the envelopes that were accepted before the last Save, so that NATS deletes
// them.
func (c *Consumer) AckSaved() {
	for _, reply := range c.saved {
		// A lost acknowledgement only causes a duplicate.
		_ = c.connection.conn.Publish(reply, []byte("+ACK"))
	}
	c.saved = nil
}

// Status may be called from any goroutine. While it is not Connected or has a Backlog, the hub must
// not count a job as inactive.
func (c *Consumer) Status() Status {
	c.mu.Lock()
	defer c.mu.Unlock()
	status := c.status
	status.Connected = status.Connected && c.connection.conn.IsConnected()
	return status
}

// Close must be called after Run has returned, and after the last AckSaved.
func (c *Consumer) Close() {
	if c.connection != nil {
		_ = c.connection.conn.FlushTimeout(time.Second)
		c.connection.conn.Close()
	}
	if c.server != nil {
		c.server.stop()
	}
}
