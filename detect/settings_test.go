package detect

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestSettings_ValidateNamesInvalidKey(t *testing.T) {
	require.NoError(t, DefaultSettings().Validate())
	for expected, edit := range map[string]func(*Settings){
		"slow_rank_floor is 3": func(s *Settings) { s.SlowRankFloor = 3 },
		"loss.atol is -1":      func(s *Settings) { s.Loss.Atol = -1 },
		"loss.rtol is NaN":     func(s *Settings) { s.Loss.Rtol = math.NaN() },
	} {
		s := DefaultSettings()
		edit(&s)
		assert.ErrorContains(t, s.Validate(), expected)
	}
}
