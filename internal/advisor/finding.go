// Package advisor finds where a job loses time, and how a run
// differs from an earlier one. It is pure, and never changes a verdict.
package advisor

import (
	"fmt"
	"math"
	"slices"
	"strings"
)

// Dimension is a family of findings.
type Dimension string

// The dimensions.
const (
	Computation   Dimension = "computation"
	Schedule      Dimension = "schedule"
	Memory        Dimension = "memory"
	Communication Dimension = "communication"
)

// ParseDimensions reads names, each of which may be a comma-separated list.
// It returns nil, which selects every dimension, for none and for "all".
func ParseDimensions(names ...string) ([]Dimension, error) {
	var dimensions []Dimension
	all := false
	for name := range strings.FieldsSeq(strings.ReplaceAll(strings.Join(names, " "), ",", " ")) {
		switch d := Dimension(strings.ToLower(name)); d {
		case Computation, Schedule, Memory, Communication:
			dimensions = append(dimensions, d)
		case "all":
			all = true
		default:
			return nil, fmt.Errorf("unknown dimension %q: use %s, %s, %s, %s or all", name, Computation, Schedule, Memory, Communication)
		}
	}
	if all {
		return nil, nil
	}
	return dimensions, nil
}

func (d Dimension) isSelected(dimensions []Dimension) bool {
	return len(dimensions) == 0 || slices.Contains(dimensions, d)
}

// Advice holds one job's findings. Its lists are never nil.
type Advice struct {
	// Findings are sorted by descending AtStakeMs.
	Findings []Finding `json:"findings"`
	Skipped  []Skipped `json:"skipped"`
}

// Finding is one avoidable cost. Its times are means per step.
type Finding struct {
	Dimension Dimension `json:"dimension" cbor:"dimension"`
	// Kind is a stable name, such as "kernels" or "dataloader".
	Kind string `json:"kind" cbor:"kind"`
	// Stage is the pipeline stage within which ranks were compared. It is absent for the whole job.
	Stage *int `json:"stage,omitempty" cbor:"stage,omitempty"`
	// Rank is the worst rank, and Step its worst step. BestRank is what it was compared with.
	Rank     int   `json:"rank" cbor:"rank"`
	Step     int64 `json:"step" cbor:"step"`
	BestRank int   `json:"best_rank" cbor:"best_rank"`
	// Common is set when all ranks are affected, so that Rank is only an example.
	Common bool `json:"common,omitempty" cbor:"common,omitempty"`
	// AtStakeMs is the upper bound of the time that Rank could save, and Share its fraction of the step.
	AtStakeMs float64 `json:"at_stake_ms" cbor:"at_stake_ms"`
	Share     float64 `json:"share" cbor:"share"`
	// Summary describes the finding, and Action its remediation.
	Summary string `json:"summary" cbor:"summary"`
	Action  string `json:"action" cbor:"action"`
	// Details compares the kernels or operators concerned with BestRank's.
	Details []Change `json:"details,omitempty" cbor:"details,omitempty"`
}

// Skipped is an analysis that the input has no data for.
type Skipped struct {
	Dimension Dimension `json:"dimension"`
	Analysis  string    `json:"analysis"`
	// Collect describes how to record the missing data.
	Collect string `json:"collect"`
}

// Change compares a time per step with its reference.
type Change struct {
	Name       string  `json:"name" cbor:"name"`
	ActualMs   float64 `json:"actual_ms" cbor:"actual_ms"`
	ExpectedMs float64 `json:"expected_ms" cbor:"expected_ms"`
	ChangeMs   float64 `json:"change_ms" cbor:"change_ms"`
}

func newChange(name string, actual, expected float64) Change {
	return Change{Name: name, ActualMs: toMillis(actual), ExpectedMs: toMillis(expected), ChangeMs: toMillis(actual - expected)}
}

// toMillis converts nanoseconds, to the microsecond.
func toMillis(nanos float64) float64 { return math.Round(nanos/1e3) / 1e3 }
