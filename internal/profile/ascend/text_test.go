package ascend

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"monitord/internal/corpustest"
	"monitord/internal/profile"
)

const (
	smallKernels = "Step Id,Name,Type,Accelerator Core,Start Time(us),Duration(us)\n" +
		"4,MatMul1,MatMul,AI_CORE,1736405443881410.320\t,1050.621\n" +
		"4,hcom_allReduce__503_2_1,hcom_allReduce_,HCCL,1736405443883000.500\t,20.5\n"
	smallStepTimes = "Step,Computing,Communication(Not Overlapped),Overlapped,Communication,Free\n4,1050.621,20.5,0,20.5,539.559\n"
	smallSummary   = `{"step4":{"collective":{"hcom_allReduce__503_2_1@5862276106100383503":{` +
		`"Communication Time Info":{"Start Timestamp(us)":1736405443883000.5,"Elapse Time(ms)":0.0205},` +
		`"Communication Bandwidth Info":{"HCCS":{"Transit Size(MB)":2,"Transit Time(ms)":0.01,"Size Distribution":{"1.0":[2,0.01]}},` +
		`"SDMA":{"Transit Size(MB)":2,"Transit Time(ms)":0.01}}},"Total Op Info":{}}}}`
	smallMatrix = `{"step4":{"collective":{` +
		`"allreduce-top1@5862276106100383503":{"0-1":{"Transport Type":"HCCS","Transit Size(MB)":2,"Transit Time(ms)":0.01}},` +
		`"allreduce-total@5862276106100383503":{"0-1":{"Transport Type":"HCCS","Transit Size(MB)":2,"Transit Time(ms)":0.01}}}}}`
	smallMetadata = `{"parallel_group_info":{"group_name_3":{"group_name":"dp","global_ranks":[2,6]}}}`
	smallTrace    = `[{"ph":"X","name":"MatMul1","ts":"1736405443881410.321","dur":1050.6,"args":{"Task Type":"AI_CORE","connection_id":3}},` +
		`{"ph":"X","name":"GC","cat":"GC","ts":"1736405443881000","dur":9}]`
)

func writeDirectory(t testing.TB, files map[string]string) string {
	t.Helper()
	directory := filepath.Join(t.TempDir(), "x_ascend_pt")
	require.NoError(t, os.MkdirAll(filepath.Join(directory, outputDirectory), 0o750))
	for name, text := range files {
		require.NoError(t, os.WriteFile(filepath.Join(directory, outputDirectory, name), []byte(text), 0o600))
	}
	return directory
}

func requireOneError(t *testing.T, s *profile.Stream) string {
	t.Helper()
	problems := s.TakeProblems()
	require.Len(t, problems, 1)
	return problems[0].Message
}

func TestMatchPath(t *testing.T) {
	for path, expected := range map[string]profile.PathMatch{
		"j/n_41_20270101104000123_ascend_pt/profiler_info_6.json": {Unit: "j/n_41_20270101104000123_ascend_pt", Rank: 6, PID: 41, NeedsQuiescence: true},
		"j/any/ASCEND_PROFILER_OUTPUT/analyse.done":               {Unit: "j/any", Rank: profile.Unknown, MarksComplete: true},
		"j/ascend_pytorch_profiler_3.db":                          {Unit: "j/ascend_pytorch_profiler_3.db", Rank: 3, NeedsQuiescence: true},
	} {
		expected.Feed = profile.Ascend
		actual, _ := Format.MatchPath(path)
		assert.Equal(t, expected, actual, path)
	}
	_, ok := Format.MatchPath("j/communication.json")
	assert.False(t, ok)
}

