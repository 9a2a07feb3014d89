package aggregate

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/internal/sim"
)

const (
	ms = time.Millisecond
	// epoch is the origin of the tests' millisecond offsets.
	epoch = int64(1_700_000_000 * time.Second)
)

func toTimestamp(millis int64) int64 { return epoch + millis*int64(ms) }

// recordBuilder builds one stream's records, which can be aggregated repeatedly.
type recordBuilder struct {
	stream  *profile.Stream
	records []profile.Record
}

func newRecordBuilder() *recordBuilder { return &recordBuilder{stream: profile.NewStream()} }

// add returns the new record, which may be changed until the next is added.
func (b *recordBuilder) add(kind profile.Kind, name string, from, to int64) *profile.Record {
	b.records = append(b.records, profile.Record{Kind: kind, Name: b.stream.Names.InternString(name), Start: toTimestamp(from), End: toTimestamp(to), Seq: profile.NoSeq})
	return &b.records[len(b.records)-1]
}

func (b *recordBuilder) addMarker(step, from, to int64) { b.add(profile.Step, "", from, to).Seq = step }

func (b *recordBuilder) addComm(group string, from, to int64) *profile.Record {
	r := b.add(profile.Comm, "AllReduce", from, to)
	r.Group, r.Op, r.Bytes = b.stream.Names.InternString(group), profile.AllReduce, 1<<20
	return r
}

// addStep adds a step of 100 ms: the loader, 8 kernels of 9 ms, and a collective of 15 ms.
// The device is lag behind the host.
func (b *recordBuilder) addStep(number, from, lag int64) {
	b.add(profile.Range, "dataloader", from, from+2)
	for i := range int64(9) {
		start, corr := from+2+9*i, 100*from+i+1
		b.add(profile.Launch, "launch", start, start+1).Corr = corr
		switch start += lag + 1; i {
		case 8:
			b.addComm("dp", start, start+15).Corr = corr
		case 7:
			b.add(profile.Compute, "Adam", start, start+9).Corr = corr
		default:
			b.add(profile.Compute, "MatMul", start, start+9).Corr = corr
		}
	}
	b.addMarker(number, from, from+100)
}

const stepCompute = 72 * ms

// buildSteps returns count steps, with records sorted by end time.
func buildSteps(count, lag int64) *recordBuilder {
	builder := newRecordBuilder()
	for n := range count {
		builder.addStep(n, 100*n, lag)
	}
	return builder.sortByEnd()
}

func (b *recordBuilder) sortByEnd() *recordBuilder {
	slices.SortStableFunc(b.records, func(x, y profile.Record) int { return int(x.End - y.End) })
	return b
}

func (b *recordBuilder) removeRecords(exclude func(profile.Record) bool) *recordBuilder {
	b.records = slices.DeleteFunc(b.records, exclude)
	return b
}

func ofKind(kinds ...profile.Kind) func(profile.Record) bool {
	return func(r profile.Record) bool { return slices.Contains(kinds, r.Kind) }
}

// simulateLastRank returns the records of the job's last rank.
func simulateLastRank(job sim.Job) *recordBuilder {
	var last *recordBuilder
	run := job.Run(func(s *profile.Stream) {
		t := &recordBuilder{stream: s}
		s.Drain, last = func(records []profile.Record) { t.records = append(t.records, records...) }, t
	})
	for more := true; more; {
		more = run.Next()
	}
	return last
}

// collector collects an Aggregator's summaries.
type collector struct {
	*Aggregator
	summaries []*model.StepSummary
}

func (b *recordBuilder) newCollector() *collector {
	aggregator := &collector{}
	aggregator.Aggregator = New(b.stream, func(summary *model.StepSummary, _ []profile.Record) {
		aggregator.summaries = append(aggregator.summaries, summary)
	})
	return aggregator
}

// aggregateStream aggregates the records as a stream that is still being written.
func (b *recordBuilder) aggregateStream() *collector {
	f := b.newCollector()
	f.addRecords(b.records)
	return f
}

func (c *collector) finish() []*model.StepSummary {
	c.Finish()
	return c.summaries
}

// aggregateFile aggregates the records as a complete file, buffering at most limit records.
func (b *recordBuilder) aggregateFile(tb testing.TB, limit int) []*model.StepSummary {
	tb.Helper()
	f := b.newCollector()
	f.maxOpen = limit
	require.NoError(tb, f.aggregateFile(tb.TempDir(), func() error {
		for i := range b.records {
			b.stream.Add(&b.records[i])
		}
		return nil
	}))
	return f.summaries
}

func completeSteps(summaries []*model.StepSummary) []*model.StepSummary {
	return slices.DeleteFunc(slices.Clone(summaries), func(summary *model.StepSummary) bool { return summary.Partial })
}

func stepNumbers(summaries []*model.StepSummary) (steps []int64) {
	for _, d := range summaries {
		steps = append(steps, d.Step)
	}
	return steps
}

// requireExact checks that at least minCount summaries are complete, and that each has the times of
// addStep.
func requireExact(t *testing.T, summaries []*model.StepSummary, minCount int) {
	t.Helper()
	complete := completeSteps(summaries)
	require.GreaterOrEqual(t, len(complete), minCount)
	for _, d := range complete {
		require.Equal(t, []time.Duration{100 * ms, stepCompute, 15 * ms}, []time.Duration{d.Duration, d.Compute, d.Comm}, "step %d", d.Step)
	}
}
