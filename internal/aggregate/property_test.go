package aggregate

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"monitord/internal/codec"
	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/internal/sim"
)

func forEachRecording(t *testing.T, check func(t *testing.T, builder *recordBuilder, random *rand.Rand)) {
	t.Helper()
	for name, recording := range map[string]sim.Recording{
		"full": {}, "no markers": {NoMarkers: true}, "no launches": {NoLaunches: true}, "only collectives": {NoMarkers: true, NoLaunches: true, NoKernels: true},
		"lossy": {Dropped: 0.02, Disordered: true, Staggered: true}, "windows": {Window: 3, Gap: 2}, "inspector": {Dropped: 0.1},
	} {
		job := sim.Job{Seed: 1, TP: 2, DP: 2, PP: 2, Steps: 20, Reduction: sim.Overlapped, RunAhead: true, Recording: recording}
		builder := simulateLastRank(job)
		if name == "inspector" {
			random := rand.New(rand.NewPCG(1, 2))
			builder = buildSequencedSteps(40).removeRecords(func(profile.Record) bool { return random.Float64() < recording.Dropped })
		}
		t.Run(name, func(t *testing.T) { check(t, builder, rand.New(rand.NewPCG(1, 3))) })
	}
}

func TestAggregator_IndependentOfBatching(t *testing.T) {
	forEachRecording(t, func(t *testing.T, builder *recordBuilder, random *rand.Rand) {
		expected, f := builder.aggregateStream().finish(), builder.newCollector()
		require.NotEmpty(t, expected)
		for i := range builder.records {
			if builder.stream.Add(&builder.records[i]); random.IntN(20) == 0 {
				builder.stream.Flush()
				f.Progress()
			}
		}
		require.Equal(t, expected, f.finish())
	})
}

// aggregateWithRestarts aggregates the records, and at each of indexes replaces the Aggregator with one
// restored from an encoded checkpoint.
func aggregateWithRestarts(t *testing.T, builder *recordBuilder, limit int, indexes []int) *collector {
	t.Helper()
	f := builder.newCollector()
	f.maxOpen = limit
	for _, index := range indexes {
		f.addRecords(builder.records[f.RecordCount():index])
		encoded, err := codec.Marshal(f.Checkpoint())
		require.NoError(t, err)
		var c Checkpoint
		require.NoError(t, codec.Unmarshal(encoded, &c))

		next, from := builder.newCollector(), max(c.OldestOrdinal-3, 0)
		next.summaries, next.maxOpen = f.summaries, limit
		next.Restore(c, from)
		next.addRecords(builder.records[from:index])
		require.Equal(t, f.Progress(), next.Progress())
		f = next
	}
	f.addRecords(builder.records[f.RecordCount():])
	return f
}

func TestCheckpoint_RestoreAtAnyRecord(t *testing.T) {
	forEachRecording(t, func(t *testing.T, builder *recordBuilder, random *rand.Rand) {
		var indexes []int
		for index := 0; index < len(builder.records); index += 1 + random.IntN(8) {
			indexes = append(indexes, index)
		}
		require.Equal(t, builder.aggregateStream().finish(), aggregateWithRestarts(t, builder, maxOpenRecords, indexes).finish())
	})
}

func TestSummarize_PartsSumToDuration(t *testing.T) {
	forEachRecording(t, func(t *testing.T, builder *recordBuilder, _ *rand.Rand) {
		var emitted, added int
		aggregator := New(builder.stream, func(summary *model.StepSummary, _ []profile.Record) {
			emitted += summary.KernelCount + len(summary.Collectives)
			var attributed time.Duration
			for _, cause := range summary.IdleIn {
				attributed += cause.Time
			}
			require.Equal(t, summary.Idle(), attributed)
			if summary.Boundary == model.Inferred && summary.Capabilities.Has(model.HasCompute) {
				require.InEpsilon(t, summary.Duration, summary.SelfTime()+summary.ExposedComm(), 0.01)
			}
		})
		aggregator.addRecords(builder.records)
		aggregator.Finish()
		for _, r := range builder.records {
			if r.Kind == profile.Compute || r.Kind == profile.Comm {
				added++
			}
		}
		require.Equal(t, added, emitted)
	})
	for _, summary := range simulateLastRank(sim.Job{TP: 2, PP: 2, Steps: 10, Reduction: sim.Sharded}).aggregateStream().finish() {
		require.Equal(t, summary.Duration, summary.SelfTime()+summary.ExposedComm())
	}
}

