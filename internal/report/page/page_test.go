package page_test

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
	"github.com/stretchr/testify/assert"

	"monitord/internal/alert"
	"monitord/internal/engine"
	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/internal/report"
	"monitord/internal/report/page"
	"monitord/internal/sim"
	"monitord/internal/simtest"
)

const hasNoInjectedMarkup = "!window.ran && !document.images.length"

func TestHandler_ReadOnlyWithStrictCSP(t *testing.T) {
	handler := page.Handler(report.NewHistory(report.DefaultSettings(), time.Now))
	serve := func(method, path string) *httptest.ResponseRecorder {
		w := httptest.NewRecorder()
		handler.ServeHTTP(w, httptest.NewRequest(method, path, nil))
		return w
	}
	policy := serve(http.MethodGet, "/").Header().Get("Content-Security-Policy")
	assert.Contains(t, policy, "default-src 'none'; script-src 'sha256-")
	assert.NotContains(t, policy, "unsafe")
	assert.Contains(t, serve(http.MethodGet, "/view?job=absent&rank=x").Body.String(), `"jobs":[]`)
	assert.Equal(t, http.StatusMethodNotAllowed, serve(http.MethodPost, "/view").Code)
	assert.Equal(t, http.StatusNotFound, serve(http.MethodGet, "/other").Code)
}

func TestSavedReport_IsSelfContained(t *testing.T) {
	f := newFixture(t)
	f.simulate("llama-8b", newSlowKernelJob(110, 150))
	f.simulate(markupName, sim.Job{Feed: profile.MsMonitor, Steps: 3})
	f.history.Apply(
		engine.ProblemsFound{Problems: []profile.InputError{{Path: "/data/runs/<b>.json", Message: "not JSON"}}},
	)
	url := f.openSaved("")
	f.waitForText(markupName, "/data/runs/<b>.json")

	f.activate("llama-8b")
	f.waitForText("Rank 5 on", "Whole run")
	f.saveScreenshots("job")
	f.activate("See the evidence")
	f.waitForText("What differs")
	f.activate("► 5")
	f.waitForText("Step by step", "Against its peers")
	f.activate("Hosts")
	f.waitForText("slow_rank in llama-8b")

	assert.True(t, evaluate[bool](f.tab, hasNoInjectedMarkup))
	assert.Subset(t, []string{url, "data:,"}, f.requestedURLs())
}

func TestLivePage_ShowsNewAlertWithoutReload(t *testing.T) {
	f := newFixture(t)
	f.openLive("")
	f.waitForText("No job seen yet", "/data/runs", "torch.profiler", "Kineto traces")
	f.saveScreenshots("empty")
	f.execute("window.isFirstLoad = true")

	job := newSlowKernelJob(20, 40)
	player := simtest.Start(f.engine, f.history.Apply, markupName, job)
	runSteps := func(count int) {
		for range count {
			player.Next()
		}
		f.history.Update(f.engine.Jobs())
	}
	runSteps(15)
	f.waitForText("No fault found", markupName, "Mean step per rank", "all_reduce")
	runSteps(15)
	f.waitForText("Rank 5 on "+job.Host(5)+" is slow", "device-bound")

	f.activate("See the evidence")
	f.waitForText("What differs", job.Label().Cause, "beside their peers", "► 5")
	f.run(chromedp.Focus(chromedp.CSS(`canvas[data-key="heat map"]`)), chromedp.KeyEvent(kb.ArrowLeft))
	f.waitForText("rank 5, step ")

	assert.True(t, evaluate[bool](f.tab, "window.isFirstLoad && "+hasNoInjectedMarkup))
	for _, url := range f.requestedURLs() {
		assert.True(t, strings.HasPrefix(url, f.server.URL+"/proxied/") || url == "data:,", url)
	}
}

