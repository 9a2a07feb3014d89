package ascend

import "monitord/internal/profile"

// idMap maps a table's ids to values. Small ids, the common case, index a slice. The zero T means absent.
type idMap[T comparable] struct {
	dense  []T
	sparse map[int64]T
	count  int64
}

func (m *idMap[T]) set(id int64, value T) {
	m.count++
	if id >= 0 && id < 8*m.count+4096 {
		if missing := int(id) + 1 - len(m.dense); missing > 0 {
			m.dense = append(m.dense, make([]T, max(missing, len(m.dense)))...)
		}
		m.dense[id] = value
		return
	}
	if m.sparse == nil {
		m.sparse = map[int64]T{}
	}
	m.sparse[id] = value
}

func (m *idMap[T]) get(id int64) T {
	var none T
	if id >= 0 && id < int64(len(m.dense)) && m.dense[id] != none {
		return m.dense[id]
	}
	return m.sparse[id]
}

// stringTable is STRING_IDS. Most of it is shapes and call stacks that nothing
// refers to, so an entry is interned only when it is used.
type stringTable struct {
	names   *profile.Names
	indexes idMap[int32] // into entries, plus one
	entries []stringEntry
}

type stringEntry struct {
	text string
	name profile.Name
}

func (t *stringTable) add(id int64, text []byte) {
	t.entries = append(t.entries, stringEntry{text: string(text[:min(len(text), profile.MaxNameLength)])})
	t.indexes.set(id, int32(len(t.entries)))
}

func (t *stringTable) text(id int64) string {
	if target := t.indexes.get(id); target > 0 {
		return t.entries[target-1].text
	}
	return ""
}

func (t *stringTable) name(id int64) profile.Name {
	target := t.indexes.get(id)
	if target == 0 {
		return 0
	}
	entry := &t.entries[target-1]
	if entry.name == 0 {
		entry.name = t.names.InternString(entry.text)
	}
	return entry.name
}
