package join

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"monitord/internal/model"
	"monitord/internal/profile"
)

// setKernels gives a summary count kernels, with 10 ms under each name.
func setKernels(m *model.Message, count int, names ...string) {
	m.Summary.KernelCount, m.Summary.Shape, m.Summary.Kernels = count, 0, nil
	for _, name := range names {
		m.Summary.Shape += uint64(name[0])
		m.Summary.Kernels = append(m.Summary.Kernels, model.NameTime{Name: name, Count: 1, Time: 10 * ms})
	}
}

// addPipelineTransfers adds one microbatch's transfers at a stage of a four-stage pipeline.
func addPipelineTransfers(m *model.Message, group string, stage int) {
	const depth = 4
	if stage > 0 {
		addCollective(m, group, profile.Recv, ms, 0)
	}
	if stage < depth-1 {
		addCollective(m, group, profile.Send, ms, 0)
		addCollective(m, group, profile.Recv, ms, 0)
	}
	if stage > 0 {
		addCollective(m, group, profile.Send, ms, 0)
	}
}

func addLargeReductions(m *model.Message, group string, count int) {
	for range count {
		addCollective(m, group, profile.AllReduce, ms, 0).Bytes = 2 * largeMessageBytes
	}
}

func TestInferStages(t *testing.T) {
	for name, test := range map[string]struct {
		fill     func(rank int, m *model.Message)
		expected []int
	}{
		"no pipeline": {func(rank int, m *model.Message) {
			addCollective(m, fmt.Sprint("tp", rank/2), profile.AllReduce, ms, 0)
		}, []int{0, 0, 0, 0}},
		"declared": {func(rank int, m *model.Message) { m.Source.Stage = 1 - rank%2 }, []int{0, 1, 0, 1}},
		"transfers beside a job-wide scalar": {func(rank int, m *model.Message) {
			addCollective(m, fmt.Sprint("pp", rank%2), profile.Send+profile.Op(rank/2), ms, 0)
			addCollective(m, fmt.Sprint("dp", rank/2), profile.AllReduce, ms, 0)
			addCollective(m, "world", profile.AllReduce, ms, 0)
		}, []int{0, 0, 1, 1}},
		"transfers beside large job-wide reductions": {func(rank int, m *model.Message) {
			addPipelineTransfers(m, "pp", rank)
			addLargeReductions(m, "world", 2)
		}, []int{0, 1, 2, 3}},
		"ring transfers among replicas": {func(_ int, m *model.Message) {
			addCollective(m, "cp", profile.Send, ms, 0)
			addCollective(m, "cp", profile.Recv, ms, 0)
			addLargeReductions(m, "world", 2)
		}, []int{0, 0, 0, 0}},
		"unnamed transfers without replicas": {func(rank int, m *model.Message) {
			addPipelineTransfers(m, "", rank)
		}, []int{0, 1, 2, 3}},
		"unnamed transfers with adjacent replicas": {func(rank int, m *model.Message) {
			addPipelineTransfers(m, "", rank/2)
		}, []int{0, 0, 1, 1, 2, 2, 3, 3}},
		"unnamed transfers with strided replicas": {func(rank int, m *model.Message) {
			addPipelineTransfers(m, "", rank%4)
		}, []int{0, 1, 2, 3, 0, 1, 2, 3}},
		"different kernels on both sides": {func(rank int, m *model.Message) {
			setKernels(m, 10, []string{"encoder", "decoder"}[rank/3])
		}, []int{0, 0, 0, 1}},
		"extra kernels on one rank": {func(rank int, m *model.Message) {
			addCollective(m, "dp", profile.AllReduce, ms, 0)
			setKernels(m, 10, "gemm")
			if rank == 1 {
				setKernels(m, 30, "gemm", "spin", "copy")
			}
		}, []int{0, 0, 0, 0}},
		"lost kernels on one rank": {func(rank int, m *model.Message) {
			setKernels(m, 10, "gemm")
			if rank == 1 {
				m.Summary.KernelCount, m.Summary.Unmatched = 5, 5
			}
		}, []int{0, 0, 0, 0}},
	} {
		assert.Equal(t, test.expected, stageNumbers(joinOneStep(len(test.expected), test.fill)), name)
	}
}

func TestInferStages_OneRankLostItsJobWideScalar(t *testing.T) {
	frame := joinOneStep(4, func(rank int, m *model.Message) {
		m.Summary.Capabilities = model.HasComm
		addCollective(m, "world", profile.AllReduce, ms, 0).Bytes = 4
		if rank == 0 {
			m.Summary.Collectives = nil
		}
	})
	assert.Equal(t, []int{0, 1, 2, 3}, stageNumbers(frame))
}

func TestAssignPeers(t *testing.T) {
	frame := joinOneStep(6, func(rank int, m *model.Message) {
		m.Summary.Compute = time.Duration([]int{50, 90, 40, 60, 10, 20}[rank]) * ms
		m.Summary.KernelCount = []int{100, 200, 100, 100, 50, 100}[rank]
		m.Summary.Partial = rank == 5
		addCollective(m, "dp", profile.AllReduce, ms, 0)
	})
	assert.Equal(t, [][]int{{2, 0, 3, 1}}, frame.Comparable)
	assert.Equal(t, []time.Duration{60 * ms, 50 * ms, 60 * ms, 50 * ms, 0, 0}, frame.PeerSelfTimes())
}

func TestComparedTime_DependsOnCapabilities(t *testing.T) {
	summary := model.StepSummary{
		Compute: 40 * ms, Comm: 25 * ms, InteriorIdle: 35 * ms,
		IdleIn: []model.NameTime{{Name: model.CauseLoader, Time: 5 * ms}, {Name: model.CauseCheckpoint, Time: 20 * ms}},
	}
	frame := Frame{Duration: 100 * ms, World: 2}
	for capabilities, expected := range map[model.Capabilities]time.Duration{
		model.HasCompute | model.HasComm:   55 * ms,
		model.HasCompute | model.HasDevice: 45 * ms,
		model.HasCompute:                   5 * ms,
		model.HasComm:                      75 * ms,
	} {
		summary.Capabilities = capabilities
		assert.Equal(t, expected, frame.measureComparedTime(&summary), "capabilities %b", capabilities)
	}
}
