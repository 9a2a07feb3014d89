package hardware

import (
	"cmp"
	"maps"
	"slices"

	"monitord/internal/alert"
	"monitord/internal/profile"
)

// maxTargets bounds the ranks and hosts of one alert that get evidence.
const maxTargets = 16

// rankLocation is a rank's location, as the job's output states it.
type rankLocation struct {
	// node is the daemon that read the output.
	node             string
	host             string
	uuid, pciAddress string
	// index is the device index within the process, or profile.Unknown.
	index int
}

// jobLayout holds the location of each rank. profile.Unknown is the key of output that names no rank.
type jobLayout map[int]rankLocation

// target is a device, or a whole host, that an alert concerns.
type target struct {
	snapshot *Snapshot
	// host is the name that the alert uses, or else the snapshot's.
	host string
	// rank is nil if the alert names only the host.
	rank *int
	// device is nil if the rank's device is unknown, or if the exporter does not list it.
	device    *Device
	matchedBy string
	// uuid and pciAddress come from the job's output.
	uuid, pciAddress string
}

// findTargets returns the devices of the faulty ranks, and the faulty hosts that have no such rank.
func (a *Annotator) findTargets(subject *alert.Alert) (targets []target) {
	layout := a.layouts[subject.Job]
	for i, rank := range subject.Ranks[:min(len(subject.Ranks), maxTargets)] {
		if t, ok := a.locateRank(rank, getLocation(subject, i, layout), layout); ok {
			targets = append(targets, t)
		}
	}
	for _, host := range subject.Hosts[:min(len(subject.Hosts), maxTargets)] {
		snapshot := a.findSnapshot(rankLocation{host: host})
		if snapshot != nil && !slices.ContainsFunc(targets, func(t target) bool { return t.snapshot == snapshot }) {
			targets = append(targets, target{snapshot: snapshot, host: host})
		}
	}
	return targets
}

// getLocation merges the alert's and the layout's data on subject.Ranks[position].
func getLocation(subject *alert.Alert, position int, layout jobLayout) rankLocation {
	rank := subject.Ranks[position]
	location, exists := layout[rank]
	if !exists {
		location = rankLocation{node: layout[profile.Unknown].node, index: profile.Unknown}
	}
	if len(subject.Hosts) == 1 {
		location.host = subject.Hosts[0]
	}
	if len(subject.Evidence.Devices) == len(subject.Ranks) {
		location.index = subject.Evidence.Devices[position]
	}
	for _, process := range subject.Evidence.Processes {
		if process.Rank != rank {
			continue
		}
		location.host = cmp.Or(process.Host, location.host)
		location.uuid = cmp.Or(process.DeviceUUID, location.uuid)
		location.pciAddress = cmp.Or(process.PCIAddress, location.pciAddress)
		if process.Device != nil {
			location.index = *process.Device
		}
	}
	location.pciAddress = normalizePCIAddress(location.pciAddress)
	return location
}

// findSnapshot prefers the UUID, which also identifies the host of a container. It uses the
// node only for output that names no host, because a node may read a shared file system.
func (a *Annotator) findSnapshot(location rankLocation) *Snapshot {
	var byName *Snapshot
	for _, snapshot := range a.snapshots {
		if location.uuid != "" {
			if device, _ := findDevice(snapshot.Devices, location.uuid, ""); device != nil {
				return snapshot
			}
		}
		if snapshot.hasName(location.host) && (byName == nil || snapshot.Time.After(byName.Time)) {
			byName = snapshot
		}
	}
	if location.host == "" {
		return a.snapshots[location.node]
	}
	return byName
}

func (a *Annotator) locateRank(rank int, location rankLocation, layout jobLayout) (target, bool) {
	snapshot := a.findSnapshot(location)
	if snapshot == nil {
		return target{}, false
	}
	t := target{
		snapshot: snapshot, host: cmp.Or(location.host, snapshot.HostNames[0]), rank: new(rank),
		uuid: location.uuid, pciAddress: location.pciAddress,
	}
	if t.device, t.matchedBy = findDevice(snapshot.Devices, location.uuid, location.pciAddress); t.device != nil {
		return t, true
	}
	neighborCount, sameIndexCount := layout.countNeighbors(rank, location)
	if location.host == "" && sameIndexCount > 0 { // The ranks are on several unnamed hosts.
		return target{}, false
	}
	// If each process sees only its own device, all of them report index 0.
	if neighborCount > 0 && sameIndexCount == neighborCount {
		return t, true
	}
	for i := range snapshot.Devices {
		device := &snapshot.Devices[i]
		isContradicted := location.uuid != "" && device.UUID != "" || location.pciAddress != "" && device.PCIAddress != ""
		if device.Index == location.index && !isContradicted {
			t.device, t.matchedBy = device, assumedIndex
		}
	}
	return t, true
}

// countNeighbors counts the other ranks with a device index on the same host, and those with the same index.
func (l jobLayout) countNeighbors(rank int, location rankLocation) (neighborCount, sameIndexCount int) {
	for otherRank, other := range l {
		isNeighbor := other.host == location.host && (other.host != "" || other.node == location.node)
		if otherRank != rank && otherRank != profile.Unknown && other.index != profile.Unknown && isNeighbor {
			neighborCount++
			if other.index == location.index {
				sameIndexCount++
			}
		}
	}
	return neighborCount, sameIndexCount
}

// findJobHosts returns the hosts of a job that have a snapshot, for an alert that names no rank or host.
func (a *Annotator) findJobHosts(job string) (targets []target) {
	locations := map[rankLocation]bool{}
	hasNamedHost := false
	for _, location := range a.layouts[job] {
		locations[rankLocation{node: location.node, host: location.host}] = true
		hasNamedHost = hasNamedHost || location.host != ""
	}
	byHost := map[string]target{}
	for location := range locations {
		snapshot := a.snapshots[location.node]
		if snapshot != nil && (snapshot.hasName(location.host) || !hasNamedHost) {
			host := cmp.Or(location.host, snapshot.HostNames[0])
			byHost[host] = target{snapshot: snapshot, host: host}
		}
	}
	for _, host := range slices.Sorted(maps.Keys(byHost)) {
		targets = append(targets, byHost[host])
	}
	return targets
}

// mayOwn reports whether e could have occurred on the target's device. It is
// false only if both identify their device in the same way, and differ.
func (t *target) mayOwn(e *alert.DeviceError) bool {
	uuid, pciAddress := t.uuid, t.pciAddress
	if t.device != nil {
		if e.Index != nil {
			return *e.Index == t.device.Index
		}
		uuid, pciAddress = cmp.Or(t.device.UUID, uuid), cmp.Or(t.device.PCIAddress, pciAddress)
	}
	if pciAddress != "" && e.PCIAddress != "" {
		return pciAddress == e.PCIAddress
	}
	return uuid == "" || e.UUID == "" || isSameUUID(uuid, e.UUID)
}