func TestText_RealRecording(t *testing.T) {
	for _, level := range []string{"text-level0", "text-level1"} {
		s := decode(t, corpustest.Path(t, "ascend/"+level+"/rank1_ascend_pt"))
		assert.Empty(t, s.TakeProblems())
		for kind, count := range map[profile.Kind]int{profile.Compute: 187, profile.Comm: 4, profile.Step: 1} {
			assert.Len(t, filterByKind(s, kind), count, "%s, kind %d", level, kind)
		}
		launches, issued := map[int64]bool{}, 0
		for _, r := range filterByKind(s, profile.Launch) {
			launches[r.Corr] = true
		}
		for _, r := range append(filterByKind(s, profile.Compute), filterByKind(s, profile.Comm)...) {
			assert.True(t, launches[r.Corr], "%s: %s has no launch", level, s.Names.Text(r.Label))
		}
		for _, r := range filterByKind(s, profile.Operator) {
			if launches[r.Corr] {
				issued++
			}
		}
		assert.Greater(t, issued, 100, level)
	}
}

func TestText_RejectedOverMemoryBudget(t *testing.T) {
	const times = 20_000
	kernelHeader, kernelRows, _ := strings.Cut(smallKernels, "\n")
	stepHeader, stepRow, _ := strings.Cut(smallStepTimes, "\n")
	var names strings.Builder
	for i := range times {
		fmt.Fprintf(&names, `{"ph":"X","cat":"cpu_op","name":"op%d","ts":1,"dur":1},`, i)
	}
	summary := func(text string) string {
		return "{" + strings.Repeat(text[1:len(text)-1]+",", times) + `"last":{}}`
	}
	for i, c := range [][2]string{
		{kernelFile, kernelHeader + "\n" + strings.Repeat(kernelRows, times)},
		{stepTimeFile, stepHeader + "\n" + strings.Repeat(stepRow, times)},
		{traceFile, "[" + strings.Repeat(smallTrace[1:len(smallTrace)-1]+",", times) + "{}]"},
		{traceFile, "[" + strings.Repeat(`{"ph":"s","cat":"async_npu","id":1,"ts":1},`, 4*times) + "{}]"},
		{traceFile, "[" + names.String() + "{}]"},
		{operationFile, summary(smallSummary)},
		{matrixFile, summary(smallMatrix)},
	} {
		path := filepath.Join(writeDirectory(t, map[string]string{c[0]: c[1]}), outputDirectory, c[0])
		d, paths := newDecoder(t.Context(), os.Open, profile.NewStream()), map[string]string{c[0]: path}
		d.budget.limit = 1 << 19
		d.readText(paths[stepTimeFile], d.readStepTimes)
		d.readText(paths[operationFile], d.readOperations)
		d.readText(paths[matrixFile], d.readMatrix)
		d.readTextExport(paths)
		assert.Contains(t, requireOneError(t, d.out), "more than the limit", "case %d", i)
		assert.Zero(t, d.budget.usedBytes+len(d.out.Records), "case %d", i)
	}
}

func TestAnalysisDatabase_RejectedOverMemoryBudget(t *testing.T) {
	d := newDecoder(t.Context(), os.Open, profile.NewStream())
	d.budget.limit = 1000
	d.readTables(corpustest.Path(t, "ascend/db-level1/rank0_ascend_pt/"+outputDirectory+"/"+analysisFile), readAnalysis)
	assert.Contains(t, requireOneError(t, d.out), "more than the limit")
	assert.Empty(t, d.detail.Operations)
}

func TestTrace_RereadsHostEventsOverLimit(t *testing.T) {
	const call = `{"ph":"X","name":"AscendCL@aclnnMatMul","ts":"1736405443881400","dur":1,"args":{"level":"acl","connection_id":3}},`
	s := decode(t, writeDirectory(t, map[string]string{traceFile: "[" + strings.Repeat(call, maxHostRecords+1) + smallTrace[1:]}))
	assert.Empty(t, s.TakeProblems())
	for kind, count := range map[profile.Kind]int{profile.Compute: 1, profile.Launch: 1, profile.Call: maxHostRecords, profile.Range: 1} {
		assert.Equal(t, count, len(filterByKind(s, kind)), "kind %d", kind) //nolint:testifylint // Len would print them all
	}
}

