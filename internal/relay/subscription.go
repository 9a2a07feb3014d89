package relay

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

const (
	// maxUnacknowledged exceeds what a hub receives between two commits.
	maxUnacknowledged = 50_000
	prefetch          = 256
	// idleCheckInterval is how long a subscription may be idle before its state is queried.
	idleCheckInterval = 2 * time.Second
)

// errSubscriptionInterrupted ends a subscription that may have missed an envelope. A new one
// starts again at the oldest that is not acknowledged.
var errSubscriptionInterrupted = errors.New("the subscription was interrupted")

func (c *Consumer) ensureStream(ctx context.Context) (jetstream.Stream, error) {
	expected := jetstream.StreamConfig{
		Name: streamName, Subjects: []string{subjectPrefix + ">"}, Storage: jetstream.FileStorage,
		Retention: jetstream.WorkQueuePolicy, Discard: jetstream.DiscardOld,
		MaxBytes: int64(c.settings.MaxMiB) << 20, MaxAge: c.settings.MaxAge.Duration, Replicas: c.settings.Replicas,
	}
	// A cluster that is electing a leader does not respond.
	lookupCtx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	stream, err := c.connection.js.Stream(lookupCtx, streamName)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		if expected.Replicas == 0 && c.connection.conn.ConnectedClusterName() != "" {
			expected.Replicas = 3
		}
		if stream, err = c.connection.js.CreateStream(ctx, expected); err != nil {
			return nil, fmt.Errorf("create the stream (max_mib = %d, replicas = %d): %w",
				c.settings.MaxMiB, max(1, expected.Replicas), err)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("find the stream: %w", err)
	}
	current := stream.CachedInfo().Config
	if expected.Replicas == 0 {
		expected.Replicas = current.Replicas
	}
	if current.MaxBytes == expected.MaxBytes && current.MaxAge == expected.MaxAge && current.Replicas == expected.Replicas {
		return stream, nil
	}
	if stream, err = c.connection.js.UpdateStream(ctx, expected); err != nil {
		return nil, fmt.Errorf("change the stream's limits: %w", err)
	}
	return stream, nil
}

// subscribe replaces this hub's NATS consumer. The old one would redeliver its unacknowledged
// envelopes only after a timeout, and so out of order.
func (c *Consumer) subscribe(ctx context.Context) (jetstream.Consumer, error) {
	if c.server != nil {
		// A server that is stopped while it creates a stream leaves the stream's files open.
		ctx = context.WithoutCancel(ctx)
	}
	ctx, cancel := context.WithTimeout(ctx, 2*requestTimeout)
	defer cancel()
	stream, err := c.ensureStream(ctx)
	if err != nil {
		return nil, err
	}
	hubs := strconv.Itoa(c.settings.Hubs)
	config := jetstream.ConsumerConfig{
		Durable:   fmt.Sprintf("hub-%d-of-%s", c.settings.HubIndex, hubs),
		Metadata:  map[string]string{"owner": c.id, "hubs": hubs},
		AckPolicy: jetstream.AckExplicitPolicy, AckWait: time.Minute, MaxAckPending: maxUnacknowledged,
	}
	if c.settings.Hubs > 1 {
		for partition := c.settings.HubIndex; partition < partitionCount; partition += c.settings.Hubs {
			config.FilterSubjects = append(config.FilterSubjects, subjectOf(partition))
		}
	}

	var conflicts []*jetstream.ConsumerInfo
	existing := stream.ListConsumers(ctx)
	for info := range existing.Info() {
		if info.Name == config.Durable || info.Config.Metadata["hubs"] != hubs {
			conflicts = append(conflicts, info)
		}
	}
	if err := existing.Err(); err != nil {
		return nil, fmt.Errorf("list the stream's consumers: %w", err)
	}
	for _, conflict := range conflicts {
		if conflict.Config.Metadata["owner"] != c.id && c.isActive(ctx, stream, conflict) {
			return nil, fmt.Errorf("another hub (%s) is serving these jobs; "+
				"set the same hubs value on every hub, and a different hub_index", conflict.Name)
		}
		if err := stream.DeleteConsumer(ctx, conflict.Name); err != nil && !errors.Is(err, jetstream.ErrConsumerNotFound) {
			return nil, fmt.Errorf("replace the consumer: %w", err)
		}
	}
	consumer, err := stream.CreateConsumer(ctx, config)
	if err != nil {
		return nil, fmt.Errorf("create the consumer: %w", err)
	}
	return consumer, nil
}

// isActive queries a consumer on external servers twice, because its hub may be between two pull
// requests.
func (c *Consumer) isActive(ctx context.Context, stream jetstream.Stream, conflict *jetstream.ConsumerInfo) bool {
	if conflict.NumWaiting > 0 || c.server != nil {
		return conflict.NumWaiting > 0
	}
	time.Sleep(2 * retryInterval)
	again, err := stream.Consumer(ctx, conflict.Name)
	return err == nil && again.CachedInfo().NumWaiting > 0
}

// receive forwards envelopes until their sequence numbers show a gap, or the connection is lost.
func (c *Consumer) receive(ctx context.Context) error {
	if err := cmp.Or(c.server.restartIfFailed(), c.connection.checkConnected()); err != nil {
		return err
	}
	breaks := c.connection.disconnectCount.Load()
	consumer, err := c.subscribe(ctx)
	if err != nil {
		return err
	}
	messages, err := consumer.Messages(jetstream.PullMaxMessages(prefetch), jetstream.PullExpiry(idleCheckInterval))
	if err != nil {
		return err
	}
	defer messages.Stop()
	defer context.AfterFunc(ctx, messages.Stop)()
	c.recordSubscription(consumer.CachedInfo().NumPending)

	var receivedCount, sentCount uint64
	for {
		message, err := messages.Next(jetstream.NextMaxWait(idleCheckInterval))
		switch {
		case c.connection.disconnectCount.Load() != breaks:
			return errSubscriptionInterrupted
		case errors.Is(err, nats.ErrTimeout):
			// Everything that the server had sent at the previous check must have arrived by now.
			if sentCount > receivedCount {
				return errSubscriptionInterrupted
			}
			if sentCount, err = c.checkSubscription(ctx, consumer); err != nil {
				return err
			}
			continue
		case err != nil:
			return err
		}
		metadata, err := message.Metadata()
		if err != nil {
			return err
		}
		receivedCount++
		if metadata.Sequence.Consumer != receivedCount {
			return errSubscriptionInterrupted
		}
		d := Delivery{message: message, stored: metadata.Timestamp, backlog: metadata.NumPending}
		d.envelope, d.decodeError = decodeEnvelope(message.Data())
		select {
		case c.deliveries <- d:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// checkSubscription returns the number of envelopes that the server has sent to an idle subscription.
func (c *Consumer) checkSubscription(ctx context.Context, consumer jetstream.Consumer) (sent uint64, err error) {
	if err := c.server.restartIfFailed(); err != nil {
		return 0, err
	}
	info, err := consumer.Info(ctx)
	switch {
	case err != nil:
		return 0, err
	case info.Config.Metadata["owner"] != c.id:
		return 0, errSubscriptionInterrupted
	}
	c.recordSubscription(info.NumPending)
	return info.Delivered.Consumer, nil
}
