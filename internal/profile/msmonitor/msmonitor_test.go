package msmonitor

import (
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/corpustest"
	"monitord/internal/profile"
	"monitord/internal/profile/internal/decodetest"
)

const (
	path   = "job/msmonitor_4100_20260101104000250_3.jsonl"
	kernel = `{"correlationId":7,"deviceId":5,"endNs":1798800000000000031,"kind":"Kernel","name":"MatMul","startNs":1798800000000000011,"streamId":2,"type":"KERNEL_AICORE"}` + "\n"
	launch = `{"correlationId":7,"endNs":1798800000000000002,"kind":"NodeAPI","name":"launch","processId":4100,"startNs":1798800000000000001,"threadId":4100}` + "\n"
	ending = `{"kind":"parallel_group_info","value":"{\"g1\":{\"group_name\":\"tp\",\"global_ranks\":[2,3]}}"}` + "\n" +
		`{"device":[5],"kind":"rank_device_map","rank":3}` + "\n"
)

func TestMatchPath(t *testing.T) {
	one, ok := matchPath(path)
	require.True(t, ok)
	assert.Equal(t, [2]int{3, 4100}, [2]int{one.Rank, one.PID})
	rotated, _ := matchPath("job/msmonitor_4100_20260101115959000_3.jsonl")
	restarted, _ := matchPath("job/msmonitor_4200_20260101115959000_3.jsonl")
	rankless, _ := matchPath("job/msmonitor_4100_20260101115959000_-1.jsonl")
	assert.Equal(t, one.Unit, rotated.Unit)
	assert.NotEqual(t, one.Unit, restarted.Unit)
	assert.Equal(t, profile.Unknown, rankless.Rank)
	_, ok = matchPath("job/data.jsonl")
	assert.False(t, ok)
}

func TestDecode_ReadsKernelAndOrigin(t *testing.T) {
	for _, text := range []string{kernel, "\uFEFF" + kernel, "\x00\x00" + kernel, "\r\n" + strings.NewReplacer(":", " : ", "}\n", `, "new": {"a": [1]} }`+"\r\n").Replace(kernel)} {
		out := decodetest.DecodeLines(t, Format, path, text)
		assert.Equal(t, []profile.Record{{
			Kind: profile.Compute, Start: 1798800000000000011, End: 1798800000000000031, Corr: 7, TrackID: 2, Name: out.Names.InternString("MatMul"),
		}}, out.Records)
		assert.Equal(t, profile.Origin{Rank: 3, PID: 4100, Device: 5, Stage: profile.Unknown}, out.Origin)
		assert.Empty(t, decodetest.TakeErrorMessages(out))
	}
}

func TestDecode_MapsLineKindsToRecords(t *testing.T) {
	type record = profile.Record
	for fields, expected := range map[string]record{
		`"kind":"Kernel","name":"Cast","type":"KERNEL_AICPU"`:                       {Kind: profile.Compute, Flags: profile.AICPU},
		`"kind":"Kernel","name":"ReduceSum","type":"KERNEL_AIVEC"`:                  {Kind: profile.Compute},
		`"kind":"Kernel","name":"hcom_allReduce_","type":"KERNEL_AIVEC"`:            {},
		`"kind":"Kernel","name":"allgatherAicpuKernel","type":"KERNEL_AICPU"`:       {},
		`"kind":"Kernel","name":"x","type":"HCCL"`:                                  {},
		`"kind":"Kernel","name":"x","type":"MEMCPY_ASYNC"`:                          {Kind: profile.Copy},
		`"kind":"Communication","name":"AllReduce","count":8,"dataType":"BFP16"`:    {Kind: profile.Comm, Op: profile.AllReduce, Seq: profile.NoSeq, Bytes: 16},
		`"kind":"Communication","name":"hcom_receive_","count":8,"dataType":"FP99"`: {Kind: profile.Comm, Op: profile.Recv, Seq: profile.NoSeq},
		`"kind":"NodeAPI","name":"launch"`:                                          {Kind: profile.Launch},
		`"kind":"API","name":"aclrtSynchronizeStream"`:                              {Kind: profile.Call},
		`"kind":"RuntimeAPI","name":"KernelLaunch"`:                                 {Kind: profile.Call},
		`"kind":"Marker","name":"step 12","sourceKind":"Host","domain":"default"`:   {Kind: profile.Step, Seq: 12},
		`"kind":"Marker","name":"step 12","sourceKind":"Device"`:                    {Kind: profile.DeviceStep, Seq: 12},
		`"kind":"Marker","name":"step 12","sourceKind":"Host","domain":"mine"`:      {Kind: profile.Range},
		`"kind":"Marker","name":"dataloader","sourceKind":"Host"`:                   {Kind: profile.Range},
		`"kind":"Marker","name":"dataloader","sourceKind":"Device"`:                 {},
		`"kind":"Marker","name":"{}","sourceKind":"Host","domain":"communication"`:  {},
		`"kind":"OfTheFuture"`: {},
	} {
		out := decodetest.DecodeLines(t, Format, path, `{"startNs":1,"endNs":2,`+fields+"}\n")
		var actual record
		for _, r := range out.Records {
			actual = record{Kind: r.Kind, Flags: r.Flags, Op: r.Op, Seq: r.Seq, Bytes: r.Bytes}
		}
		assert.Equal(t, expected, actual, fields)
		assert.Empty(t, decodetest.TakeErrorMessages(out), fields)
	}
}

