package hardware

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"monitord/internal/alert"
	"monitord/internal/codec"
	"monitord/internal/model"
	"monitord/internal/profile"
)

const (
	// settleTime is how long after an alert its readings are updated, and how long after a crash
	// an error still counts. dcgm-exporter refreshes every 30 s, and npu-exporter's ECC counters every 60 s.
	settleTime = 2 * time.Minute
	// errorLookback is how long before an alert an error can have caused it.
	errorLookback = 5 * time.Minute
	// snapshotRetention keeps the last errors of a node that has died, for the hang that follows.
	snapshotRetention = time.Hour
	maxListedErrors   = 16
	assumedIndex      = "assumed_index"
)

// Annotator attaches hardware evidence to alerts, and completes it when later snapshots
// arrive. It does no I/O, and is not safe for concurrent use.
type Annotator struct {
	snapshots map[string]*Snapshot // by node
	layouts   map[string]jobLayout // by job
	// annotations holds each job's annotations by alert id.
	annotations map[string]map[string]*annotation
	dirtyJobs   map[string]bool // since Save
	// crashAdvice replaces Alert.Next when a crash gets the cause "hardware".
	crashAdvice string
}

type annotation struct {
	Kind alert.Kind `cbor:"Kind"`
	// Subject holds the ranks and hosts that the evidence is for.
	Subject string `cbor:"Subject"`
	// StartTime is when the alert first named them. An error is new from ErrorsSince on.
	StartTime   time.Time       `cbor:"StartTime"`
	ErrorsSince time.Time       `cbor:"ErrorsSince"`
	IsFiring    bool            `cbor:"IsFiring"`
	Evidence    *alert.Hardware `cbor:"Evidence,omitempty"`
}

// NewAnnotator returns an Annotator that sets crashAdvice on the crashes that it attributes to hardware.
func NewAnnotator(crashAdvice string) *Annotator {
	return &Annotator{
		snapshots: map[string]*Snapshot{}, layouts: map[string]jobLayout{},
		annotations: map[string]map[string]*annotation{}, dirtyJobs: map[string]bool{}, crashAdvice: crashAdvice,
	}
}

// AddSnapshot replaces the snapshot of node, which has arrived at now.
func (a *Annotator) AddSnapshot(node string, snapshot *Snapshot, now time.Time) {
	shifted := snapshot.shiftTo(now)
	if len(shifted.HostNames) == 0 {
		shifted.HostNames = []string{node}
	}
	a.snapshots[node] = shifted
}

// RecordSource records the location of the rank of a message.
func (a *Annotator) RecordSource(source *model.Source) {
	layout := a.layouts[source.Job]
	if layout == nil {
		layout = jobLayout{}
		a.layouts[source.Job] = layout
	}
	previous, exists := layout[source.Rank]
	location := rankLocation{source.Node, source.Host, source.DeviceUUID, source.PCIAddress, source.Device}
	// Several feeds describe one rank, and a log states less than a profiler.
	isSameProcess := exists && previous.node == source.Node && (source.Host == "" || source.Host == previous.host)
	if isSameProcess {
		location.host = previous.host
		location.uuid = cmp.Or(location.uuid, previous.uuid)
		location.pciAddress = cmp.Or(location.pciAddress, previous.pciAddress)
		if location.index == profile.Unknown {
			location.index = previous.index
		}
	}
	if !exists || location != previous {
		layout[source.Rank] = location
	}
}

func needsEvidence(subject *alert.Alert, now time.Time) bool {
	// Current readings are no evidence for a historic incident.
	if subject.Severity == alert.Info || subject.Historic && now.Sub(subject.Time).Abs() > errorLookback {
		return false
	}
	return slices.Contains([]alert.Kind{alert.SlowRank, alert.SlowLink, alert.Hang, alert.Crash}, subject.Kind)
}

// Track starts collecting evidence for an alert that the engine has published. It starts
// again if the alert now names other ranks or hosts.
func (a *Annotator) Track(subject *alert.Alert, now time.Time) {
	key := fmt.Sprint(subject.Ranks, subject.Hosts)
	current := a.annotations[subject.Job][subject.ID]
	if current != nil && current.Subject == key || !needsEvidence(subject, now) {
		return
	}
	next := &annotation{Kind: subject.Kind, Subject: key, StartTime: now, IsFiring: true}
	if current != nil {
		next.ErrorsSince = current.ErrorsSince
	} else {
		next.ErrorsSince = a.findErrorWindowStart(subject, now)
	}
	if a.annotations[subject.Job] == nil {
		a.annotations[subject.Job] = map[string]*annotation{}
	}
	a.annotations[subject.Job][subject.ID] = next
	a.dirtyJobs[subject.Job] = true
}

