package join

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"monitord/internal/aggregate"
	"monitord/internal/codec"
	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/internal/sim"
)

// simulateMessages returns the messages of each of a job's ranks.
func simulateMessages(job sim.Job) [][]*model.Message {
	ranks := make([][]*model.Message, job.Ranks())
	var aggregators []*aggregate.Aggregator
	run := job.Run(func(s *profile.Stream) {
		aggregators = append(aggregators, aggregate.New(s, func(summary *model.StepSummary, _ []profile.Record) {
			ranks[s.Origin.Rank] = append(ranks[s.Origin.Rank], &model.Message{Source: model.Source{Origin: s.Origin}, Summary: summary})
		}))
	})
	for more := true; more; {
		more = run.Next()
	}
	for _, f := range aggregators {
		f.Finish()
	}
	return ranks
}

// reload replaces the Joiner with one read back from its saved state.
func (h *harness) reload(t *testing.T) {
	t.Helper()
	copyOf := func(state, into any) {
		saved, err := codec.Marshal(state)
		require.NoError(t, err)
		require.NoError(t, codec.Unmarshal(saved, into))
	}
	old := h.Joiner
	h.Joiner = &Joiner{}
	copyOf(old, h.Joiner)
	for page := range old.Pages() {
		loaded := new(Page)
		copyOf(page, loaded)
		h.Restore(loaded)
	}
}

func TestJoiner_InvariantUnderArrivalOrderDuplicatesAndReloads(t *testing.T) {
	for name, job := range map[string]sim.Job{
		"plain":      {},
		"no markers": {Recording: sim.Recording{NoMarkers: true, Staggered: true}},
		"lossy":      {Recording: sim.Recording{Dropped: 0.02, Disordered: true, Staggered: true}},
		"windows":    {Recording: sim.Recording{Window: 1, Gap: 1}},
		"restart":    {Faults: []sim.Fault{{Kind: sim.Restart, From: 20}}},
	} {
		t.Run(name, func(t *testing.T) {
			job.Seed, job.TP, job.PP, job.RanksPerHost, job.Steps = 1, 2, 2, 1, 50
			ranks := simulateMessages(job)
			play := func(deliver func(h *harness)) (frames []*Frame, isNewSummary int) {
				h := &harness{Joiner: New("job", profile.MsMonitor), world: len(ranks)}
				deliver(h)
				h.Flush(h.emit)
				return slices.DeleteFunc(h.frames, func(f *Frame) bool { return f.Late }), h.newSummaryCount
			}
			all := slices.Concat(ranks...)
			expected, isNewSummary := play(func(h *harness) { h.send(all...) })
			require.Len(t, all, isNewSummary)
			require.Greater(t, len(expected), 20)
			for seed := range uint64(10) {
				random, sent := rand.New(rand.NewPCG(seed, 1)), make([]int, len(ranks))
				actual, isNewSummary := play(func(h *harness) {
					for left := len(all); left > 0; {
						rank := random.IntN(len(ranks))
						if sent[rank] < len(ranks[rank]) {
							h.send(ranks[rank][sent[rank]], ranks[rank][random.IntN(sent[rank]+1)])
							sent[rank]++
							left--
						}
						if random.IntN(20) == 0 {
							h.reload(t)
						}
					}
				})
				require.Len(t, all, isNewSummary)
				require.Equal(t, expected, actual)
			}
		})
	}
}

// fuzzSource derives values from fuzz input, and yields zeros once the input is exhausted.
type fuzzSource []byte

func (s *fuzzSource) nextInt(limit int) (value int) {
	if len(*s) > 0 {
		value, *s = int((*s)[0])%limit, (*s)[1:]
	}
	return value
}

// typicalOrExtreme returns typical, or with probability 1/16 an extreme value.
func (s *fuzzSource) typicalOrExtreme(typical int64) int64 {
	if extremeValues := []int64{0, -1, -typical, typical / 2, typical + 1e12, math.MaxInt64, math.MinInt64}; s.nextInt(16) == 1 {
		return extremeValues[s.nextInt(len(extremeValues))]
	}
	return typical
}

