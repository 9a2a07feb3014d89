package tables_test

import (
	"encoding/csv"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/ncruces/go-sqlite3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/corpustest"
	"monitord/internal/ingest"
	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/internal/profile/ascend"
	"monitord/internal/profile/inspector"
	"monitord/internal/profile/kineto"
	"monitord/internal/profile/msmonitor"
	"monitord/internal/report/tables"
	"monitord/internal/rootcause"
)

// exportTables analyses a directory and returns the directory of its tables.
func exportTables(t testing.TB, root string, options rootcause.Options) string {
	t.Helper()
	collector := rootcause.NewCollector(options)
	defer collector.Close()
	_, err := ingest.Analyze(t.Context(), ingest.Options{
		Roots: []string{root}, Settings: ingest.DefaultSettings(), Tap: collector.Tap(),
		Formats: []profile.Format{ascend.Format, ascend.MonitorFormat, msmonitor.Format, inspector.Format, kineto.Format},
	}, func(*model.Message) {})
	require.NoError(t, err)
	results, err := collector.Results()
	require.NoError(t, err)
	dir := t.TempDir()
	_, err = tables.Write(dir, results)
	require.NoError(t, err)
	return filepath.Join(dir, tables.Directory)
}

type row = map[string]any

// readRows reads a table, with the value types of decoded JSON.
func readRows(t *testing.T, dir, table string) (rows []row) {
	t.Helper()
	db, err := sqlite3.OpenFlags(filepath.Join(dir, "cluster_analysis.db"), sqlite3.OPEN_READONLY)
	require.NoError(t, err)
	stmt, _, err := db.Prepare("SELECT * FROM " + table)
	require.NoError(t, err)
	for stmt.Step() {
		r := row{}
		for i := range stmt.ColumnCount() {
			switch name := stmt.ColumnName(i); stmt.ColumnType(i) {
			case sqlite3.NULL:
				r[name] = nil
			case sqlite3.TEXT:
				r[name] = stmt.ColumnText(i)
			default:
				r[name] = stmt.ColumnFloat(i)
			}
		}
		rows = append(rows, r)
	}
	require.NoError(t, stmt.Close())
	require.NoError(t, db.Close())
	return rows
}

func readJSON[T any](t *testing.T, path string) (value T) {
	t.Helper()
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(data, &value))
	return value
}

func readCSV(t *testing.T, path string) [][]string {
	t.Helper()
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	rows, err := csv.NewReader(strings.NewReader(string(data))).ReadAll()
	require.NoError(t, err)
	return rows
}

// assertClose compares decoded JSON, with numbers to a relative tolerance.
func assertClose(t *testing.T, expected, actual any, tolerance float64, path string) {
	t.Helper()
	switch typed := expected.(type) {
	case row:
		actual, _ := actual.(row)
		assert.Equal(t, slices.Sorted(maps.Keys(typed)), slices.Sorted(maps.Keys(actual)), path)
		for key := range typed {
			assertClose(t, typed[key], actual[key], tolerance, path+"/"+key)
		}
	case []any:
		if actual, _ := actual.([]any); assert.Len(t, actual, len(typed), path) {
			for i := range typed {
				assertClose(t, typed[i], actual[i], tolerance, fmt.Sprint(path, "/", i))
			}
		}
	case float64:
		if actual, ok := actual.(float64); !ok || math.Abs(actual-typed) > tolerance*math.Abs(typed) {
			t.Errorf("%s: expected %v, got %v", path, typed, actual)
		}
	default:
		if typed != actual {
			t.Errorf("%s: expected %v, got %v", path, typed, actual)
		}
	}
}

// normalizeRows removes the permitted differences: row order, the order of a group's ranks, and the wording of
// reasons.
func normalizeRows(rows []row) (list []any) {
	key := func(r row) string {
		return fmt.Sprint(r["Rank"], r["rank"], r["rankId"], r["OpType"], r["OpName"], r["GroupName"], r["startTime(us)"])
	}
	slices.SortFunc(rows, func(a, b row) int { return strings.Compare(key(a), key(b)) })
	for _, r := range rows {
		if ranks, ok := r["Ranks"].(string); ok {
			r["Ranks"] = strings.Join(slices.Sorted(strings.SplitSeq(ranks, ";")), ";")
		}
		if reason, ok := r["reason"].(string); ok {
			r["reason"] = strings.HasPrefix(reason, "[Completed]")
			if layer, _, _ := strings.Cut(reason, ":"); !strings.HasPrefix(reason, "[") {
				r["reason"] = layer
			}
		}
		list = append(list, r)
	}
	return list
}

func TestParity_DatabaseTables(t *testing.T) {
	for name, root := range map[string]string{
		"db-level0": corpustest.Path(t, "ascend/db-level0"), "db-level1": corpustest.Path(t, "ascend/db-level1"),
		"ascend-db-throttled": corpustest.Simulated(t, "ascend-db-throttled"),
	} {
		dir := exportTables(t, root, rootcause.DefaultOptions())
		for table, expected := range readJSON[map[string][]row](t, corpustest.Path(t, "expected/"+name+".json")) {
			tolerance := 1e-3
			if strings.HasPrefix(table, "Hccl") {
				tolerance = 1e-9
			}
			assertClose(t, normalizeRows(expected), normalizeRows(readRows(t, dir, table)), tolerance, name+"/"+table)
		}
	}
}

