package hosts

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"

	"monitord/internal/alert"
	"monitord/internal/codec"
	"monitord/internal/profile"
)

const (
	day           = 24 * time.Hour
	week          = 7 * day
	retentionDays = 90
	// maxIncidents bounds the registry. The oldest incidents are deleted first.
	maxIncidents       = 20_000
	maxRecentIncidents = 10
	// maxHostsPerIncident is the most hosts that an incident can name and still be a fault of those hosts.
	maxHostsPerIncident = 64
	expiryInterval      = time.Hour
)

// Registry holds the incidents in which hosts were at fault. It is safe for concurrent use.
type Registry struct {
	now func() time.Time

	mu         sync.Mutex
	records    map[string]*record // by alert id
	dirtyIDs   map[string]bool    // since Save
	lastExpiry time.Time
}

type record struct {
	Incident Incident `cbor:"Incident"`
	// DetectionDelay is the time from the onset to the first alert, on the job's clock.
	DetectionDelay time.Duration `cbor:"DetectionDelay"`
	// IsHistoric is the alert's flag, which is cleared if the incident turns out to be current.
	IsHistoric bool `cbor:"IsHistoric,omitempty"`
	// History is computed when the incident's hosts change, so an alert's evidence is stable.
	History []alert.HostHistory `cbor:"History,omitempty"`
}

// NewRegistry returns an empty registry that uses now for retention.
func NewRegistry(now func() time.Time) *Registry {
	return &Registry{now: now, records: map[string]*record{}, dirtyIDs: map[string]bool{}}
}

// isHostFault reports whether a attributes a fault to its hosts. A crash from an
// exception or from lack of memory names a host too, but is a fault of the job.
func isHostFault(a *alert.Alert) bool {
	if len(a.Hosts) == 0 || len(a.Hosts) > maxHostsPerIncident || a.Severity == alert.Info {
		return false
	}
	if a.Kind == alert.SlowLink { // Several hosts are the members of a slow group, most of which are healthy.
		return len(a.Hosts) == 1
	}
	if a.Kind == alert.Crash {
		return a.Cause == string(profile.CauseHardware) || a.Cause == string(profile.CauseNetwork)
	}
	return a.Kind == alert.SlowRank || a.Kind == alert.Hang
}

// Record adds, updates or retracts the incident of a. It returns the history of
// each of its hosts that was at fault in more than one job within a week.
func (r *Registry) Record(a *alert.Alert) []alert.HostHistory {
	r.mu.Lock()
	defer r.mu.Unlock()
	current := r.records[a.ID]
	if !isHostFault(a) {
		if current != nil {
			r.delete(a.ID)
		}
		return nil
	}
	if current == nil || current.IsHistoric && !a.Historic {
		current = &record{IsHistoric: a.Historic, Incident: Incident{ID: a.ID, Job: a.Job, Kind: a.Kind, Time: r.now()}}
		current.DetectionDelay = a.Time.Sub(a.Since)
		if a.Historic && a.Since.Unix() > 0 && a.Since.Before(current.Incident.Time) {
			current.Incident.Time = a.Since
		}
		r.records[a.ID] = current
	}
	incident := &current.Incident
	lostSeconds := cmp.Or(current.estimateLostSeconds(a, r.now()), incident.LostSeconds)
	if incident.State != a.State || incident.Severity != a.Severity ||
		incident.Cause != a.Cause || incident.LostSeconds != lostSeconds {
		incident.State, incident.Severity, incident.Cause, incident.LostSeconds = a.State, a.Severity, a.Cause, lostSeconds
		r.dirtyIDs[a.ID] = true
	}
	if !slices.Equal(incident.Hosts, a.Hosts) {
		incident.Hosts = slices.Clone(a.Hosts)
		current.History = r.buildHistory(incident)
		r.dirtyIDs[a.ID] = true
	}
	return current.History
}

// Update is Record for an incident that is already recorded. It ignores any other alert.
func (r *Registry) Update(a *alert.Alert) []alert.HostHistory {
	r.mu.Lock()
	_, isRecorded := r.records[a.ID]
	r.mu.Unlock()
	if !isRecorded {
		return nil
	}
	return r.Record(a)
}

