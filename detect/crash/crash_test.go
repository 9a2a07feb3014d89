package crash

import (
	"compress/gzip"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/alert"
	"monitord/internal/codec"
	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/internal/profile/trainlog"
)

// harness feeds log text to a Detector through the real decoder. Each file counts its own attempts.
type harness struct {
	t        *testing.T
	detector Detector
	tracker  alert.Tracker
	files    map[string]*logFile
	attempts int
}

type logFile struct {
	out       *profile.Stream
	decoder   profile.LineDecoder
	lineCount int64
	attempt   int
}

func newHarness(t *testing.T) *harness { return &harness{t: t, files: make(map[string]*logFile)} }

// write appends text to a file, and then saves and restores the detector.
func (h *harness) write(name, text string) {
	file := h.files[name]
	if file == nil {
		formats, err := trainlog.NewFormats(trainlog.Settings{Timezone: "UTC"})
		require.NoError(h.t, err)
		match, _ := formats.Text.MatchPath(name)
		file = &logFile{out: profile.NewStream()}
		file.out.Origin.Rank = match.Rank
		file.decoder, h.files[name] = formats.Text.NewLineDecoder(file.out), file
	}
	require.NoError(h.t, file.decoder.Decode(name, file.lineCount+1, []byte(text)))
	file.lineCount += int64(strings.Count(text, "\n"))
	for step, event := range profile.InterleaveLog(file.out.Logged, file.out.LogEvents) {
		switch {
		case step != nil:
			h.detector.ObserveStep(Step{Attempt: file.attempt, Unit: name, Number: step.Step, Time: step.Time, Duration: step.StepTime})
		case event.Kind == profile.AttemptStarted:
			file.attempt = event.Attempt
			h.attempts = max(h.attempts, file.attempt)
		default:
			source := &model.Source{Unit: name, Origin: file.out.Origin}
			h.detector.ObserveEvent(Event{
				LogEvent: event, Source: source, Attempt: file.attempt, IsTrusted: name != "eval.log", Arrival: time.Unix(1e9, 0),
			})
		}
	}
	file.out.Logged, file.out.LogEvents = nil, nil
	saved, err := codec.Marshal(&h.detector)
	require.NoError(h.t, err)
	h.detector = Detector{}
	require.NoError(h.t, codec.Unmarshal(saved, &h.detector))
}

func (h *harness) advance(duration time.Duration) {
	for ; duration > 0; duration -= time.Second {
		h.detector.Tick(&h.tracker, time.Second)
	}
}

// formatResult prints the last attempt's outcome, and each attempt's alerts.
func (h *harness) formatResult() string {
	texts := []string{string(h.detector.Outcome(h.attempts))}
	alerts := h.tracker.Alerts()
	slices.SortStableFunc(alerts, func(a, b alert.Alert) int {
		return int(a.Evidence.Numbers["attempt"] - b.Evidence.Numbers["attempt"])
	})
	for _, a := range alerts {
		texts = append(texts, fmt.Sprintf("%s %s %s %v %v", a.Severity, a.Kind, a.Cause, a.Ranks, a.Hosts))
	}
	return strings.Join(texts, "; ")
}

// assertResult reads files, which alternates names and contents, forwards and backwards.
func assertResult(t *testing.T, expected string, files ...string) {
	t.Helper()
	pairs := slices.Collect(slices.Chunk(files, 2))
	for range 2 {
		h := newHarness(t)
		for _, pair := range pairs {
			h.write(pair[0], pair[1])
		}
		h.detector.Finish(&h.tracker)
		assert.Equal(t, expected, h.formatResult(), "%s first", pairs[0][0])
		slices.Reverse(pairs)
	}
}

func readRecording(t *testing.T, scenario, name string) string {
	t.Helper()
	file, err := os.Open(filepath.Join("testdata", scenario, name+".gz"))
	require.NoError(t, err)
	defer file.Close()
	reader, err := gzip.NewReader(file)
	require.NoError(t, err)
	text, err := io.ReadAll(reader)
	require.NoError(t, err)
	return string(text)
}

// The recordings are of two torchrun agents with two gloo ranks each, on PyTorch 2.13. The fault is at rank 3.
func TestDetector_RecordedJobs(t *testing.T) {
	const exception, signal = "failed; warning crash exception [3] [localhost]", "failed; warning crash signal [3] [localhost]"
	for scenario, expected := range map[string]string{
		"exception": exception, "import": exception, "exit": exception, "kill": signal, "abort": signal, "workerterm": signal,
		"restart": "failed; warning crash exception [3] []; warning crash exception [3] []; critical crash exception [3] [localhost]",
		"sigterm": "cancelled", "survive": "unknown", "timeout": "failed",
	} {
		t.Run(scenario, func(t *testing.T) {
			assertResult(t, expected,
				"node0.log", readRecording(t, scenario, "node0.log"), "node1.log", readRecording(t, scenario, "node1.log"))
		})
	}
}

func TestDetector_OnlyBlockedNodeNamesNoRank(t *testing.T) {
	assertResult(t, "failed; warning crash exception [] []", "node0.log", readRecording(t, "kill", "node0.log"))
}

