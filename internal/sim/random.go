package sim

// splitMix is a SplitMix64 generator. Each use derives its own from a key, so that
// a run without a fault draws the same numbers as the run with it.
type splitMix uint64

// The first key of each use.
const (
	rankSeed = iota
	clockSeed
	stepSeed
	faultSeed
	batchSeed
	linkSeed
	recordSeed
	lossSeed
	hostDelaySeed
	layoutSeed
	corruptionSeed
)

func newRandom(seed uint64, keys ...int) splitMix {
	n := splitMix(seed)
	for _, key := range keys {
		n = splitMix(n.next() + uint64(key))
	}
	return splitMix(n.next())
}

func (s *splitMix) next() uint64 {
	*s += 0x9e3779b97f4a7c15
	z := uint64(*s)
	z = (z ^ z>>30) * 0xbf58476d1ce4e5b9
	z = (z ^ z>>27) * 0x94d049bb133111eb
	return z ^ z>>31
}

// uniform returns a value in [0, 1).
func (s *splitMix) uniform() float64 { return float64(int64(s.next()>>11)) / (1 << 53) }

// signed returns a value in [-1, 1).
func (s *splitMix) signed() float64 { return 2*s.uniform() - 1 }

func (s *splitMix) intN(limit int) int { return int(s.uniform() * float64(limit)) }
