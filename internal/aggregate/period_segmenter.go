package aggregate

import (
	"cmp"
	"math"
	"slices"
	"strings"
	"time"

	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/internal/stat"
)

const (
	// minPeriods is the number of repetitions required to accept a period as the step.
	minPeriods = 3
	// minDetectionDelay is the event time before the first period detection, so that layers are not
	// mistaken for steps. A stream with ranges has markers enabled, so its first marker is awaited for
	// minDetectionDelayWithRanges.
	minDetectionDelay           = int64(time.Second)
	minDetectionDelayWithRanges = int64(2 * time.Minute)
	// anchorTimeout is the event time after which an anchor is selected without a once-per-step record.
	anchorTimeout = int64(45 * time.Second)
	// segmentationTimeout is the event time after which aperiodic records are emitted as unsegmented.
	segmentationTimeout = int64(5 * time.Minute)
	// minKernelPeriod is the shortest period accepted from kernels alone, because layers also repeat.
	minKernelPeriod = int64(20 * time.Millisecond)
	// maxPeriodsWithoutAnchor is the number of periods without an anchor after which detection restarts.
	maxPeriodsWithoutAnchor = 50
	// bufferedSteps is enough for period detection on the half of the buffer that a flush retains.
	bufferedSteps = 4 * (minPeriods + 1)
)

// signature identifies the device records of one type.
type signature struct {
	Comm  bool       `cbor:"Comm"`
	Name  string     `cbor:"Name"` // a kernel's name, or a collective's group
	Op    profile.Op `cbor:"Op"`
	Bytes int64      `cbor:"Bytes"`
}

// periodSegmenter infers the steps of a stream with no markers. A step ends with the anchor: the first
// record of a signature after at least MinGap other records.
type periodSegmenter struct {
	Anchor *signature `cbor:"Anchor,omitempty"`
	// MinGap is the minimum number of other records before an anchor, and Period the number of device
	// records in a step.
	MinGap int `cbor:"Run"`
	Period int `cbor:"Period"`
	// End is when the last step ended, in issue order.
	End int64 `cbor:"End"`
	// StartedAt is the event time at which detection began. It is retried at NextAttemptAt open records.
	StartedAt     int64 `cbor:"First"`
	NextAttemptAt int   `cbor:"TryAt"`
	// ScanDue is set while a scan for step boundaries is pending.
	ScanDue bool `cbor:"Due"`
	// LastOptimizerOrdinal is the ordinal of the latest optimizer kernel, and MaxOptimizerGap the largest
	// number of records before one. It estimates the size of a step until the period is known.
	LastOptimizerOrdinal int64 `cbor:"LastOptimizerOrdinal,omitempty"`
	MaxOptimizerGap      int64 `cbor:"MaxOptimizerGap,omitempty"`
}

func (p *periodSegmenter) observeOptimizer(ordinal int64) {
	p.MaxOptimizerGap = max(p.MaxOptimizerGap, ordinal-p.LastOptimizerOrdinal)
	p.LastOptimizerOrdinal = ordinal
}

// recordLimit returns the number of records to buffer: bufferedSteps steps, and at least minFlushRecords.
// Output without steps, such as an inference server's, stays at the minimum.
func (p *periodSegmenter) recordLimit() int {
	return max(minFlushRecords, bufferedSteps*int(min(max(p.MaxOptimizerGap, int64(p.Period)), maxOpenRecords)))
}

func (agg *Aggregator) signatureOf(r *profile.Record) signature {
	if r.Kind == profile.Comm {
		return signature{Comm: true, Name: agg.stream.Names.Text(r.Group), Op: r.Op, Bytes: r.Bytes}
	}
	return signature{Name: agg.stream.Names.Text(r.Name)}
}

