package trainlog

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/profile"
	"monitord/internal/profile/signature"
)

// formatEvents prints all events but ProcessStarted, without the fields that are unset.
func formatEvents(events []profile.LogEvent) string {
	var texts []string
	for _, e := range events {
		switch e.Kind {
		case profile.JobEnded:
			texts = append(texts, []string{"ended", "finished", "failed", "cancelled", "preempted", "time limit"}[e.End])
		case profile.CollectiveTimedOut:
			texts = append(texts, "timed out")
		case profile.AttemptStarted:
			texts = append(texts, fmt.Sprint("attempt ", e.Attempt))
		case profile.CheckpointStarted:
			texts = append(texts, "saving")
		case profile.CheckpointFinished:
			texts = append(texts, fmt.Sprint("saved ", e.Duration))
		case profile.ProcessFailed:
			texts = append(texts, formatFailure(e.Failure))
		case profile.ProcessStarted:
		}
	}
	return strings.Join(texts, "; ")
}

func formatFailure(f *profile.Failure) string {
	words := []string{[]string{"logged", "uncaught", "exited"}[f.Certainty], string(f.Cause)}
	for _, part := range []struct {
		isSet bool
		text  string
	}{
		{f.Secondary, "secondary"}, {f.RootCause, "root"}, {f.Exception != "", f.Exception},
		{f.Rank >= 0, fmt.Sprint("rank=", f.Rank)}, {f.LocalRank >= 0, fmt.Sprint("local=", f.LocalRank)},
		{f.Host != "", "host=" + f.Host}, {f.ExitCode != 0, fmt.Sprint("code=", f.ExitCode)},
		{f.Signal != 0, fmt.Sprint("signal=", f.Signal)}, {f.Step != 0, fmt.Sprint("step=", f.Step)},
	} {
		if part.isSet {
			words = append(words, part.text)
		}
	}
	return strings.Join(words, " ")
}

const (
	mainFrame     = "  File \"/srv/train.py\", line 9, in <module>\n    main()\n"
	functionFrame = "  File \"/srv/data.py\", line 4, in load\n    raise OSError(\"No space left on device\")\n"
	header        = tracebackHeader + "\n"
	slurmCancel   = "slurmstepd: error: *** JOB 101 ON n1 CANCELLED AT 2026-03-01T10:00:00 "
	workerFailure = "E0301 10:00:05.000000 77 torch/distributed/elastic/multiprocessing/api.py:874] " +
		"failed (exitcode: 1) local_rank: 2 (pid: 80) of binary: /usr/bin/python\n"
	workerExit      = "exited exception local=2 code=1; failed"
	watchdogTimeout = "[rank9]:[E301 10:05:00.050000000 ProcessGroupNCCL.cpp:757] [Rank 1] " +
		"Watchdog caught collective operation timeout: WorkNCCL(SeqNum=3)\n"
)

func addPrefix(prefix, text string) string {
	return prefix + strings.ReplaceAll(strings.TrimSuffix(text, "\n"), "\n", "\n"+prefix) + "\n"
}

