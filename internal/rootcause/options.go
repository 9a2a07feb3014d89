// Package rootcause computes the analyses that need raw records: exact statistics of
// collectives, the longest idle gaps, and why one rank arrived late at a
// collective. It never changes a verdict.
package rootcause

import (
	"slices"
	"time"

	"monitord/internal/profile"
	"monitord/internal/setting"
)

// Settings are the four thresholds of the bottleneck analysis.
type Settings struct {
	// SlowRankGap is the least (longest - shortest) / longest at which a collective has a slow rank.
	SlowRankGap float64 `toml:"slow_rank_gap"`
	// DeviceWait is the margin by which a launch's wait for the device must exceed its
	// wait on the host to count as delayed by the device.
	DeviceWait setting.Duration `toml:"device_wait"`
	// DeviceBoundShare is the share of such launches above which the delay is device-bound.
	DeviceBoundShare float64 `toml:"device_bound_share"`
	// AlignedWithin is the maximum difference between the start times of two ranks' tasks at which the ranks count
	// as aligned.
	AlignedWithin setting.Duration `toml:"aligned_within"`
}

// DefaultSettings returns msprof-analyze's thresholds.
func DefaultSettings() Settings {
	return Settings{
		SlowRankGap: 0.05, DeviceWait: setting.Duration{Duration: 100 * time.Microsecond},
		DeviceBoundShare: 0.5, AlignedWithin: setting.Duration{Duration: time.Millisecond},
	}
}

// Validate names the first key whose value is not allowed.
func (s Settings) Validate() error {
	switch {
	case !(s.SlowRankGap > 0 && s.SlowRankGap <= 1):
		return setting.Errorf("slow_rank_gap", "must be above 0 and at most 1")
	case s.DeviceWait.Duration < 0:
		return setting.Errorf("device_wait", "must not be negative")
	case !(s.DeviceBoundShare >= 0 && s.DeviceBoundShare < 1):
		return setting.Errorf("device_bound_share", "must be at least 0 and below 1")
	case s.AlignedWithin.Duration <= 0:
		return setting.Errorf("aligned_within", "must be above 0")
	}
	return nil
}

// AllSteps is the StepID that selects every step.
const AllSteps = -1

// Options choose what the tables cover.
type Options struct {
	Settings Settings
	// TopNum is the number of operations in Result.TopOperations.
	TopNum int
	// RankID is the rank whose longest collectives are explained.
	RankID int
	// StepID is the only step covered, or AllSteps.
	StepID int64
	// RankList holds the only ranks covered, or is empty for all.
	RankList []int
	// SpillDir holds the records that exceed the memory budget. Empty means the system's temporary directory.
	SpillDir string
}

// DefaultOptions covers everything.
func DefaultOptions() Options {
	return Options{Settings: DefaultSettings(), TopNum: 15, StepID: AllSteps}
}

// Validate names the first flag whose value is not allowed.
func (o *Options) Validate() error {
	badRank := func(rank int) bool { return rank < 0 || rank >= profile.MaxRanks }
	switch {
	case o.TopNum < 1:
		return setting.Errorf("top_num", "is %d; it must be 1 or more", o.TopNum)
	case badRank(o.RankID):
		return setting.Errorf("rank_id", "is %d; it must be a rank from 0 to %d", o.RankID, profile.MaxRanks-1)
	case o.StepID < AllSteps:
		return setting.Errorf("step_id", "is %d; it must be a step from 0, or -1 for all", o.StepID)
	case slices.ContainsFunc(o.RankList, badRank):
		return setting.Errorf("rank_list", "must hold ranks from 0 to %d", profile.MaxRanks-1)
	}
	return o.Settings.Validate()
}

func (o *Options) coversStep(step int64) bool { return o.StepID == AllSteps || step == o.StepID }

func (o *Options) coversRank(rank int) bool {
	return len(o.RankList) == 0 || slices.Contains(o.RankList, rank)
}
