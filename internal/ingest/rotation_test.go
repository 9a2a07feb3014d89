package ingest

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"monitord/internal/profile"
	"monitord/internal/sim"
	"monitord/watch"
)

func compress(t *testing.T, text string) string {
	var compressed bytes.Buffer
	w, err := gzip.NewWriterLevel(&compressed, gzip.BestSpeed)
	require.NoError(t, err)
	_, err = io.WriteString(w, text)
	require.NoError(t, err)
	require.NoError(t, w.Close())
	return compressed.String()
}

func readFile(t *testing.T, path string) string {
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(text)
}

// replaceInPieces writes the file to in pieces and then removes from, as gzip and gunzip do.
func replaceInPieces(t *testing.T, from, to, content string, between func()) {
	for _, piece := range []string{"", content[:len(content)/2], content[len(content)/2:]} {
		appendFile(t, to, piece)
		between()
	}
	require.NoError(t, os.Remove(from))
}

func buildStepLines(from, to int) (text string, steps []int64) {
	var lines strings.Builder
	for step := from; step <= to; step++ {
		fmt.Fprintf(&lines, "step: %d loss: 1.%d\n", step, step*7919%1000)
		steps = append(steps, int64(step))
	}
	return lines.String(), steps
}

func TestRotation_ArchivesYieldEachStepOnce(t *testing.T) {
	all, expected := buildStepLines(1, 60_000) // several batches
	early, _ := buildStepLines(1, 20)
	middle, _ := buildStepLines(21, 40)
	late := all[len(early)+len(middle):]
	utf16Text, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(all)
	require.NoError(t, err)
	bigEndian, err := unicode.UTF16(unicode.BigEndian, unicode.UseBOM).NewEncoder().String(all)
	require.NoError(t, err)
	compressed := compress(t, all)
	for name, files := range map[string]map[string]string{
		"compressed":                 {"a.log.gz": compressed},
		"both copies":                {"a.log.gz": compressed, "a.log": all},
		"a snapshot in mid-line":     {"a.log.gz": compress(t, all[:len(early)+7]), "a.log": all},
		"gzip interrupted":           {"a.log.gz": compressed[:len(compressed)/2], "a.log": all},
		"gunzip interrupted":         {"a.log.gz": compressed, "a.log": all[:1000]},
		"no last newline":            {"a.log.1.gz": compress(t, strings.TrimSpace(early)), "a.log": middle + late},
		"logrotate":                  {"a.log.10.gz": compress(t, early), "a.log.2.gz": compress(t, middle), "a.log.1": late, "a.log": ""},
		"dated":                      {"a.log-20260228.gz": compress(t, early), "a.log-20260301.gz": compress(t, middle), "a.log": late},
		"members joined by cat":      {"a.log.gz": compress(t, early) + compress(t, middle+late)},
		"decompressed by a download": {"a.log.gz": all},
		"UTF-16":                     {"a.log": utf16Text},
		"UTF-16 compressed":          {"a.log.gz": compress(t, bigEndian)},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				dir := t.TempDir()
				for name, text := range files {
					appendFile(t, dir+"/"+name, text)
				}
				h := startHarness(t, realFormatOptions(t, dir))
				h.advanceClock(pollDelay)
				h.restart()
				for _, actual := range []*received{runAnalyze(t, realFormatOptions(t, dir)), h.advanceClock(time.Hour)} {
					assert.True(t, assert.ObjectsAreEqual(expected, actual.steps()), "%d steps", len(actual.steps()))
					assert.Empty(t, actual.problems)
				}
				assert.Empty(t, h.live.Health().Lag)
			})
		})
	}
}

func TestUTF16_GrowsByOddByteCounts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		text, expected := buildStepLines(1, 20)
		utf16Text, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
		require.NoError(t, err)
		h := startHarness(t, realFormatOptions(t, dir))
		for size := 1; utf16Text != ""; size = min(size+2, len(utf16Text)) {
			appendFile(t, dir+"/a.log", utf16Text[:size])
			utf16Text = utf16Text[size:]
			h.advanceClock(pollDelay)
		}
		assert.Equal(t, expected, h.advanceClock(pollDelay).steps())
		assert.Empty(t, h.advanceClock(pollDelay).problems)
	})
}

