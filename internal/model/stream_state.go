package model

// StreamState is the read state of one tailed stream or whole-file unit. The values are sent to a hub.
type StreamState uint8

// The stream states. A transition without data is sent as a Message with only a Source and a State.
const (
	// StreamStateUnknown is the state in a message that reports none, such as an announcement.
	StreamStateUnknown StreamState = iota
	// StreamBacklog means that the data was written before it was discovered, and that more is unread.
	StreamBacklog
	// StreamCaughtUp means that the data was written before it was discovered, and that all is read.
	StreamCaughtUp
	// StreamGrowing means that the data was written while the job was observed: its writer is running.
	StreamGrowing
	// StreamUnreadable means that opening or reading fails. The read is retried.
	StreamUnreadable
	// StreamIncomplete means that the file is truncated or corrupt. It is read again if it changes.
	StreamIncomplete
	// StreamConflicting means that another file holds different data for the same rank and step.
	StreamConflicting
	// StreamRemoved means that the files of an excluded stream have been deleted.
	StreamRemoved
)

// IsExcluded reports whether the stream delivers no data until its state changes.
func (s StreamState) IsExcluded() bool {
	return s == StreamUnreadable || s == StreamIncomplete || s == StreamConflicting
}
