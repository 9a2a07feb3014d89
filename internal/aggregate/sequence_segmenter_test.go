package aggregate

import (
	"cmp"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/model"
	"monitord/internal/profile"
)

// buildSequencedSteps returns count steps of 1 s as NCCL Inspector records them: 10 collectives of 20 ms
// among 2 ranks, 2 of 100 and 150 ms among 4 ranks, and a scalar of 1 ms among all 8.
func buildSequencedSteps(count int64) *recordBuilder {
	builder := newRecordBuilder()
	builder.stream.Origin.World = 8
	builder.stream.Groups = []profile.Group{{Name: "tp", Size: 2}, {Name: "dp", Size: 4}, {Name: "world", Size: 8}}
	add := func(group string, seq, bytes, from, to int64) {
		r := builder.addComm(group, from, to)
		r.Seq, r.Bytes, r.Flags = seq, bytes, profile.Untimed
	}
	for n := range count {
		for i := range int64(10) {
			add("tp", 10*n+i, 1<<20, 1000*n+50*i, 1000*n+50*i+20)
		}
		add("dp", 2*n, 1<<24, 1000*n+600, 1000*n+700)
		add("dp", 2*n+1, 1<<25, 1000*n+700, 1000*n+850)
		add("world", n, 4, 1000*n+900, 1000*n+901)
	}
	return builder
}

func (b *recordBuilder) isInGroup(r profile.Record, name string) bool {
	return b.stream.Names.Text(r.Group) == name
}

func requireSequencedSteps(t *testing.T, summaries []*model.StepSummary, minCount int, comm time.Duration) {
	t.Helper()
	complete := completeSteps(summaries)
	require.GreaterOrEqual(t, len(complete), minCount)
	for _, d := range complete {
		require.Equal(t, []time.Duration{time.Second, comm}, []time.Duration{d.Duration, d.Comm}, "step %d", d.Step)
		require.Equal(t, (d.End()-epoch)/int64(time.Second), d.Step)
	}
}

func TestSequenceSegmenter_ScalarAnchor(t *testing.T) {
	requireSequencedSteps(t, buildSequencedSteps(20).aggregateStream().summaries, 19, 451*ms)
}

func TestSequenceSegmenter_ImputesLostRecords(t *testing.T) {
	builder := buildSequencedSteps(30)
	builder.removeRecords(func(r profile.Record) bool {
		return r.Start > toTimestamp(8000) && (builder.isInGroup(r, "tp") && r.Seq%7 == 3 || builder.isInGroup(r, "world") && r.Seq%5 == 0)
	})
	requireSequencedSteps(t, builder.aggregateStream().summaries, 29, 451*ms)
}

// Sequence numbers that no record has leave positions empty, into which additional collectives shift the later ones.
func TestSequenceSegmenter_DiscardsShiftedDurations(t *testing.T) {
	const shiftStep = 15
	for _, c := range []struct{ shift, settlingSteps int64 }{{25, 0}, {1, 1 + maxImputedSteps}} {
		builder := buildSequencedSteps(30)
		builder.removeRecords(func(r profile.Record) bool { return builder.isInGroup(r, "tp") && r.Seq%2 == 1 })
		for i := range builder.records {
			if r := &builder.records[i]; builder.isInGroup(*r, "tp") && r.Seq > 10*shiftStep {
				r.Seq += c.shift
			}
		}
		summaries := slices.DeleteFunc(builder.aggregateStream().summaries, func(s *model.StepSummary) bool {
			return s.Step >= shiftStep && s.Step < shiftStep+c.settlingSteps
		})
		requireSequencedSteps(t, summaries, 20, 351*ms)
	}
}

func TestSequenceSegmenter_EarlyRecordLoss(t *testing.T) {
	builder := buildSequencedSteps(40)
	builder.removeRecords(func(r profile.Record) bool {
		if builder.isInGroup(r, "world") {
			return r.Seq == 4 || r.Seq == 6
		}
		step := (r.Start - epoch) / int64(time.Second)
		return step == 1 || step == 3
	})
	requireSequencedSteps(t, builder.aggregateStream().summaries[20:], 20, 451*ms)
}

