package alert

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func newSlowRank(edit func(*Alert)) *Alert {
	a := &Alert{
		Job: "llama-70b", Kind: SlowRank, Severity: Critical, State: Firing, Ranks: []int{13}, Hosts: []string{"node001"},
		Bound: DeviceBound, Cause: "MatMul", FirstStep: 412, LastStep: 420, LostFraction: 0.14,
		Summary: "Rank 13 is slow since step 412.", Next: "check this device's clock.", Evidence: Evidence{Devices: []int{5}},
	}
	a.AddSentences("Op. v2 takes 2.1x as long.", "", "The job loses 14%.")
	edit(a)
	return a
}

func TestFormatText(t *testing.T) {
	for name, c := range map[string]struct {
		edit     func(*Alert)
		expected string
	}{
		"firing": {func(*Alert) {}, `CRITICAL slow_rank  job llama-70b  rank 13 (node001, device 5)  device-bound since step 412
  Op. v2 takes 2.1x as long.
  The job loses 14%.
  Next: check this device's clock.
`},
		"resolved": {func(a *Alert) {
			a.State, a.Reason, a.Ranks, a.Hosts = Resolved, "the job ended", []int{0, 1, 2, 7}, nil
		}, `RESOLVED slow_rank  job llama-70b  ranks 0-2, 7  device-bound from step 412 to 420
  Ended: the job ended
  It was: Op. v2 takes 2.1x as long. The job loses 14%.
  Next: check this device's clock.
`},
		"stored without sentences": {func(a *Alert) { a.Sentences, a.Next, a.Historic = nil, "", true },
			`CRITICAL slow_rank  job llama-70b  rank 13 (node001, device 5)  device-bound since step 412 (in old output)
  Rank 13 is slow since step 412. Op. v2 takes 2.1x as long. The job loses 14%.
`},
		"host without ranks": {func(a *Alert) {
			*a = Alert{Kind: Crash, Severity: Warning, Subject: "job", Hosts: []string{"node7"}, FirstStep: 9}
		}, "WARNING crash  host node7  at step 9\n"},
		"control characters": {func(a *Alert) {
			*a = Alert{Kind: Blind, Severity: Info, Subject: "job", Job: "训练\x1b[2J\n\u202e\xff", FirstStep: -1, Summary: "a\rb"}
		}, `INFO blind  job 训练\x1b[2J\n\u202e\xff
  a\rb
`},
	} {
		assert.Equal(t, c.expected, newSlowRank(c.edit).FormatText(), name)
	}
}

func TestFormatHeadline(t *testing.T) {
	for expected, edit := range map[string]func(*Alert){
		"Rank 13 on node001 is slow (device-bound, MatMul), costing 14% of step time.": func(*Alert) {},
		"Ranks 4-5 were slow in steps 412 to 420.": func(a *Alert) {
			*a = Alert{Kind: SlowRank, Severity: Warning, State: Resolved, Ranks: []int{4, 5}, FirstStep: 412, LastStep: 420}
		},
		"Rank 6 is the first suspect.": func(a *Alert) {
			*a = Alert{Kind: SlowRank, Severity: Info, Evidence: Evidence{Suspects: []Suspect{{Rank: 6}}}}
		},
		"The job hangs, waiting for rank 13 on node001 (all_gather).": func(a *Alert) { a.Kind, a.Cause = Hang, "all_gather" },
		"The job failed (exception).": func(a *Alert) {
			a.Kind, a.Cause, a.State, a.Ranks, a.Hosts = Crash, "exception", Resolved, nil, nil
		},
		"A new_kind alert is firing.": func(a *Alert) { *a = Alert{Kind: "new_kind"} },
	} {
		assert.Equal(t, expected, newSlowRank(edit).FormatHeadline())
	}
}

func TestFormatRanks(t *testing.T) {
	assert.Equal(t, "rank 3", FormatRanks([]int{3}))
	assert.Equal(t, "ranks 0-3, 5, 8-9", FormatRanks([]int{0, 1, 2, 3, 5, 8, 9}))
	assert.Equal(t, "ranks 0, 2, 4, 6, 8, 10, 12, 14-15 and 3 more",
		FormatRanks([]int{0, 2, 4, 6, 8, 10, 12, 14, 15, 20, 21, 30}))
}

func TestAddSentences_DoesNotModifyCopies(t *testing.T) {
	first := *newSlowRank(func(a *Alert) { a.AddSentences("Third.") })
	second := first
	first.AddSentences("First only.")
	second.AddSentences("Second only.")
	assert.Equal(t, "First only.", first.Sentences[3])
}