func TestDecode_CleanStopAndSecondStart(t *testing.T) {
	out := decodetest.DecodeLines(t, Format, "msmonitor_4100_20260101104000250_-1.jsonl", kernel+ending)
	assert.True(t, out.Finished)
	assert.Equal(t, 3, out.Origin.Rank)
	assert.Equal(t, []profile.Group{{Name: "g1", Purpose: "tp", Ranks: []int{2, 3}, Size: 2}}, out.Groups)
	assert.False(t, decodetest.DecodeLines(t, Format, path, ending+kernel).Finished)
}

func TestDecode_GroupsWithTimestampAreNoStop(t *testing.T) {
	const groups = `{"kind":"parallel_group_info","value":"{\"g\":{\"global_ranks\":[0,1]}}","timestamp_ns":17}` + "\n"
	out := decodetest.DecodeLines(t, Format, path, kernel+groups)
	assert.False(t, out.Finished)
	assert.Len(t, out.Groups, 1)
}

func TestDecode_ReportsAndSkipsBadLines(t *testing.T) {
	out := decodetest.DecodeLines(t, Format, path, "garbage\n"+kernel[:50]+"\n"+`{"kind":"Kernel","startNs":5,"endNs":4}`+"\n{}\n"+
		strings.Repeat("x", profile.MaxLine)+"\n"+kernel)
	assert.Len(t, out.Records, 1)
	assert.Equal(t, []string{
		"line 1: not JSON; skipped", "line 2: truncated JSON; skipped", `line 3: "startNs" and "endNs" are not a span of time; skipped`,
		`line 4: no "kind"; skipped`, "line 5: longer than 4 MiB; skipped",
	}, decodetest.TakeErrorMessages(out))
}

func TestDecode_TruncatedLineGivesNoMixedRecord(t *testing.T) {
	for truncatedLength := 1; truncatedLength < len(kernel)-1; truncatedLength++ {
		out := decodetest.DecodeLines(t, Format, path, kernel[:truncatedLength]+launch)
		require.Empty(t, out.Records, kernel[:truncatedLength])
		require.Len(t, decodetest.TakeErrorMessages(out), 1)
	}
}

func TestDecode_SimulatedJob(t *testing.T) {
	files, err := filepath.Glob(corpustest.Simulated(t, "msmonitor-heavy-last-stage") + "/*_3.jsonl")
	require.NoError(t, err)
	text, err := os.ReadFile(files[0])
	require.NoError(t, err)
	out := decodetest.DecodeLines(t, Format, files[0], string(text))
	assert.Equal(t, map[profile.Kind]int{
		profile.Compute: 3550, profile.Comm: 1200, profile.Launch: 4750, profile.Call: 50, profile.Range: 50, profile.Step: 50, profile.DeviceStep: 50,
	}, decodetest.CountKinds(out))
	assert.True(t, out.Finished)
}

// A new decoder has an empty line cache, so it scans every line.
func TestDecode_CachedLineEqualsScannedLine(t *testing.T) {
	const marker = `{"correlationId":1,"endNs":15,"kind":"Marker","name":"step 3","startNs":14}` + "\n"
	const replacements = `0123456789959"{},:-.e x`
	random := rand.New(rand.NewPCG(1, 2))
	cached, scanned := profile.NewStream(), profile.NewStream()
	decoder := newDecoder(cached)
	templates := []string{kernel, launch, marker, kernel[:len(kernel)-1] + launch, "\uFEFF" + launch}
	for number := range int64(20_000) {
		line := []byte(templates[random.IntN(len(templates))])
		for range random.IntN(3) {
			line[random.IntN(len(line)-1)] = replacements[random.IntN(len(replacements))]
		}
		require.NoError(t, decoder.Decode(path, number, line))
		require.NoError(t, newDecoder(scanned).Decode(path, number, line))
		require.Equal(t, scanned.Records, cached.Records, string(line))
		require.Equal(t, scanned.TakeProblems(), cached.TakeProblems(), string(line))
		scanned.Records, cached.Records = nil, nil
	}
}

func FuzzDecode(f *testing.F) {
	f.Add([]byte(launch + kernel + ending))
	decodetest.FuzzLines(f, Format, path)
}

func BenchmarkDecode(b *testing.B) { decodetest.BenchmarkLines(b, Format, path, launch+kernel) }
