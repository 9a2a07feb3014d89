package relay

import (
	"errors"
	"fmt"
	"hash/crc32"
	"strconv"
	"sync"

	"github.com/fxamacker/cbor/v2"
	"github.com/klauspost/compress/zstd"

	"monitord/internal/codec"
)

const (
	// version is the first byte of an envelope. The rest is an Envelope as CBOR
	// in a Zstandard frame. Fields may be added without raising it.
	version = 1

	// partitionCount is the number of subjects. It is part of the wire format.
	partitionCount = 64
	subjectPrefix  = "monitord."
	streamName     = "MONITORD"

	// targetEnvelopeBytes bounds the messages of an envelope, to stay under the default NATS limit of
	// 1 MiB. A larger message gets an envelope of its own.
	targetEnvelopeBytes = 512 << 10
	maxMessages         = 1 << 16
	// maxPayload is the embedded server's limit, and maxDecoded that after decompression.
	maxPayload = 8 << 20
	maxDecoded = 32 << 20
)

// Envelope is a batch of one node's messages about one job.
type Envelope struct {
	Node string `cbor:"Node"`
	// Job is empty for data about the node itself.
	Job      string   `cbor:"Job"`
	Messages [][]byte `cbor:"Messages"`
	// Health is the node's encoded heartbeat.
	Health []byte `cbor:"Health,omitempty"`

	// Sender is random for each start of a node, so that neither a lost nor a copied state directory
	// can reuse a sequence number. Seq numbers its envelopes within one partition, from 1.
	Sender uint64 `cbor:"Sender"`
	Seq    uint64 `cbor:"Seq"`
}

func partitionOf(job string) int { return int(crc32.ChecksumIEEE([]byte(job)) % partitionCount) }

func subjectOf(partition int) string { return subjectPrefix + strconv.Itoa(partition) }

// The options are constant and valid, so no constructor fails.
var (
	decoder, _ = cbor.DecOptions{UTF8: cbor.UTF8DecodeInvalid, MaxArrayElements: maxMessages}.DecMode()

	compressor = sync.OnceValue(func() *zstd.Encoder {
		encoder, _ := zstd.NewWriter(nil,
			zstd.WithEncoderConcurrency(1), zstd.WithWindowSize(targetEnvelopeBytes), zstd.WithLowerEncoderMem(true))
		return encoder
	})
	decompressor = sync.OnceValue(func() *zstd.Decoder {
		decoder, _ := zstd.NewReader(nil, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxMemory(maxDecoded))
		return decoder
	})
)

func (e *Envelope) appendTo(buf []byte) ([]byte, error) {
	uncompressed, err := codec.Marshal(e)
	if err != nil {
		return nil, err
	}
	return compressor().EncodeAll(uncompressed, append(buf, version)), nil
}

func decodeEnvelope(data []byte) (*Envelope, error) {
	if len(data) == 0 {
		return nil, errors.New("the envelope is empty")
	}
	if data[0] != version {
		return nil, fmt.Errorf("the envelope has version %d, and this hub reads %d; upgrade hubs before nodes",
			data[0], version)
	}
	uncompressed, err := decompressor().DecodeAll(data[1:], nil)
	if err != nil {
		return nil, fmt.Errorf("the envelope is malformed: %w", err)
	}
	e := new(Envelope)
	if err := decoder.Unmarshal(uncompressed, e); err != nil {
		return nil, fmt.Errorf("the envelope is malformed: %w", err)
	}
	if e.Seq == 0 {
		return nil, errors.New("the envelope has no sequence number")
	}
	return e, nil
}
