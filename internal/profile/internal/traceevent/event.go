package traceevent

import (
	"slices"

	"monitord/internal/profile/internal/jsonscan"
)

// Event is one trace event. Its values point into the reader's buffer.
type Event struct {
	Phase, Category, Name, PID, TID, ID jsonscan.Value
	// Time and Duration are in microseconds.
	Time, Duration jsonscan.Value

	args []jsonscan.Member
}

// Arg returns the value of a key of the event's args, or nil.
func (e *Event) Arg(key string) jsonscan.Value {
	for i := range e.args {
		if e.args[i].Key == key {
			return e.args[i].Value
		}
	}
	return nil
}

// eventKeys is in the order of Event's fields.
var eventKeys = [...]string{"ph", "cat", "name", "pid", "tid", "id", "ts", "dur"}

func classifyEventKey(parent, key string) jsonscan.Action {
	switch index := slices.Index(eventKeys[:], key); {
	case parent != "":
		return jsonscan.Collect
	case key == "args":
		return jsonscan.Descend
	case index >= 0:
		return jsonscan.Action(index)
	}
	return jsonscan.Skip
}

func (e *Event) scan(s *jsonscan.Scanner, schema *jsonscan.Schema) {
	var v [len(eventKeys)]jsonscan.Value
	s.Expect('{')
	schema.Scan(s, v[:])
	e.Phase, e.Category, e.Name, e.PID, e.TID, e.ID, e.Time, e.Duration = v[0], v[1], v[2], v[3], v[4], v[5], v[6], v[7]
	e.args = schema.Collected
}
