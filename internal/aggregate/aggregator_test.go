package aggregate

import (
	"math"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/interval"
	"monitord/internal/model"
	"monitord/internal/profile"
)

func TestAggregator_ClosesCompleteStepImmediately(t *testing.T) {
	for name, builder := range map[string]*recordBuilder{"launches": buildSteps(5, 0), "no launches": buildSteps(5, 0).removeRecords(ofKind(profile.Launch))} {
		t.Run(name, func(t *testing.T) { requireExact(t, builder.aggregateStream().summaries, 5) })
	}
}

func TestAggregator_HostAheadOfDevice(t *testing.T) {
	requireExact(t, buildSteps(20, 450).aggregateStream().summaries, 20)
	requireExact(t, buildSteps(20, 450).aggregateFile(t, maxOpenRecords), 20)
}

func TestAggregator_RecordsBatchedByKind(t *testing.T) {
	for _, sign := range []int{1, -1} {
		builder := buildSteps(60, 30)
		for batch := range slices.Chunk(builder.records, 137) {
			slices.SortStableFunc(batch, func(a, b profile.Record) int { return sign * (int(a.Kind) - int(b.Kind)) })
		}
		requireExact(t, builder.aggregateStream().summaries, 58)
	}
}

func TestAggregator_DelayedDeviceRecords(t *testing.T) {
	for _, delay := range []time.Duration{30 * ms, 110 * ms, 250 * ms} {
		builder := buildSteps(150, 0)
		written := func(r profile.Record) int64 {
			if r.Kind.OnDevice() {
				return max(r.End+int64(delay), toTimestamp(6000))
			}
			return r.End
		}
		slices.SortStableFunc(builder.records, func(a, b profile.Record) int { return int(written(a) - written(b)) })
		requireExact(t, builder.aggregateStream().summaries, 80)
		requireExact(t, builder.removeRecords(ofKind(profile.Launch)).aggregateStream().summaries, 80)
	}
}

func TestAggregator_GraphLaunchDoesNotCloseEarly(t *testing.T) {
	builder := buildSteps(20, 150).removeRecords(func(r profile.Record) bool { return r.Kind == profile.Launch && r.Corr%100 != 1 })
	for i := range builder.records {
		if r := &builder.records[i]; r.Corr != 0 {
			r.Corr -= r.Corr%100 - 1
		}
	}
	requireExact(t, builder.aggregateStream().summaries, 19)
}

func TestAggregator_UnpairedLaunches(t *testing.T) {
	builder := buildSteps(20, 0)
	for n := range int64(20) {
		builder.add(profile.Launch, "launch", 100*n+90, 100*n+91).Corr = 10_000*n + 50
	}
	requireExact(t, builder.sortByEnd().aggregateStream().summaries, 19)
}

func TestAggregator_LostRecordDoesNotCloseEarly(t *testing.T) {
	builder := newRecordBuilder()
	for n := range int64(20) {
		builder.addMarker(n, 100*n, 100*n+100)
		for i := range int64(10) {
			if n != 3 || i != 4 {
				builder.add(profile.Compute, "MatMul", 100*n+10*i, 100*n+10*i+9)
			}
		}
		builder.addComm("dp", 100*n+1, 100*n+5)
		slices.Reverse(builder.records[len(builder.records)-2:])
	}
	for _, d := range builder.aggregateStream().finish()[6:] {
		assert.Equal(t, 10, d.KernelCount, "step %d", d.Step)
	}
}

func TestAggregator_DisabledKernelsAreNotIdleTime(t *testing.T) {
	f := buildSteps(1200, 0).removeRecords(func(r profile.Record) bool { return r.Kind == profile.Compute && r.Start > toTimestamp(1000) }).aggregateStream()
	require.Greater(t, len(f.summaries), 1100)
	for _, d := range f.summaries[10:] {
		require.False(t, d.Capabilities.Has(model.HasCompute), "step %d", d.Step)
		require.Zero(t, d.Idle())
	}
}

func TestAggregator_LostMarker(t *testing.T) {
	lost := func(r profile.Record) bool { return r.Kind == profile.Step && r.Seq == 4 }
	summaries := buildSteps(8, 40).removeRecords(lost).aggregateStream().finish()
	assert.Equal(t, []int64{0, 1, 2, 3, profile.Unknown, 5, 6, 7}, stepNumbers(summaries))
	requireExact(t, summaries, 7)

	builder := buildSteps(8, 40).removeRecords(lost).removeRecords(ofKind(profile.Launch))
	for n := range int64(8) {
		builder.add(profile.DeviceStep, "", 100*n+43, 100*n+130).Seq = n
	}
	requireExact(t, builder.sortByEnd().aggregateStream().finish(), 7)
}

