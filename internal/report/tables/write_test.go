package tables_test

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/corpustest"
	"monitord/internal/report/tables"
	"monitord/internal/rootcause"
)

func listNames(t *testing.T, dir string) (names []string) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	require.NoError(t, err)
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

func newOneRowResult(job, name string) *rootcause.Result {
	return &rootcause.Result{Job: job, AllRanks: []rootcause.Durations{{Name: name, Count: 1, Std: math.NaN()}}}
}

func TestWrite_ReplacesOutputInsideItsDirectory(t *testing.T) {
	dir := t.TempDir()
	tableDirectory := filepath.Join(dir, tables.Directory)
	_, err := tables.Write(dir, []*rootcause.Result{newOneRowResult("a/b", "x"), newOneRowResult("a_b", "x"), newOneRowResult("../c", "x")})
	require.NoError(t, err)
	assert.Len(t, listNames(t, tableDirectory), 3)
	assert.FileExists(t, filepath.Join(tableDirectory, "a_b", "all_stats.csv"))

	problems, err := tables.Write(dir, []*rootcause.Result{newOneRowResult("a", "x")})
	require.NoError(t, err)
	assert.Equal(t, []string{"all_stats.csv", "cluster_analysis.db"}, listNames(t, tableDirectory))
	assert.Equal(t, []string{tables.Directory}, listNames(t, dir))
	assert.Regexp(t, "ClusterTimeSummary, FreeAnalysis, .* not written: the input has no kernels", problems)
}

func TestWrite_EscapesFormulas(t *testing.T) {
	for _, name := range []string{"=1+1", "+a", "-a", "@a", "\t=a"} {
		dir := t.TempDir()
		_, err := tables.Write(dir, []*rootcause.Result{newOneRowResult("j", name)})
		require.NoError(t, err)
		dir = filepath.Join(dir, tables.Directory)
		assert.Equal(t, []string{"'" + name, "1", "0", ""}, readCSV(t, filepath.Join(dir, "all_stats.csv"))[1][:4])
		stored := readRows(t, dir, "HcclAllRankStats")[0]
		assert.Equal(t, name, stored["OpType"])
		assert.Nil(t, stored["StdNs"])
	}
}

func TestWrite_EveryFeed(t *testing.T) {
	for _, root := range []string{
		corpustest.Simulated(t, "msmonitor-slow-loader"), corpustest.Simulated(t, "kineto-slow-kernel"),
		corpustest.Simulated(t, "inspector-throttled"), corpustest.Path(t, "ascend/text-2023"),
		corpustest.Path(t, "ascend/text-level0"), corpustest.Path(t, "kineto/gloo-muon-slow-loader"),
	} {
		dir := exportTables(t, root, rootcause.DefaultOptions())
		for _, r := range readRows(t, dir, "HcclTopOpStats") {
			assert.Regexp(t, `^hcom_\w+__\d{3}_\d+`, r["OpName"], root)
		}
		assert.NotEmpty(t, readJSON[row](t, filepath.Join(dir, "cluster_communication.json")), root)
		bottlenecks := readCSV(t, filepath.Join(dir, "communication_bottleneck.csv"))
		assert.Equal(t, "Start Time(us)", bottlenecks[0][0])
		assert.Regexp(t, `^\[(Host-bound|Device-bound|Completed|Failed)\]`, bottlenecks[1][6], root)
	}
}

func TestBottlenecks_LoaderStallWithoutDevice(t *testing.T) {
	dir := exportTables(t, corpustest.Path(t, "kineto/gloo-muon-slow-loader"), rootcause.DefaultOptions())
	for _, r := range readRows(t, dir, "CommunicationBottleneck") {
		assert.Equal(t, "2", fmt.Sprint(r["slowRankId"]))
		assert.Regexp(t, `^\[Host-bound\] .*DataLoader`, r["reason"])
	}
}

func TestWrite_ExpertTables(t *testing.T) {
	result, dir := newOneRowResult("job", "x"), t.TempDir()
	result.ExpertLoads = []rootcause.ExpertLoad{
		{Rank: 0, Group: []int{0, 1}, Tokens: 90}, {Rank: 1, Group: []int{0, 1}, Tokens: 110},
		{Rank: 2, Group: []int{2, 3}, Tokens: 10}, {Rank: 3, Group: []int{2, 3}, Tokens: 190},
	}
	_, err := tables.Write(dir, []*rootcause.Result{result})
	require.NoError(t, err)
	assert.Equal(t, []row{{"epRanks": "2,3", "tokensDiff": 180.0}, {"epRanks": "0,1", "tokensDiff": 20.0}},
		readRows(t, filepath.Join(dir, tables.Directory), "TopEPTokensInfo"))
}
