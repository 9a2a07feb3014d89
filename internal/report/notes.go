package report

import (
	"fmt"
	"slices"

	"monitord/internal/profile"
)

var droppedDetailsNote = fmt.Sprintf(
	"The statistics of this job were dropped: only the latest %d finished jobs and the costliest %d keep them. "+
		"Run monitord analyze on its directory to compute them again.", latestDetailCount, costliestDetailCount)

func isLogFeed(feed profile.Feed) bool { return feed.Info().Payload == profile.LogEntries }

// feedNotes names the feed that a job's statistics come from, or explains why there are none.
func feedNotes(job *Job, feedCount int) []string {
	if job.Stats == nil && slices.ContainsFunc(job.Feeds, isLogFeed) {
		return []string{"No rank breakdown or communication statistics: a log does not show which rank is slow. " +
			"Start the job with monitord exec, or enable a profiler."}
	}
	if feedCount > 1 {
		return []string{fmt.Sprintf(
			"The statistics come from the %s feed only, so that nothing is counted twice. Alerts use every feed.",
			job.Stats.Feed)}
	}
	return []string{}
}

// notes lists the missing statistics, and how to collect their input.
func (s *Stats) notes() []string {
	var notes []string
	if s.WarmUp {
		notes = append(notes, "The means per rank and the heat map exclude warm-up steps.")
	}
	if !s.Mean.ComputeMs.Known() {
		notes = append(notes, "No compute or idle time, which distinguish host from device: the input has no kernels. "+
			"Record device kernels too.")
	}
	switch {
	case len(s.Ranks) == 1:
		notes = append(notes, "No comparison between ranks, and no waiting time: only one rank was seen. "+
			"Profile two or more.")
	case s.Feed.Info().PhasesOnly:
		notes = append(notes, "The probe times phases, and communication is the time blocked on other ranks. "+
			"For single kernels and collectives, run monitord profile.")
	case len(s.CommOps.ByType) == 0:
		notes = append(notes, "No communication statistics or waiting time: the input has no collectives. "+
			"Record communication too.")
	case !s.Mean.WaitMs.Known():
		notes = append(notes, "No waiting time: the ranks' collectives could not be matched. "+
			"Profile the same steps on every member of a group.")
	}
	hasSizes := len(s.Transports) > 0 ||
		slices.ContainsFunc(s.CommOps.ByType, func(op CommOp) bool { return op.Bytes.Known() })
	if len(s.CommOps.ByType) > 0 && !hasSizes {
		notes = append(notes, "No bytes or bandwidth: the input has no message sizes."+messageSizeHint(s.Feed.Info()))
	}
	return notes
}

// messageSizeHint returns the profiler option that records message sizes. Streaming feeds have none.
func messageSizeHint(feed profile.FeedInfo) string {
	switch {
	case feed.Streaming:
		return ""
	case feed.Ascend:
		return " Use profiler level 1."
	default:
		return " Pass record_shapes=True to torch.profiler."
	}
}
