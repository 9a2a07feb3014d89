package page_test

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/alert"
	"monitord/internal/engine"
	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/internal/report"
)

// addEndedJob adds an ended job with a resolved slow_rank alert.
func (f *fixture) addEndedJob(name string, lostFraction float64) {
	f.addFrames(name, 2, 1, 20)
	slow := newAlert(name, alert.SlowRank, 1)
	slow.State, slow.Reason, slow.LostFraction = alert.Resolved, "the job ended", lostFraction
	f.raise(slow)
	f.history.Apply(engine.JobEnded{Job: name})
}

func TestFleetView_EndedJobsSortedByTheCostInTheirVerdict(t *testing.T) {
	f := newFixture(t)
	for name, lostFraction := range map[string]float64{"a": 0.15, "b": 0.34, "c": 0.105, "d": 0.23} {
		f.addEndedJob(name, lostFraction)
	}
	notice := newAlert("d", alert.Imbalance, 0)
	notice.Severity, notice.LostFraction = alert.Info, 0.74
	f.setStatus(engine.Status{Job: "d", Ranks: 2, Steps: 20, LostFraction: 0.74, Alerts: []alert.Alert{notice}})
	f.openSaved("")

	assert.Equal(t, []string{"b", "d", "a", "c"}, f.getColumn("Jobs", "Job"))
	costs := f.getColumn("Jobs", "Step time lost")
	require.Equal(t, []string{"34%", "23%", "15%", "10%"}, costs)
	for i, verdict := range f.getColumn("Jobs", "Verdict") {
		assert.Contains(t, verdict, "costing "+costs[i])
	}
	f.activate("By name")
	assert.Equal(t, []string{"a", "b", "c", "d"}, f.getColumn("Jobs", "Job"))
}

func TestJobView_UnevaluatedJobNeverReadsNoFault(t *testing.T) {
	f := newFixture(t)
	f.setStatus(engine.Status{
		Job: "locked", Ranks: 2, Steps: 4, NotEvaluated: "all 2 streams are excluded",
		Excluded: []profile.InputError{{Path: "/data/runs/locked/rank0.jsonl", Message: "permission denied"}},
	})
	f.openSaved("")
	assert.Regexp(t, `(?s)NOT EVALUATED.*all 2 streams are excluded.*rank0.jsonl\s+permission denied`, f.getText("main"))
	assert.NotContains(t, f.getText("main"), "No fault")
	f.setFragment("view=jobs")
	assert.Equal(t, "1 job not evaluated.", f.getText("h1"))
	assert.NotContains(t, f.getText("main"), "No fault")
}

func TestJobView_LivePageShowsNoticesOfFinishedProfile(t *testing.T) {
	f := newFixture(t)
	f.simulate("short", newSlowKernelJob(0, 3))
	for _, event := range f.engine.Finish() {
		f.history.Apply(event)
	}
	f.history.Update(f.engine.Jobs())
	f.openLive("")
	assert.Regexp(t, `(?s)^NOTICE.*Rank \d is the first suspect`, f.getText(".banner"))
	assert.Equal(t, []string{"NOTICE"}, f.getColumn("Alerts", "State"))
}

func TestJobView_ShowsOnlyItsOwnProblemsAndNotes(t *testing.T) {
	f := newFixture(t)
	f.addLosses("logged", 10, func(int64) float64 { return 2 })
	f.addFrames("profiled", 2, -1, 10)
	for _, job := range []string{"logged", "profiled"} {
		f.history.Apply(
			engine.ProblemsFound{Job: job, Problems: []profile.InputError{{Path: job + ".txt", Message: "bad"}}},
		)
	}
	f.openSaved("job=profiled")
	assert.Equal(t, []string{"profiled.txt"}, f.getColumn("Problems", "Path"))
	assert.NotContains(t, f.getText("main"), "No rank breakdown")
	f.setFragment("job=logged")
	assert.Contains(t, f.getText("main"), "No rank breakdown")
}

