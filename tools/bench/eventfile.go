package main

import (
	"encoding/binary"
	"hash/crc32"
	"math"
	"math/bits"
	"math/rand/v2"
	"path/filepath"

	"google.golang.org/protobuf/encoding/protowire"

	"monitord/internal/sim"
)

// scalarTags are the scalars that transformers' Trainer logs for each step, and one that monitord ignores.
var scalarTags = []string{"train/loss", "train/grad_norm", "train/learning_rate", "train/epoch", "train/num_tokens"}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// writeEventFile writes a TensorBoard event file with one record per scalar, and one step a second.
func writeEventFile(dir string, seed uint64, stepCount int) error {
	random := rand.New(rand.NewPCG(seed, 0))
	var data []byte
	for step := 1; step <= stepCount; step++ {
		loss := (2 + 9/math.Sqrt(1+float64(step)/20)) * (1 + 0.01*random.Float64())
		for i, value := range []float64{loss, loss / 4, 3e-4, float64(step) / float64(stepCount), 4096 * float64(step)} {
			data = appendRecord(data, encodeScalarEvent(step, scalarTags[i], value))
		}
	}
	return sim.AppendFile(filepath.Join(dir, "events.out.tfevents.1772442000.node000.52000.0"), data)
}

// encodeScalarEvent returns Event{wall_time, step, summary{value{tag, simple_value}}}.
func encodeScalarEvent(step int, tag string, value float64) []byte {
	appendBytes := func(output []byte, field protowire.Number, content []byte) []byte {
		return protowire.AppendBytes(protowire.AppendTag(output, field, protowire.BytesType), content)
	}
	scalar := protowire.AppendTag(appendBytes(nil, 1, []byte(tag)), 2, protowire.Fixed32Type)
	scalar = protowire.AppendFixed32(scalar, math.Float32bits(float32(value)))
	event := protowire.AppendFixed64(protowire.AppendTag(nil, 1, protowire.Fixed64Type), math.Float64bits(1772442000+float64(step)))
	event = protowire.AppendVarint(protowire.AppendTag(event, 2, protowire.VarintType), uint64(step))
	return appendBytes(event, 5, appendBytes(nil, 1, scalar))
}

// appendRecord appends a TFRecord: the length and the payload, each followed by its masked CRC-32C.
func appendRecord(output, payload []byte) []byte {
	for _, part := range [][]byte{binary.LittleEndian.AppendUint64(nil, uint64(len(payload))), payload} {
		checksum := bits.RotateLeft32(crc32.Checksum(part, castagnoli), -15) + 0xa282ead8
		output = binary.LittleEndian.AppendUint32(append(output, part...), checksum)
	}
	return output
}