func TestUTF16_DecodesIncrementally(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		utf16Text := func(from, to int) string {
			text, _ := buildStepLines(from, to)
			encoded, err := unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM).NewEncoder().String(text)
			require.NoError(t, err)
			return encoded
		}
		h, log := startHarness(t, realFormatOptions(t, dir)), dir+"/a.log"
		appendFile(t, log, "\xff\xfe"+utf16Text(1, 200))
		h.advanceClock(pollDelay)
		// This shifts all later offsets, so decoding from the start again would repeat or lose steps.
		corrupted := []byte(readFile(t, log))
		copy(corrupted[2000:], "\x00\x4e")
		require.NoError(t, os.WriteFile(log, corrupted, 0o600))
		appendFile(t, log, utf16Text(201, 210))
		_, expected := buildStepLines(1, 210)
		require.Equal(t, expected, h.advanceClock(pollDelay).steps())

		require.NoError(t, os.Truncate(log, 2))
		appendFile(t, log, utf16Text(211, 500))
		_, expected = buildStepLines(1, 500)
		assert.Equal(t, expected, h.advanceClock(pollDelay).steps(), "rewritten with longer content")
	})
}

func TestRotation_CorruptArchiveIsReportedOnce(t *testing.T) {
	text, _ := buildStepLines(1, 5000)
	compressed := compress(t, text)
	for cause, corrupt := range map[string]string{
		"truncated":          compressed[:len(compressed)/2],
		"invalid checksum":   compressed[:len(compressed)-8] + "12345678",
		"200 times its size": compressed + strings.Repeat(compress(t, strings.Repeat(strings.Repeat(" ", 1<<16)+"\n", 16)), 64),
	} {
		synctest.Test(t, func(t *testing.T) {
			dir := t.TempDir()
			appendFile(t, dir+"/a.log.1.gz", corrupt)
			appendFile(t, dir+"/a.log", "step: 9000 loss: 1\n")
			h := startHarness(t, realFormatOptions(t, dir))
			h.advanceClock(2 * watch.IncompleteTimeout)
			h.restart()
			for _, actual := range []*received{runAnalyze(t, realFormatOptions(t, dir)), h.advanceClock(pollDelay)} {
				requireProblem(t, actual, dir+"/a.log.1.gz", cause)
				assert.Greater(t, len(actual.steps()), 1000)
				assert.Contains(t, actual.steps(), int64(9000))
			}
		})
	}
}

// newDisruptor returns a function that sleeps for a random time, and may restart the daemon.
func newDisruptor(h *harness, random *rand.Rand) func() {
	return func() {
		switch n := random.IntN(20); {
		case n < 3:
			h.advanceClock(pollDelay)
			h.restart()
		case n == 3:
			h.advanceClock(2 * streamIdleTimeout)
		case n < 12:
			h.advanceClock(time.Duration(random.IntN(1500)) * time.Millisecond)
		}
	}
}

func TestRotation_LogrotateYieldsEachStepOnce(t *testing.T) {
	for seed := range uint64(12) {
		synctest.Test(t, func(t *testing.T) {
			dir, random := t.TempDir(), rand.New(rand.NewPCG(seed, 3))
			h, log := startHarness(t, realFormatOptions(t, dir)), dir+"/a.log"
			between := newDisruptor(h, random)
			var text string
			for round := range 4 {
				for half := range 2 {
					text, _ = buildStepLines(round*40+half*20+1, round*40+half*20+20)
					if appendFile(t, log, text); half == 0 {
						h.advanceClock(10 * pollDelay)
					}
				}
				between()
				if round == 3 {
					break
				}
				for n := round; n > 0; n-- {
					require.NoError(t, os.Rename(fmt.Sprintf("%s.%d.gz", log, n), fmt.Sprintf("%s.%d.gz", log, n+1)))
				}
				if text = readFile(t, log); random.IntN(2) == 0 {
					require.NoError(t, os.Rename(log, log+".1"))
				} else {
					appendFile(t, log+".1", text)
					between()
					require.NoError(t, os.Truncate(log, 0))
				}
				between()
				replaceInPieces(t, log+".1", log+".1.gz", compress(t, text), between)
			}
			text = readFile(t, log)
			replaceInPieces(t, log, log+".gz", compress(t, text), between)
			between()
			replaceInPieces(t, log+".gz", log, text, between)
			h.advanceClock(time.Hour)
			h.restart()
			_, expected := buildStepLines(1, 160)
			require.Equal(t, expected, h.advanceClock(pollDelay).steps(), "seed %d", seed)
			require.Empty(t, h.advanceClock(pollDelay).problems, "seed %d", seed)
		})
	}
}

