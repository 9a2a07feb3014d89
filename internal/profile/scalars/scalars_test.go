package scalars

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/encoding/protowire"
	"pgregory.net/rapid"

	"monitord/internal/profile"
)

func appendMessage(output []byte, id protowire.Number, message []byte) []byte {
	return protowire.AppendBytes(protowire.AppendTag(output, id, protowire.BytesType), message)
}

func encodeRecord(payload []byte) []byte {
	record := binary.LittleEndian.AppendUint64(nil, uint64(len(payload)))
	record = append(binary.LittleEndian.AppendUint32(record, computeChecksum(record)), payload...)
	return binary.LittleEndian.AppendUint32(record, computeChecksum(payload))
}

// encodeScalar returns the record of a simple_value, written at 1000.5 + step seconds.
func encodeScalar(step int64, tag string, value float32) []byte {
	summary := protowire.AppendTag(appendMessage(nil, valueTag, []byte(tag)), valueSimple, protowire.Fixed32Type)
	summary = protowire.AppendFixed32(summary, math.Float32bits(value))
	event := protowire.AppendTag(nil, eventWallTime, protowire.Fixed64Type)
	event = protowire.AppendFixed64(event, math.Float64bits(1000.5+float64(step)))
	event = protowire.AppendVarint(protowire.AppendTag(event, eventStep, protowire.VarintType), uint64(step))
	return encodeRecord(appendMessage(event, eventSummary, appendMessage(nil, summaryValue, summary)))
}

// decodeFile feeds data to format as it grows to each size in sizes and then to its
// end, with a new decoder that resumes the previous one's state each time.
func decodeFile(t require.TestingT, format profile.Format, data []byte, sizes ...int) *profile.Stream {
	out := profile.NewStream()
	saved := format.NewLineDecoder(out).(profile.Resumable).Save()
	offset := 0
	for _, size := range append(sizes, len(data)) {
		decoder := format.NewLineDecoder(out)
		require.NoError(t, decoder.(profile.Resumable).Resume(saved))
		length := format.Frame(data[offset:size], size == len(data))
		require.NoError(t, decoder.Decode("events", 1, data[offset:offset+length]))
		offset, saved = offset+length, decoder.(profile.Resumable).Save()
	}
	return out
}

// formatLosses prints "step:loss" for the last report of each step.
func formatLosses(steps []profile.LogStep) string {
	var texts []string
	for i, step := range steps {
		if i+1 == len(steps) || steps[i+1].Step != step.Step {
			texts = append(texts, fmt.Sprintf("%d:%.4g", step.Step, *step.Loss))
		}
	}
	return strings.Join(texts, " ")
}

// testdata/events.out.tfevents was written by PyTorch's SummaryWriter. Steps 1 and 2 are simple values,
// 3 is a float tensor and 4 a double tensor. It also has a histogram, a text and an evaluation loss.
func TestEventFile_RealFileAtAnySplit(t *testing.T) {
	data, err := os.ReadFile("testdata/events.out.tfevents")
	require.NoError(t, err)
	rapid.Check(t, func(r *rapid.T) {
		sizes := rapid.SliceOfN(rapid.IntRange(0, len(data)-1), 0, 5).Draw(r, "sizes")
		slices.Sort(sizes)
		out := decodeFile(r, NewEventFileFormat(""), data, sizes...)
		require.Equal(r, "1:4.5 2:3.5 3:2.5 4:1.5", formatLosses(out.Logged))
		last := out.Logged[len(out.Logged)-1]
		assert.Equal(r, []any{0.25, int64(1700000008e9 + 5e8), profile.EventFile}, []any{*last.GradNorm, last.Time, last.Source})
		assert.Empty(r, out.TakeProblems())
	})
}

func TestEventFile_DamageCostsOneRecord(t *testing.T) {
	first, second, third := encodeScalar(1, "loss", 1), encodeScalar(2, "loss", 2), encodeScalar(3, "loss", 3)
	variants := [][]byte{second[:len(second)-7], make([]byte, 100), encodeRecord([]byte{0xff})}
	for index := range second {
		damaged := bytes.Clone(second)
		damaged[index] ^= 0x10
		variants = append(variants, damaged)
	}
	for _, damaged := range variants {
		out := decodeFile(t, NewEventFileFormat(""), slices.Concat(first, damaged, third, third))
		assert.Equal(t, "1:1 3:3", formatLosses(out.Logged))
		assert.Len(t, out.TakeProblems(), 1)
	}
}

func TestEventFile_PartialAndOversizedRecords(t *testing.T) {
	record := encodeScalar(1, "loss", 1)
	out := decodeFile(t, NewEventFileFormat(""), slices.Concat(record, record[:20]))
	assert.Equal(t, "1:1", formatLosses(out.Logged))
	assert.Empty(t, out.TakeProblems())

	image := encodeRecord(make([]byte, 2*profile.MaxLine))
	assert.Equal(t, len(image), frameRecords(image[:100], false))
	assert.Positive(t, frameRecords(make([]byte, profile.MaxLine+1), false))
}

