package trainlog

import (
	"bytes"
	"fmt"
	"math"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"monitord/internal/corpustest"
	"monitord/internal/profile"
	"monitord/internal/stat"
)

const (
	mindFormersLine = "2026-03-01 10:00:00,250 - mindformers[core/callback.py:316] - INFO - { Epoch:[  2/  3], step:[   60/ 1000], " +
		"loss: 1.126, per_step_time: 1414ms, lr: 3.5e-08, overflow cond: False, loss_scale: 1024.0\n"
	megatronLine = " [2026-03-01 10:00:00] iteration       81/    1000 | consumed samples:   5346 | elapsed time per iteration (ms): 2168.5 | " +
		"throughput per GPU (TFLOP/s/GPU): 93.3 | learning rate: 1.2E-06 | global batch size:    66 | lm loss: 5.8E+00 | loss scale: 1.0 | " +
		"grad norm: 6.097 | number of skipped iterations:   0 | number of nan iterations:   0 |\n"
	titanLine = "[rank3]:[titan] 2026-03-01 10:00:00,500 - root - INFO - \x1b[31mstep: 10  \x1b[32mloss:  7.5  \x1b[38;2;180;60;0mgrad_norm: 28.125  " +
		"\x1b[38;2;54;234;195mmemory: 68.57GiB(94.52%)  \x1b[34mtps: 9,236  \x1b[36mtflops: 778.16  \x1b[35mmfu: 34.58%\x1b[39m\n"
	unrelatedLine = "[WARNING] PARALLEL(977,ffff8,python):2026-03-01-10:00:00.673.945 [ccsrc/frontend/step_parallel.cc:113] Init] no layout for the next operator\n"
)

var referenceTime = time.Date(2026, 3, 1, 10, 0, 0, 0, time.UTC).UnixNano()

const clearBar = "\r          \r"

func formatBar(count, elapsedSeconds int, rate string) string {
	return fmt.Sprintf("\r  5%%|█▏   | %d/200 [00:%02d<01:00, %s]", count, elapsedSeconds, rate)
}

func newDecoder(tb testing.TB, patterns ...string) (profile.LineDecoder, *profile.Stream) {
	tb.Helper()
	formats, err := NewFormats(Settings{Patterns: patterns, Timezone: "UTC"})
	require.NoError(tb, err)
	out := profile.NewStream()
	return formats.Text.NewLineDecoder(out), out
}

func decode(tb testing.TB, text string, patterns ...string) *profile.Stream {
	tb.Helper()
	decoder, out := newDecoder(tb, patterns...)
	require.NoError(tb, decoder.Decode("train.log", 1, []byte(text)))
	return out
}

// formatSteps prints steps by value, so that NaNs compare equal.
func formatSteps(steps []profile.LogStep) string {
	var texts []string
	for _, s := range steps {
		text := fmt.Sprint(s.Step)
		for i, value := range []*float64{s.Loss, s.LearningRate, s.GradNorm, s.LossScale, s.Throughput} {
			if value != nil {
				text += fmt.Sprintf(" %s=%v", []string{"loss", "lr", "norm", "scale", "rate"}[i], *value)
			}
		}
		if s.Overflow != nil {
			text += fmt.Sprintf(" overflow=%v", *s.Overflow)
		}
		if s.StepTime != 0 {
			text += fmt.Sprintf(" duration=%v", s.StepTime)
		}
		if s.Time != 0 {
			text += fmt.Sprintf(" at=%v", time.Duration(s.Time-referenceTime))
		}
		texts = append(texts, text)
	}
	return strings.Join(texts, "; ")
}

