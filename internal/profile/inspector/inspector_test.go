package inspector

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/corpustest"
	"monitord/internal/profile"
	"monitord/internal/profile/internal/decodetest"
)

const (
	path      = "nccl-inspector-7/gpu-3-pid4100.log"
	dumpTime  = 1798800001400000_000
	allReduce = `"coll_perf":{"coll":"AllReduce","coll_sn":4,"coll_msg_size_bytes":1024,"coll_exec_time_us":700,"coll_algobw_gbs":"nan"}`
	dumpStats = `"dump_stats":{"dropped":0}`
)

func formatLine(id string, rank, size int, body string) string {
	return fmt.Sprintf(`{"header":{"id":%q,"rank":%d,"n_ranks":%d},"metadata":{"dump_timestamp_us":1798800001400000,"hostname":"gpu-3","pid":4100},%s}`+"\n",
		id, rank, size, body)
}

func TestMatchPath(t *testing.T) {
	c, ok := matchPath(path)
	assert.True(t, ok)
	assert.Equal(t, profile.PathMatch{Feed: profile.Inspector, Unit: path, Rank: profile.Unknown, PID: 4100, Host: "gpu-3"}, c)
	_, ok = matchPath("msrun_log/worker_3.log")
	assert.False(t, ok)
}

func TestDecode_PlainOutputIsUntimed(t *testing.T) {
	out := decodetest.DecodeLines(t, Format, path, formatLine("0xa", 1, 2, allReduce))
	assert.Equal(t, []profile.Record{{
		Kind: profile.Comm, Op: profile.AllReduce, Flags: profile.Untimed, Start: dumpTime - 700_000, End: dumpTime, Seq: 4, Bytes: 1024,
		Name: out.Names.InternString("AllReduce"), Group: out.Names.InternString("0xa"),
	}}, out.Records)
}

func TestDecode_VerboseEndIsLastKernelStop(t *testing.T) {
	out := decodetest.DecodeLines(t, Format, path, formatLine("0xa", 1, 4, `"coll_perf":{"coll":"AllGather","coll_sn":0,"coll_msg_size_bytes":10,"coll_exec_time_us":700,`+
		`"event_trace_ts":{"coll_start_ts":1000,"coll_stop_ts":1005,"kernel_events":[{"kernel_stop_ts":2000},{"kernel_stop_ts":1990}]}}`))
	require.Len(t, out.Records, 1)
	r := out.Records[0]
	assert.Equal(t, []int64{1300_000, 2000_000, 40}, []int64{r.Start, r.End, r.Bytes})
	assert.Zero(t, r.Flags)
}

func TestDecode_RejectsStopBeforeStart(t *testing.T) {
	formatChannels := func(channels string) string {
		return formatLine("0xa", 1, 4, `"coll_perf":{"coll":"Broadcast","coll_sn":0,"coll_exec_time_us":700,`+
			`"event_trace_ts":{"kernel_events":[`+channels+`]}}`)
	}
	const valid = `{"kernel_start_ts":1300,"kernel_stop_ts":2000}`
	out := decodetest.DecodeLines(t, Format, path,
		formatChannels(valid+`,{"kernel_start_ts":1300,"kernel_stop_ts":1200}`)+
			formatChannels(valid+`,{"kernel_start_ts":1300,"kernel_stop_ts":0}`))
	assert.Len(t, out.Records, 1)
	messages := decodetest.TakeErrorMessages(out)
	require.Len(t, messages, 1)
	assert.Contains(t, messages[0], "kernel_stop_ts is before kernel_start_ts")
}

func TestDecode_PointToPoint(t *testing.T) {
	out := decodetest.DecodeLines(t, Format, path, formatLine("0xa", 1, 4, `"p2p_perf":{"p2p":"Recv","p2p_sn":9,"p2p_peer":0,"p2p_exec_time_us":3}`))
	require.Len(t, out.Records, 1)
	assert.Equal(t, profile.Recv, out.Records[0].Op)
	assert.EqualValues(t, 9, out.Records[0].Seq)
	assert.EqualValues(t, 1, out.Records[0].Peer)
}

func TestDecode_RankFromLargestCommunicator(t *testing.T) {
	out := decodetest.DecodeLines(t, Format, path, formatLine("tp", 1, 2, allReduce)+formatLine("all", 5, 8, dumpStats)+formatLine("tp", 1, 2, allReduce))
	assert.Equal(t, profile.Origin{Rank: 5, World: 8, Host: "gpu-3", PID: 4100, Device: profile.Unknown, Stage: profile.Unknown}, out.Origin)
	assert.Equal(t, []profile.Group{{Name: "tp", Size: 2}, {Name: "all", Size: 8}}, out.Groups)
	assert.Len(t, out.Records, 2)
}

func TestResume_RestoresRankAndHeader(t *testing.T) {
	before, after := profile.NewStream(), profile.NewStream()
	stopped, resumed := Format.NewLineDecoder(before), Format.NewLineDecoder(after)
	require.NoError(t, stopped.Decode(path, 1, []byte(formatLine("all", 5, 8, allReduce)+formatLine("tp", 1, 2, dumpStats))))
	require.NoError(t, resumed.(profile.Resumable).Resume(stopped.(profile.Resumable).Save()))
	require.NoError(t, resumed.Decode(path, 3, []byte(`{"proxy_trace":{}}`+"\n{"+allReduce+"}\n")))
	assert.Equal(t, before.Origin, after.Origin)
	assert.Equal(t, []profile.Group{{Name: "tp", Size: 2}}, after.Groups)
	require.Len(t, after.Records, 1)
	assert.Equal(t, "tp", after.Names.Text(after.Records[0].Group))
	assert.EqualValues(t, dumpTime, after.Records[0].End)
}

func TestDecode_InvalidHeaderIsNotInherited(t *testing.T) {
	out := decodetest.DecodeLines(t, Format, path, formatLine("tp", 1, 2, dumpStats)+formatLine("dp", 0, 4, dumpStats)[:30]+"\n{"+allReduce+"}\n"+
		formatLine("tp", 2, 2, allReduce)+formatLine("tp", 1, 2, `"coll_perf":{"coll":"AllReduce"}`)+formatLine("tp", 1, 2, allReduce))
	assert.Len(t, out.Records, 1)
	assert.Len(t, decodetest.TakeErrorMessages(out), 4)
}

func TestDecode_FormatMismatch(t *testing.T) {
	err := Format.NewLineDecoder(profile.NewStream()).Decode(path, 1, []byte(strings.Repeat("starting up\n", maxLinesWithoutHeader)))
	assert.ErrorIs(t, err, profile.ErrFormatMismatch)
}

func TestDecode_SimulatedJob(t *testing.T) {
	file := corpustest.Simulated(t, "inspector-throttled") + "/node000-pid41004.log"
	text, err := os.ReadFile(file)
	require.NoError(t, err)
	out := decodetest.DecodeLines(t, Format, file, string(text))
	assert.Equal(t, []int{1000, 3, 4, 8}, []int{len(out.Records), len(out.Groups), out.Origin.Rank, out.Origin.World})
}

func FuzzDecode(f *testing.F) {
	f.Add([]byte(formatLine("0xa", 1, 2, allReduce) + "{" + allReduce + "}"))
	decodetest.FuzzLines(f, Format, path)
}

func BenchmarkDecode(b *testing.B) {
	decodetest.BenchmarkLines(b, Format, path, formatLine("0xa", 1, 2, allReduce))
}