var eventCases = map[string]struct{ text, expected string }{
	"uncaught exception": {header + mainFrame + "ValueError: bad batch\n", "uncaught exception ValueError"},
	"handled exception":  {header + functionFrame + "KeyError: 3\n", "logged exception KeyError"},
	"failed optional import": {
		header + "  File \"/lib/site-packages/apex/__init__.py\", line 1, in <module>\nImportError: no\n",
		"logged exception ImportError",
	},
	"ignored exception":                  {"Exception ignored in: <function f>\n" + header + mainFrame + "OSError: x\n", ""},
	"exception without the usual suffix": {header + mainFrame + "StopIteration\n", "uncaught exception StopIteration"},
	"rank prefix": {
		addPrefix("[rank3]: ", header+functionFrame+"torch.OutOfMemoryError: CUDA out of memory.\n"),
		"uncaught out_of_memory torch.OutOfMemoryError rank=3",
	},
	"tee prefix is a local rank": {
		addPrefix("[rank1]:", header+mainFrame+"ValueError: x\n"), "uncaught exception ValueError local=1",
	},
	"srun, tee and rank prefixes": {
		addPrefix(" 1: [default1]:[rank9]: ", header+functionFrame+"OSError: [Errno 116] Stale file handle\n"),
		"uncaught storage OSError rank=9 local=1",
	},
	"pdsh prefix":      {addPrefix("gpu-7: ", header+mainFrame+"ValueError: x\n"), "uncaught exception ValueError host=gpu-7"},
	"container prefix": {addPrefix("2026-03-01T10:00:00.5Z stderr F ", header+mainFrame+"ValueError\n"), "uncaught exception ValueError"},
	"Ray worker":       {addPrefix("(Worker pid=5) ", header+mainFrame+"ValueError: x\n"), "logged exception ValueError"},
	"interleaved ranks": {
		"[rank0]: " + header + "[rank1]: " + header + "[rank1]: KeyError: 1\n[rank0]: RuntimeError: Connection closed by peer\n",
		"uncaught exception KeyError rank=1; uncaught exception secondary RuntimeError rank=0",
	},
	"after a progress bar": {
		" 5%|#  | 1/20 [00:04<01:00, 2.50it/s]" + addPrefix("[rank2]: ", header+mainFrame+"ValueError: x\n"),
		"uncaught exception ValueError rank=2",
	},
	"chained exception keeps its cause": {
		header + functionFrame + "OSError: No space left on device\n\n" +
			"During handling of the above exception, another exception occurred:\n\n" + header + mainFrame + "RuntimeError: x\n",
		"logged storage OSError; uncaught storage RuntimeError",
	},
	"cause on a later line": {
		addPrefix("[rank1]: ", header+mainFrame+"RuntimeError: OPS function error: HcclAllreduce\nEI0006: Getting socket times out.\n"),
		"uncaught exception RuntimeError rank=1; uncaught timeout secondary RuntimeError rank=1; timed out",
	},
	"Hydra": {
		"Error executing job with overrides: []\n" + header + functionFrame + "AssertionError\n", "uncaught exception AssertionError",
	},
	"Megatron's NaN check": {
		"[rank3]: RuntimeError: Rank 3, node n-a, device 3, iteration 13: Unexpected result nan (message='x')\n",
		"uncaught nan RuntimeError rank=3 host=n-a step=13",
	},
	"C++ exception": {
		"terminate called after throwing an instance of 'c10::DistBackendError'\n" +
			"  what():  [PG ID 0 PG GUID 0(default_pg) Rank 5] CUDA error: an illegal memory access was encountered\n",
		"uncaught device_error c10::DistBackendError rank=5",
	},
	"watchdog timeout": {watchdogTimeout, "logged timeout secondary rank=9; timed out"},
	"watchdog error with a later cause": {
		"[rank4]:[E301 10:05:00.0 ProcessGroupNCCL.cpp:9] watchdog thread terminated with exception: remote process exited\n" +
			"Last error:\nNET/IB : Got completion from peer 10.0.0.2<4> with error 12\n",
		"uncaught exception secondary rank=4; uncaught network rank=4",
	},
	"InfiniBand warning": {
		"n4:12:99 [3] transport/net_ib.cc:1295 NCCL WARN NET/IB : Got completion from peer 10.0.0.1<1> with error 12\n",
		"logged network",
	},
	"shell reports a signal": {"run.sh: line 9: 4551 Killed                  python train.py\n", "uncaught signal signal=9"},
	"faulthandler":           {"Fatal Python error: Segmentation fault\n", "uncaught signal signal=11"},
	"interrupt":              {header + mainFrame + "KeyboardInterrupt\n", "cancelled"},
	"spawned worker": {
		header + mainFrame + "torch.multiprocessing.spawn.ProcessExitedException: process 2 terminated with signal SIGKILL\n",
		"exited signal local=2 signal=9; failed",
	},

	"torchrun worker": {workerFailure, workerExit},
	"restart without steps": {
		strings.Repeat(header+mainFrame+"ImportError: x\n"+workerFailure, 2),
		"uncaught exception ImportError; " + workerExit + "; uncaught exception ImportError; attempt 1; " +
			"uncaught exception ImportError; " + workerExit,
	},
	"restart at the next step":  {"step: 4 loss: 1\n" + workerFailure + "step: 5 loss: 1\n", workerExit + "; attempt 1"},
	"restart at the same step":  {"step: 4 loss: 1\n" + workerFailure + "step: 4 loss: 1\n", workerExit + "; attempt 1"},
	"restart without a message": {"step: 4 loss: 1\nstep: 2 loss: 1\n", "attempt 1"},
	"another rank's late line":  {"[rank0]:step: 4 loss: 1\n[rank1]:step: 3 loss: 1\n", ""},
	"two agents in one log":     {workerFailure + strings.Replace(workerFailure, " 77 ", " 78 ", 1), workerExit + "; exited exception local=2 code=1"},
	"DeepSpeed launcher": {
		"[2026-03-01 10:00:00,1] [ERROR] [launch.py:325:sigkill_handler] ['python', 'a.py'] exits with return code = -9\n",
		"exited signal signal=9; failed",
	},
	"msrun": {
		"[ERROR] ME(1:2,MainProcess):2026-03-01-10:00:00.1 [_utils.py:9] Worker process 812 exit with exception. Error code: 1.\n",
		"exited exception code=1; failed",
	},

	"cancellation":            {slurmCancel + "***\n" + workerFailure + "step: 9 loss: 1\n", "cancelled; attempt 1"},
	"steps during a shutdown": {"step: 1 loss: 1\n" + slurmCancel + "***\nstep: 2 loss: 1\n", "cancelled"},
	"cancellation after its signal": {
		strings.Replace(workerFailure, "exitcode: 1", "exitcode: -15", 1) + slurmCancel + "***\n",
		"exited signal local=2 signal=15; failed; cancelled",
	},
	"cancellation of a failure": {workerFailure + slurmCancel + "***\n", workerExit},
	"time limit":                {slurmCancel + "DUE TO TIME LIMIT ***\n", "time limit"},
	"pre-emption":               {slurmCancel + "DUE TO PREEMPTION ***\n", "preempted"},
	"node failure": {
		"srun: error: Node failure on n3\n" + slurmCancel + "DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS ***\n",
		"exited hardware host=n3; failed; exited hardware",
	},
	"OOM kill": {
		"slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.\nsrun: error: n3: task 5: Out Of Memory\n",
		"uncaught out_of_memory signal=9; exited out_of_memory host=n3 signal=9; failed",
	},

	"last step": {" iteration 9/ 9 | elapsed time per iteration (ms): 10.0 |\n", "finished"},
	"clean end": {"x - Training completed\nx - Training completed\n", "finished"},
	"checkpoint": {
		"step: 1 loss: 1\nsaving checkpoint at iteration 1\nFinished saving the checkpoint in 2.50 seconds.\n", "saving; saved 2.5s",
	},
	"quotations": {
		"train.log:12:" + watchdogTimeout + "train.log:13:" + workerFailure + "INFO last run: \"" + slurmCancel + "***\"\n" +
			"retrying after CUDA out of memory\nsample: 'RuntimeError: CUDA out of memory'\nthe order was CANCELLED AT noon\n",
		"",
	},
}

