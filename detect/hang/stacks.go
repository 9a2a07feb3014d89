package hang

import (
	"cmp"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"monitord/detect"
	"monitord/internal/alert"
)

const (
	// An alert holds at most maxStacks distinct stacks, and its summary names maxStackLocations locations.
	maxStacks         = 16
	maxStackLocations = 4
)

// addStacks adds the ranks' distinct stacks to f: those of the faulty ranks first, then the rarest.
func (s *stallSnapshot) addStacks(f *finding) {
	var stacks []alert.Stack
	indexes := make(map[string]int)
	for _, rank := range slices.Sorted(maps.Keys(s.reports)) {
		stall := &s.reports[rank].Stall
		if len(stall.Stack) == 0 {
			continue
		}
		key := fmt.Sprint(stall.Collective, stall.Stack)
		index, isKnown := indexes[key]
		if !isKnown {
			index, indexes[key] = len(stacks), len(stacks)
			stack := alert.Stack{Collective: stall.Collective}
			for _, frame := range stall.Stack {
				stack.Frames = append(stack.Frames, alert.StackFrame(frame))
			}
			stacks = append(stacks, stack)
		}
		stacks[index].Ranks = append(stacks[index].Ranks, rank)
	}
	if len(stacks) == 0 {
		return
	}
	faultyRanks := detect.ListRanks(f.faulty)
	getPriority := func(stack alert.Stack) int {
		if slices.ContainsFunc(faultyRanks, func(rank int) bool { return slices.Contains(stack.Ranks, rank) }) {
			return 0
		}
		return len(stack.Ranks)
	}
	slices.SortStableFunc(stacks, func(a, b alert.Stack) int { return cmp.Compare(getPriority(a), getPriority(b)) })
	f.sentences = append(f.sentences, describeStacks(stacks))
	f.evidence.Stacks = stacks[:min(len(stacks), maxStacks)]
}

// describeStacks returns a sentence such as "1 rank in read_shard (data.py:88), 63 in all_gather."
func describeStacks(stacks []alert.Stack) string {
	var locations []string
	rankCounts := make(map[string]int)
	for _, stack := range stacks {
		frame := stack.Frames[0]
		location := cmp.Or(stack.Collective, fmt.Sprintf("%s (%s:%d)", frame.Function, path.Base(frame.File), frame.Line))
		if rankCounts[location] == 0 {
			locations = append(locations, location)
		}
		rankCounts[location] += len(stack.Ranks)
	}
	parts := []string{alert.FormatCount(rankCounts[locations[0]], "rank") + " in " + locations[0]}
	otherCount := 0
	for index, location := range locations[1:] {
		if index+1 < maxStackLocations {
			parts = append(parts, fmt.Sprintf("%d in %s", rankCounts[location], location))
		} else {
			otherCount += rankCounts[location]
		}
	}
	if otherCount > 0 {
		parts = append(parts, fmt.Sprintf("%d elsewhere", otherCount))
	}
	return strings.Join(parts, ", ") + "."
}
