package flightrec

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/fxamacker/cbor/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/corpustest"
	"monitord/internal/profile"
)

type dict = map[string]any

const issuedAt = 1_772_359_200_000_000_000

func pickleValue(out []byte, value any) []byte {
	switch v := value.(type) {
	case string:
		return append(binary.LittleEndian.AppendUint32(append(out, opUnicode), uint32(len(v))), v...)
	case int:
		return binary.LittleEndian.AppendUint64(append(out, opLong1, 8), uint64(v))
	case bool:
		return append(out, map[bool]byte{true: opTrue, false: opFalse}[v])
	case []any:
		out = append(out, opEmptyList, opMark)
		for _, item := range v {
			out = pickleValue(out, item)
		}
		return append(out, opAppends)
	case dict:
		out = append(out, opEmptyDict, opMemoize, opMark)
		for _, key := range slices.Sorted(maps.Keys(v)) {
			out = pickleValue(pickleValue(out, key), v[key])
		}
		return append(out, opSetItems)
	}
	return append(out, opNone)
}

func encodePickle(value any) []byte { return append(pickleValue([]byte{opProto, 2}, value), opStop) }

func encodeJSON(value any) []byte {
	text, _ := json.Marshal(value) // plain data
	return text
}

// newEntry is an entry in group "7", which has the process's id 1.
func newEntry(name string, collective, transfer int, state string) dict {
	return dict{
		"process_group": []any{"7", "tp"}, "pg_id": 1, "profiling_name": name, "collective_seq_id": collective, "p2p_seq_id": transfer,
		"state": state, "retired": false, "is_p2p": transfer > 0, "time_created_ns": issuedAt, "timeout_ms": 600000,
		"input_sizes": []any{[]any{4, 8}}, "input_dtypes": []any{"Float"}, "time_discovered_started_ns": nil,
	}
}

func newDump(entries ...any) dict {
	return dict{
		"version": "2.10", "entries": entries,
		"pg_config": dict{"0": dict{"desc": "default_pg", "ranks": "[0, 1, 2, 3, 4, 5]"}, "7": dict{"desc": "tp", "ranks": "[1, 3, 5]"}},
		"pg_status": dict{
			"0": dict{"last_enqueued_collective": "4", "last_completed_collective": "4"},
			"1": dict{"last_enqueued_collective": 12, "last_completed_collective": 9},
		},
	}
}

// decodeAt reads data as rank 3's dump, written some time after its entries.
func decodeAt(t *testing.T, data []byte, after time.Duration) (*profile.Stream, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "nccl_trace_rank_3")
	require.NoError(t, os.WriteFile(path, data, 0o644))
	require.NoError(t, os.Chtimes(path, time.Time{}, time.Unix(0, issuedAt).Add(after)))
	out := profile.NewStream()
	return out, Format.DecodeFiles(t.Context(), os.Open, []string{path}, out)
}

func dumpOf(t *testing.T, value any) *profile.Dump {
	t.Helper()
	out, err := decodeAt(t, encodePickle(value), time.Hour)
	require.NoError(t, err)
	return out.Dump
}

var stuck = newDump(
	newEntry("nccl:all_reduce", 9, 0, "completed"), newEntry("nccl:broadcast", 10, 0, "started"),
	newEntry("nccl:recv 1<-2", 10, 3, "scheduled"), newEntry("nccl:broadcast", 11, 0, "scheduled"),
	newEntry("nccl:all_to_all", 12, 0, "scheduled"),
)

