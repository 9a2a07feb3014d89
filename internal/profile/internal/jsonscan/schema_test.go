package jsonscan

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func classifyTestKey(parent, key string) Action {
	switch {
	case parent != "":
		return Collect
	case key == "nested":
		return Descend
	case len(key) == 1:
		return Action(key[0] % 4)
	}
	return Skip
}

// scanWithoutSchema is the reference for Schema.Scan.
func scanWithoutSchema(s *Scanner, parent string, values []Value, collected *[]Member) {
	for key := s.Key(); key != nil; key = s.Key() {
		switch action := classifyTestKey(parent, string(key)); {
		case action == Descend:
			if s.Object() {
				scanWithoutSchema(s, string(key), values, collected)
			}
		case action == Collect:
			*collected = append(*collected, Member{string(key), s.Value()})
		case action >= 0:
			values[action] = s.Value()
		default:
			s.Value()
		}
	}
}

func generateObject(random *rand.Rand, depth int) string {
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	var members []string
	for range random.IntN(6) {
		value := pick("1", "1772442001246633080", "12.5", "-3", "1e9", `"x"`, `"a\"b"`, `"a"b"`, "null", "[1,[2]]", "", `"a long string of thirty-one bytes"`,
			`"\\"`, "1.2.3", ".", strings.Repeat("7", 90+random.IntN(40)), `"`+strings.Repeat("x", 90+random.IntN(40))+`"`)
		if depth < 2 && random.IntN(4) == 0 {
			value = generateObject(random, depth+1)
		}
		key := pick("a", "b", "c", "nested", "nested", "a key longer than sixteen", "a key longer than sixteen bytes", fmt.Sprint("k", random.IntN(3000)))
		members = append(members, pick("", "", " ")+`"`+key+`":`+pick("", "", " ", "  ")+value+pick("", "", "", "\n"))
	}
	return "{" + strings.Join(members, ",") + "}"
}

func TestSchema_EqualsKeyAndValue(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for range 20 {
		schema, lenient := Schema{Classify: classifyTestKey}, random.IntN(2) == 0
		for range 1000 {
			text := []byte(generateObject(random, 0))
			// The fast path needs spare capacity, and must ignore its content.
			text = append(text, strings.Repeat(generateObject(random, 0)+"}", random.IntN(64))...)[:len(text)]
			if random.IntN(5) == 0 {
				text = text[:1+random.IntN(len(text))]
			}
			reference, actual := Scanner{Lenient: lenient}, Scanner{Lenient: lenient}
			reference.Reset(text[1:])
			actual.Reset(text[1:])
			expectedValues, actualValues, collected := make([]Value, 4), make([]Value, 4), []Member{}
			scanWithoutSchema(&reference, "", expectedValues, &collected)
			schema.Scan(&actual, actualValues)
			require.Equal(t, reference.Err(), actual.Err(), "%s", text)
			if reference.Err() == nil {
				require.Equal(t, []any{reference.Pos(), expectedValues, collected},
					[]any{actual.Pos(), actualValues, append([]Member{}, schema.Collected...)}, "%s", text)
			}
		}
	}
}
