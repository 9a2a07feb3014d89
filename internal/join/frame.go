// Package join merges the step summaries of a job's ranks into frames. It tracks the rank set, detects
// restarts, aligns steps, matches collectives and derives wait times. It keeps no baselines and raises no
// alerts.
package join

import (
	"time"

	"monitord/internal/model"
	"monitord/internal/profile"
)

// Frame is one step of one feed, on all ranks. Receivers must not change it.
type Frame struct {
	Job  string
	Feed profile.Feed
	// Attempt counts the feed's restarts, from zero.
	Attempt int
	Step    int64
	// Start is the step's event time on the lowest rank's clock.
	Start int64
	// Duration is the median of the ranks' step times.
	Duration time.Duration
	// World is the job's declared size, or zero.
	World int
	// Ranks holds the ranks that reported, in ascending order.
	Ranks []RankStep
	// Missing lists the ranks that are absent from the frame although they reported earlier in the attempt and
	// have not finished.
	Missing []Member
	// Silent lists the Missing ranks whose absence their writer's buffering cannot explain, and
	// Excluded those whose stream cannot be read. Both are in ascending order.
	Silent, Excluded []int
	// Stages is the number of distinct RankStep.Stage values.
	Stages int
	// AmbiguousStages is set when the input cannot show whether one stage is really several. Ranks are then
	// compared with the upper quartile of their stage instead of its median.
	AmbiguousStages bool
	// Comparable holds, for each stage, the indexes into Ranks of the complete steps that ran the stage's
	// usual work, by ascending ComparedTime.
	Comparable [][]int
	Groups     []GroupStep
	// WarmUp marks an attempt's first step when it may include compilation or autotuning.
	WarmUp bool
	// Late marks a summary that arrived after its step was evaluated, or a partial slice, whose Step is
	// profile.Unknown. A late frame produces metrics and never alerts.
	Late bool
	// Historic marks output that was already old when it was first read.
	Historic bool
}

// Member identifies a rank and where it runs.
type Member struct {
	Rank   int    `cbor:"Rank"`
	Host   string `cbor:"Host"`   // or empty
	Device int    `cbor:"Device"` // or profile.Unknown
}

// RankStep is one rank's part of a frame.
type RankStep struct {
	Member
	*model.StepSummary
	// Stage numbers, from zero, the set of ranks that do the same work.
	Stage int
	// ComparedTime is the self time that is compared between ranks, and Peer the rank with the median
	// ComparedTime among the others of the stage, or nil. Alerts, metrics and reports all use this pair.
	ComparedTime time.Duration
	Peer         *RankStep
	// Wait is the part of communication spent waiting for other ranks. It is
	// valid only if WaitKnown.
	Wait      time.Duration
	WaitKnown bool
	// MissingCollectiveTime sums the peers' mean durations of the sequence-numbered collectives that are
	// absent from this rank's summary.
	MissingCollectiveTime time.Duration
	// Misaligned is set when an unnumbered step's duration differs too much from the frame's for them to be
	// the same step.
	Misaligned bool
}

// GroupStep summarizes the operations of one communicator in a frame.
type GroupStep struct {
	Name string
	// Members holds indexes into Frame.Ranks, ascending.
	Members []int
	// Size is the declared number of members, or zero.
	Size int
	// Complete is set when every member is present and was paired.
	Complete bool
	// Matched is set when the members' collectives could be paired. Otherwise Waits is empty, and Ops holds at
	// most an estimate of the transfers between two members.
	Matched bool
	// PointToPoint is set when the group carries sends and receives.
	PointToPoint bool
	Ops          []OpStep
	// Waits and LastArrivalCounts hold each member's wait time, and the number of collectives at which it
	// arrived last.
	Waits             []time.Duration
	LastArrivalCounts []int
}

// OpStep totals a group's matched collectives of one type.
type OpStep struct {
	Op    profile.Op
	Count int
	Bytes int64
	// Transfer sums each collective's shortest duration over the members.
	Transfer time.Duration
	// NanosPerByte is the lower quartile of transfer time per byte over the large collectives, or zero. A slow
	// link affects all collectives, whereas a late member affects only some.
	NanosPerByte float64
}
