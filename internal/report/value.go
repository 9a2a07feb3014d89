package report

import (
	"math"
	"time"
)

// Value is a number that may be unknown (NaN or infinite). JSON omits an unknown Value.
type Value float64

var unknown = Value(math.NaN())

// Known reports whether v is a finite number.
func (v Value) Known() bool { return !math.IsNaN(float64(v)) && !math.IsInf(float64(v), 0) }

// IsZero makes the omitzero option omit unknown values and keep 0.
func (v Value) IsZero() bool { return !v.Known() }

// nanosToMillis rounds to whole nanoseconds and converts to milliseconds.
func nanosToMillis(nanos float64) Value { return Value(math.Round(nanos) / float64(time.Millisecond)) }

// mean accumulates an average of durations.
type mean struct {
	_     struct{} `cbor:",toarray"`
	Sum   float64
	Count int
}

func (m *mean) add(d time.Duration) {
	m.Sum += float64(d)
	m.Count++
}

func (m *mean) merge(other mean) {
	m.Sum += other.Sum
	m.Count += other.Count
}

// millis returns the mean in milliseconds, or unknown if Count is zero.
func (m *mean) millis() Value { return nanosToMillis(m.Sum / float64(m.Count)) }
