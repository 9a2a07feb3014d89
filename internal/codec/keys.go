package codec

import (
	"encoding"
	"fmt"
	"reflect"
	"strings"
	"sync"

	"github.com/fxamacker/cbor/v2"
)

// checkedTypes holds the types that passed mustHaveExplicitKeys.
var checkedTypes sync.Map

// mustHaveExplicitKeys panics if a field that is reachable from t has no explicit
// key. Renaming such a field would silently change the stored format.
func mustHaveExplicitKeys(t reflect.Type) {
	if _, checked := checkedTypes.Load(t); checked || t == nil {
		return
	}
	if fields := findImplicitKeys(t, map[reflect.Type]bool{}); len(fields) > 0 {
		panic(fmt.Sprintf("persisted fields need a `cbor:\"Key\"` tag: %s", strings.Join(fields, ", ")))
	}
	checkedTypes.Store(t, true)
}

func findImplicitKeys(t reflect.Type, visited map[reflect.Type]bool) (fields []string) {
	pointer := reflect.PointerTo(t)
	if visited[t] || pointer.Implements(reflect.TypeFor[encoding.BinaryMarshaler]()) || pointer.Implements(reflect.TypeFor[cbor.Marshaler]()) {
		return nil
	}
	visited[t] = true
	switch t.Kind() {
	case reflect.Map:
		return append(findImplicitKeys(t.Key(), visited), findImplicitKeys(t.Elem(), visited)...)
	case reflect.Pointer, reflect.Slice, reflect.Array:
		return findImplicitKeys(t.Elem(), visited)
	case reflect.Struct:
		marker, _ := t.FieldByName("_")
		positional := len(marker.Index) == 1 && strings.Contains(marker.Tag.Get("cbor"), "toarray")
		for field := range t.Fields() {
			key, _, _ := strings.Cut(field.Tag.Get("cbor"), ",")
			if key == "-" || !field.IsExported() && !field.Anonymous {
				continue
			}
			if key == "" && !positional && !field.Anonymous {
				fields = append(fields, t.String()+"."+field.Name)
			}
			fields = append(fields, findImplicitKeys(field.Type, visited)...)
		}
	default:
	}
	return fields
}
