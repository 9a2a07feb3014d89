package slowrank

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

// A job's first step broadcasts its weights, and each profiling window may truncate its last collective.
func TestExpectedCollectiveCount_RecoversAfterOutlier(t *testing.T) {
	var state rankState
	for _, count := range []int{3, 1, 1, 1, 0, 1, 1, 1, 1, 0} {
		state.observeCollectiveCount(count)
	}
	assert.True(t, state.observeCollectiveCount(1))
	assert.False(t, state.observeCollectiveCount(0))
}
