package aggregate

import (
	"cmp"
	"slices"

	"monitord/internal/model"
	"monitord/internal/profile"
)

// maxCorrGap is the largest difference between the correlation ids of two launches for which an unpaired
// device record's launch time is interpolated between them.
const maxCorrGap = 64

// pairLaunches matches the open device records with their launches by Corr, and sets issuedAt for every
// open record.
func (agg *Aggregator) pairLaunches() {
	agg.launches = agg.launches[:0]
	inOrder := true
	var newest int64
	for i := range agg.open {
		r, meta := &agg.open[i], &agg.metadata[i]
		*meta = recordMetadata{ordinal: meta.ordinal, issuedAt: r.Start}
		if r.Kind == profile.Launch && r.Corr != 0 {
			inOrder = inOrder && r.Corr >= newest
			newest = r.Corr
			agg.launches = append(agg.launches, int32(i))
		}
	}
	if len(agg.launches) == 0 {
		return
	}
	if !inOrder {
		slices.SortStableFunc(agg.launches, func(a, b int32) int { return cmp.Compare(agg.open[a].Corr, agg.open[b].Corr) })
	}
	index := 0
	for i := range agg.open {
		r, meta := &agg.open[i], &agg.metadata[i]
		if !r.Kind.OnDevice() || r.Corr == 0 {
			continue
		}
		index = agg.findLaunch(r.Corr, index)
		if index == len(agg.launches) {
			continue
		}
		launch, launchMetadata := &agg.open[agg.launches[index]], &agg.metadata[agg.launches[index]]
		switch {
		case launch.Corr == r.Corr:
			meta.issuedAt, meta.queuedAt, meta.paired, meta.hasLaunchTime = launch.Start, launch.End, true, true
			launchMetadata.paired, launchMetadata.target = true, int32(i)
		case index == 0:
			// The launch precedes the recording, so the record precedes the first recorded launch.
			meta.issuedAt = min(meta.issuedAt, launch.Start-1)
		default:
			// The launch record is lost. Use the time of the preceding launch.
			before := &agg.open[agg.launches[index-1]]
			if launch.Corr-before.Corr <= maxCorrGap && before.Start <= min(launch.Start, r.Start) {
				meta.issuedAt, meta.hasLaunchTime = before.Start+1, true
			}
		}
	}
}

// findLaunch returns the index in agg.launches of the first launch whose Corr is at least corr. Device
// records mostly follow launch order, so it checks the entries from hint first.
func (agg *Aggregator) findLaunch(corr int64, hint int) int {
	for index := hint; index < min(hint+4, len(agg.launches)); index++ {
		if agg.open[agg.launches[index]].Corr == corr {
			return index
		}
	}
	index, _ := slices.BinarySearchFunc(agg.launches, corr, func(i int32, corr int64) int {
		return cmp.Compare(agg.open[i].Corr, corr)
	})
	return index
}

// sortByIssueTime sorts record indexes by issue time. Records of one launch, such as a graph, are ordered
// by start time.
func sortByIssueTime(indexes []int32, records []profile.Record, metadata []recordMetadata) {
	slices.SortStableFunc(indexes, func(a, b int32) int {
		if metadata[a].issuedAt != metadata[b].issuedAt {
			return cmp.Compare(metadata[a].issuedAt, metadata[b].issuedAt)
		}
		return cmp.Compare(records[a].Start, records[b].Start)
	})
}

// stepLimits returns the times before which records belong to boundary or an earlier step: host for records with
// an issue time, and device for device records with no known launch.
func (agg *Aggregator) stepLimits(boundary *stepBoundary) (host, device int64) {
	if boundary.Source != model.Marked {
		return boundary.End, max(boundary.End, boundary.deviceEnd)
	}
	return boundary.End, max(boundary.End, agg.state.DeviceEnds[boundary.Number])
}

// usesDeviceTime reports whether r is assigned to a step by its device time instead of its launch.
func usesDeviceTime(r *profile.Record, meta *recordMetadata) bool {
	return r.Kind == profile.DeviceStep || r.Kind.OnDevice() && !meta.hasLaunchTime && r.Flags&profile.OnHost == 0
}
