package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/servertest"
)

func TestRun_TimesBinaryBaselineAndPeer(t *testing.T) {
	t.Setenv("BENCH_PEER_MSMONITOR", `ls "$1"/*.jsonl > "$2"`)
	binary, err := servertest.Build(t.Context(), t.TempDir())
	require.NoError(t, err)
	var output strings.Builder
	require.NoError(t, run(t.Context(), []string{
		"-only", "msmonitor,event-file,probe", "-size", "small", "-shape", "default,short-steps",
		"-binary", binary, "-baseline", binary, "-runs", "1", "-seed", "1", "-dir", t.TempDir(),
	}, &output))
	for _, work := range []string{"`analyze`", "`analyze --output`", "`analyze`, baseline", "peer"} {
		assert.Contains(t, output.String(), "| msmonitor, small, default | "+work+" | 16 files, ")
	}
	assert.Regexp(t, `peer CPU over .analyze. \| [\d.]+ \((default|short-steps)\) \|`, output.String())
	assert.Contains(t, output.String(), "10000 scalars")
	assert.Contains(t, output.String(), "800 step records")
}

func TestRun_RejectsUnknownNames(t *testing.T) {
	assert.ErrorContains(t, run(t.Context(), []string{"-only", "disk"}, nil), "selects none of msmonitor")
	assert.ErrorContains(t, run(t.Context(), []string{"-size", "huge"}, nil), "selects none of small")
	assert.ErrorContains(t, run(t.Context(), []string{"-shape", "round"}, nil), "selects none of default")
}

func TestCheckVerdict_RequiresFaultyRank(t *testing.T) {
	report := []byte(`{"jobs": [{"alerts": [{"ranks": [2]}]}]}`)
	assert.NoError(t, checkVerdict(report, []int{2}))
	assert.Error(t, checkVerdict(report, []int{3}))
}
