package join

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"monitord/internal/model"
	"monitord/internal/profile/probefeed"
)

func TestReclassifySpinningKernels(t *testing.T) {
	// Each rank runs "gemm" and then "exchange", and spends the rest of 100 ms in a recognized collective.
	for name, test := range map[string]struct {
		gemm, exchange []int
		isOneHost      bool
		expected       []int
	}{
		"most ranks wait":             {[]int{50, 80, 50, 50}, []int{40, 10, 40, 40}, false, []int{50, 80, 50, 50}},
		"one partner waits":           {[]int{50, 80, 50, 50}, []int{40, 10, 10, 10}, true, []int{50, 80, 50, 50}},
		"one of two ranks waits":      {[]int{50, 80}, []int{40, 10}, true, []int{50, 80}},
		"clocks of different hosts":   {[]int{50, 80}, []int{40, 10}, false, []int{90, 90}},
		"a slow kernel on one rank":   {[]int{50, 50, 50, 50}, []int{10, 40, 10, 10}, true, []int{60, 90, 60, 60}},
		"a slow kernel on most ranks": {[]int{50, 50, 50, 50}, []int{40, 10, 40, 40}, true, []int{90, 60, 90, 90}},
	} {
		frame := joinOneStep(len(test.gemm), func(rank int, m *model.Message) {
			gemm, exchange := time.Duration(test.gemm[rank])*ms, time.Duration(test.exchange[rank])*ms
			if !test.isOneHost {
				m.Source.Host = string(rune('a' + rank))
			}
			s := m.Summary
			s.Capabilities |= model.HasDevice
			s.Compute, s.Comm, s.KernelCount = gemm+exchange, 100*ms-gemm-exchange, 2
			s.Kernels = []model.NameTime{{Name: "gemm", Count: 1, Time: gemm}, {Name: "exchange", Count: 1, Time: exchange}}
			s.KernelEnds = []uint32{uint32(gemm.Microseconds()), uint32(s.Compute.Microseconds())}
		})
		assert.Equal(t, test.expected, mapRanks(frame, func(r RankStep) int { return int(r.ComparedTime / ms) }), name)
	}
}

func TestReclassifySpinningKernels_IgnoresPhases(t *testing.T) {
	frame := &Frame{Feed: probefeed.Feed, Duration: 200 * ms}
	for _, busy := range []time.Duration{200 * ms, 110 * ms, 200 * ms} {
		frame.Ranks = append(frame.Ranks, RankStep{StepSummary: &model.StepSummary{
			Capabilities: model.HasCompute | model.HasComm | model.HasDevice, Compute: busy, InteriorIdle: 200*ms - busy,
			Kernels: []model.NameTime{{Name: "forward", Count: 1, Time: busy}},
		}})
	}
	reclassifySpinningKernels(frame)
	assert.Equal(t, []int{200, 200, 200}, mapRanks(frame, func(r RankStep) int { return int(r.SelfTime() / ms) }))
}