func TestRotation_CompressionKeepsSummaries(t *testing.T) {
	for seed := range uint64(4) {
		synctest.Test(t, func(t *testing.T) {
			job := sim.Job{Seed: 1, TP: 2, DP: 1, PP: 1, Steps: 12, Recording: sim.Recording{RotateLines: 150}}
			dir, random := t.TempDir(), rand.New(rand.NewPCG(seed, 4))
			h := startHarness(t, realFormatOptions(t, dir))
			between, writing := newDisruptor(h, random), map[string]string{}
			w := job.NewWriter(dir)
			w.Append = func(path string, data []byte) error {
				rank := path[strings.LastIndexByte(path, '_'):]
				if old := writing[rank]; old != "" && old != path {
					replaceInPieces(t, old, old+".gz", compress(t, readFile(t, old)), between)
				}
				writing[rank] = path
				appendFile(t, path, string(data))
				between()
				return nil
			}
			for w.Next() {
				between()
			}
			require.NoError(t, w.Err())
			expected := map[string]any{}
			for unit, summaries := range runAnalyze(t, realFormatOptions(t, writeSimulatedJob(t, job))).summariesByUnit() {
				expected[filepath.Base(unit)] = summaries
			}
			for _, actual := range []*received{runAnalyze(t, realFormatOptions(t, dir)), h.advanceClock(time.Minute)} {
				require.Empty(t, actual.problems, "seed %d", seed)
				require.Len(t, actual.summariesByUnit(), 2)
				for unit, summaries := range actual.summariesByUnit() {
					require.True(t, assert.ObjectsAreEqual(expected[filepath.Base(unit)], summaries), "seed %d", seed)
				}
			}
		})
	}
}

func TestRotation_DuringDowntime(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, dir string, h *harness) {
		appendFile(t, dir+"/a-1.lines", "1\n")
		h.advanceClock(pollDelay)
		h.kill()
		require.NoError(t, os.Remove(dir+"/a-1.lines"))
		appendFile(t, dir+"/a-1.lines.2.gz", compress(t, "1\n2\n"))
		appendFile(t, dir+"/a-1.lines.1.gz", compress(t, "3\n"))
		appendFile(t, dir+"/a-1.lines", "4\n")
		h.start()
		assert.Equal(t, []int64{1, 2, 3, 4}, h.advanceClock(pollDelay).steps())
		appendFile(t, dir+"/a-0.lines.gz", compress(t, "0\n"))
		requireProblem(t, h.advanceClock(pollDelay), dir+"/a-0.lines.gz", "appeared after later files")
	})
}

func TestRotation_LateArchiveIsReportedUnlessDuplicate(t *testing.T) {
	for _, wait := range []time.Duration{time.Minute, time.Hour} {
		synctest.Test(t, func(t *testing.T) {
			dir := t.TempDir()
			early, _ := buildStepLines(1, 100)
			late, expected := buildStepLines(101, 200)
			h := startHarness(t, realFormatOptions(t, dir))
			appendFile(t, dir+"/a.log", late)
			h.advanceClock(wait)
			appendFile(t, dir+"/a.log.gz", compress(t, late))
			compressed := compress(t, early)
			for _, piece := range []string{compressed[:12], compressed[12:]} {
				appendFile(t, dir+"/a.log.1.gz", piece)
				h.advanceClock(wait)
			}
			require.NoError(t, os.Rename(dir+"/a.log.1.gz", dir+"/a.log.2.gz"))
			h.advanceClock(wait)
			h.restart()
			requireProblem(t, h.advanceClock(time.Minute), dir+"/a.log.1.gz", "appeared after the later a.log")
			assert.Equal(t, expected, h.advanceClock(pollDelay).steps())
		})
	}
}

func TestRotation_ArchiveKeepsJobAndRank(t *testing.T) {
	dir := t.TempDir()
	appendFile(t, dir+"/slurm-101.out.gz", compress(t, "step: 1 loss: 2\n"))
	appendFile(t, dir+"/job/msrun_log/worker_3.log.1.gz", compress(t, "step: 1 loss: 2\n"))
	ranks := map[string]int{}
	for _, m := range runAnalyze(t, realFormatOptions(t, dir)).messages {
		ranks[m.Source.Job] = m.Source.Rank
	}
	assert.Equal(t, map[string]int{filepath.Base(dir): profile.Unknown, "job": 3}, ranks)
	assert.Len(t, runAnalyze(t, realFormatOptions(t, dir+"/slurm-101.out.gz")).steps(), 1)
}