func TestDecode_StepLines(t *testing.T) {
	const (
		mindFormersStep = "1060 loss=1.126 lr=3.5e-08 scale=1024 overflow=false duration=1.414s at=250ms"
		megatronStep    = "81 loss=5.8 lr=1.2e-06 norm=6.097 scale=1 rate=93.3 overflow=false duration=2.1685s at=0s"
		head            = " iteration 7/ 90 | elapsed time per iteration (ms): 10.0 | "
	)
	for name, c := range map[string]struct{ text, expected string }{
		"MindFormers": {mindFormersLine, mindFormersStep},
		"Megatron":    {megatronLine, megatronStep},
		"torchtitan":  {titanLine, "10 loss=7.5 norm=28.125 rate=9236 at=500ms"},
		"current and mean loss": {
			"Epoch:[1/3], step:[2/10], loss:[1.126/1.310], time:1414.5 ms, lr:[1e-05], overflow cond: True, loss_scale: unavailable\n",
			"2 loss=1.126 lr=1e-05 overflow=true duration=1.4145s",
		},
		"later MindFormers": {
			"{ Epoch:[1/1], step:[4/9], lm_loss: 2.5, aux_loss: 0.1, per_step_time: 5ms, global_norm: [1.5], train_throughput_per_npu: 12.5T\n",
			"4 loss=2.5 norm=1.5 rate=12.5 duration=5ms",
		},
		"total after a part":     {"{ Epoch:[1/1], step:[4/9], mtp_loss: 0.5, loss: 3.0\n", "4 loss=3"},
		"auxiliary loss first":   {head + "load_balancing_loss: 1.0 | lm loss: 4.0 | mtp_1 loss: 9.0 |\n", "7 loss=4 duration=10ms"},
		"DeepSpeed":              {head + "lm-loss: 1.2E+01 | loss scale: -1.0 |\n", "7 loss=12 duration=10ms"},
		"skipped step":           {head + "loss scale: 64.0 | number of skipped iterations: 1 |\n", "7 scale=64 overflow=true duration=10ms"},
		"counted NaN":            {head + "number of nan iterations: 1 |\n", "7 loss=NaN duration=10ms"},
		"NaN and infinity":       {"step: 1 loss: nan\nstep: 2 loss: -Inf\nstep: 3 loss: NAN\n", "1 loss=NaN; 2 loss=-Inf; 3 loss=NaN"},
		"spinner and CRLF":       {"-\r\\\r|\r" + strings.Replace(mindFormersLine, "\n", "\r\n", 1), mindFormersStep},
		"bytes not UTF-8":        {"\xff\xfe\x00" + megatronLine, megatronStep},
		"appended text":          {strings.Replace(megatronLine, "\n", "Parameters: 6.5 validation | lm loss value: 1 | grad norm: 0\n", 1), megatronStep},
		"two steps in one line":  {strings.TrimSpace(megatronLine) + mindFormersLine, megatronStep + "; " + mindFormersStep},
		"after a truncated line": {" iteration 80/ 1000 | consumed sa" + megatronLine, megatronStep},
		"stage without loss":     {"step: 3  loss: -1.0000  tps: 5\n", "3 rate=5"},
		"time from timestamps": {
			"2026-03-01 10:00:00,100 step: 1 loss: 2\n2026-03-01 10:00:09,100 step: 10 loss: 1\n",
			"1 loss=2 at=100ms; 10 loss=1 duration=1s at=9.1s",
		},
		"timestamps too coarse": {"2026-03-01 10:00:00 step: 1 loss: 2\n2026-03-01 10:00:01 step: 2 loss: 1\n", "1 loss=2 at=0s; 2 loss=1 at=1s"},
		"stated zone":           {"2026-03-01T18:00:01+08:00 step: 1 loss: 2\n", "1 loss=2 at=1s"},
		"coarse timestamps accumulate": {
			"2026-03-01 10:00:00 step: 1 loss: 2\n2026-03-01 10:00:06 step: 4 loss: 2\n2026-03-01 10:00:12 step: 7 loss: 1\n",
			"1 loss=2 at=0s; 4 loss=2 at=6s; 7 loss=1 duration=2s at=12s",
		},
		"Megatron in seconds": {"[default7]: iteration 101/ 8000 | elapsed time per iteration (s): 106.3 | lm loss: 2.2 |\n", "101 loss=2.2 duration=1m46.3s"},
		"MindFormers 2": {
			"{ step:[    4/ 1000], loss:   8.950000, per_step_time:   1410ms, skipped_steps: 3, consecutive_skipped_steps: 0, " +
				"lr: 1.0e-04, grad_norm:   1.2, throughput:  88.10T }\n",
			"4 loss=8.95 lr=0.0001 norm=1.2 rate=88.1 overflow=false duration=1.41s",
		},
		"MindFormers 2 stage without loss": {
			"{ step:[    4/ 1000], loss: N/A (non-last PP stage), per_step_time:   10ms, grad_norm: NaN }\n", "4 duration=10ms",
		},
		"placeholders of several ranks": {
			"[rank0]:step: 1 loss: -2.0\n[rank2]:step: 1 loss: 7.1\n[rank3]:step: 1 loss: 7.1\n[rank0]:step: 2 loss: -2.0\n" +
				"[rank2]:step: 2 loss: 7\n[rank3]:step: 2 loss: nan\n",
			"1; 1 loss=7.1; 2 loss=7; 2 loss=NaN",
		},
		"NeMo": {
			" 0: Training epoch 1, iteration 7/99 | lr: 2e-05 | global_step: 107 | reduced_train_loss: 1.31 | " +
				"train_step_timing in s: 2.262 | val_loss: 2.8\n",
			"107 loss=1.31 lr=2e-05 duration=2.262s",
		},
		"verl": {
			"(TaskRunner pid=15) step:0 - val-core/acc/mean@1:1.0\n(TaskRunner pid=15) step:1 - critic/vf_loss:0.1 - " +
				"actor/pg_loss:-0.022 - actor/grad_norm:0.3 - actor/lr:1e-06 - timing_s/step:168.1\nstep:2 - train/loss:0.046\n",
			"1 loss=-0.022 lr=1e-06 norm=0.3 duration=2m48.1s; 2 loss=0.046",
		},
		"nanoGPT": {
			"step 10: train loss 3.1, val loss 3.2\niter 10: loss 3.5914, time 316.5ms, mfu 20.44%\n", "10 loss=3.5914 duration=316.5ms",
		},
		"cumulative time": {
			"step:1/90 train_time:150ms step_avg:150ms\nstep:2/90 val_loss:9 train_time:1ms\nstep:2/90 train_time:250ms\n", "1; 2 duration=100ms",
		},
		"DeepSpeed engine yields to the trainer": {
			"[INFO] [Rank 0] step=1, skipped=0, lr=[5e-05]\nsteps: 1 loss: 12.8 iter time (s): 1.5 samples/sec: 7\n" +
				"[INFO] [Rank 0] step=2, skipped=0, lr=[5e-05]\n",
			"1 lr=5e-05; 1 loss=12.8 rate=7 duration=1.5s",
		},
		"Trainer": {
			formatBar(10, 20, "2.00s/it") + clearBar + "{'loss': 7.1, 'grad_norm': 1.5, 'learning_rate': 2e-05, 'epoch': 0.05}\n" +
				formatBar(20, 50, "2.00s/it") + clearBar + "{'loss': '0', 'grad_norm': 'nan', 'epoch': '0.1'}\n",
			"10 loss=7.1 lr=2e-05 norm=1.5 duration=2s; 20 loss=NaN norm=NaN duration=3s",
		},
		"Trainer with an outdated bar": {
			formatBar(9, 1, "20.00it/s") + clearBar + "{'loss': 7, 'epoch': 0.1}\n" + formatBar(10, 1, "20.00it/s") + "\n",
			"10 loss=7 duration=50ms",
		},
		"Trainer with buffered stdout": {
			formatBar(10, 20, "2.00s/it") + clearBar + formatBar(10, 20, "2.00s/it") +
				formatBar(20, 40, "2.00s/it") + clearBar + formatBar(20, 40, "2.00s/it") + formatBar(23, 46, "2.00s/it") +
				"{'loss': 7, 'epoch': 0.1}\n{'loss': 6, 'epoch': 0.2}\n",
			"10 loss=7; 20 loss=6",
		},
		"Trainer without a bar": {"{'loss': 7, 'epoch': 0.1}\n{'eval_loss': 1, 'epoch': 0.1}\n{'loss': 6, 'epoch': 0.2}\n{'loss': 1}\n", "1 loss=7; 2 loss=6"},
		"ms-swift":              {"{'loss': 0.17, 'epoch': 2.16, 'global_step/max_steps': '2435/3387'}\n", "2435 loss=0.17"},
		"Lightning": {
			"\rEpoch 0:  50%|#  | 1/2 [00:01<00:01,  1.00it/s]\rEpoch 0:  50%|#  | 1/2 [00:01<00:01,  1.00it/s, v_num=0, train_loss=0.9]" +
				"\rEpoch 0: 100%|###| 2/2 [00:02<00:00,  1.00it/s, v_num=0, train_loss=0.8]\n" +
				"\rValidation DataLoader 0:  50%|#  | 1/2 [00:00<00:00, 9.00it/s]\x1b[A" +
				"\rEpoch 1:  50%|#  | 1/2 [00:00<00:01,  2.00it/s, v_num=0, val_loss=0.1, train_loss=nan.0]\n",
			"1 loss=0.9 duration=1s; 2 loss=0.8 duration=1s; 3 loss=NaN duration=500ms",
		},
		"evaluation": {"INFO - validate step:  1  loss:  9.5\n[eval] step: 2 loss: 1\n", ""},
		"unrelated":  {unrelatedLine + "loading checkpoint at iteration 80\nstep: 3 of the installation\npacket loss: 0\n:\n", ""},
	} {
		t.Run(name, func(t *testing.T) {
			out := decode(t, c.text)
			assert.Equal(t, c.expected, formatSteps(out.Logged))
			assert.Empty(t, formatEvents(out.LogEvents))
			assert.Empty(t, out.TakeProblems())
		})
	}
}

