package kineto

import (
	"bytes"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/klauspost/compress/gzip"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/archive"
	"monitord/internal/corpustest"
	"monitord/internal/profile"
	"monitord/internal/profile/internal/decodetest"
)

const path = "job/node7_4100.1700000000.pt.trace.json"

func formatEvent(cat, name string, start, duration int, args string) string {
	return fmt.Sprintf(`{"ph": "X", "cat": %q, "name": %q, "pid": 4100, "tid": "stream 7", "ts": %d, "dur": %d, "args": {%s}}`, cat, name, start, duration, args)
}

func formatTrace(events ...string) string {
	return `{"traceEvents": [` + strings.Join(events, ",\n") + `]}`
}

var minimalTrace = formatTrace(formatEvent("cpu_op", "aten::mm", 1, 2, ""))

func decodeText(tb testing.TB, path, text string) (*profile.Stream, error) {
	out := profile.NewStream()
	return out, decode(tb.Context(), path, strings.NewReader(text), out)
}

func mustDecode(t *testing.T, path, text string) *profile.Stream {
	t.Helper()
	out, err := decodeText(t, path, text)
	require.NoError(t, err)
	return out
}

func TestMatchPath(t *testing.T) {
	for _, path := range []string{"a/x.json.tmp", "a/config.json", "a/model.safetensors.index.json", "a/w_1_ascend_pt/FRAMEWORK/x.json", "a/ASCEND_PROFILER_OUTPUT/trace_view.json"} {
		_, ok := matchPath(path)
		assert.False(t, ok, path)
	}
	for path, rank := range map[string]int{"a/rank3_trace.json": 3, "a/sampled_rank-12.json.gz": 12, "a/local_rank3.json": -1, "a/rank1_rank2_x_rank4.json": -1, "a/worker0.json": -1} {
		c, ok := matchPath(path)
		assert.True(t, ok, path)
		assert.Equal(t, rank, c.Rank, path)
	}
}

func TestDecode_Categories(t *testing.T) {
	type record = profile.Record
	const nccl = `"Collective name": "all_to_allv", "In msg nelems": 2, "Out msg nelems": 8, "dtype": "Half", "Seq": 5`
	for _, c := range []struct {
		cat, name, args string
		expected        record
	}{
		{"Operator", "aten::mm", "", record{Kind: profile.Operator}},
		{"Operator", "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", "", record{Kind: profile.Range}},
		{"Operator", "ProfilerStep#5", "", record{Kind: profile.Step, Seq: 5}},
		{"user_annotation", "nccl:all_reduce", "", record{Kind: profile.Range}},
		{"gpu_user_annotation", "ProfilerStep#5", "", record{Kind: profile.DeviceStep, Seq: 5}},
		{"gpu_user_annotation", "nccl:all_reduce", "", record{}},
		{"python_function", "train.py(3): main", "", record{}},
		{"python_function", "Python GC", "", record{Kind: profile.Range}},
		{"cuda_driver", "cuLaunchKernelEx", "", record{Kind: profile.Launch}},
		{"Runtime", "cudaMemsetAsync", "", record{Kind: profile.Launch}},
		{"cuda_runtime", "cudaLaunchHostFunc", "", record{}},
		{"cuda_runtime", "cudaEventQuery", "", record{}},
		{"cuda_runtime", "hipDeviceSynchronize", "", record{Kind: profile.Call}},
		{"gpu_memcpy", "Memcpy HtoD", "", record{Kind: profile.Copy}},
		{"kernel", "void reduce_kernel<nccl>(int)", "", record{Kind: profile.Compute}},
		{"kernel", "triton_poi_fused_all_reduce_0", "", record{Kind: profile.Compute}},
		{"kernel", "allreduce1", "", record{Kind: profile.Comm, Op: profile.AllReduce, Seq: profile.NoSeq}},
		{"kernel", "void dpsk::ep::internode::dispatch<8>()", "", record{Kind: profile.Comm, Op: profile.AllToAll, Seq: profile.NoSeq}},
		{"Kernel", "ncclKernel_AllReduce_RING_LL", "", record{Kind: profile.Comm, Op: profile.AllReduce, Seq: profile.NoSeq}},
		{"kernel", "ncclDevKernel_SendRecv", nccl, record{Kind: profile.Comm, Op: profile.AllToAll, Seq: 5, Bytes: 16}},
		{"kernel", "ncclDevKernel_SendRecv", `"Collective name": "send", "Seq": 5`, record{Kind: profile.Comm, Op: profile.Send, Seq: profile.NoSeq}},
		{"kernel", "void deep_ep::intranode::combine<8>()", "", record{Kind: profile.Comm, Op: profile.AllToAll, Seq: profile.NoSeq}},
		{
			"user_annotation", "gloo:all_reduce", `"Input type": ["float"], "Input Dims": [[3, 5]], "finished": false`,
			record{Kind: profile.Comm, Op: profile.AllReduce, Seq: profile.NoSeq, Bytes: 60, Flags: profile.OnHost | profile.Truncated},
		},
	} {
		out := mustDecode(t, path, formatTrace(formatEvent("cpu_op", "aten::mm", 1, 2, ""), formatEvent(c.cat, c.name, 1, 2, c.args)))
		var actual record
		for _, r := range out.Records[1:] {
			actual = record{Kind: r.Kind, Op: r.Op, Seq: r.Seq, Bytes: r.Bytes, Flags: r.Flags}
			assert.EqualValues(t, 7, r.TrackID)
		}
		assert.Equal(t, c.expected, actual, c.name)
	}
}