func TestJobView_CostliestEvictedJobKeepsStatisticsAndOthersExplain(t *testing.T) {
	f := newFixture(t)
	f.addEndedJob("costly", 0.5)
	f.history.Apply(engine.JobEvicted{Job: "costly"})
	for i := range 10 {
		name := fmt.Sprint("healthy", i)
		f.addFrames(name, 2, -1, 5)
		f.history.Apply(engine.JobEvicted{Job: name})
	}
	_, err := f.history.Save()
	require.NoError(t, err)
	f.openLive("job=costly")
	assert.Contains(t, f.getText("main"), "Mean step per rank")
	f.setFragment("job=healthy0")
	assert.Contains(t, f.getText("main"), "The statistics of this job were dropped")
}

func TestJobView_GoodputTimeline(t *testing.T) {
	f := newFixture(t)
	f.addRestartedJob("restarted")
	f.openLive("")
	f.waitForText("scheduler id 4815162", "2 attempts", "finished", "57%",
		"Start-up 60 s", "Redone steps 50 s", "Downtime 60 s", "Checkpoints 20 s")
	assert.Subset(t, getLabelTexts(f.getCanvasLabels("timeline")), []string{"steps 1–150", "steps 101–250"})
	f.run(chromedp.Focus(chromedp.CSS(`canvas[data-key=timeline]`)), chromedp.KeyEvent(kb.ArrowLeft))
	f.waitForText("in the attempt with steps 101–250: productive 100%")
}

func getLabelTexts(labels []canvasLabel) []string {
	texts := make([]string, len(labels))
	for i, label := range labels {
		texts[i] = label.Text
	}
	return texts
}

// getSpikyLoss falls from 12, spikes to 6 for 12 steps, and ends with NaN at step 4000.
func getSpikyLoss(step int64) float64 {
	switch {
	case step >= 2000 && step < 2012:
		return 6
	case step == 4000:
		return math.NaN()
	default:
		return 2 + 10/float64(step)
	}
}

func TestJobView_LossChartShowsStartSpikeAndNaN(t *testing.T) {
	f := newFixture(t)
	f.addLosses("spiky", 4000, getSpikyLoss)
	f.openSaved("")
	assert.Regexp(t, `Latest loss\s+NaN or infinite`, f.getText("main"))
	assert.Contains(t, getLabelTexts(f.getCanvasLabels("Loss")), "12.0", "the scale must include the first loss")

	box := evaluate[struct{ Left, Right, Y float64 }](f.tab, `(canvas => {
		canvas.scrollIntoView();
		const {left, right, top} = canvas.getBoundingClientRect();
		return {left: left + computeLayout(canvas, 1).left, right, y: top + 50};
	})(document.querySelector('canvas[data-key=Loss]'))`)
	points := f.history.Document().Jobs[0].Charts.Log
	spikeIndex := slices.IndexFunc(points, func(point report.LogPoint) bool { return point.Last >= 2000 })
	x := box.Left + (box.Right-box.Left)*(float64(spikeIndex)+0.5)/float64(len(points))
	f.run(chromedp.MouseClickXY(x, box.Y))
	f.waitForText("highest 6.00")
}

func TestJobView_LongHostNamesHaveDistinctLabels(t *testing.T) {
	f := newFixture(t)
	f.addFrames("large", 96, 77, 5)
	f.openSaved("")
	for _, width := range []int64{phoneWidth, desktopWidth} {
		f.setWidth(width)
		labels := getLabelTexts(f.getCanvasLabels("heat map"))
		for host := range 12 {
			suffix := fmt.Sprintf("-%03d", host)
			hasSuffix := func(label string) bool { return strings.HasSuffix(label, suffix) }
			assert.True(t, slices.ContainsFunc(labels, hasSuffix), "%s in %q", suffix, labels)
		}
	}
}

func TestRankView_OpensFromTableAndHeatMap(t *testing.T) {
	f := newFixture(t)
	f.addFrames("large", 96, 77, 10)
	f.openLive("order=rank")
	f.execute(`document.querySelector('section[data-key="Mean step per rank"] tr[data-key="3"] a').click()`)
	f.waitForText("Rank 3 on gpu-a100-prod-000", "Step by step")

	f.setFragment("job=large")
	point := evaluate[struct{ X, Y float64 }](f.tab,
		`(({x, y}) => ({x: x + 300, y: y + 9.5 * 20}))(document.querySelector('canvas').getBoundingClientRect())`)
	f.run(chromedp.MouseClickXY(point.X, point.Y))
	f.waitForText("Rank 77 on gpu-a100-prod-009", "+33%", "Step by step")
	assert.Equal(t, []string{"80.0", "70.0", "10.0", "20.0", "0"}, f.getColumn("Against its peers", "This rank"))
	assert.Equal(t, []string{"60.0", "50.0", "10.0", "40.0", "20.0"}, f.getColumn("Against its peers", "Peers"))
	assert.Equal(t, []string{"20.0"}, f.getColumn("Communication operations", "This rank"))
}