func formatSteps(first, last int, stepTime string) (text string) {
	for step := first; step <= last; step++ {
		text += fmt.Sprintf("step: %d loss: 2 step_time: %s\n", step, stepTime)
	}
	return text
}

func formatTraceback(prefix, exception string) string {
	return fmt.Sprintf("%[1]sTraceback (most recent call last):\n%[1]s  File \"train.py\", line 1, in <module>\n%[1]s%s\n", prefix, exception)
}

func formatExit(localRank, returnCode int) string {
	return fmt.Sprintf("E0301 10:00:00.000000 7 api.py:9] failed (exitcode: %d) local_rank: %d (pid: %d) of binary: python\n",
		returnCode, localRank, 100+localRank)
}

// formatSummary returns torchrun's report of a root cause, for nodes of 8 ranks.
func formatSummary(host string, rank, returnCode, second int) string {
	return formatExit(rank%8, returnCode) + fmt.Sprintf("Root Cause (first observed failure):\n[0]:\n  time      : 2026-03-01_10:00:%02d\n"+
		"  host      : %s\n  rank      : %d (local_rank: %d)\n  exitcode  : %d (pid: %d)\n", second, host, rank, rank%8, returnCode, 100+rank%8)
}

func TestDetector_FirstFailure(t *testing.T) {
	const (
		oom       = "torch.OutOfMemoryError: CUDA out of memory."
		closed    = "RuntimeError: Connection closed by peer"
		timeout   = "[rank0]:[E301 10:00:00.1 ProcessGroupNCCL.cpp:7] [Rank 0] Watchdog caught collective operation timeout: WorkNCCL\n"
		cancelled = "slurmstepd: error: *** JOB 1 ON a CANCELLED AT 2026-03-01T10:00:00 ***\n"
	)
	steps := formatSteps(1, 5, "1s")
	for name, c := range map[string]struct {
		expected string
		files    []string
	}{
		"timeouts follow an error": {"failed; warning crash out_of_memory [9] [b]", []string{
			"a.log", steps + timeout + formatSummary("a", 0, -6, 0), "b.log", formatTraceback("[rank9]: ", oom) + formatSummary("b", 9, 1, 30),
		}},
		"nodes share one log": {"failed; warning crash out_of_memory [9] [b]", []string{
			"slurm.out", steps + formatTraceback("[rank1]: ", closed) + formatSummary("a", 1, 1, 0) +
				formatTraceback("[rank9]: ", oom) + strings.ReplaceAll(formatSummary("b", 9, 1, 1), " 7 api", " 8 api") + cancelled,
		}},
		"earlier of two errors": {"failed; warning crash exception [9] [b]", []string{
			"a.log", formatTraceback("[rank1]: ", "KeyError") + formatSummary("a", 1, 1, 30),
			"b.log", formatTraceback("[rank9]: ", "ValueError") + formatSummary("b", 9, 1, 0),
		}},
		"simultaneous errors": {"failed; warning crash out_of_memory [1 9] [a b]", []string{
			"a.log", formatTraceback("[rank1]: ", oom) + formatSummary("a", 1, 1, 0),
			"b.log", formatTraceback("[rank9]: ", oom) + formatSummary("b", 9, 1, 1),
		}},
		"exit codes alone": {"failed; warning crash exception [] []", []string{
			"a.log", formatSummary("a", 1, 1, 0), "b.log", formatSummary("b", 9, 1, 1),
		}},
		"rank within a group": {"failed; critical crash hardware [9] [b]", []string{
			"b.log", "[E ProcessGroupNCCL.cpp:9] [Rank 1] NCCL watchdog thread terminated with exception: " +
				"CUDA error: uncorrectable ECC error encountered\n" + formatSummary("b", 9, -6, 0),
		}},
		"local rank of an unknown node": {"failed; warning crash signal [] []", []string{"b.log", formatExit(1, -11)}},
		"local rank of the first node": {"failed; warning crash signal [2] []", []string{
			"a.log", formatTraceback("[rank0]: ", closed) + formatExit(2, -9),
		}},
		"OOM killer explains SIGKILL": {"failed; warning crash out_of_memory [9] [b]", []string{
			"b.log", formatSummary("b", 9, -9, 0), "slurm.err", "slurmstepd: error: Detected 1 oom_kill event in StepId=1.0.\n",
		}},
		"node failure": {"failed; critical crash hardware [] [c]", []string{
			"slurm.out", steps + formatTraceback("[rank1]: ", closed) + "srun: error: Node failure on c\n" +
				strings.Replace(cancelled, " ***\n", " DUE TO NODE FAILURE ***\n", 1),
		}},
		"InfiniBand error": {"failed; warning crash network [9] [b]", []string{
			"b.log", formatTraceback("[rank9]: ", "torch.distributed.DistBackendError: NCCL error: remote process exited") +
				"[rank9]: Last error:\n[rank9]: NET/IB : Got completion from peer 10.0.0.1 with error 12\n" + formatSummary("b", 9, 1, 0),
		}},
		"abort of a rank whose output is filtered": {"failed", []string{"a.log", steps + timeout + formatSummary("a", 5, -6, 0)}},
		"msrun worker": {"failed; warning crash device_error [3] []", []string{
			"worker_0.log", steps, "worker_3.log", steps + formatTraceback("", "RuntimeError: there is an aicore error"),
			"msrun.log", "[ERROR] ME(1:2,MainProcess) Worker process 812 exit with exception. Error code: 1.\n",
		}},
		"NaN abort": {"failed; warning loss nan [] []; warning crash exception [3] [a]", []string{
			"a.log", steps + formatTraceback("[rank3]: ", "RuntimeError: found NaN in local grad norm") + formatSummary("a", 3, 1, 0),
		}},
		"buffered steps follow the error": {"failed; warning crash out_of_memory [2] [a]", []string{
			"a.log", formatTraceback("[rank2]: ", oom) + steps + formatSummary("a", 2, 1, 0),
		}},
		"survived error does not explain a signal": {"failed; warning crash signal [2] [a]", []string{
			"a.log", formatTraceback("", oom) + steps + formatSummary("a", 2, -11, 0),
		}},
		"single process":           {"failed; warning crash exception [] []", []string{"a.log", steps + formatTraceback("", "ValueError")}},
		"after an hour":            {"failed; critical crash exception [] []", []string{"a.log", formatSteps(1, 4, "900s") + formatTraceback("", "ValueError")}},
		"error after a clean end":  {"failed; warning crash exception [] []", []string{"a.log", steps + "Training Over!\n" + formatTraceback("", "ValueError")}},
		"error before a clean end": {"finished", []string{"a.out", steps + "Training Over!\n", "a.err", formatTraceback("", "ValueError")}},
		"survived error":           {"unknown", []string{"a.log", formatTraceback("", oom) + steps}},
		"cancellation":             {"cancelled", []string{"slurm.out", cancelled, "a.log", steps + formatSummary("a", 1, -15, 0)}},
		"another program":          {"unknown", []string{"a.log", steps, "eval.log", formatTraceback("[rank0]: ", oom) + formatSummary("a", 0, 1, 0)}},
	} {
		t.Run(name, func(t *testing.T) { assertResult(t, c.expected, c.files...) })
	}
}