func TestDecode_NormalizesUnicodeVariants(t *testing.T) {
	for _, line := range []string{mindFormersLine, megatronLine, titanLine, "x - Training completed\n"} {
		expected := decode(t, line)
		for _, swap := range [][2]string{
			{" ", "\u00a0"}, {" ", "\xa0"}, {" ", "\u202f"}, {" ", "\u3000"}, {" ", "\t"}, {" ", "\u200b "},
			{":", "\uff1a"}, {"-", "\u2212"}, {"-", "\u2011"}, {"[rank", "\ufeff[rank"},
		} {
			actual := decode(t, strings.ReplaceAll(line, swap[0], swap[1]))
			assert.Equal(t, formatSteps(expected.Logged), formatSteps(actual.Logged), "%+q", swap[1])
			assert.Equal(t, expected.Origin, actual.Origin)
			assert.Equal(t, expected.LogEvents, actual.LogEvents)
		}
	}
	custom := decode(t, "iter\u00a01\niter\uff1a2\n", `iter (?P<step>\d+)`, "iter\uff1a(?P<step>\\d+)")
	assert.Equal(t, "1; 2", formatSteps(custom.Logged))
}

func TestCutNumber_MatchesStrconv(t *testing.T) {
	rapid.Check(t, func(r *rapid.T) {
		text := rapid.StringMatching(`[0-9]{1,10}(\.[0-9]{0,10})?([eE][-+]?[0-3]?[0-9])?`).Draw(r, "number")
		after := rapid.SampledFrom([]string{"", " |", ", lr", "ms", "e"}).Draw(r, "after")
		expected, err := strconv.ParseFloat(text, 64)
		require.NoError(r, err)
		actual, rest, ok := cutNumber([]byte(text + after))
		require.Equal(r, []any{expected, after, true}, []any{actual, string(rest), ok})
	})
}

