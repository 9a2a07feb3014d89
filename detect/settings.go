package detect

import (
	"math"
	"time"

	"monitord/internal/alert"
	"monitord/internal/setting"
)

// Settings holds the configurable detection thresholds. Floors and shares are fractions of one.
type Settings struct {
	// SlowRankFloor is the minimum excess of a slow rank over its peers' self time,
	// and the minimum share of the step that a slow link must cost.
	SlowRankFloor float64 `toml:"slow_rank_floor"`
	// SlowLinkFloor is the minimum growth of a group's transfer time.
	SlowLinkFloor float64 `toml:"slow_link_floor"`
	// RegressionFloor is the minimum growth of the step time.
	RegressionFloor float64 `toml:"regression_floor"`
	// StallShare is the minimum share of the step for which one cause must stall every device.
	StallShare float64 `toml:"stall_share"`
	// A hardware fault is critical once it has cost CriticalLoss of the step
	// time for CriticalSteps steps.
	CriticalLoss  float64 `toml:"critical_loss"`
	CriticalSteps int     `toml:"critical_steps"`
	// HangAfter is the inactivity timeout after which a job is tested for a hang.
	// Zero derives it from the job's step time.
	HangAfter setting.Duration `toml:"hang_after"`
	// Grace is how long a step waits for a late rank.
	Grace setting.Duration `toml:"grace"`
	Loss  LossSettings     `toml:"loss"`
}

// DefaultSettings returns the settings that the scoreboards are run with.
func DefaultSettings() Settings {
	return Settings{
		SlowRankFloor: 0.03, SlowLinkFloor: 0.2, RegressionFloor: 0.05, StallShare: 0.2,
		CriticalLoss: 0.1, CriticalSteps: 3, Grace: setting.For(10 * time.Second),
		Loss: LossSettings{Atol: 1e-4, Rtol: 1e-4},
	}
}

// Validate names the first setting that is out of range.
func (s Settings) Validate() error {
	for _, share := range []struct {
		key   string
		value float64
	}{
		{"slow_rank_floor", s.SlowRankFloor},
		{"slow_link_floor", s.SlowLinkFloor},
		{"regression_floor", s.RegressionFloor},
		{"stall_share", s.StallShare},
		{"critical_loss", s.CriticalLoss},
	} {
		if !(share.value > 0 && share.value <= 1) {
			return setting.Errorf(share.key, "is %v: give a fraction above 0 and at most 1, such as 0.05 for 5%%",
				share.value)
		}
	}
	if s.CriticalSteps < 1 {
		return setting.Errorf("critical_steps", "is %d: give at least 1", s.CriticalSteps)
	}
	if s.Grace.Duration <= 0 {
		return setting.Errorf("grace", "is %v: give a duration above zero, such as \"10s\"", s.Grace)
	}
	return s.Loss.validate()
}

// HardwareSeverity returns the severity of a device or link fault that has cost
// lostFraction of the step time in affectedSteps steps.
func (s *Settings) HardwareSeverity(lostFraction float64, affectedSteps int) alert.Severity {
	if lostFraction >= s.CriticalLoss && affectedSteps >= s.CriticalSteps {
		return alert.Critical
	}
	return alert.Warning
}

// LossSettings configures the comparison of a run's losses with a baseline: a
// step passes when |actual - expected| <= atol + rtol * |expected|.
type LossSettings struct {
	Atol float64 `toml:"atol"`
	Rtol float64 `toml:"rtol"`
	// Baseline holds the expected losses. If it is empty, nothing is compared.
	Baseline map[int64]float64 `toml:"-"`
	// BaselineInOrder is set if the baseline is a list without step numbers: its
	// keys count the run's logged steps from 1.
	BaselineInOrder bool `toml:"-"`
}

func (s LossSettings) validate() error {
	isValid := func(tolerance float64) bool { return tolerance >= 0 && !math.IsInf(tolerance, 1) }
	switch {
	case !isValid(s.Atol):
		return setting.Errorf("loss.atol", "is %v: give a number of at least 0", s.Atol)
	case !isValid(s.Rtol):
		return setting.Errorf("loss.rtol", "is %v: give a number of at least 0", s.Rtol)
	}
	return nil
}
