package interval

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestSpans_SetOperations(t *testing.T) {
	s := Spans{{20, 30}, {0, 5}, {7, 7}, {3, 10}, {10, 12}, {22, 25}, {50, 40}}.Union()
	assert.Equal(t, Spans{{0, 12}, {20, 30}}, s)
	assert.Equal(t, time.Duration(22), s.Length())
	assert.Equal(t, Spans{{0, 15}, {20, 30}, {31, 32}}, s.Merge(Spans{{11, 15}, {31, 32}}, nil))
	assert.Equal(t, Spans{{-2, 0}, {12, 20}, {30, 35}}, s.Gaps(Span{-2, 35}, nil))
	assert.Equal(t, Spans{{0, 5}, {25, 30}}, s.Subtract(Spans{{5, 25}}, nil))
	assert.Equal(t, Spans{{20, 30}}, s.From(13))
	assert.Empty(t, s.Gaps(Span{21, 29}, nil))
	assert.Equal(t, time.Duration(7), s.Within(Span{10, 25}))
	assert.Zero(t, s.Within(Span{12, 20}))
}