func TestDecode_MalformedLossErrorOmitsLogText(t *testing.T) {
	out := decode(t, unrelatedLine+"step: 4 loss: secret\n")
	assert.Equal(t, []profile.InputError{{Path: "train.log", Message: "line 2: the loss is not a number; skipped"}}, out.TakeProblems())
}

func TestDecode_CustomPattern(t *testing.T) {
	out := decode(t, unrelatedLine+"2026-03-01 10:00:02 it=1,200 L=0.5 dt=0.25\rit=1,201 L=nan\n"+titanLine,
		`it=(?P<step>[\d,]+) L=(?P<loss>\S+)( dt=(?P<step_time_s>\S+))?`)
	assert.Equal(t, "1200 loss=0.5 duration=250ms at=2s; 1201 loss=NaN; 10 loss=7.5 norm=28.125 rate=9236 at=500ms", formatSteps(out.Logged))
}

func TestSettings_ValidateNamesInvalidKey(t *testing.T) {
	assert.NoError(t, DefaultSettings().Validate())
	assert.ErrorContains(t, Settings{Patterns: []string{`(`}}.Validate(), "patterns")
	assert.ErrorContains(t, Settings{Patterns: []string{`(?P<loss>.*)`}}.Validate(), "named step")
	assert.ErrorContains(t, Settings{Patterns: []string{`(?P<step>.)(?P<los>.)`}}.Validate(), `"los" is unknown`)
	assert.ErrorContains(t, Settings{Timezone: "Mars"}.Validate(), "timezone")
}