// findErrorWindowStart excludes the errors that preceded an earlier crash of the job.
func (a *Annotator) findErrorWindowStart(subject *alert.Alert, now time.Time) time.Time {
	hangDuration := time.Duration(subject.Evidence.Numbers["silent_s"] * float64(time.Second))
	start := now.Add(-errorLookback - hangDuration)
	for _, other := range a.annotations[subject.Job] {
		if other.Kind == alert.Crash && other.StartTime.After(start) {
			start = other.StartTime
		}
	}
	return start
}

// Annotate sets the evidence of a tracked alert, and the cause of a crash that it
// explains. It reports whether the evidence has gained new information.
func (a *Annotator) Annotate(subject *alert.Alert, now time.Time) (isCompleted bool) {
	current := a.annotations[subject.Job][subject.ID]
	if current == nil {
		return false
	}
	if current.isOpen(now) && len(a.snapshots) > 0 {
		previous := current.Evidence
		if next := a.buildEvidence(subject, current, now); next != nil && !isEquivalent(previous, next) {
			current.Evidence = next
			a.dirtyJobs[subject.Job] = true
			isCompleted = addsInformation(previous, next)
		}
	}
	if isFiring := subject.State == alert.Firing; isFiring != current.IsFiring {
		current.IsFiring = isFiring
		a.dirtyJobs[subject.Job] = true
	}
	subject.Evidence.Hardware = current.Evidence
	if subject.Kind == alert.Crash && current.Evidence.HasNewFatalError() {
		a.attributeCrash(subject)
	}
	return isCompleted
}

// isOpen reports whether a snapshot can still change the evidence.
func (n *annotation) isOpen(now time.Time) bool {
	return now.Sub(n.StartTime) < settleTime || n.IsFiring && n.Kind != alert.Crash
}

func (a *Annotator) attributeCrash(crash *alert.Alert) {
	crash.Cause = string(profile.CauseHardware)
	crash.Severity = alert.Critical
	crash.Next = a.crashAdvice
	if len(crash.Hosts) > 0 {
		return
	}
	var hosts []string
	for _, e := range crash.Evidence.Hardware.Errors {
		if e.New && e.Fatal {
			hosts = append(hosts, e.Host)
		}
	}
	slices.Sort(hosts)
	crash.Hosts = slices.Compact(hosts)
}

// buildEvidence returns nil if no snapshot covers the alert.
func (a *Annotator) buildEvidence(subject *alert.Alert, current *annotation, now time.Time) *alert.Hardware {
	targets := a.findTargets(subject)
	if len(subject.Ranks) == 0 && len(subject.Hosts) == 0 {
		// Of several hosts, only a fatal error identifies the faulty one.
		if targets = a.findJobHosts(subject.Job); len(targets) > 1 {
			targets = slices.DeleteFunc(targets, func(t target) bool {
				return !slices.ContainsFunc(t.snapshot.Errors, func(e alert.DeviceError) bool {
					return e.Fatal && e.Time.After(current.ErrorsSince)
				})
			})
		}
	}
	if len(targets) == 0 {
		return nil
	}
	evidence := &alert.Hardware{Devices: compareTargets(targets, now)}
	var neighborErrors []alert.DeviceError
	evidence.Errors, neighborErrors = collectErrors(targets, current.ErrorsSince)
	if previous := current.Evidence; previous != nil {
		if !current.acceptsReadings(evidence.Devices, now) {
			evidence.Devices = previous.Devices
		}
		// A node that restarts no longer knows when a counter increased.
		if countNewErrors(previous) > countNewErrors(evidence) {
			evidence.Errors = previous.Errors
		}
	}
	hasKernelLog := slices.ContainsFunc(targets, func(t target) bool { return t.snapshot.HasKernelLog })
	if len(evidence.Devices) == 0 && len(evidence.Errors) == 0 && !hasKernelLog {
		return nil
	}
	evidence.Status = classifyEvidence(evidence)
	evidence.Summary = describeEvidence(evidence, neighborErrors)
	return evidence
}

// acceptsReadings keeps the readings from the time of the incident: a device that has
// recovered, or whose job has ended, would otherwise erase them.
func (n *annotation) acceptsReadings(devices []alert.DeviceEvidence, now time.Time) bool {
	previous := n.Evidence.Devices
	if len(previous) == 0 {
		return true
	}
	losesFinding := slices.ContainsFunc(previous, isAbnormal) && !slices.ContainsFunc(devices, isAbnormal)
	return n.IsFiring && now.Sub(n.StartTime) < settleTime && len(devices) > 0 && !losesFinding
}

