package rootcause

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/aggregate"
	"monitord/internal/alert"
	"monitord/internal/corpustest"
	"monitord/internal/ingest"
	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/internal/profile/ascend"
	"monitord/internal/profile/msmonitor"
)

const ms = int64(1e6)

// recordBuilder is one rank's step: its device runs the records without gaps.
type recordBuilder struct {
	s   *profile.Stream
	now int64
}

func (builder *recordBuilder) add(kind profile.Kind, name, group string, length int64) *recordBuilder {
	r := profile.Record{
		Kind: kind, Name: builder.s.Names.InternString(name), Group: builder.s.Names.InternString(group),
		Start: builder.now, End: builder.now + length*ms, Seq: profile.NoSeq, Op: profile.AllReduce,
	}
	builder.s.Add(&r)
	builder.now = r.End
	return builder
}

func (builder *recordBuilder) kernel(name string, length int64) *recordBuilder {
	return builder.add(profile.Compute, name, "", length)
}

func (builder *recordBuilder) comm(group string, length int64) *recordBuilder {
	return builder.add(profile.Comm, "AllReduce", group, length)
}

// collect aggregates one step for each rank. Their clocks are seconds apart.
func collect(t *testing.T, c *Collector, feed profile.Feed, ranks ...func(*recordBuilder)) {
	t.Helper()
	t.Cleanup(c.Close)
	for rank, write := range ranks {
		s, start := profile.NewStream(), int64(rank+1)*1000*ms
		s.Origin.Rank = rank
		source := model.Source{Job: "j", Feed: feed, Unit: fmt.Sprint(rank), Origin: s.Origin}
		require.NoError(t, aggregate.SummarizeFile(s, "", func() error {
			builder := &recordBuilder{s, start}
			write(builder)
			s.Add(&profile.Record{Kind: profile.Step, Seq: 3, Start: start, End: builder.now})
			return nil
		}, func(summary *model.StepSummary, records []profile.Record) { c.Tap().Step(source, s, summary, records) }))
		c.Tap().End(source, s)
	}
}

func requireOneResult(t *testing.T, c *Collector) *Result {
	t.Helper()
	results, err := c.Results()
	require.NoError(t, err)
	require.Len(t, results, 1)
	return results[0]
}

func addHealthyStep(builder *recordBuilder) { builder.kernel("A", 10).kernel("B", 10).comm("dp", 21) }

func TestBottlenecks_DescribeReasons(t *testing.T) {
	for expected, slow := range map[string]func(*recordBuilder){
		`^\[Device-bound\] .* B takes 3.00x`:       func(builder *recordBuilder) { builder.kernel("A", 10).kernel("B", 30).comm("dp", 1) },
		`^\[Device-bound\] .* all its kernels .*2`: func(builder *recordBuilder) { builder.kernel("A", 20).kernel("B", 20).comm("dp", 1) },
		`^\[Device-bound\] .* more work`:           func(builder *recordBuilder) { builder.kernel("A", 10).kernel("C", 20).kernel("B", 10).comm("dp", 1) },
		`^\[Host-bound\] .* more in gc`: func(builder *recordBuilder) {
			builder.kernel("A", 10).add(profile.Range, "gc", "", 20).kernel("B", 10).comm("dp", 1)
		},
		`^\[Completed\]`:               addHealthyStep,
		`^\[Failed\] .* no kernels`:    func(builder *recordBuilder) { builder.comm("dp", 1) },
		`^\[Failed\] .* cannot be pai`: func(builder *recordBuilder) { builder.kernel("A", 10).comm("dp", 1).comm("dp", 1) },
	} {
		for _, budget := range []int{memoryBudget, 0} {
			c := NewCollector(DefaultOptions())
			c.store.budget, c.store.dir = budget, t.TempDir()
			collect(t, c, profile.MsMonitor, addHealthyStep, slow)
			assert.Regexp(t, expected, requireOneResult(t, c).Bottlenecks[0].Reason)
		}
	}
}

