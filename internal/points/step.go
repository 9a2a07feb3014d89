package points

import (
	"slices"
	"time"

	"monitord/internal/join"
	"monitord/internal/model"
)

// stepComponents lists the duration fields: per rank in the "step" measurement, and as means in "job".
var stepComponents = [...]struct {
	field string
	of    func(*join.RankStep) (value time.Duration, state bool)
}{
	{"compute_ms", func(s *join.RankStep) (time.Duration, bool) {
		return s.Compute, s.Capabilities.Has(model.HasCompute)
	}},
	{"comm_exposed_ms", func(s *join.RankStep) (time.Duration, bool) {
		return s.ExposedComm(), s.Capabilities.Has(model.HasComm)
	}},
	{"overlap_ms", func(s *join.RankStep) (time.Duration, bool) {
		return s.Overlap, s.Capabilities.Has(model.HasCompute | model.HasComm)
	}},
	{"wait_ms", func(s *join.RankStep) (time.Duration, bool) { return s.Wait, s.WaitKnown }},
	{"idle_ms", func(s *join.RankStep) (time.Duration, bool) {
		return s.Idle(), s.Capabilities.Has(model.HasCompute)
	}},
	{"own_ms", selfTime},
}

func selfTime(s *join.RankStep) (time.Duration, bool) {
	return s.SelfTime(), s.Capabilities.Has(model.HasCompute) || s.Capabilities.Has(model.HasComm)
}

// selfTimeRatios returns each rank's self time divided by its peers', or zero if unknown.
func selfTimeRatios(f *join.Frame) []float64 {
	ratios := make([]float64, len(f.Ranks))
	for i, peers := range f.PeerSelfTimes() {
		if peers > 0 {
			ratios[i] = float64(f.Ranks[i].ComparedTime) / float64(peers)
		}
	}
	return ratios
}

// writeSteps timestamps each point with its rank's clock, so that the timestamp does not depend on which
// other ranks are in the frame.
func (r *Recorder) writeSteps(j *jobState, f *join.Frame, ratios []float64) {
	l := &r.points
	for i := range f.Ranks {
		s := &f.Ranks[i]
		l.begin("step")
		l.addTag("feed", string(f.Feed))
		l.addTag("host", s.Host)
		l.addTag("job", f.Job)
		l.addIntTag("rank", s.Rank)
		if !r.admit(j, stepBudgetShare) {
			continue
		}
		l.addStep(f.Step)
		l.addMillis("duration_ms", s.Duration)
		for _, part := range stepComponents {
			if value, state := part.of(s); state {
				l.addMillis(part.field, value)
			}
		}
		if ratios[i] > 0 {
			l.addRatio("own_ratio", ratios[i], 1)
		}
		if !f.Late {
			l.addInt("stage", s.Stage)
		}
		l.addFlag("partial", s.Partial || s.Boundary == model.Unsegmented)
		l.end(s.Start)
	}
}

func (r *Recorder) writeJob(f *join.Frame, ratios []float64) {
	l := &r.points
	l.begin("job")
	l.addTag("feed", string(f.Feed))
	l.addTag("job", f.Job)
	l.addStep(f.Step)
	l.addInt("attempt", f.Attempt)
	l.addInt("ranks_seen", len(f.Ranks))
	l.addInt("missing", len(f.Missing))
	if f.World > 0 {
		l.addInt("world", f.World)
	}
	l.addMillis("duration_ms", f.Duration)
	for _, part := range stepComponents {
		var sum, ranks float64
		for i := range f.Ranks {
			if value, state := part.of(&f.Ranks[i]); state {
				sum, ranks = sum+float64(value), ranks+1
			}
		}
		l.addNanosAsMillis(part.field, sum/ranks) // NaN, and therefore omitted, if no rank has the value
	}
	if highest := slices.Max(ratios); highest > 0 {
		l.addRatio("max_own_ratio", highest, 1)
		l.addInt("max_own_rank", f.Ranks[slices.Index(ratios, highest)].Rank)
	}
	l.end(f.Start)
}
