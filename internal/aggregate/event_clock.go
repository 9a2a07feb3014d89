package aggregate

import (
	"time"

	"monitord/internal/profile"
)

const (
	// maxTime bounds timestamps, so that their differences cannot overflow. It is in the year 2116.
	maxTime = 1 << 62
	// maxDuration is the maximum valid duration of a record.
	maxDuration = int64(24 * time.Hour)
	// maxClockSkew is the maximum distance between a record's end and the event clock. After
	// clockResetThreshold consecutive records beyond it, the event clock is reset.
	maxClockSkew        = int64(time.Hour)
	clockResetThreshold = 16
	// maxUnconfirmedAdvance is the largest advance of the event clock that a single record can cause. A
	// larger one requires a second record.
	maxUnconfirmedAdvance = int64(time.Minute)
)

func hasValidTimes(r *profile.Record) bool {
	return -maxTime < r.Start && r.Start <= r.End && r.End < maxTime && r.Duration() <= maxDuration
}

// eventClock tracks a tailed stream's event time, and ignores single outliers.
type eventClock struct {
	Now int64 `cbor:"Now"`
	// AdvanceUnconfirmed is set when the last record was too far ahead to move Now.
	AdvanceUnconfirmed bool `cbor:"Leaping"`
	// OutlierCount counts the consecutive records that ended more than maxClockSkew from Now.
	OutlierCount int `cbor:"Strays"`
}

// admit reports whether end is within maxClockSkew of Now, and advances Now.
func (c *eventClock) admit(end int64) bool {
	switch ahead := end - c.Now; {
	case c.Now == 0:
		c.Now = end
	case max(ahead, -ahead) > maxClockSkew:
		c.OutlierCount++
		return false
	case ahead > maxUnconfirmedAdvance && !c.AdvanceUnconfirmed:
		c.AdvanceUnconfirmed = true
	default:
		c.Now, c.AdvanceUnconfirmed = max(c.Now, end), false
	}
	c.OutlierCount = 0
	return true
}
