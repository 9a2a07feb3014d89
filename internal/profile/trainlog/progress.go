package trainlog

import (
	"bytes"
	"time"

	"monitord/internal/profile"
	"monitord/internal/profile/internal/logstep"
)

const (
	// maxBarLag bounds how long a bar's count can be out of date. tqdm redraws at most every 0.1 s.
	maxBarLag = 300 * time.Millisecond
	// maxLoggedSteps bounds barState.LoggedSteps. An 8 KiB stdout buffer holds about 100 Trainer lines.
	maxLoggedSteps = 512
	// maxBarCount keeps products of counts from overflowing.
	maxBarCount = 1 << 31
)

// bar is one redraw of a tqdm progress bar: "DESCRIPTION: 5%|#  | 10/200 [00:04<01:00, 2.50it/s, POSTFIX]".
type bar struct {
	description, postfix []byte
	// counter is the text "10/200 [".
	counter []byte
	// total is zero when unknown.
	count, total int64
	elapsed      time.Duration
	// stepTime is the inverse of the displayed rate, or zero.
	stepTime time.Duration
	// end is the index after the closing bracket.
	end int
}

// barState describes the newest outer bar that may count training steps.
type barState struct {
	IsPresent bool          `cbor:"IsPresent"`
	Count     int64         `cbor:"Count"`
	Total     int64         `cbor:"Total"`
	Elapsed   time.Duration `cbor:"Elapsed"`
	StepTime  time.Duration `cbor:"StepTime"`
	// IsCleared is set when the last segment erased the bar, as tqdm.write does before it prints.
	IsCleared bool `cbor:"IsCleared"`
	// LoggedSteps holds the steps at which Trainer printed a line that is still in its stdout buffer.
	LoggedSteps []int64 `cbor:"LoggedSteps,omitempty"`
	// TrainerEpoch is the epoch of Trainer's newest line.
	TrainerEpoch float64 `cbor:"TrainerEpoch"`

	// Epoch, EpochSize and EpochBase are the number, the batch count and the first step
	// of the newest per-epoch bar, and Loss is its loss.
	Epoch     int64   `cbor:"Epoch"`
	EpochSize int64   `cbor:"EpochSize"`
	EpochBase int64   `cbor:"EpochBase"`
	Loss      float64 `cbor:"Loss"`
	// RateTimer measures step times from that bar's rate.
	RateTimer logstep.Timer `cbor:"RateTimer"`
}

// parseBar parses the bar whose elapsed time has its last colon at line[colonIndex].
func parseBar(line []byte, colonIndex int) (b bar, ok bool) {
	const maxElapsedLength = len("[1000:00")
	open := bytes.LastIndexByte(lastBytes(line[:colonIndex], maxElapsedLength), '[')
	if open < 0 {
		return b, false
	}
	open += max(0, colonIndex-maxElapsedLength)
	length := bytes.IndexByte(line[open:], ']')
	counterStart := bytes.LastIndexByte(line[:open], '|') + 1
	if length < colonIndex+len(":04<")-open {
		return b, false
	}
	b.counter, b.end = line[counterStart:open+1], open+length+1
	count, rest, ok := cutInteger(b.counter)
	if !ok || !hasPrefix(rest, "/") {
		return b, false
	}
	b.count = count
	b.total, _, _ = cutInteger(rest[1:])
	for part := range bytes.SplitSeq(line[open+1:colonIndex+len(":04")], []byte(":")) {
		value, _, _ := cutInteger(part)
		b.elapsed = b.elapsed*60 + time.Duration(value)*time.Second
	}
	_, rest, _ = bytes.Cut(line[colonIndex:b.end-1], []byte(","))
	if rate, unit, ok := cutNumber(rest); ok && rate > 0 && rate < 1e9 {
		if hasPrefix(unit, "s/") {
			b.stepTime = time.Duration(rate * float64(time.Second))
		} else {
			b.stepTime = time.Duration(float64(time.Second) / max(rate, 1e-6))
		}
	}
	_, b.postfix, _ = bytes.Cut(rest, []byte(", "))
	description, _, _ := bytes.Cut(line[:counterStart], []byte("|"))
	_, description = parsePrefix(bytes.TrimRight(description, "0123456789%"))
	b.description = bytes.Trim(description, ": ")
	return b, max(b.count, b.total) < maxBarCount
}

// findNextBar parses the first segment of text as a bar.
func findNextBar(text []byte) (bar, bool) {
	const maxBarBytes = 1024
	text = skipAny(text[:min(len(text), maxBarBytes)], "\r\n")
	if end := bytes.IndexAny(text, "\r\n"); end >= 0 {
		text = text[:end]
	}
	if index := bytes.IndexByte(text, '<'); index > len("00:04") && text[index-3] == ':' {
		return parseBar(text, index-3)
	}
	return bar{}, false
}

// readBar reads a bar, and returns the index after it, or zero if there is none.
func (d *decoder) readBar(line []byte, colonIndex int, isNested bool) int {
	b, ok := parseBar(line, colonIndex)
	if !ok {
		return 0
	}
	switch {
	case isNested:
	case hasPrefix(b.description, "Epoch "):
		d.readEpochBar(&b, line)
	case len(b.description) == 0 || string(b.description) == "Train":
		d.state.Bar.update(&b)
	}
	return b.end
}

