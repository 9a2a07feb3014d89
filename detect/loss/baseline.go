package loss

import (
	"fmt"
	"math"

	"monitord/detect"
	"monitord/internal/alert"
)

const uncheckedKey = "loss unchecked"

// baselineCheck compares a run's losses with an earlier run's. Its alert fires until the attempt ends.
type baselineCheck struct {
	ComparedCount  int64 `cbor:"Compared"`
	DeviationCount int64 `cbor:"Departed"`
	// First is the first deviation, and Largest the largest finite one.
	First   deviation `cbor:"First"`
	Largest deviation `cbor:"Largest"`
	// LastKey caches the baseline's largest key, found when it had Length values.
	LastKey int64 `cbor:"End"`
	Length  int   `cbor:"Length"`
}

type deviation struct {
	At       alert.Position `cbor:"At"`
	Actual   float64        `cbor:"Actual"`
	Expected float64        `cbor:"Expected"`
}

func (d deviation) size() float64 { return math.Abs(d.Actual - d.Expected) }

// observe compares loss, which may be nil, with the baseline's value under key.
func (b *baselineCheck) observe(c *detect.Context, key int64, loss *float64) {
	s := &c.Settings.Loss
	expected, isInBaseline := s.Baseline[key]
	if !isInBaseline || loss == nil {
		if len(s.Baseline) > 0 && b.ComparedCount == 0 && key > b.findLastKey(s.Baseline) {
			raiseUnchecked(c)
		}
		return
	}
	b.ComparedCount++
	c.Resolve(uncheckedKey, "the run has reached a step of the baseline")
	d := deviation{At: c.Now, Actual: *loss, Expected: expected}
	if isFinite(d.size()) && d.size() <= s.Atol+s.Rtol*math.Abs(expected) {
		return
	}
	b.DeviationCount++
	if b.DeviationCount == 1 {
		b.First = d
	}
	if isFinite(d.size()) && d.size() > b.Largest.size() {
		b.Largest = d
	}
	finding := newFinding("loss baseline", "baseline", map[string]float64{
		"loss": b.First.Actual, "expected_loss": b.First.Expected,
		"departed_steps": float64(b.DeviationCount), "atol": s.Atol, "rtol": s.Rtol,
	})
	finding.AddSentences(fmt.Sprintf("The loss deviates from the baseline at step %d: %v against %v.",
		b.First.At.Step, b.First.Actual, b.First.Expected))
	if largest := b.Largest.size(); largest > 0 {
		finding.AddSentences(fmt.Sprintf("The largest difference is %.4g, at step %d.", largest, b.Largest.At.Step))
		finding.Evidence.Numbers["largest_difference"] = largest
		finding.Evidence.Numbers["largest_difference_step"] = float64(b.Largest.At.Step)
	}
	finding.Next = "compare the two runs' seed, data order, optimizer settings and precision."
	c.Raise("loss baseline", finding, b.First.At)
}

func (b *baselineCheck) findLastKey(baseline map[int64]float64) int64 {
	if b.Length != len(baseline) {
		b.LastKey, b.Length = math.MinInt64, len(baseline)
		for key := range baseline {
			b.LastKey = max(b.LastKey, key)
		}
	}
	return b.LastKey
}

// raiseUnchecked reports that no step was compared, which must not count as a pass.
func raiseUnchecked(c *detect.Context) {
	finding := newFinding("loss unchecked", "baseline", nil)
	finding.Summary = "The run and the baseline have no step with a loss in common, so nothing was compared."
	finding.Next = "give a baseline that covers this run's steps, logged at the same interval."
	c.Raise(uncheckedKey, finding, c.Now)
}
