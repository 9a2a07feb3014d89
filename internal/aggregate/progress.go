package aggregate

import (
	"slices"

	"monitord/internal/model"
	"monitord/internal/profile"
)

// maxTemplateCollectives bounds the collectives in a launchTemplate.
const maxTemplateCollectives = 8192

// launchTemplate records which launches of a step are collectives, so that a launch with no device record
// can be classified.
type launchTemplate struct {
	LaunchCount int `cbor:"Launches"`
	// LaunchIndexes holds the collectives' indexes among the step's launches, and Groups the index of each
	// one's group in Names.
	LaunchIndexes []int32  `cbor:"Places"`
	Groups        []uint16 `cbor:"Groups"`
	Names         []string `cbor:"Names"`
	// Lossy is set once a step has had unpaired records.
	Lossy bool `cbor:"Lossy,omitempty"`
	// HasOptimizer is set if the first such step had a kernel that is recognisable as the optimizer's.
	HasOptimizer bool `cbor:"HasOptimizer,omitempty"`
	// Gap locates the point between two steps, where a checkpoint would be saved.
	Gap launchGap `cbor:"Gap,omitzero"`
}

// launchGap is a step's longest interval between two launches, in which the host synchronizes and loads a batch.
type launchGap struct {
	// Found is set if the interval is at least twice as long as any other.
	Found bool `cbor:"Found"`
	// Offset is the number of the step's launches before the interval, or zero if it spans the step boundary.
	Offset int `cbor:"Offset"`
	// After is the signature of the device record before the interval.
	After signature `cbor:"After"`
}

// findLaunchGap returns the launchGap of the step that closes at boundary.
func (agg *Aggregator) findLaunchGap(boundary *stepBoundary) (gap launchGap) {
	launches := agg.launches
	if end := slices.IndexFunc(launches, func(i int32) bool { return agg.open[i].Start >= boundary.End }); end >= 0 {
		launches = launches[:end]
	}
	var longest, secondLongest int64
	var before int32
	for index, i := range launches {
		next := (index + 1) % len(launches)
		length := agg.open[launches[next]].Start - agg.open[i].End
		if next == 0 {
			length += boundary.End - boundary.Start
		}
		secondLongest = max(secondLongest, min(length, longest))
		if length > longest {
			longest, before, gap.Offset = length, i, next
		}
	}
	if longest == 0 || longest < 2*secondLongest || !agg.metadata[before].paired {
		return launchGap{}
	}
	gap.Found, gap.After = true, agg.signatureOf(&agg.open[agg.metadata[before].target])
	return gap
}

// update rebuilds the template from the step that closes at boundary, unless it has lost records.
func (t *launchTemplate) update(agg *Aggregator, boundary *stepBoundary) {
	expected := &agg.state.Watermarks.Expected
	launches := expected.Counts[launchTrack]
	if launches == 0 || expected.Counts[commTrack] > maxTemplateCollectives {
		return
	}
	if expected.Unpaired > 0 || launches < expected.Counts[computeTrack]+expected.Counts[commTrack] {
		if !t.Lossy {
			t.Lossy, t.HasOptimizer = true, agg.hasOptimizerKernel()
		}
		if !t.Gap.Found && t.LaunchCount == 0 {
			t.Gap = agg.findLaunchGap(boundary)
		}
		return
	}
	t.LaunchCount, t.LaunchIndexes, t.Groups, t.Names = 0, t.LaunchIndexes[:0], t.Groups[:0], t.Names[:0]
	t.Gap = agg.findLaunchGap(boundary)
	for _, i := range agg.launches {
		if agg.open[i].Start >= boundary.End {
			continue
		}
		if r := &agg.open[agg.metadata[i].target]; r.Kind == profile.Comm {
			group := agg.stream.Names.Text(r.Group)
			index := slices.Index(t.Names, group)
			if index < 0 {
				index, t.Names = len(t.Names), append(t.Names, group)
			}
			t.LaunchIndexes, t.Groups = append(t.LaunchIndexes, int32(t.LaunchCount)), append(t.Groups, uint16(index))
		}
		t.LaunchCount++
	}
}

func (agg *Aggregator) hasOptimizerKernel() bool {
	return slices.ContainsFunc(agg.open, func(r profile.Record) bool {
		kernel := agg.signatureOf(&r)
		return r.Kind == profile.Compute && kernel.isOncePerStep(true)
	})
}

// groupAt returns the group of the collective at index among the open launches.
func (t *launchTemplate) groupAt(index int) (group string, isComm bool) {
	if t.LaunchCount == 0 {
		return "", false
	}
	position, found := slices.BinarySearch(t.LaunchIndexes, int32(index%t.LaunchCount))
	if !found {
		return "", false
	}
	return t.Names[t.Groups[position]], true
}

