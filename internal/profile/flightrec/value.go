package flightrec

import "strconv"

// container is a list, a tuple or a dictionary. Any other value is nil, a bool, an int64, a float64 or a
// string. Pickled containers can be cyclic, so no function here recurses without a depth bound. A nil
// container is empty.
type container struct {
	// keyed is set for a dictionary, whose items are keys and values in turn.
	keyed bool
	items []any
}

func asContainer(value any) *container {
	c, _ := value.(*container)
	return c
}

func (c *container) list() []any {
	if c == nil || c.keyed {
		return nil
	}
	return c.items
}

// pairs yields a dictionary's keys and values.
func (c *container) pairs(yield func(string, any) bool) {
	if c == nil || !c.keyed {
		return
	}
	for i := 0; i+1 < len(c.items); i += 2 {
		if !yield(asText(c.items[i]), c.items[i+1]) {
			return
		}
	}
}

func asText(value any) string {
	if n, ok := value.(int64); ok {
		return strconv.FormatInt(n, 10)
	}
	text, _ := value.(string)
	return text
}

// asInteger converts an int64, or a decimal string as in the JSON encoding. It returns zero for any other
// value.
func asInteger(value any) int64 {
	n, ok := value.(int64)
	if !ok {
		n, _ = strconv.ParseInt(asText(value), 10, 64)
	}
	return n
}
