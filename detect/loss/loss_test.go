package loss

import (
	"math"
	"math/rand/v2"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/detect"
	"monitord/internal/alert"
	"monitord/internal/codec"
	"monitord/internal/corpustest"
	"monitord/internal/profile"
	"monitord/internal/profile/trainlog"
)

// generateLossCurve returns steps 1 to n of a falling, slightly noisy loss, each changed by edit.
func generateLossCurve(n int64, edit func(*profile.LogStep)) []profile.LogStep {
	random := rand.New(rand.NewPCG(1, 2))
	var steps []profile.LogStep
	for i := range n {
		step := profile.LogStep{
			Step: i + 1, Loss: new(2 + 8/math.Sqrt(float64(i+1)) + 0.03*random.NormFloat64()),
			GradNorm: new(1.0), LossScale: new(1024.0), Overflow: new(false),
		}
		edit(&step)
		steps = append(steps, step)
	}
	return steps
}

// runDetector evaluates a whole log, and saves and restores the state after half of it.
func runDetector(t *testing.T, s detect.LossSettings, steps []profile.LogStep) []alert.Alert {
	t.Helper()
	var d Detector
	job := detect.NewJobState("job")
	c := &detect.Context{Settings: &detect.Settings{Loss: s}, Job: &job, Feed: profile.TrainingLog}
	for i, step := range steps {
		if i == len(steps)/2 {
			saved, err := codec.Marshal(d)
			require.NoError(t, err)
			require.Less(t, len(saved), 2048)
			d = Detector{}
			require.NoError(t, codec.Unmarshal(saved, &d))
		}
		c.LogStep = &step
		c.Now = alert.Position{Step: step.Step, Time: step.Step * 1e9}
		d.Observe(c)
	}
	d.Finish(c)
	return job.Tracker.Alerts()
}

func TestDetector_Incidents(t *testing.T) {
	during := func(from, to, every int64, edit func(*profile.LogStep)) func(*profile.LogStep) {
		return func(s *profile.LogStep) {
			if s.Step >= from && s.Step <= to && (s.Step-from)%every == 0 {
				edit(s)
			}
		}
	}
	nan := func(s *profile.LogStep) { *s.Loss = math.NaN() }
	double := func(s *profile.LogStep) { *s.Loss *= 2 }
	overflow := func(s *profile.LogStep) { *s.Overflow, *s.GradNorm = true, math.Inf(1) }
	halving := func(s *profile.LogStep) { overflow(s); *s.LossScale = math.Ldexp(1, 32-int(s.Step%100)) }
	noScaler := func(s *profile.LogStep) { s.Overflow, s.LossScale, *s.GradNorm = nil, nil, math.Inf(1) }
	unknownScaler := func(s *profile.LogStep) { noScaler(s); s.ScalerUnknown = true }

	for name, c := range map[string]struct {
		edit            func(*profile.LogStep)
		cause           string
		first, detected int64
		state           alert.State
	}{
		"healthy":              {edit: func(*profile.LogStep) {}},
		"brief spikes":         {edit: func(s *profile.LogStep) { *s.Loss += float64(min(s.Step%50/47, 1)) * 5 }},
		"occasional overflows": {edit: during(50, 999, 20, overflow)},
		"loss scale settling":  {edit: during(1, 18, 1, halving)},
		"one skip in each long interval": {edit: func(s *profile.LogStep) {
			s.Step, s.Skipped, *s.Overflow = 1000*s.Step, 1, true
		}},
		"policy loss":                  {edit: during(300, 999, 1, func(s *profile.LogStep) { double(s); s.PolicyLoss = true })},
		"unlogged scaler settling":     {edit: during(1, 16, 1, unknownScaler)},
		"unlogged scaler skipping":     {edit: during(300, 303, 1, unknownScaler)},
		"lasting infinite norm":        {during(300, 999, 1, unknownScaler), "nan", 300, 304, alert.Firing},
		"one infinite norm, no scaler": {during(300, 300, 1, noScaler), "nan", 300, 300, alert.Resolved},

		"one NaN":              {during(300, 300, 1, nan), "nan", 300, 300, alert.Resolved},
		"recurring NaN":        {during(300, 999, 7, nan), "nan", 300, 300, alert.Firing},
		"NaN with overflows":   {during(300, 999, 1, func(s *profile.LogStep) { nan(s); overflow(s) }), "nan", 300, 300, alert.Firing},
		"infinity":             {during(1, 999, 1, func(s *profile.LogStep) { *s.Loss = math.Inf(1) }), "nan", 1, 1, alert.Firing},
		"applied NaN gradient": {during(300, 999, 1, func(s *profile.LogStep) { *s.GradNorm = math.NaN() }), "nan", 300, 300, alert.Firing},
		"lasting spike":        {during(300, 340, 1, double), "spike", 300, 305, alert.Resolved},
		"never recovers":       {during(300, 999, 1, double), "spike", 300, 305, alert.Firing},
		"run of overflows":     {during(300, 320, 1, halving), "overflow", 300, 304, alert.Resolved},
		"never settles":        {during(1, 999, 1, overflow), "overflow", 1, 5, alert.Firing},
	} {
		t.Run(name, func(t *testing.T) {
			alerts := runDetector(t, detect.DefaultSettings().Loss, generateLossCurve(600, c.edit))
			if c.cause == "" {
				assert.Empty(t, alerts)
				return
			}
			require.Len(t, alerts, 1)
			a := alerts[0]
			assert.Equal(t, []any{alert.Loss, c.cause, c.first, c.detected, c.state},
				[]any{a.Kind, a.Cause, a.FirstStep, a.DetectedStep, a.State})
			isLastingNaN := c.cause == "nan" && name != "one NaN" && name != "recurring NaN" && name != "one infinite norm, no scaler"
			assert.Equal(t, isLastingNaN, a.Severity == alert.Critical)
			assert.Empty(t, a.Ranks)
		})
	}
}