func TestDecode_PickleAndJSONAgree(t *testing.T) {
	for _, data := range [][]byte{encodePickle(stuck), encodeJSON(stuck), append([]byte("\uFEFF\n"), encodeJSON(stuck)...)} {
		out, err := decodeAt(t, data, time.Hour)
		require.NoError(t, err)
		assert.Equal(t, []int{3, 6}, []int{out.Origin.Rank, out.Origin.World})
		require.Len(t, out.Dump.Pending, 2)
		assert.Equal(t, &profile.Dump{
			Time: issuedAt, Written: issuedAt + int64(time.Hour),
			Groups: []profile.DumpGroup{
				{Name: "0", Size: 6, Issued: 4, Finished: 4},
				{Name: "7", First: 1, Size: 3, Issued: 12, Finished: 9, Purpose: "tp", Members: profile.RankRuns{{1, 2, 3}}},
			},
			Pending: []profile.PendingOp{
				{Group: 1, Op: profile.Broadcast, Peer: profile.Unknown, Seq: 10, NextMutual: 12, Started: true, Shape: dumpOf(t, stuck).Pending[0].Shape},
				{Group: 1, Op: profile.Recv, Peer: 5},
			},
		}, out.Dump)

		encoded, err := cbor.Marshal(out.Dump)
		require.NoError(t, err)
		var again *profile.Dump
		require.NoError(t, cbor.Unmarshal(encoded, &again))
		assert.Equal(t, out.Dump, again)
		assert.Less(t, len(encoded), 160)
	}
}

func TestDecode_MapsCountersWithoutEntries(t *testing.T) {
	assert.Equal(t, profile.DumpGroup{Name: "7", First: 1, Size: 3, Issued: 12, Finished: 9}, dumpOf(t, newDump()).Groups[1])
}

func TestDecode_RetiredAndCoalescedEntriesAreNotPending(t *testing.T) {
	gloo := newEntry("gloo:all_reduce", 1, 0, "scheduled")
	gloo["retired"] = true
	assert.Empty(t, dumpOf(t, newDump(gloo, newEntry("nccl:send 1->0", 1, 5, "scheduled"), newEntry("nccl:coalesced", 1, 5, "completed"))).Pending)
}

func TestDecode_RetiredNCCLEntryHasTimedOut(t *testing.T) {
	timedOut := newEntry("nccl:all_reduce", 10, 0, "scheduled")
	timedOut["retired"] = true
	out, err := decodeAt(t, encodePickle(newDump(timedOut)), time.Second)
	require.NoError(t, err)
	require.Len(t, out.Dump.Pending, 1)
	assert.EqualValues(t, 10, out.Dump.Pending[0].Seq)
	assert.False(t, out.Dump.Running)

	assert.Empty(t, dumpOf(t, newDump(timedOut, newEntry("nccl:all_reduce", 11, 0, "completed"))).Pending)
}

func TestDecode_ShapeDistinguishesInputs(t *testing.T) {
	shape := func(name string, size int) uint64 {
		e := newEntry(name, 10, 0, "scheduled")
		e["input_sizes"] = []any{[]any{size}}
		return dumpOf(t, newDump(e)).Pending[0].Shape
	}
	assert.NotEqual(t, shape("nccl:all_reduce", 8), shape("nccl:all_reduce", 9))
	assert.Equal(t, shape("nccl:all_to_all", 8), shape("nccl:all_to_all", 9))
}

func TestDecode_MarksRunningDump(t *testing.T) {
	out, err := decodeAt(t, encodePickle(stuck), time.Second)
	require.NoError(t, err)
	assert.True(t, out.Dump.Running)
}

func TestDecode_TruncatedDumpIsIncomplete(t *testing.T) {
	for _, data := range [][]byte{encodePickle(stuck), encodeJSON(stuck)} {
		for n := range data {
			_, err := readRecording(bytes.NewReader(data[:n]))
			require.ErrorIs(t, err, profile.ErrIncomplete, "cut at %d", n)
		}
	}
}

func TestDecode_OtherFilesAreFormatMismatch(t *testing.T) {
	for _, data := range []string{
		"PK\x03\x04", "some text\n", `{"distributedInfo": {"pg_config": []}, "traceEvents": []}`, string(encodePickle(dict{"weights": []any{1}})),
		"\x80\x02ccollections\nOrderedDict\n)R.", `{"a": ` + strings.Repeat("[", 1000),
	} {
		_, err := readRecording(strings.NewReader(data))
		assert.ErrorIs(t, err, profile.ErrFormatMismatch, data)
	}
}

