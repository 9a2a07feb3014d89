package ingest

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func (r *received) stepsByName() map[string]int {
	counts := map[string]int{}
	for _, m := range r.messages {
		for range m.Logged {
			counts[filepath.Base(m.Source.Unit)]++
		}
	}
	return counts
}

func TestNumberedLogs_AreSeparateRankStreams(t *testing.T) {
	for _, names := range [][]string{{"x.log.0", "x.log.1", "x.log.2"}, {"x.log.8", "x.log.9"}, {"x.log", "x.log.0", "x.log.1"}} {
		synctest.Test(t, func(t *testing.T) {
			dir, expected := t.TempDir(), map[string]int{}
			h := startHarness(t, realFormatOptions(t, dir))
			for round := range 3 {
				for _, name := range names {
					text, _ := buildStepLines(round*20+1, round*20+20)
					appendFile(t, dir+"/"+name, text+name+"\n")
					expected[name] += 20
				}
				if h.advanceClock(time.Minute); round == 1 {
					h.restart()
				}
			}
			assert.Equal(t, expected, runAnalyze(t, realFormatOptions(t, dir)).stepsByName())
			for _, name := range names {
				replaceInPieces(t, dir+"/"+name, dir+"/"+name+".gz", compress(t, readFile(t, dir+"/"+name)), func() { h.advanceClock(pollDelay) })
			}
			assert.Equal(t, expected, h.advanceClock(time.Hour).stepsByName())
			assert.Empty(t, h.advanceClock(pollDelay).problems)

			for _, name := range names {
				require.NoError(t, os.Remove(dir+"/"+name+".gz"))
			}
			h.advanceClock(time.Hour)
			assert.Empty(t, h.store)
			assert.Empty(t, h.live.numberedLogs.units)
		})
	}
}

func TestNumberedLogs_CompressedFromZeroAreRanks(t *testing.T) {
	dir := t.TempDir()
	text, _ := buildStepLines(1, 20)
	for rank := range 2 {
		appendFile(t, fmt.Sprintf("%s/x.log.%d.gz", dir, rank), compress(t, text))
	}
	assert.Equal(t, map[string]int{"x.log.0": 20, "x.log.1": 20}, runAnalyze(t, realFormatOptions(t, dir)).stepsByName())
}

func TestNumberedLogs_RewriteIsNotRotation(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		text, _ := buildStepLines(1, 20)
		appendFile(t, dir+"/x.log.0", text)
		appendFile(t, dir+"/x.log.1", text)
		h := startHarness(t, realFormatOptions(t, dir))
		h.advanceClock(pollDelay)
		require.NoError(t, os.Truncate(dir+"/x.log.1", 0))
		appendFile(t, dir+"/x.log.1", "step: 21 loss: 1\n")
		assert.Equal(t, map[string]int{"x.log.0": 20, "x.log.1": 21}, h.advanceClock(time.Minute).stepsByName())
	})
}

func TestNumberedLogs_OldFromOneAreRotations(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		_, expected := buildStepLines(1, 40)
		for i := range 2 {
			text, _ := buildStepLines(i*20+1, i*20+20)
			appendFile(t, fmt.Sprintf("%s/x.log.%d", dir, 2-i), text)
		}
		time.Sleep(time.Hour)
		assert.Equal(t, expected, runAnalyze(t, realFormatOptions(t, dir)).steps())
		assert.Equal(t, expected, startHarness(t, realFormatOptions(t, dir)).advanceClock(pollDelay).steps())
	})
}
