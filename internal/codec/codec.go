// Package codec is the CBOR encoding of stored state, relay messages and the subprocess protocol. The
// library's defaults would round times to seconds, and reject long arrays and strings that are not
// UTF-8, such as some paths.
package codec

import (
	"io"
	"math"
	"reflect"
	"testing"

	"github.com/fxamacker/cbor/v2"
)

// The options are constant and valid, so neither call fails.
var (
	encoder, _ = cbor.EncOptions{Time: cbor.TimeRFC3339NanoUTC}.EncMode()
	decoder, _ = cbor.DecOptions{
		UTF8: cbor.UTF8DecodeInvalid, MaxArrayElements: math.MaxInt32, MaxMapPairs: math.MaxInt32,
	}.DecMode()
)

// Marshal encodes value. In a test binary it panics on a field without an explicit key.
func Marshal(value any) ([]byte, error) {
	if testing.Testing() {
		mustHaveExplicitKeys(reflect.TypeOf(value))
	}
	return encoder.Marshal(value)
}

// Unmarshal decodes data into target.
func Unmarshal(data []byte, target any) error { return decoder.Unmarshal(data, target) }

// Decode reads one value from r, without waiting for the end of the stream.
func Decode(r io.Reader, target any) error { return decoder.NewDecoder(r).Decode(target) }

// MarshalDirty encodes the values of the keys in dirty, and clears dirty. A key
// that is absent from values maps to nil, which deletes it from the store.
func MarshalDirty[V any](values map[string]V, dirty map[string]bool) (map[string][]byte, error) {
	changes := make(map[string][]byte, len(dirty))
	for key := range dirty {
		changes[key] = nil
		if value, exists := values[key]; exists {
			encoded, err := Marshal(value)
			if err != nil {
				return nil, err
			}
			changes[key] = encoded
		}
	}
	clear(dirty)
	return changes, nil
}
