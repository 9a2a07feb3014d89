package advisor

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"monitord/internal/profile"
)

// maxChanges bounds each list of a Comparison.
const maxChanges = 15

// Comparison compares a run with an earlier one. Times are means per rank and
// step; ExpectedMs is the baseline's. Each list has the largest change first, and is never nil.
type Comparison struct {
	// BaselineJob is the job compared with.
	BaselineJob   string   `json:"baseline_job"`
	Step          Change   `json:"step"`
	Breakdown     []Change `json:"breakdown"`
	Kernels       []Change `json:"kernels"`
	HostOperators []Change `json:"host_operators"`
	Collectives   []Change `json:"collectives"`
}

// ErrNoProfile means that one of the runs has no profiled step, as when it has only logs.
var ErrNoProfile = errors.New("no complete profiled step to compare")

// Compare compares a job with the baseline's job of the same name, or its only job.
func (a *Advisor) Compare(job string, baseline *Advisor) (*Comparison, error) {
	earlier, names := job, slices.Sorted(maps.Keys(baseline.jobs))
	switch {
	case len(names) == 0 || a.jobs[job] == nil:
		return nil, ErrNoProfile
	case len(names) == 1:
		earlier = names[0]
	case baseline.jobs[job] == nil:
		return nil, fmt.Errorf("the baseline holds several jobs (%s) and none named %s: give one job's directory", strings.Join(names, ", "), job)
	}
	feeds := a.listFeeds(job)
	shared := slices.IndexFunc(feeds, func(feed profile.Feed) bool {
		return baseline.jobs[earlier][feed] != nil
	})
	current, previous := a.findRun(job, 0), baseline.findRun(earlier, 0)
	if shared >= 0 {
		current, previous = a.jobs[job][feeds[shared]], baseline.jobs[earlier][feeds[shared]]
	}
	if current == nil || previous == nil {
		return nil, ErrNoProfile
	}
	return compare(current, previous, earlier), nil
}

func compare(current, previous *run, baselineJob string) *Comparison {
	both := current.has & previous.has
	currentRanks, previousRanks := current.sortedRanks(both&kernelData), previous.sortedRanks(both&kernelData)
	largest := func(l list, required dataSet) []Change {
		if both&required == 0 || (l == kernels && (len(current.names[l].names) == 0 || len(previous.names[l].names) == 0)) {
			return []Change{}
		}
		all := diffTimes(current.meanTimes(l, currentRanks...), previous.meanTimes(l, previousRanks...))
		return all[:min(len(all), maxChanges)]
	}
	return &Comparison{
		BaselineJob: baselineJob,
		Step:        newChange("step", current.meanStepTime(), previous.meanStepTime()),
		Breakdown:   diffTimes(meanBreakdown(currentRanks, both), meanBreakdown(previousRanks, both)),
		Kernels:     largest(kernels, kernelData), HostOperators: largest(hostOperators, kernelData), Collectives: largest(collectives, collectiveData),
	}
}

func meanBreakdown(ranks []*rankSums, has dataSet) map[string]float64 {
	parts := map[string]measure{"wait": waitTime}
	if has&kernelData != 0 {
		maps.Copy(parts, map[string]measure{"compute": computeTime, "comm_exposed": exposedCommTime, "overlap": overlapTime, "idle": idleTime})
	}
	means := make(map[string]float64)
	for name, m := range parts {
		_, _, means[name] = findExtremes(ranks, m, nil)
	}
	return means
}

// diffTimes pairs two sets of times by name, the largest change first.
func diffTimes(actual, expected map[string]float64) []Change {
	all := []Change{}
	for name, time := range actual {
		all = append(all, newChange(name, time, expected[name]))
	}
	for name, time := range expected {
		if _, paired := actual[name]; !paired {
			all = append(all, newChange(name, 0, time))
		}
	}
	slices.SortFunc(all, func(a, b Change) int {
		return cmp.Or(cmp.Compare(math.Abs(b.ChangeMs), math.Abs(a.ChangeMs)), cmp.Compare(a.Name, b.Name))
	})
	return all
}
