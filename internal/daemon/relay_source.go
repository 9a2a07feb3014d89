package daemon

import (
	"cmp"
	"maps"
	"time"

	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"monitord/internal/codec"
	"monitord/internal/config"
	"monitord/internal/model"
	"monitord/internal/points"
	"monitord/internal/relay"
	"monitord/internal/store"
)

const (
	relaySection = "relay"
	// decodedQueueSize is the number of envelopes that are decoded ahead of the main loop.
	decodedQueueSize = 64
	// nodeDiscoveryDelay covers the nodes' backoff after an outage of the hub or NATS, and the
	// staggered start of a job's nodes. Without it, the first node would be evaluated as the whole job.
	nodeDiscoveryDelay = 6 * time.Second
	// A node's report that it is lagging is valid for lagReportLifetime. Consecutive reports are
	// honored for at most maxNodeLag, so that one node cannot block detection indefinitely.
	lagReportLifetime = 5 * heartbeatInterval
	maxNodeLag        = time.Minute
	// unreachableTimeout is the time without an envelope after which a job's nodes count as unreachable.
	unreachableTimeout = 2*idleHeartbeatInterval + time.Second
	// A node counts as connected until nodeSilenceTimeout after its last envelope, and is listed until nodeRetention.
	nodeSilenceTimeout = 3 * points.HealthInterval
	nodeRetention      = time.Hour
)

// heartbeatHandler is called for each heartbeat, before the messages of its envelope are consumed.
type heartbeatHandler func(*relay.Envelope, *heartbeat)

// relaySource is the source of a hub: the messages that the nodes publish.
type relaySource struct {
	consumer    *relay.Consumer
	log         *zap.Logger
	now         func() time.Time
	onHeartbeat heartbeatHandler
	output      chan messageBatch
	workers     *workerGroup

	startedAt time.Time
	// disconnectedAt is the last time at which the hub could not receive.
	disconnectedAt time.Time
	nodeLastSeen   map[string]time.Time
	// jobActivity covers the envelopes of each job, and jobLag those that reported a lag.
	jobActivity, jobLag map[string]activityInterval

	rejectedCount    int64
	rejectionLimiter rate.Sometimes
}

// activityInterval spans a series of events that has no long gap.
type activityInterval struct{ first, last time.Time }

// extend adds an event at now. If the gap exceeds maxGap, it starts a new interval.
func (i activityInterval) extend(now time.Time, maxGap time.Duration) activityInterval {
	if now.Sub(i.last) > maxGap {
		return activityInterval{now, now}
	}
	return activityInterval{i.first, now}
}

func newRelaySource(d *daemon) (*relaySource, error) {
	consumer, err := relay.NewConsumer(d.Config.NATS, d.stateDir, d.Log)
	if err != nil {
		return nil, err
	}
	if err := d.store.Load(relaySection, consumer.Load); err != nil {
		consumer.Close()
		return nil, wrapStateError(d.stateDir, err)
	}
	s := startRelaySource(consumer, d.detection.recordHeartbeat, d.Now, d.Log)
	d.detection.engine.SetReachability(s)
	d.Log.Info("receiving from nodes at " + consumer.Address())
	return s, nil
}

func startRelaySource(consumer *relay.Consumer, onHeartbeat heartbeatHandler, now func() time.Time, log *zap.Logger) *relaySource {
	s := &relaySource{
		consumer: consumer, log: log, now: now, onHeartbeat: onHeartbeat, startedAt: now(), disconnectedAt: now(),
		output: make(chan messageBatch, decodedQueueSize), nodeLastSeen: map[string]time.Time{},
		jobActivity: map[string]activityInterval{}, jobLag: map[string]activityInterval{},
		rejectionLimiter: rate.Sometimes{First: 10, Interval: time.Minute},
	}
	s.workers = startWorkers(consumer.Run, newForwarder(consumer.Deliveries(), s.output, s.decodeDelivery))
	return s
}

