package report

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/alert"
	"monitord/internal/engine"
	"monitord/internal/model"
	"monitord/internal/profile"
)

// renderAll returns the document as JSON, as the text report and as the status text.
func (f *fixture) renderAll() []string {
	doc := f.Document()
	var text, status strings.Builder
	require.NoError(f.t, doc.WriteText(&text))
	require.NoError(f.t, doc.WriteStatus(&status, f.clock))
	return []string{encodeJSON(f.t, doc), text.String(), status.String()}
}

func TestDocument_OutcomeAttemptsAndSchedulerID(t *testing.T) {
	f := newFixture(t)
	f.Update([]engine.Status{
		{
			Job:         "a",
			Steps:       5,
			Ended:       true,
			Outcome:     model.OutcomeCancelled,
			Attempts:    make([]model.Attempt, 3),
			SchedulerID: "42",
		},
		{Job: "b", Steps: 5},
	})
	f.commit(f.Save)
	outputs := f.restart().renderAll()
	assert.Regexp(
		t,
		`"outcome":"cancelled","attempts":3,"scheduler_id":"42".*"outcome":"unknown","attempts":1,"alerts"`,
		outputs[0],
	)
	assert.NotContains(t, outputs[0], "goodput")
	assert.Contains(t, outputs[1], "3 attempts, scheduler id 42, cancelled")
	assert.Regexp(t, `a +0 +5  cancelled`, outputs[2])
}

func TestVerdict_NeverNoFaultWithoutEvaluation(t *testing.T) {
	for expected, status := range map[string]engine.Status{
		"Not evaluated: all streams are excluded.": {Steps: 40, NotEvaluated: "all streams are excluded"},
		"The job failed after 40 steps":            {Steps: 40, Outcome: model.OutcomeFailed},
		"No step has been seen.":                   {},
	} {
		f := newFixture(t)
		status.Job, status.Excluded = "j", []profile.InputError{{Path: "/runs/j/rank1.jsonl", Message: "permission denied"}}
		f.Update([]engine.Status{status})
		for _, output := range f.renderAll() {
			assert.Contains(t, output, expected)
			assert.Regexp(t, `/runs/j/rank1.jsonl.*permission denied`, output)
			assert.NotContains(t, output, "No fault")
		}
	}
}

func TestVerdict_CrashMentionsLaterAttempt(t *testing.T) {
	f, crash := newFixture(t), newSlowRankAlert("j", 1)
	crash.Kind, crash.Cause, crash.State = alert.Crash, "exception", alert.Resolved
	f.recordAlert(crash)
	f.Update([]engine.Status{{Job: "j", Steps: 9, Outcome: model.OutcomeFinished, Attempts: make([]model.Attempt, 2)}})
	assert.Regexp(t, `rank 1 on node0 \(exception\)\. A later attempt finished\.$`, f.Document().Jobs[0].Verdict)
}

func TestGoodput_FromFramesAndAlertsAcrossDaemonRestart(t *testing.T) {
	recordSteps := func(f *fixture, first, end int64) {
		for step := first; step < end; step++ {
			frame := newFrame("j", step, 4, -1)
			frame.Start = time.Unix(1e9, 1).Add(time.Duration(step) * 100 * ms).UnixNano()
			f.recordFrame(frame)
		}
	}
	before := newFixture(t)
	recordSteps(before, 0, 50)
	before.commit(before.Save)
	recordSteps(before, 50, 60) // lost in the daemon's crash

	f := before.restart()
	recordSteps(f, 60, 100)
	slow := newSlowRankAlert("j", 1)
	slow.FirstStep, slow.LastStep, slow.Since = 50, 99, time.Unix(1e9+5, 1)
	hang := alert.Alert{ID: "hang", Job: "j", Kind: alert.Hang, Severity: alert.Critical, State: alert.Firing}
	hang.Evidence.Numbers = map[string]float64{"silent_s": 80}
	f.Update([]engine.Status{{Job: "j", World: 4, Steps: 100, Alerts: []alert.Alert{slow, hang}}})

	outputs := f.renderAll()
	assert.Contains(t, outputs[0], `"goodput":{"fraction":0.1,"wall_s":90,"productive_s":9,"lost_s":{"checkpoint":0,`+
		`"downtime":0,"hang":80,"redone":0,"slow_rank":1,"stall":0,"startup":0,"unknown":0},`+
		`"lost_device_hours":0.09,"source":"msmonitor"}`)
	assert.Regexp(t, `(?s)Goodput: 10.0% of 1m30s.*hang +1m20s +88.9%.*slow_rank +1.00s +1.1%`, outputs[1])
}

func TestGoodput_ProcessStartAloneListsNoJob(t *testing.T) {
	f := newFixture(t)
	start := profile.LogEvent{Kind: profile.ProcessStarted, Time: f.clock.UnixNano()}
	f.Apply(engine.LogEventAccepted{Job: "j", Feed: profile.TrainingLog, Event: start})
	f.commit(f.Save)
	assert.Empty(t, f.Document().Jobs)
	f.clock = f.clock.Add(2 * unlistedJobTimeout)
	f.commit(f.Save)
	assert.Empty(t, f.store)
}

func TestTransports_SumRankTotalsOnly(t *testing.T) {
	f := newFixture(t)
	frame := newFrame("j", 0, 2, -1)
	for _, rank := range frame.Ranks {
		rank.Collectives[0].Bytes = 0
		rank.Links = []profile.Link{
			{From: rank.Rank, To: profile.Unknown, Transport: "HCCS", Bytes: 15e6, Transit: ms},
			{From: rank.Rank, To: 1 - rank.Rank, Transport: "HCCS", Bytes: 15e6, Transit: ms},
		}
	}
	f.recordFrame(frame)
	job := f.Document().Jobs[0]
	assert.Equal(t, []Transport{{Transport: "HCCS", Bytes: 30e6, TransitMs: 2, Bandwidth: 15}}, job.Stats.Transports)
	assert.Empty(t, job.Notes, "link traffic includes sizes")
}
