package stall

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/detect"
	"monitord/detect/internal/detecttest"
	"monitord/internal/alert"
	"monitord/internal/model"
)

// runSteps evaluates steps of 100 ms on 8 ranks, of which the first stalledCount idle for idleMillis in cause.
func runSteps(h *detecttest.Harness, d *Detector, stepCount, stalledCount int, cause string, idleMillis int) {
	for range stepCount {
		f := detecttest.NewFrame(8, 8, 100*time.Millisecond, model.HasCompute|model.HasComm|model.HasLaunches)
		c := h.NextStep(f)
		c.Stages = make([][]*detect.RankTime, 1)
		for i := range f.Ranks {
			r := &f.Ranks[i]
			if i < stalledCount {
				r.InteriorIdle = time.Duration(idleMillis) * time.Millisecond
				r.IdleIn = []model.NameTime{{Name: cause, Time: r.InteriorIdle}}
				r.Loader = model.TimeOf(r.IdleIn, model.CauseLoader)
			}
			c.Stages[0] = append(c.Stages[0], &detect.RankTime{RankStep: r})
		}
		d.Observe(c)
	}
}

func TestDetector_Thresholds(t *testing.T) {
	for name, c := range map[string]struct {
		stepCount, stalledCount int
		cause                   string
		idleMillis              int
		isRaised                bool
	}{
		"loader":                   {3, 8, model.CauseLoader, 25, true},
		"below the share":          {30, 8, model.CauseLoader, 15, false},
		"two steps":                {2, 8, model.CauseLoader, 60, false},
		"half of the ranks":        {30, 4, model.CauseLoader, 60, false},
		"compilation in warm-up":   {11, 8, model.CauseCompile, 60, false},
		"persistent compilation":   {12, 8, model.CauseCompile, 60, true},
		"moderate unmarked idling": {30, 8, model.CauseDispatch, 45, false},
		"long unmarked idling":     {12, 8, model.CauseDispatch, 55, true},
		"checkpoint":               {30, 8, model.CauseCheckpoint, 90, false},
	} {
		t.Run(name, func(t *testing.T) {
			h := detecttest.New()
			runSteps(h, &Detector{}, c.stepCount, c.stalledCount, c.cause, c.idleMillis)
			if !c.isRaised {
				assert.Empty(t, h.Alerts())
				return
			}
			require.Len(t, h.Alerts(), 1)
			assert.Equal(t, c.cause, h.Alerts()[0].Cause)
			assert.InDelta(t, float64(c.idleMillis)/100, h.Alerts()[0].LostFraction, 0.001)
		})
	}
}

func TestDetector_ResolvesBelowHalfTheShare(t *testing.T) {
	h, d := detecttest.New(), &Detector{}
	runSteps(h, d, 10, 8, model.CauseGC, 30)
	runSteps(h, d, 10, 8, model.CauseGC, 12)
	assert.Equal(t, alert.Firing, h.Alerts()[0].State)
	runSteps(h, d, 6, 8, model.CauseGC, 8)
	assert.Equal(t, alert.Resolved, h.Alerts()[0].State)
}
