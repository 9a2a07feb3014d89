package scalars

import (
	"encoding/binary"
	"fmt"
	"math"
	"path/filepath"
	"strings"

	"google.golang.org/protobuf/encoding/protowire"

	"monitord/internal/codec"
	"monitord/internal/profile"
	"monitord/internal/profile/internal/logstep"
)

// Field numbers in TensorFlow's event.proto, summary.proto and tensor.proto.
const (
	eventWallTime = 1
	eventStep     = 2
	eventSummary  = 5

	summaryValue = 1

	valueTag    = 1
	valueSimple = 2
	valueTensor = 8

	tensorType    = 1
	tensorContent = 4
	tensorFloats  = 5
	tensorDoubles = 6
)

// Values of TensorFlow's DataType.
const (
	floatType  = 1
	doubleType = 2
)

// trainerEndTag is the scalar that transformers' Trainer writes when training ends.
const trainerEndTag = "train/train_runtime"

// NewEventFileFormat returns the format of TensorBoard event files. lossTag names the training loss, or is empty.
func NewEventFileFormat(lossTag string) profile.Format {
	return profile.Format{
		Name: "TensorBoard event files (events.out.tfevents.*)", MatchPath: matchEventFilePath, Frame: frameRecords,
		NewLineDecoder: func(out *profile.Stream) profile.LineDecoder {
			return &eventDecoder{series: newSeries(out, profile.EventFile, lossTag)}
		},
	}
}

func matchEventFilePath(path string) (profile.PathMatch, bool) {
	name := filepath.Base(path)
	if !strings.HasPrefix(name, "events.out.tfevents.") || strings.HasSuffix(name, ".profile-empty") {
		return profile.PathMatch{}, false
	}
	// Keras and add_scalars write the evaluation loss under the training loss's tag, in a directory of its own.
	directory := strings.ToLower(filepath.Base(filepath.Dir(path)))
	if lastWord := directory[strings.LastIndexByte(directory, '_')+1:]; logstep.IsEvaluation(lastWord) &&
		(strings.Contains(directory, "loss") || directory == "validation" || directory == "eval" || directory == "val") {
		return profile.PathMatch{}, false
	}
	return profile.PathMatch{Feed: profile.TrainingLog, Unit: path, Rank: profile.Unknown}, true
}

// eventDecoder reads one event file.
type eventDecoder struct {
	series
	path string
}

// Decode implements profile.LineDecoder, for the records that frameRecords delimits.
func (d *eventDecoder) Decode(path string, _ int64, data []byte) error {
	d.path = path
	for len(data) > 0 {
		size, valid := 0, false
		if len(data) >= headerSize {
			size, valid = parseHeader(data)
		}
		if valid && size <= len(data) {
			payload := data[headerSize : size-checksumSize]
			if computeChecksum(payload) == binary.LittleEndian.Uint32(data[size-checksumSize:]) {
				if !d.readEvent(payload) {
					d.reportDamage("is not a valid event")
				}
				data = data[size:]
				continue
			}
		}
		d.reportDamage("fails its checksum")
		// A truncated record overlaps the next one, so its length cannot be trusted either.
		next := findHeader(data, 1)
		if next < 0 {
			break
		}
		data = data[next:]
	}
	d.flush()
	return nil
}

func (d *eventDecoder) reportDamage(description string) {
	d.out.Problemf(d.path, "a record after step %d %s; skipped", d.state.Pending.Step, description)
}

// wireField is one field of a protobuf message. A scalar is in number, and a length-delimited value in bytes.
type wireField struct {
	id     protowire.Number
	kind   protowire.Type
	number uint64
	bytes  []byte
}

// consume reads the first field of message, and returns the rest.
func (f *wireField) consume(message []byte) (rest []byte, ok bool) {
	var length int
	if f.id, f.kind, length = protowire.ConsumeTag(message); length < 0 {
		return nil, false
	}
	message, f.bytes, f.number = message[length:], nil, 0
	switch f.kind {
	case protowire.VarintType:
		f.number, length = protowire.ConsumeVarint(message)
	case protowire.Fixed64Type:
		f.number, length = protowire.ConsumeFixed64(message)
	case protowire.Fixed32Type:
		var value uint32
		value, length = protowire.ConsumeFixed32(message)
		f.number = uint64(value)
	case protowire.BytesType:
		f.bytes, length = protowire.ConsumeBytes(message)
	default:
		return nil, false // These messages have no groups.
	}
	if length < 0 {
		return nil, false
	}
	return message[length:], true
}

