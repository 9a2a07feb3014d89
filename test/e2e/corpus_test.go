package e2e

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/alert"
	"monitord/internal/corpustest"
)

func requireOneJob(t *testing.T, doc document) job {
	t.Helper()
	require.Len(t, doc.Jobs, 1)
	return doc.Jobs[0]
}

func requireOneAlert(t *testing.T, j job) alert.Alert {
	t.Helper()
	alerts := excludeInfo(j.Alerts)
	require.Len(t, alerts, 1, "%+v", j.Alerts)
	return alerts[0]
}

func filterByKind(alerts []alert.Alert, kind alert.Kind) []alert.Alert {
	return slices.DeleteFunc(slices.Clone(alerts), func(a alert.Alert) bool { return a.Kind != kind })
}

func TestCorpus_HealthySetsReportNoRank(t *testing.T) {
	for set, ranks := range map[string]int{
		"kineto/dlrm-8ranks": 8, "kineto/resnet50-4-loader-workers": 1, "kineto/2-of-128-ranks": 2, "kineto/gloo-muon-healthy": 4,
		"ascend/db-level0": 2, "ascend/db-level1": 2, "ascend/text-level0": 2, "ascend/text-level1": 2, "ascend/text-2023": 2,
		"ascend/pp2dp2": 4, "logs/mindformers": 4,
	} {
		t.Run(set, func(t *testing.T) {
			doc := analyze(t, corpustest.Path(t, set))
			j := requireOneJob(t, doc)
			if set != "ascend/text-2023" { // Its files are truncated.
				assert.Empty(t, doc.Problems)
			}
			assert.Equal(t, ranks, j.Ranks)
			assert.Positive(t, j.Steps)
			for _, a := range excludeInfo(j.Alerts) {
				assert.Contains(t, []alert.Kind{alert.Stall, alert.Imbalance}, a.Kind, a.Summary)
				assert.Empty(t, a.Ranks, a.Summary)
			}
		})
	}
}

func TestCorpus_SingleTracesDecode(t *testing.T) {
	traces, err := filepath.Glob(corpustest.Path(t, "kineto/single/*"))
	require.NoError(t, err)
	require.NotEmpty(t, traces)
	for _, trace := range traces {
		t.Run(filepath.Base(trace), func(t *testing.T) {
			j := requireOneJob(t, analyze(t, trace))
			assert.Equal(t, 1, j.Ranks)
			assert.Positive(t, j.Steps)
		})
	}
}

func TestCorpus_SingleStepReportsLastArrivalAsInfo(t *testing.T) {
	infoAlerts := filterByKind(requireOneJob(t, analyze(t, corpustest.Path(t, "kineto/dlrm-8ranks"))).Alerts, alert.SlowRank)
	require.Len(t, infoAlerts, 1)
	assert.Equal(t, alert.Info, infoAlerts[0].Severity)
	index := slices.IndexFunc(infoAlerts[0].Evidence.Suspects, func(s alert.Suspect) bool { return s.Rank == 7 })
	require.GreaterOrEqual(t, index, 0)
	suspect := infoAlerts[0].Evidence.Suspects[index]
	assert.Equal(t, []int{5, 8}, []int{suspect.ArrivedLast, suspect.Collectives})
}

func TestCorpus_LoaderWithoutWorkersIsStall(t *testing.T) {
	a := requireOneAlert(t, requireOneJob(t, analyze(t, corpustest.Path(t, "kineto/resnet50-0-loader-workers"))))
	assert.Equal(t, []any{alert.Stall, alert.HostBound, "dataloader"}, []any{a.Kind, a.Bound, a.Cause})
	assert.Empty(t, excludeInfo(requireOneJob(t, analyze(t, corpustest.Path(t, "kineto/resnet50-4-loader-workers"))).Alerts))
}

func TestCorpus_SlowLoader(t *testing.T) {
	alerts := filterByKind(excludeInfo(requireOneJob(t, analyze(t, corpustest.Path(t, "kineto/gloo-muon-slow-loader"))).Alerts), alert.SlowRank)
	require.Len(t, alerts, 1)
	assert.Equal(t, []any{[]int{2}, alert.HostBound, "dataloader"}, []any{alerts[0].Ranks, alerts[0].Bound, alerts[0].Cause})
}

func TestCorpus_HeavyLastStageIsImbalance(t *testing.T) {
	assert.Len(t, filterByKind(requireOneJob(t, analyze(t, corpustest.Path(t, "ascend/pp2dp2"))).Alerts, alert.Imbalance), 1)
}

func TestCorpus_FlightRecorderDumps(t *testing.T) {
	for set, ranks := range map[string][]int{"gpu_error_1st": {12, 14}, "lock_gil_1st": {9, 14}} {
		a := requireOneAlert(t, requireOneJob(t, analyze(t, corpustest.Path(t, "flight-recorder/"+set))))
		assert.Equal(t, []any{alert.Hang, ranks}, []any{a.Kind, a.Ranks}, set)
	}
}

type label struct {
	Kind           alert.Kind
	Ranks          []int
	Bound          alert.Bound
	CauseSubstring string `json:"cause_holds"`
}

func TestCorpus_LabelledJobs(t *testing.T) {
	text, err := os.ReadFile(corpustest.Path(t, "simulated/labels.json"))
	require.NoError(t, err)
	for name, expected := range decode[map[string]label](t, string(text)) {
		t.Run(name, func(t *testing.T) {
			j := requireOneJob(t, analyze(t, corpustest.Simulated(t, name)))
			if expected.Kind == "" || expected.Kind == alert.Hang { // The end of a file is not inactivity.
				for _, a := range excludeInfo(j.Alerts) {
					assert.Empty(t, a.Ranks, a.Summary)
				}
				return
			}
			if strings.HasPrefix(name, "inspector") {
				expected.Bound = alert.UnknownBound
			}
			ranks := []int{}
			require.NotEmpty(t, excludeInfo(j.Alerts))
			for _, a := range excludeInfo(j.Alerts) {
				assert.Equal(t, []any{expected.Kind, expected.Bound}, []any{a.Kind, a.Bound}, a.Summary)
				assert.Contains(t, a.Cause, expected.CauseSubstring)
				ranks = append(ranks, a.Ranks...)
			}
			assert.ElementsMatch(t, expected.Ranks, ranks)
		})
	}
}

func TestCorpus_LabelledHangDetectedLive(t *testing.T) {
	t.Parallel()
	fresh := newJobDir(t)
	require.NoError(t, os.CopyFS(fresh, os.DirFS(corpustest.Simulated(t, "msmonitor-hang"))))
	d := startDaemon(t, "run", fresh, "--hang-after", "2s")
	assert.Equal(t, []int{0}, d.waitForAlert(alert.Hang).Ranks)
}
