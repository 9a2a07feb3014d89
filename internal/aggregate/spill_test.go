package aggregate

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"monitord/internal/profile"
)

func TestSpillFile_ReadsNearlyInOrder(t *testing.T) {
	const count = 256 * spillBlockRecords
	random := rand.New(rand.NewPCG(1, 1))
	for name, start := range map[string]func(i int) int64{
		"three tables, each in order": func(i int) int64 { return int64(i % (count / 3)) },
		"no order":                    func(int) int64 { return random.Int64N(count) },
	} {
		records := make([]profile.Record, count)
		for i := range records {
			records[i].Start = start(i)
		}
		require.Equal(t, name != "no order", isNearlySorted(records), name)
		s := spillFile{dir: t.TempDir()}
		t.Cleanup(s.close)
		s.write(records)
		read, lowerBound := 0, int64(math.MinInt64)
		var ahead []int64
		require.NoError(t, s.read(func(block []profile.Record, next int64) {
			require.GreaterOrEqual(t, startRange(block).Start, lowerBound, name)
			for i := range block {
				ahead = append(ahead, block[i].Start)
			}
			ahead = slices.DeleteFunc(ahead, func(start int64) bool { return start < next })
			require.LessOrEqual(t, len(ahead), 8*spillBlockRecords, name)
			read, lowerBound = read+len(block), next
		}))
		require.Equal(t, count, read, name)
	}
}
