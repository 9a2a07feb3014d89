package flightrec

import (
	"bufio"
	"encoding/json/jsontext"
	"fmt"
	"io"

	"monitord/internal/profile"
)

// jsonReader decodes JSON into the same value types as unpickler.
type jsonReader struct {
	decoder    *jsontext.Decoder
	limiter    *valueSizeLimiter
	raw        *recording
	valueCount int
}

func parseJSON(in *bufio.Reader, raw *recording) error {
	limiter := &valueSizeLimiter{in: in}
	decoder := jsontext.NewDecoder(limiter, jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
	r := jsonReader{decoder: decoder, limiter: limiter, raw: raw}
	top, err := r.readValue(0)
	if err != nil {
		return fmt.Errorf("byte %d: %w", decoder.InputOffset(), err)
	}
	return raw.populate(top)
}

func (r *jsonReader) readValue(depth int) (any, error) {
	r.limiter.valueStart = r.limiter.offset
	r.valueCount++
	if r.valueCount > maxValues || !r.raw.recognised && r.valueCount > maxValuesBeforeSignature {
		return nil, errTooManyValues
	}
	if depth > profile.MaxDepth {
		return nil, fmt.Errorf("nested over %d deep", profile.MaxDepth)
	}
	token, err := r.decoder.ReadToken()
	if err != nil {
		return nil, err
	}
	switch token.Kind() {
	case jsontext.KindBeginObject:
		return r.readItems(&container{keyed: true}, jsontext.KindEndObject, depth)
	case jsontext.KindBeginArray:
		return r.readItems(&container{}, jsontext.KindEndArray, depth)
	case jsontext.KindString:
		return token.String(), nil
	case jsontext.KindTrue, jsontext.KindFalse:
		return token.Bool(), nil
	case jsontext.KindNumber:
		number, _ := token.Int() // only integer fields are used
		return number, nil
	default:
		return nil, nil
	}
}

// readItems appends the values before the closing token to c. An object's keys are values too.
func (r *jsonReader) readItems(c *container, closing jsontext.Kind, depth int) (*container, error) {
	for r.decoder.PeekKind() != closing {
		item, err := r.readValue(depth + 1)
		if err != nil {
			return nil, err
		}
		if c.keyed && len(c.items)%2 == 0 {
			r.raw.checkSignatureKey(asText(item), depth == 0)
		}
		c.items = append(c.items, item)
	}
	_, err := r.decoder.ReadToken()
	return c, err
}

// valueSizeLimiter limits one value to profile.MaxLine bytes.
type valueSizeLimiter struct {
	in                 io.Reader
	offset, valueStart int
}

func (l *valueSizeLimiter) Read(p []byte) (int, error) {
	if l.offset-l.valueStart > profile.MaxLine {
		return 0, fmt.Errorf("a value of over %d MiB", profile.MaxLine>>20)
	}
	n, err := l.in.Read(p)
	l.offset += n
	return n, err
}