// shouldScan reports whether r may end a step or allow period detection.
func (p *periodSegmenter) shouldScan(agg *Aggregator, r *profile.Record) bool {
	if r.Kind != profile.Comm && r.Kind != profile.Compute {
		return false
	}
	if p.Anchor != nil {
		if len(agg.open) > p.NextAttemptAt {
			return true
		}
		return len(agg.open) >= p.Period/2 && p.Anchor.Comm == (r.Kind == profile.Comm) && agg.signatureOf(r) == *p.Anchor
	}
	if p.StartedAt == 0 {
		p.StartedAt = agg.state.EventClock.Now
	}
	wait := minDetectionDelay
	if agg.state.HasRanges {
		wait = minDetectionDelayWithRanges
	}
	return agg.state.EventClock.Now-p.StartedAt >= wait && len(agg.open) >= p.NextAttemptAt
}

func (p *periodSegmenter) observe(agg *Aggregator, r *profile.Record) {
	s := &agg.state
	p.ScanDue = p.ScanDue || p.shouldScan(agg, r)
	if !s.ScanLimiter.allowScan(s.Watermarks.observe(r, s.EventClock.Now) || p.ScanDue, len(agg.open)) {
		return
	}
	if p.ScanDue {
		p.findBoundaries(agg, false)
	}
	agg.closeReadySteps()
}

func (*periodSegmenter) finish(agg *Aggregator) { agg.closeStream() }

func (p *periodSegmenter) findBoundaries(agg *Aggregator, final bool) {
	now := agg.state.EventClock.Now
	p.ScanDue = false
	agg.pairLaunches()
	order := agg.listInIssueOrder(p.End)
	if p.Anchor != nil && len(order) > maxPeriodsWithoutAnchor*p.Period && len(agg.findAnchors(order)) == 0 {
		*p = periodSegmenter{End: p.End}
	}
	if p.Anchor == nil {
		p.NextAttemptAt = len(agg.open) + len(agg.open)/4
		if !agg.selectPeriodAnchor(order, !final && now-p.StartedAt < anchorTimeout) {
			if !final && p.StartedAt != 0 && now-p.StartedAt > segmentationTimeout {
				p.End, p.StartedAt, p.NextAttemptAt = now, 0, 0
				agg.state.Boundaries = append(agg.state.Boundaries, newPartialBoundary(p.End))
			}
			return
		}
	}
	last := -1
	for _, index := range agg.findAnchors(order) {
		// A step whose size differs from the period has lost its anchor, or began before the recording.
		size := float64(index-last) / float64(p.Period)
		end := agg.metadata[order[index]].issuedAt + 1
		boundary := stepBoundary{Number: profile.Unknown, Source: model.Inferred, Start: p.End, End: end}
		if p.End == 0 || size < 0.7 || size > 1.4 {
			boundary.Source, boundary.Partial = model.Unsegmented, true
		}
		agg.state.Boundaries = append(agg.state.Boundaries, boundary)
		p.End, last = end, index
	}
	p.NextAttemptAt = 2*len(agg.open) + maxPeriodsWithoutAnchor*p.Period
}

// listInIssueOrder returns the indexes of the open kernels and collectives issued at or after from.
func (agg *Aggregator) listInIssueOrder(from int64) []int32 {
	var order []int32
	for i := range agg.open {
		if kind := agg.open[i].Kind; (kind == profile.Compute || kind == profile.Comm) && agg.metadata[i].issuedAt >= from {
			order = append(order, int32(i))
		}
	}
	sortByIssueTime(order, agg.open, agg.metadata)
	return order
}

func (agg *Aggregator) findAnchors(order []int32) []int {
	p := &agg.state.PeriodSegmenter
	var anchors []int
	previous := -1
	for index, i := range order {
		if r := &agg.open[i]; p.Anchor.Comm == (r.Kind == profile.Comm) && agg.signatureOf(r) == *p.Anchor {
			// If the signature occurs once per step, every occurrence is an anchor.
			if index-previous >= p.MinGap || p.MinGap > p.Period/2 {
				anchors = append(anchors, index)
			}
			previous = index
		}
	}
	return anchors
}

// anchorCandidate is a signature that repeats regularly.
type anchorCandidate struct {
	signature
	minGap, period int
}

// optimizerKeywords are in the lower-cased names of the kernels that end a step.
var optimizerKeywords = []string{"adam", "sgd", "muon", "lamb_", "momentum", "optim", "multi_tensor_apply", "foreach"}

