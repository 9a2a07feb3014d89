package sim

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strconv"
	"time"

	"monitord/internal/profile"
)

// process holds the state that all outputs of one process share.
type process struct {
	*Writer
	*recorder
	job       *Job
	directory string
}

func (p *process) text(name profile.Name) string { return p.stream.Names.Text(name) }

// groupInfo is torch_npu's parallel_group_info.
func (p *process) groupInfo() []byte {
	info := map[string]any{}
	for _, c := range p.listCommunicators() {
		info[c.name] = map[string]any{"group_name": c.purpose, "group_rank": slices.Index(c.ranks, p.rank), "global_ranks": c.ranks}
	}
	text, err := json.Marshal(info)
	p.recordError(err)
	return text
}

// formatTimestamp formats a time as Ascend's tools do in file names: 17 digits, to the millisecond.
func formatTimestamp(nanos int64) string {
	t := time.Unix(0, nanos).UTC()
	return fmt.Sprintf("%s%03d", t.Format("20060102150405"), t.Nanosecond()/int(time.Millisecond))
}

// lineFile is a tailed file with its producer's write buffer.
type lineFile struct {
	process
	path    string
	pending []byte
}

// flush writes the whole blocks that are pending, or with all set, everything.
func (f *lineFile) flush(all bool) {
	n := len(f.pending)
	if block := f.job.Recording.Buffer; block > 0 && !all {
		n -= n % block
	}
	if n > 0 {
		f.recordError(f.Append(f.path, f.pending[:n]))
		f.pending = append(f.pending[:0], f.pending[n:]...)
	}
}

// line builds JSON text. Every name in a simulated job is safe unescaped.
type line []byte

func (l line) raw(text string) line { return append(l, text...) }

func (l line) str(before, text string) line { return append(append(l, before...), text...) }

func (l line) num(before string, n int64) line { return strconv.AppendInt(append(l, before...), n, 10) }

// windowFile is one profiling window's output in a whole-file format.
type windowFile interface {
	add(records []profile.Record) error
	// temporaryPath is where the output is written until finish renames it.
	temporaryPath() string
	finish() error
}

// windowed writes one windowFile after another.
type windowed struct {
	process
	begin func(p *process, start int64) windowFile
	file  windowFile
}

func (w *windowed) add(records []profile.Record) {
	if w.file == nil {
		w.file = w.begin(&w.process, records[0].Start)
	}
	w.recordError(w.file.add(records))
}

func (w *windowed) endStep(last bool) {
	switch {
	case w.file == nil:
		return
	case w.windowEnd < infinity || last && !w.stream.Finished: // a process that dies exports nothing
		w.recordError(os.RemoveAll(w.file.temporaryPath()))
	case last || w.job.Recording.endsWindow(w.run.step-1):
		w.recordError(w.file.finish())
	default:
		return
	}
	w.file = nil
}
