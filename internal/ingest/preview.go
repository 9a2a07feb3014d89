package ingest

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"monitord/internal/profile"
	"monitord/watch"
)

// JobPreview describes the files of one job.
type JobPreview struct {
	Job   string
	Files int
	Bytes int64
	// Feeds omits those of logs without training output. It is empty if the job has no other files.
	Feeds []profile.Feed
	// Ranks lists those that the paths state. The data may state more.
	Ranks []int
	// SchedulerIDs lists those that the paths state.
	SchedulerIDs []string
	// UnrecognizedLogs lists the logs that are not empty and have no recognised step line, unless another log has one.
	UnrecognizedLogs []string
}

// Preview lists the jobs that would be read, and the paths that cannot be. It reads only logs, up to their first step.
func Preview(ctx context.Context, o Options) ([]JobPreview, []profile.InputError, error) {
	r, err := newReader(o)
	if err != nil {
		return nil, nil, err
	}
	listing, err := r.tree.Scan(ctx, r.tree.Roots()...)
	if err != nil {
		return nil, nil, err
	}
	p := r.buildPlan(listing)
	builder := previewBuilder{tree: r.tree, jobs: map[string]*JobPreview{}, problems: p.Problems}
	for _, u := range p.units {
		preview, _ := builder.addFiles(&u.sourceIdentity, u.files)
		preview.Feeds = insertSorted(preview.Feeds, u.Feed)
	}
	hasLoggedSteps := map[string]bool{}
	for _, f := range p.feeds {
		for _, s := range f.streams {
			preview, isReadable := builder.addFiles(&s.sourceIdentity, s.follower.Files())
			switch {
			case ctx.Err() != nil:
				return nil, nil, ctx.Err()
			case !s.isLog():
				preview.Feeds = insertSorted(preview.Feeds, s.Feed)
			case hasLoggedSteps[s.job] && slices.Contains(preview.Feeds, s.Feed), !isReadable, s.unreadBytes() == 0:
			case s.scanExtent(false).Logged.HasSteps:
				hasLoggedSteps[s.job], preview.UnrecognizedLogs = true, nil
				preview.Feeds = insertSorted(preview.Feeds, s.Feed)
			case !hasLoggedSteps[s.job]:
				preview.UnrecognizedLogs = append(preview.UnrecognizedLogs, s.Unit)
			}
		}
	}
	var previews []JobPreview
	for _, name := range slices.Sorted(maps.Keys(builder.jobs)) {
		previews = append(previews, *builder.jobs[name])
	}
	return previews, builder.problems, nil
}

type previewBuilder struct {
	tree     *watch.Tree
	jobs     map[string]*JobPreview
	problems []profile.InputError
}

// addFiles adds the files of one source to the preview of its job, and reports whether all can be opened.
func (b *previewBuilder) addFiles(identity *sourceIdentity, files []watch.File) (preview *JobPreview, isReadable bool) {
	preview = b.jobs[identity.job]
	if preview == nil {
		preview = &JobPreview{Job: identity.job}
		b.jobs[identity.job] = preview
	}
	if identity.Rank != profile.Unknown {
		preview.Ranks = insertSorted(preview.Ranks, identity.Rank)
	}
	if identity.schedulerID != "" {
		preview.SchedulerIDs = insertSorted(preview.SchedulerIDs, identity.schedulerID)
	}
	isReadable = true
	for _, file := range files {
		preview.Files++
		preview.Bytes += file.Size
		if err := b.tree.CheckReadable(file.Path); err != nil {
			b.problems, isReadable = append(b.problems, newUnreadableProblem(file.Path, err)), false
		}
	}
	return preview, isReadable
}

func insertSorted[T cmp.Ordered](set []T, value T) []T {
	if index, found := slices.BinarySearch(set, value); !found {
		return slices.Insert(set, index, value)
	}
	return set
}
