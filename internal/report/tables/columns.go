package tables

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"monitord/internal/interval"
	"monitord/internal/profile"
	"monitord/internal/profile/ascend"
	"monitord/internal/rootcause"
	"monitord/internal/stat"
)

// SQLite's column types.
const (
	sqlText    = "TEXT"
	sqlInteger = "INTEGER"
	sqlReal    = "REAL"
)

func buildTables(r *rootcause.Result) []table {
	return append([]table{
		buildDurationTable("HcclAllRankStats", "all_stats.csv", "OpType", r.AllRanks),
		buildDurationTable("HcclPerRankStats", "rank_stats.csv", "OpType", r.PerRank, "Rank"),
		buildDurationTable("HcclTopOpStats", "top_op_stats.csv", "OpName", r.TopOperations, "MinRank", "MaxRank"),
		buildGroupNameTable(r.Groups), buildTimeSummary(r.StepTimes), buildFreeAnalysis(r.Gaps), buildBottleneckTable(r), buildStepTraceTable(&r.Cluster),
	}, buildKernelTables(&r.Kernels)...)
}

var summaryColumns = []column{
	{"Count", sqlInteger, ""}, {"MeanNs", sqlReal, ""}, {"StdNs", sqlReal, ""}, {"MinNs", sqlReal, ""}, {"Q1Ns", sqlReal, ""},
	{"MedianNs", sqlReal, ""}, {"Q3Ns", sqlReal, ""}, {"MaxNs", sqlReal, ""}, {"SumNs", sqlReal, ""},
}

func appendSummary(row []any, s *stat.Summary) []any {
	return append(row, int64(s.Count), s.Mean, s.Std, s.Min, s.Q1, s.Median, s.Q3, s.Max, s.Sum)
}

func buildDurationTable(name, file, key string, rows []rootcause.Durations, rankColumns ...string) table {
	t := table{name: name, file: file, missingInputHint: missingCollectivesHint, columns: append([]column{{key, sqlText, ""}}, summaryColumns...)}
	for _, name := range rankColumns {
		t.columns = append(t.columns, column{name, sqlInteger, ""})
	}
	for _, d := range rows {
		row := appendSummary([]any{d.Name}, &d.Summary)
		ranks := map[string]int{"Rank": d.Rank, "MinRank": d.MinRank, "MaxRank": d.MaxRank}
		for _, name := range rankColumns {
			row = append(row, int64(ranks[name]))
		}
		t.rows = append(t.rows, row)
	}
	return t
}

func buildGroupNameTable(groups []rootcause.Group) table {
	t := table{
		name: "HcclGroupNameMap", file: "group_name_map.csv", missingInputHint: missingCollectivesHint,
		columns: []column{{"GroupName", sqlText, ""}, {"GroupId", sqlText, ""}, {"Ranks", sqlText, ""}},
	}
	for _, g := range groups {
		t.rows = append(t.rows, []any{g.Name, g.Digits, joinRanks(g.Ranks, ";")})
	}
	return t
}

func buildTimeSummary(steps []rootcause.StepTime) table {
	t := table{name: "ClusterTimeSummary", file: "cluster_time_summary.csv", missingInputHint: missingKernelsHint, columns: []column{
		{"rank", sqlInteger, "Rank"},
		{"step", sqlInteger, "Step"},
		{"stepTime", sqlReal, "Step Time(us)"},
		{"computation", sqlReal, "Computation(us)"},
		{"communicationNotOverlapComputation", sqlReal, "Communication Not Overlap Computation(us)"},
		{"communicationOverlapComputation", sqlReal, "Communication Overlap Computation(us)"},
		{"communication", sqlReal, "Communication(us)"},
		{"free", sqlReal, "Free(us)"},
		{"communicationWaitStageTime", sqlReal, "Communication Wait Stage Time(us)"},
		{"communicationTransmitStageTime", sqlReal, "Communication Transmit Stage Time(us)"},
		{"memory", sqlReal, "Memory(us)"},
		{"memoryNotOverlapComputationCommunication", sqlReal, "Memory Not Overlap Computation Communication(us)"},
	}}
	for _, s := range steps {
		t.rows = append(t.rows, []any{
			int64(s.Rank), s.Step, micros(s.Duration), micros(s.Compute), micros(s.Comm - s.Overlap), micros(s.Overlap),
			micros(s.Comm), micros(max(s.Idle-s.ExposedCopies, 0)), micros(s.Wait), micros(s.Transmit),
			micros(s.Copies), micros(s.ExposedCopies),
		})
	}
	return t
}

var spanColumns = []column{
	{"startTime(us)", sqlText, "Start Time(us)"}, {"endTime(us)", sqlText, "End Time(us)"}, {"duration(us)", sqlReal, "Duration(us)"},
}

func spanCells(s interval.Span) []any {
	return []any{formatTimestamp(s.Start), formatTimestamp(s.End), micros(time.Duration(s.End - s.Start))}
}