func TestDecode_LegacyAllToAllIsNotPointToPoint(t *testing.T) {
	out := mustDecode(t, path, formatTrace(
		formatEvent("user_annotation", "nccl:all_reduce", 500, 10, ""),
		formatEvent("user_annotation", "nccl:all_to_all", 100, 10, `"Input type": ["long int"], "Input Dims": [[4]]`),
		formatEvent("kernel", "ncclKernel_SendRecv_RING", 200, 10, `"correlation": 1`),
		formatEvent("cuda_runtime", "cudaLaunchKernel", 105, 1, `"correlation": 1`),
		formatEvent("cuda_runtime", "cudaLaunchKernel", 120, 1, `"correlation": 2`),
		formatEvent("kernel", "ncclKernel_SendRecv_RING", 220, 10, `"correlation": 2`),
	))
	comms := out.Records[4:]
	assert.Equal(t, []any{profile.AllToAll, int64(32), profile.SendRecv}, []any{comms[0].Op, comms[0].Bytes, comms[1].Op})
}

func TestDecode_KernelLaunchedByCollectiveCallIsComm(t *testing.T) {
	formatIDs := func(external, correlation int) string {
		return fmt.Sprintf(`"External id": %d, "correlation": %d`, external, correlation)
	}
	out := mustDecode(t, path, formatTrace(
		formatEvent("cpu_op", "c10d::allreduce_", 100, 10, formatIDs(1, 0)),
		formatEvent("cpu_op", "c10d::allreduce_", 200, 10, formatIDs(2, 0)),
		formatEvent("cpu_op", "c10d::allreduce_", 300, 10, formatIDs(3, 0)),
		formatEvent("kernel", "custom_exchange", 400, 10, formatIDs(1, 11)),
		formatEvent("cuda_runtime", "cudaLaunchKernel", 105, 1, formatIDs(1, 11)),
		formatEvent("kernel", "ncclKernel_AllReduce", 410, 10, formatIDs(2, 12)),
		formatEvent("cuda_runtime", "cudaLaunchKernel", 203, 1, formatIDs(2, 12)),
		formatEvent("kernel", "check_nan", 420, 10, formatIDs(2, 13)),
		formatEvent("cuda_runtime", "cudaLaunchKernel", 205, 1, formatIDs(2, 13)),
		formatEvent("kernel", "colliding_id", 500, 10, formatIDs(3, 3)),
		formatEvent("cuda_runtime", "cudaLaunchKernel", 350, 1, formatIDs(3, 3)),
	))
	kinds := make(map[string]profile.Kind)
	for _, r := range out.Records {
		if r.Kind.OnDevice() {
			kinds[out.Names.Text(r.Name)] = r.Kind
		}
	}
	assert.Equal(t, map[string]profile.Kind{
		"custom_exchange": profile.Comm, "ncclKernel_AllReduce": profile.Comm,
		"check_nan": profile.Compute, "colliding_id": profile.Compute,
	}, kinds)
}

