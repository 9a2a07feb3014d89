// Package corpustest gives tests the corpus of profiler output that
// MONITORD_CORPUS names, and skips them when it is unset.
package corpustest

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

// Path returns the path of a file or directory in the corpus, which is read-only.
func Path(tb testing.TB, name string) string {
	tb.Helper()
	root := os.Getenv("MONITORD_CORPUS")
	if root == "" {
		tb.Skip("MONITORD_CORPUS is not set: skipping a test on the corpus")
	}
	return filepath.Join(root, name)
}

// Simulated unpacks one labelled job into a temporary directory, and returns the job's directory.
func Simulated(tb testing.TB, name string) string {
	tb.Helper()
	archive := Path(tb, filepath.Join("simulated", name+".tar.gz"))
	dir := tb.TempDir()
	out, err := exec.CommandContext(tb.Context(), "tar", "-xzf", archive, "-C", dir).CombinedOutput()
	require.NoError(tb, err, "%s", out)
	return filepath.Join(dir, name)
}
