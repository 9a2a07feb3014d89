package profile

import "cmp"

// Feed names a family of inputs that share a step counter. Each feed of a job is
// joined separately. The names are stored, and sent to a hub.
type Feed string

// Payload is the type of data that a feed's messages carry.
type Payload uint8

// The payload types.
const (
	// StepSummaries are aggregated from records, and joined into frames.
	StepSummaries Payload = iota
	// LogEntries are logged steps and log events.
	LogEntries
	// Dumps are snapshots of a rank's pending collectives.
	Dumps
	// WindowSummaries are step summaries of a few ranks and steps. They explain an alert, and are never joined.
	WindowSummaries
)

// FeedInfo holds the properties of a feed. Packages outside this one and its
// subpackages test these, and never a feed's name.
type FeedInfo struct {
	Payload Payload
	// Priority orders the feeds that record the same work: the highest has the most detail.
	Priority int
	// Streaming is set when the feed is written while the job runs, not once per profiling window.
	Streaming bool
	// Buffered is set when the writer of a streaming feed can hold its output for up to 90 s.
	Buffered bool
	// ReportsLaunches is set when a streaming feed records launches, which locate a stalled rank.
	ReportsLaunches bool
	// CollectivesOnly is set when the feed records nothing but numbered collectives.
	// The aggregator imputes those that the producer dropped.
	CollectivesOnly bool
	// ProvisionalRank is set when a stream's rank can change until its first step summary.
	ProvisionalRank bool
	// Ascend is set when the feed's devices are Ascend NPUs.
	Ascend bool
	// NamesCollectives is set when Record.Label identifies one collective on all its members.
	NamesCollectives bool
	// ReportsLinks is set when the feed can hold traffic per link and retransmissions.
	ReportsLinks bool
	// ReportsCheckpoints is set when the feed records every step of a process, its start and its checkpoints.
	ReportsCheckpoints bool
	// PhasesOnly is set when summaries hold the phases of a step in place of kernels, and the time blocked on
	// communication in place of collectives.
	PhasesOnly bool
}

var feeds = map[Feed]FeedInfo{}

// DeclareFeed registers a feed. Call it only in a package-level variable declaration.
func DeclareFeed(name string, info FeedInfo) Feed {
	feeds[Feed(name)] = info
	return Feed(name)
}

// The feeds that the simulator writes too. Any other is declared by its format's package.
var (
	Ascend         = DeclareFeed("ascend", FeedInfo{Priority: 50, Ascend: true, NamesCollectives: true, ReportsLinks: true})
	Kineto         = DeclareFeed("kineto", FeedInfo{Priority: 40})
	MsMonitor      = DeclareFeed("msmonitor", FeedInfo{Priority: 30, Streaming: true, Buffered: true, ReportsLaunches: true, Ascend: true})
	Inspector      = DeclareFeed("inspector", FeedInfo{Priority: 10, Streaming: true, CollectivesOnly: true, ProvisionalRank: true})
	TrainingLog    = DeclareFeed("log", FeedInfo{Payload: LogEntries, Streaming: true})
	FlightRecorder = DeclareFeed("flight-recorder", FeedInfo{Payload: Dumps})
)

// Info returns the feed's properties, or the zero value for an undeclared feed.
func (f Feed) Info() FeedInfo { return feeds[f] }

// CompareFeeds orders feeds by descending Priority, then by name.
func CompareFeeds(a, b Feed) int {
	return cmp.Or(cmp.Compare(b.Info().Priority, a.Info().Priority), cmp.Compare(a, b))
}