func TestDecode_HeaderAfterEvents(t *testing.T) {
	out := mustDecode(t, "rank9.json", `{"traceEvents": [{"ph": "X", "cat": "kernel", "name": "k", "pid": 2, "ts": 4458677009853.423, "dur": 0.001}],
		"distributedInfo": {"rank": 3, "world_size": 4, "pg_config": [
			{"pg_name": "1", "pg_desc": "dp", "pg_size": 2, "ranks": "[1, 3]"}, {"pg_name": "0", "pg_desc": "undefined", "pg_size": 4, "ranks": "[0, ..., 3]"}]},
		"host_name": "gpu-1", "baseTimeNanoseconds": 1711964646000000000}`)
	assert.EqualValues(t, 1716423323009853424, out.Records[0].End+out.Shift)
	assert.Equal(t, profile.Origin{Rank: 3, World: 4, Host: "gpu-1", Device: 2, Stage: profile.Unknown}, out.Origin)
	assert.Equal(t, []profile.Group{{Name: "1", Purpose: "dp", Ranks: []int{1, 3}, Size: 2}, {Name: "0", Size: 4}}, out.Groups)
}

func TestDecode_EpochTimesIgnoreBase(t *testing.T) {
	assert.Zero(t, mustDecode(t, path, `{"baseTimeNanoseconds": 1711964646000000000,`+formatTrace(formatEvent("cpu_op", "a", 1716423323009853, 1, ""))[1:]).Shift)
}

func TestDecode_OriginFromFileName(t *testing.T) {
	assert.Equal(t, "node7", mustDecode(t, path, minimalTrace).Origin.Host)
	assert.Empty(t, mustDecode(t, "worker0_step_12.1700000000.pt.trace.json", minimalTrace).Origin.Host)
	assert.Equal(t, 9, mustDecode(t, "rank9.json", minimalTrace).Origin.Rank)
}

func TestDecode_FormatMismatchVersusCorruptTrace(t *testing.T) {
	for _, text := range []string{`{"loss": 1}`, "{}\n{}\n", `[1, 2]`, `"text"`, "garbage", `{'a': 1}`, formatTrace(), `{"a": [` + strings.Repeat("1,", profile.MaxLine*2)} {
		_, err := decodeText(t, "results.json", text)
		assert.ErrorIs(t, err, profile.ErrFormatMismatch, "%.20s", text)
		_, err = decodeText(t, path, text)
		assert.ErrorContains(t, err, "unreadable Kineto trace", "%.20s", text)
	}
}

func TestDecode_IncompleteRequiresTraceName(t *testing.T) {
	_, err := decodeText(t, "results.json", `{"loss": `)
	assert.ErrorIs(t, err, profile.ErrFormatMismatch)
	_, err = decodeText(t, "results.json", minimalTrace[:len(minimalTrace)-1])
	assert.ErrorIs(t, err, profile.ErrIncomplete)
	_, err = decodeText(t, path, "")
	assert.ErrorIs(t, err, profile.ErrIncomplete)
}

func compress(t *testing.T, text string) string {
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	_, err := w.Write([]byte(text))
	require.NoError(t, err)
	require.NoError(t, w.Close())
	return packed.String()
}

func TestDecode_CompressionRatioLimit(t *testing.T) {
	_, err := decodeText(t, path, compress(t, `{"traceEvents": [`)+strings.Repeat(compress(t, strings.Repeat(" ", 1<<20)), 4000))
	require.ErrorIs(t, err, archive.ErrTooLarge)
	assert.Len(t, mustDecode(t, path, compress(t, minimalTrace)+strings.Repeat("\x00", 512)).Records, 1)
}