func buildFreeAnalysis(gaps []rootcause.Gap) table {
	t := table{name: "FreeAnalysis", file: "free_analysis.csv", missingInputHint: missingKernelsHint, columns: slices.Concat(
		[]column{{"rankId", sqlInteger, "Rank ID"}}, spanColumns, []column{
			{"pytorchIdleTime(us)", sqlReal, "Pytorch Idle Time(us)"},
			{"cannIdleTime(us)", sqlReal, "Cann Idle Time(us)"},
			{"reason", sqlText, "Reason"},
		})}
	known := func(d *time.Duration) any {
		if d == nil {
			return nil
		}
		return micros(*d)
	}
	for _, g := range gaps {
		t.rows = append(t.rows, slices.Concat([]any{int64(g.Rank)}, spanCells(g.Span), []any{known(g.FrameworkIdle), known(g.RuntimeIdle), g.Reason}))
	}
	return t
}

func buildBottleneckTable(r *rootcause.Result) table {
	t := table{name: "CommunicationBottleneck", file: "communication_bottleneck.csv", missingInputHint: missingRankHint, columns: slices.Concat(
		spanColumns, []column{
			{"communicationOp", sqlText, "Communication Op"},
			{"slowRankId", sqlInteger, "Slow Rank ID"},
			{"fastRankId", sqlInteger, "Fast Rank ID"},
			{"reason", sqlText, "Reason"},
		})}
	if len(r.Groups) == 0 {
		t.missingInputHint = missingCollectivesHint
	}
	for _, b := range r.Bottlenecks {
		t.rows = append(t.rows, append(spanCells(b.Span), b.Operation, nilIfUnknown(int64(b.Slow)), nilIfUnknown(int64(b.Fast)), b.Reason))
	}
	return t
}

func buildStepTraceTable(c *rootcause.Cluster) table {
	t := table{file: "cluster_step_trace_time.csv", missingInputHint: missingKernelsHint}
	headers := append([]string{"Step", "Type", "Index"}, ascend.StepTimeColumns[:]...)
	_, _, _, hasCoordinates := c.Parallelism.Coordinates(0)
	if hasCoordinates {
		headers = append(headers, "DP Index", "PP Index", "TP Index")
	}
	for _, header := range headers {
		t.columns = append(t.columns, column{name: header})
	}
	add := func(s *ascend.StepTime, kind string, index any, rank int) {
		row := []any{nilIfUnknown(s.Step), kind, index}
		for _, value := range s.Microseconds {
			row = append(row, value)
		}
		if data, pipeline, tensor, ok := c.Parallelism.Coordinates(rank); ok {
			row = append(row, int64(data), int64(pipeline), int64(tensor))
		} else if hasCoordinates {
			row = append(row, "NA", "NA", "NA")
		}
		t.rows = append(t.rows, row)
	}
	// A stage's row holds the largest of its ranks' values.
	stageRanks, stageRows := map[int][]int{}, map[[2]int64]*ascend.StepTime{}
	for i := range c.StepTraces {
		s := &c.StepTraces[i]
		add(&s.StepTime, "rank", int64(s.Rank), s.Rank)
		if s.Stage == profile.Unknown {
			continue
		}
		stageRanks[s.Stage] = append(stageRanks[s.Stage], s.Rank)
		key := [2]int64{s.Step, int64(s.Stage)}
		if stageRows[key] == nil {
			stageRows[key] = new(s.StepTime)
		}
		for column, value := range s.Microseconds {
			stageRows[key].Microseconds[column] = max(stageRows[key].Microseconds[column], value)
		}
	}
	if len(stageRanks) < 2 {
		return t
	}
	for stage, ranks := range stageRanks {
		stageRanks[stage] = slices.Compact(ranks)
	}
	for _, key := range slices.SortedFunc(maps.Keys(stageRows), func(a, b [2]int64) int {
		return cmp.Or(cmp.Compare(a[0], b[0]), cmp.Compare(a[1], b[1]))
	}) {
		add(stageRows[key], "stage", formatTuple(stageRanks[int(key[1])]), profile.Unknown)
	}
	return t
}

func nilIfUnknown(value int64) any {
	if value == profile.Unknown {
		return nil
	}
	return value
}

func micros(d time.Duration) float64 { return float64(d) / 1e3 }

// formatTimestamp is in microseconds, as text: a float64 would lose the nanoseconds.
func formatTimestamp(nanos int64) string {
	fraction := strings.TrimRight(fmt.Sprintf(".%03d", max(nanos%1000, -nanos%1000)), "0")
	return strconv.FormatInt(nanos/1000, 10) + strings.TrimSuffix(fraction, ".")
}

func joinRanks(ranks []int, separator string) string {
	texts := make([]string, len(ranks))
	for i, rank := range ranks {
		texts[i] = strconv.Itoa(rank)
	}
	return strings.Join(texts, separator)
}

// formatTuple formats ranks as Python does.
func formatTuple(ranks []int) string {
	if len(ranks) == 1 {
		return fmt.Sprintf("(%d,)", ranks[0])
	}
	return "(" + joinRanks(ranks, ", ") + ")"
}
