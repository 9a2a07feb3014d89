package jsonscan

import (
	"encoding/binary"
	"math/bits"
)

// Action selects how a Schema handles a member. A non-negative Action is the
// index at which the member's value is stored.
type Action int

// The actions that store no value by index.
const (
	// Skip ignores the value.
	Skip Action = -1 - iota
	// Descend reads the members of a nested object. It ignores any other value.
	Descend
	// Collect appends the member to Schema.Collected.
	Collect
	// Delegate calls Schema.OnDelegate, which must consume the value.
	Delegate
)

// Bounds of a Schema. The first three limit only its cache.
const (
	maxStates      = 1024
	maxTransitions = 8
	maxLiteral     = 128
	maxCollected   = 256
)

// Member is a key, as written, with its value.
type Member struct {
	Key   string
	Value Value
}

// Schema extracts members from a sequence of similar objects. A producer writes
// its keys in few orders, so the schema caches the text that followed each key's
// value, such as `,"endNs":`, and compares the input with that instead of
// tokenizing and classifying the next key. The result equals that of Key and Value.
type Schema struct {
	// Classify must depend only on its arguments. parent is the key of the enclosing object, or empty.
	Classify   func(parent, key string) Action
	OnDelegate func(*Scanner)
	// Collected holds the collected members of the latest object, up to maxCollected.
	Collected []Member

	root       state
	stateCount int
}

// state is a position in an object: its start, or the end of one key's value.
type state struct {
	transitions []transition
	scope       *scope
}

// scope is an object at one path.
type scope struct {
	key string
	// exit is the state after the object's end, or nil for the outermost object.
	exit    *state
	members map[string]*member
}

type member struct {
	key    string
	action Action
	after  state
	// first is the state at the start of the nested object, for Descend.
	first state
}

// transition is a literal that has followed a state.
type transition struct {
	// words holds literal, and masks marks the bytes that exist. They match nothing if literal is longer.
	words, masks [literalWords]uint64
	literal      string
	// member is nil if no value follows the literal, which then opens or closes an object.
	member *member
	next   *state
}

const (
	// literalWords and windowSize bound what scanCached handles: a literal, and a literal with its value.
	literalWords = 4
	windowSize   = 128
)

// Scan reads the rest of the object that s has entered into values, which it does not clear.
func (schema *Schema) Scan(s *Scanner, values []Value) {
	if schema.root.scope == nil {
		schema.root.scope = &scope{}
	}
	schema.Collected = schema.Collected[:0]
	for current := schema.scanCached(s, &schema.root, values); current != nil; {
		t := current.consumeLiteral(s)
		if t == nil {
			if t = schema.addTransition(s, current); t == nil {
				return
			}
		}
		if m := t.member; m != nil && m.action == Delegate {
			schema.OnDelegate(s)
		} else if m != nil {
			schema.store(m, s.Value(), values)
		}
		current = schema.scanCached(s, t.next, values)
	}
}

func (schema *Schema) store(m *member, value Value, values []Value) {
	if m.action >= 0 {
		values[m.action] = value
	} else if m.action == Collect && len(schema.Collected) < maxCollected {
		schema.Collected = append(schema.Collected, Member{m.key, value})
	}
}

// scanCached is Scan's fast path. It consumes the members that have a cached literal and a short string or an
// unsigned number, and returns the state before the first other one. It calls no function, and it reads
// through a fixed-size window, which needs no bounds checks. The window may extend past len(s.text).
func (schema *Schema) scanCached(s *Scanner, current *state, values []Value) *state {
	rest := s.text[s.pos:]
	for current != nil && cap(rest) >= windowSize {
		window := (*[windowSize]byte)(rest[:windowSize])
		var t *transition
		for i := range current.transitions {
			if next := &current.transitions[i]; next.matchesWord(window, 0) && next.matchesWord(window, 1) &&
				(len(next.literal) <= 16 || next.matchesWord(window, 2) && next.matchesWord(window, 3)) {
				t = next
				break
			}
		}
		if t == nil {
			break
		}
		start := uint(len(t.literal)) % (windowSize / 2)
		end := start
		if t.member != nil {
			if window[start] == '"' {
				end = findStringEnd(window, start+1)
				if window[(end-2)%windowSize] == '\\' {
					break
				}
			} else {
				end = findDigitsEnd(window, start)
				if window[end%windowSize] == '.' {
					end = findDigitsEnd(window, end+1)
				}
			}
			if end == start || end >= min(uint(len(rest)), windowSize-8) ||
				classes[window[end]]&(comma|closer) == 0 || t.member.action == Delegate {
				break
			}
			schema.store(t.member, rest[start:end], values)
		} else if end > uint(len(rest)) {
			break
		}
		current, rest = t.next, rest[end:]
	}
	s.pos = len(s.text) - len(rest)
	return current
}

