package ingest

import (
	"bytes"
	"context"
	"errors"
	"io"
	"maps"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"monitord/internal/alert"
	"monitord/internal/engine"
	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/internal/profile/ascend"
	"monitord/internal/profile/flightrec"
	"monitord/internal/profile/inspector"
	"monitord/internal/profile/kineto"
	"monitord/internal/profile/msmonitor"
	"monitord/internal/profile/trainlog"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func realFormatOptions(tb testing.TB, roots ...string) Options {
	logFormats, err := trainlog.NewFormats(trainlog.DefaultSettings())
	logs := logFormats.Text
	require.NoError(tb, err)
	return Options{Roots: roots, Settings: DefaultSettings(), Formats: []profile.Format{
		msmonitor.Format, ascend.MonitorFormat, ascend.Format, inspector.Format, flightrec.Format, kineto.Format, logs,
	}}
}

// numberDecoder decodes lines that each hold one step's number.
type numberDecoder struct{ out *profile.Stream }

func (n numberDecoder) Decode(path string, line int64, lines []byte) error {
	for text := range bytes.Lines(lines) {
		switch step, err := strconv.ParseInt(string(bytes.TrimSpace(text)), 10, 64); {
		case err == nil:
			n.out.Logged = append(n.out.Logged, profile.LogStep{Step: step})
		case string(text) == "foreign\n":
			return profile.ErrFormatMismatch
		case string(text) == "panic\n":
			panic("a bug")
		default:
			n.out.Problemf(path, "line %d: not a number", line)
		}
		line++
	}
	return nil
}

// fakeFormatOptions tails *.lines, with one stream for each name before the first dash. It reads *.whole and
// *.quiescent once they end in a period.
func fakeFormatOptions(roots ...string) Options {
	tailed := profile.Format{
		Name: "numbers (*.lines)",
		MatchPath: func(path string) (profile.PathMatch, bool) {
			stem, _, _ := strings.Cut(filepath.Base(path), "-")
			return profile.PathMatch{Feed: profile.TrainingLog, Unit: filepath.Join(filepath.Dir(path), stem), Rank: 0}, strings.HasSuffix(path, ".lines")
		},
		NewLineDecoder: func(out *profile.Stream) profile.LineDecoder { return numberDecoder{out} },
	}
	whole := profile.Format{
		Name: "numbers (*.whole)",
		MatchPath: func(path string) (profile.PathMatch, bool) {
			needsQuiescence := strings.HasSuffix(path, ".quiescent")
			return profile.PathMatch{Feed: profile.Kineto, Unit: path, Rank: 0, NeedsQuiescence: needsQuiescence}, needsQuiescence || strings.HasSuffix(path, ".whole")
		},
		DecodeFiles: func(_ context.Context, open profile.Opener, files []string, out *profile.Stream) error {
			file, err := open(files[0])
			if err != nil {
				return err
			}
			text, err := io.ReadAll(file)
			if err = errors.Join(err, file.Close()); err != nil {
				return err
			}
			text, complete := bytes.CutSuffix(text, []byte("."))
			if !complete {
				return profile.ErrIncomplete
			}
			return numberDecoder{out}.Decode(files[0], 1, text)
		},
	}
	return Options{Roots: roots, Settings: DefaultSettings(), Formats: []profile.Format{tailed, whole}}
}

// writePhase shifts a test's writes from the polling times, so that no poll sees a file before its
// modification time is set.
const writePhase = 7 * time.Millisecond

// appendFile appends to a file, and sets its modification time from the test's clock.
func appendFile(tb testing.TB, path, text string) {
	tb.Helper()
	require.NoError(tb, os.MkdirAll(filepath.Dir(path), 0o750))
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	require.NoError(tb, err)
	_, err = file.WriteString(text)
	require.NoError(tb, errors.Join(err, file.Close(), os.Chtimes(path, time.Now(), time.Now())))
}

// received holds the delivered messages and problems.
type received struct {
	messages []model.Message
	problems []profile.InputError
}

func (r *received) add(m *model.Message) {
	r.messages, r.problems = append(r.messages, *m), append(r.problems, m.Problems...)
}

func (r *received) steps() (steps []int64) {
	for _, m := range r.messages {
		for _, logged := range m.Logged {
			steps = append(steps, logged.Step)
		}
	}
	return steps
}

func (r *received) summariesByUnit() map[string][]*model.StepSummary {
	byUnit := map[string][]*model.StepSummary{}
	for _, m := range r.messages {
		if m.Summary != nil {
			byUnit[m.Source.Unit] = append(byUnit[m.Source.Unit], m.Summary)
		}
	}
	return byUnit
}

func runAnalyze(tb testing.TB, o Options) *received {
	tb.Helper()
	var actual received
	result, err := Analyze(tb.Context(), o, actual.add)
	require.NoError(tb, err)
	actual.problems = append(actual.problems, result.Problems...)
	return &actual
}

// harness replaces the daemon within a synctest bubble: it records batches and stores their checkpoints.
type harness struct {
	t       *testing.T
	options Options
	live    *Live
	kill    func()

	mu       sync.Mutex
	received received
	store    map[string][]byte
	// engine, if set, processes the messages. pages holds the first current firing change of each alert above info.
	engine *engine.Engine
	pages  []alert.Alert
}

func startHarness(t *testing.T, o Options) *harness {
	o.Settings.Notify = false // The synctest clock does not advance while a goroutine blocks in the kernel.
	h := &harness{t: t, options: o, store: map[string][]byte{}}
	h.start()
	t.Cleanup(func() { h.kill() })
	return h
}

func (h *harness) start() {
	live, err := NewLive(h.options)
	require.NoError(h.t, err)
	for key, state := range h.store {
		require.NoError(h.t, live.Load(key, state))
	}
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	h.live, h.kill = live, func() { cancel(); running.Wait() }
	running.Go(func() { live.Run(ctx) })
	running.Go(func() {
		for {
			select {
			case b := <-live.Batches():
				h.apply(b)
			case <-ctx.Done():
				return
			}
		}
	})
}

func (h *harness) apply(b Batch) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for i := range b.Messages {
		h.received.add(&b.Messages[i])
		if h.engine != nil {
			h.recordPages(h.engine.Process(&b.Messages[i], time.Now()))
		}
	}
	h.received.problems = append(h.received.problems, b.Problems...)
	maps.Copy(h.store, b.Checkpoint)
	maps.DeleteFunc(h.store, func(_ string, state []byte) bool { return state == nil })
}

func (h *harness) restart() { h.kill(); h.start() }

// advanceClock sleeps, and returns all that has been received.
func (h *harness) advanceClock(wait time.Duration) *received {
	time.Sleep(wait)
	synctest.Wait()
	h.mu.Lock()
	defer h.mu.Unlock()
	actual := h.received
	return &actual
}

// runWithFakeClock runs test with the fake formats on a new directory.
func runWithFakeClock(t *testing.T, test func(t *testing.T, dir string, h *harness)) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		h := startHarness(t, fakeFormatOptions(dir))
		h.advanceClock(time.Second + writePhase)
		test(t, dir, h)
	})
}