func TestDetector_FirstFailureAmongThousands(t *testing.T) {
	h := newHarness(t)
	for node := range 400 {
		exception := "RuntimeError: Connection closed by peer"
		if node == 350 {
			exception = "ValueError"
		}
		h.write(fmt.Sprint("node", node, ".log"),
			formatTraceback(fmt.Sprintf("[rank%d]: ", 8*node), exception)+formatSummary("h", 8*node, 1, 0))
	}
	h.detector.Finish(&h.tracker)
	assert.LessOrEqual(t, len(h.detector.Attempts[0].Reports), maxReports)
	assert.Equal(t, []int{2800}, h.tracker.Alerts()[0].Ranks)
}

func TestDetector_FiresOnceAndResolvesLater(t *testing.T) {
	h := newHarness(t)
	h.write("node0.log", readRecording(t, "kill", "node0.log"))
	h.advance(5 * time.Second)
	assert.Empty(t, h.tracker.TakeChanges(), "only consequences are known")
	h.write("node1.log", readRecording(t, "kill", "node1.log"))
	h.advance(time.Second)
	changes := h.tracker.TakeChanges()
	require.Len(t, changes, 1)
	assert.Equal(t, "Rank 3 on localhost failed after step 14: signal 9 (SIGKILL).", changes[0].Sentences[0])
	assert.True(t, h.detector.HasCrashed(0))

	h.write("node0.log", formatSteps(10, 12, "1s"))
	h.advance(minFiringTime - time.Second)
	assert.Empty(t, h.tracker.TakeChanges())
	h.advance(time.Second)
	changes = h.tracker.TakeChanges()
	require.Len(t, changes, 1)
	assert.Equal(t, []any{alert.Resolved, "the job was restarted"}, []any{changes[0].State, changes[0].Reason})
	assert.False(t, h.detector.IsActive())
}

func TestDetector_UncaughtExceptionAwaitsProgress(t *testing.T) {
	h := newHarness(t)
	h.write("a.out", formatSteps(1, 3, "10s"))
	h.write("a.err", formatTraceback("", "ValueError"))
	h.advance(10 * time.Second)
	h.write("a.out", formatSteps(4, 4, "10s"))
	h.advance(time.Minute)
	assert.Equal(t, "unknown", h.formatResult())

	h.write("a.err", formatTraceback("", "KeyError"))
	h.advance(29 * time.Second)
	assert.Equal(t, "unknown", h.formatResult())
	h.advance(time.Second)
	assert.Equal(t, "failed; warning crash exception [] []", h.formatResult())
}

func TestDetector_ProgressResetsFailureCount(t *testing.T) {
	var text string
	for attempt := range 3 {
		text += formatSteps(10*attempt+1, 10*attempt+10, "1s") + formatExit(0, -11)
	}
	assertResult(t, "failed"+strings.Repeat("; warning crash signal [] []", 3), "a.log", text)
}