func TestAlertView_HangShowsWaitsStacksAndPeers(t *testing.T) {
	f := newFixture(t)
	f.addFrames("hung", 8, -1, 10)
	f.raise(newHangAlert("hung"))
	f.openLive("job=hung&alert=hung-hang")
	const card = "Who waits for whom"
	assert.Equal(t, []string{"► rank 5", "ranks 4, 6–7 (3)", "ranks 0–3 (4)"}, f.getColumn(card, "Ranks"))
	assert.Equal(t, []string{"no collective", "all_gather", "all_reduce"}, f.getColumn(card, "Blocked in"))
	assert.Equal(t, []string{"–", "4711", "912"}, f.getColumn(card, "Sequence number"))
	assert.Equal(t, []string{"–", "rank 5", "ranks 4–7 (4)"}, f.getColumn(card, "Waits for"))
	assert.Len(t, f.getColumn("The faulty ranks beside their peers", "Rank"), 8)
	f.waitForText("read_shard data.py:88", "4 outer frames")

	f.execute("document.querySelector('summary').click()")
	f.refresh()
	assert.Contains(t, f.getText("main"), "module.py:10", "an update must not collapse the stack")
}

func TestAlertView_CrashShowsFirstFailureAndGoodput(t *testing.T) {
	f := newFixture(t)
	f.addRestartedJob("restarted")
	f.raise(newCrashAlert("restarted"))
	f.openSaved("")
	assert.Contains(t, f.getText("h1"), "(out_of_memory). A later attempt finished.")
	f.activate("See the evidence")
	f.waitForText("torch.OutOfMemoryError", "slurm-4815162.out:812", "Redone steps")
}

func TestAlertView_SlowLinkShowsOtherGroupsAndRanks(t *testing.T) {
	f := newFixture(t)
	f.addFrames("llama", 8, -1, 10)
	slowLink := newAlert("llama", alert.SlowLink, 5)
	slowLink.Evidence.Group = "dp1"
	f.raise(slowLink)
	f.openSaved("job=llama&alert=llama-slow_link")
	assert.Equal(t, []string{"dp1", "dp0"}, f.getColumn("The group beside other groups", "Group"))
	assert.Len(t, f.getColumn("The faulty ranks beside their peers", "Rank"), 8)
}

func TestAlertView_ResolvedAlertKeepsNextStepInPastTense(t *testing.T) {
	f := newFixture(t)
	f.addEndedJob("ended", 0.2)
	f.history.SetRootCause("ended", "ended-slow_rank", report.RootCauseAnalysis{
		Status: report.AnalysisSucceeded, Text: "MatMul takes twice as long.",
	})
	f.openLive("job=ended&alert=ended-slow_rank")
	f.waitForText("RESOLVED", "was slow in steps 10 to 19", "Resolved: the job ended",
		"While it was firing: ", "Next: Check the node.", "MatMul takes twice as long.")
	assert.NotContains(t, strings.ToLower(f.getText("main")), "success")
}

func TestAlertView_HardwareEvidenceAndHostHistory(t *testing.T) {
	f := newFixture(t)
	for _, job := range []string{"earlier", "llama"} {
		f.addFrames(job, 8, 5, 10)
		slow := newAlert(job, alert.SlowRank, 5)
		slow.Evidence.Hardware = newHardwareEvidence(5)
		f.raise(slow)
	}
	f.openLive("job=llama&alert=llama-slow_rank")
	f.waitForText(
		"GPU 5 on gpu-a100-prod-000",
		"thermal slowdown",
		"Xid 48: double-bit ECC error",
		"at fault in 2 jobs this week",
	)
	assert.Equal(t, []string{"1,110", "91", "410"}, f.getColumn("Hardware", "Device")[:3])
	assert.Equal(t, []string{"1,980", "62", "430"}, f.getColumn("Hardware", "Others"))

	f.activate("Hosts")
	f.waitForText("Hosts that were at fault")
	assert.Equal(t, []string{"2"}, f.getColumn("Hosts", "Jobs"))
}