func TestDecode_OnlyInvalidEvents(t *testing.T) {
	_, err := decodeText(t, path, `{"traceEvents": [`+strings.Repeat(`{"ph":"X" "a":[},`, 200_000)+"]}")
	assert.ErrorContains(t, err, "events are invalid")
}

func TestDecode_TruncatedAndCorruptGzip(t *testing.T) {
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	_, err := w.Write([]byte(minimalTrace))
	require.NoError(t, err)
	require.NoError(t, w.Close())
	assert.Len(t, mustDecode(t, path+".gz", packed.String()).Records, 1)
	for length := range packed.Len() {
		_, err := decodeText(t, path+".gz", packed.String()[:length])
		require.ErrorIs(t, err, profile.ErrIncomplete, length)
	}
	packed.Bytes()[packed.Len()-6] ^= 1
	_, err = decodeText(t, path+".gz", packed.String())
	assert.ErrorIs(t, err, gzip.ErrChecksum)
}

func TestDecode_Corpus(t *testing.T) {
	for file, expected := range map[string]struct{ rank, steps, kernels, comms int }{
		"single/nccl_data.json.gz":                                         {0, 3, 2679, 21},
		"single/control.json.gz":                                           {3, 6, 8508, 60},
		"single/b200_eager_trace.json.gz":                                  {0, 0, 694, 74},
		"single/mi250_minitoy_train_ROCm6_2_kineto.json.gz":                {-1, 2, 14, 0},
		"single/rank-34.Jul_15_10_52_41.1074.pt.trace.json.gz":             {34, 1, 0, 10},
		"single/rank_not_found.json.gz":                                    {-1, 1, 0, 0},
		"2-of-128-ranks/sampled_rank-0.json.gz":                            {0, 2, 1144, 10},
		"dlrm-8ranks/worker0_step_12.1694128201545.pt.trace.json.gz":       {0, 1, 237, 8},
		"resnet50-0-loader-workers/worker0.1623143089861.pt.trace.json.gz": {-1, 6, 8772, 0},
	} {
		out := profile.NewStream()
		require.NoError(t, Format.DecodeFiles(t.Context(), os.Open, []string{corpustest.Path(t, "kineto/"+file)}, out), file)
		kinds := decodetest.CountKinds(out)
		assert.Equal(t, []int{expected.rank, expected.steps, expected.kernels, expected.comms},
			[]int{out.Origin.Rank, kinds[profile.Step], kinds[profile.Compute], kinds[profile.Comm]}, file)
		assert.Empty(t, decodetest.TakeErrorMessages(out), file)
	}
}

var oneLaunch = strings.Join([]string{
	formatEvent("user_annotation", "gloo:all_reduce", 1700000000000000, 9, `"Input type": ["float"], "Input Dims": [[3, 5]]`),
	formatEvent("cpu_op", "aten::mm", 1700000000000001, 9, `"External id": 12, "Input Dims": [[64, 512], [512, 512]], "Ev Idx": 11`),
	formatEvent("cuda_runtime", "cudaLaunchKernel", 1700000000000002, 5, `"External id": 12, "cbid": 211, "correlation": 40`),
	formatEvent("kernel", "void gemm<float, 128>(float*)", 1700000000000020, 90, `"device": 0, "stream": 7, "correlation": 40, "grid": [8, 1, 1]`),
}, ",\n")

func FuzzDecode(f *testing.F) {
	f.Add(`{"distributedInfo": {"rank": 1, "pg_config": [{"pg_name": "0", "ranks": [1]}]}, "baseTimeNanoseconds": 5,` + formatTrace(oneLaunch)[1:])
	f.Fuzz(func(t *testing.T, text string) {
		if out, err := decodeText(t, path, text); err == nil {
			decodetest.RequireInvariants(t, out)
		}
	})
}

func BenchmarkDecode(b *testing.B) {
	text := formatTrace(strings.Repeat(oneLaunch+",\n", 10_000) + oneLaunch)
	b.SetBytes(int64(len(text)))
	b.ReportAllocs()
	for b.Loop() {
		out := profile.NewStream()
		out.Drain = func([]profile.Record) {}
		require.NoError(b, decode(b.Context(), path, strings.NewReader(text), out))
	}
}