func TestDecode_Events(t *testing.T) {
	for name, c := range eventCases {
		t.Run(name, func(t *testing.T) {
			assert.Equal(t, c.expected, formatEvents(decode(t, c.text).LogEvents))
			assert.Equal(t, c.expected, formatEvents(decodeWithRestarts(t, c.text).LogEvents), "with a restart after each line")
		})
	}
}

// decodeWithRestarts uses a new decoder for each line, which resumes from the previous one's state.
func decodeWithRestarts(t *testing.T, text string) *profile.Stream {
	t.Helper()
	formats, err := NewFormats(Settings{Timezone: "UTC"})
	require.NoError(t, err)
	out := profile.NewStream()
	saved := formats.Text.NewLineDecoder(out).(profile.Resumable).Save()
	for index, line := range strings.SplitAfter(text, "\n") {
		decoder := formats.Text.NewLineDecoder(out)
		require.NoError(t, decoder.(profile.Resumable).Resume(saved))
		require.NoError(t, decoder.Decode("train.log", int64(index+1), []byte(line)))
		saved = decoder.(profile.Resumable).Save()
	}
	return out
}

func TestDecode_EventPositionAndTime(t *testing.T) {
	out := decode(t, megatronLine+workerFailure)
	require.Len(t, out.LogEvents, 3)
	started, failed := out.LogEvents[0], out.LogEvents[1]
	assert.Equal(t, []any{profile.ProcessStarted, referenceTime, 1}, []any{started.Kind, started.Time, started.Order})
	assert.Equal(t, []any{"train.log", int64(2), int64(81), 2, referenceTime + int64(5*time.Second), true},
		[]any{failed.Path, failed.Line, failed.After, failed.Order, failed.Time, failed.FromTraining})
}

