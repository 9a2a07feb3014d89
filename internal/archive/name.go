// Package archive parses and orders the names of rotated and compressed files, and decompresses them.
package archive

import (
	"cmp"
	"path/filepath"
	"regexp"
	"strings"
)

// GzipSuffix ends the name of a compressed file.
const GzipSuffix = ".gz"

// rotatedNamePattern matches a name with an extension to which logrotate or Python's logging has appended a
// number or a date.
var rotatedNamePattern = regexp.MustCompile(`^(.+\.[A-Za-z]+)(?:\.(0|[1-9]\d{0,2})|[-.](20\d\d-?\d\d-?\d\d[-_\d]*))$`)

// Name holds the components of a path.
type Name struct {
	// Original is the path under which the file was written: train.log for train.log.2.gz.
	Original string
	// Number is the 2 of that name, or empty.
	Number     string
	date       string
	compressed bool
}

// Parse splits path. It does no I/O.
func Parse(path string) (n Name) {
	n.Original, n.compressed = strings.CutSuffix(path, GzipSuffix)
	dir, name := filepath.Split(n.Original)
	if name == "" || name[len(name)-1] < '0' || name[len(name)-1] > '9' {
		return n
	}
	if parts := rotatedNamePattern.FindStringSubmatch(name); parts != nil {
		n.Original, n.Number, n.date = dir+parts[1], parts[2], parts[3]
	}
	return n
}

// Compare orders the names of one original, oldest content first. A compressed file precedes the uncompressed
// one of the same name, which may have grown since.
func (n Name) Compare(other Name) int {
	return cmp.Or(
		compareTrueFirst(n.date != "", other.date != ""), cmp.Compare(n.date, other.date),
		cmp.Compare(len(other.Number), len(n.Number)), cmp.Compare(other.Number, n.Number),
		compareTrueFirst(n.compressed, other.compressed))
}

func compareTrueFirst(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	}
	return 1
}
