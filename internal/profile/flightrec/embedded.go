package flightrec

import (
	"io"
	"time"

	"monitord/internal/profile"
)

// Decode summarizes a dump that another format embeds. written is when rank wrote it.
func Decode(r io.Reader, rank int, written time.Time) (*profile.Dump, error) {
	raw, err := readRecording(r)
	if err != nil {
		return nil, err
	}
	dump, _ := raw.summarize(rank, written)
	return dump, nil
}
