package ingest

import (
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const halfTrace, restOfTrace = `{"traceEvents":[{"ph":"X","cat":"kernel","name":"k","ts":1000,"dur":5}`, `]}`

func TestLive_ReportsUnitDeletedBeforeRead(t *testing.T) {
	for file, unit := range map[string]string{
		"/job/rank0.1.pt.trace.json":                                 "/job/rank0.1.pt.trace.json",
		"/job/msmonitor_1_2_3.db":                                    "/job/msmonitor_1_2_3.db",
		"/job/h_ascend_pt/ASCEND_PROFILER_OUTPUT/kernel_details.csv": "/job/h_ascend_pt",
	} {
		synctest.Test(t, func(t *testing.T) {
			dir := t.TempDir()
			h := startHarness(t, realFormatOptions(t, dir))
			h.advanceClock(pollDelay)
			appendFile(t, dir+file, halfTrace)
			h.advanceClock(2 * pollDelay)
			require.NoError(t, os.RemoveAll(dir+"/job"))
			appendFile(t, dir+"/job/rank1.1.pt.trace.json", halfTrace+restOfTrace) // It can reuse the inode.
			requireProblem(t, h.advanceClock(time.Minute), dir+unit, "before it could be read")
		})
	}
}

func TestLive_IgnoresTemporaryAndRenamedUnits(t *testing.T) {
	const trace = "/job/rank0.pt.trace.json"
	remove := func(t *testing.T, _, path string) { require.NoError(t, os.Remove(path)) }
	for name, c := range map[string]struct {
		file string
		then func(t *testing.T, dir, path string)
	}{
		"temporary":       {"/job/tmpk3_trace.json", remove},
		"another program": {"/job/metrics.json", remove},
		"completed and renamed": {trace, func(t *testing.T, dir, path string) {
			appendFile(t, path, restOfTrace)
			require.NoError(t, os.Rename(path, dir+"/job/rank0.step5.pt.trace.json"))
		}},
		"compressed": {trace, func(t *testing.T, _, path string) {
			replaceInPieces(t, path, path+".gz", compress(t, halfTrace+restOfTrace), func() { time.Sleep(pollDelay) })
		}},
		"directory renamed": {trace, func(t *testing.T, dir, _ string) { require.NoError(t, os.Rename(dir+"/job", dir+"/done")) }},
		"read first": {trace, func(t *testing.T, dir, path string) {
			appendFile(t, path, restOfTrace)
			time.Sleep(2 * pollDelay)
			remove(t, dir, path)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				dir := t.TempDir()
				h := startHarness(t, realFormatOptions(t, dir))
				h.advanceClock(pollDelay)
				appendFile(t, dir+c.file, halfTrace)
				h.advanceClock(2 * pollDelay)
				c.then(t, dir, dir+c.file)
				assert.Empty(t, h.advanceClock(time.Minute).problems)
			})
		})
	}
}