func TestMatchPath_NamesAndRanks(t *testing.T) {
	for path, expected := range map[string]bool{
		"j/slurm-1.out": true, "j/a.err": true, "j/Train.LOG": true, "j/train_log.txt": true, "j/logs/run.txt": true, "j/0/stdout": true,
		"j/train.txt": false, "j/dialog.txt": false, "j/a.log.gz": false, "j/a.json": false,
	} {
		_, actual := matchPath(path)
		assert.Equal(t, expected, actual, path)
	}
	worker, _ := matchPath("j/msrun_log/worker_12.log")
	scheduler, _ := matchPath("j/msrun_log/scheduler.log")
	assert.Equal(t, []int{12, profile.Unknown}, []int{worker.Rank, scheduler.Rank})
	assert.Equal(t, 3, decode(t, titanLine).Origin.Rank)
	assert.Equal(t, profile.Unknown, decode(t, megatronLine).Origin.Rank)
}

func TestDecoder_ResumeAtAnyLineIsEquivalent(t *testing.T) {
	kinds := []string{
		mindFormersLine, megatronLine, titanLine, unrelatedLine, "x - Training completed\n",
		"2026-03-01 10:01:00,5 step: 2000 loss: 1\n",
	}
	rapid.Check(t, func(r *rapid.T) {
		lines := rapid.SliceOf(rapid.SampledFrom(kinds)).Draw(r, "lines")
		splitIndex := rapid.IntRange(0, len(lines)).Draw(r, "cut")
		first, before := newDecoder(t)
		second, after := newDecoder(t)
		require.NoError(r, first.Decode("train.log", 1, []byte(strings.Join(lines[:splitIndex], ""))))
		require.NoError(r, second.(profile.Resumable).Resume(first.(profile.Resumable).Save()))
		require.NoError(r, second.Decode("train.log", int64(1+splitIndex), []byte(strings.Join(lines[splitIndex:], ""))))

		whole := decode(t, strings.Join(lines, ""))
		assert.Equal(r, formatSteps(whole.Logged), formatSteps(append(before.Logged, after.Logged...)))
		assert.Equal(r, formatEvents(whole.LogEvents), formatEvents(append(before.LogEvents, after.LogEvents...)))
		assert.Equal(r, whole.Origin, after.Origin)
	})
}

func readCorpus(tb testing.TB, name string) []byte {
	tb.Helper()
	text, err := os.ReadFile(corpustest.Path(tb, "logs/"+name))
	require.NoError(tb, err)
	return text
}

