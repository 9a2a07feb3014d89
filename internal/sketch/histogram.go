package sketch

import (
	"encoding/binary"
	"errors"
	"math"
	"slices"
	"time"
)

// histogram has 64 buckets per power of two, from the bucket of Min to the bucket of Max.
type histogram struct {
	_             struct{} `cbor:",toarray"`
	Count         int
	Min, Max, Sum time.Duration
	// Squares sums the squared distances from Origin, which is one of the
	// values: sums of plain squares would cancel when the spread is small.
	Origin  time.Duration
	Squares float64
	First   int // the bucket of Min
	Buckets buckets
}

// bucketShift keeps a float64's exponent and six bits of its fraction.
const bucketShift = 52 - 6

// bucketIndex maps values below one nanosecond to the bucket of one nanosecond.
func bucketIndex(value float64) int {
	return int(max(math.Float64bits(value), math.Float64bits(1)) >> bucketShift)
}

func bucketLowerBound(bucket int) float64 {
	if bucket == bucketIndex(0) {
		return 0
	}
	return math.Float64frombits(uint64(bucket) << bucketShift)
}

func newHistogram(values []time.Duration) *histogram {
	h := &histogram{Origin: values[len(values)/2], Min: slices.Min(values), Max: slices.Max(values)}
	h.First = bucketIndex(float64(h.Min))
	h.Buckets = make(buckets, bucketIndex(float64(h.Max))-h.First+1)
	for _, value := range values {
		h.add(value)
	}
	return h
}

func (h *histogram) add(value time.Duration) {
	h.Count++
	h.Min, h.Max, h.Sum = min(h.Min, value), max(h.Max, value), h.Sum+value
	distance := float64(value - h.Origin)
	h.Squares += distance * distance

	index := bucketIndex(float64(value)) - h.First
	if index < 0 {
		h.Buckets = slices.Insert(h.Buckets, 0, make(buckets, -index)...)
		h.First, index = h.First+index, 0
	} else if index >= len(h.Buckets) {
		h.Buckets = append(h.Buckets, make(buckets, index+1-len(h.Buckets))...)
	}
	h.Buckets[index]++
}

// sumSquaredDeviations returns the sum of the values' squared distances from center.
func (h *histogram) sumSquaredDeviations(center float64) float64 {
	count, shift := float64(h.Count), float64(h.Origin)-center
	return h.Squares + 2*shift*(float64(h.Sum)-count*float64(h.Origin)) + count*shift*shift
}

// buckets are encoded as varints, which is much faster than a CBOR array.
type buckets []uint32

func (b buckets) MarshalBinary() ([]byte, error) {
	out := make([]byte, 0, len(b)+len(b)/4)
	for _, count := range b {
		out = binary.AppendUvarint(out, uint64(count))
	}
	return out, nil
}

func (b *buckets) UnmarshalBinary(in []byte) error {
	for *b = make(buckets, 0, len(in)); len(in) > 0; {
		count, n := binary.Uvarint(in)
		if n <= 0 {
			return errors.New("histogram bucket count is not a valid varint")
		}
		*b, in = append(*b, uint32(count)), in[n:]
	}
	return nil
}
