package report

import (
	"cmp"
	"maps"
	"slices"

	"monitord/internal/join"
	"monitord/internal/model"
	"monitord/internal/profile"
)

// feedTotals accumulates one feed of a job. Feeds record the same work with different step counters, so
// their totals are never merged.
type feedTotals struct {
	Feed         profile.Feed         `cbor:"Feed"`
	Ranks        map[int]*rankTotals  `cbor:"Ranks"`
	Capabilities model.Capabilities   `cbor:"Shows"`
	Steps        int                  `cbor:"Steps"`
	WarmUp       bool                 `cbor:"WarmUp"`
	Heat         timeline[heatColumn] `cbor:"Heat"`
	// Incidents holds, by alert id and rank, the steps since the alert fired.
	Incidents map[string]map[int]*stepTotals `cbor:"Incidents"`
	// Transports is keyed by the transport's name.
	Transports map[string]transportTotals `cbor:"Transports,omitempty"`
}

func newFeedTotals(feed profile.Feed) *feedTotals {
	return &feedTotals{Feed: feed, Ranks: map[int]*rankTotals{}, Incidents: map[string]map[int]*stepTotals{}}
}

func (f *feedTotals) add(frame *join.Frame) {
	for i := range frame.Ranks {
		if rank := frame.Ranks[i].Rank; f.Ranks[rank] == nil {
			f.Ranks[rank] = &rankTotals{HeatIndex: len(f.Ranks)}
		}
	}
	column := heatColumn{First: frame.Step, Last: frame.Step, Steps: 1, Duration: frame.Duration}
	if !frame.Late {
		column.Heats = slices.Repeat([]Heat{unknownHeat}, len(f.Ranks))
	}
	peers := frame.PeerSelfTimes()
	hasCompleteStep := false
	for i := range frame.Ranks {
		r := &frame.Ranks[i]
		rank := f.Ranks[r.Rank]
		rank.Member = r.Member
		step := newStepTotals(r, peers[i])
		rank.add(&step, !r.Partial && !frame.WarmUp)
		rank.Ops.add(r.StepSummary, exactDurationBudget/len(f.Ranks))
		f.addLinks(r.Links)
		f.Capabilities |= r.Capabilities
		if !frame.Late && !r.Partial {
			rank.Stage = r.Stage
			hasCompleteStep = true
			// Compilation time varies so much between ranks that healthy ones would look slow.
			if !frame.WarmUp {
				column.Heats[rank.HeatIndex] = quantizeExcess(step.relativeExcess())
			}
		}
	}
	if hasCompleteStep {
		f.Steps++
		f.WarmUp = f.WarmUp || frame.WarmUp
		f.Heat.add(column)
	}
}

// addToIncident adds the latest step of ranks to the totals of the alert id. If onlyNew is set, it skips
// ranks that already have totals.
func (f *feedTotals) addToIncident(id string, ranks []int, onlyNew bool) {
	for _, rank := range ranks {
		if f.Ranks[rank] == nil || onlyNew && f.Incidents[id][rank] != nil {
			continue
		}
		if f.Incidents[id] == nil {
			f.Incidents[id] = map[int]*stepTotals{}
		}
		if f.Incidents[id][rank] == nil {
			f.Incidents[id][rank] = &stepTotals{}
		}
		f.Incidents[id][rank].merge(&f.Ranks[rank].Latest)
	}
}

// incidentMeans returns the mean steps of ranks during an alert.
func (f *feedTotals) incidentMeans(id string, ranks []int) []Rank {
	var rows []Rank
	for _, rank := range ranks {
		if totals := f.Incidents[id][rank]; totals != nil {
			rows = append(rows, f.Ranks[rank].toRank(totals))
		}
	}
	return rows
}

func (f *feedTotals) sortedRanks() []*rankTotals {
	return slices.SortedFunc(maps.Values(f.Ranks), func(a, b *rankTotals) int { return cmp.Compare(a.Rank, b.Rank) })
}

// compareFeedCoverage orders feeds by ascending rank count, compute capability, step count and priority.
func compareFeedCoverage(a, b *feedTotals) int {
	return cmp.Or(
		cmp.Compare(len(a.Ranks), len(b.Ranks)),
		cmp.Compare(a.Capabilities&model.HasCompute, b.Capabilities&model.HasCompute),
		cmp.Compare(a.Steps, b.Steps),
		profile.CompareFeeds(b.Feed, a.Feed),
	)
}
