package diagnosis

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"monitord/internal/alert"
	"monitord/internal/model"
)

const (
	// An alert lists at most maxDifferences names, each with at least minDifferenceShare of the excess.
	maxDifferences     = 6
	minDifferenceShare = 0.02
	// A kernel is unaffected if it slowed by less than unaffectedSlowdown times the mean slowdown.
	// The cause is all kernels unless the unaffected ones have minUnaffectedShare of the expected time.
	unaffectedSlowdown = 0.3
	minUnaffectedShare = 0.35
	// A kernel with dominantShare of all kernels' excess is the cause even if the others are affected too.
	dominantShare = 0.9
)

// The causes that name no single activity. The prefixes precede "kernels" or "operators".
const (
	allPrefix       = "all "
	severalPrefix   = "several "
	causeDeviceTime = "device time"
	// CauseUnexplained means that nothing explains minExplainedShare of the excess.
	CauseUnexplained = "unexplained"
)

// markedCauses are the host activities that are not dispatch.
var markedCauses = []string{model.CauseLoader, model.CauseGC, model.CauseMemory, model.CauseSync}

// Reference describes the reference of a Diagnosis. The zero value is the subject's own baseline.
type Reference struct {
	// PeerCount is the number of ranks that the subject is compared with.
	PeerCount int
	// SameStage is set when the job has several pipeline stages.
	SameStage bool
}

// String returns the words that follow "than" or "as".
func (r Reference) String() string {
	if r.PeerCount == 0 {
		return "before"
	}
	text := "on " + alert.FormatCount(r.PeerCount, "other rank")
	if r.SameStage {
		text += " of its pipeline stage"
	}
	return text
}

// Explanation is the part of an alert that a Diagnosis determines.
type Explanation struct {
	Cause       string
	Sentences   []string
	Numbers     map[string]float64
	Differences []alert.Difference
}

// Explain names the cause of an excess on the side that bound names.
func (d *Diagnosis) Explain(bound alert.Bound, reference Reference) Explanation {
	e := Explanation{Numbers: map[string]float64{
		"own_ms":          d.millisPerStep(d.SelfTime.Actual),
		"expected_own_ms": d.millisPerStep(d.SelfTime.Expected),
		"excess_ms":       d.millisPerStep(d.SelfTime.Excess()),
	}}
	var sentence string
	switch bound {
	case alert.DeviceBound:
		e.Cause, sentence = d.findComputeCause("kernels", reference)
	case alert.HostBound:
		e.Cause, sentence = d.findHostCause(reference)
	default:
		e.Cause = "late to collectives"
		sentence = fmt.Sprintf("Its time outside collectives is %s a step longer than %s, and it waits for no other rank.",
			d.formatPerStep(d.SelfTime.Excess()), reference)
	}
	e.Sentences = []string{sentence}
	if bound != alert.UnknownBound {
		e.Numbers["device_excess_ms"] = d.millisPerStep(d.Device.Excess())
		e.Numbers["host_excess_ms"] = d.millisPerStep(d.SelfTime.Excess() - d.Device.Excess())
		e.Differences = d.listDifferences()
	}
	if d.EmptyQueue.Actual+d.EmptyQueue.Expected > 0 && reference.PeerCount > 0 {
		e.Numbers["empty_queue_fraction"] = alert.Round(d.EmptyQueue.Actual / d.Weight)
		e.Numbers["expected_empty_queue_fraction"] = alert.Round(d.EmptyQueue.Expected / d.Weight)
	}
	if clock := d.ClockMHz; clock.Actual > 0 && clock.Actual < clock.Expected {
		e.Numbers["clock_mhz"], e.Numbers["expected_clock_mhz"] = clock.Actual, clock.Expected
		e.Sentences = append(e.Sentences, fmt.Sprintf("Its core clock is %.0f MHz, not %.0f.", clock.Actual, clock.Expected))
	}
	return e
}

func (d *Diagnosis) millisPerStep(sum float64) float64 { return alert.RoundMillis(sum / d.Weight) }

func (d *Diagnosis) formatPerStep(sum float64) string { return alert.FormatNanos(sum / d.Weight) }