func TestText_NoKernelsGivesBreakdown(t *testing.T) {
	s := decode(t, corpustest.Path(t, "ascend/pp2dp2/rank_3_ascend_pt"))
	assert.Empty(t, s.TakeProblems())
	assert.Equal(t, []int{3, 4, 1}, []int{s.Origin.Rank, s.Origin.World, s.Origin.Stage})
	assert.Equal(t, []profile.Breakdown{{Step: 13, Compute: 401131700, Comm: 261498440, Idle: 147520200}}, s.Breakdowns)
	assert.Len(t, filterByKind(s, profile.Comm), 23)
}

func TestAnalysisDatabase_EqualsTextSummaries(t *testing.T) {
	directory := corpustest.Path(t, "ascend/pp2dp2/rank_1_ascend_pt")
	text, s := decode(t, directory), profile.NewStream()
	files := []string{filepath.Join(directory, metadataFile), filepath.Join(directory, "profiler_info_1.json"), filepath.Join(directory, outputDirectory, analysisFile)}
	require.NoError(t, Format.DecodeFiles(t.Context(), os.Open, files, s))
	assert.Equal(t, text.Breakdowns, s.Breakdowns)
	assert.ElementsMatch(t, text.Links, s.Links)
	assert.Len(t, s.Records, len(text.Records))
}

func TestLinks_CountedOnce(t *testing.T) {
	s := decode(t, writeDirectory(t, map[string]string{
		operationFile: smallSummary, matrixFile: smallMatrix, metadataFile: smallMetadata, infoFile: `{"rank_id": "2"}`, kernelFile: smallKernels,
	}))
	assert.Equal(t, []profile.Link{
		{Step: 4, From: 2, To: profile.Unknown, Transport: "SDMA", Bytes: 2e6, Transit: 10 * time.Microsecond, SmallBytes: 2e6, SmallTransit: 10 * time.Microsecond, Elapsed: 10 * time.Microsecond},
		{Step: 4, From: 2, To: 6, Transport: "HCCS", Bytes: 2e6, Transit: 10 * time.Microsecond},
	}, s.Links)
	require.Len(t, filterByKind(s, profile.Comm), 1)
	assert.Equal(t, s.Groups[0].Name, s.Names.Text(filterByKind(s, profile.Comm)[0].Group))
}

func TestDirectory_BothExportsCountOnce(t *testing.T) {
	directory := writeDirectory(t, map[string]string{kernelFile: smallKernels, operationFile: smallSummary, traceFile: smallTrace})
	main := filepath.Join(directory, outputDirectory, "ascend_pytorch_profiler_0.db")
	execute(t, main, smallDatabase+smallStrings)
	s := decode(t, directory)
	require.Len(t, filterByKind(s, profile.Compute), 1)
	assert.Len(t, filterByKind(s, profile.Comm), 1)
	assert.Equal(t, "Unique", s.Names.Text(filterByKind(s, profile.Compute)[0].Name))

	require.NoError(t, os.Truncate(main, 700))
	s = decode(t, directory)
	assert.Contains(t, requireOneError(t, s), "malformed")
	assert.Equal(t, "MatMul", s.Names.Text(filterByKind(s, profile.Compute)[0].Name))
	assert.Equal(t, gcRange, s.Names.Text(filterByKind(s, profile.Range)[0].Name))
}