func TestAggregator_NestedAndDuplicateMarkers(t *testing.T) {
	builder := buildSteps(8, 0)
	builder.addMarker(2, 201, 299)
	builder.addMarker(5, 500, 600)
	builder.addMarker(77, 290, 701)
	builder.addMarker(78, 0, 5000)
	expected := []int64{0, 1, 2, 3, 4, 5, 6, 7}
	for _, summaries := range [][]*model.StepSummary{builder.aggregateFile(t, maxOpenRecords), builder.sortByEnd().aggregateStream().finish()} {
		assert.Equal(t, expected, stepNumbers(summaries))
		assert.Len(t, completeSteps(summaries), len(expected))
	}
	slices.Reverse(builder.records)
	requireExact(t, builder.aggregateFile(t, maxOpenRecords), len(expected))
}

func TestAggregator_PartialFirstAndLastStep(t *testing.T) {
	for _, lag := range []int64{0, 60, 130} {
		builder := buildSteps(10, lag).removeRecords(func(r profile.Record) bool {
			return r.Kind != profile.Step && r.Start < toTimestamp(240) || r.End < toTimestamp(240) || r.End > toTimestamp(900)
		})
		summaries := builder.aggregateStream().finish()
		assert.Equal(t, int64(3), completeSteps(summaries)[0].Step)
		requireExact(t, summaries, 4)
	}
}

func TestPeriodSegmenter_NoHostMarkers(t *testing.T) {
	builder := buildSteps(60, 20).removeRecords(ofKind(profile.Step, profile.Range))
	for n := range int64(60) {
		builder.add(profile.DeviceStep, "", 100*n+23, 100*n+110).Seq = n
	}
	for _, summaries := range [][]*model.StepSummary{builder.sortByEnd().aggregateStream().summaries, builder.aggregateFile(t, maxOpenRecords)} {
		requireExact(t, summaries, 57)
		assert.Equal(t, model.Inferred, summaries[5].Boundary)
	}
}

func TestPeriodSegmenter_AperiodicStream(t *testing.T) {
	builder := newRecordBuilder()
	for i := range int64(1000) {
		builder.addComm("dp", 1000*i, 1000*i+5).Bytes = 1000 + i
	}
	summaries := builder.aggregateStream().summaries
	assert.NotEmpty(t, summaries)
	assert.Empty(t, completeSteps(summaries))
}

func TestAggregator_InvalidTimestamps(t *testing.T) {
	const minute, year = int64(time.Minute), int64(365 * 24 * time.Hour)
	now := toTimestamp(3050)
	for name, span := range map[string]interval.Span{
		"far end":     {Start: now, End: now + year},
		"far start":   {Start: 1, End: now},
		"far record":  {Start: now + year, End: now + year + 1},
		"near end":    {Start: now, End: now + 30*minute},
		"near record": {Start: now + 30*minute, End: now + 30*minute + 1},
		"overflow":    {Start: math.MinInt64, End: math.MaxInt64},
		"backwards":   {Start: now, End: now - 1},
	} {
		for _, kind := range []profile.Kind{profile.Compute, profile.Comm, profile.Launch, profile.Step} {
			for _, omitted := range []profile.Kind{profile.Clock, profile.Launch, profile.Step} {
				if kind == omitted {
					continue
				}
				builder := buildSteps(80, 30).removeRecords(ofKind(omitted, profile.Range))
				index := slices.IndexFunc(builder.records, func(r profile.Record) bool { return r.End > now })
				builder.records = slices.Insert(builder.records, index, profile.Record{Kind: kind, Start: span.Start, End: span.End, Seq: 30})
				summaries := builder.aggregateStream().summaries
				t.Run(name, func(t *testing.T) {
					require.Greater(t, len(summaries), 75, "kind %d, without %d", kind, omitted)
					requireExact(t, summaries[36:], 39)
				})
			}
		}
	}
}

func TestAggregator_ClockReset(t *testing.T) {
	const day = 24 * 3600 * 1000
	for _, jump := range []int64{day, -day} {
		builder := buildSteps(10, 0)
		for n := range int64(10) {
			builder.addStep(10+n, jump+100*n+1000, 0)
		}
		f := builder.aggregateStream()
		requireExact(t, f.summaries, 18)
		assert.Equal(t, f.RecordCount(), f.Checkpoint().OldestOrdinal)
	}
}