// findComputeCause names one kernel only if it explains the excess and enough of the others are
// unaffected: on a throttled device the costliest kernel has the largest excess without being the cause.
// The noun is "kernels" or "operators".
func (d *Diagnosis) findComputeCause(noun string, reference Reference) (cause, sentence string) {
	var total Comparison
	for _, k := range d.Kernels {
		total.Actual += k.Actual
		total.Expected += k.Expected
	}
	if total.Expected == 0 || !total.explains(d.Device.Excess()) {
		if len(d.Idle) > 0 && d.Idle[0].Name == model.CauseQueued && d.Idle[0].explains(d.Device.Excess()) {
			return model.CauseQueued, fmt.Sprintf("Work that is already launched waits %s a step longer to start than %s.",
				d.formatPerStep(d.Idle[0].Excess()), reference)
		}
		return causeDeviceTime, fmt.Sprintf("The device is busy for %s a step longer than %s.",
			d.formatPerStep(d.Device.Excess()), reference)
	}
	var unaffectedTime float64
	for _, k := range d.Kernels {
		if k.Excess()*total.Expected < unaffectedSlowdown*total.Excess()*k.Expected {
			unaffectedTime += k.Expected
		}
	}
	named := d.Kernels[0]
	cause, subject := named.Name, named.Name+" takes"
	switch {
	case named.Excess() >= dominantShare*total.Excess() && named.explains(d.SelfTime.Excess()):
	case unaffectedTime < minUnaffectedShare*total.Expected:
		named, cause, subject = total, allPrefix+noun, "All "+noun+" take"
	case !named.explains(d.SelfTime.Excess()):
		return severalPrefix + noun, fmt.Sprintf("Several %s together take %s a step longer than %s; none explains half of that.",
			noun, d.formatPerStep(total.Excess()), reference)
	}
	if named.Expected == 0 {
		return cause, fmt.Sprintf("%s %s a step, and negligible time %s.", subject, d.formatPerStep(named.Actual), reference)
	}
	return cause, fmt.Sprintf("%s %s as long as %s (+%s a step).",
		subject, alert.FormatRatio(named.Actual/named.Expected), reference, d.formatPerStep(named.Excess()))
}

// findHostCause names what explains the excess: one host activity, the operators of a job without a device,
// or dispatch, which is idle time that is spread over many operators and gaps.
func (d *Diagnosis) findHostCause(reference Reference) (cause, sentence string) {
	excess := d.SelfTime.Excess()
	dispatch := Comparison{Name: model.CauseDispatch, Actual: excess - d.Device.Excess()}
	for _, idle := range d.Idle {
		if slices.Contains(markedCauses, idle.Name) {
			dispatch.Actual -= idle.Excess()
		}
	}
	named := dispatch
	switch {
	case len(d.Idle) > 0 && d.Idle[0].Name != model.CauseQueued && d.Idle[0].explains(excess):
		named = d.Idle[0]
	case len(d.Kernels) > 0 && d.Device.explains(excess):
		return d.findComputeCause("operators", reference)
	case !dispatch.explains(excess):
		return CauseUnexplained, fmt.Sprintf("Its self time is %s a step longer than %s, and no single cause explains half of that.",
			d.formatPerStep(excess), reference)
	}
	return named.Name, fmt.Sprintf("%s delays its work by %s a step more than %s.",
		alert.DescribeHostCause(named.Name), d.formatPerStep(named.Excess()), reference)
}

// IsSpecific reports whether cause names one kernel, operator, range or marked activity.
func IsSpecific(cause string) bool {
	return !strings.HasPrefix(cause, allPrefix) && !strings.HasPrefix(cause, severalPrefix) &&
		!slices.Contains([]string{model.CauseDispatch, model.CausePause, causeDeviceTime, CauseUnexplained}, cause)
}

func (d *Diagnosis) listDifferences() []alert.Difference {
	var differences []alert.Difference
	for level, list := range map[string]comparisons{"kernel": d.Kernels, "host": d.Idle} {
		for _, c := range list[:min(len(list), maxDifferences)] {
			if c.Excess() > max(minDifferenceShare*d.SelfTime.Excess(), 0) {
				differences = append(differences, alert.Difference{
					Name: c.Name, Level: level, ActualMs: d.millisPerStep(c.Actual), ExpectedMs: d.millisPerStep(c.Expected),
				})
			}
		}
	}
	slices.SortFunc(differences, func(a, b alert.Difference) int {
		return cmp.Or(cmp.Compare(b.ActualMs-b.ExpectedMs, a.ActualMs-a.ExpectedMs),
			cmp.Compare(a.Level, b.Level), cmp.Compare(a.Name, b.Name))
	})
	return differences[:min(len(differences), maxDifferences)]
}