// readEvent reads an Event message, and reports whether it is well formed.
func (d *eventDecoder) readEvent(message []byte) bool {
	var (
		field           wireField
		step, timestamp int64
		summary         []byte
		ok              = true
	)
	for ok && len(message) > 0 {
		message, ok = field.consume(message)
		switch field.id {
		case eventWallTime:
			if seconds := math.Float64frombits(field.number); seconds > 0 && seconds < math.MaxInt64/1e9 {
				timestamp = int64(seconds*1e6) * 1e3
			}
		case eventStep:
			step = int64(field.number)
		case eventSummary:
			summary = field.bytes
		}
	}
	if ok && summary == nil && !d.state.HasSteps && d.state.StartTime == 0 {
		d.state.StartTime = timestamp // The file's first record holds its version and its creation time.
	}
	for ok && len(summary) > 0 && step >= 0 {
		summary, ok = field.consume(summary)
		if ok && field.id == summaryValue {
			ok = d.readValue(field.bytes, step, timestamp)
		}
	}
	return ok
}

// readValue reads a Summary.Value message, and reports whether it is well formed.
func (d *eventDecoder) readValue(message []byte, step, timestamp int64) bool {
	var (
		field    wireField
		tag      []byte
		value    float64
		isScalar bool
	)
	for len(message) > 0 {
		var ok bool
		if message, ok = field.consume(message); !ok {
			return false
		}
		switch field.id {
		case valueTag:
			tag = field.bytes
		case valueSimple:
			value, isScalar = float64(math.Float32frombits(uint32(field.number))), true
		case valueTensor:
			value, isScalar = parseScalarTensor(field.bytes)
		}
	}
	if metric, isUsed := d.metrics.Classify(tag); isUsed && isScalar {
		if metric.Field == logstep.Loss && d.state.LossName == "" && d.state.StartTime != 0 {
			d.out.AddEvent(profile.LogEvent{
				Kind: profile.ProcessStarted, Time: d.state.StartTime, Path: d.path, FromTraining: true, Source: profile.EventFile,
			})
		}
		d.add(tag, metric, step, timestamp, value)
	} else if string(tag) == trainerEndTag {
		d.flush()
		d.out.AddEvent(profile.LogEvent{
			Kind: profile.JobEnded, End: profile.EndFinished, Reason: "finished",
			Time: timestamp, After: d.state.Pending.Step, Path: d.path, FromTraining: true, Source: profile.EventFile,
		})
	}
	return true
}

// parseScalarTensor returns the value of a TensorProto that holds one float or double.
func parseScalarTensor(message []byte) (value float64, isScalar bool) {
	var (
		field    wireField
		dataType uint64
		// content is the little-endian value, from tensor_content or from a packed or unpacked repeated field.
		content []byte
		buffer  [8]byte
	)
	for len(message) > 0 {
		var ok bool
		if message, ok = field.consume(message); !ok {
			return 0, false
		}
		switch {
		case field.id == tensorType:
			dataType = field.number
		case field.id != tensorContent && field.id != tensorFloats && field.id != tensorDoubles:
		case field.kind == protowire.Fixed32Type:
			content = binary.LittleEndian.AppendUint32(buffer[:0], uint32(field.number))
		case field.kind == protowire.Fixed64Type:
			content = binary.LittleEndian.AppendUint64(buffer[:0], field.number)
		default:
			content = field.bytes
		}
	}
	switch {
	case dataType == floatType && len(content) == 4:
		return float64(math.Float32frombits(binary.LittleEndian.Uint32(content))), true
	case dataType == doubleType && len(content) == 8:
		return math.Float64frombits(binary.LittleEndian.Uint64(content)), true
	}
	return 0, false
}

// Save implements profile.Resumable.
func (d *eventDecoder) Save() []byte {
	saved, _ := codec.Marshal(&d.state) // The state has no type that can fail to encode.
	return saved
}

// Resume implements profile.Resumable.
func (d *eventDecoder) Resume(saved []byte) error {
	if err := codec.Unmarshal(saved, &d.state); err != nil {
		return fmt.Errorf("state of an event file: %w", err)
	}
	return nil
}
