package sink

import (
	"context"
	"errors"
	"strings"
	"time"

	"monitord/internal/alert"
	"monitord/internal/codec"
	"monitord/internal/store"
	"monitord/sink/delivery"
)

// Notification is a state of an alert that is queued for a receiver. Its times
// are on the daemon's clock, because Alertmanager compares them with its own.
type Notification struct {
	Alert alert.Alert `cbor:"Alert"`
	// StartsAt is when the receiver was first notified of the alert. EndsAt is
	// when the alert was resolved, or zero.
	StartsAt time.Time `cbor:"Began"`
	EndsAt   time.Time `cbor:"Ended"`
}

// Sender transmits notifications to one destination.
type Sender interface {
	// Send is retried after any error but a PermanentError. Errors must contain no secret.
	Send(ctx context.Context, notifications []Notification) error
	// Close releases idle resources. Send may still be called afterwards.
	Close()
}

// PermanentError is a failure that a retry cannot fix. The notifications are dropped and counted.
type PermanentError struct{ Err error }

func (e PermanentError) Error() string { return e.Err.Error() }

func (e PermanentError) Unwrap() error { return e.Err }

// Receiver is a destination with its routing and notification policy.
type Receiver struct {
	// Name is the name of the outbox queue: WebhookPrefix or CommandPrefix, and a label.
	Name   string
	Filter Filter
	Sender Sender
	// ResendInterval, if positive, is how often firing alerts are sent again. Such a
	// receiver identifies alerts by their severity too, as Alertmanager does.
	ResendInterval time.Duration
	// OncePerHost suppresses every update of a firing alert that names no new host.
	OncePerHost bool
	// SkipResolved suppresses the notification that an alert is resolved.
	SkipResolved bool
}

// The prefixes of Receiver.Name. They are stored in the outbox.
const (
	WebhookPrefix = "webhook/"
	CommandPrefix = "command/"
)

// activeReceiver is a Receiver with its outbox queue and delivery worker.
type activeReceiver struct {
	Receiver
	queue      *store.Queue
	worker     *delivery.Worker
	lastResend time.Time
}

// stateKey is the receiver's key in incident.LastSent. State format 1 stores webhooks without a prefix.
func (r *activeReceiver) stateKey() string { return strings.TrimPrefix(r.Name, WebhookPrefix) }

func (r *activeReceiver) deliver(ctx context.Context, entries []store.Entry) error {
	var notifications []Notification
	err := codec.Unmarshal(entries[0].Data, &notifications)
	if err == nil {
		err = r.Sender.Send(ctx, notifications)
		if _, isPermanent := errors.AsType[PermanentError](err); !isPermanent {
			return err
		}
	}
	var sample string
	if len(notifications) > 0 {
		sample = notifications[0].Alert.FormatTitle()
	}
	r.worker.Reject(entries[0].Items, sample, err)
	return nil
}