// Progress describes the open records.
func (agg *Aggregator) Progress() model.Progress {
	s := &agg.state
	p := model.Progress{Records: s.RecordCount, Time: s.EventClock.Now, Step: profile.Unknown, Finished: agg.stream.Finished}
	if s.ClosedCount > 0 && s.LastClosed.Source == model.Marked {
		p.Step = s.LastClosed.Number + 1
	}
	p.SeesLaunches = s.Watermarks.LatestEnd[launchTrack] != 0 && s.Watermarks.LatestEnd[commTrack] != 0
	agg.pairLaunches()
	matchesTemplate := agg.findOutstanding(&p)
	p.BetweenSteps = agg.isBetweenSteps(&p, matchesTemplate) && !agg.hasLoadedSinceLaunch()
	return p
}

// findOutstanding counts the launches whose device records are pending. A kernel that precedes finished
// work is a lost record. A collective is pending unless a later one of its group has finished. It reports
// whether the open launches match the template.
func (agg *Aggregator) findOutstanding(p *model.Progress) (matchesTemplate bool) {
	t := &agg.state.Template
	// The launch indexes of the last finished record, collective, and collective of each group.
	finished, finishedComm, finishedIn := -1, -1, make(map[string]int)
	for index, i := range agg.launches {
		if !agg.metadata[i].paired {
			continue
		}
		finished = index
		if r := &agg.open[agg.metadata[i].target]; r.Kind == profile.Comm {
			finishedComm, finishedIn[agg.stream.Names.Text(r.Group)] = index, index
		}
	}
	lost := false
	for i := range agg.open {
		lost = lost || agg.open[i].Kind.OnDevice() && !agg.metadata[i].paired
	}
	// If a launch is lost, the indexes no longer match the template.
	matchesTemplate = t.LaunchCount > 0 && !lost
	p.Lossy = t.Lossy || lost
	for index, i := range agg.launches {
		if agg.metadata[i].paired {
			continue
		}
		group, isComm := t.groupAt(index)
		lastFinished := finishedComm
		if matchesTemplate && isComm {
			lastFinished = finishedIn[group]
		} else if matchesTemplate {
			lastFinished = finished
		}
		if index < lastFinished {
			p.Lossy = true
			continue
		}
		p.Outstanding++
		if index < finished {
			p.Overtaken++
		}
		// In a lossy stream, the first outstanding launch can be a kernel whose record was dropped.
		if matchesTemplate && (p.Outstanding == 1 || p.Outstanding == 2 && p.Lossy && p.AtKernel) {
			p.AtComm, p.AtKernel, p.Awaited = isComm, !isComm, group
		}
	}
	return matchesTemplate
}

// hasLoadedSinceLaunch reports whether the host has fetched a batch since its last launch.
func (agg *Aggregator) hasLoadedSinceLaunch() bool {
	return slices.ContainsFunc(agg.open, func(r profile.Record) bool {
		return r.Kind == profile.Range && r.Start >= agg.state.Watermarks.LatestEnd[launchTrack] &&
			agg.summarizer.lookupLabel(r.Name).cause == causeLoader
	})
}

// isBetweenSteps reports whether the rank may have stopped between two steps. It returns true if that is unknown.
func (agg *Aggregator) isBetweenSteps(p *model.Progress, matchesTemplate bool) bool {
	t, hasMarkers := &agg.state.Template, agg.state.HasMarkers
	if matchesTemplate && t.isAtStepBoundary(len(agg.launches), hasMarkers) {
		return true
	}
	if matchesTemplate && hasMarkers && !p.Lossy {
		return false
	}
	// The launch count is unreliable, so the last finished record decides.
	var last *profile.Record
	for i := range agg.open {
		r := &agg.open[i]
		if (r.Kind == profile.Compute || r.Kind == profile.Comm) && (last == nil || r.End >= last.End) {
			last = r
		}
	}
	if last == nil || !matchesTemplate && p.Outstanding > p.Overtaken {
		return true
	}
	lastSignature := agg.signatureOf(last)
	return lastSignature.isOncePerStep(true) || t.Gap.Found && lastSignature == t.Gap.After ||
		!t.Gap.Found && !t.HasOptimizer && !matchesTemplate
}

// isAtStepBoundary reports whether launchCount open launches end between a step boundary and the Gap after it.
// If there is no Gap, an inferred boundary is assumed to precede the true one by up to 10% of a step.
func (t *launchTemplate) isAtStepBoundary(launchCount int, hasMarkers bool) bool {
	offset := launchCount % t.LaunchCount
	if t.Gap.Found {
		return offset == 0 || offset == t.Gap.Offset || offset < t.Gap.Offset && 4*t.Gap.Offset <= t.LaunchCount
	}
	return offset == 0 || !hasMarkers && 10*offset <= t.LaunchCount
}
