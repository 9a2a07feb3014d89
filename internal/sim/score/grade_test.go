package score

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"monitord/internal/alert"
	"monitord/internal/sim"
)

func TestGrade_DetectsEachMismatch(t *testing.T) {
	for miss, corrupt := range map[string]func(r *Result, i *Incident){
		"":                                  func(*Result, *Incident) {},
		"no slow_rank":                      func(_ *Result, i *Incident) { i.Paged = false },
		"slow_rank reported healthy rank 4": func(_ *Result, i *Incident) { i.NamedRanks = []int{3, 4} },
		"slow_rank reported healthy rank 3": func(_ *Result, i *Incident) { i.RaisedStep = 19 },
		"slow_rank reported healthy hosts node001": func(_ *Result, i *Incident) { i.Hosts = []string{"node001"} },
		"missed rank 5":                   func(r *Result, _ *Incident) { r.Label.Ranks = []int{3, 5} },
		"bound device, not host":          func(_ *Result, i *Incident) { i.Bound = alert.DeviceBound },
		`cause "gc", not dataloader`:      func(_ *Result, i *Incident) { i.Cause = "gc" },
		"never resolved":                  func(r *Result, _ *Incident) { r.Label.LastStep = 30 },
		"resolved while the fault lasted": func(_ *Result, i *Incident) { i.ResolvedWhileRunning = true },
		"2 alerts for one incident":       func(r *Result, i *Incident) { r.Incidents = append(r.Incidents, *i) },
		"a false step_regression": func(r *Result, _ *Incident) {
			r.Incidents = append(r.Incidents, Incident{Kind: alert.StepRegression, Paged: true})
		},
	} {
		r := Result{
			View: Profiler, Job: sim.Job{Steps: 40},
			Label: sim.Label{
				Kind: "slow_rank", Ranks: []int{3}, Hosts: []string{"node000"}, Bound: "host", Cause: "dataloader",
				FirstStep: 20, LastStep: 39, LostFraction: 0.25,
			},
			Incidents: []Incident{{
				Kind: alert.SlowRank, Ranks: []int{3}, Bound: alert.HostBound, Cause: "dataloader", LostFraction: 0.2,
				NamedRanks: []int{3}, Paged: true, RaisedStep: 23, FirstDetectedStep: 22,
			}},
		}
		corrupt(&r, &r.Incidents[0])
		r.grade()
		assert.Equal(t, miss, r.Miss)
		if miss == "" {
			assert.Contains(t, FormatTable([]Result{r}), "| **All** | 1 of 1 | 3 | 0.050 | - | - |")
		}
	}
}
