package ascend

import (
	"slices"
	"strings"
)

// Detail is the Stream.Detail of this package's formats: the profiler's own
// summaries, in its own units, which the cluster exports repeat.
type Detail struct {
	StepTimes   []StepTime
	Operations  []Operation
	Matrix      []MatrixLink
	Parallelism Parallelism
	// GroupNames maps the GroupID of each declared group to its name.
	GroupNames map[string]string
}

// StepTime is a row of step_trace_time.csv.
type StepTime struct {
	Step int64 // or profile.Unknown
	// Microseconds is in the order of StepTimeColumns.
	Microseconds [len(StepTimeColumns)]float64
}

// StepTimeColumns are the headers of a StepTime's values.
var StepTimeColumns = [...]string{
	"Computing", "Communication(Not Overlapped)", "Overlapped", "Communication", "Free",
	"Stage", "Bubble", "Communication(Not Overlapped and Exclude Receive)", "Preparing",
}

// Indexes into StepTime.Microseconds.
const (
	Computing = iota
	NotOverlapped
	Overlapped
	Communication
	Free
	Stage
	Bubble
	NotOverlappedNorReceiving
	Preparing
)

// Entry names an item of communication.json or communication_matrix.json.
type Entry struct {
	Step int64 // or profile.Unknown
	// Name is the part of the key before "@", and Group is the GroupID after it.
	Name, Group  string
	PointToPoint bool
}

// Operation is one rank's part in a collective, send or receive.
type Operation struct {
	Entry
	Start int64 // epoch nanoseconds
	// These are in milliseconds.
	Elapsed, Transit, Wait, Synchronization, Idle float64
	Transports                                    []Transport
}

// Transport is an operation's traffic of one kind. SDMA repeats what HCCS, PCIE
// and SIO carried.
type Transport struct {
	Name                                                 string
	Megabytes, Milliseconds, Bandwidth, LargePacketRatio float64
	// Packets is by size in megabytes.
	Packets map[float64]Packets
}

// Packets counts the transfers of one size.
type Packets struct {
	Count, Milliseconds float64
}

// MatrixLink is the traffic of an Entry between two members of its group.
type MatrixLink struct {
	Entry
	// From and To are group-local ranks.
	From, To                int
	Transport, Operation    string
	Megabytes, Milliseconds float64
}

// IsSample reports whether l describes a single sampled operation, which a total already includes.
func (l *MatrixLink) IsSample() bool {
	return strings.Contains(l.Name, "-top") || strings.Contains(l.Name, "-middle") || strings.Contains(l.Name, "-bottom")
}

// Add adds other's times and traffic to o.
func (o *Operation) Add(other *Operation) {
	o.Elapsed += other.Elapsed
	o.Transit += other.Transit
	o.Wait += other.Wait
	o.Synchronization += other.Synchronization
	o.Idle += other.Idle
	for _, t := range other.Transports {
		sum := o.transport(t.Name)
		sum.Megabytes += t.Megabytes
		sum.Milliseconds += t.Milliseconds
		for size, packets := range t.Packets {
			sum.count(size, packets)
		}
	}
}

// transport returns the entry with the given name, and adds it if it is absent.
func (o *Operation) transport(name string) *Transport {
	index := slices.IndexFunc(o.Transports, func(t Transport) bool { return t.Name == name })
	if index < 0 {
		index, o.Transports = len(o.Transports), append(o.Transports, Transport{Name: name})
	}
	return &o.Transports[index]
}

func (t *Transport) count(size float64, more Packets) {
	if t.Packets == nil {
		t.Packets = map[float64]Packets{}
	}
	t.Packets[size] = Packets{t.Packets[size].Count + more.Count, t.Packets[size].Milliseconds + more.Milliseconds}
}
