package e2e

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/alert"
	"monitord/internal/config"
	"monitord/internal/profile"
	"monitord/internal/servertest"
	"monitord/internal/sim"
)

const faultyRank = 5

// newThrottledJob returns a small, current job in which faultyRank is throttled for the second half.
func newThrottledJob(steps int) sim.Job {
	return sim.Job{
		Seed: 1, TP: 2, DP: 4, Steps: steps, Start: time.Now().Add(-time.Minute),
		Faults: []sim.Fault{{Kind: sim.Throttle, Ranks: []int{faultyRank}, From: steps / 2, Factor: 1.4}},
	}
}

// newJobDir returns a path for the job "llama". The directory does not exist yet.
func newJobDir(t *testing.T) string {
	t.Helper()
	return filepath.Join(t.TempDir(), "llama")
}

func writeJob(t *testing.T, j sim.Job) string {
	t.Helper()
	dir := newJobDir(t)
	require.NoError(t, j.Write(dir))
	return dir
}

func TestCLI_HelpAndVersion(t *testing.T) {
	assert.Equal(t, "monitord "+servertest.Version+"\n", mustSucceed(t, "--version"))
	assert.Equal(t, mustSucceed(t, "--version"), mustSucceed(t, "version"))
	assert.Contains(t, mustSucceed(t, "--help"), "monitord demo")
	for _, command := range []string{"run", "analyze", "demo", "status", "check", "hub", "alerts", "hosts", "silence", "version"} {
		assert.Regexp(t, `Examples:\s+monitord `+command, mustSucceed(t, command, "--help"))
	}
}

func TestCLI_UsageErrorsAreOneLine(t *testing.T) {
	empty, full := t.TempDir(), writeJob(t, newThrottledJob(4))
	for expected, args := range map[string][]string{
		"/no/such: no such":                   {"analyze", "/no/such"},
		"name a directory":                    {"run"},
		"--hang-after.*with its unit":         {"run", empty, "--hang-after", "90"},
		"unknown flag --influx-token":         {"run", empty, "--influx-token", "secret"},
		"--influx-url must have the form":     {"run", empty, "--influx-url", "localhost:8086"},
		"--listen.*HOST:PORT":                 {"run", empty, "--listen", "9717"},
		"--hub must have the form":            {"run", empty, "--hub", "http://localhost"},
		"is inside the watched directory":     {"run", empty, "--state-dir", filepath.Join(empty, "state")},
		"/no/token":                           {"run", empty, "--influx-url", "http://127.0.0.1:1", "--influx-token-file", "/no/token"},
		`line 2: unknown key "hang_afer"`:     {"run", empty, "--config", writeConfig(t, "\nhang_afer = '1m'")},
		"/no/monitord.toml":                   {"check", "--config", "/no/monitord.toml"},
		"--fail-on.*critical, warning":        {"analyze", full, "--fail-on", "severe"},
		"--dimension.*computation":            {"analyze", full, "--dimension", "speed"},
		"--top-num":                           {"analyze", full, "--top-num", "0"},
		"--rank-list":                         {"analyze", full, "--rank-list", "1,x"},
		"--atol":                              {"analyze", full, "--atol=-1"},
		"baseline.*/no/baseline":              {"analyze", full, "--baseline", "/no/baseline"},
		"no monitord is running with .*state": {"status", "--state-dir", empty},
		"needs a token":                       {"check", empty, "--listen", "0.0.0.0:9717"},
	} {
		t.Run(expected, func(t *testing.T) {
			p := execute(t, args...)
			assert.NotZero(t, p.waitForExit())
			assert.Regexp(t, "(?i)"+expected, p.stdout.String()+p.stderr.String())
			assert.Equal(t, 1, strings.Count(p.stderr.String(), "\n"), p.stderr.String())
		})
	}
	assert.NoDirExists(t, filepath.Join(empty, "state"))
}

func TestAnalyze_EmptyDirectoryListsFormats(t *testing.T) {
	p := execute(t, "analyze", "--json", t.TempDir())
	assert.Equal(t, 1, p.waitForExit())
	assert.Regexp(t, `(?s)Looked for.*msMonitor.*Ascend.*Kineto`, p.stderr.String())
	assert.Empty(t, p.stdout.String())
}

func TestAnalyze_DirectoryNamesAreLiteral(t *testing.T) {
	for _, name := range []string{"lr=1e-4,bs=32", `a "b" \c`, "训练", "$HOME", "~x"} {
		dir := filepath.Join(t.TempDir(), name)
		require.NoError(t, sim.Job{Steps: 3}.Write(dir))
		assert.Equal(t, name, requireOneJob(t, analyze(t, dir+"/")).Job)
	}
}