func TestDecode_CorpusLogs(t *testing.T) {
	for name, expected := range map[string]struct {
		count       int
		first, last int64
		median      time.Duration
		notices     int
	}{
		"mindformers/msrun_log/worker_0.log":                   {4687, 2, 9374, 1413 * time.Millisecond, 1},
		"mindformers/msrun_log/worker_3.log":                   {4687, 2, 9374, 1413 * time.Millisecond, 1},
		"mindspeed/nohup.out":                                  {count: 594, first: 81, last: 674},
		"megatron-deepspeed/meg_ds_3d_gpt2_perf_n16-ds-on.out": {count: 49, first: 1, last: 49},
		"torchtitan/run102.log":                                {count: 2, first: 1, last: 10, notices: 1},
	} {
		t.Run(name, func(t *testing.T) {
			out := decode(t, string(readCorpus(t, name)))
			require.Len(t, out.Logged, expected.count)
			assert.Equal(t, []int64{expected.first, expected.last}, []int64{out.Logged[0].Step, out.Logged[expected.count-1].Step})
			assert.Equal(t, expected.notices, strings.Count(formatEvents(out.LogEvents), "finished"))
			assert.Empty(t, out.TakeProblems())
			var times []int64
			for i, step := range out.Logged {
				require.NotNil(t, step.Loss)
				require.False(t, math.IsNaN(*step.Loss))
				require.True(t, i == 0 || step.Step > out.Logged[i-1].Step && step.StepTime > 0)
				times = append(times, int64(step.StepTime))
			}
			if expected.median != 0 {
				assert.Equal(t, expected.median, time.Duration(stat.Median(times)))
			}
		})
	}
	t.Run("scheduler", func(t *testing.T) {
		out := decode(t, string(readCorpus(t, "mindformers/msrun_log/scheduler.log")))
		assert.Empty(t, out.Logged)
		assert.Empty(t, out.LogEvents)
	})
}

func FuzzDecode(f *testing.F) {
	for _, seed := range []string{mindFormersLine, megatronLine, titanLine, unrelatedLine, "it=3 L=1e5\n", "*** CANCELLED AT 2026-03-01T10:00:00+01:00\n"} {
		f.Add(seed)
	}
	f.Add(formatBar(1, 1, "2.00s/it") + clearBar + "{'loss': 7, 'epoch': 0.1}\n\rEpoch 0: 5%|| 1/2 [00:01<00:01, 1it/s, loss=1]")
	for _, c := range eventCases {
		f.Add(c.text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		for _, step := range decode(t, text+"\n", `it=(?P<step>\S*) L=(?P<loss>.*)`).Logged {
			assert.GreaterOrEqual(t, min(step.Step, step.Time, int64(step.StepTime)), int64(0))
		}
	})
}

func BenchmarkDecode(b *testing.B) {
	run := func(b *testing.B, text []byte) {
		b.Helper()
		decoder, out := newDecoder(b)
		b.SetBytes(int64(len(text)))
		for b.Loop() {
			require.NoError(b, decoder.Decode("train.log", 1, text))
			out.Logged, out.LogEvents = out.Logged[:0], nil
		}
	}
	for name, line := range map[string]string{
		"mindformers": mindFormersLine, "megatron": megatronLine, "torchtitan": titanLine, "other": unrelatedLine,
		"Trainer": formatBar(10, 20, "2.00s/it") + clearBar + "{'loss': 7.1, 'grad_norm': 1.5, 'learning_rate': 2e-05, 'epoch': 0.05}\n",
	} {
		b.Run("only "+name+" lines", func(b *testing.B) { run(b, bytes.Repeat([]byte(line), 2000)) })
	}
	for _, name := range []string{"mindformers/msrun_log/worker_0.log", "mindspeed/nohup.out"} {
		b.Run("real "+name, func(b *testing.B) { run(b, readCorpus(b, name)) })
	}
}
