package rootcause

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"monitord/internal/profile"
	"monitord/internal/stat"
)

// Durations describes, in nanoseconds, the collectives of one type or the members of one operation.
type Durations struct {
	Name string
	stat.Summary
	// Rank is set in Result.PerRank; MinRank and MaxRank in Result.TopOperations.
	Rank, MinRank, MaxRank int
}

// summarizeCollectives returns the statistics of each type, per rank and over all ranks.
func summarizeCollectives(recordings []*recording) (perRank, allRanks []Durations) {
	counts := map[string]int{}
	for _, r := range recordings {
		classCounts := make([]int, len(r.classes))
		for _, p := range r.parts.all() {
			classCounts[p.class]++
		}
		for i, count := range classCounts {
			counts[r.names[r.classes[i].kind]] += count
		}
	}
	// Each type has one array, in which each rank's durations are adjacent.
	names := slices.Sorted(maps.Keys(counts))
	durations, summarized := make([][]int64, len(names)), make([]int, len(names))
	for i, name := range names {
		durations[i] = make([]int64, 0, counts[name])
	}
	for _, ofRank := range splitByRank(recordings) {
		for _, r := range ofRank {
			typeOfClass := make([]int, len(r.classes))
			for i, class := range r.classes {
				typeOfClass[i], _ = slices.BinarySearch(names, r.names[class.kind])
			}
			for _, p := range r.parts.all() {
				durations[typeOfClass[p.class]] = append(durations[typeOfClass[p.class]], p.duration)
			}
		}
		for i, name := range names {
			if added := durations[i][summarized[i]:]; len(added) > 0 {
				perRank = append(perRank, Durations{Name: name, Summary: stat.Summarize(added), Rank: ofRank[0].rank})
			}
			summarized[i] = len(durations[i])
		}
	}
	for i, name := range names {
		allRanks = append(allRanks, Durations{Name: name, Summary: stat.Summarize(durations[i]), Rank: profile.Unknown})
	}
	return perRank, allRanks
}

// splitByRank splits recordings that are sorted by rank.
func splitByRank(recordings []*recording) (ranks [][]*recording) {
	for len(recordings) > 0 {
		count := 1
		for count < len(recordings) && recordings[count].rank == recordings[0].rank {
			count++
		}
		ranks, recordings = append(ranks, recordings[:count]), recordings[count:]
	}
	return ranks
}

// topList keeps the limit items with the largest scores, in descending order. Of equal scores the first stays.
type topList[T any] struct {
	limit  int
	scores []float64
	items  []T
}

func (l *topList[T]) insert(item T, score float64) {
	if len(l.items) == l.limit && score <= l.scores[l.limit-1] {
		return
	}
	index, _ := slices.BinarySearchFunc(l.scores, score, func(listed, score float64) int { return cmp.Or(cmp.Compare(score, listed), -1) })
	count := min(len(l.items)+1, l.limit)
	l.scores, l.items = slices.Insert(l.scores, index, score)[:count], slices.Insert(l.items, index, item)[:count]
}

// listTopOperations returns the Options.TopNum operations with the longest mean duration.
func (j *job) listTopOperations() (rows []Durations) {
	top := topList[*operation]{limit: j.options.TopNum}
	for i := range j.operations {
		o := &j.operations[i]
		var total int64
		for m := range j.membersOf(o) {
			total += m.duration
		}
		top.insert(o, float64(total)/float64(o.memberCount))
	}
	for _, o := range top.items {
		var durations []int64
		for m := range j.membersOf(o) {
			durations = append(durations, m.duration)
		}
		slow, fast := j.findExtremes(o)
		rows = append(rows, Durations{Name: j.formatKey(o), Summary: stat.Summarize(durations), MinRank: slow.in.rank, MaxRank: fast.in.rank})
	}
	return rows
}

// listStepTimes completes the steps' Transmit and Wait, and returns the covered steps that have a breakdown.
func (j *job) listStepTimes() (rows []StepTime) {
	for i := range j.operations {
		slow, _ := j.findExtremes(&j.operations[i])
		for m := range j.membersOf(&j.operations[i]) {
			m.getStep().Transmit += time.Duration(slow.duration)
			m.getStep().Wait += time.Duration(m.duration - slow.duration)
		}
	}
	for _, r := range j.recordings {
		for i := range r.steps {
			if r.steps[i].covered && r.steps[i].timed {
				rows = append(rows, r.steps[i].StepTime)
			}
		}
	}
	return rows
}