func (s *barState) update(b *bar) {
	isNewLoop := b.total != s.Total || b.count < s.Count
	if isNewLoop {
		s.LoggedSteps = nil
	}
	// The bar was erased and redrawn with nothing in between: the printed line is buffered.
	isQueued := len(s.LoggedSteps) > 0 && s.LoggedSteps[len(s.LoggedSteps)-1] == b.count
	if s.IsCleared && !isNewLoop && !isQueued && s.isRedraw(b) && len(s.LoggedSteps) < maxLoggedSteps {
		s.LoggedSteps = append(s.LoggedSteps, b.count)
	}
	s.IsPresent, s.Count, s.Total, s.Elapsed, s.StepTime = true, b.count, b.total, b.elapsed, b.stepTime
}

// isRedraw reports whether next shows the same moment as the current bar, whose count may be out of date.
func (s *barState) isRedraw(next *bar) bool {
	lag := float64(next.count-s.Count) * float64(s.StepTime)
	return next.total == s.Total && next.count >= s.Count && next.elapsed-s.Elapsed <= time.Second && lag <= float64(maxBarLag)
}

func (d *decoder) trackBarClearing(line []byte, scan *lineScan) {
	if s := &d.state.Bar; s.IsPresent && !scan.isNested {
		s.IsCleared = len(skipSpaces(line)) == 0
	}
}

// readEpochBar emits a step for a bar described as "Epoch 3" or "Epoch 3/10", as Lightning's is.
func (d *decoder) readEpochBar(b *bar, line []byte) {
	epoch, rest, ok := cutInteger(b.description[len("Epoch "):])
	isOneBased := hasPrefix(rest, "/")
	if isOneBased {
		_, rest, _ = cutInteger(rest[1:])
	}
	if !ok || len(rest) > 0 || b.count == 0 || epoch >= maxBarCount {
		return
	}
	// Lightning draws each count twice, and only the second time with that batch's loss.
	if next, ok := findNextBar(d.following); ok && bytes.Equal(next.counter, b.counter) && bytes.Equal(next.description, b.description) {
		return
	}
	s := &d.state.Bar
	switch {
	case s.EpochSize == 0 || epoch < s.Epoch:
		s.EpochBase = epoch * b.total
		if isOneBased {
			s.EpochBase = max(0, epoch-1) * b.total
		}
		s.EpochSize = 0
	case epoch > s.Epoch:
		s.EpochBase += (epoch - s.Epoch) * s.EpochSize
		s.EpochSize = 0
	case b.total != s.EpochSize && b.total != 0:
		return // An evaluation loop with the same description.
	}
	s.Epoch, s.EpochSize = epoch, max(s.EpochSize, b.total, b.count)
	step := logstep.Builder{Step: s.EpochBase + b.count, Source: profile.ProgressBar, ScalerUnknown: true}
	if d.state.Source == profile.ProgressBar && step.Step == d.state.Step && !bytes.Contains(b.postfix, []byte("nan")) {
		return
	}
	d.readPostfix(&step, b.postfix)
	// A loss that is logged once per epoch stays on display. It is one measurement.
	if loss := step.Values[logstep.Loss]; step.Has(logstep.Loss) && loss == s.Loss && loss-loss == 0 {
		step.Clear(logstep.Loss)
	} else {
		s.Loss = loss
	}
	d.measureEpochStep(&step, b)
	d.emitStep(&step, line)
}

// measureEpochStep sets the step time. Lightning's rate is the mean since the start of the
// epoch, which a slow first batch inflates and which hides a late slowdown. The count divided
// by that rate is the elapsed time, and more precise than the displayed one while the count is low.
func (d *decoder) measureEpochStep(step *logstep.Builder, b *bar) {
	// The rate has two decimals, so that 0.005 is its rounding error.
	const maxRelativeError, rateError = 0.1, 0.005
	s, seconds := &d.state.Bar, b.stepTime.Seconds()
	if b.count == 1 {
		s.RateTimer = logstep.Timer{Step: step.Step - 1, Started: true}
	}
	if float64(b.count)*rateError*min(seconds, 1/seconds) <= maxRelativeError && seconds < maxBarCount/float64(b.count) {
		// The odd nanosecond marks the reading as finer than whole seconds.
		if mean := s.RateTimer.Measure(step.Step, b.count*int64(b.stepTime)|1); mean > 0 {
			step.Set(logstep.StepSeconds, mean.Round(time.Microsecond).Seconds())
		}
	}
	d.measureElapsed(step, b.elapsed)
}

// readPostfix reads a bar's "name=value, name=value".
func (d *decoder) readPostfix(step *logstep.Builder, postfix []byte) {
	var bestLoss logstep.LossPriority
	for pair := range bytes.SplitSeq(postfix, []byte(", ")) {
		name, text, _ := bytes.Cut(pair, []byte("="))
		metric, isUsed := d.metrics.Classify(name)
		if !isUsed {
			continue
		}
		value, _, ok := cutNumber(text)
		if ok && metric.Field != logstep.Loss {
			step.Set(metric.Field, value)
		} else if ok && metric.Priority > bestLoss {
			bestLoss = metric.Priority
			step.Replace(logstep.Loss, value)
		}
	}
}