func (s *fuzzSource) nextMessage(steps []int64) *model.Message {
	rank := s.nextInt(len(steps))
	steps[rank] += int64(s.nextInt(8)+3)/5 - int64(s.nextInt(32)/31*5)
	m := newStepMessage(rank, steps[rank])
	m.Source.Rank, m.Source.Stage, m.Source.PID = rank-s.nextInt(16)/15, s.nextInt(3)-1, s.nextInt(32)/30
	g := m.Summary
	g.Step, g.Start, g.Duration = s.typicalOrExtreme(g.Step), s.typicalOrExtreme(g.Start), time.Duration(s.typicalOrExtreme(int64(g.Duration)))
	g.Boundary, g.Partial, g.Capabilities, g.KernelCount = model.BoundarySource(s.nextInt(3)), s.nextInt(4) == 1, model.Capabilities(s.nextInt(32)), int(s.typicalOrExtreme(3))
	if s.nextInt(4) == 1 {
		g.Step = profile.Unknown
	}
	for range s.nextInt(3) {
		g.Groups = append(g.Groups, model.Group{Name: []string{"a", ""}[s.nextInt(2)], Size: int(s.typicalOrExtreme(0))})
	}
	for range s.nextInt(6) {
		c := addCollective(m, []string{"a", "b", ""}[s.nextInt(3)], profile.Barrier+profile.Op(s.nextInt(4)), time.Duration(s.typicalOrExtreme(1000)), time.Duration(s.typicalOrExtreme(0)))
		c.Seq, c.Bytes = int64(s.nextInt(3)-1), s.typicalOrExtreme(1<<22)
	}
	if s.nextInt(16) == 1 {
		m.Summary, m.Progress = nil, &model.Progress{Finished: s.nextInt(2) == 0}
	}
	return m
}

// FuzzJoiner checks that every valid, non-duplicate summary is emitted exactly once.
func FuzzJoiner(f *testing.F) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 200 {
		data := make([]byte, random.IntN(4000))
		for i := range data {
			data[i] = byte(random.Uint32())
		}
		f.Add(data)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		d := fuzzSource(data)
		h := newHarness([]profile.Feed{profile.MsMonitor, profile.Kineto, profile.Inspector}[d.nextInt(3)], d.nextInt(5))
		for steps := make([]int64, 4); len(d) > 0; {
			if m := d.nextMessage(steps); m.Summary == nil || m.Summary.Validate() == nil {
				h.send(m)
			}
			if d.nextInt(8) == 0 {
				h.advanceClock(grace)
			}
		}
		h.Flush(h.emit)
		emitted := 0
		for _, frame := range h.frames {
			require.NotEmpty(t, frame.Ranks)
			emitted += len(frame.Ranks)
			for _, g := range frame.Groups {
				require.Len(t, slices.Compact(slices.Clone(g.Members)), len(g.Members))
			}
		}
		require.Equal(t, h.newSummaryCount, emitted)
	})
}

// newClusterStep returns one step of a job in groups of 8, with 200 collectives a rank.
func newClusterStep(ranks int) []*model.Message {
	messages, random := make([]*model.Message, ranks), rand.New(rand.NewPCG(1, 3))
	for i, rank := range random.Perm(ranks) {
		messages[i] = newStepMessage(rank, 0)
		groups := []string{fmt.Sprint("tp", rank/8), fmt.Sprint("dp", rank%8)}
		for c := range 200 {
			addCollective(messages[i], groups[c%5/4], profile.AllGather, time.Duration(100_000+random.IntN(1000)), time.Duration(c)*ms/2)
		}
	}
	return messages
}

func BenchmarkJoin(b *testing.B) {
	for _, ranks := range []int{1024, 10240} {
		messages := newClusterStep(ranks)
		step := func(h *harness) {
			for _, m := range messages {
				next := *m.Summary
				next.Step, next.Start = next.Step+1, next.End()
				m.Summary = &next
				h.send(m)
			}
			require.Len(b, h.frames, 1)
			h.frames = nil
		}
		b.Run(fmt.Sprint("step/", ranks), func(b *testing.B) {
			h := newHarness(profile.MsMonitor, ranks)
			for b.Loop() {
				step(h)
			}
		})
		b.Run(fmt.Sprint("start-and-stop/", ranks), func(b *testing.B) {
			for b.Loop() {
				h := &harness{Joiner: New("job", profile.MsMonitor), world: ranks}
				step(h)
				for rank := range ranks {
					h.send(newFinishedMessage(rank))
					require.Equal(b, rank == ranks-1, h.Finished())
				}
			}
		})
	}
}
