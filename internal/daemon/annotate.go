package daemon

import (
	"slices"
	"time"

	"monitord/detect/crash"
	"monitord/internal/alert"
	"monitord/internal/engine"
	"monitord/internal/hardware"
	"monitord/internal/profile"
	"monitord/internal/relay"
)

// annotationInterval limits the work on a hub, where snapshots arrive continuously.
const annotationInterval = time.Second

var hardwareCrashAdvice = crash.NextStep(string(profile.CauseHardware))

// annotateJob annotates a copy of the job's alerts, and publishes the firing ones that were completed.
// The notifier sends such a change only to the receivers whose filter matches now and did not before.
func (p *detectionPipeline) annotateJob(job *engine.Status) {
	job.Alerts = slices.Clone(job.Alerts)
	for i := range job.Alerts {
		a := &job.Alerts[i]
		isCompleted := p.hardware.Annotate(a, p.now())
		if isCompleted {
			a.Evidence.HostHistory = p.hosts.Record(a)
		} else {
			a.Evidence.HostHistory = p.hosts.Update(a)
		}
		if isCompleted && a.State == alert.Firing {
			p.dispatch(engine.AlertChanged{Alert: *a})
		}
	}
	p.hardware.RetainAlerts(job.Job, job.Alerts)
}

// completeAlerts applies the snapshots that arrived after an alert.
func (p *detectionPipeline) completeAlerts(now time.Time) {
	if !p.hasNewSnapshot || now.Sub(p.lastAnnotation).Abs() < annotationInterval {
		return
	}
	p.hasNewSnapshot, p.lastAnnotation = false, now
	for _, name := range p.hardware.ListOpenJobs(now) {
		if status, exists := p.engine.Job(name); exists {
			p.updateJobs([]engine.Status{status})
		}
	}
}

func (p *detectionPipeline) acceptSnapshot(snapshot *hardware.Snapshot) {
	p.addSnapshot(localNode, snapshot)
}

func (p *detectionPipeline) addSnapshot(node string, snapshot *hardware.Snapshot) {
	p.hardware.AddSnapshot(node, snapshot, p.now())
	p.hasNewSnapshot = true
}

// recordHeartbeat consumes a node's health and hardware snapshot.
func (p *detectionPipeline) recordHeartbeat(envelope *relay.Envelope, nodeHeartbeat *heartbeat) {
	if envelope.Job == noJob && nodeHeartbeat.Health != nil {
		p.exporter.recordHealth(p.now(), *nodeHeartbeat.Health)
	}
	if nodeHeartbeat.Hardware != nil {
		p.addSnapshot(envelope.Node, nodeHeartbeat.Hardware)
	}
}