func TestParity_ClusterFiles(t *testing.T) {
	for _, name := range []string{"pp2dp2", "text-level1"} {
		dir := exportTables(t, corpustest.Path(t, "ascend/"+name), rootcause.DefaultOptions())
		files, err := filepath.Glob(corpustest.Path(t, "expected/"+name) + "/*")
		require.NoError(t, err)
		for _, expected := range files {
			switch actual := filepath.Join(dir, filepath.Base(expected)); filepath.Base(expected) {
			case "cluster_step_trace_time.csv":
				assert.ElementsMatch(t, normalizeNumbers(readCSV(t, expected)), normalizeNumbers(readCSV(t, actual)), expected)
			case "communication_group.json":
				groups := readJSON[map[string][]any](t, actual)
				for key, list := range readJSON[map[string][]any](t, expected) {
					assert.ElementsMatch(t, list, groups[key], key)
				}
			default:
				assertClose(t, readJSON[any](t, expected), readJSON[any](t, actual), 1e-9, expected)
			}
		}
	}
}

// normalizeNumbers rewrites each numeric cell in one canonical format.
func normalizeNumbers(rows [][]string) [][]string {
	for _, cells := range rows {
		for i, cell := range cells {
			if value, err := strconv.ParseFloat(cell, 64); err == nil {
				cells[i] = fmt.Sprint(value)
			}
		}
	}
	return rows
}

func TestParity_HolisticTraceAnalysis(t *testing.T) {
	dir := exportTables(t, corpustest.Path(t, "kineto/dlrm-8ranks"), rootcause.DefaultOptions())
	rows := readRows(t, dir, "ClusterTimeSummary")
	require.Len(t, rows, 8)
	for rank, expected := range normalizeNumbers(readCSV(t, corpustest.Path(t, "expected/dlrm-8ranks.csv")))[1:] {
		getNumber := func(column string) float64 { value, _ := rows[rank][column].(float64); return value }
		other := getNumber("communicationNotOverlapComputation") + getNumber("memoryNotOverlapComputationCommunication")
		actual := fmt.Sprint(getNumber("rank"), getNumber("free"), getNumber("computation"), other, getNumber("free")+getNumber("computation")+other)
		assert.Equal(t, strings.Join(expected, " "), actual)
	}
	lastRank7 := 0
	for _, r := range readRows(t, dir, "HcclTopOpStats") {
		assert.InDelta(t, 8, r["Count"], 0)
		if r["MinRank"] == 7.0 {
			lastRank7++
		}
	}
	assert.Equal(t, 5, lastRank7)
}

func TestBottlenecks_NameTheCause(t *testing.T) {
	for _, c := range []struct {
		set            string
		rank           int
		faultyRank     float64
		step           int64
		verdict, cause string
	}{
		{"ascend-db-slow-loader", 1, 0, rootcause.AllSteps, "[Host-bound]", "DataLoader"},
		{"ascend-db-gc-pauses", 5, 7, rootcause.AllSteps, "[Host-bound]", "in gc"},
		{"ascend-db-throttled", 0, 6, 30, "[Device-bound]", "all its kernels"},
	} {
		options := rootcause.DefaultOptions()
		options.RankID, options.StepID = c.rank, c.step
		dir := exportTables(t, corpustest.Simulated(t, c.set), options)
		named := 0
		for _, r := range readRows(t, dir, "CommunicationBottleneck") {
			// The first collective of a group waits for compilation, not for the fault.
			if r["slowRankId"] == c.faultyRank && !strings.HasSuffix(fmt.Sprint(r["communicationOp"]), "_0_1") {
				named++
				assert.True(t, strings.HasPrefix(fmt.Sprint(r["reason"]), c.verdict), r["reason"])
				assert.Contains(t, r["reason"], c.cause)
			}
		}
		assert.Positive(t, named, c.set)
	}
}

// BenchmarkExport reads the directory in MONITORD_BENCH_INPUT, or a simulated job.
func BenchmarkExport(b *testing.B) {
	root := os.Getenv("MONITORD_BENCH_INPUT")
	if root == "" {
		root = corpustest.Simulated(b, "ascend-db-throttled")
	}
	for b.Loop() {
		exportTables(b, root, rootcause.DefaultOptions())
	}
}

// The expected rows come from SQL on the input, grouped as compute_op_sum groups them.
func TestParity_KernelTables(t *testing.T) {
	const query = `SELECT n.value, o.value, k.value, s.value, count(*), sum(endNs - startNs), max(endNs - startNs)
		FROM COMPUTE_TASK_INFO c JOIN TASK USING (globalTaskId) JOIN STRING_IDS n ON n.id = c.name JOIN STRING_IDS o ON o.id = c.opType
		JOIN STRING_IDS k ON k.id = c.taskType JOIN STRING_IDS s ON s.id = c.inputShapes GROUP BY 1, 2, 3, 4`
	root := corpustest.Path(t, "ascend/db-level1")
	db, err := sqlite3.Open("file:" + root + "/rank0_ascend_pt/ASCEND_PROFILER_OUTPUT/ascend_pytorch_profiler_0.db?immutable=1")
	require.NoError(t, err)
	defer db.Close()
	stmt, _, err := db.Prepare(query)
	require.NoError(t, err)
	defer stmt.Close()
	var expected, actual [][]any
	for stmt.Step() {
		expected = append(expected, []any{
			stmt.ColumnText(0), stmt.ColumnText(1), stmt.ColumnText(2), stmt.ColumnText(3), stmt.ColumnFloat(4), stmt.ColumnFloat(5), stmt.ColumnFloat(6),
		})
	}
	require.NotEmpty(t, expected)
	for _, r := range readRows(t, exportTables(t, root, rootcause.DefaultOptions()), "ComputeOpPerRankStatsByOpName") {
		if r["Rank"] == 0.0 {
			actual = append(actual, []any{r["OpName"], r["OpType"], r["TaskType"], r["InputShapes"], r["Count"], r["SumNs"], r["MaxNs"]})
		}
	}
	assert.ElementsMatch(t, expected, actual)
}