func TestAnalyze_SummaryFirstAndFailOn(t *testing.T) {
	faulty, healthy := writeJob(t, newThrottledJob(30)), writeJob(t, sim.Job{DP: 4, Steps: 30})
	head := strings.SplitN(mustSucceed(t, "analyze", faulty), "\n", 4)[:3]
	assert.Contains(t, strings.ToLower(strings.Join(head, "\n")), fmt.Sprint("rank ", faultyRank))
	assert.Equal(t, 3, execute(t, "analyze", faulty, "--fail-on", "warning").waitForExit())
	assert.Zero(t, execute(t, "analyze", healthy, "--fail-on", "warning").waitForExit())

	text := mustSucceed(t, "analyze", healthy, "--json")
	assert.Regexp(t, `"problems":\s*\[\]`, text)
	assert.Equal(t, text, mustSucceed(t, "analyze", healthy, "--config", writeConfig(t, "json = true")))
}

func TestAnalyze_ReportsAndSkipsMalformedInput(t *testing.T) {
	dir := writeJob(t, newThrottledJob(30))
	files, err := filepath.Glob(filepath.Join(dir, "*.jsonl"))
	require.NoError(t, err)
	text, err := os.ReadFile(files[0])
	require.NoError(t, err)
	first, rest, _ := strings.Cut(string(text), "\n")
	writeFile(t, files[0], first+"\nnot JSON\n"+rest)
	writeFile(t, filepath.Join(dir, "notes.txt"), "of another kind")

	doc := analyze(t, dir)
	require.Len(t, doc.Problems, 1)
	assert.Equal(t, files[0], doc.Problems[0].Path)
	assert.Contains(t, doc.Problems[0].Message, "line 2")
	assert.Equal(t, []int{faultyRank}, requireOneAlert(t, requireOneJob(t, doc)).Ranks)
}

func TestAnalyze_WritesTablesAndHTML(t *testing.T) {
	out := filepath.Join(t.TempDir(), "out")
	mustSucceed(t, "analyze", writeJob(t, newThrottledJob(12)), "--output", out, "--top-num", "3", "--rank-id", "5", "--step-id", "8", "--rank-list", "0,4,5")
	for _, name := range []string{"report.html", "cluster_analysis_output/cluster_analysis.db", "cluster_analysis_output/cluster_step_trace_time.csv"} {
		assert.FileExists(t, filepath.Join(out, name))
	}
}

func TestAnalyze_LossBaselineFromLogOrList(t *testing.T) {
	run := writeJob(t, sim.Job{Feed: profile.TrainingLog, Steps: 12})
	mustSucceed(t, "analyze", run, "--baseline", run, "--fail-on", "warning")

	list := writeFile(t, filepath.Join(t.TempDir(), "losses.txt"), strings.Repeat("100\n", 12))
	assert.Equal(t, alert.Loss, requireOneAlert(t, requireOneJob(t, analyze(t, run, "--baseline", list))).Kind)
	mustSucceed(t, "analyze", run, "--baseline", list, "--rtol", "1", "--fail-on", "warning")
}

func TestAnalyze_ProfileBaselineShowsRegression(t *testing.T) {
	before := sim.Job{DP: 4, Steps: 10}
	after := before
	after.Faults = []sim.Fault{{Kind: sim.SlowKernel, Factor: 2}}
	assert.Regexp(t, `(?is)baseline.*FlashAttention`, mustSucceed(t, "analyze", writeJob(t, after), "--baseline", writeJob(t, before)))
}

func TestDemo_ReportsSlowRankWithDefaultPortInUse(t *testing.T) {
	t.Parallel()
	if listener, err := net.Listen("tcp", config.DefaultListen); err == nil {
		defer listener.Close()
	}
	tempDir := t.TempDir()
	d := start(t, "TMPDIR="+tempDir, "demo", "--json")
	a, expected := d.waitForAlert(alert.SlowRank), sim.Demo().Label()
	assert.Equal(t, []any{expected.Ranks, expected.Hosts, expected.Bound, expected.Cause}, []any{a.Ranks, a.Hosts, string(a.Bound), a.Cause})
	assert.Len(t, d.getReport().Jobs, 1)
	d.stop()
	remaining, err := os.ReadDir(tempDir)
	require.NoError(t, err)
	assert.Empty(t, remaining)
}
