// Package coverage reports the data that a feed lacks: ranks, communication or complete steps.
package coverage

import (
	"fmt"
	"maps"
	"slices"

	"monitord/detect"
	"monitord/internal/alert"
	"monitord/internal/join"
	"monitord/internal/model"
)

const (
	// A rank is silent after it is absent from maxAbsentFrames frames in a row. In a feed of
	// collectives a lost line delays a step, so the limit is maxAbsentFramesLossy. For a rank
	// that still writes records and is only slow to close steps, it is maxAbsentFramesWriting.
	maxAbsentFrames        = 3
	maxAbsentFramesLossy   = 9
	maxAbsentFramesWriting = 24
	// minFrames is the number of frames after which missing communication or ranks are reported.
	minFrames = 3
	// maxPartialFrames is the number of frames in a row without a complete step that is reported.
	maxPartialFrames = 24

	silentRanksKey = string(alert.Blind) + " ranks"
	noCommKey      = string(alert.Blind) + " communication"
	partialKey     = string(alert.Blind) + " steps"
	coverageKey    = string(alert.Blind) + " coverage"
)

// Detector raises the blind alerts of one feed.
type Detector struct {
	// AbsentRanks holds the ranks that the latest frame lacked, and Onset the first frame that lacked any.
	AbsentRanks []int          `cbor:"Absent"`
	Onset       alert.Position `cbor:"Onset"`
	// AbsentFrames counts, for each of them, the frames in a row that lacked it.
	AbsentFrames map[int]int `cbor:"AbsentFrames,omitempty"`
	// HasComm is set once any communication has been recognized.
	HasComm bool `cbor:"Comm"`
	// MaxGroupSize is the largest declared size of a group, which bounds an undeclared world size from below.
	MaxGroupSize int `cbor:"MaxGroupSize,omitempty"`
	// PartialFrames counts the frames in a row in which no rank's step was complete.
	PartialFrames int `cbor:"Partial"`
}

// Kind implements detect.Detector.
func (*Detector) Kind() alert.Kind { return alert.Blind }

// Observe implements detect.Detector.
func (d *Detector) Observe(c *detect.Context) {
	d.checkSilentRanks(c)
	d.HasComm = d.HasComm ||
		slices.ContainsFunc(c.Frame.Ranks, func(r join.RankStep) bool { return r.Capabilities.Has(model.HasComm) })
	for i := range c.Frame.Groups {
		d.MaxGroupSize = max(d.MaxGroupSize, c.Frame.Groups[i].Size)
	}
	if c.Run.FrameCount >= minFrames {
		d.Finish(c)
	}
	d.checkPartialSteps(c)
}

// Finish implements detect.Finisher.
func (d *Detector) Finish(c *detect.Context) {
	d.checkCommunication(c)
	d.checkRankCount(c)
}

func newFinding(severity alert.Severity, subject, cause, next string) alert.Alert {
	return alert.Alert{
		Kind: alert.Blind, Severity: severity, Subject: subject, Bound: alert.UnknownBound, Cause: cause, Next: next,
	}
}

func (d *Detector) checkSilentRanks(c *detect.Context) {
	if len(d.AbsentRanks) == 0 {
		d.Onset = c.FrameStart()
	}
	d.AbsentRanks = detect.ListRanks(c.Frame.Missing)
	if len(d.AbsentRanks) == 0 {
		d.AbsentFrames = nil
		c.Resolve(silentRanksKey, "all ranks report again")
		return
	}
	if d.AbsentFrames == nil {
		d.AbsentFrames = make(map[int]int)
	}
	maps.DeleteFunc(d.AbsentFrames, func(rank, _ int) bool {
		_, isAbsent := slices.BinarySearch(d.AbsentRanks, rank)
		return !isAbsent
	})
	var silent []join.Member
	for _, m := range c.Frame.Missing {
		d.AbsentFrames[m.Rank]++
		_, isSilent := slices.BinarySearch(c.Frame.Silent, m.Rank)
		_, isExcluded := slices.BinarySearch(c.Frame.Excluded, m.Rank)
		if isExcluded || isSilent && d.AbsentFrames[m.Rank] >= getAbsenceLimit(c, m.Rank) {
			silent = append(silent, m)
		}
	}
	if len(silent) == 0 {
		return
	}
	finding := newFinding(alert.Warning, "", "silent ranks", "check the profiler, the disk and the monitord of that node.")
	finding.Evidence.Unseen = detect.ListRanks(silent)
	condition := "stopped reporting at"
	if len(c.Frame.Excluded) == len(silent) {
		condition = "cannot be read since"
		finding.Next = "run monitord status for the path and the error, and correct the file or its permissions."
	}
	finding.AddSentences(
		fmt.Sprintf("%s %s step %d while the job continues.", detect.DescribeMembers(silent), condition, d.Onset.Step),
		fmt.Sprintf("That is missing data, not a slowdown: only the other %s can be evaluated.",
			alert.FormatCount(len(c.Frame.Ranks), "rank")))
	detect.SetFaultyRanks(&finding, silent)
	c.Raise(silentRanksKey, finding, d.Onset)
}

func getAbsenceLimit(c *detect.Context, rank int) int {
	if latest := c.LatestRecordTime(rank); latest != 0 && latest+int64(c.Frame.Duration) >= c.Frame.Start {
		return maxAbsentFramesWriting
	}
	if c.Feed.Info().CollectivesOnly {
		return maxAbsentFramesLossy
	}
	return maxAbsentFrames
}

func (d *Detector) checkPartialSteps(c *detect.Context) {
	if slices.ContainsFunc(c.Frame.Ranks, func(r join.RankStep) bool { return !r.Partial }) {
		d.PartialFrames = 0
		c.Resolve(partialKey, "steps are recorded completely again")
		return
	}
	d.PartialFrames++
	if d.PartialFrames == maxPartialFrames {
		finding := newFinding(alert.Warning, "steps", "no whole steps",
			"record the device's activity; with NCCL Inspector, set the dump interval below the step time.")
		finding.AddSentences(
			fmt.Sprintf("None of the last %d steps was recorded completely, so none can be evaluated.", maxPartialFrames))
		c.Raise(partialKey, finding, c.Now)
	}
}

func (d *Detector) checkCommunication(c *detect.Context) {
	rankCount := max(c.Run.RankCount, c.Run.WorldSize)
	if d.HasComm || rankCount < 2 {
		c.Resolve(noCommKey, "communication is recognized now")
		return
	}
	finding := newFinding(alert.Warning, "communication", "no communication",
		"record device activity and communication in the profiler.")
	finding.AddSentences(
		fmt.Sprintf("No communication was recognized in this job of %d ranks.", rankCount),
		"Waiting cannot be distinguished from idle time, so only slow kernels and marked host stalls can be found.")
	c.Raise(noCommKey, finding, c.Run.First)
}

func (d *Detector) checkRankCount(c *detect.Context) {
	seen, world := c.Run.RankCount, c.Run.WorldSize
	var qualifier string
	if world == 0 {
		world, qualifier = d.MaxGroupSize, "at least "
	}
	if seen >= world {
		c.Resolve(coverageKey, "all ranks report")
		return
	}
	finding := newFinding(alert.Info, "coverage", "coverage",
		"profile all ranks, and watch all their directories or connect the nodes to a hub.")
	finding.Evidence.Numbers = map[string]float64{"seen_ranks": float64(seen), "world_ranks": float64(world)}
	finding.AddSentences(fmt.Sprintf("monitord sees %d of %s%d ranks.", seen, qualifier, world),
		"A faulty rank among the others cannot be named.")
	c.Raise(coverageKey, finding, c.Run.First)
}
