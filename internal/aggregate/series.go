package aggregate

import (
	"cmp"
	"slices"
	"time"

	"monitord/internal/model"
	"monitord/internal/profile"
)

const (
	// maxSeries bounds the tracked pairs of group and operation.
	maxSeries = 1024
	// maxCollectivesPerStep bounds the length of series.Durations.
	maxCollectivesPerStep = 4096
	// A series' rate is estimated from its last rateWindowSteps steps, unless the last stableRateSteps are
	// equal.
	rateWindowSteps = 32
	stableRateSteps = 5
	// maxImputedSteps is the number of steps in a row for which a position's duration is imputed. A position
	// that stays empty for longer holds no collective any more.
	maxImputedSteps = 3
)

// series is the sequence of numbered collectives of one type on one group. It imputes a lost collective
// with the latest duration at the same position in the step.
type series struct {
	Group string     `cbor:"Group"`
	Op    profile.Op `cbor:"Op"`
	// MaxSeq is the highest sequence number received, StepEndSeq the one that ended the last step, and
	// LastRecordSeq that of the last record received in that step.
	MaxSeq        int64 `cbor:"Newest"`
	StepEndSeq    int64 `cbor:"End"`
	LastRecordSeq int64 `cbor:"Taken"`
	Started       bool  `cbor:"Started"`
	// Rates holds the increase of the sequence number in each recent step.
	Rates []int64 `cbor:"Rates"`
	// Durations holds the latest duration at each position in the step, over Age
	// steps. Some positions stay empty: small messages may not be recorded.
	Durations []time.Duration `cbor:"Durations"`
	Age       int             `cbor:"Age"`
	// ImputedSteps holds, for each position, the number of steps since its duration was recorded.
	ImputedSteps []int `cbor:"ImputedSteps,omitempty"`

	// recordCount, total and isOversized describe the step last passed to consumeStep.
	recordCount int
	total       time.Duration
	isOversized bool
}

// findSeries returns the index of r's series, which it adds if necessary, or -1 at maxSeries.
func (agg *Aggregator) findSeries(r *profile.Record) int {
	c, group := agg.state.SequenceSegmenter, agg.stream.Names.Text(r.Group)
	op := r.Op
	if op.PointToPoint() {
		op = profile.SendRecv // sends and receives share their numbers
	}
	for index := range c.Series {
		if c.Series[index].Op == op && c.Series[index].Group == group {
			return index
		}
	}
	if len(c.Series) == maxSeries {
		return -1
	}
	c.Series = append(c.Series, series{Group: group, Op: op})
	return len(c.Series) - 1
}

// groupBySeries returns each series' records sorted by Seq. They are valid until the next call.
func (agg *Aggregator) groupBySeries(records []profile.Record) [][]profile.Record {
	for index := range agg.seriesRecords {
		agg.seriesRecords[index] = agg.seriesRecords[index][:0]
	}
	index := -1
	for i := range records {
		r := &records[i]
		if i == 0 || r.Group != records[i-1].Group || r.Op != records[i-1].Op {
			index = agg.findSeries(r)
		}
		for len(agg.seriesRecords) < len(agg.state.SequenceSegmenter.Series) {
			agg.seriesRecords = append(agg.seriesRecords, nil)
		}
		if index >= 0 {
			agg.seriesRecords[index] = append(agg.seriesRecords[index], *r)
		}
	}
	for _, of := range agg.seriesRecords {
		slices.SortStableFunc(of, func(a, b profile.Record) int { return cmp.Compare(a.Seq, b.Seq) })
	}
	return slices.Clone(agg.seriesRecords)
}

// restart resynchronizes the series from records that end a step but whose positions are unknown.
func (s *series) restart(records []profile.Record) {
	s.Started = len(records) > 0
	if s.Started {
		s.MaxSeq = records[len(records)-1].Seq
		s.StepEndSeq = s.MaxSeq
	}
}

// updateRate updates Rates from records, which cover the given number of steps.
func (s *series) updateRate(records []profile.Record, steps int64) {
	if len(records) == 0 {
		s.Rates = append(s.Rates[max(0, len(s.Rates)+1-rateWindowSteps):], 0)
		return
	}
	if !s.Started {
		s.Started, s.MaxSeq, s.StepEndSeq = true, records[0].Seq-1, records[0].Seq-1
	}
	newest := records[len(records)-1].Seq
	s.Rates = append(s.Rates[max(0, len(s.Rates)+1-rateWindowSteps):], (newest-s.MaxSeq+steps/2)/steps)
	s.MaxSeq = newest
	if rate := s.estimateRate(); rate != int64(len(s.Durations)) && rate >= 0 && rate <= maxCollectivesPerStep {
		s.Durations, s.Age = make([]time.Duration, rate), 0
	}
}

