package changepoint

import (
	"math"
	"slices"

	"monitord/internal/stat"
)

const (
	// noiseWindow is the time constant of the running mean, in differences.
	noiseWindow = 32
	// From clipAfter differences on, each is clipped to clipFactor times the mean plus minClip.
	clipAfter  = 4
	clipFactor = 4
	minClip    = 0.002
	// The first initialCount differences are clipped together, to initialClipFactor times their median.
	initialCount      = 7
	initialClipFactor = 10
)

// Noise estimates a standard deviation from successive differences, so that it is
// robust against both a constant offset and a single level shift.
type Noise struct {
	// Mean is the running mean of the absolute differences.
	Mean  float64 `cbor:"Mean"`
	Count int     `cbor:"Count"`
	// Initial holds the differences until there are initialCount of them.
	Initial []float64 `cbor:"First,omitempty"`
}

// Add adds the difference between two successive values.
func (n *Noise) Add(difference float64) {
	difference = math.Abs(difference)
	if n.Count >= clipAfter {
		difference = min(difference, clipFactor*n.Mean+minClip)
	}
	n.Count++
	n.Mean += (difference - n.Mean) / float64(min(n.Count, noiseWindow))
	if n.Count <= initialCount {
		n.Initial = append(n.Initial, difference)
	}
	if n.Count == initialCount {
		limit := initialClipFactor*stat.Median(slices.Clone(n.Initial)) + minClip
		for _, initial := range n.Initial {
			n.Mean -= max(initial-limit, 0) / initialCount
		}
		n.Initial = nil
	}
}

// StdDev returns the standard deviation of a normal variable with that mean absolute difference.
func (n *Noise) StdDev() float64 { return n.Mean * math.Sqrt(math.Pi) / 2 }

// SmallSampleFactor returns the factor that widens a standard deviation estimated
// from sampleCount differences, as Student's t does. With none, no effect is significant.
func SmallSampleFactor(sampleCount float64) float64 {
	if sampleCount == 0 {
		return 1e6
	}
	return 1 + 3/sampleCount + 30/(sampleCount*sampleCount)
}