func (t *transition) matchesWord(window *[windowSize]byte, index int) bool {
	return binary.LittleEndian.Uint64(window[8*index:])&t.masks[index] == t.words[index]
}

// findStringEnd returns the index after the first quote from i on, or windowSize.
func findStringEnd(window *[windowSize]byte, i uint) uint {
	for ; i < windowSize-8; i += 8 {
		chunk := binary.LittleEndian.Uint64(window[i:i+8]) ^ '"'*byteRepeater
		if quotes := (chunk - byteRepeater) &^ chunk & (0x80 * byteRepeater); quotes != 0 {
			return i + uint(bits.TrailingZeros64(quotes))/8 + 1
		}
	}
	return windowSize
}

// findDigitsEnd returns the index after the digits from i on, or windowSize.
func findDigitsEnd(window *[windowSize]byte, i uint) uint {
	for ; i < windowSize-8; i += 8 {
		chunk := binary.LittleEndian.Uint64(window[i:i+8]) ^ '0'*byteRepeater
		if others := (chunk | (chunk + 6*byteRepeater)) & (0xf0 * byteRepeater); others != 0 {
			return i + uint(bits.TrailingZeros64(others))/8
		}
	}
	return windowSize
}

// consumeLiteral returns the transition whose literal comes next in s, or nil.
func (st *state) consumeLiteral(s *Scanner) *transition {
	rest := s.text[s.pos:]
	for i := range st.transitions {
		if t := &st.transitions[i]; len(t.literal) <= len(rest) && string(rest[:len(t.literal)]) == t.literal {
			s.pos += len(t.literal)
			return t
		}
	}
	return nil
}

func (t *transition) setLiteral(literal []byte) {
	t.literal = string(literal)
	var padded [8 * literalWords]byte
	if copy(padded[:], literal) < len(literal) {
		t.words[0] = 1
		return
	}
	for i := range literalWords {
		t.words[i], t.masks[i] = binary.LittleEndian.Uint64(padded[8*i:]), 1<<(8*max(len(literal)-8*i, 0))-1
	}
}

// addTransition consumes the next key or the object's end, and returns its transition, or nil after a failure.
func (schema *Schema) addTransition(s *Scanner, current *state) *transition {
	start := s.pos
	key := s.Key()
	if s.err != nil {
		return nil
	}
	t := &transition{next: current.scope.exit}
	cacheable := schema.stateCount < maxStates
	if key != nil {
		m := schema.getMember(current.scope, key)
		t.member, t.next = m, &m.after
		s.pos = skip(s.text, s.pos, space)
		if m.action == Descend {
			if s.pos < len(s.text) && s.text[s.pos] == '{' {
				s.pos++
				t.member, t.next = nil, &m.first
			} else {
				cacheable = false // The literal would also match before an object.
			}
		}
	}
	if literal := s.text[start:s.pos]; cacheable && len(literal) <= maxLiteral && len(current.transitions) < maxTransitions {
		t.setLiteral(literal)
		current.transitions = append(current.transitions, *t)
	}
	return t
}

func (schema *Schema) getMember(in *scope, key []byte) *member {
	if m := in.members[string(key)]; m != nil {
		return m
	}
	m := &member{key: string(key), after: state{scope: in}}
	m.action = schema.Classify(in.key, m.key)
	if m.action == Descend {
		m.first.scope = &scope{key: m.key, exit: &m.after}
	}
	if schema.stateCount < maxStates && len(key) <= maxLiteral {
		if in.members == nil {
			in.members = map[string]*member{}
		}
		in.members[m.key] = m
		schema.stateCount++
	}
	return m
}