// estimateRate returns the number of collectives per step. If a step's last records are lost, its increase
// is lower and the next step's is higher, so unstable rates are averaged.
func (s *series) estimateRate() int64 {
	recent := slices.Sorted(slices.Values(s.Rates[max(0, len(s.Rates)-stableRateSteps):]))
	middle := recent[len(recent)/2]
	if len(s.Rates) <= stableRateSteps || recent[0] == recent[len(recent)-1] {
		return middle
	}
	var sum, count int64
	for _, rate := range s.Rates {
		if off := rate - middle; rate == middle || max(off, -off) <= middle/2 {
			sum, count = sum+rate, count+1
		}
	}
	return (sum + count/2) / count
}

// consumeStep consumes the next step's records, or all records if last is set, and returns their count.
func (s *series) consumeStep(records []profile.Record, last bool) int {
	rate := int64(len(s.Durations))
	s.StepEndSeq += rate
	s.Age++
	if !last {
		n, _ := slices.BinarySearchFunc(records, s.StepEndSeq+1, func(r profile.Record, seq int64) int {
			return cmp.Compare(r.Seq, seq)
		})
		records = records[:n]
	} else if s.MaxSeq > s.StepEndSeq || s.StepEndSeq-s.MaxSeq > max(rate/2, 2) {
		s.StepEndSeq = s.MaxSeq
	}
	s.recordCount, s.total = len(records), 0
	s.expireDurations()
	for i := range records {
		s.total += s.storeDuration(&records[i], &records[max(i-1, 0)])
		s.LastRecordSeq = records[i].Seq
	}
	// A step with additional collectives, such as an evaluation, shifts the positions of all later ones.
	s.isOversized = len(records) > 0 && records[len(records)-1].Seq-records[0].Seq > rate+max(rate/2, 2)
	if s.isOversized {
		clear(s.Durations)
	}
	return len(records)
}

// expireDurations starts a step, and clears the durations that are older than maxImputedSteps.
func (s *series) expireDurations() {
	if len(s.ImputedSteps) != len(s.Durations) {
		s.ImputedSteps = make([]int, len(s.Durations))
	}
	for index := range s.ImputedSteps {
		if s.ImputedSteps[index] < maxImputedSteps {
			s.ImputedSteps[index]++
		} else {
			s.Durations[index] = 0
		}
	}
}

// fusedTransferSentinel is the duration of a transfer that shares one kernel with the previous transfer.
const fusedTransferSentinel = time.Nanosecond

// storeDuration stores r's duration at its position, and returns its contribution to the step's total.
func (s *series) storeDuration(r, before *profile.Record) time.Duration {
	duration := time.Duration(r.Duration())
	if r != before && s.Op == profile.SendRecv && r.Duration() == before.Duration() {
		duration = fusedTransferSentinel
	}
	if rate := len(s.Durations); rate > 0 {
		index := int(uint64(r.Seq) % uint64(rate))
		// If the first of several fused transfers was lost, r's duration belongs at its position.
		next := int(uint64(r.Seq+1) % uint64(rate))
		for lost := r.Seq - s.LastRecordSeq - 1; lost > 0 && index != next; lost-- {
			if duration == fusedTransferSentinel || s.Durations[index] != fusedTransferSentinel {
				break
			}
			index = (index + rate - 1) % rate
		}
		s.Durations[index], s.ImputedSteps[index] = duration, 0
	}
	return duration
}

// addTo adds the last consumed step to summary, including imputed durations.
func (s *series) addTo(summary *model.StepSummary) {
	total := s.total
	if !s.isOversized && s.recordCount <= len(s.Durations) {
		known := 0
		total = 0
		for _, duration := range s.Durations {
			total += duration
			if duration > 0 {
				known++
			}
		}
		// In the first minPeriods steps, a position without a duration could contain any wait.
		summary.Partial = summary.Partial || known < len(s.Durations) && s.Age <= minPeriods
		summary.Unmatched += max(known-s.recordCount, 0)
	}
	if total == 0 {
		return
	}
	index := slices.IndexFunc(summary.Groups, func(g model.Group) bool { return g.Name == s.Group })
	if index < 0 {
		index, summary.Groups = len(summary.Groups), append(summary.Groups, model.Group{Name: s.Group})
	}
	summary.Comm += total
	summary.Groups[index].Time += total
}
