// Package alert defines alerts, the table of their kinds, the tracker that
// deduplicates findings into incidents, and the renderers.
package alert

import (
	"slices"
	"strings"
	"time"
)

// Severity is the urgency of an alert.
type Severity string

// The severities. An Info alert does not page.
const (
	Critical Severity = "critical"
	Warning  Severity = "warning"
	Info     Severity = "info"
)

// AtLeast reports whether s is at least as severe as minimum.
func (s Severity) AtLeast(minimum Severity) bool {
	return s == minimum || s == Critical || minimum == Info
}

// State indicates whether an incident is active.
type State string

// The states.
const (
	Firing   State = "firing"
	Resolved State = "resolved"
)

// Bound is the resource that limits the faulty ranks.
type Bound string

// The bounds.
const (
	DeviceBound  Bound = "device"
	HostBound    Bound = "host"
	NetworkBound Bound = "network"
	UnknownBound Bound = "unknown"
)

// Alert is one incident. Its JSON form is a public interface.
type Alert struct {
	// ID hashes job, attempt, kind, first subject and onset. It never changes.
	ID       string   `json:"id" cbor:"id"`
	Job      string   `json:"job" cbor:"job"`
	Kind     Kind     `json:"kind" cbor:"kind"`
	Severity Severity `json:"severity" cbor:"severity"`
	State    State    `json:"state" cbor:"state"`
	// Subject is the first subject, such as "rank 13", "host node001" or "job".
	Subject string `json:"subject" cbor:"subject"`
	// Ranks and Hosts are the faulty ones, never those that they block. Neither is ever nil.
	Ranks []int    `json:"ranks" cbor:"ranks"`
	Hosts []string `json:"hosts" cbor:"hosts"`
	Bound Bound    `json:"bound" cbor:"bound"`
	Cause string   `json:"cause" cbor:"cause"`
	// Summary states the subject, onset, cause and cost. Next states what to check.
	Summary  string   `json:"summary" cbor:"summary"`
	Next     string   `json:"next" cbor:"next"`
	Evidence Evidence `json:"evidence" cbor:"evidence"`
	// Sentences holds the sentences that AddSentences appended to Summary. FormatText prints
	// them one per line. It is empty in alerts that format 1 stored.
	Sentences []string `json:"-" cbor:"sentences,omitempty"`

	FirstStep    int64 `json:"first_step" cbor:"first_step"`
	DetectedStep int64 `json:"detected_step" cbor:"detected_step"`
	LastStep     int64 `json:"last_step" cbor:"last_step"`
	// LostFraction is the share of step time that the incident costs.
	LostFraction float64 `json:"lost_fraction" cbor:"lost_fraction"`

	// Since is the event time of the onset, and Time that of the latest change.
	Since time.Time `json:"since" cbor:"since"`
	Time  time.Time `json:"time" cbor:"time"`
	// Reason is the cause of a resolved alert's end.
	Reason string `json:"reason,omitempty" cbor:"reason,omitempty"`
	// Historic marks an incident found in old output. It does not page.
	Historic bool `json:"historic,omitempty" cbor:"historic,omitempty"`
	// SchedulerID is the scheduler's id of the job, if the input states it.
	SchedulerID string `json:"scheduler_id,omitempty" cbor:"scheduler_id,omitempty"`
}

// AddSentences appends sentences to Summary and to Sentences, skipping empty ones.
// FormatText omits what was assigned to Summary before the first call, so an opening
// sentence that only repeats the subject, bound and onset belongs there.
func (a *Alert) AddSentences(sentences ...string) {
	a.Sentences = slices.Clip(a.Sentences) // copies of an Alert share the array
	for _, sentence := range sentences {
		if sentence != "" {
			a.Summary = strings.TrimPrefix(a.Summary+" "+sentence, " ")
			a.Sentences = append(a.Sentences, sentence)
		}
	}
}

// Evidence holds the measurements that support an alert.
type Evidence struct {
	// Numbers has keys that end in their unit, such as own_ms. All are finite.
	Numbers map[string]float64 `json:"numbers,omitempty" cbor:"numbers,omitempty"`
	// Differences lists what takes longer than expected, by descending excess.
	Differences []Difference `json:"differences,omitempty" cbor:"differences,omitempty"`
	// Peers are some of the ranks that the faulty rank was compared with.
	Peers []int `json:"peers,omitempty" cbor:"peers,omitempty"`
	// Suspects lists candidates, the most likely first, when the data cannot identify a faulty rank.
	Suspects []Suspect `json:"suspects,omitempty" cbor:"suspects,omitempty"`
	// Unseen lists the ranks from which no data arrives.
	Unseen []int `json:"unseen,omitempty" cbor:"unseen,omitempty"`
	// Devices are the faulty ranks' devices, in the order of Ranks, when all are known.
	Devices []int `json:"devices,omitempty" cbor:"devices,omitempty"`
	// Waits groups the ranks of a hung job by the operation that they are blocked in.
	Waits []Wait `json:"waits,omitempty" cbor:"waits,omitempty"`
	// Group and Collective name the communicator and the operation concerned.
	Group      string `json:"group,omitempty" cbor:"group,omitempty"`
	Collective string `json:"collective,omitempty" cbor:"collective,omitempty"`
	// Stacks holds the distinct stacks of a hung job, those of the faulty ranks first.
	Stacks []Stack `json:"stacks,omitempty" cbor:"stacks,omitempty"`
	// Failure describes the first failure of a crash.
	Failure *Failure `json:"failure,omitempty" cbor:"failure,omitempty"`
	// Processes identifies the faulty ranks, as far as the input does.
	Processes []Process `json:"processes,omitempty" cbor:"processes,omitempty"`
	// Hardware and HostHistory are set only by a daemon. They never affect detection.
	Hardware    *Hardware     `json:"hardware,omitempty" cbor:"hardware,omitempty"`
	HostHistory []HostHistory `json:"host_history,omitempty" cbor:"host_history,omitempty"`
}

// Difference compares the time per step of one kernel or host activity.
type Difference struct {
	Name string `json:"name" cbor:"name"`
	// Level is "kernel" or "host".
	Level      string  `json:"level" cbor:"level"`
	ActualMs   float64 `json:"actual_ms" cbor:"actual_ms"`
	ExpectedMs float64 `json:"expected_ms" cbor:"expected_ms"`
}

// Suspect is a rank that may be slow.
type Suspect struct {
	Rank int `json:"rank" cbor:"rank"`
	// ExcessMs is its self time per step minus its peers'.
	ExcessMs float64 `json:"excess_ms" cbor:"excess_ms"`
	// ArrivedLast counts the collectives, of Collectives, at which it arrived last.
	ArrivedLast int `json:"arrived_last" cbor:"arrived_last"`
	Collectives int `json:"collectives" cbor:"collectives"`
}