func TestSequenceSegmenter_LostSecondScalar(t *testing.T) {
	builder := buildSequencedSteps(40)
	for _, r := range slices.Clone(builder.records) {
		if builder.isInGroup(r, "world") {
			r.Seq, r.Start = 2*r.Seq+1, r.End
			builder.records = append(builder.records, r)
		}
	}
	for i := range buildSequencedSteps(40).records {
		if r := &builder.records[i]; builder.isInGroup(*r, "world") {
			r.Seq *= 2
		}
	}
	slices.SortStableFunc(builder.records, func(a, b profile.Record) int { return cmp.Compare(a.End, b.End) })
	builder.removeRecords(func(r profile.Record) bool { return builder.isInGroup(r, "world") && r.Seq == 1 })
	requireSequencedSteps(t, builder.aggregateStream().summaries[10:], 25, 451*ms)
}

func TestSequenceSegmenter_SampledCollectives(t *testing.T) {
	builder := buildSequencedSteps(30)
	builder.removeRecords(func(r profile.Record) bool { return builder.isInGroup(r, "tp") && r.Seq%3 != 0 })
	requireSequencedSteps(t, builder.aggregateStream().summaries[10:], 20, 451*ms)
}

func TestSequenceSegmenter_NoScalars(t *testing.T) {
	builder := buildSequencedSteps(100).removeRecords(func(r profile.Record) bool { return r.Bytes < 8192 })
	builder.stream.Origin.World, builder.stream.Groups = 4, builder.stream.Groups[:2]
	requireSequencedSteps(t, builder.aggregateStream().summaries, 98, 450*ms)
}

func TestSequenceSegmenter_WorldGroupOnlyAtStartup(t *testing.T) {
	builder := buildSequencedSteps(100)
	builder.removeRecords(func(r profile.Record) bool { return builder.isInGroup(r, "world") })
	rest := builder.records
	builder.records = nil
	for i := range int64(20) {
		builder.addComm("world", -100+i, -99+i).Seq = i
	}
	builder.records = append(builder.records, rest...)
	requireSequencedSteps(t, builder.aggregateStream().summaries, 98, 450*ms)
}

func TestSequenceSegmenter_ReplacesStoppedAnchor(t *testing.T) {
	builder := buildSequencedSteps(600)
	builder.removeRecords(func(r profile.Record) bool { return builder.isInGroup(r, "world") && r.Seq > 10 })
	summaries := builder.aggregateStream().summaries
	requireSequencedSteps(t, summaries[len(summaries)-100:], 100, 450*ms)
}

func TestSequenceSegmenter_OrderedDumpIsComplete(t *testing.T) {
	builder := buildSequencedSteps(100)
	interval := (builder.records[len(builder.records)-1].End - builder.records[0].End) / 60
	for i := range builder.records {
		r := &builder.records[i]
		late := interval - r.End%interval
		r.Start, r.End = r.Start+late, r.End+late
	}
	assert.Greater(t, len(completeSteps(builder.aggregateStream().summaries)), 90)
}

func TestSequenceSegmenter_GroupedDumpIsPartial(t *testing.T) {
	const interval = 7 * int64(time.Second)
	builder := buildSequencedSteps(100)
	for i := range builder.records {
		r := &builder.records[i]
		late := interval - r.End%interval
		r.Start, r.End = r.Start+late, r.End+late
	}
	slices.SortStableFunc(builder.records, func(a, b profile.Record) int {
		return cmp.Or(cmp.Compare(a.End, b.End), cmp.Compare(a.Group, b.Group))
	})
	summaries := builder.aggregateStream().summaries
	assert.Greater(t, len(summaries), 90)
	assert.Empty(t, completeSteps(summaries[3:]))
}

func TestSequenceSegmenter_RejectsDurationsLongerThanTwoSteps(t *testing.T) {
	builder := buildSequencedSteps(30)
	for i := range builder.records {
		if r := &builder.records[i]; builder.isInGroup(*r, "tp") && r.Seq > 80 && r.Seq%23 == 0 {
			r.Start -= int64(3 * time.Second)
		}
	}
	requireSequencedSteps(t, builder.aggregateStream().summaries, 29, 451*ms)
}
