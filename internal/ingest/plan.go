package ingest

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"monitord/internal/model"
	"monitord/watch"
)

// feed holds the tailed streams of one job and feed.
type feed struct {
	pacer
	streams []*stream
}

// plan holds finished output in the order of reading.
type plan struct {
	Result
	announcements []model.Message
	units         []*unit
	feeds         []*feed
}

// buildPlan groups the files of listing into units and streams, and assigns them to jobs.
func (r *reader) buildPlan(listing watch.Listing) *plan {
	// Ages then depend only on the files, and are positive.
	r.referenceTime = newestModTime(listing.Files).Add(time.Second)
	p := new(plan)
	for _, pathErr := range listing.Errors {
		p.Problems = append(p.Problems, newUnreadableProblem(pathErr.Path, pathErr.Err))
	}
	streams, units := r.groupFiles(p, listing.Files)
	p.addUnits(units)
	byJob := map[string][]*stream{}
	for _, s := range streams {
		byJob[s.job] = append(byJob[s.job], s)
	}
	for _, jobStreams := range byJob {
		r.prepareBacklog(jobStreams)
	}
	p.addStreams(streams)
	return p
}

// groupFiles returns the streams and units of files, and counts the files in p.
func (r *reader) groupFiles(p *plan, files []watch.File) (streams []*stream, units []*unit) {
	matches, numberedLogs := make([]formatMatch, len(files)), newNumberedLogResolver(func(string) bool { return false })
	for i, file := range files {
		matches[i], _ = r.matchFormat(file.Path, 0)
		numberedLogs.observeFile(file.Path, matches[i], true)
		r.observeFile(file, matches[i])
	}
	streamsByName, unitsByName, jobs := map[string]*stream{}, map[string]*unit{}, map[string]bool{}
	for i, file := range files {
		match := matches[i]
		match.Unit = numberedLogs.resolveUnit(file.Path, match)
		if streamsByName[match.Unit] == nil && unitsByName[match.Unit] == nil {
			identity := r.identifySource(file, match, true)
			if len(streams) >= maxStreams || len(jobs) >= maxJobs && !jobs[identity.job] {
				p.Problems = append(p.Problems, newLimitProblem(file.Path))
				break
			}
			jobs[identity.job] = true
			if r.isTailed(match) {
				streamsByName[match.Unit] = r.newStream(identity)
				streams = append(streams, streamsByName[match.Unit])
			} else {
				unitsByName[match.Unit] = &unit{sourceIdentity: identity, sortKey: windowSortKey(match.Unit)}
			}
		}
		p.Files++
		p.Bytes += file.Size
		if u := unitsByName[match.Unit]; u != nil {
			u.addFile(file, match)
		} else {
			streamsByName[match.Unit].applyChange(watch.Change{File: file})
		}
	}
	return streams, slices.Collect(maps.Values(unitsByName))
}

func (p *plan) addUnits(units []*unit) {
	slices.SortFunc(units, func(a, b *unit) int {
		return cmp.Or(cmp.Compare(a.job, b.job), cmp.Compare(a.sortKey, b.sortKey), cmp.Compare(a.Unit, b.Unit))
	})
	p.units = units
	announced := map[rankKey]bool{}
	for _, u := range units {
		if !announced[u.rankKey()] {
			announced[u.rankKey()] = true
			p.announcements = append(p.announcements, u.announcement(false)...)
		}
	}
}

func (p *plan) addStreams(streams []*stream) {
	slices.SortFunc(streams, func(a, b *stream) int {
		return cmp.Or(cmp.Compare(a.job, b.job), cmp.Compare(a.Feed, b.Feed), cmp.Compare(a.Rank, b.Rank), cmp.Compare(a.Unit, b.Unit))
	})
	for i, s := range streams {
		if i == 0 || streams[i-1].job != s.job || streams[i-1].Feed != s.Feed {
			p.feeds = append(p.feeds, new(feed))
		}
		last := p.feeds[len(p.feeds)-1]
		last.streams = append(last.streams, s)
		p.announcements = append(p.announcements, s.announcement(false)...)
	}
}

// planReread finds the files of sources that were read before, and keeps their job names.
func (r *reader) planReread(ctx context.Context, sources []model.Source) (*plan, error) {
	jobsByUnit, scannedPaths := map[string]string{}, map[string]bool{}
	var found watch.Listing
	for _, source := range sources {
		jobsByUnit[source.Unit] = source.Job
	}
	for _, source := range sources {
		path := source.Unit
		if _, err := os.Lstat(path); err != nil {
			path = filepath.Dir(path) // The unit names a set of rotated files.
		}
		if scannedPaths[path] {
			continue
		}
		scannedPaths[path] = true
		listing, err := r.tree.ScanUnder(ctx, path)
		if err != nil {
			return nil, err
		}
		found.Files = append(found.Files, slices.DeleteFunc(listing.Files, func(file watch.File) bool {
			match, _ := r.matchFormat(file.Path, 0)
			return jobsByUnit[match.Unit] == "" || r.isTailed(match) && file.ModTime.Before(r.Since)
		})...)
	}
	if len(found.Files) == 0 && len(sources) > 0 {
		return nil, fmt.Errorf("%s: no longer exists", sources[0].Unit)
	}
	p := r.buildPlan(found)
	for _, u := range p.units {
		u.job = jobsByUnit[u.Unit]
	}
	for _, f := range p.feeds {
		for _, s := range f.streams {
			s.job, s.singleHostJob = jobsByUnit[s.Unit], ""
		}
	}
	return p, nil
}