func TestAggregateFile_IndependentOfOrderAndSpilling(t *testing.T) {
	builder := simulateLastRank(sim.Job{Seed: 2, Feed: profile.Kineto, TP: 2, DP: 2, Steps: 300, RunAhead: true, Reduction: sim.Overlapped})
	expected := builder.aggregateFile(t, maxOpenRecords)
	require.Len(t, expected, 300)
	const limit = 8 * spillBlockRecords
	require.Greater(t, len(builder.records), limit)
	slices.SortStableFunc(builder.records, func(a, b profile.Record) int { return int(a.Kind) - int(b.Kind) })
	require.Equal(t, expected, builder.aggregateFile(t, limit))
	rand.New(rand.NewPCG(1, 4)).Shuffle(len(builder.records), func(a, b int) { builder.records[a], builder.records[b] = builder.records[b], builder.records[a] })
	require.Equal(t, expected, builder.aggregateFile(t, maxOpenRecords))
	require.Equal(t, expected, builder.aggregateFile(t, limit))
}

// decodeFuzzRecords decodes one record from every five bytes. Most start near the previous record.
func decodeFuzzRecords(data []byte) *recordBuilder {
	t, now := newRecordBuilder(), epoch
	scales := []int64{0, 1, 1e3, 1e6, 1e6, 1e6, 1e7, 1e7, 1e7, 1e8, 1e9, -1e6, -1e8, 1e11, 1e15, math.MaxInt64 / 16}
	scaled := func(b byte) int64 { return scales[b%16] * int64(b/16) }
	for ; len(data) >= 5; data = data[5:] {
		r := t.add(profile.Kind(data[0]%11), []string{"", "Adam", "dataloader", "gc"}[data[0]/64], 0, 0)
		r.Start = now + scaled(data[1])
		if r.End = r.Start + scaled(data[2]); data[1]%16 < 14 {
			now = r.Start
		}
		r.Corr, r.Seq, r.Bytes = int64(data[3]%32), int64(data[3])-1, int64(data[4]%4)*60
		r.Group, r.Op, r.Flags = r.Name, profile.Op(data[4]/4%13), profile.Flags(data[4]/52)
	}
	return t
}

func FuzzAggregator(f *testing.F) {
	random := rand.New(rand.NewPCG(1, 5))
	for seed := range 100 {
		data := make([]byte, 5*random.IntN(400))
		for i := range data {
			if data[i] = byte(random.Uint32()); seed%2 == 0 && i%5 == 0 {
				data[i] = byte(1 + random.IntN(1+seed%6))
			}
		}
		f.Add(data)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		const limit = 128
		builder := decodeFuzzRecords(data)
		tailed := aggregateWithRestarts(t, builder, limit, nil).finish()
		require.Equal(t, tailed, aggregateWithRestarts(t, builder, limit, []int{len(builder.records) / 3, len(builder.records) / 2}).finish())
		for _, d := range slices.Concat(tailed, builder.aggregateFile(t, limit)) {
			require.NoError(t, d.Validate())
		}
	})
}

func BenchmarkAggregator(b *testing.B) {
	for name, recording := range map[string]sim.Recording{"marked": {}, "disordered": {Disordered: true}, "inferred": {NoMarkers: true}, "file": {}, "counted": {}} {
		b.Run(name, func(b *testing.B) {
			builder := simulateLastRank(sim.Job{TP: 2, DP: 2, Layers: 12, Microbatches: 3, Steps: 170, Reduction: sim.Overlapped, Recording: recording})
			if name == "counted" {
				builder = buildSequencedSteps(5000)
			}
			for b.Loop() {
				if name == "file" {
					builder.aggregateFile(b, maxOpenRecords)
				} else {
					builder.aggregateStream().Finish()
				}
			}
			b.ReportMetric(float64(b.Elapsed())/float64(b.N*len(builder.records)), "ns/record")
		})
	}
}
