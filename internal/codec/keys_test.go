package codec

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestMarshal_RejectsImplicitKeysAtAnyDepth(t *testing.T) {
	type inner struct {
		Optional int `cbor:",omitempty"`
		Public   int `json:"public"`
	}
	type outer struct {
		Children map[string][]*inner `cbor:"Children"`
	}
	assert.PanicsWithValue(t, "persisted fields need a `cbor:\"Key\"` tag: codec.inner.Optional, codec.inner.Public",
		func() { _, _ = Marshal(&outer{}) })
}

func TestMarshal_AcceptsExplicitKeysAndArrays(t *testing.T) {
	type pair struct {
		_           struct{} `cbor:",toarray"`
		First, Last int
	}
	type state struct {
		Pair      pair      `cbor:"Pair"`
		Time      time.Time `cbor:"Time"`
		Transient int       `cbor:"-"`
	}
	_, err := Marshal(state{})
	assert.NoError(t, err)
}
