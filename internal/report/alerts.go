package report

import (
	"cmp"
	"slices"

	"monitord/internal/advisor"
	"monitord/internal/alert"
)

const (
	// maxResolvedAlerts limits the resolved alerts per job.
	maxResolvedAlerts = 200
	// maxComparedRanks limits the faulty ranks, and separately the peers, in Alert.Compared.
	maxComparedRanks = 8
)

// Alert is an alert.Alert with the report's annotations.
type Alert struct {
	alert.Alert
	// Headline is a one-sentence summary of the subject, cause and cost.
	Headline string `json:"headline" cbor:"-"`
	// Silenced is set when a silence suppresses the alert's notifications.
	Silenced bool `json:"silenced" cbor:"silenced"`
	// Compared holds the mean step of the faulty ranks and their peers since the alert fired.
	Compared []Rank `json:"compared,omitempty" cbor:"compared,omitempty"`
	// Findings are the advisor's findings for the faulty ranks.
	Findings  []advisor.Finding `json:"findings,omitempty" cbor:"findings,omitempty"`
	RootCause RootCauseAnalysis `json:"second_look,omitzero" cbor:"second_look,omitzero"`
}

// isFault reports whether the severity is at least warning.
func (a *Alert) isFault() bool { return a.Severity.AtLeast(alert.Warning) }

func (a *Alert) isFiring() bool { return a.State == alert.Firing }

// comparedRanks returns up to maxComparedRanks faulty ranks, then as many suspects and peers.
func (a *Alert) comparedRanks() []int {
	first := func(ranks []int) []int { return ranks[:min(len(ranks), maxComparedRanks)] }
	ranks := slices.Clone(first(a.Ranks))
	var others []int
	for _, s := range a.Evidence.Suspects {
		others = append(others, s.Rank)
	}
	for _, rank := range first(append(others, a.Evidence.Peers...)) {
		if !slices.Contains(ranks, rank) {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// urgencyOrder returns a sort key, lowest first: firing faults, resolved faults, firing notices, resolved
// notices.
func (a *Alert) urgencyOrder() int {
	urgency := 2 * slices.Index([]alert.Severity{alert.Critical, alert.Warning, alert.Info}, a.Severity)
	if a.isFiring() && a.isFault() {
		return urgency / 2
	}
	if a.isFiring() {
		return urgency + 1
	}
	return urgency + 2
}

// compareUrgency orders by urgencyOrder, then alerts that name ranks first, then by cost and recency.
func compareUrgency(a, b Alert) int {
	return cmp.Or(
		cmp.Compare(a.urgencyOrder(), b.urgencyOrder()), cmp.Compare(min(len(b.Ranks), 1), min(len(a.Ranks), 1)),
		cmp.Compare(b.LostFraction, a.LostFraction),
		b.Since.Compare(a.Since), cmp.Compare(a.ID, b.ID),
	)
}

// alertList holds a job's alerts in insertion order.
type alertList []Alert

func (l alertList) find(id string) *Alert {
	for i := len(l) - 1; i >= 0; i-- {
		if l[i].ID == id {
			return &l[i]
		}
	}
	return nil
}

// upsert adds an alert, or replaces the one with its id.
func (l *alertList) upsert(a alert.Alert) {
	if old := l.find(a.ID); old != nil {
		old.Alert = a
		return
	}
	*l = append(*l, Alert{Alert: a})
}

// trim drops the oldest resolved alerts above maxResolvedAlerts, and returns their ids.
func (l *alertList) trim() (dropped []string) {
	excess := -maxResolvedAlerts
	for i := range *l {
		if !(*l)[i].isFiring() {
			excess++
		}
	}
	*l = slices.DeleteFunc(*l, func(a Alert) bool {
		if a.isFiring() || len(dropped) >= excess {
			return false
		}
		dropped = append(dropped, a.ID)
		return true
	})
	return dropped
}