func TestDecode_ReportsCorruptDump(t *testing.T) {
	head := string(pickleValue([]byte{opProto, 2, opEmptyDict, opMark}, "pg_config"))
	for data, expected := range map[string]string{
		head + "ccollections\nOrderedDict\n)Ru.":       "byte 18: opcode 0x63 is not plain data",
		head + "h\x09u.":                               "stack underflow",
		head + "X\xff\xff\xff\x7f":                     "over 4 MiB",
		head + strings.Repeat("(", 100):                "nested over",
		head + strings.Repeat("N", maxValues):          "values",
		`{"pg_config": {} "x": 1}` + "\n":              "invalid character",
		`{"pg_config": {}, "entries": [7]}`:            "no profiling_name",
		`{"pg_config": "` + strings.Repeat("x", 5<<20): "over 4 MiB",
	} {
		_, err := readRecording(strings.NewReader(data))
		assert.ErrorContains(t, err, expected)
	}
}

func TestDecode_RecognisesLongJSONRing(t *testing.T) {
	_, err := readRecording(bytes.NewReader(encodeJSON(newDump(slices.Repeat([]any{newEntry("nccl:all_reduce", 9, 0, "completed")}, 5000)...))))
	assert.NoError(t, err)
}

func TestDecode_StacksAreExcludedFromValueLimit(t *testing.T) {
	deep := newEntry("nccl:all_reduce", 9, 0, "completed")
	deep["frames"] = make([]any, maxValues/100)
	_, err := readRecording(bytes.NewReader(encodePickle(newDump(slices.Repeat([]any{deep}, 101)...))))
	assert.NoError(t, err)
}

func TestMatchPath(t *testing.T) {
	const no = -1
	for path, expected := range map[string]int{
		"j/nccl_trace_rank_12": 12, "j/comm_lib_trace_rank_0": 0, "j/_dump_7": 7, "j/comm_trace/rank_3": 3, "j/fr_2": 2, "j/trace_5": 5,
		"j/flight_recorder/job-4": 4, "j/_dump_7.json": 7, "j/nccl_trace_rank_1.json": 1, "j/fr_dump_9.pkl": 9,
		"j/shard_00012": no, "j/core.1234": no, "j/nccl.log.1": no, "j/rank_3.json": no, "j/rank0_trace.json": no, "j/optim_rank_0.pkl": no,
		"j/events.out.tfevents.17.node1.99.0": no, "j/nccl_trace_rank_": no, "j/_dump_20260301100000": no,
	} {
		actual, ok := matchPath(path)
		if !ok {
			actual.Rank = no
		}
		assert.Equal(t, expected, actual.Rank, path)
	}
}

func TestDecode_Corpus(t *testing.T) {
	for _, set := range []string{"gpu_error_1st", "lock_gil_1st"} {
		for rank := range 16 {
			out := profile.NewStream()
			path := corpustest.Path(t, fmt.Sprintf("flight-recorder/%s/_dump_%d", set, rank))
			require.NoError(t, Format.DecodeFiles(t.Context(), os.Open, []string{path}, out))
			assert.Equal(t, []int{rank, 16}, []int{out.Origin.Rank, out.Origin.World})
			assert.Equal(t, set == "lock_gil_1st" && (rank == 9 || rank == 14), len(out.Dump.Pending) == 0)
		}
	}
}

func FuzzRead(f *testing.F) {
	f.Add(encodePickle(stuck))
	f.Add(encodeJSON(stuck))
	f.Fuzz(func(t *testing.T, data []byte) {
		if raw, err := readRecording(bytes.NewReader(data)); err == nil {
			dump, _ := raw.summarize(3, time.Time{})
			for _, op := range dump.Pending {
				assert.Less(t, op.Group, len(dump.Groups))
			}
		}
	})
}

func BenchmarkRead(b *testing.B) {
	ring := newDump(slices.Repeat([]any{newEntry("nccl:all_reduce", 9, 0, "completed")}, 2000)...)
	for name, data := range map[string][]byte{"pickle": encodePickle(ring), "json": encodeJSON(ring)} {
		b.Run(name, func(b *testing.B) {
			b.SetBytes(int64(len(data)))
			for b.Loop() {
				raw, err := readRecording(bytes.NewReader(data))
				require.NoError(b, err)
				raw.summarize(3, time.Time{})
			}
		})
	}
}