func TestDetector_NaNOfOneRankIsOneAlert(t *testing.T) {
	var d Detector
	job := detect.NewJobState("job")
	c := &detect.Context{Settings: new(detect.DefaultSettings()), Job: &job, Feed: profile.TrainingLog}
	observe := func(first, last int64, loss float64, evaluate func(*detect.Context)) {
		for step := first; step <= last; step++ {
			c.LogStep, c.Now = &profile.LogStep{Step: step, Loss: &loss}, alert.Position{Step: step}
			evaluate(c)
		}
	}
	for first := int64(1); first < 300; first += 100 {
		observe(first, first+99, 2, d.Observe)
		observe(first+50, first+99, math.NaN(), d.CheckNonFinite)
	}
	alerts := job.Tracker.Alerts()
	require.Len(t, alerts, 1)
	assert.Equal(t, []any{alert.Firing, alert.Critical, int64(51)}, []any{alerts[0].State, alerts[0].Severity, alerts[0].FirstStep})

	observe(301, 320, 2, d.CheckNonFinite)
	assert.Equal(t, alert.Resolved, job.Tracker.Alerts()[0].State)
}

func TestDetector_SlowDivergence(t *testing.T) {
	alerts := runDetector(t, detect.DefaultSettings().Loss, generateLossCurve(1500, func(s *profile.LogStep) { *s.Loss += 0.002 * float64(max(0, s.Step-500)) }))
	require.Len(t, alerts, 1)
	assert.Equal(t, "divergence", alerts[0].Cause)
}

func TestDetector_NoisyLossRaisesNothing(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	assert.Empty(t, runDetector(t, detect.DefaultSettings().Loss, generateLossCurve(50000, func(s *profile.LogStep) { *s.Loss = 0.3 * math.Exp(0.5*random.NormFloat64()) })))
}

func TestDetector_CorpusLogsRaiseNothing(t *testing.T) {
	formats, err := trainlog.NewFormats(trainlog.DefaultSettings())
	format := formats.Text
	require.NoError(t, err)
	for _, name := range []string{"mindformers/msrun_log/worker_0.log", "mindspeed/nohup.out", "megatron-deepspeed/meg_ds_3d_gpt2_perf_n16-ds-on.out"} {
		text, err := os.ReadFile(corpustest.Path(t, "logs/"+name))
		require.NoError(t, err)
		out := profile.NewStream()
		require.NoError(t, format.NewLineDecoder(out).Decode(name, 1, text))
		require.NotEmpty(t, out.Logged)
		assert.Empty(t, runDetector(t, detect.DefaultSettings().Loss, out.Logged), name)
	}
}

func TestDetector_Baseline(t *testing.T) {
	s := detect.DefaultSettings().Loss
	s.Baseline = map[int64]float64{}
	for _, step := range generateLossCurve(50, func(*profile.LogStep) {}) {
		s.Baseline[step.Step] = *step.Loss
	}

	assert.Empty(t, runDetector(t, s, generateLossCurve(60, func(step *profile.LogStep) { *step.Loss += 3e-4 })), "within the tolerance, and longer")

	alerts := runDetector(t, s, generateLossCurve(50, func(step *profile.LogStep) { *step.Loss -= map[int64]float64{20: 0.001, 30: 0.25, 40: 0.1}[step.Step] }))
	require.Len(t, alerts, 1)
	assert.Equal(t, []any{"baseline", int64(20), alert.Firing}, []any{alerts[0].Cause, alerts[0].FirstStep, alerts[0].State})
	assert.Contains(t, alerts[0].Summary, "The largest difference is 0.25, at step 30.")

	resumed := generateLossCurve(50, func(step *profile.LogStep) { step.Step += 1000 })
	lossless := generateLossCurve(10, func(step *profile.LogStep) { step.Loss = nil })
	for _, steps := range [][]profile.LogStep{resumed, lossless} {
		alerts = runDetector(t, s, steps)
		require.Len(t, alerts, 1)
		assert.Contains(t, alerts[0].Summary, "nothing was compared")
	}

	s.BaselineInOrder = true
	assert.Empty(t, runDetector(t, s, resumed))
}
