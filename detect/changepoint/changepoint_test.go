package changepoint

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/alert"
)

const healthyStepTime = 100.0

// observePattern adds one step per character, and returns one character per outcome:
// '.' Unchanged, 'A' Affected, 'o' Outlier, 'R' Recovered. In the pattern, '.' is no
// effect, 'w' a weak one within the noise, 'X' a hit, and 'P' a hit of ClassPause.
func observePattern(d *Detector, t Thresholds, pattern string) string {
	t.MinEffect, t.StdDev = 0.03, 0.02
	outcomes := make([]byte, len(pattern))
	for i := range pattern {
		effect := map[byte]float64{'w': 0.066, 'X': 0.25, 'P': 0.25}[pattern[i]]
		s := Sample{At: alert.Position{Step: int64(i)}, Ordinal: i + 1, Effect: effect}
		s.Excess, s.StepTime = effect*healthyStepTime, (1+effect)*healthyStepTime
		if pattern[i] == 'P' {
			s.Class = ClassPause
		}
		outcomes[i] = ".AoR"[d.Observe(s, &t, func(int) float64 { return healthyStepTime })]
	}
	return string(outcomes)
}

func TestDetector_Outcomes(t *testing.T) {
	clean := Thresholds{StepCount: 200}
	for name, c := range map[string]struct {
		thresholds        Thresholds
		pattern, expected string
	}{
		"no effect": {clean,
			"..........",
			".........."},
		"two hits are transient": {clean,
			"..XX....",
			"....o..."},
		"three hits in a row": {clean,
			"..XXXX",
			"....AA"},
		"periodic hits": {clean,
			"X..X..X..X",
			".o..o.A..A"},
		"irregular hits need more": {clean,
			"X..X...X.X.X.X",
			".o..o...o.oA.A"},
		"classes do not add up": {clean,
			"XPXP....",
			"....o..."},
		"outliers of other subjects raise the count": {Thresholds{StepCount: 200, OutlierCount: 4},
			"XXXXXX",
			".....A"},
		"extra hits": {Thresholds{StepCount: 200, ExtraHits: 2},
			"XXXXX",
			"....A"},
		"consecutive hits restart after a gap": {Thresholds{ConsecutiveHits: 5},
			"XXXX.XXXXX",
			"....o....A"},
		"intermittent hits are ignored on request": {Thresholds{StepCount: 200, IgnoresIntermittent: true},
			"X.X.X.X.X.XXX",
			".o.o.o.o.o..A"},
		"the CUSUM accepts weak effects": {clean,
			"wwwwwwwwwwwwwww",
			".............AA"},
		"the CUSUM drains between weak effects": {clean,
			"w.w.w.w.w.w.w.w.w.w.w.w.w.w.w.w.",
			"................................"},
		"recovery": {clean,
			"XXX........",
			"..A......R."},
		"a hit restarts the recovery": {clean,
			"XXX....X................",
			"..A....A..............R."},
	} {
		assert.Equal(t, c.expected, observePattern(&Detector{}, c.thresholds, c.pattern), name)
	}
}

func TestDetector_OnsetAndLostFraction(t *testing.T) {
	for pattern, expected := range map[string]struct {
		onset        int64
		lostFraction float64
	}{
		"....XXXXXX":       {4, 0.2},
		"X.........XXXXXX": {10, 0.2},
		"..X.X.X.X.X.X.X":  {2, 0.12},
	} {
		var d Detector
		observePattern(&d, Thresholds{StepCount: 200}, pattern)
		require.NotNil(t, d.Active, pattern)
		assert.Equal(t, expected.onset, d.Active.Onset.At.Step, pattern)
		assert.InDelta(t, expected.lostFraction, d.Active.LostFraction(), 0.005, pattern)
	}
}

func TestDetector_NoDetectionInNormalNoise(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var d Detector
	for step := range 200_000 {
		thresholds := Thresholds{MinEffect: 0.03, StdDev: 0.05, StepCount: float64(step)}
		outcome := d.Observe(Sample{Effect: 0.05 * random.NormFloat64()}, &thresholds, func(int) float64 { return 0 })
		require.NotEqual(t, Affected, outcome, "step %d", step)
	}
	assert.LessOrEqual(t, len(d.Samples), WindowSteps)
}

func TestNoise_StdDev(t *testing.T) {
	for name, shift := range map[string]func(step int) float64{
		"stationary":             func(int) float64 { return 0 },
		"level shift":            func(step int) float64 { return float64(step / 180) },
		"outlier in first steps": func(step int) float64 { return map[int]float64{2: 5}[step] },
	} {
		random := rand.New(rand.NewPCG(3, 4))
		var noise Noise
		previous := 0.0
		for step := range 200 {
			value := 0.02*random.NormFloat64() + shift(step)
			noise.Add(value - previous)
			previous = value
		}
		assert.InEpsilon(t, 0.02, noise.StdDev(), 0.3, name)
	}
}

func TestSmallSampleFactor_DecreasesToOne(t *testing.T) {
	previous := math.Inf(1)
	for count := range 100 {
		factor := SmallSampleFactor(float64(count))
		require.Less(t, factor, previous)
		previous = factor
	}
	assert.InDelta(t, 1, previous, 0.05)
}

func TestStreak_Debounces(t *testing.T) {
	const pattern, expected = "XX.XXX......", "....AA......"
	var streak Streak
	outcomes := []byte(pattern)
	for i := range pattern {
		outcomes[i] = '.'
		if streak.Observe(pattern[i] == 'X', 3, alert.Position{Step: int64(i)}) {
			outcomes[i] = 'A'
		}
	}
	assert.Equal(t, expected, string(outcomes))
	assert.Equal(t, Streak{HitCount: 5}, streak)
}
