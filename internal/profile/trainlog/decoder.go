package trainlog

import (
	"bytes"
	"fmt"
	"math"
	"slices"
	"time"

	"monitord/internal/codec"
	"monitord/internal/profile"
	"monitord/internal/profile/internal/logstep"
)

// decoder reads one text log. It splits the input into segments at line feeds and
// carriage returns, since a progress bar redraws itself within one line.
type decoder struct {
	*parserConfig
	out   *profile.Stream
	state decoderState
	// pathRank is the rank that the file name states, or profile.Unknown.
	pathRank int

	path       string
	lineNumber int64
	// following is the input after the current segment, for the parsers that look ahead.
	following []byte
	// strippedLine and normalizedLine are the buffers of stripEscapeSequences and normalizeCharacters.
	strippedLine, normalizedLine []byte
	// previousStepCount is len(out.Logged) after the last call of Decode.
	previousStepCount int
	arena             logstep.Arena
	metrics           logstep.MetricCache
	timestamps        timestampParser
}

// decoderState holds all that later lines depend on.
type decoderState struct {
	// Step and Time are those of the newest step.
	Step int64 `cbor:"Step"`
	Time int64 `cbor:"Time"`
	// ReportedKinds has a bit for each kind of event that was emitted since that step,
	// because every rank prints the same message.
	ReportedKinds uint8 `cbor:"Noticed"`
	// Rank printed the first step, once HasSteps is set.
	Rank     int  `cbor:"Rank"`
	HasSteps bool `cbor:"Begun"`

	// Source and Label identify the kind and the process of the newest step.
	Source profile.StepSource `cbor:"Source,omitempty"`
	Label  uint32             `cbor:"Label,omitempty"`
	// HasLoss is set once a step had a loss.
	HasLoss bool `cbor:"HasLoss,omitempty"`
	// FromTraining is set once a line proves that a trainer or a launcher writes the log.
	FromTraining bool `cbor:"FromTraining,omitempty"`
	// WorldSize is the stated number of ranks, or zero.
	WorldSize int `cbor:"WorldSize,omitempty"`
	// AttemptIndex counts the restarts within the log.
	AttemptIndex int `cbor:"AttemptIndex,omitempty"`

	WallTimer    logstep.Timer `cbor:"WallTimer,omitzero"`
	ElapsedTimer logstep.Timer `cbor:"ElapsedTimer,omitzero"`
	Bar          barState      `cbor:"Bar,omitzero"`
	Attempt      attemptState  `cbor:"Attempt,omitzero"`
}

// Decode implements profile.LineDecoder. A log may print anything before its first
// step, so it never returns profile.ErrFormatMismatch.
func (d *decoder) Decode(path string, firstLine int64, lines []byte) error {
	d.path, d.lineNumber = path, firstLine
	if len(d.out.Logged) == 0 {
		d.out.Logged = slices.Grow(d.out.Logged, d.previousStepCount+d.previousStepCount/32)
	}
	newlines, returns, escapes, tabs := byteFinder{'\n', -1}, byteFinder{'\r', -1}, byteFinder{escape, -1}, byteFinder{'\t', -1}
	plainEnd := -1
	for start := 0; start < len(lines); {
		newline := newlines.findFrom(lines, start)
		end := min(newline, returns.findFrom(lines, start))
		d.following = lines[min(end+1, len(lines)):]
		if plainEnd < start {
			plainEnd = start + countPlainBytes(lines[start:])
		}
		if end > start {
			d.readSegment(lines[start:end], escapes.findFrom(lines, start) < end, min(plainEnd, tabs.findFrom(lines, start)) < end)
		}
		if end == newline {
			d.lineNumber++
		}
		start = end + 1
	}
	d.following, d.previousStepCount = nil, len(d.out.Logged)
	return nil
}

// byteFinder caches the next occurrence of a byte, so that a rare one costs one search per chunk.
type byteFinder struct {
	value byte
	index int
}

// findFrom returns the index of the first occurrence at or after start, or len(text).
func (f *byteFinder) findFrom(text []byte, start int) int {
	if f.index < start {
		f.index = len(text)
		if offset := bytes.IndexByte(text[start:], f.value); offset >= 0 {
			f.index = start + offset
		}
	}
	return f.index
}

