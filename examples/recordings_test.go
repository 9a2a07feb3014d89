package examples_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/realjob"
)

// The recordings are output of tools/realscore. To keep them small, the events' arguments and the
// operators shorter than 0.2 ms, other than communication, were removed.
func TestRecordedJobs_MatchTheirLabels(t *testing.T) {
	specs, err := realjob.ReadLabels("testdata")
	require.NoError(t, err)
	require.NotEmpty(t, specs)
	for _, spec := range specs {
		t.Run(spec.Name, func(t *testing.T) {
			job, _ := runAnalyze(t, spec.Directory)
			assert.Empty(t, realjob.Score(spec, job.Alerts).Errors)
		})
	}
}
