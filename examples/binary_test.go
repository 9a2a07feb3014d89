// Package examples_test runs the built binary on real jobs and their real output.
package examples_test

import (
	"encoding/json"
	"errors"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"

	"monitord/internal/alert"
	"monitord/internal/servertest"
)

var monitord string

func TestMain(m *testing.M) { servertest.Main(m, &monitord) }

type jobReport struct {
	Job          string
	Ranks, Steps int
	Alerts       []alert.Alert
}

// warnings returns the job's alerts with a severity above info.
func (j jobReport) warnings() (alerts []alert.Alert) {
	for _, current := range j.Alerts {
		if current.Severity != alert.Info {
			alerts = append(alerts, current)
		}
	}
	return alerts
}

// runAnalyze returns the one job that monitord finds, and its exit code.
func runAnalyze(t *testing.T, args ...string) (jobReport, int) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), monitord, append([]string{"analyze", "--json"}, args...)...)
	cmd.Stderr = t.Output()
	output, err := cmd.Output()
	if exit := new(exec.ExitError); !errors.As(err, &exit) {
		require.NoError(t, err)
	}
	var report struct {
		Jobs     []jobReport
		Problems []any
	}
	require.NoError(t, json.Unmarshal(output, &report))
	require.Empty(t, report.Problems)
	require.Len(t, report.Jobs, 1)
	return report.Jobs[0], cmd.ProcessState.ExitCode()
}
