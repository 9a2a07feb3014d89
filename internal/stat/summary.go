// Package stat computes descriptive statistics.
package stat

import (
	"math"
	"math/bits"
	"slices"
)

// Summary describes a set of durations, in the unit that they came in.
type Summary struct {
	Count int
	Mean  float64
	// Std is the sample's standard deviation (n - 1). It is NaN for one value.
	Std                      float64
	Min, Q1, Median, Q3, Max float64
	Sum                      float64
}

// Number is the constraint on the summarised values.
type Number interface {
	~int | ~int64 | ~uint32 | ~float32 | ~float64
}

// Summarize describes values exactly. It reorders them.
func Summarize[T Number](values []T) Summary {
	if len(values) == 0 {
		return Summary{}
	}
	last := len(values) - 1
	indexes := []int{0, last}
	for _, quarter := range [...]int{last / 4, last / 2, 3 * last / 4} {
		indexes = append(indexes, quarter, min(quarter+1, last))
	}
	slices.Sort(indexes)
	sortIndexes(values, indexes, 2*bits.Len(uint(last)))
	s := Summary{
		Count: len(values),
		Min:   float64(values[0]), Max: float64(values[len(values)-1]),
		Q1: Quantile(values, 0.25), Median: Quantile(values, 0.5), Q3: Quantile(values, 0.75),
	}
	for _, v := range values {
		s.Sum += float64(v)
	}
	s.Mean = s.Sum / float64(s.Count)
	var squares float64
	for _, v := range values {
		squares += (float64(v) - s.Mean) * (float64(v) - s.Mean)
	}
	s.Std = math.Sqrt(squares / float64(s.Count-1))
	return s
}

// sortIndexes moves to each of the ascending indexes the element that sorting would
// put there. It is a multiple quickselect, which sorts past remainingDepth levels.
func sortIndexes[T Number](values []T, indexes []int, remainingDepth int) {
	const maxSorted = 32
	if len(indexes) == 0 {
		return
	}
	if len(values) <= maxSorted || remainingDepth == 0 {
		slices.Sort(values)
		return
	}
	a, b, c := values[0], values[len(values)/2], values[len(values)-1]
	pivot := max(min(a, b), min(max(a, b), c))
	lower := partition(values, pivot, false)
	upper := lower
	if lower < len(values)/4 { // Possibly many values equal the pivot.
		upper += partition(values[lower:], pivot, true)
	}
	belowCount, _ := slices.BinarySearch(indexes, lower)
	aboveStart, _ := slices.BinarySearch(indexes, upper)
	sortIndexes(values[:lower], indexes[:belowCount], remainingDepth-1)
	for i := aboveStart; i < len(indexes); i++ {
		indexes[i] -= upper
	}
	sortIndexes(values[upper:], indexes[aboveStart:], remainingDepth-1)
}

// partition moves the values below pivot, or also those equal to it, to the front, and returns
// their count. It swaps unconditionally, which avoids mispredicted branches.
func partition[T Number](values []T, pivot T, orEqual bool) (count int) {
	for i, value := range values {
		values[i], values[count] = values[count], value
		var increment int
		if value < pivot {
			increment = 1
		}
		if orEqual && value == pivot {
			increment = 1
		}
		count += increment
	}
	return count
}

// Quantile interpolates linearly in sorted, which must not be empty.
func Quantile[T Number](sorted []T, q float64) float64 {
	position := q * float64(len(sorted)-1)
	lowerIndex := int(position)
	upperIndex := min(lowerIndex+1, len(sorted)-1)
	return float64(sorted[lowerIndex]) + (position-float64(lowerIndex))*(float64(sorted[upperIndex])-float64(sorted[lowerIndex]))
}

// Median sorts values in place and returns their median, or zero for none.
func Median[T Number](values []T) T {
	if len(values) == 0 {
		return 0
	}
	slices.Sort(values)
	low, high := values[(len(values)-1)/2], values[len(values)/2]
	return low + (high-low)/2
}