func TestText_ResavedFiles(t *testing.T) {
	expected := decode(t, writeDirectory(t, map[string]string{kernelFile: smallKernels}))
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(smallKernels)
	require.NoError(t, err)
	for name, text := range map[string]string{
		"BOM and CRLF":   "\ufeff" + strings.ReplaceAll(smallKernels, "\n", "\r\n"),
		"CR":             strings.ReplaceAll(smallKernels, "\n", "\r"),
		"UTF-16":         wide,
		"decimal commas": strings.NewReplacer(",", ";", ".", ",").Replace(smallKernels),
		"tabs":           strings.NewReplacer("\t", "", ",", "\t").Replace(smallKernels),
		"title and gaps": "Kernels,,\n\n" + smallKernels + ",,,,,\n",
		"total row":      smallKernels + "Total,,,,3472810887764410.82,1071.121\n",
		"thousands":      strings.ReplaceAll(smallKernels, "1050.621", `"1,050.621"`),
	} {
		actual := decode(t, writeDirectory(t, map[string]string{kernelFile: text}))
		assert.Empty(t, actual.TakeProblems(), name)
		assert.Equal(t, expected.Records, actual.Records, name)
	}
}

func TestText_CorruptKernelsGiveBreakdown(t *testing.T) {
	for problem, text := range map[string]string{
		"rounded the start times": strings.NewReplacer("1736405443881410.320", "1.73641E+15", "1736405443883000.500", "1.73641E+15").Replace(smallKernels),
		`line 2: "50,621"`:        strings.ReplaceAll(smallKernels, "1050.621", `"50,621"`),
		"rows are missing":        strings.ReplaceAll(smallKernels, "1050.621", "10"),
		"longer than 4 MiB":       smallKernels + strings.Repeat("x", profile.MaxLine+1<<20),
		"no header":               "",
	} {
		s := decode(t, writeDirectory(t, map[string]string{kernelFile: text, stepTimeFile: smallStepTimes}))
		assert.Contains(t, requireOneError(t, s), problem)
		assert.Empty(t, filterByKind(s, profile.Compute))
		assert.Len(t, s.Breakdowns, 1)
	}
}

func TestDirectory_NotExportedYet(t *testing.T) {
	directory := writeDirectory(t, map[string]string{infoFile: "{}"})
	assert.ErrorIs(t, Format.DecodeFiles(t.Context(), os.Open, listMatchedFiles(t, directory), profile.NewStream()), profile.ErrIncomplete)
}

// decodeFuzzInput checks that the other files' records satisfy the invariants for any content of one file.
func decodeFuzzInput(t *testing.T, name, content string) {
	t.Helper()
	files := map[string]string{stepTimeFile: smallStepTimes, operationFile: smallSummary}
	files[name] = content
	s := decode(t, writeDirectory(t, files))
	require.NotZero(t, len(s.Records)+len(s.Breakdowns))
	for _, r := range s.Records {
		require.GreaterOrEqual(t, r.End, r.Start)
		require.Less(t, int(max(r.Name, r.Label, r.Group)), s.Names.Len())
	}
}

func FuzzTextExport(f *testing.F) {
	names := []string{kernelFile, stepTimeFile, operationFile, matrixFile, metadataFile, traceFile}
	for i, seed := range []string{smallKernels, smallStepTimes, smallSummary, smallMatrix, smallMetadata, smallTrace} {
		f.Add(uint8(i), seed)
	}
	f.Fuzz(func(t *testing.T, which uint8, content string) {
		decodeFuzzInput(t, names[int(which)%len(names)], content)
	})
}

func TestParallelism_AcceptsFloatsAndStrings(t *testing.T) {
	var l layout
	require.NoError(t, l.set("distributed_args", []byte(`{"world_size": "8", "tensor_model_parallel_size": 2.0, "data_parallel_size": null}`)))
	assert.Equal(t, Parallelism{World: 8, Tensor: 2}, l.parallelism)
}

func TestCountExpertTokens(t *testing.T) {
	for shapes, expected := range map[string]int64{
		`"8192,2048;16,2048,1536;;;;;;16;"`: 8192, `"100,64;28,64;2,64,64;2"`: 128, `"8192,2048"`: 0, "N/A": 0, `"x,1;2;3"`: 0,
	} {
		assert.Equal(t, expected, countExpertTokens(shapes), shapes)
	}
}
