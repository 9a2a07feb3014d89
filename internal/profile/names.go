package profile

import "strings"

// Name is the id of a string in one stream's Names. Zero is the empty string.
type Name uint32

// Limits of one stream's Names. When either of the first two is reached, new names become Overflow. A longer
// name is truncated.
const (
	MaxNames      = 1 << 20
	MaxNamesBytes = 32 << 20
	MaxNameLength = 1024
)

// Overflow is the text of every name that did not fit the limits.
const Overflow = "(other)"

// Names interns the strings of one stream. The zero value is ready to use.
type Names struct {
	ids   map[string]Name
	texts []string
	ops   []Op // an Op plus one; zero until computed
	bytes int
	// recent is a direct-mapped cache of ids for Intern. It saves hashing the whole text.
	recent [256]Name
}

// Intern returns the Name of text, which it copies. Bytes that are not UTF-8
// are replaced.
func (n *Names) Intern(text []byte) Name {
	text = text[:min(len(text), MaxNameLength)]
	size := len(text)
	if size == 0 {
		return 0
	}
	slot := &n.recent[byte(size)*37+text[size/4]*3+text[size/2]*11+text[size*3/4]*29+text[size-1]]
	if n.Text(*slot) != string(text) {
		id, ok := n.ids[string(text)]
		if !ok {
			id = n.InternString(string(text))
		}
		*slot = id
	}
	return *slot
}

// InternString is Intern for a string.
func (n *Names) InternString(text string) Name {
	if text == "" {
		return 0
	}
	text = text[:min(len(text), MaxNameLength)]
	if id, ok := n.ids[text]; ok {
		return id
	}
	if n.IsFull() && text != Overflow {
		return n.InternString(Overflow)
	}
	if n.ids == nil {
		n.ids = make(map[string]Name)
	}
	n.texts = append(n.texts, strings.ToValidUTF8(text, "\uFFFD"))
	n.ops = append(n.ops, 0)
	n.bytes += len(text)
	id := Name(len(n.texts))
	n.ids[text] = id
	return id
}

// Text returns the string with the given id.
func (n *Names) Text(id Name) string {
	if id == 0 {
		return ""
	}
	return n.texts[id-1]
}

// Op is ParseOp of id's text.
func (n *Names) Op(id Name) Op {
	if id == 0 {
		return OtherOp
	}
	if n.ops[id-1] == 0 {
		n.ops[id-1] = ParseOp(n.texts[id-1]) + 1
	}
	return n.ops[id-1] - 1
}

// Len is one more than the highest assigned Name.
func (n *Names) Len() int { return len(n.texts) + 1 }

// Size returns the approximate memory use of the names, in bytes.
func (n *Names) Size() int {
	const perName = 112 // its entries in ids and texts, with their unused capacity
	return n.bytes + perName*len(n.texts)
}

// IsFull reports whether a limit has been reached.
func (n *Names) IsFull() bool { return len(n.texts) >= MaxNames || n.bytes >= MaxNamesBytes }
