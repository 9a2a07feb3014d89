package rootcause

import (
	"cmp"
	"maps"
	"slices"

	"monitord/internal/profile"
	"monitord/internal/stat"
)

// KernelKey identifies kernels. Name and Shapes are empty in the statistics by type.
type KernelKey struct{ Name, Type, TaskType, Shapes string }

// KernelDurations describes, in nanoseconds, the kernels with one key.
type KernelDurations struct {
	KernelKey
	stat.Summary
	Rank int // or profile.Unknown for all ranks
}

// ExpertLoad is the number of tokens that one rank's experts received.
type ExpertLoad struct {
	Rank int
	// Group holds the ranks of its declared expert-parallel group, or is empty.
	Group  []int
	Tokens int64
}

// Kernels holds the statistics of compute kernels. The first three lists are in descending order of total time.
type Kernels struct {
	KernelsByType, RankKernelsByType, RankKernelsByName []KernelDurations
	ExpertLoads                                         []ExpertLoad
}

// kernelSeries holds the durations of a recording's kernels with one key.
type kernelSeries struct {
	id        kernelID
	durations []int64
}

// kernelID is a KernelKey within one stream.
type kernelID struct{ label, name, taskType, shapes profile.Name }

func (r *recording) addKernels(s *profile.Stream, records []profile.Record) {
	for i := range records {
		c := &records[i]
		if c.Kind != profile.Compute {
			continue
		}
		variant := s.VariantOf(c)
		id := kernelID{cmp.Or(c.Label, c.Name), c.Name, variant.TaskType, variant.Shapes}
		series := r.kernelsByID[id]
		if series == nil {
			series = &kernelSeries{id: id}
			r.kernelsByID[id], r.kernels = series, append(r.kernels, series)
		}
		series.durations = append(series.durations, c.Duration())
		r.expertTokens += variant.ExpertTokens
	}
}

func summarizeKernels(recordings []*recording) (k Kernels) {
	allRanks := map[KernelKey][][]int64{}
	for _, ofRank := range splitByRank(recordings) {
		byName, byType := map[KernelKey][][]int64{}, map[KernelKey][][]int64{}
		load := ExpertLoad{Rank: ofRank[0].rank}
		for _, r := range ofRank {
			for _, series := range r.kernels {
				id := series.id
				nameKey := KernelKey{r.names[id.label], r.names[id.name], r.names[id.taskType], r.names[id.shapes]}
				typeKey := KernelKey{Type: nameKey.Type, TaskType: nameKey.TaskType}
				byName[nameKey] = append(byName[nameKey], series.durations)
				byType[typeKey] = append(byType[typeKey], series.durations)
				allRanks[typeKey] = append(allRanks[typeKey], series.durations)
			}
			load.Tokens += r.expertTokens
			for _, g := range r.groups {
				if g.Purpose == "exp" || g.Purpose == "ep" {
					load.Group = g.Ranks
				}
			}
		}
		k.RankKernelsByName = appendKernelRows(k.RankKernelsByName, byName, load.Rank)
		k.RankKernelsByType = appendKernelRows(k.RankKernelsByType, byType, load.Rank)
		if load.Tokens > 0 {
			k.ExpertLoads = append(k.ExpertLoads, load)
		}
	}
	k.KernelsByType = appendKernelRows(nil, allRanks, profile.Unknown)
	for _, rows := range [][]KernelDurations{k.KernelsByType, k.RankKernelsByType, k.RankKernelsByName} {
		slices.SortFunc(rows, func(a, b KernelDurations) int {
			if a.Sum != b.Sum {
				return cmp.Compare(b.Sum, a.Sum)
			}
			return cmp.Or(cmp.Compare(a.Rank, b.Rank), cmp.Compare(a.Name, b.Name), cmp.Compare(a.Type, b.Type),
				cmp.Compare(a.TaskType, b.TaskType), cmp.Compare(a.Shapes, b.Shapes))
		})
	}
	return k
}

func appendKernelRows(rows []KernelDurations, series map[KernelKey][][]int64, rank int) []KernelDurations {
	var merged []int64
	for key, lists := range maps.All(series) {
		merged = merged[:0]
		for _, durations := range lists {
			merged = append(merged, durations...)
		}
		rows = append(rows, KernelDurations{key, stat.Summarize(merged), rank})
	}
	return rows
}
