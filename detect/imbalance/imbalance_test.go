package imbalance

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

type noPauses struct{}

func (noPauses) CountPauses() (pauseCount, rankCount int, excess float64) { return 0, 0, 0 }

// runSteps evaluates steps of 100 ms on two stages of two ranks. getCompute returns milliseconds.
func runSteps(h *detecttest.Harness, d *Detector, stepCount int, getCompute func(rank, step int) int) {
	for step := range stepCount {
		f := detecttest.NewFrame(4, 4, 100*time.Millisecond, model.HasCompute|model.HasComm|model.HasDevice)
		c := h.NextStep(f)
		c.Pauses, c.Stages = noPauses{}, make([][]*detect.RankTime, 2)
		for rank := range f.Ranks {
			f.Ranks[rank].Compute = time.Duration(getCompute(rank, step)) * time.Millisecond
			c.Stages[rank/2] = append(c.Stages[rank/2], &detect.RankTime{RankStep: &f.Ranks[rank]})
		}
		d.Observe(c)
	}
}

func TestDetector_RaisesAndResolves(t *testing.T) {
	balanced := func(int, int) int { return 50 }
	for cause, getCompute := range map[string]func(rank, step int) int{
		"heavy stage":    func(rank, _ int) int { return 50 + 30*(rank/2) },
		"uneven batches": func(rank, step int) int { return 50 + 15*((rank+step)%2) },
	} {
		t.Run(cause, func(t *testing.T) {
			h, d := detecttest.New(), &Detector{}
			runSteps(h, d, 20, getCompute)
			require.Len(t, h.Alerts(), 1)
			a := h.Alerts()[0]
			assert.Equal(t, []any{cause, alert.Info, alert.Firing, 0.15}, []any{a.Cause, a.Severity, a.State, a.LostFraction})

			runSteps(h, d, 80, balanced)
			require.Len(t, h.Alerts(), 1)
			assert.Equal(t, alert.Resolved, h.Alerts()[0].State)
		})
	}
}
