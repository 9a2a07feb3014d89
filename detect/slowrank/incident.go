package slowrank

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"monitord/detect"
	"monitord/detect/changepoint"
	"monitord/detect/diagnosis"
	"monitord/internal/alert"
	"monitord/internal/join"
)

// maxListedPeers bounds the peers that an alert lists.
const maxListedPeers = 8

// incident is one slow_rank alert: one rank, or ranks of one node that slowed together for one cause.
type incident struct {
	// Members holds every rank that has been part of it, and ActiveCount counts those that still are.
	Members     []join.Member       `cbor:"Members"`
	ActiveCount int                 `cbor:"Active"`
	Onset       changepoint.Sample  `cbor:"Onset"`
	Bound       alert.Bound         `cbor:"Bound"`
	Cause       string              `cbor:"Cause,omitempty"`
	Diagnosis   diagnosis.Diagnosis `cbor:"Why"`
	Window      *windowDiagnosis    `cbor:"Window,omitempty"`
}

// addToDiagnosis adds a rank's step. Without a peer, the reference is a healthy step of its stage.
func addToDiagnosis(c *detect.Context, d *diagnosis.Diagnosis, o *observation) {
	selfTime := diagnosis.Comparison{Actual: o.Self, Expected: o.Expected}
	if o.peer != nil {
		d.Add(o.StepSummary, o.peer.StepSummary, selfTime, diagnosis.CompareDeviceTime(o.StepSummary, o.peer.StepSummary))
		return
	}
	device := diagnosis.Comparison{Actual: float64(o.Compute), Expected: o.state.Baseline.Compute}
	d.Add(o.StepSummary, cmp.Or(c.Baseline.HealthyStep(o.Stage), o.StepSummary), selfTime, device)
}

// updatePending adds an elevated step of a rank that is not reported yet to its pending diagnosis, and
// discards that when the CUSUM returns to zero.
func updatePending(c *detect.Context, o *observation) {
	state := o.state
	switch {
	case state.isReported():
	case state.Change.Cusum == 0:
		state.Pending = nil
	case o.effect() > c.Settings.SlowRankFloor+tuning.healthyStdDevs*o.stdDev:
		state.Pending = cmp.Or(state.Pending, &diagnosis.Diagnosis{})
		addToDiagnosis(c, state.Pending, o)
	}
}

// addToIncident returns the key of a reported rank's incident, which it starts or joins if it has none.
func (d *Detector) addToIncident(c *detect.Context, o *observation) string {
	state := o.state
	if state.IncidentKey != "" {
		return state.IncidentKey
	}
	// The rank's earlier outliers were probably this fault.
	for class, count := range state.OutlierCounts {
		d.OutlierCounts[class] -= count
	}
	clear(state.OutlierCounts[:])

	earlier := cmp.Or(state.Pending, &diagnosis.Diagnosis{})
	state.Pending = nil
	first := earlier.Clone()
	addToDiagnosis(c, &first, o)
	bound, onset := first.ClassifyBound(o.Capabilities), state.Change.Active.Onset
	cause := first.Explain(bound, diagnosis.Reference{}).Cause
	state.IncidentKey = fmt.Sprintf("%s rank %d", alert.SlowRank, o.Rank)
	for _, key := range slices.Sorted(maps.Keys(d.Incidents)) {
		other := d.Incidents[key]
		distance := max(other.Onset.Ordinal-onset.Ordinal, onset.Ordinal-other.Onset.Ordinal)
		isSameNode := detect.NodeKey(other.Members[0]) == detect.NodeKey(o.Member)
		isSameCause := other.Cause == cause || !diagnosis.IsSpecific(other.Cause) && !diagnosis.IsSpecific(cause)
		if distance <= tuning.incidentMergeSteps && other.Bound == bound && isSameNode && isSameCause {
			state.IncidentKey = key
		}
	}
	in := d.Incidents[state.IncidentKey]
	if in == nil {
		in = &incident{Onset: onset, Bound: bound, Cause: cause, Diagnosis: *earlier}
		d.Incidents[state.IncidentKey] = in
	}
	index, found := slices.BinarySearchFunc(in.Members, o.Rank, func(m join.Member, rank int) int { return m.Rank - rank })
	if !found {
		in.Members = slices.Insert(in.Members, index, o.Member)
	}
	in.ActiveCount++
	return state.IncidentKey
}

