package changepoint

import "monitord/internal/alert"

// Streak debounces a per-step condition with an up/down counter, so that a single
// step neither starts an incident nor ends it. The incident ends when Count is zero.
type Streak struct {
	Count int `cbor:"Count"`
	// Onset is the step at which Count left zero, and HitCount counts the hits since.
	Onset    alert.Position `cbor:"Onset"`
	HitCount int64          `cbor:"Bad"`
}

// Observe adds a step, and reports whether it is a hit with Count at minLength or
// more. Count saturates at twice minLength.
func (s *Streak) Observe(isHit bool, minLength int, at alert.Position) bool {
	if !isHit {
		s.Count = max(0, s.Count-1)
		return false
	}
	if s.Count == 0 {
		s.Onset, s.HitCount = at, 0
	}
	s.Count = min(s.Count+1, 2*minLength)
	s.HitCount++
	return s.Count >= minLength
}
