package aggregate

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"monitord/internal/model"
	"monitord/internal/profile"
)

// addHostComm adds a gloo record. Collectives run on a worker thread, and transfers on the caller's.
func (b *recordBuilder) addHostComm(op profile.Op, from, to int64) {
	r := b.addComm("", from, to)
	r.Op, r.Flags = op, profile.OnHost
	if !op.PointToPoint() {
		r.TrackID = 1
	}
}

func TestSplitHostTime_WaitingIsNotSelfTime(t *testing.T) {
	for name, test := range map[string]struct {
		build        func(b *recordBuilder)
		expectedSelf time.Duration
	}{
		"in wait_tensor under a native operator": {func(b *recordBuilder) {
			b.addHostComm(profile.AllReduce, 10, 90)
			b.add(profile.Operator, "aten::add", 10, 100)
			b.add(profile.Operator, "_c10d_functional::wait_tensor", 10, 90)
		}, 20 * ms},
		"in a range under an autograd node": {func(b *recordBuilder) {
			b.add(profile.Operator, "autograd::engine::evaluate_function: MmBackward0", 0, 100)
			b.add(profile.Range, "FSDP::all_gather", 5, 90)
			b.addHostComm(profile.AllGather, 10, 90)
		}, 20 * ms},
		"in the function that issued it, from the call on": {func(b *recordBuilder) {
			b.add(profile.Operator, "custom::exchange", 0, 100)
			b.add(profile.Operator, "c10d::alltoall_base_", 10, 11)
			b.addHostComm(profile.AllToAll, 30, 70)
		}, 40 * ms},
		"in a Python function that ends with it": {func(b *recordBuilder) {
			b.addHostComm(profile.AllReduce, 10, 89)
			b.add(profile.Operator, "WaitForGradients", 20, 90)
		}, 21 * ms},
		"not in a Python function that outlasts it": {func(b *recordBuilder) {
			b.addHostComm(profile.AllReduce, 20, 50)
			b.add(profile.Operator, "WorkBackward", 20, 90)
		}, 100 * ms},
		"not in a native operator that overlaps it": {func(b *recordBuilder) {
			b.addHostComm(profile.AllReduce, 20, 90)
			b.add(profile.Operator, "aten::mm", 20, 90)
		}, 100 * ms},
		"not in the loader": {func(b *recordBuilder) {
			b.addHostComm(profile.AllGather, 10, 90)
			b.add(profile.Range, "dataloader", 10, 60)
		}, 70 * ms},
		"not in a pause while a send is pending": {func(b *recordBuilder) {
			b.addHostComm(profile.Send, 10, 100)
			b.add(profile.Operator, "aten::mm", 60, 70)
		}, 70 * ms},
	} {
		builder := newRecordBuilder()
		builder.addMarker(1, 0, 100)
		builder.add(profile.Operator, "aten::zeros", 0, 1)
		test.build(builder)
		assert.Equal(t, test.expectedSelf, requireOneSummary(t, builder).SelfTime(), name)
	}
}

func TestSplitHostTime_ExclusiveOperatorTimes(t *testing.T) {
	builder := newRecordBuilder()
	builder.addMarker(1, 0, 100)
	builder.add(profile.Operator, "aten::linear", 0, 50)
	builder.add(profile.Operator, "aten::mm", 2, 47)
	builder.add(profile.Range, "evaluate", 60, 100)
	builder.add(profile.Operator, "aten::mm", 60, 100)

	summary := requireOneSummary(t, builder)
	assert.Equal(t, []model.NameTime{
		{Name: "aten::mm", Count: 1, Time: 45 * ms}, {Name: "aten::linear", Count: 1, Time: 5 * ms},
	}, summary.Kernels)
	assert.Equal(t, 40*ms, model.TimeOf(summary.IdleIn, model.CauseEval))
}
