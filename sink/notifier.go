package sink

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"

	"monitord/internal/alert"
	"monitord/internal/codec"
	"monitord/internal/store"
	"monitord/sink/delivery"
)

// Notifier routes alerts to receivers through the outbox. Run and Status may be
// called from any goroutine; the other methods belong to the committing goroutine.
type Notifier struct {
	outbox   *store.Store
	silences *SilenceSet
	log      *zap.Logger

	incidents map[string]*incident // by alert id
	dirtyIDs  map[string]bool      // since Save
	pending   []pendingEntry       // since Enqueue

	// mu guards writes to receivers, and reads outside the committing goroutine.
	mu           sync.Mutex
	receivers    []*activeReceiver
	reconfigured chan struct{}
}

// incident is a firing alert that is eligible for notification.
type incident struct {
	Alert alert.Alert `cbor:"Alert"`
	// LastSent holds the latest notification of each receiver, by activeReceiver.stateKey.
	LastSent map[string]Notification `cbor:"Told"`
}

// pendingEntry becomes one outbox entry.
type pendingEntry struct {
	receiver      *activeReceiver
	notifications []Notification
}

// NewNotifier returns a Notifier without receivers. Pass it every alert even
// then, so that a receiver that is added later gets the alerts that are firing.
func NewNotifier(outbox *store.Store, silences *SilenceSet, log *zap.Logger) *Notifier {
	return &Notifier{
		outbox: outbox, silences: silences, log: log, reconfigured: make(chan struct{}, 1),
		incidents: map[string]*incident{}, dirtyIDs: map[string]bool{},
	}
}

// SetReceivers replaces the receivers. It drops and logs the queued notifications of those that were removed.
func (n *Notifier) SetReceivers(receivers []Receiver) {
	var active []*activeReceiver
	for _, receiver := range receivers {
		r := &activeReceiver{Receiver: receiver, queue: n.outbox.Queue(receiver.Name, store.Alerts)}
		// Without MaxBytes each delivery has one entry, so a retry repeats no earlier one.
		r.worker = delivery.New(r.Name, n.log, delivery.Route{Queue: r.queue, Deliver: r.deliver})
		active = append(active, r)
	}
	n.mu.Lock()
	n.receivers = active
	n.mu.Unlock()
	select {
	case n.reconfigured <- struct{}{}:
	default:
	}

	for _, queue := range n.outbox.Stats() {
		isReceiverQueue := strings.HasPrefix(queue.Name, WebhookPrefix) || strings.HasPrefix(queue.Name, CommandPrefix)
		isConfigured := slices.ContainsFunc(receivers, func(r Receiver) bool { return r.Name == queue.Name })
		if isReceiverQueue && !isConfigured && queue.Items > 0 {
			n.log.Warn("dropped the notifications of a receiver that is no longer configured",
				zap.String("receiver", queue.Name), zap.Int64("count", queue.Items))
			_ = n.outbox.Queue(queue.Name, store.Alerts).Clear() // The next SetReceivers retries.
		}
	}
}

// RecordAlert records a change of an alert at the wall time now.
func (n *Notifier) RecordAlert(a alert.Alert, now time.Time) {
	current := n.incidents[a.ID]
	if current == nil {
		if a.State != alert.Firing || !isNotifiable(&a) {
			return
		}
		current = &incident{LastSent: map[string]Notification{}}
		n.incidents[a.ID] = current
	}
	current.Alert = a
	n.dirtyIDs[a.ID] = true
	if a.State == alert.Firing {
		n.notify(current, now)
		return
	}
	// Silences do not apply to the resolution of an alert that was already sent.
	for _, r := range n.receivers {
		if previous, wasSent := current.LastSent[r.stateKey()]; wasSent && !r.SkipResolved {
			a.Severity = previous.Alert.Severity
			resolution := Notification{Alert: a, StartsAt: previous.StartsAt, EndsAt: now}
			n.pending = append(n.pending, pendingEntry{r, []Notification{resolution}})
		}
	}
	delete(n.incidents, a.ID)
}

func isNotifiable(a *alert.Alert) bool { return !a.Historic && a.Severity != alert.Info }

