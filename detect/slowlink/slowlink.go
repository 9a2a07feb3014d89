// Package slowlink reports process groups whose transfers, with waiting excluded,
// are slower than their baseline or than those of groups with the same traffic.
package slowlink

import (
	"maps"
	"slices"

	"monitord/detect"
	"monitord/detect/changepoint"
	"monitord/internal/alert"
	"monitord/internal/join"
	"monitord/internal/model"
	"monitord/internal/profile"
)

const (
	// peerTolerance is the ratio by which a healthy group may be slower than its class, whose routes differ.
	peerTolerance = 1.3
	// maxSizeRatio is the ratio up to which two mean message sizes are comparable.
	maxSizeRatio = 2
	// maxGroups bounds the tracked groups.
	maxGroups = 1 << 16
	// A group is dropped after expirySteps without an evaluation. That is checked every expiryInterval steps.
	expirySteps    = 96
	expiryInterval = 24
	// baselineWindow is the time constant of a group's baseline, in steps.
	baselineWindow = 64
	// The first transfers set up connections, so for initialSteps steps the baseline
	// is at most initialTolerance times the latest value.
	initialSteps     = 5
	initialTolerance = 1.1
	// Collectives that run on the host compete with the job for its CPUs, so they
	// must slow by hostMinEffect in hostConsecutiveHits steps in a row.
	hostMinEffect       = 2
	hostConsecutiveHits = 10
)

// Detector raises slow_link alerts.
type Detector struct {
	Groups map[string]*groupState `cbor:"Groups"`
	// StepCount counts the evaluated steps of all groups, and OutlierCount their transient outliers.
	StepCount    int `cbor:"Steps"`
	OutlierCount int `cbor:"Strays"`
	// Incidents holds the group names of each active incident, by alert key.
	Incidents map[string][]string `cbor:"Incidents"`
}

// groupState is the Detector's state for a group's operation with the most bytes.
type groupState struct {
	Op           profile.Op `cbor:"Op"`
	MessageBytes int64      `cbor:"Bytes"`
	// Baseline is the mean over HealthySteps steps. It, Latest and Expected are nanoseconds per byte.
	Baseline     float64              `cbor:"Usual"`
	Latest       float64              `cbor:"Pace"`
	Expected     float64              `cbor:"Expected,omitempty"`
	HealthySteps int                  `cbor:"Healthy"`
	Noise        changepoint.Noise    `cbor:"Noise"`
	Change       changepoint.Detector `cbor:"Trend"`
	OutlierCount int                  `cbor:"Strays"`
	// UnrecordedRanks holds the members that lack the slow collectives' records.
	UnrecordedRanks []int `cbor:"Unrecorded,omitempty"`
	// LastOrdinal is the latest training step in which the group was evaluated.
	LastOrdinal int `cbor:"Judged"`
	// IncidentKey is set while the group is reported. Members is set from its first slow step on.
	IncidentKey string        `cbor:"Incident,omitempty"`
	Members     []join.Member `cbor:"Members,omitempty"`
}

// Kind implements detect.Detector.
func (*Detector) Kind() alert.Kind { return alert.SlowLink }

// Observe implements detect.Detector.
func (d *Detector) Observe(c *detect.Context) {
	if !c.IsTrainingStep {
		return
	}
	if d.Groups == nil {
		d.Groups, d.Incidents = make(map[string]*groupState), make(map[string][]string)
	}
	transfers := listTransfers(c.Frame)
	classValues := make(map[transferClass][]float64)
	for _, t := range transfers {
		classValues[t.class] = append(classValues[t.class], t.op.NanosPerByte)
	}
	for _, values := range classValues {
		slices.Sort(values)
	}
	affectedKeys := make(map[string]bool)
	for _, t := range transfers {
		g := d.getGroupState(&t)
		if g == nil {
			continue
		}
		g.LastOrdinal = c.Run.TrainingStepCount
		outcome := d.updateGroupScore(c, &t, g, classValues[t.class])
		if g.Change.IsElevated() && g.IncidentKey == "" {
			g.Members = t.listMembers(c.Frame)
		}
		switch outcome {
		case changepoint.Affected:
			affectedKeys[d.addToIncident(t.group, g)] = true
		case changepoint.Recovered:
			d.removeFromIncident(c, g, "the transfer time is within the threshold again")
		case changepoint.Outlier:
			g.OutlierCount++
			d.OutlierCount++
		case changepoint.Unchanged:
		}
	}
	d.StepCount += len(transfers)
	for _, key := range slices.Sorted(maps.Keys(affectedKeys)) {
		d.raiseIncident(c, key)
	}
	if c.Run.TrainingStepCount%expiryInterval == 0 {
		d.dropExpiredGroups(c)
	}
}

