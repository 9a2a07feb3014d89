// Package sketch summarizes durations in bounded memory: exactly up to a limit,
// and with quartiles from a log-linear histogram above it.
//
// The histogram is the same idea as DDSketch, which is not used because the
// buckets are part of the stored state. A migration would need this decoder
// anyway, and would add the errors of two different bucket layouts. The exact
// phase and the exact standard deviation would remain here too.
package sketch

import (
	"math"
	"slices"
	"time"

	"monitord/internal/stat"
)

// DurationSketch holds the durations of a set of operations. The zero value is
// empty. The exported fields are the stored state, encoded by position.
type DurationSketch struct {
	_ struct{} `cbor:",toarray"`
	// Values holds the durations while Histogram is nil.
	Values    []time.Duration
	Histogram *histogram
	// SizedTime sums the durations of the operations whose Bytes are known.
	Bytes     int64
	SizedTime time.Duration
}

// Add records an operation. bytes is zero if unknown. The first maxExactCount
// durations are stored individually; one more converts them to a histogram.
func (s *DurationSketch) Add(duration time.Duration, bytes int64, maxExactCount int) {
	duration = max(duration, 0)
	if bytes > 0 {
		s.Bytes, s.SizedTime = s.Bytes+bytes, s.SizedTime+duration
	}
	if s.Histogram == nil {
		if len(s.Values) < maxExactCount {
			s.Values = append(s.Values, duration)
			return
		}
		slices.Sort(s.Values) // The sums must not depend on the order in which they were loaded.
		s.Histogram, s.Values = newHistogram(append(s.Values, duration)), nil
		return
	}
	s.Histogram.add(duration)
}

// Clone returns a deep copy.
func (s *DurationSketch) Clone() DurationSketch {
	clone := *s
	clone.Values = slices.Clone(s.Values)
	if s.Histogram != nil {
		clone.Histogram = new(*s.Histogram)
		clone.Histogram.Buckets = slices.Clone(s.Histogram.Buckets)
	}
	return clone
}

// Summary holds descriptive statistics. Times are in nanoseconds.
type Summary struct {
	stat.Summary
	Bytes, SizedTime float64
	// Estimated is set when the quartiles have a relative error of up to 1.6%. The other fields are exact.
	Estimated bool
}

// Summarize returns the statistics of the union of sketches.
func Summarize(sketches ...*DurationSketch) Summary {
	var s Summary
	var values []time.Duration
	var histograms []*histogram
	for _, sketch := range sketches {
		s.Bytes, s.SizedTime = s.Bytes+float64(sketch.Bytes), s.SizedTime+float64(sketch.SizedTime)
		values = append(values, sketch.Values...)
		if sketch.Histogram != nil {
			histograms = append(histograms, sketch.Histogram)
		}
	}
	if len(histograms) == 0 {
		s.Summary = stat.Summarize(values)
		return s
	}
	if len(values) > 0 {
		histograms = append(histograms, newHistogram(values))
	}
	s.Summary, s.Estimated = summarizeHistograms(histograms), true
	return s
}

func summarizeHistograms(histograms []*histogram) stat.Summary {
	s := stat.Summary{Min: math.Inf(1)}
	for _, h := range histograms {
		s.Count, s.Sum = s.Count+h.Count, s.Sum+float64(h.Sum)
		s.Min, s.Max = min(s.Min, float64(h.Min)), max(s.Max, float64(h.Max))
	}
	s.Mean = s.Sum / float64(s.Count)

	var squares float64
	first := bucketIndex(s.Min)
	counts := make([]int, bucketIndex(s.Max)-first+1)
	for _, h := range histograms {
		squares += h.sumSquaredDeviations(s.Mean)
		for i, count := range h.Buckets {
			counts[h.First-first+i] += int(count)
		}
	}
	s.Std = math.Sqrt(max(0, squares) / float64(s.Count-1))

	// nth estimates the nth smallest value by linear interpolation within its bucket.
	nth := func(n int) float64 {
		for i, count := range counts {
			if n < count {
				low, high := max(bucketLowerBound(first+i), s.Min), min(bucketLowerBound(first+i+1), s.Max)
				return low + (high-low)*(float64(n)+0.5)/float64(count)
			}
			n -= count
		}
		return s.Max
	}
	quantile := func(q float64) float64 {
		below, fraction := math.Modf(q * float64(s.Count-1))
		low := nth(int(below))
		return low + fraction*(nth(int(below)+1)-low)
	}
	s.Q1, s.Median, s.Q3 = quantile(0.25), quantile(0.5), quantile(0.75)
	return s
}
