package engine

import (
	"time"

	"monitord/internal/model"
	"monitord/internal/profile"
)

const (
	// maxClockOffset is the largest difference between two time zones.
	maxClockOffset = 26 * time.Hour
	// orderTolerance is the delay of an unbuffered stream, and the skew of two clocks that should agree.
	orderTolerance = 30 * time.Second
	// maxFlushDelay is the delay of a buffered stream, and the minimum significant difference between
	// two modification times.
	maxFlushDelay = 2 * time.Minute
	// Time zones differ by multiples of zoneUnit. A report of a hang or an exit follows the last step by up
	// to maxReportDelay, which is PyTorch's default NCCL timeout.
	zoneUnit       = 30 * time.Minute
	maxReportDelay = 10 * time.Minute
	// defaultHistoricAge is the assumed file age of a Historic message from a node that sends no Age.
	defaultHistoricAge = 15 * time.Minute
)

// stamp holds all that is known about when a record was written. Times are epoch nanoseconds, or zero
// if unknown. The event times of two streams can differ by a time zone, so use precedes to order them.
type stamp struct {
	EventTime int64 `cbor:"EventTime,omitempty"`
	// IsLocalTime is set if EventTime was parsed from text in an unknown time zone.
	IsLocalTime bool `cbor:"IsLocalTime,omitempty"`
	// ReceivedAt is on the engine's wall clock, and ModifiedAt is the file's modification time.
	ReceivedAt int64 `cbor:"ReceivedAt,omitempty"`
	ModifiedAt int64 `cbor:"ModifiedAt,omitempty"`
	// IsModifiedAtGenuine is set if the job has been seen running, so that its files are no copies.
	IsModifiedAtGenuine bool `cbor:"IsModifiedAtGenuine,omitempty"`
	// ClockSpread is by how much the stream's slowest host clock is behind the one of EventTime.
	ClockSpread time.Duration `cbor:"ClockSpread,omitempty"`
	// IsGrowing is set if the record was seen being written, so that ReceivedAt approximates that time.
	IsGrowing  bool `cbor:"IsGrowing,omitempty"`
	IsBuffered bool `cbor:"IsBuffered,omitempty"`
	IsHistoric bool `cbor:"IsHistoric,omitempty"`
}

func (j *job) newStamp(m *model.Message, eventTime int64, now time.Time) stamp {
	age, info := m.Age, m.Source.Feed.Info()
	if age == 0 && m.Historic {
		age = defaultHistoricAge
	}
	return stamp{
		EventTime: eventTime, IsLocalTime: info.Payload == profile.LogEntries,
		ReceivedAt: now.UnixNano(), ModifiedAt: now.Add(-age).UnixNano(),
		IsModifiedAtGenuine: j.Paging.HasGrown,
		IsGrowing:           m.State == model.StreamGrowing, IsBuffered: info.Buffered, IsHistoric: m.Historic,
	}
}

// precedes reports whether s is known to have been written before later, a record of another stream.
// It uses the arrival times if both were seen being written. Otherwise it uses the event times, unless a
// time zone explains their difference, and the modification times, which a copy destroys.
func (s *stamp) precedes(later *stamp) bool {
	hasEventTimes := s.EventTime != 0 && later.EventTime != 0
	eventLead := time.Duration(later.EventTime-s.EventTime) - later.ClockSpread
	if hasEventTimes && eventLead > maxClockOffset {
		return true
	}
	if later.IsGrowing {
		delay := orderTolerance
		if later.IsBuffered {
			delay = maxFlushDelay
		}
		if isLater := time.Duration(later.ReceivedAt-s.ReceivedAt) > delay; isLater || s.IsGrowing {
			return isLater
		}
	}
	var modificationLead time.Duration
	if s.ModifiedAt != 0 && later.ModifiedAt != 0 {
		modificationLead = time.Duration(later.ModifiedAt - s.ModifiedAt)
		if later.IsModifiedAtGenuine && modificationLead < -time.Second {
			return false
		}
	}
	isModifiedLater := modificationLead > maxFlushDelay
	switch {
	case !hasEventTimes:
		return isModifiedLater
	case !s.IsLocalTime && !later.IsLocalTime:
		return eventLead > orderTolerance
	case isZoneOffset(eventLead, maxReportDelay):
		// The lead is real if the modification times show the same one.
		return eventLead > orderTolerance && isModifiedLater && (modificationLead-eventLead).Abs() < 2*zoneUnit
	case eventLead.Abs() > 2*zoneUnit && modificationLead.Abs() > maxFlushDelay:
		return isModifiedLater
	default:
		return eventLead > orderTolerance
	}
}

// isZoneOffset reports whether lead is between maxDelay below and orderTolerance above a time zone difference.
func isZoneOffset(lead, maxDelay time.Duration) bool {
	if lead.Abs() > maxClockOffset {
		return false
	}
	shortfall := ((orderTolerance-lead)%zoneUnit + zoneUnit) % zoneUnit
	return shortfall <= maxDelay+orderTolerance
}
