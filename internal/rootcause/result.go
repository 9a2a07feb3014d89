package rootcause

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"monitord/internal/profile"
)

// Result holds the analyses of one job. A list is empty when the input lacks its data.
type Result struct {
	Job string
	// Notes lists the omitted input, with the reasons.
	Notes []string

	AllRanks, PerRank, TopOperations []Durations
	Groups                           []Group
	StepTimes                        []StepTime
	Gaps                             []Gap
	Bottlenecks                      []Bottleneck
	Kernels
	Cluster
}

// Group is a communicator and the ranks that were seen on it.
type Group struct {
	// Digits is the part of its id that operation names carry.
	Name, Digits string
	Ranks        []int
}

// StepTime is how one rank spent one step.
type StepTime struct {
	Rank                             int
	Step                             int64 // or profile.Unknown
	Duration, Compute, Comm, Overlap time.Duration
	Copies, ExposedCopies            time.Duration
	// Idle is the time without compute or communication within the step's work. It includes ExposedCopies.
	Idle time.Duration
	// Transmit sums each collective's shortest duration over the ranks, and Wait is the rest.
	Transmit, Wait time.Duration

	receiving, preparing time.Duration
}

// job is the recordings of one job's best feed, by rank.
type job struct {
	name       string
	options    *Options
	store      *recordStore
	recordings []*recording
	unused     []profile.Feed
	// declarations holds the declared groups by id, computed lazily.
	declarations map[string]profile.Group
	timelines    timelineCache
	*matching
}

// groupByJob keeps the first feed of each job by profile.CompareFeeds, since two feeds record the same work.
func (c *Collector) groupByJob() (jobs []*job) {
	all := slices.DeleteFunc(slices.Clone(c.all), func(r *recording) bool { return len(r.steps) == 0 })
	slices.SortFunc(all, func(a, b *recording) int {
		return cmp.Or(cmp.Compare(a.source.Job, b.source.Job),
			profile.CompareFeeds(a.source.Feed, b.source.Feed),
			cmp.Compare(a.rank, b.rank), cmp.Compare(a.steps[0].Step, b.steps[0].Step), cmp.Compare(a.source.Unit, b.source.Unit))
	})
	for _, r := range all {
		if len(jobs) == 0 || jobs[len(jobs)-1].name != r.source.Job {
			jobs = append(jobs, &job{name: r.source.Job, options: &c.options, store: &c.store})
		}
		switch j := jobs[len(jobs)-1]; {
		case len(j.recordings) == 0 || j.recordings[0].source.Feed == r.source.Feed:
			j.recordings = append(j.recordings, r)
		case !slices.Contains(j.unused, r.source.Feed):
			j.unused = append(j.unused, r.source.Feed)
		}
	}
	return jobs
}

// Results analyses each job, once all streams have ended. It returns an error
// with the valid values if no job has a step or rank of the options.
func (c *Collector) Results() ([]*Result, error) {
	jobs := c.groupByJob()
	if err := c.checkOptions(jobs); err != nil {
		return nil, err
	}
	results := make([]*Result, len(jobs))
	for i, j := range jobs {
		results[i] = j.analyze()
	}
	return results, c.store.getError()
}

func (c *Collector) checkOptions(jobs []*job) error {
	ranks, steps := map[int64]bool{}, map[int64]bool{}
	for _, j := range jobs {
		for _, r := range j.recordings {
			ranks[int64(r.rank)] = true
			for i := range r.steps {
				steps[r.steps[i].Step] = true
			}
		}
	}
	delete(steps, profile.Unknown)
	if id := c.options.StepID; id != AllSteps && !steps[id] {
		return fmt.Errorf("--step-id %d is not in the input; its numbered steps are: %s", id, formatRanges(steps))
	}
	if id := c.options.RankID; id != 0 && !ranks[int64(id)] {
		return fmt.Errorf("--rank-id %d is not in the input; its ranks are: %s", id, formatRanges(ranks))
	}
	for _, rank := range c.options.RankList {
		if !ranks[int64(rank)] {
			return fmt.Errorf("--rank-list has %d, which is not in the input; its ranks are: %s", rank, formatRanges(ranks))
		}
	}
	return nil
}

// formatRanges formats a set as in "0-3, 8".
func formatRanges(set map[int64]bool) string {
	var texts []string
	for _, first := range slices.Sorted(maps.Keys(set)) {
		if set[first-1] {
			continue
		}
		text, last := strconv.FormatInt(first, 10), first
		for set[last+1] {
			last++
		}
		if last > first {
			text += "-" + strconv.FormatInt(last, 10)
		}
		texts = append(texts, text)
	}
	return cmp.Or(strings.Join(texts, ", "), "none")
}

func (j *job) analyze() *Result {
	result := &Result{Job: j.name}
	for _, feed := range j.unused {
		result.Notes = append(result.Notes, fmt.Sprintf(
			"the tables come from the %s files; the %s files would count the same work twice", j.recordings[0].source.Feed, feed))
	}
	j.recordings = slices.DeleteFunc(j.recordings, func(r *recording) bool { return !j.options.coversRank(r.rank) })
	// These write disjoint fields of the recordings and of result.
	var concurrent sync.WaitGroup
	concurrent.Go(func() {
		result.Kernels = summarizeKernels(j.recordings)
		for _, ofRank := range splitByRank(j.recordings) {
			result.Gaps = append(result.Gaps, explainLongestGaps(j.store, ofRank)...)
		}
	})
	result.PerRank, result.AllRanks = summarizeCollectives(j.recordings)
	j.matching = match(j.recordings)
	result.TopOperations, result.StepTimes = j.listTopOperations(), j.listStepTimes()
	result.Cluster = j.buildCluster()
	result.Bottlenecks, j.timelines = j.listBottlenecks(), timelineCache{}
	concurrent.Wait()
	for _, g := range j.groups {
		result.Groups = append(result.Groups, Group{Name: cmp.Or(j.findDeclaredGroup(g.id).Name, g.name), Digits: g.digits(), Ranks: g.ranks})
	}
	slices.SortFunc(result.Groups, func(a, b Group) int { return cmp.Or(cmp.Compare(a.Digits, b.Digits), cmp.Compare(a.Name, b.Name)) })
	return result
}
