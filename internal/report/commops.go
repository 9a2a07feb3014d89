package report

import (
	"cmp"
	"slices"

	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/internal/sketch"
)

const (
	// exactDurationBudget is the number of durations per feed, over all ranks, up to which
	// quartiles are exact. Each type and group may store at least minExactDurations.
	exactDurationBudget, minExactDurations = 1 << 17, 48
	// maxRankOps limits the distinct pairs of type and group per rank.
	// Further groups are counted as profile.Overflow.
	maxRankOps = 64
)

// CommOps describes the durations of communication operations, waiting included.
type CommOps struct {
	// ByType has a row for each type of operation, sorted by descending total duration.
	ByType []CommOp `json:"by_type"`
	// ByRank splits those by rank, in the order of the ranks.
	ByRank []CommOp `json:"by_rank"`
	// ByGroup splits them by communicator, sorted by descending total duration.
	ByGroup []CommOp `json:"by_group"`
}

// CommOp describes a set of operations of one type. Each member of a collective counts once.
type CommOp struct {
	Op    string `json:"op"`
	Rank  *int   `json:"rank,omitempty"`
	Group string `json:"group,omitempty"`

	Count    int64 `json:"count"`
	MeanMs   Value `json:"mean_ms,omitzero"`
	StdMs    Value `json:"std_ms,omitzero"`
	MinMs    Value `json:"min_ms,omitzero"`
	Q1Ms     Value `json:"q1_ms,omitzero"`
	MedianMs Value `json:"median_ms,omitzero"`
	Q3Ms     Value `json:"q3_ms,omitzero"`
	MaxMs    Value `json:"max_ms,omitzero"`
	SumMs    Value `json:"sum_ms,omitzero"`
	Bytes    Value `json:"bytes,omitzero"`
	// Bandwidth is bytes over duration, for the operations whose size is known.
	Bandwidth Value `json:"bandwidth_gb_s,omitzero"`
	// Estimated is set when the quartiles come from a histogram. All else is exact.
	Estimated bool `json:"quartiles_estimated"`
}

type opKey struct {
	Op    profile.Op `cbor:"Op"`
	Group string     `cbor:"Group"`
}

// opTotals accumulates the operations of one type on one group.
type opTotals struct {
	_      struct{} `cbor:",toarray"`
	Key    opKey
	Sketch sketch.DurationSketch
}

// rankOps holds one rank's totals, for each type and group.
type rankOps []*opTotals

// add records a step's collectives. share is the rank's part of exactDurationBudget.
func (ops *rankOps) add(summary *model.StepSummary, share int) {
	// A direct-mapped cache avoids most group name comparisons.
	var recent [32]struct {
		totals *opTotals
		group  uint16
	}
	var exact int
	for i := range summary.Collectives {
		c := &summary.Collectives[i]
		slot := &recent[(int(c.Group)*5+int(c.Op))%len(recent)]
		if slot.totals == nil || slot.group != c.Group || slot.totals.Key.Op != c.Op {
			var group string
			if int(c.Group) < len(summary.Groups) {
				group = summary.Groups[c.Group].Name
			}
			slot.totals, slot.group = ops.find(opKey{c.Op, group}), c.Group
			exact = max(share/len(*ops), minExactDurations)
		}
		slot.totals.Sketch.Add(c.Duration, c.Bytes, exact)
	}
}

func (ops *rankOps) find(key opKey) *opTotals {
	for _, t := range *ops {
		if t.Key == key {
			return t
		}
	}
	if len(*ops) >= maxRankOps && key.Group != profile.Overflow {
		return ops.find(opKey{key.Op, profile.Overflow})
	}
	t := &opTotals{Key: key}
	*ops = append(*ops, t)
	return t
}

func (ops rankOps) clone() rankOps {
	clones := make(rankOps, len(ops))
	for i, t := range ops {
		clones[i] = &opTotals{Key: t.Key, Sketch: t.Sketch.Clone()}
	}
	return clones
}

// opTable collects the sketches that are merged into each row.
type opTable map[opKey][]*sketch.DurationSketch

func (table opTable) add(group string, t *opTotals) {
	key := opKey{t.Key.Op, group}
	table[key] = append(table[key], &t.Sketch)
}

// rows returns the table sorted by descending total duration.
func (table opTable) rows(rank *int) []CommOp {
	rows := make([]CommOp, 0, len(table))
	for key, sketches := range table {
		s := sketch.Summarize(sketches...)
		row := CommOp{
			Op:     key.Op.String(),
			Rank:   rank,
			Group:  key.Group,
			Count:  int64(s.Count),
			MeanMs: nanosToMillis(s.Mean),
			StdMs:  nanosToMillis(s.Std),
			MinMs: nanosToMillis(
				s.Min,
			),
			Q1Ms:      nanosToMillis(s.Q1),
			MedianMs:  nanosToMillis(s.Median),
			Q3Ms:      nanosToMillis(s.Q3),
			MaxMs:     nanosToMillis(s.Max),
			SumMs:     nanosToMillis(s.Sum),
			Bytes:     unknown,
			Bandwidth: Value(s.Bytes / s.SizedTime),
			Estimated: s.Estimated,
		}
		if s.Bytes > 0 {
			row.Bytes = Value(s.Bytes)
		}
		rows = append(rows, row)
	}
	slices.SortFunc(rows, func(a, b CommOp) int {
		return cmp.Or(cmp.Compare(b.SumMs, a.SumMs), cmp.Compare(a.Op, b.Op), cmp.Compare(a.Group, b.Group))
	})
	return rows
}

// buildCommOps builds the three tables. ops[i] belongs to ranks[i]; ranks is sorted.
func buildCommOps(ranks []Rank, ops []rankOps) CommOps {
	byRank := []CommOp{}
	byType, byGroup, ofRank := opTable{}, opTable{}, opTable{}
	for i := range ranks {
		clear(ofRank)
		for _, t := range ops[i] {
			byType.add("", t)
			ofRank.add("", t)
			if t.Key.Group != "" {
				byGroup.add(t.Key.Group, t)
			}
		}
		byRank = append(byRank, ofRank.rows(&ranks[i].Rank)...)
	}
	return CommOps{ByType: byType.rows(nil), ByRank: byRank, ByGroup: byGroup.rows(nil)}
}