// dropExpiredGroups drops the groups that no longer appear, or whose traffic is no longer comparable.
func (d *Detector) dropExpiredGroups(c *detect.Context) {
	for _, name := range slices.Sorted(maps.Keys(d.Groups)) {
		g := d.Groups[name]
		if c.Run.TrainingStepCount-g.LastOrdinal < expirySteps {
			continue
		}
		if g.IncidentKey != "" {
			d.removeFromIncident(c, g, "the slow transfers no longer occur")
		}
		d.StepCount -= g.Change.StepCount
		d.OutlierCount -= g.OutlierCount
		delete(d.Groups, name)
		for key, names := range d.Incidents {
			d.Incidents[key] = slices.DeleteFunc(names, func(other string) bool { return other == name })
		}
	}
}

// Level implements detect.LevelReporter. It is Detected only while an alert may
// still be delayed, since a group that costs too little never raises one.
func (d *Detector) Level() detect.Level {
	level := detect.NoEvidence
	for _, g := range d.Groups {
		if anomaly := g.Change.Active; anomaly != nil && anomaly.AffectedSteps < maxDelaySteps {
			return detect.Detected
		}
		if g.Change.IsAccumulating() {
			level = detect.Accumulating
		}
	}
	return level
}

// getGroupState returns the group's state, or nil if t is not comparable with its baseline.
func (d *Detector) getGroupState(t *transfer) *groupState {
	g, size := d.Groups[t.group.Name], t.class.messageBytes
	if g != nil && g.Change.Active == nil && (g.HealthySteps < 0 || !(g.Baseline >= 0)) {
		g = nil // format 1 could store a negative count, and then a baseline that is not finite
	}
	if g != nil && g.Op == t.op.Op && maxSizeRatio*min(g.MessageBytes, size) >= max(g.MessageBytes, size) {
		return g
	}
	if g != nil && g.Change.Active != nil {
		return nil
	}
	if g != nil && g.HealthySteps > initialSteps {
		g.HealthySteps-- // so that persistent new traffic replaces the baseline
		return nil
	}
	if g == nil && len(d.Groups) >= maxGroups {
		return nil
	}
	g = &groupState{Op: t.op.Op, MessageBytes: size}
	d.Groups[t.group.Name] = g
	return g
}

// updateGroupScore adds a step to a group's change-point test, and to its baseline
// if it is healthy. classValues holds the sorted values of the groups in t's class.
func (d *Detector) updateGroupScore(c *detect.Context, t *transfer, g *groupState, classValues []float64) changepoint.Outcome {
	value, floor := t.op.NanosPerByte, c.Settings.SlowLinkFloor
	if g.Latest > 0 {
		// The clip keeps a fault or a recovery out of the noise estimate.
		g.Noise.Add(min(max(value, g.Latest)/min(value, g.Latest)-1, 2*floor))
	}
	g.Latest = value
	g.Expected = value
	if g.HealthySteps >= changepoint.MinHits {
		g.Expected = g.Baseline
	}
	limit := g.Expected
	if peers := detect.MedianOfOthers(classValues, value); !t.group.PointToPoint && peers*peerTolerance < limit {
		g.Expected, limit = peers, peers*peerTolerance
	}
	effect := value/limit - 1
	if effect <= floor && g.Change.Active == nil {
		g.updateBaseline(value)
	}
	thresholds := changepoint.Thresholds{
		MinEffect:    floor,
		StdDev:       g.Noise.StdDev() * changepoint.SmallSampleFactor(float64(2*g.Noise.Count)),
		OutlierCount: float64(d.OutlierCount - g.OutlierCount),
		StepCount:    float64(d.StepCount - g.Change.StepCount),
	}
	if capabilities := c.Frame.Ranks[0].Capabilities; capabilities.Has(model.HasCompute) && !capabilities.Has(model.HasDevice) {
		thresholds.MinEffect, thresholds.ConsecutiveHits = max(floor, hostMinEffect), hostConsecutiveHits
	}
	sample := c.NewSample(effect, t.totalTime*(1-g.Expected/value))
	g.updateUnrecordedRanks(c.Frame, t.group, sample.Excess)
	if len(g.UnrecordedRanks) > 0 {
		thresholds.ConsecutiveHits = changepoint.WindowSteps
	}
	return g.Change.Observe(sample, &thresholds, c.Baseline.StepTimeBefore)
}

func (g *groupState) updateBaseline(value float64) {
	g.HealthySteps = min(g.HealthySteps+1, baselineWindow)
	g.Baseline += (value - g.Baseline) / float64(g.HealthySteps)
	if g.HealthySteps <= initialSteps {
		g.Baseline = min(g.Baseline, initialTolerance*value)
	}
}

// updateUnrecordedRanks keeps the members whose lost records cover half the excess
// in every slow step. If such a member arrived late, the others' wait looks like transfer time.
func (g *groupState) updateUnrecordedRanks(f *join.Frame, group *join.GroupStep, excess float64) {
	var ranks []int
	for _, m := range group.Members {
		r := &f.Ranks[m]
		isContinued := !g.Change.IsElevated() || slices.Contains(g.UnrecordedRanks, r.Rank)
		if r.MissingCollectiveTime > 0 && 2*float64(r.MissingCollectiveTime) > excess && isContinued {
			ranks = append(ranks, r.Rank)
		}
	}
	g.UnrecordedRanks = ranks
}
