package goodput_test

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/batch"
	"monitord/internal/config"
	"monitord/internal/goodput"
	"monitord/internal/model"
	"monitord/internal/servertest"
)

var runRealJob = flag.Bool("real-job", false, "run testdata/train.py under torchrun, which takes about 40 s")

// readGroundTruth returns the seconds per category that train.py recorded, and their sum.
func readGroundTruth(t *testing.T, path string) (seconds map[string]float64, wallSeconds float64) {
	t.Helper()
	content, err := os.ReadFile(path)
	require.NoError(t, err)
	seconds = map[string]float64{}
	var previousEnd float64
	for line := range strings.Lines(string(content)) {
		var category string
		var end float64
		_, err := fmt.Sscan(line, &category, &end)
		require.NoError(t, err)
		if previousEnd != 0 {
			seconds[category] += end - previousEnd
			wallSeconds += end - previousEnd
		}
		previousEnd = end
	}
	return seconds, wallSeconds
}

// checkGoodput analyzes directory, and compares each category with expected within 2% of wallSeconds.
func checkGoodput(t *testing.T, directory, source string, expected map[string]float64, wallSeconds float64) {
	t.Helper()
	settings := config.Default()
	settings.Dirs = []string{directory}
	document, err := batch.Run(t.Context(), settings, nil)
	require.NoError(t, err)
	require.Len(t, document.Jobs, 1)
	job := document.Jobs[0]
	assert.Equal(t, 2, job.Attempts)
	assert.NotEqual(t, model.OutcomeFailed, job.Outcome)
	require.NotNil(t, job.Goodput)
	assert.Equal(t, source, job.Goodput.Source)

	check := func(category goodput.Category, actual float64) {
		name := category.String()
		t.Logf("%-5s %-10s expected %5.2f s, actual %5.2f s, error %+.1f%% of wall time",
			source, name, expected[name], actual, 100*(actual-expected[name])/wallSeconds)
		assert.InDelta(t, expected[name], actual, 0.02*wallSeconds, "%s from %s", name, source)
	}
	check(goodput.Productive, job.Goodput.ProductiveSeconds)
	for _, category := range goodput.LostCategories {
		check(category, job.Goodput.LostSeconds[category.String()])
	}
}

func TestRealJob_CategoriesWithinTwoPercent(t *testing.T) {
	if !*runRealJob {
		t.Skip("needs -real-job")
	}
	binary, err := servertest.Build(t.Context(), t.TempDir())
	require.NoError(t, err)
	stateDirectory := t.ArtifactDir()
	jobDirectory, logDirectory := filepath.Join(stateDirectory, "job"), t.TempDir()
	output, err := exec.CommandContext(t.Context(), binary, "exec", "--dir", jobDirectory, "--",
		"torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "3", "--max-restarts", "1",
		"testdata/train.py", stateDirectory).CombinedOutput()
	require.NoError(t, err, "%s", output)
	for _, directory := range []string{jobDirectory, logDirectory} {
		require.NoError(t, os.WriteFile(filepath.Join(directory, "train.log"), output, 0o600))
	}

	expected, wallSeconds := readGroundTruth(t, filepath.Join(stateDirectory, "truth.txt"))
	checkGoodput(t, jobDirectory, "probe", expected, wallSeconds)
	// A log shows that the steps became slower, but not that one rank caused it.
	expected["unknown"], expected["slow_rank"] = expected["slow_rank"], 0
	checkGoodput(t, logDirectory, "log", expected, wallSeconds)
}
