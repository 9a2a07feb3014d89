package model

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/profile"
)

const (
	ms    = time.Millisecond
	epoch = int64(1_700_000_000 * time.Second)
)

func roundTrip(t *testing.T, collectives Collectives) (decoded Collectives, packed []byte) {
	t.Helper()
	packed, err := collectives.MarshalBinary()
	require.NoError(t, err)
	require.NoError(t, decoded.UnmarshalBinary(packed))
	return decoded, packed
}

func TestCollectives_RoundTrip(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	number := func() int64 { return int64(random.Uint64()) >> random.IntN(65) }
	for range 200 {
		var collectives Collectives
		for range random.IntN(20) {
			c := Collective{number(), time.Duration(number()), number(), number(), 0, uint16(number()), profile.Op(random.IntN(13))}
			if c.Op.PointToPoint() {
				c.Peer = uint32(number())
			}
			collectives = append(collectives, c)
		}
		decoded, packed := roundTrip(t, collectives)
		require.Equal(t, collectives, decoded)
		for length := range packed {
			require.Error(t, decoded.UnmarshalBinary(packed[:length]))
		}
	}
}

func TestCollectives_EncodedSize(t *testing.T) {
	var collectives Collectives
	for i := range int64(200) {
		collectives = append(collectives, Collective{End: epoch + (5*i)*int64(ms), Duration: ms, Bytes: 1 << 24, Seq: 1000 + i/2, Group: uint16(i % 2), Op: profile.AllGather})
	}
	_, packed := roundTrip(t, collectives)
	assert.Less(t, len(packed), 10*len(collectives))
}

func FuzzCollectives(f *testing.F) {
	seed, _ := Collectives{{End: epoch, Duration: ms, Bytes: 4, Seq: profile.NoSeq, Group: 9}, {Seq: 3}}.MarshalBinary()
	f.Add(seed)
	f.Add([]byte{0xff, 0xff, 0xff, 0xff, 0x7f})
	f.Fuzz(func(t *testing.T, packed []byte) {
		var collectives Collectives
		if collectives.UnmarshalBinary(packed) == nil {
			decoded, _ := roundTrip(t, collectives)
			require.Equal(t, collectives, decoded)
		}
	})
}

func TestStepSummary_Validate(t *testing.T) {
	assert.NoError(t, (&StepSummary{Groups: []Group{{}}, Collectives: Collectives{{}}}).Validate())
	for _, summary := range []StepSummary{{Duration: -1}, {Boundary: Unsegmented + 1}, {Collectives: Collectives{{}}}} {
		assert.Error(t, summary.Validate())
	}
}