func (d *Detector) removeFromIncident(c *detect.Context, state *rankState) {
	in := d.Incidents[state.IncidentKey]
	in.ActiveCount--
	if in.ActiveCount == 0 {
		delete(d.Incidents, state.IncidentKey)
		c.Resolve(state.IncidentKey, "self time is within the threshold again")
	}
	state.IncidentKey = ""
}

// raiseIncident raises the alert under key. It describes o, the incident's costliest rank.
func (d *Detector) raiseIncident(c *detect.Context, key string, o *observation, stage []*observation) {
	in, anomaly := d.Incidents[key], o.state.Change.Active
	addToDiagnosis(c, &in.Diagnosis, o)
	in.Bound = in.Diagnosis.ClassifyBound(o.Capabilities)
	var peers []int
	for _, peer := range stage {
		if !peer.state.isReported() {
			peers = append(peers, peer.Rank)
		}
	}
	slices.Sort(peers)
	var reference diagnosis.Reference
	if o.peer != nil {
		reference = diagnosis.Reference{PeerCount: max(len(peers), 1), SameStage: c.Frame.Stages > 1}
	}
	explanation := in.Diagnosis.Explain(in.Bound, reference)
	in.Cause = explanation.Cause
	if c.Feed.Info().PhasesOnly {
		explanation = in.refinePhases(c, o, explanation)
	}
	finding := alert.Alert{
		Kind: alert.SlowRank, Severity: alert.Warning, Bound: in.Bound, Cause: explanation.Cause,
		LostFraction: anomaly.LostFraction(),
		Next:         alert.Remediation(in.Bound, explanation.Cause),
		Evidence: alert.Evidence{
			Numbers:     explanation.Numbers,
			Differences: explanation.Differences,
			Peers:       slices.Clone(peers[:min(len(peers), maxListedPeers)]),
		},
	}
	if in.Bound == alert.DeviceBound {
		finding.Severity = c.Settings.HardwareSeverity(finding.LostFraction, anomaly.AffectedSteps)
	}
	detect.SetFaultyRanks(&finding, in.Members)
	finding.Evidence.Numbers["affected_steps"] = float64(anomaly.AffectedSteps)
	finding.Evidence.Numbers["noise_fraction"] = alert.Round(o.stdDev)

	onset := c.Run.Onset(in.Onset)
	finding.Summary = formatOpening(in, onset.Step)
	if len(in.Members) > 1 {
		finding.AddSentences(fmt.Sprintf("Rank %d costs the most.", o.Rank))
		finding.Next = "check the node as a whole, starting with that rank: " + finding.Next
	}
	finding.AddSentences(explanation.Sentences...)
	blockedCount := max(len(c.Frame.Ranks), c.Frame.World) - len(in.Members)
	finding.AddSentences(alert.FormatCost(finding.LostFraction, blockedCount, len(in.Members)))
	if current := c.Firing(key); in.Window != nil && current != nil && current.Cause != finding.Cause {
		c.Amend(key, finding, onset)
	} else {
		c.Raise(key, finding, onset)
	}
}

func formatOpening(in *incident, onsetStep int64) string {
	bound := ""
	if in.Bound != alert.UnknownBound {
		bound = fmt.Sprintf(", %s-bound,", in.Bound)
	}
	return fmt.Sprintf("%s %s slow%s since step %d.",
		detect.DescribeMembers(in.Members), alert.Pluralize(len(in.Members), "is", "are"), bound, onsetStep)
}
