package e2e

import (
	"bytes"
	"compress/gzip"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAnalyze_GzipInputGivesSameReport(t *testing.T) {
	t.Parallel()
	dir := newJobDir(t)
	require.NoError(t, newThrottledJob(40).Write(dir))
	expected := analyze(t, dir)
	require.NotEmpty(t, excludeInfo(expected.Jobs[0].Alerts))

	paths, err := filepath.Glob(dir + "/*.jsonl")
	require.NoError(t, err)
	require.NotEmpty(t, paths)
	for _, path := range paths {
		text, err := os.ReadFile(path)
		require.NoError(t, err)
		var packed bytes.Buffer
		w := gzip.NewWriter(&packed)
		_, err = w.Write(text)
		require.NoError(t, errors.Join(err, w.Close()))
		writeFile(t, path+".gz", packed.String())
	}
	assert.Equal(t, expected, analyze(t, dir), "both copies")
	for _, path := range paths {
		require.NoError(t, os.Remove(path))
	}
	assert.Equal(t, expected, analyze(t, dir))
	d := startDaemon(t, "run", dir)
	d.waitForSteps(expected.Jobs[0].Steps)
	assert.Empty(t, d.getReport().Problems)
}
