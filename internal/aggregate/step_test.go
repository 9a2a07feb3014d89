package aggregate

import (
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/model"
	"monitord/internal/profile"
)

func requireOneSummary(t *testing.T, builder *recordBuilder) *model.StepSummary {
	t.Helper()
	summaries := builder.aggregateFile(t, maxOpenRecords)
	require.Len(t, summaries, 1)
	return summaries[0]
}

func TestSummarize_Breakdown(t *testing.T) {
	builder := newRecordBuilder()
	builder.addMarker(7, 0, 100)
	builder.add(profile.Compute, "void MatMul", 10, 40)
	builder.add(profile.Compute, "Softmax", 30, 45).Flags = profile.AICPU
	builder.addComm("tp", 35, 60)
	builder.add(profile.Copy, "memcpy", 55, 65)
	builder.add(profile.Compute, "MatMul", 70, 92)
	builder.stream.Groups = []profile.Group{{Name: "tp", Ranks: []int{0, 1}}}
	builder.stream.Shift = 5

	d := requireOneSummary(t, builder)
	assert.Equal(t, []uint32{uint32(toTimestamp(66) / 1000), uint32(toTimestamp(45) / 1000)}, d.KernelEnds)
	d.Shape, d.KernelEnds = 0, nil
	assert.Equal(t, &model.StepSummary{
		Step: 7, Boundary: model.Marked, Capabilities: model.HasCompute | model.HasComm | model.HasDevice | model.HasCommTimes, Start: toTimestamp(0) + 5, Duration: 100 * ms,
		Compute: 57 * ms, Comm: 25 * ms, Overlap: 10 * ms, Copies: 10 * ms, ExposedCopies: 5 * ms,
		LeadingIdle: 10 * ms, InteriorIdle: 5 * ms, TrailingIdle: 8 * ms,
		Kernels: []model.NameTime{{Name: "MatMul", Count: 2, Time: 52 * ms}, {Name: "Softmax", Count: 1, Time: 15 * ms}}, KernelCount: 3,
		AICPU:       []model.NameTime{{Name: "Softmax", Count: 1, Time: 15 * ms}},
		IdleIn:      []model.NameTime{{Name: model.CauseDispatch, Count: 2, Time: 13 * ms}, {Name: model.CausePause, Count: 1, Time: 10 * ms}},
		Groups:      []model.Group{{Name: "tp", Size: 2, Time: 25 * ms}},
		Collectives: model.Collectives{{End: toTimestamp(60) + 5, Duration: 25 * ms, Bytes: 1 << 20, Seq: profile.NoSeq, Op: profile.AllReduce}},
	}, d)
	assert.Equal(t, 85*ms, d.SelfTime())
}

func TestSummarize_IdleAttribution(t *testing.T) {
	builder := newRecordBuilder()
	builder.addStep(0, -100, 0)
	builder.addMarker(1, 0, 200)
	builder.add(profile.Range, "enumerate(DataLoader)#__next__", 0, 30)
	builder.add(profile.Range, "Python GC", 20, 40)
	builder.add(profile.Operator, "aten::nonzero", 40, 47)
	builder.add(profile.Operator, "aten::empty", 41, 42)
	builder.add(profile.Operator, "aten::pin_memory", 45, 50).TrackID = 2
	builder.add(profile.Range, "forward", 0, 60)
	builder.add(profile.Range, "embed", 50, 54)
	builder.add(profile.Launch, "launch", 59, 60).Corr = 1
	builder.add(profile.Compute, "MatMul", 68, 200).Corr = 1

	d := builder.aggregateFile(t, maxOpenRecords)[1]
	actual := make(map[string]int)
	for _, cause := range d.IdleIn {
		actual[cause.Name] = int(cause.Time / ms)
	}
	assert.Equal(t, map[string]int{
		model.CauseLoader: 20, model.CauseGC: 20, "aten::nonzero": 6, "aten::empty": 1, "aten::pin_memory": 3,
		"embed": 4, model.CauseDispatch: 6, model.CauseQueued: 8,
	}, actual)
	assert.Equal(t, 30*ms, d.Loader)
	assert.Equal(t, 8*ms, d.QueueDelay)
	assert.Zero(t, model.TimeOf(d.HostOps, "aten::empty"), "it is not outermost")
}

func TestSummarize_OperatorsAreComputeWithoutDevice(t *testing.T) {
	builder := newRecordBuilder()
	builder.addMarker(1, 0, 100)
	builder.add(profile.Range, "dataloader", 0, 20)
	builder.add(profile.Operator, "aten::stack", 5, 15)
	builder.add(profile.Operator, "aten::mm", 20, 70)
	builder.add(profile.Operator, "c10d::allreduce_", 70, 72)
	builder.addComm("", 72, 100).Flags = profile.OnHost

	d := requireOneSummary(t, builder)
	assert.Equal(t, []model.NameTime{{Name: "aten::mm", Count: 1, Time: 50 * ms}}, d.Kernels)
	assert.Equal(t, 20*ms, d.Idle())
	assert.False(t, d.Capabilities.Has(model.HasDevice))
}

