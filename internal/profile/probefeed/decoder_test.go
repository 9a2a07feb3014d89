package probefeed

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/model"
	"monitord/internal/profile"
)

const (
	headerLine = `{"kind":"header","version":1,"rank":3,"world_size":16,"host":"node1","pid":41,"start_ns":5,"stage":1,` +
		`"scheduler_id":"77","device":{"type":"cuda","index":2,"uuid":"GPU-a","pci_address":"0000:b3:00.0"},"later_key":1}` + "\n"
	stepLine = `{"kind":"step","step":7,"start_ns":9,"duration_ns":1000,"phases":{"dataloader":{"host_ns":100},` +
		`"forward":{"host_ns":500,"wait_ns":200,"gc_ns":50,"run_queue_ns":30},"backward":{"host_ns":300,"wait_ns":100},` +
		`"checkpoint":{"host_ns":60,"wait_ns":40},"probe":{"host_ns":30},"other":{"host_ns":10}}}` + "\n"
)

func decodeLines(t testing.TB, lines string) *decoder {
	t.Helper()
	d := &decoder{out: profile.NewStream()}
	require.NoError(t, d.Decode("file", 1, []byte(lines)))
	return d
}

func TestFormat_GroupsRotatedFilesByProcess(t *testing.T) {
	first, ok := Format.MatchPath("/job/monitord-probe/rank3.node-1.41-1700000000.000000.jsonl")
	require.True(t, ok)
	assert.Equal(t, profile.PathMatch{Feed: Feed, Unit: "/job/monitord-probe/rank3.node-1.41-1700000000", Rank: 3, PID: 41}, first)
	second, _ := Format.MatchPath("/job/monitord-probe/rank3.node-1.41-1700000000.000001.jsonl")
	assert.Equal(t, first, second)
	_, ok = Format.MatchPath("/job/rank3.jsonl")
	assert.False(t, ok)
}

func TestDecode_SeparatesWaitingFromSelfTime(t *testing.T) {
	d := decodeLines(t, headerLine+stepLine)
	assert.Equal(t, profile.Origin{
		Rank: 3, World: 16, Host: "node1", PID: 41, Device: 2, Stage: 1,
		DeviceUUID: "GPU-a", PCIAddress: "0000:b3:00.0", SchedulerID: "77",
	}, d.out.Origin)
	require.Len(t, d.summaries, 1)
	summary := d.summaries[0]
	assert.EqualValues(t, 200+30+100+30, summary.Comm)
	assert.EqualValues(t, 220+200, summary.Compute)
	assert.Equal(t, summary.Duration, summary.SelfTime()+summary.Comm)
	for cause, expected := range map[string]time.Duration{"dataloader": 100, "gc": 50, "checkpoint": 60, "pause": 10} {
		assert.Equal(t, expected, model.TimeOf(summary.IdleIn, cause), cause)
	}
}

func TestDecode_UsesDeviceTimesWhereRecorded(t *testing.T) {
	d := decodeLines(t, headerLine+`{"kind":"step","step":1,"start_ns":9,"duration_ns":1000,"profiled":true,"phases":{`+
		`"dataloader":{"host_ns":400,"device_ns":0},`+
		`"backward":{"host_ns":100,"gc_ns":90,"device_ns":1000,"device_wait_ns":300,"device_busy_ns":680}}}`+"\n")
	summary := d.summaries[0]
	assert.True(t, summary.Capabilities.Has(model.HasDevice))
	assert.EqualValues(t, 700, summary.SelfTime())
	assert.Equal(t, []model.NameTime{{Name: "gc", Count: 1, Time: 20}}, summary.IdleIn, "queued work hides the loader")
	assert.True(t, summary.Partial, "only 8 of the 16 ranks may be profiled")
}

func TestDecode_SkipsOnlyTheBadLine(t *testing.T) {
	for line, expected := range map[string]string{
		`{"kind":"step","step":1,"sta`:                           "line 2: not a record of the probe; skipped",
		`{"kind":"step","step":1,"start_ns":9,"duration_ns":-1}`: "line 2: a step with a negative or impossible time; skipped",
		`{"kind":"header","version":1,"rank":2,"world_size":2}`:  "line 2: rank 2 in a world of size 2; skipped",

		`{"kind":"step","start_ns":9,"duration_ns":1,"phases":{"forward":{"host_ns":2000000}}}`: "impossible time",
		`{"kind":"stall","flight_recorder":"AAAA"}`:                                             "the Flight Recorder dump",
	} {
		d := decodeLines(t, headerLine+line+"\n"+`{"kind":"later"}`+"\r\n\n"+stepLine)
		problems := d.out.TakeProblems()
		require.Len(t, problems, 1, line)
		assert.Contains(t, problems[0].Message, expected)
		assert.Len(t, d.summaries, 1)
	}
}