// maxScalarBytes is the size up to which a collective carries a loss or a norm.
const maxScalarBytes = 64

// isOncePerStep reports whether the signature is known to occur per step, and not per layer or microbatch:
// an optimizer kernel or, in a stream without kernels, a scalar collective.
func (s *signature) isOncePerStep(hasKernels bool) bool {
	if s.Comm {
		return !hasKernels && s.Bytes > 0 && s.Bytes <= maxScalarBytes
	}
	return isOptimizerKernel(s.Name)
}

func isOptimizerKernel(name string) bool {
	name = strings.ToLower(name)
	return slices.ContainsFunc(optimizerKeywords, func(keyword string) bool { return strings.Contains(name, keyword) })
}

// selectPeriodAnchor selects, among the signatures with the step's period, the one that other ranks are
// most likely to select too. The step's period is that of the once-per-step signatures or, if there are
// none and beforeTimeout is false, the longest period.
func (agg *Aggregator) selectPeriodAnchor(order []int32, beforeTimeout bool) bool {
	indexes := make(map[signature][]int)
	for index, i := range order {
		sig := agg.signatureOf(&agg.open[i])
		indexes[sig] = append(indexes[sig], index)
	}
	work := workSpan(agg.open)
	perRecord := (work.End - work.Start) / int64(max(len(order), 1))
	var candidates []anchorCandidate
	var step, longest, oncePerStepCount int
	for sig, index := range indexes {
		run, period := findPeriod(index, len(order))
		if sig.isOncePerStep(agg.state.HasDevice) {
			step, oncePerStepCount = max(step, period), oncePerStepCount+1
		}
		if period > 0 && (sig.Comm || int64(period)*perRecord >= minKernelPeriod) {
			candidates = append(candidates, anchorCandidate{sig, run, period})
			longest = max(longest, period)
		}
	}
	if oncePerStepCount == 0 && !beforeTimeout {
		step = longest
	}
	candidates = slices.DeleteFunc(candidates, func(c anchorCandidate) bool {
		return 5*min(c.period, step) < 4*max(c.period, step)
	})
	if len(candidates) == 0 {
		return false
	}
	best := slices.MinFunc(candidates, func(a, b anchorCandidate) int {
		return cmp.Or(cmp.Compare(a.priority(), b.priority()), cmp.Compare(a.Bytes, b.Bytes),
			cmp.Compare(a.Name, b.Name), cmp.Compare(a.Op, b.Op))
	})
	p := &agg.state.PeriodSegmenter
	p.Anchor, p.MinGap, p.Period = &best.signature, best.minGap, best.period
	return true
}

// priority orders candidates. The lowest value, for a collective that occurs once per step, is preferred.
func (c *anchorCandidate) priority() int {
	switch {
	case !c.Comm || c.Op.PointToPoint():
		return 2
	case c.minGap <= c.period/2:
		return 1
	default:
		return 0
	}
}

// findPeriod takes the indexes of a signature among total records. If the long gaps between them recur
// evenly, it returns the minimum length of such a gap and the period, and otherwise zeros.
func findPeriod(indexes []int, total int) (run, period int) {
	if len(indexes) <= minPeriods {
		return 0, 0
	}
	gaps := make([]int, len(indexes)-1)
	for i := range gaps {
		gaps[i] = indexes[i+1] - indexes[i]
	}
	sorted := slices.Sorted(slices.Values(gaps))
	// Lost records make a few gaps longer than the true ones, so shorter gaps are tried too.
	for rank := minPeriods; rank <= len(sorted); rank *= 2 {
		run = int(math.Ceil(0.7 * float64(sorted[len(sorted)-rank])))
		var periods []int
		last := -1
		for i, gap := range gaps {
			if gap >= run {
				if last >= 0 {
					periods = append(periods, indexes[i+1]-last)
				}
				last = indexes[i+1]
			}
		}
		period = stat.Median(periods)
		even := 0
		for _, p := range periods {
			if 100*max(p, period) <= 115*min(p, period) {
				even += p
			}
		}
		if len(periods) >= minPeriods && 4*even >= 3*(total-2*period) && 2*even >= total {
			return run, period
		}
	}
	return 0, 0
}