// estimateLostSeconds uses the wall clock while the alert fires, because its Time advances only with a change.
func (r *record) estimateLostSeconds(a *alert.Alert, now time.Time) float64 {
	if a.Kind == alert.Hang {
		return a.Evidence.Numbers["silent_s"]
	}
	if a.Kind == alert.Crash {
		return a.Evidence.Numbers["downtime_s"]
	}
	duration := a.Time.Sub(a.Since)
	if a.State == alert.Firing && !a.Historic {
		duration = max(duration, r.DetectionDelay+now.Sub(r.Incident.Time).Truncate(time.Second))
	}
	if a.Since.Unix() <= 0 { // The input has no timestamps.
		return 0
	}
	return alert.Round(a.LostFraction * max(0, duration.Seconds()))
}

// buildHistory counts the jobs of each host of incident, in the week up to the incident.
func (r *Registry) buildHistory(incident *Incident) (history []alert.HostHistory) {
	for _, host := range incident.Hosts {
		jobs := map[string]bool{}
		for _, other := range r.records {
			age := incident.Time.Sub(other.Incident.Time)
			if age >= 0 && age < week && slices.Contains(other.Incident.Hosts, host) {
				jobs[other.Incident.Job] = true
			}
		}
		if len(jobs) > 1 {
			history = append(history, alert.HostHistory{Host: host, JobCount: len(jobs)})
		}
	}
	return history
}

// ResolveJob resolves the firing incidents of a job that the engine has evicted.
func (r *Registry) ResolveJob(job string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for id, current := range r.records {
		if current.Incident.Job == job && current.Incident.State == alert.Firing {
			current.Incident.State = alert.Resolved
			r.dirtyIDs[id] = true
		}
	}
}

func (r *Registry) delete(id string) {
	delete(r.records, id)
	r.dirtyIDs[id] = true
}

// listNewestFirst returns copies of all incidents.
func (r *Registry) listNewestFirst() []Incident {
	incidents := make([]Incident, 0, len(r.records))
	for _, current := range r.records {
		incidents = append(incidents, current.Incident)
	}
	slices.SortFunc(incidents, func(a, b Incident) int { return cmp.Or(b.Time.Compare(a.Time), cmp.Compare(a.ID, b.ID)) })
	return incidents
}

// Document returns the incidents by host.
func (r *Registry) Document() *Document {
	r.mu.Lock()
	incidents := r.listNewestFirst()
	r.mu.Unlock()

	type hostJob struct{ host, job string }
	isCounted := map[hostJob]bool{}
	hosts := map[string]Host{}
	now := r.now()
	for _, incident := range incidents {
		for _, name := range incident.Hosts {
			host, exists := hosts[name]
			if !exists {
				host = Host{Host: name, CountByKind: map[alert.Kind]int{}, LastIncident: incident.Time}
			}
			host.add(&incident, !isCounted[hostJob{name, incident.Job}], now)
			isCounted[hostJob{name, incident.Job}] = true
			hosts[name] = host
		}
	}
	document := &Document{Hosts: slices.AppendSeq([]Host{}, maps.Values(hosts)), RetentionDays: retentionDays}
	slices.SortFunc(document.Hosts, func(a, b Host) int {
		return cmp.Or(
			cmp.Compare(b.IncidentCount, a.IncidentCount), cmp.Compare(b.LostSeconds, a.LostSeconds), cmp.Compare(a.Host, b.Host))
	})
	return document
}

// add must be called with the newest incident first.
func (h *Host) add(incident *Incident, isNewJob bool, now time.Time) {
	h.IncidentCount++
	h.CountByKind[incident.Kind]++
	h.LostSeconds += incident.LostSeconds / float64(len(incident.Hosts))
	if incident.State == alert.Firing {
		h.FiringCount++
	}
	if isNewJob {
		h.JobCount++
		if now.Sub(incident.Time) < week {
			h.WeekJobCount++
		}
	}
	if len(h.Recent) < maxRecentIncidents {
		h.Recent = append(h.Recent, *incident)
	}
}

// Save deletes expired incidents, and returns the state that changed since the last call.
func (r *Registry) Save() (map[string][]byte, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if now := r.now(); len(r.records) > maxIncidents || now.Sub(r.lastExpiry).Abs() >= expiryInterval {
		r.lastExpiry = now
		for i, incident := range r.listNewestFirst() {
			if i >= maxIncidents || now.Sub(incident.Time) > retentionDays*day {
				r.delete(incident.ID)
			}
		}
	}
	return codec.MarshalDirty(r.records, r.dirtyIDs)
}

// Load restores one key of Save.
func (r *Registry) Load(id string, state []byte) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.records[id] = new(record)
	return codec.Unmarshal(state, r.records[id])
}