func TestLivePage_UpdateKeepsScrollFocusAndSelection(t *testing.T) {
	f := newFixture(t)
	f.setWidth(phoneWidth)
	f.addFrames("llama", 8, -1, 10)
	f.openLive("")
	f.execute(`window.table = document.querySelector('section[data-key="Mean step per rank"] .scroll');
		table.scrollIntoView();
		table.scrollLeft = 200;
		window.link = table.querySelectorAll('a')[3];
		link.focus({preventScroll: true});
		getSelection().selectAllChildren(table.querySelectorAll('td[data-label="Self"]')[5]);
		window.topBefore = table.getBoundingClientRect().top`)

	f.addFrames("llama", 8, 5, 20)
	f.raise(newAlert("llama", alert.SlowRank, 5))
	f.refresh()

	assert.Contains(t, f.getText("h1"), "Rank 5 on", "a selection must not pause updates")
	assert.Equal(t, "(1) llama · monitord", evaluate[string](f.tab, "document.title"))
	assert.Equal(t, 200, evaluate[int](f.tab, "table.isConnected ? table.scrollLeft : -1"))
	assert.InDelta(t, 0, evaluate[float64](f.tab, "table.getBoundingClientRect().top - topBefore"), 1)
	assert.True(t, evaluate[bool](f.tab, "document.activeElement === link"))
	assert.Equal(t, "60.0", evaluate[string](f.tab, "getSelection().toString().trim()"))

	f.execute("getSelection().removeAllRanges()")
	f.refresh()
	assert.Equal(t, "73.3", f.getColumn("Mean step per rank", "Self")[5])
}

func TestLivePage_OptionsAreInURLAndViewStaysWhenJobAppears(t *testing.T) {
	f := newFixture(t)
	f.addFrames("first", 8, 5, 10)
	f.openLive("")
	f.activate("Slowest first")
	f.activate("By group")
	assert.Equal(t, "#job=first&order=slowest&ops=by_group", evaluate[string](f.tab, "location.hash"))

	f.addFrames("second", 2, -1, 10)
	f.run(chromedp.Reload())
	f.waitForText("Mean step per rank")
	assert.Equal(t, "5", f.getColumn("Mean step per rank", "Rank")[0])
	assert.ElementsMatch(t, []string{"dp0", "dp1"}, f.getColumn("Communication operations", "Group"))
}

func TestLivePage_UnknownJobOrAlertIsNotFound(t *testing.T) {
	f := newFixture(t)
	f.addFrames("slow", 8, 5, 10)
	f.addFrames("healthy", 2, -1, 10)
	f.raise(newAlert("slow", alert.SlowRank, 5))
	f.openLive("")
	for fragment, expected := range map[string]string{
		"job=nope":              "There is no job named nope",
		"job=healthy&alert=old": "There is no alert with the id old",
		"alert=old":             "There is no alert with the id old",
		"job=healthy&rank=99":   "No data for rank 99",
	} {
		f.setFragment(fragment)
		assert.Equal(t, expected, f.getText("h1"))
		assert.NotRegexp(t, "No fault|is slow", f.getText("main"))
	}
}

// isHeaderVisible scrolls to the end of the page, and tests that the header is still in the viewport.
const isHeaderVisible = "scrollTo(0, 1e6), scrollY > 0 && document.querySelector('header').getBoundingClientRect().top === 0"

func TestLivePage_SilentJobAndStoppedDaemonAreNotOK(t *testing.T) {
	f := newFixture(t)
	f.addFrames("llama", 8, -1, 10)
	f.openLive("")
	assert.Contains(t, f.getText(".banner"), "✓ OK")

	silence := newAlert("llama", alert.Hang, 0)
	silence.Severity, silence.Ranks, silence.Hosts = alert.Info, []int{}, []string{}
	f.setStatus(engine.Status{
		Job: "llama", Ranks: 8, Steps: 10, Outcome: model.OutcomeRunning,
		LastSeen: time.Now().Add(-20 * time.Minute), Alerts: []alert.Alert{silence},
	})
	f.refresh()
	assert.Regexp(t, `(?s)SILENT.*last output 20 min ago`, f.getText(".banner"))
	assert.Contains(t, f.getText("header"), "1 silent")
	assert.True(t, evaluate[bool](f.tab, isHeaderVisible))

	f.addFrames("healthy", 8, -1, 10)
	f.setFragment("job=healthy")
	f.server.Close()
	f.refresh()
	assert.Contains(t, f.getText(".banner"), "No response from monitord since")
	assert.NotContains(t, f.getText("main"), "✓ OK")
	assert.Contains(t, f.getText("header"), "No connection")
	assert.Contains(t, evaluate[string](f.tab, "document.title"), "no connection")
	f.saveScreenshots("disconnected")
}

func TestLivePage_MissingDirectoryIsShownFirstWhileItIsMissing(t *testing.T) {
	f := newFixture(t)
	f.history.SetActiveProblems([]profile.InputError{{Path: "/data/runs", Message: "does not exist yet"}})
	f.openLive("")
	assert.Contains(t, f.getText("main > :first-child"), "/data/runs: does not exist yet")
	f.history.SetActiveProblems(nil)
	f.refresh()
	assert.NotContains(t, f.getText("main"), "does not exist")
}
