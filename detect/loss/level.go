package loss

import (
	"fmt"
	"math"
	"slices"

	"monitord/detect"
	"monitord/detect/changepoint"
	"monitord/internal/stat"
)

// Lengths, in logged steps.
const (
	warmUpSteps   = 10 // are not evaluated
	levelWindow   = 32 // are the window of the median level
	noiseWindow   = 64 // are the window of the noise estimate
	minSpikeSteps = 6  // high losses are a persistent spike
)

// A loss is high when it exceeds the recent level, or the lowest level so far,
// by both a share of that level and a multiple of the noise.
const (
	spikeShare, spikeSigmas = 0.15, 3
	driftShare, driftSigmas = 0.30, 4
	// minIncrease keeps a loss near zero from raising an alert.
	minIncrease = 0.01
	// sigmaPerStep turns the median change between steps into a standard deviation.
	sigmaPerStep = 1.048
)

// levelCheck finds persistent spikes and gradual divergence.
type levelCheck struct {
	// Normal holds the newest losses from outside any streak of high ones.
	Normal []float64 `cbor:"Normal"`
	// Lowest is the lowest level, once Normal has levelWindow values.
	Lowest float64            `cbor:"Lowest"`
	High   changepoint.Streak `cbor:"High"`
	Peak   float64            `cbor:"Peak"`
	// recent caches the last levelWindow values of Normal, sorted, or is nil.
	recent []float64
}

func (l *levelCheck) observe(c *detect.Context, loss float64) {
	const key = "loss level"
	if len(l.Normal) < warmUpSteps {
		l.Normal = append(l.Normal, loss)
		return
	}
	if l.recent == nil {
		l.recent = slices.Sorted(slices.Values(l.Normal[max(0, len(l.Normal)-levelWindow):]))
	}
	level := stat.Quantile(l.recent, 0.5)
	if len(l.Normal) <= levelWindow || level < l.Lowest {
		l.Lowest = level
	}
	// Noise only raises the limit, and is costly to measure.
	cause, reference, limit := l.computeLimit(level, 0)
	if loss > limit || l.High.Count > 0 {
		cause, reference, limit = l.computeLimit(level, l.estimateNoise())
	}
	if l.High.Count == 0 || loss > l.Peak {
		l.Peak = loss
	}
	if l.High.Observe(loss > limit, minSpikeSteps, c.Now) {
		finding := newFinding("loss level", cause, map[string]float64{"loss": loss, "normal_loss": reference, "peak_loss": l.Peak})
		finding.Summary = fmt.Sprintf("The loss has been high since step %d: %.4g now and %.4g at its peak, against %.4g before.",
			l.High.Onset.Step, loss, l.Peak, reference)
		finding.Next = "check the data, the learning rate and the gradient norm around that step."
		c.Raise(key, finding, l.High.Onset)
	}
	if l.High.Count == 0 {
		c.Resolve(key, "the loss is back at its earlier level")
		l.addNormal(loss)
	}
}

func (l *levelCheck) addNormal(loss float64) {
	if len(l.recent) == levelWindow {
		index, _ := slices.BinarySearch(l.recent, l.Normal[len(l.Normal)-levelWindow])
		l.recent = slices.Delete(l.recent, index, index+1)
	}
	index, _ := slices.BinarySearch(l.recent, loss)
	l.recent = slices.Insert(l.recent, index, loss)
	l.Normal = append(l.Normal[max(0, len(l.Normal)+1-noiseWindow):], loss)
}

// computeLimit returns the highest normal loss, the cause if it is exceeded, and the reference level.
func (l *levelCheck) computeLimit(level, noise float64) (cause string, reference, limit float64) {
	limit = level + max(spikeShare*math.Abs(level), spikeSigmas*noise, minIncrease)
	if drift := l.Lowest + max(driftShare*math.Abs(l.Lowest), driftSigmas*noise, minIncrease); drift < limit {
		return "divergence", l.Lowest, drift
	}
	return "spike", level, limit
}

// estimateNoise uses successive differences, which a trend does not inflate.
func (l *levelCheck) estimateNoise() float64 {
	differences := make([]float64, 0, noiseWindow)
	for i, loss := range l.Normal[1:] {
		differences = append(differences, math.Abs(loss-l.Normal[i]))
	}
	return sigmaPerStep * stat.Median(differences)
}