func TestDecode_OtherProgramIsNotFromTraining(t *testing.T) {
	decoder, out := newDecoder(t)
	text := header + "  File \"/srv/backup.py\", line 1, in <module>\nOSError: x\n" + watchdogTimeout
	require.NoError(t, decoder.Decode("backup.log", 1, []byte(text)))
	require.NotEmpty(t, out.LogEvents)
	for _, event := range out.LogEvents {
		assert.False(t, event.FromTraining)
	}
}

func TestDecoder_SavesNoLogText(t *testing.T) {
	decoder, out := newDecoder(t)
	require.NoError(t, decoder.Decode("train.log", 1, []byte(header+mainFrame+"ValueError: password hunter2\n"+header+mainFrame)))
	saved := string(decoder.(profile.Resumable).Save()) + fmt.Sprint(out.LogEvents, *out.LogEvents[0].Failure)
	assert.NotContains(t, saved, "hunter2")
	assert.NotContains(t, saved, "/srv")
}

func TestDecode_FailureCountIsBounded(t *testing.T) {
	out := decode(t, strings.Repeat("[rank1]: RuntimeError: Connection closed by peer\n", 2000)+"[rank2]: ValueError: x\n")
	require.Len(t, out.LogEvents, maxFailuresPerClass+1)
	assert.Equal(t, "ValueError", out.LogEvents[maxFailuresPerClass].Failure.Exception)
}

func TestDecode_CustomSignature(t *testing.T) {
	settings := Settings{Signatures: []signature.Custom{{Name: "object store", Pattern: `S3 error 5\d\d`, Cause: "storage"}}}
	formats, err := NewFormats(settings)
	require.NoError(t, err)
	out := profile.NewStream()
	text := "upload: S3 error 503\n" + header + mainFrame + "RuntimeError: S3 error 500: Connection reset by peer\n"
	require.NoError(t, formats.Text.NewLineDecoder(out).Decode("train.log", 1, []byte(text)))
	assert.Equal(t, "logged storage; uncaught storage RuntimeError", formatEvents(out.LogEvents))

	settings.Signatures[0].Cause = "disk"
	assert.ErrorContains(t, settings.Validate(), `cause "disk" is unknown`)
	settings.Signatures[0].Pattern = "a*"
	assert.ErrorContains(t, settings.Validate(), "matches every line")
}

func TestErrorFile_Decode(t *testing.T) {
	const text = `{"message": {"message": "OutOfMemoryError: CUDA out of memory.", "extraInfo": ` +
		`{"py_callstack": "Traceback\ntorch.OutOfMemoryError: CUDA out of memory.\n", "timestamp": "1799495248"}}}`
	formats, err := NewFormats(DefaultSettings())
	require.NoError(t, err)
	format := formats.ErrorFile
	_, matches := format.MatchPath("/run/other/error.json")
	assert.False(t, matches)
	assert.Zero(t, format.Frame([]byte(text[:50]), false))
	assert.Equal(t, len(text), format.Frame([]byte(text), false))

	out := profile.NewStream()
	out.Origin.Launch = profile.LaunchPath{Agent: "/run/a", Attempt: 1, LocalRank: 2}
	require.NoError(t, format.NewLineDecoder(out).Decode("error.json", 1, []byte(text)))
	assert.Equal(t, "attempt 1; exited out_of_memory torch.OutOfMemoryError local=2; failed", formatEvents(out.LogEvents))
	require.NoError(t, format.NewLineDecoder(out).Decode("error.json", 1, []byte(text[:50])))
	assert.Len(t, out.TakeProblems(), 1)
}

func TestMarkerIndex_FindsEveryPhraseAtEveryOffset(t *testing.T) {
	index := getMarkerIndex()
	for _, m := range index.markers {
		for offset := range 2 * markerStride {
			found, _ := index.find([]byte(strings.Repeat(".", offset) + m.phrase))
			require.NotNil(t, found, m.phrase)
			assert.Contains(t, m.phrase, found.phrase)
		}
	}
}