// findLayoutErrors lists text that is broken within a short word, text columns narrower than
// 100 px that wrap, and content that is wider than the viewport outside a scrolling table.
const findLayoutErrors = `(() => {
	const errors = [], range = new Range();
	const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
	const countLines = () => new Set([...range.getClientRects()].map(rect => Math.round(rect.bottom))).size;
	while (walker.nextNode()) {
		const node = walker.currentNode;
		if (node.parentElement.closest('script, .visually-hidden')) continue;
		for (const word of node.data.matchAll(/(?<!\S)[A-Za-z]{2,20}(?!\S)/g)) {
			range.setStart(node, word.index);
			range.setEnd(node, word.index + word[0].length);
			if (countLines() > 1) errors.push('broken word: ' + word[0]);
		}
		range.selectNode(node);
		const box = range.getBoundingClientRect();
		if (countLines() > 2 && box.width < 100) errors.push('narrow column: ' + node.data);
		if (box.right > innerWidth && !node.parentElement.closest('table:not(.stacked), header')) errors.push('overflow: ' + node.data);
	}
	if (document.documentElement.scrollWidth > innerWidth) errors.push('the page scrolls horizontally');
	return errors;
})()`

func (f *fixture) assertCanvasLabelsDoNotOverlap(view string) {
	type canvas struct {
		Key   string
		Width float64
	}
	const listCanvases = `[...document.querySelectorAll('canvas')].map(c => ({key: c.dataset.key, width: c.clientWidth}))`
	for _, c := range evaluate[[]canvas](f.tab, listCanvases) {
		labels := f.getCanvasLabels(c.Key)
		for i, a := range labels {
			assert.True(f.t, a.Left >= -1 && a.Right <= c.Width+1, "%s: %q is clipped in %s", view, a.Text, c.Key)
			for _, b := range labels[:i] {
				overlaps := a.Left < b.Right && b.Left < a.Right && a.Top < b.Bottom && b.Top < a.Bottom
				assert.False(f.t, overlaps, "%s: %q overlaps %q in %s", view, a.Text, b.Text, c.Key)
			}
		}
	}
}

func TestLayout_EveryViewFitsPhoneAndDesktop(t *testing.T) {
	f := newFixture(t)
	f.simulate("llama-8b", newSlowKernelJob(20, 40))
	slow := f.history.Document().Job("llama-8b").Alerts[0].Alert
	slow.Evidence.Hardware = newHardwareEvidence(5)
	f.raise(slow)
	f.addFrames("llama-70b", 1024, 613, 12)
	f.raise(newAlert("llama-70b", alert.SlowRank, 613))
	f.addFrames("mixtral-8x22b-pretraining", 8, -1, 10)
	f.raise(newHangAlert("mixtral-8x22b-pretraining"))
	f.addLosses("spiky", 4000, getSpikyLoss)
	f.addRestartedJob("restarted")
	f.raise(newCrashAlert("restarted"))
	f.setStatus(engine.Status{
		Job:          "locked",
		Outcome:      model.OutcomeUnknown,
		NotEvaluated: "its only stream is excluded",
		Excluded: []profile.InputError{
			{Path: "/data/runs/locked/msmonitor_40211_20260301120000_0.jsonl", Message: "permission denied"},
		},
	})
	f.openLive("")

	for view, fragment := range map[string]string{
		"fleet":     "view=jobs&sort=urgency",
		"hosts":     "view=hosts",
		"large-job": "job=llama-70b",
		"rank":      "job=llama-8b&rank=5",
		"slow-rank": "job=llama-8b&alert=" + slow.ID,
		"hang":      "job=mixtral-8x22b-pretraining&alert=mixtral-8x22b-pretraining-hang",
		"loss":      "job=spiky",
		"restarted": "job=restarted",
		"crash":     "job=restarted&alert=restarted-crash",
		"excluded":  "job=locked",
	} {
		f.setFragment(fragment)
		for _, width := range []int64{phoneWidth, desktopWidth} {
			f.setWidth(width)
			assert.Empty(t, evaluate[[]string](f.tab, findLayoutErrors), "%s at %d px", view, width)
			f.assertCanvasLabelsDoNotOverlap(view)
		}
		f.saveScreenshots(view)
	}
}