func TestEventFile_ChoosesTrainingLoss(t *testing.T) {
	for expected, others := range map[string][]string{
		"train/loss":                   {"eval/loss", "train/aux_loss"},
		"Loss/train":                   {"Loss/val", "Loss/test"},
		"train_loss_step":              {"train_loss_epoch", "val_loss"},
		"lm loss":                      {"lm loss vs samples", "loss-scale", "lm loss validation", "mtp_1 loss"},
		"reduced_train_loss":           {"Train/Samples/train_loss"},
		"loss_metrics/global_avg_loss": {"loss_metrics/global_max_loss"},
		"actor/pg_loss":                {"critic/vf_loss", "actor/kl_loss"},
		"recon_loss":                   {"best_loss"},
	} {
		var data []byte
		for step := range int64(2) {
			for _, tag := range others {
				data = append(data, encodeScalar(step+1, tag, 9)...)
			}
			data = append(data, encodeScalar(step+1, expected, 2)...)
		}
		assert.Equal(t, "1:2 2:2", formatLosses(decodeFile(t, NewEventFileFormat(""), data).Logged), expected)
		assert.Equal(t, "1:9 2:9", formatLosses(decodeFile(t, NewEventFileFormat(others[0]), data).Logged), others[0])
	}
}

func TestEventFile_SampleAxis(t *testing.T) {
	const tag = "Train/Samples/train_loss"
	data := slices.Concat(encodeScalar(64, tag, 3), encodeScalar(128, tag, 2))
	assert.Equal(t, "1:3 2:2", formatLosses(decodeFile(t, NewEventFileFormat(""), data).Logged))
}

func TestMatchEventFilePath(t *testing.T) {
	for path, expected := range map[string]bool{
		"run/events.out.tfevents.1.host": true, "test/events.out.tfevents.1.host": true, "run/events.json": false,
		"run/validation/events.out.tfevents.1.v2": false, "run/Loss_val/events.out.tfevents.1.host": false,
	} {
		_, actual := matchEventFilePath(path)
		assert.Equal(t, expected, actual, path)
	}
}

func TestTable_Decode(t *testing.T) {
	for name, c := range map[string]struct {
		// files holds the successive contents of the file.
		files        []string
		expected     string
		problemCount int
	}{
		"Lightning":   {[]string{"epoch,step,train_loss,val_loss\r\n0,0,2.5,\r\n0,1,nan,\r\n0,1,,9\r\n"}, "0:2.5 1:NaN", 0},
		"spreadsheet": {[]string{"\ufeffRun 7\n\"Step\";\"Loss\"\n0;\uff12,5\n;\n1;\"1,5\"\n"}, "0:2.5 1:1.5", 0},
		"damaged row": {[]string{"step,loss\n0,2.5\nx,1\n2,oops\n3,1,5\n4,1\n"}, "0:2.5 4:1", 3},
		"rewritten with a new column": {
			[]string{"step,loss\n0,2.5\n1,2\n", "acc,step,loss\n,0,2.5\n,1,2\n1,2,1.5\n"}, "0:2.5 1:2 2:1.5", 0,
		},
	} {
		out := profile.NewStream()
		format := NewTableFormat("")
		saved := format.NewLineDecoder(out).(profile.Resumable).Save()
		for _, text := range c.files {
			decoder := format.NewLineDecoder(out)
			require.NoError(t, decoder.(profile.Resumable).Resume(saved))
			require.NoError(t, decoder.Decode("metrics.csv", 1, []byte(text)))
			saved = decoder.(profile.Resumable).Save()
		}
		assert.Equal(t, c.expected, formatLosses(out.Logged), name)
		assert.Len(t, out.TakeProblems(), c.problemCount, name)
	}
	err := NewTableFormat("").NewLineDecoder(profile.NewStream()).Decode("metrics.csv", 1, []byte(strings.Repeat("a,b\n", 20)))
	assert.ErrorIs(t, err, profile.ErrFormatMismatch)
}

func FuzzEventFile(f *testing.F) {
	record := encodeScalar(1, "loss", 1)
	f.Add(record[headerSize : len(record)-checksumSize])
	f.Fuzz(func(t *testing.T, payload []byte) {
		for _, step := range decodeFile(t, NewEventFileFormat(""), slices.Concat(encodeRecord(payload), payload)).Logged {
			assert.GreaterOrEqual(t, min(step.Step, step.Time, int64(step.StepTime)), int64(0))
		}
	})
}

func BenchmarkEventFile(b *testing.B) {
	const stepCount = 2000
	tags := []string{"train/loss", "train/grad_norm", "train/learning_rate", "train/epoch"}
	var data []byte
	for step := range int64(stepCount) {
		for _, tag := range tags {
			data = append(data, encodeScalar(step, tag, 1)...)
		}
	}
	out := profile.NewStream()
	decoder := NewEventFileFormat("").NewLineDecoder(out)
	for b.Loop() {
		require.NoError(b, decoder.Decode("events", 1, data[:frameRecords(data, false)]))
		out.Logged = out.Logged[:0]
	}
	b.ReportMetric(float64(b.N*stepCount*len(tags))/b.Elapsed().Seconds(), "scalars/s")
}