func TestAggregator_StepOverRecordLimit(t *testing.T) {
	builder := buildSteps(3, 0)
	for i := range int64(5000) {
		builder.add(profile.Compute, "MatMul", 300+i, 301+i)
	}
	builder.addMarker(3, 300, 5300)
	for n := range int64(4) {
		builder.addStep(4+n, 5300+100*n, 0)
	}
	f := builder.newCollector()
	f.maxOpen = 400
	for i := range builder.records {
		f.addRecords(builder.records[i : i+1])
		require.Less(t, len(f.open), f.maxOpen)
	}
	for _, summaries := range [][]*model.StepSummary{f.finish(), builder.aggregateFile(t, 400)} {
		assert.Equal(t, []int64{0, 1, 2, 4, 5, 6, 7}, stepNumbers(completeSteps(summaries)))
		requireExact(t, summaries, 7)
		var compute time.Duration
		for _, d := range summaries {
			compute += d.Compute
		}
		assert.Equal(t, 7*stepCompute+5000*ms, compute)
	}
}

func TestAggregator_FlushesLongUnmarkedInterval(t *testing.T) {
	builder := buildSteps(3, 0)
	for i := range int64(3 * minFlushRecords) {
		builder.add(profile.Compute, "MatMul", 300+i, 301+i)
	}
	f := builder.aggregateStream()
	assert.Less(t, len(f.open), minFlushRecords)
	builder.records = nil
	for n := range int64(4) {
		builder.addStep(3+n, 300+3*minFlushRecords+100*n, 0)
	}
	f.addRecords(builder.records)
	requireExact(t, f.summaries, 7)
}

func TestAggregator_StreamWithoutStepsHasBoundedBuffer(t *testing.T) {
	builder := newRecordBuilder()
	collected := builder.newCollector()
	const recordCount = 6 * minFlushRecords
	for i := range int64(recordCount) {
		builder.records = builder.records[:0]
		r := builder.add(profile.Compute, "MatMul", 0, 0)
		r.Start, r.End = epoch+100_000*i, epoch+100_000*i+90_000
		collected.addRecords(builder.records)
		require.Less(t, len(collected.open), minFlushRecords)
	}
	kernelCount := 0
	for _, summary := range collected.finish() {
		kernelCount += summary.KernelCount
	}
	assert.Equal(t, recordCount, kernelCount)
}

func TestPeriodSegmenter_StepLargerThanMinimumBuffer(t *testing.T) {
	const stepSize = minFlushRecords / 2
	builder := newRecordBuilder()
	for i := range int64(9 * stepSize) {
		name := "MatMul"
		if i%stepSize == stepSize-1 {
			name = "Adam"
		}
		builder.add(profile.Compute, name, i, i+1)
	}
	complete := completeSteps(builder.aggregateStream().summaries)
	require.GreaterOrEqual(t, len(complete), 5)
	assert.Equal(t, stepSize, complete[0].KernelCount)
}

func TestAggregator_KernelLongerThanItsStepIsRejected(t *testing.T) {
	builder := buildSteps(12, 0)
	for i := range builder.records {
		r := &builder.records[i]
		r.TrackID = 7
		if r.Kind == profile.Compute && r.Start == toTimestamp(303) {
			r.End += int64(650 * ms)
		}
	}
	summaries := builder.aggregateFile(t, maxOpenRecords)
	assert.True(t, summaries[3].Partial)
	requireExact(t, summaries, 11)
}

// A scan of the open records for each marker would be quadratic, and take minutes here.
func TestAggregator_ManyMarkers(t *testing.T) {
	const count = 200_000
	builder := newRecordBuilder()
	for n := range int64(count) {
		builder.records = append(builder.records, profile.Record{Kind: profile.Step, Seq: n, Start: epoch + 10*n, End: epoch + 10*n + 10})
	}
	assert.Len(t, builder.aggregateStream().finish(), count)
}

func TestProgress_OutstandingLaunches(t *testing.T) {
	until := func(host, device int64) model.Progress {
		p := buildSteps(6, 0).removeRecords(func(r profile.Record) bool {
			return r.End > toTimestamp(host) || r.Kind.OnDevice() && r.End > toTimestamp(device)
		}).aggregateStream().Progress()
		p.Records, p.Time = 0, 0
		return p
	}
	assert.Equal(t, model.Progress{Step: 5, SeesLaunches: true, Outstanding: 1, AtComm: true, Awaited: "dp", BetweenSteps: true}, until(580, 580))
	assert.Equal(t, model.Progress{Step: 5, SeesLaunches: true, Outstanding: 4, AtKernel: true}, until(550, 521))
	assert.Equal(t, model.Progress{Step: 5, SeesLaunches: true, BetweenSteps: true}, until(500, 500))
	assert.Equal(t, model.Progress{Step: 5, SeesLaunches: true}, until(502, 502), "the loader ran after the last launch")
}