func TestDecode_RejectsAnotherVersionOnce(t *testing.T) {
	d := decodeLines(t, `{"kind":"header","version":2}`+"\n"+stepLine+stepLine)
	assert.Empty(t, d.summaries)
	assert.Equal(t, []profile.InputError{
		{Path: "file", Message: "line 1: format version 2, but this monitord reads version 1; skipped"},
	}, d.out.TakeProblems())
}

func TestDecode_ResumesWithoutTheHeader(t *testing.T) {
	first, second := decodeLines(t, headerLine), decodeLines(t, "")
	require.NoError(t, second.Resume(first.Save()))
	require.NoError(t, second.Decode("file", 2, []byte(stepLine)))
	assert.Equal(t, first.out.Origin, second.out.Origin)
	assert.Len(t, second.summaries, 1)
}

func TestDecode_ClassifiesExits(t *testing.T) {
	type outcome struct {
		end       profile.EndCause
		cause     profile.FailureCause
		secondary bool
	}
	for keys, expected := range map[string]outcome{
		`"code":0`:       {end: profile.EndFinished},
		`"orderly":true`: {end: profile.EndFinished},
		`"code":3`:       {cause: profile.CauseException},
		`"code":143`:     {cause: profile.CauseSignal, secondary: true},
		`"signal":15`:    {cause: profile.CauseSignal, secondary: true},
		`"signal":9`:     {cause: profile.CauseSignal},

		`"exception":{"type":"KeyboardInterrupt"}`:                                           {end: profile.EndCancelled},
		`"exception":{"type":"RuntimeError","phrases":["uncorrectable ECC error"]}`:          {cause: profile.CauseHardware},
		`"exception":{"type":"RuntimeError","phrases":["Connection reset by peer"]}`:         {cause: profile.CauseException, secondary: true},
		`"exception":{"type":"ConnectionResetError","phrases":["Connection reset by peer"]}`: {cause: profile.CauseException},
		`"exception":{"type":"RuntimeError","phrases":["ms for recv operation"]}`:            {cause: profile.CauseTimeout, secondary: true},
	} {
		out := decodeLines(t, headerLine+`{"kind":"exit","time_ns":9,`+keys+"}\n").out
		event := out.LogEvents[len(out.LogEvents)-1]
		actual := outcome{end: event.End}
		if event.Failure != nil {
			actual.cause, actual.secondary = event.Failure.Cause, event.Failure.Secondary
		}
		assert.Equal(t, expected, actual, keys)
		assert.True(t, out.Finished)
	}
}

func TestClassifyActivity_UsesOnlyFramesBelowTheTrainingLoop(t *testing.T) {
	for _, test := range []struct {
		function, file string
		expected       profile.StallActivity
	}{
		{"read_shard", "data.py", profile.Training},
		{"retrieval_batch", "data.py", profile.Training},
		{"save_checkpoint", "train.py", profile.Checkpointing},
		{"write_ckpt", "train.py", profile.Checkpointing},
		{"checkpoint", "/lib/torch/utils/checkpoint.py", profile.Training},
		{"_maybe_log_save_evaluate", "/lib/transformers/trainer.py", profile.Training},
		{"run_validation", "train.py", profile.Evaluating},
		{"codegen", "/lib/torch/_inductor/compile_fx.py", profile.Compiling},
	} {
		stack := []profile.StackFrame{{Function: test.function, File: test.file}, {Function: "train_and_evaluate"}}
		assert.Equal(t, test.expected, classifyActivity(&Record{Stack: stack, InnerFrames: 1}), test.function)
	}
}

func BenchmarkDecode(b *testing.B) {
	d, line := decodeLines(b, headerLine), []byte(stepLine)
	b.SetBytes(int64(len(line)))
	for b.Loop() {
		_ = d.Decode("file", 2, line)
		d.TakeSummaries()
	}
}
