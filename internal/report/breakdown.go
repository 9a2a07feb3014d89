package report

import (
	"math"
	"time"

	"monitord/internal/join"
	"monitord/internal/model"
	"monitord/internal/profile"
)

// Breakdown is the mean step of one or more ranks. Values that the input lacks are unknown. WaitMs is
// included in the communication time.
type Breakdown struct {
	DurationMs    Value `json:"duration_ms,omitzero" cbor:"duration_ms,omitzero"`
	ComputeMs     Value `json:"compute_ms,omitzero" cbor:"compute_ms,omitzero"`
	CommExposedMs Value `json:"comm_exposed_ms,omitzero" cbor:"comm_exposed_ms,omitzero"`
	OverlapMs     Value `json:"overlap_ms,omitzero" cbor:"overlap_ms,omitzero"`
	WaitMs        Value `json:"wait_ms,omitzero" cbor:"wait_ms,omitzero"`
	IdleMs        Value `json:"idle_ms,omitzero" cbor:"idle_ms,omitzero"`
	// SelfTimeMs is the step time without exposed communication. PeerSelfTimeMs is the baseline that it is
	// compared with, from the other ranks of the pipeline stage.
	SelfTimeMs     Value `json:"own_ms,omitzero" cbor:"own_ms,omitzero"`
	PeerSelfTimeMs Value `json:"peers_own_ms,omitzero" cbor:"peers_own_ms,omitzero"`
	// Excess is SelfTimeMs/PeerSelfTimeMs - 1.
	Excess Value `json:"own_excess,omitzero" cbor:"own_excess,omitzero"`
}

// Rank is one rank's mean step.
type Rank struct {
	Rank   int    `json:"rank" cbor:"rank"`
	Host   string `json:"host,omitempty" cbor:"host,omitempty"`
	Device *int   `json:"device,omitempty" cbor:"device,omitempty"`
	Stage  int    `json:"stage" cbor:"stage"`
	// Steps is the sample count of the means.
	Steps int `json:"steps" cbor:"steps"`
	Breakdown
}

// stepTotals accumulates a Breakdown.
type stepTotals struct {
	_                                                             struct{} `cbor:",toarray"`
	Duration, Compute, CommExposed, Overlap, Wait, Idle, SelfTime mean
	// PeerSelfTime and Excess cover only the steps in which the rank had peers.
	PeerSelfTime, Excess mean
}

// newStepTotals returns the totals of a single step. peerSelfTime is zero if unknown.
func newStepTotals(r *join.RankStep, peerSelfTime time.Duration) stepTotals {
	var t stepTotals
	t.Duration.add(r.Duration)
	t.SelfTime.add(r.SelfTime())
	if r.Capabilities.Has(model.HasCompute) {
		t.Compute.add(r.Compute)
		t.Idle.add(r.Idle())
	}
	if r.Capabilities.Has(model.HasComm) {
		t.CommExposed.add(r.ExposedComm())
	}
	if r.Capabilities.Has(model.HasCompute | model.HasComm) {
		t.Overlap.add(r.Overlap)
	}
	if r.WaitKnown {
		t.Wait.add(r.Wait)
	}
	if peerSelfTime > 0 {
		t.PeerSelfTime.add(peerSelfTime)
		t.Excess.add(r.ComparedTime - peerSelfTime)
	}
	return t
}

func (t *stepTotals) merge(other *stepTotals) {
	t.Duration.merge(other.Duration)
	t.Compute.merge(other.Compute)
	t.CommExposed.merge(other.CommExposed)
	t.Overlap.merge(other.Overlap)
	t.Wait.merge(other.Wait)
	t.Idle.merge(other.Idle)
	t.SelfTime.merge(other.SelfTime)
	t.PeerSelfTime.merge(other.PeerSelfTime)
	t.Excess.merge(other.Excess)
}

func (t *stepTotals) relativeExcess() Value {
	return Value(math.Round(t.Excess.Sum/t.PeerSelfTime.Sum*1e6) / 1e6)
}

func (t *stepTotals) breakdown() Breakdown {
	return Breakdown{
		DurationMs: t.Duration.millis(), ComputeMs: t.Compute.millis(), CommExposedMs: t.CommExposed.millis(),
		OverlapMs: t.Overlap.millis(), WaitMs: t.Wait.millis(), IdleMs: t.Idle.millis(),
		SelfTimeMs: t.SelfTime.millis(), PeerSelfTimeMs: t.PeerSelfTime.millis(), Excess: t.relativeExcess(),
	}
}

// rankTotals accumulates one rank's steps in one feed.
type rankTotals struct {
	join.Member
	Stage int `cbor:"Stage"`
	// HeatIndex is the rank's index in heatColumn.Heats.
	HeatIndex int `cbor:"Slot"`
	// Total covers partial and warm-up steps until the first complete step, and only complete steps after it.
	Total           stepTotals `cbor:"Total"`
	Latest          stepTotals `cbor:"Latest"`
	HasCompleteStep bool       `cbor:"Whole"`
	Ops             rankOps    `cbor:"Ops"`
}

func (t *rankTotals) add(step *stepTotals, isComplete bool) {
	if t.HasCompleteStep && !isComplete {
		return
	}
	if !t.HasCompleteStep && isComplete {
		t.Total, t.HasCompleteStep = stepTotals{}, true
	}
	t.Total.merge(step)
	t.Latest = *step
}

func (t *rankTotals) toRank(totals *stepTotals) Rank {
	row := Rank{Rank: t.Rank, Host: t.Host, Stage: t.Stage, Steps: totals.Duration.Count, Breakdown: totals.breakdown()}
	if t.Device != profile.Unknown {
		row.Device = new(t.Device)
	}
	return row
}
