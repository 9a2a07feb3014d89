package daemon

import (
	"errors"
	"time"

	"monitord/internal/codec"
	"monitord/internal/config"
	"monitord/internal/hardware"
	"monitord/internal/model"
	"monitord/internal/points"
	"monitord/internal/relay"
	"monitord/internal/store"
)

const (
	// publisherSection has a key for each tailed job, so that a restarted node still sends heartbeats for a hung one.
	publisherSection = "uplink"
	// noJob is the job name of what concerns no single job.
	noJob = ""
	// heartbeatInterval applies to a job that the node lags behind, and
	// idleHeartbeatInterval to a tailed job that has no new output.
	heartbeatInterval     = time.Second
	idleHeartbeatInterval = 3 * time.Second
	// jobRetention is how long heartbeats continue after a job's last message.
	jobRetention = time.Hour
)

// heartbeat is a node's own state, which is sent in every envelope.
type heartbeat struct {
	// LaggingJobs holds the jobs that the node cannot read, or has not caught up with.
	LaggingJobs map[string]bool    `cbor:"Behind,omitempty"`
	Health      *points.Health     `cbor:"Health,omitempty"`
	Hardware    *hardware.Snapshot `cbor:"Hardware,omitempty"`
}

// relayPublisher is the consumer of a node: it publishes every message to the hub.
type relayPublisher struct {
	publisher *relay.Publisher
	workers   *workerGroup
	jobs      map[string]*publishedJob
	// unsaved holds the changes of publisherSection since the last appendToBatch.
	unsaved       map[string][]byte
	heartbeat     heartbeat
	lastHeartbeat time.Time
	encodeError   error
	// snapshot is the latest one, or nil.
	snapshot *hardware.Snapshot
}

type publishedJob struct {
	// lastPublished is the time of the job's last message or heartbeat.
	lastMessage, lastPublished time.Time
	// isLive is set by any output that is not historic.
	isTailed, isLive bool
}

func newRelayPublisher(d *daemon) (*relayPublisher, error) {
	jobs := map[string]*publishedJob{}
	err := d.store.Load(publisherSection, func(name string, _ []byte) error {
		jobs[name] = &publishedJob{lastMessage: d.Now(), isTailed: true, isLive: true}
		return nil
	})
	if err != nil {
		return nil, err
	}
	publisher, err := relay.NewPublisher(d.Config.Hub, d.Config.NodeName(), d.Config.NATS, d.store, d.Log)
	if err != nil {
		return nil, err
	}
	d.Log.Info("sending step summaries to the hub at " + relay.Address(d.Config.Hub))
	return &relayPublisher{
		publisher: publisher, workers: startWorkers(publisher.Run),
		jobs: jobs, unsaved: map[string][]byte{}, heartbeat: heartbeat{LaggingJobs: map[string]bool{}},
	}, nil
}

func (p *relayPublisher) accept(m *model.Message, now time.Time) {
	encoded, err := codec.Marshal(m)
	if err != nil {
		p.encodeError = errors.Join(p.encodeError, err)
		return
	}
	job := p.jobs[m.Source.Job]
	if job == nil {
		job = new(publishedJob)
		p.jobs[m.Source.Job] = job
	}
	job.lastMessage, job.lastPublished = now, now
	if !job.isLive && !m.Historic {
		job.isLive = true
		p.heartbeat.Hardware = p.snapshot // The job may belong to a hub that has not had it.
	}
	if !job.isTailed && !m.Historic && (m.Progress != nil || len(m.Logged) > 0) {
		job.isTailed = true
		p.unsaved[m.Source.Job] = []byte{1}
	}
	p.publisher.Add(m.Source.Job, encoded)
}

// acceptSnapshot sends the snapshot to the hub of each live job.
func (p *relayPublisher) acceptSnapshot(snapshot *hardware.Snapshot) {
	p.snapshot, p.heartbeat.Hardware = snapshot, snapshot
	for name, job := range p.jobs {
		if job.isLive {
			p.publisher.SendHeartbeat(name)
		}
	}
}

func (p *relayPublisher) tick(now time.Time, isLagging func(job string) bool) {
	if now.Sub(p.lastHeartbeat).Abs() < heartbeatInterval {
		return
	}
	p.lastHeartbeat = now
	clear(p.heartbeat.LaggingJobs)
	for name, job := range p.jobs {
		if now.Sub(job.lastMessage) > jobRetention {
			delete(p.jobs, name)
			p.unsaved[name] = nil
			continue
		}
		if name != noJob && isLagging(name) {
			p.heartbeat.LaggingJobs[name] = true
		}
		isIdleHeartbeatDue := now.Sub(job.lastPublished).Abs() >= idleHeartbeatInterval-tickInterval
		if p.heartbeat.LaggingJobs[name] || job.isTailed && isIdleHeartbeatDue {
			job.lastPublished = now
			p.publisher.SendHeartbeat(name)
		}
	}
}

func (p *relayPublisher) reportHealth(_ time.Time, status *Status) {
	p.heartbeat.Health = new(status.health())
	p.publisher.SendHeartbeat(noJob)
}

func (p *relayPublisher) needsCommit() bool { return p.publisher.PendingBytes() > maxPendingBytes }

func (p *relayPublisher) prepare(*config.Config) (apply func(), err error) { return func() {}, nil }

func (p *relayPublisher) appendToBatch(batch *store.Batch, now time.Time, _ bool) error {
	if p.heartbeat.Hardware != nil { // The hub derives ages from the time of sending.
		p.heartbeat.Hardware.Time = now
	}
	batch.Merge(publisherSection, p.unsaved)
	clear(p.unsaved)
	nodeHeartbeat, err := codec.Marshal(&p.heartbeat)
	p.heartbeat.Health, p.heartbeat.Hardware = nil, nil
	return errors.Join(p.encodeError, err, p.publisher.Enqueue(batch, nodeHeartbeat))
}

func (p *relayPublisher) fillStatus(s *Status) {
	s.Role = "node"
	s.Deliveries = append(s.Deliveries, p.publisher.Status())
}

func (p *relayPublisher) close() { stopWorkers(p.workers) }