func (d *decoder) readSegment(raw []byte, hasEscape, needsNormalization bool) {
	var scan lineScan
	printed := raw
	if hasEscape {
		printed, scan.isNested = d.stripEscapeSequences(raw)
	}
	line, changed := printed, false
	if needsNormalization {
		line, changed = d.normalizeCharacters(printed)
	}
	if a := &d.state.Attempt; !a.HasStartTime && !a.hasReportedEnd() {
		d.readStartTime(line)
	} else if a.HasEnded && a.StepsSinceEnd == 0 && a.NextStartTime == 0 {
		a.NextStartTime = d.findLeadingTimestamp(line)
	}
	// A custom pattern may contain a tab or a full-width colon, so it sees both forms.
	if matched := d.readPatterns(printed) || changed && d.readPatterns(line); !matched {
		d.readSteps(line, &scan)
	}
	d.trackBarClearing(line, &scan)
	d.readEvents(line[scan.barEnd:], scan.hasExceptionName)
}

// Save implements profile.Resumable.
func (d *decoder) Save() []byte {
	saved, _ := codec.Marshal(&d.state) // The state has no type that can fail to encode.
	return saved
}

// Resume implements profile.Resumable.
func (d *decoder) Resume(saved []byte) error {
	if err := codec.Unmarshal(saved, &d.state); err != nil {
		return fmt.Errorf("state of a training log: %w", err)
	}
	d.out.Origin.World = d.state.WorldSize
	if d.state.HasSteps {
		d.state.FromTraining = true
		d.state.Attempt.HasStartTime = true
		if d.state.Rank != profile.Unknown {
			d.out.Origin.Rank = d.state.Rank
		}
	}
	return nil
}

// sourcePriority orders the kinds of step within one text log. A kind is ignored once a higher one has occurred.
func sourcePriority(source profile.StepSource) int {
	switch source {
	case profile.AuxiliaryLine:
		return 0
	case profile.ProgressBar:
		return 1
	default:
		return 2
	}
}

// emitStep appends the step that line prints. Without a stated step time, it derives one from the timestamps.
func (d *decoder) emitStep(b *logstep.Builder, line []byte) {
	s := &d.state
	label := parseLabel(line)
	if s.HasSteps && d.isRedundant(b, label) {
		return
	}
	if d.isRestart(b) {
		startTime := s.Attempt.NextStartTime
		d.startAttempt()
		if startTime < b.Time {
			s.Attempt.StartTime = startTime
		}
	}
	if !s.HasSteps {
		d.findRank(line)
	}
	d.setFromTraining()
	d.out.Logged = append(d.out.Logged, profile.LogStep{})
	step := &d.out.Logged[len(d.out.Logged)-1]
	b.Build(&d.arena, step)
	if step.Time != 0 && step.StepTime == 0 {
		step.StepTime = s.WallTimer.Measure(step.Step, step.Time)
	} else {
		s.WallTimer = logstep.Timer{Step: step.Step, Clock: step.Time, Started: step.Time != 0}
	}
	if step.Step != s.Step || s.Time == 0 {
		s.Step, s.Time = step.Step, step.Time
	}
	s.Source, s.Label, s.ReportedKinds = step.Source, label, 0
	s.HasLoss = s.HasLoss || step.Loss != nil
	s.Attempt.recordStep()
}

// isRedundant reports whether b adds nothing to the steps that the log's other kinds of line or other ranks print.
func (d *decoder) isRedundant(b *logstep.Builder, label uint32) bool {
	s := &d.state
	if b.Source != s.Source {
		return sourcePriority(b.Source) < sourcePriority(s.Source)
	}
	if label == s.Label || label == 0 || s.Label == 0 || s.Attempt.HasEnded {
		return false
	}
	hasLoss := b.Has(logstep.Loss) || b.Has(logstep.PartialLoss)
	switch {
	case !hasLoss && s.HasLoss:
		return !b.Has(logstep.SkippedCount)
	case b.Step == s.Step:
		loss := b.Values[logstep.Loss]
		return !hasLoss || s.HasLoss && !math.IsNaN(loss) && !math.IsInf(loss, 0)
	default:
		// Another rank's line may be written late. It is no restart until the same rank goes back.
		return b.Step < s.Step
	}
}

// findRank takes the stream's rank from a prefix such as "[rank3]:", unless the file name gave it.
func (d *decoder) findRank(line []byte) {
	rank := d.out.Origin.Rank
	if rest, ok := bytes.CutPrefix(line, []byte("[rank")); ok && rank == profile.Unknown {
		if n, rest, ok := cutRank(rest); ok && hasPrefix(rest, "]") {
			rank = n
		}
	}
	d.out.Origin.Rank, d.state.Rank, d.state.HasSteps = rank, rank, true
}

// measureElapsed sets the step time from a clock that counts from the start of a loop, if it can measure one.
func (d *decoder) measureElapsed(b *logstep.Builder, elapsed time.Duration) {
	if mean := d.state.ElapsedTimer.Measure(b.Step, int64(elapsed)); mean > 0 {
		b.Set(logstep.StepSeconds, mean.Seconds())
	}
}