func TestBottlenecks_FollowDelayToItsOrigin(t *testing.T) {
	c := NewCollector(DefaultOptions())
	collect(t, c, profile.MsMonitor,
		func(builder *recordBuilder) { builder.kernel("A", 10).kernel("B", 10).comm("tp0", 1).comm("dp", 21) },
		func(builder *recordBuilder) { builder.kernel("A", 10).kernel("B", 10).comm("tp1", 21).comm("dp", 1) },
		func(builder *recordBuilder) {
			builder.kernel("A", 10).add(profile.Range, "gc", "", 20).kernel("B", 10).comm("tp1", 1)
		})
	result := requireOneResult(t, c)
	row := result.Bottlenecks[0]
	assert.Equal(t, []int{1, 0}, []int{row.Slow, row.Fast})
	assert.Regexp(t, `^hcom_allReduce__\d{3}_0_1$`, row.Operation)
	assert.Regexp(t, `^\[Host-bound\] Rank 1 .* There: Rank 2 .* in gc`, row.Reason)
	assert.Contains(t, row.Reason, `20 ms longer in earlier communication, most in all_reduce #0 of group "tp1"`)
	assert.Contains(t, result.Gaps[0].Reason, "in gc")
}

func TestResults_UseOneFeedPerJob(t *testing.T) {
	c := NewCollector(DefaultOptions())
	collect(t, c, profile.MsMonitor, addHealthyStep, addHealthyStep)
	collect(t, c, profile.Kineto, addHealthyStep, addHealthyStep)
	result := requireOneResult(t, c)
	assert.Equal(t, 2, result.AllRanks[0].Count)
	assert.Len(t, result.Notes, 1)
}

func TestOptions_SelectAndValidateRanksAndSteps(t *testing.T) {
	run := func(change func(*Options)) ([]*Result, error) {
		options := DefaultOptions()
		change(&options)
		if err := options.Validate(); err != nil {
			return nil, err
		}
		c := NewCollector(options)
		collect(t, c, profile.MsMonitor, addHealthyStep, addHealthyStep, addHealthyStep)
		return c.Results()
	}
	for expected, change := range map[string]func(*Options){
		"its numbered steps are: 3": func(o *Options) { o.StepID = 9 },
		"its ranks are: 0-2":        func(o *Options) { o.RankID = 9 },
		"--rank-list has 7":         func(o *Options) { o.RankList = []int{0, 7} },
		"top_num is 0":              func(o *Options) { o.TopNum = 0 },
		"slow_rank_gap":             func(o *Options) { o.Settings.SlowRankGap = 2 },
	} {
		_, err := run(change)
		require.ErrorContains(t, err, expected)
	}
	results, err := run(func(o *Options) { o.RankList, o.StepID = []int{0, 2}, 3 })
	require.NoError(t, err)
	assert.Equal(t, []int{0, 2}, results[0].Groups[0].Ranks)
}

func TestExplainVerdict_ConfirmsOnlyMatchingBound(t *testing.T) {
	for set, c := range map[string]struct {
		rank              int
		bound, otherBound alert.Bound
		cause, expected   string
	}{
		"ascend-db-slow-loader": {0, alert.HostBound, alert.DeviceBound, model.CauseLoader, `^\[Host-bound\] Step 30, .*DataLoader`},
		"ascend-db-throttled":   {6, alert.DeviceBound, alert.HostBound, "all kernels", `^\[Device-bound\] Step 30, .*all its kernels`},
	} {
		read := ingest.Options{
			Roots: []string{corpustest.Simulated(t, set)}, Settings: ingest.DefaultSettings(),
			Formats: []profile.Format{ascend.Format, msmonitor.Format},
		}
		var sources []model.Source
		_, err := ingest.Analyze(t.Context(), read, func(m *model.Message) {
			if m.Summary != nil && m.Summary.Step == 30 && (m.Source.Rank == c.rank || m.Source.Rank == 2) {
				sources = append(sources, m.Source)
			}
		})
		require.NoError(t, err)
		text, err := ExplainVerdict(t.Context(), DefaultSettings(), read, sources, Verdict{c.rank, 30, c.bound, c.cause})
		require.NoError(t, err)
		assert.Regexp(t, c.expected, text)
		text, err = ExplainVerdict(t.Context(), DefaultSettings(), read, sources, Verdict{c.rank, 30, c.bound, "other"})
		require.NoError(t, err)
		assert.Regexp(t, `longer( with nothing launched)? \(cause: other\)\.$`, text)
		_, err = ExplainVerdict(t.Context(), DefaultSettings(), read, sources, Verdict{c.rank, 30, c.otherBound, c.cause})
		require.ErrorContains(t, err, "inconclusive")
		_, err = ExplainVerdict(t.Context(), DefaultSettings(), read, sources, Verdict{Rank: c.rank, Step: 999})
		require.ErrorContains(t, err, "no collective of step 999")
	}
}