// notify queues a firing alert for each matching receiver that lacks it or has an outdated version.
func (n *Notifier) notify(current *incident, now time.Time) {
	a := &current.Alert
	for _, r := range n.receivers {
		previous, wasSent := current.LastSent[r.stateKey()]
		if wasSent && !r.needsUpdate(&previous.Alert, a) {
			continue
		}
		if !isNotifiable(a) || !r.Filter.Matches(a) || n.silences.IsSilenced(a, now) {
			continue
		}
		notifications := []Notification{{Alert: *a, StartsAt: now}}
		if wasSent && previous.Alert.Severity == a.Severity {
			notifications[0].StartsAt = previous.StartsAt
		} else if wasSent && r.ResendInterval > 0 {
			// The receiver treats the new severity as a new alert, so the previous one must end.
			previous.EndsAt = now
			notifications = append(notifications, previous)
		}
		current.LastSent[r.stateKey()] = notifications[0]
		n.dirtyIDs[a.ID] = true
		n.pending = append(n.pending, pendingEntry{r, notifications})
	}
}

// needsUpdate reports whether a receiver that has the alert sent must also get current.
func (r *activeReceiver) needsUpdate(sent, current *alert.Alert) bool {
	if r.OncePerHost {
		return slices.ContainsFunc(current.Hosts, func(host string) bool { return !slices.Contains(sent.Hosts, host) })
	}
	return sent.Severity != current.Severity ||
		!slices.Equal(sent.Ranks, current.Ranks) || !slices.Equal(sent.Hosts, current.Hosts)
}

// Enqueue adds the due notifications to batch: those from RecordAlert, those whose silence has
// ended, and periodic resends. Call it before Save, for each commit and at least every few seconds.
func (n *Notifier) Enqueue(batch *store.Batch, now time.Time) error {
	ids := slices.Sorted(maps.Keys(n.incidents))
	n.resendFiring(ids, now)
	for _, id := range ids {
		n.notify(n.incidents[id], now)
	}
	var failure error
	for _, entry := range n.pending {
		data, err := codec.Marshal(entry.notifications)
		if err == nil {
			batch.Append(entry.receiver.queue, data, len(entry.notifications))
		}
		failure = errors.Join(failure, err)
	}
	n.pending = nil
	return failure
}

// resendFiring skips a receiver that has a backlog, so that resends do not accumulate during an outage.
func (n *Notifier) resendFiring(ids []string, now time.Time) {
	for _, r := range n.receivers {
		if r.ResendInterval <= 0 || now.Sub(r.lastResend).Abs() < r.ResendInterval {
			continue
		}
		hasPending := slices.ContainsFunc(n.pending, func(entry pendingEntry) bool { return entry.receiver == r })
		if hasPending || r.queue.Stats().Items > 0 {
			continue
		}
		r.lastResend = now
		var notifications []Notification
		for _, id := range ids {
			if previous, wasSent := n.incidents[id].LastSent[r.stateKey()]; wasSent {
				// Evidence that arrived later updates the annotations, which does not page again.
				if current := &n.incidents[id].Alert; !r.needsUpdate(&previous.Alert, current) {
					previous.Alert = *current
				}
				notifications = append(notifications, previous)
			}
		}
		if len(notifications) > 0 {
			n.pending = append(n.pending, pendingEntry{r, notifications})
		}
	}
}

// ResolveJob resolves the firing alerts of a job that the engine has evicted.
func (n *Notifier) ResolveJob(job string, now time.Time) {
	for _, current := range n.incidents {
		if a := current.Alert; a.Job == job {
			a.State, a.Reason = alert.Resolved, "the job is no longer tracked"
			n.RecordAlert(a, now)
		}
	}
}

// Save returns the state that changed since the last call. A nil value deletes its key.
func (n *Notifier) Save() (map[string][]byte, error) {
	return codec.MarshalDirty(n.incidents, n.dirtyIDs)
}

// Load restores one key of Save.
func (n *Notifier) Load(key string, state []byte) error {
	n.incidents[key] = &incident{LastSent: map[string]Notification{}}
	return codec.Unmarshal(state, n.incidents[key])
}

func (n *Notifier) getReceivers() []*activeReceiver {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.receivers
}

// Status returns the delivery status of each receiver.
func (n *Notifier) Status() []delivery.Status {
	var statuses []delivery.Status
	for _, r := range n.getReceivers() {
		statuses = append(statuses, r.worker.Status())
	}
	return statuses
}

// Run delivers to all receivers concurrently until ctx is cancelled, and then drains their queues.
func (n *Notifier) Run(ctx context.Context) {
	for isLastRound := false; !isLastRound; {
		select {
		case <-n.reconfigured: // This round already uses the new receivers.
		default:
		}
		roundCtx, stop := context.WithCancel(ctx)
		var workers sync.WaitGroup
		for _, r := range n.getReceivers() {
			workers.Go(func() {
				defer r.Sender.Close()
				r.worker.Run(roundCtx)
			})
		}
		select {
		case <-n.reconfigured:
		case <-ctx.Done():
			isLastRound = true
		}
		stop()
		workers.Wait()
	}
}