func TestSummarize_WeightsClockByKernelTime(t *testing.T) {
	builder := buildSteps(2, 0)
	for millis, mhz := range map[int64]int64{0: 1800, 30: 1200, 50: 1700, 95: 800, 99: 1750} {
		builder.add(profile.Clock, "", millis, millis).Seq = mhz
	}
	summaries := builder.aggregateFile(t, maxOpenRecords)
	assert.Equal(t, []int{1550, 1750, 1800}, []int{summaries[0].ClockMHz, summaries[1].ClockMHz, summaries[1].PeakClockMHz})
}

func TestSummarize_GraphCollectivesInExecutionOrder(t *testing.T) {
	builder := newRecordBuilder()
	builder.addMarker(1, 0, 100)
	builder.add(profile.Launch, "cudaGraphLaunch", 0, 1).Corr = 1
	builder.addComm("dp", 50, 60).Corr = 1
	builder.addComm("dp", 10, 20).Corr = 1
	assert.Equal(t, toTimestamp(20), requireOneSummary(t, builder).Collectives[0].End)
}

func TestSummarize_NameLimits(t *testing.T) {
	builder := newRecordBuilder()
	for i := 0; !builder.stream.Names.IsFull(); i++ {
		builder.stream.Names.InternString(fmt.Sprint(i, strings.Repeat("x", profile.MaxNameLength)))
	}
	builder.addStep(0, 0, 0)
	assert.Equal(t, []model.NameTime{{Name: profile.Overflow, Count: 8, Time: stepCompute}}, requireOneSummary(t, builder).Kernels)

	builder = newRecordBuilder()
	for i := range int64(100) {
		builder.add(profile.Compute, fmt.Sprint(i, strings.Repeat("é", 200)), i, i+1)
	}
	d := requireOneSummary(t, builder)
	assert.Len(t, d.Kernels, maxKernels)
	assert.LessOrEqual(t, len(d.Kernels[0].Name), maxLabelBytes+len("..."))
	assert.Equal(t, []any{model.Unsegmented, false, 100 * ms}, []any{d.Boundary, d.Partial, d.Compute})
}

func TestAggregateFile_BreakdownsOnly(t *testing.T) {
	builder := newRecordBuilder()
	builder.stream.Breakdowns = []profile.Breakdown{{Step: 3, Compute: 50 * ms, Comm: 30 * ms, Overlap: 10 * ms, Idle: 5 * ms}, {Step: 4, Compute: ms}}
	summaries := builder.aggregateFile(t, maxOpenRecords)
	assert.Equal(t, []int64{3, 4}, stepNumbers(summaries))
	assert.Equal(t, 75*ms, summaries[0].Duration)
	assert.Equal(t, summaries[0].End(), summaries[1].Start)
}

func TestAggregateFile_ErrorEmitsNothing(t *testing.T) {
	builder, errDecode := buildSteps(50, 0), errors.New("broken")
	aggregate := func(dir string, outcome error) error {
		f := builder.newCollector()
		defer func() { assert.Empty(t, f.summaries) }()
		f.maxOpen = 100
		return f.aggregateFile(dir, func() error {
			builder.stream.Drain(builder.records)
			return outcome
		})
	}
	assert.ErrorIs(t, aggregate(t.TempDir(), errDecode), errDecode)
	assert.ErrorContains(t, aggregate(filepath.Join(t.TempDir(), "missing"), nil), "temporary file")
}

func TestCloseStep_EarlierWorkIsNotIdleTimeOfFirstStep(t *testing.T) {
	for name, test := range map[string]struct {
		hasEarlierRecord bool
		launchTime       int64
		expectedIdle     time.Duration
	}{
		"idle device":             {false, 59, 60 * ms},
		"recorded earlier work":   {true, 59, 20 * ms},
		"unrecorded earlier work": {false, 5, 0},
	} {
		builder := newRecordBuilder()
		builder.addMarker(1, 0, 100)
		if test.hasEarlierRecord {
			builder.add(profile.Compute, "MatMul", -10, 40).Corr = 1
		}
		builder.add(profile.Launch, "launch", test.launchTime, test.launchTime+1).Corr = 2
		builder.add(profile.Compute, "MatMul", 60, 100).Corr = 2
		complete := completeSteps(builder.aggregateFile(t, maxOpenRecords))
		require.Len(t, complete, 1, name)
		assert.Equal(t, test.expectedIdle, complete[0].Idle(), name)
	}
}