func (s *relaySource) decodeDelivery(delivery relay.Delivery) messageBatch {
	encoded := delivery.Messages()
	messages := make([]model.Message, len(encoded))
	decodeErrors := make([]error, len(encoded))
	for i := range encoded {
		decodeErrors[i] = codec.Unmarshal(encoded[i], &messages[i])
	}
	return func(accept func(*model.Message)) {
		envelope := s.consumer.Accept(delivery)
		if envelope == nil {
			return
		}
		s.recordHeartbeat(envelope)
		for i, err := range decodeErrors {
			if err == nil {
				messages[i].Source.Node = envelope.Node
				accept(&messages[i])
			} else {
				s.rejectMessage(envelope.Node, err)
			}
		}
	}
}

func (s *relaySource) rejectMessage(node string, reason error) {
	s.rejectedCount++
	s.rejectionLimiter.Do(func() {
		s.log.Warn("rejected a malformed message", zap.String("node", node), zap.Error(reason))
	})
}

func (s *relaySource) recordHeartbeat(envelope *relay.Envelope) {
	now := s.now()
	s.nodeLastSeen[envelope.Node] = now
	s.jobActivity[envelope.Job] = s.jobActivity[envelope.Job].extend(now, unreachableTimeout)
	if envelope.Health == nil {
		return
	}
	var nodeHeartbeat heartbeat
	if err := codec.Unmarshal(envelope.Health, &nodeHeartbeat); err != nil {
		s.rejectMessage(envelope.Node, err)
		return
	}
	if nodeHeartbeat.LaggingJobs[envelope.Job] {
		s.jobLag[envelope.Job] = s.jobLag[envelope.Job].extend(now, lagReportLifetime)
	}
	s.onHeartbeat(envelope, &nodeHeartbeat)
}

func (s *relaySource) batches() <-chan messageBatch { return s.output }

func (s *relaySource) isLagging(job string) bool {
	now := s.now()
	status := s.consumer.Status()
	if !status.Connected {
		s.disconnectedAt = now
	}
	isDiscoveringNodes := now.Sub(s.disconnectedAt) < nodeDiscoveryDelay ||
		now.Sub(s.jobActivity[job].first) < nodeDiscoveryDelay
	lag := s.jobLag[job]
	isNodeLagging := now.Sub(lag.last) < lagReportLifetime && now.Sub(lag.first) < maxNodeLag
	return status.Backlog > 0 || isDiscoveringNodes || isNodeLagging
}

// GetNodeSilence implements engine.Reachability.
func (s *relaySource) GetNodeSilence(node string) time.Duration {
	return s.now().Sub(cmp.Or(s.nodeLastSeen[node], s.startedAt))
}

// IsJobUnreachable implements engine.Reachability.
func (s *relaySource) IsJobUnreachable(job string) bool {
	return s.now().Sub(s.jobActivity[job].last) > unreachableTimeout
}

func (s *relaySource) prepare(*config.Config) (apply func(), err error) { return func() {}, nil }

func (s *relaySource) appendToBatch(batch *store.Batch, now time.Time, _ bool) error {
	maps.DeleteFunc(s.jobLag, func(_ string, lag activityInterval) bool { return now.Sub(lag.last) > lagReportLifetime })
	maps.DeleteFunc(s.nodeLastSeen, func(_ string, lastSeen time.Time) bool { return now.Sub(lastSeen) > nodeRetention })
	maps.DeleteFunc(s.jobActivity, func(job string, _ activityInterval) bool { return s.IsJobUnreachable(job) })
	return appendChanges(batch, relaySection, s.consumer.Save)
}

func (s *relaySource) markCommitted() { s.consumer.AckSaved() }

func (s *relaySource) fillStatus(status *Status) {
	status.Role = "hub"
	status.Watching = []string{s.consumer.Address()}
	status.Relay = &RelayStatus{Status: s.consumer.Status(), SilentNodes: []string{}}
	status.Relay.Refused += s.rejectedCount
	now := s.now()
	for node, lastSeen := range s.nodeLastSeen {
		if now.Sub(lastSeen) < nodeSilenceTimeout {
			status.Relay.Nodes++
		} else {
			status.Relay.SilentNodes = append(status.Relay.SilentNodes, node)
		}
	}
}

func (s *relaySource) close() {
	stopWorkers(s.workers)
	s.consumer.Close()
}
