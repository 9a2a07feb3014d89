package report

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"time"
)

// A heat map has one row per rank up to maxRankRows ranks, then one per host up to maxHeatRows hosts, then
// several hosts per row.
const (
	maxRankRows = 64
	maxHeatRows = 160
	// unnamedHostRanks is the number of ranks per row when their host is unknown.
	unnamedHostRanks = 8
)

// Heat is Breakdown.Excess in thousandths.
type Heat int16

const unknownHeat Heat = math.MinInt16

func quantizeExcess(excess Value) Heat {
	if !excess.Known() {
		return unknownHeat
	}
	return Heat(min(max(math.Round(float64(excess)*1000), -1000), math.MaxInt16))
}

// Heats is one row of a heat map. In JSON an unknown value is null.
type Heats []Heat

// MarshalJSON implements json.Marshaler.
func (row Heats) MarshalJSON() ([]byte, error) {
	text := []byte{'['}
	for i, heat := range row {
		if i > 0 {
			text = append(text, ',')
		}
		if heat == unknownHeat {
			text = append(text, "null"...)
		} else {
			text = strconv.AppendInt(text, int64(heat), 10)
		}
	}
	return append(text, ']'), nil
}

// HeatMap holds self time relative to peers, by rank and step.
type HeatMap struct {
	Columns []StepTime `json:"columns"`
	// Rows covers all ranks. A row of several ranks holds their maximum at each step.
	Rows []HeatRow `json:"rows"`
	// Named has a row for each rank that an alert compares.
	Named []HeatRow `json:"named"`

	// columns and heatIndexes, which is keyed by rank, are the input of RankHeats.
	columns     []heatColumn
	heatIndexes map[int]int
}

// RankHeats returns the row of a single rank, or nil if m is nil or lacks the rank.
func (m *HeatMap) RankHeats(rank int) Heats {
	if m == nil {
		return nil
	}
	heatIndex, isKnown := m.heatIndexes[rank]
	if !isKnown {
		return nil
	}
	heats := make(Heats, len(m.columns))
	for i, column := range m.columns {
		heats[i] = column.at(heatIndex)
	}
	return heats
}

// StepTime is the job's mean step time over a span.
type StepTime struct {
	Span
	DurationMs Value `json:"duration_ms,omitzero"`
}

// HeatRow is one rank, or the ranks of one or more hosts.
type HeatRow struct {
	Label string `json:"label"`
	Ranks []int  `json:"ranks"`
	Heats Heats  `json:"heats"`
}

type heatColumn struct {
	Span
	Duration time.Duration `cbor:"Duration"`
	// Heats is indexed by rankTotals.HeatIndex. It has no entries for ranks first seen in later steps.
	Heats []Heat `cbor:"Heats"`
}

func (c heatColumn) at(heatIndex int) Heat {
	if heatIndex >= len(c.Heats) {
		return unknownHeat
	}
	return c.Heats[heatIndex]
}

func (c heatColumn) mergeNext(next heatColumn) heatColumn {
	both := heatColumn{
		Span:     c.extendTo(next.Span),
		Duration: (c.Duration + next.Duration) / 2,
		Heats:    make([]Heat, len(next.Heats)),
	}
	for heatIndex, b := range next.Heats {
		if a := c.at(heatIndex); a == unknownHeat || b == unknownHeat {
			both.Heats[heatIndex] = max(a, b)
		} else {
			both.Heats[heatIndex] = Heat((int(a) + int(b)) / 2)
		}
	}
	return both
}

// buildHeatMap returns nil if columns is empty. ranks must be sorted.
func buildHeatMap(columns []heatColumn, ranks, named []*rankTotals) *HeatMap {
	if len(columns) == 0 {
		return nil
	}
	m := &HeatMap{Named: []HeatRow{}, columns: slices.Clone(columns), heatIndexes: make(map[int]int, len(ranks))}
	for _, rank := range ranks {
		m.heatIndexes[rank.Rank] = rank.HeatIndex
	}
	for _, c := range columns {
		m.Columns = append(m.Columns, StepTime{c.Span, nanosToMillis(float64(c.Duration))})
	}
	for _, members := range groupRanksIntoRows(ranks) {
		m.Rows = append(m.Rows, buildHeatRow(columns, members))
	}
	for i := range named {
		m.Named = append(m.Named, buildHeatRow(columns, named[i:i+1]))
	}
	return m
}

func groupRanksIntoRows(ranks []*rankTotals) [][]*rankTotals {
	type rowKey struct {
		host  string
		block int
	}
	var hosts [][]*rankTotals
	index := make(map[rowKey]int)
	for _, rank := range ranks {
		key := rowKey{host: rank.Host}
		if len(ranks) <= maxRankRows {
			key.block = rank.Rank
		} else if rank.Host == "" {
			key.block = rank.Rank / unnamedHostRanks
		}
		if _, seen := index[key]; !seen {
			index[key] = len(hosts)
			hosts = append(hosts, nil)
		}
		hosts[index[key]] = append(hosts[index[key]], rank)
	}
	perRow := (len(hosts) + maxHeatRows - 1) / maxHeatRows
	var rows [][]*rankTotals
	for i, members := range hosts {
		if i%perRow == 0 {
			rows = append(rows, nil)
		}
		rows[i/perRow] = append(rows[i/perRow], members...)
	}
	return rows
}

func buildHeatRow(columns []heatColumn, members []*rankTotals) HeatRow {
	row := HeatRow{Label: formatRowLabel(members[0], members[len(members)-1]), Heats: make(Heats, len(columns))}
	for _, rank := range members {
		row.Ranks = append(row.Ranks, rank.Rank)
	}
	for i := range columns {
		row.Heats[i] = unknownHeat
		for _, rank := range members {
			row.Heats[i] = max(row.Heats[i], columns[i].at(rank.HeatIndex))
		}
	}
	return row
}

func formatRowLabel(first, last *rankTotals) string {
	switch {
	case first == last:
		return fmt.Sprintf("rank %d", first.Rank)
	case first.Host == "" || last.Host == "":
		return fmt.Sprintf("ranks %d–%d", first.Rank, last.Rank)
	case first.Host == last.Host:
		return first.Host
	}
	return first.Host + " – " + last.Host
}
