package examples_test

import (
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/alert"
	"monitord/internal/corpustest"
)

func TestCorpusLogs_StepCountsAndNoWarnings(t *testing.T) {
	for set, steps := range map[string]int{"mindformers": 4687, "mindspeed": 594, "megatron-deepspeed": 49, "torchtitan": 2} {
		t.Run(set, func(t *testing.T) {
			job, exit := runAnalyze(t, "--fail-on", "warning", corpustest.Path(t, "logs/"+set))
			assert.Equal(t, steps, job.Steps)
			assert.Empty(t, job.warnings())
			assert.Zero(t, exit)
		})
	}
}

func TestCorpusLogs_NaNRaisesOneAlert(t *testing.T) {
	line := regexp.MustCompile(`(Epoch:\[  2/  3\], step:\[  101/ 3125\], loss: )[\d.]+`)
	for name, workers := range map[string]string{"on every rank": "worker_*.log", "on one rank": "worker_2.log"} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			require.NoError(t, os.CopyFS(dir, os.DirFS(corpustest.Path(t, "logs/mindformers"))))
			logs, err := filepath.Glob(filepath.Join(dir, "msrun_log", workers))
			require.NoError(t, err)
			for _, log := range logs {
				text, err := os.ReadFile(log)
				require.NoError(t, err)
				require.True(t, line.Match(text))
				require.NoError(t, os.WriteFile(log, line.ReplaceAll(text, []byte("${1}nan")), 0o644))
			}

			job, exit := runAnalyze(t, "--fail-on", "warning", dir)
			alerts := job.warnings()
			require.Len(t, alerts, 1)
			assert.Equal(t, alert.Loss, alerts[0].Kind)
			assert.EqualValues(t, 3125+101, alerts[0].FirstStep)
			assert.NotZero(t, exit)
		})
	}
}

func TestCorpusDumps_ReportInjectedRanks(t *testing.T) {
	for set, ranks := range map[string][]int{"gpu_error_1st": {12, 14}, "lock_gil_1st": {9, 14}} {
		t.Run(set, func(t *testing.T) {
			job, _ := runAnalyze(t, corpustest.Path(t, "flight-recorder/"+set))
			alerts := job.warnings()
			require.Len(t, alerts, 1)
			assert.Equal(t, alert.Hang, alerts[0].Kind)
			assert.Equal(t, ranks, alerts[0].Ranks)
			assert.NotEmpty(t, alerts[0].Evidence.Group)
			assert.NotEmpty(t, alerts[0].Evidence.Collective)
		})
	}
}