// collectErrors returns the errors of the targets, and the new fatal errors of other devices on their hosts.
func collectErrors(targets []target, since time.Time) (own, neighbors []alert.DeviceError) {
	for i := range targets {
		snapshot := targets[i].snapshot
		if slices.ContainsFunc(targets[:i], func(t target) bool { return t.snapshot == snapshot }) {
			continue
		}
		for _, e := range snapshot.Errors {
			e.Host = targets[i].host
			e.New = e.Time.After(since)
			if slices.ContainsFunc(targets, func(t target) bool { return t.snapshot == snapshot && t.mayOwn(&e) }) {
				own = append(own, e)
			} else if e.New && e.Fatal {
				neighbors = append(neighbors, e)
			}
		}
	}
	slices.SortStableFunc(own, func(a, b alert.DeviceError) int {
		return cmp.Or(cmp.Compare(getPriority(&b), getPriority(&a)), b.Time.Compare(a.Time))
	})
	return own[:min(len(own), maxListedErrors)], neighbors
}

// getPriority orders new fatal errors before other new errors, and those before old ones.
func getPriority(e *alert.DeviceError) int {
	switch {
	case e.New && e.Fatal:
		return 2
	case e.New:
		return 1
	}
	return 0
}

func countNewErrors(evidence *alert.Hardware) (count int) {
	for i := range evidence.Errors {
		if evidence.Errors[i].New {
			count++
		}
	}
	return count
}

func classifyEvidence(evidence *alert.Hardware) alert.HardwareStatus {
	switch {
	case slices.ContainsFunc(evidence.Devices, isAbnormal),
		slices.ContainsFunc(evidence.Errors, func(e alert.DeviceError) bool { return e.New && !isBenign(&e) }):
		return alert.HardwareAbnormal
	case slices.ContainsFunc(evidence.Devices, func(d alert.DeviceEvidence) bool { return d.PeerCount > 0 }):
		return alert.HardwareNormal
	}
	return alert.HardwareUnknown
}

// isEquivalent avoids saving evidence again when only its timestamps have moved.
func isEquivalent(previous, next *alert.Hardware) bool {
	return previous != nil && previous.Summary == next.Summary && len(previous.Devices) == len(next.Devices)
}

func addsInformation(previous, next *alert.Hardware) bool {
	return previous == nil ||
		len(previous.Devices) == 0 && len(next.Devices) > 0 ||
		previous.Status != alert.HardwareAbnormal && next.Status == alert.HardwareAbnormal ||
		!previous.HasNewFatalError() && next.HasNewFatalError()
}

// ListOpenJobs returns the jobs whose evidence a snapshot can still change, and deletes expired snapshots.
func (a *Annotator) ListOpenJobs(now time.Time) (jobs []string) {
	maps.DeleteFunc(a.snapshots, func(_ string, s *Snapshot) bool { return now.Sub(s.Time) > snapshotRetention })
	for job, annotations := range a.annotations {
		for _, current := range annotations {
			if current.isOpen(now) {
				jobs = append(jobs, job)
				break
			}
		}
	}
	slices.Sort(jobs)
	return jobs
}

// RetainAlerts deletes the annotations of the job's resolved alerts that are not in alerts.
func (a *Annotator) RetainAlerts(job string, alerts []alert.Alert) {
	if len(a.annotations[job]) <= len(alerts) {
		return
	}
	maps.DeleteFunc(a.annotations[job], func(id string, current *annotation) bool {
		return !current.IsFiring && !slices.ContainsFunc(alerts, func(other alert.Alert) bool { return other.ID == id })
	})
	a.dirtyJobs[job] = true
}

// RemoveJob deletes the state of a job that the engine has evicted.
func (a *Annotator) RemoveJob(job string) {
	delete(a.layouts, job)
	if _, exists := a.annotations[job]; exists {
		delete(a.annotations, job)
		a.dirtyJobs[job] = true
	}
}

// Save returns the state that changed since the last call. A nil value deletes its key.
func (a *Annotator) Save() (map[string][]byte, error) {
	return codec.MarshalDirty(a.annotations, a.dirtyJobs)
}

// Load restores one key of Save.
func (a *Annotator) Load(job string, state []byte) error {
	annotations := map[string]*annotation{}
	a.annotations[job] = annotations
	return codec.Unmarshal(state, &annotations)
}
