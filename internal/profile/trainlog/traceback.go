package trainlog

import (
	"bytes"
	"path/filepath"
	"slices"
	"strings"

	"monitord/internal/profile"
)

const (
	tracebackHeader = "Traceback (most recent call last):"
	// maxOpenTracebacks bounds the tracebacks that are parsed at once. Processes interleave them.
	maxOpenTracebacks = 64
	// maxTracebackGap is the number of other lines after which an unfinished traceback is dropped.
	maxTracebackGap = 500
	// maxContinuationLines bounds the lines of an exception's message. NCCL and CANN state the cause after the first.
	maxContinuationLines = 12
	// maxMessageBytes bounds the part of a line that is matched against the signatures.
	maxMessageBytes    = 4096
	maxExceptionLength = 128
)

// traceback is a Python traceback whose exception line has not been read yet.
type traceback struct {
	Label   uint32          `cbor:"Label"`
	Failure profile.Failure `cbor:"Failure"`
	// Indent is the indentation of the header and the exception line. torchrun's summary indents both.
	Indent    int   `cbor:"Indent"`
	HasFrames bool  `cbor:"HasFrames"`
	IsIgnored bool  `cbor:"IsIgnored"`
	LastLine  int64 `cbor:"LastLine"`
}

// tracebackKind classifies the next traceback by a preceding line.
type tracebackKind uint8

const (
	plainTraceback tracebackKind = iota
	uncaughtTraceback
	ignoredTraceback
	chainedTraceback
)

type tracebackState struct {
	Open []traceback `cbor:"Open,omitempty"`
	// NextKind applies to a traceback of NextLabel that starts by line NextDeadline.
	NextKind      tracebackKind `cbor:"NextKind,omitempty"`
	NextLabel     uint32        `cbor:"NextLabel,omitempty"`
	NextDeadline  int64         `cbor:"NextDeadline,omitempty"`
	NextLocalRank int           `cbor:"NextLocalRank,omitempty"`
	// Last is the newest exception, printed by LastLabel at LastLine. Up to
	// ContinuationLines more lines may belong to its message.
	Last              profile.Failure `cbor:"Last,omitzero"`
	LastLabel         uint32          `cbor:"LastLabel,omitempty"`
	LastLine          int64           `cbor:"LastLine,omitempty"`
	ContinuationLines int             `cbor:"ContinuationLines,omitempty"`
	// IsLastDeferred is set while Last waits for the "what():" line of a C++ exception.
	IsLastDeferred bool `cbor:"IsLastDeferred,omitempty"`
}

func (s *tracebackState) isActive() bool { return len(s.Open) > 0 || s.ContinuationLines > 0 }

// newFailure returns an exception of the process that l's prefix identifies.
func newFailure(l *eventLine, certainty profile.Certainty) profile.Failure {
	return profile.Failure{
		Cause: profile.CauseException, Certainty: certainty, Rank: l.rank, LocalRank: l.localRank, Host: parseHost(l.host),
	}
}

func (d *decoder) expectTraceback(l *eventLine, kind tracebackKind) {
	const maxDistance = 4
	s := &d.state.Attempt.Tracebacks
	s.NextKind, s.NextLabel, s.NextDeadline, s.NextLocalRank = kind, l.label, d.lineNumber+maxDistance, profile.Unknown
}

// expectUncaughtTraceback reads the line before the traceback that Hydra or torch.multiprocessing.spawn prints for a fatal error.
func (d *decoder) expectUncaughtTraceback(l *eventLine) {
	d.expectTraceback(l, uncaughtTraceback)
	if rank, ok := findRankAfter(l.before, "-- Process "); ok {
		d.state.Attempt.Tracebacks.NextLocalRank = rank
	}
}

func (d *decoder) expectIgnoredTraceback(l *eventLine) { d.expectTraceback(l, ignoredTraceback) }
func (d *decoder) expectChainedTraceback(l *eventLine) { d.expectTraceback(l, chainedTraceback) }

func (d *decoder) readTracebackHeader(l *eventLine) {
	// A DataLoader's "Original Traceback" is part of the message of the exception before it.
	if len(skipSpaces(l.after)) > 0 || hasSuffix(l.before, "Original ") {
		return
	}
	if index := bytes.LastIndex(l.before, []byte("[rank")); index >= 0 {
		l.prefix, _ = parsePrefix(l.body[index:]) // The header follows another writer's unterminated line.
	}
	t := traceback{Label: l.label, Failure: newFailure(l, profile.Logged), LastLine: d.lineNumber}
	switch {
	case hasSuffix(l.before, "  traceback : "):
		t.Failure, t.Indent = d.newSummaryException(), 2
	case l.isUncaught && !l.isRayWorker:
		d.recordRankError(l.rank)
		t.Failure.Certainty = profile.Uncaught
	}
	s := &d.state.Attempt.Tracebacks
	if d.lineNumber <= s.NextDeadline && s.NextLabel == l.label {
		s.applyExpectation(&t)
	}
	s.NextDeadline, s.ContinuationLines = 0, 0
	s.Open = slices.DeleteFunc(s.Open, func(other traceback) bool { return other.Label == l.label })
	s.Open = append(s.Open[max(0, len(s.Open)+1-maxOpenTracebacks):], t)
}

func (s *tracebackState) applyExpectation(t *traceback) {
	switch s.NextKind {
	case uncaughtTraceback:
		t.Failure.Certainty = profile.Uncaught
		t.Failure.LocalRank = max(t.Failure.LocalRank, s.NextLocalRank)
	case ignoredTraceback:
		t.IsIgnored = true
	case chainedTraceback:
		// An exception that is raised while another is handled has the same cause.
		if s.LastLabel == t.Label && s.Last.Cause != "" {
			t.Failure, t.Indent = s.Last, 0
			t.Failure.Exception = ""
		}
	case plainTraceback:
	}
}

// readTracebackLine reads a frame, an exception line or the rest of an exception's message.
// It reports whether the line needs no other parser.
func (d *decoder) readTracebackLine(l *eventLine, hasExceptionName bool) bool {
	s := &d.state.Attempt.Tracebacks
	s.Open = slices.DeleteFunc(s.Open, func(t traceback) bool {
		return d.lineNumber-t.LastLine > maxTracebackGap || d.lineNumber < t.LastLine
	})
	text := skipSpaces(l.body)
	indent := len(l.body) - len(text)
	index := slices.IndexFunc(s.Open, func(t traceback) bool { return t.Label == l.label })
	if index < 0 && indent > 0 && l.isUncaught {
		// An indented line under the torchrun role "rank" parses as PyTorch's prefix, and may be source code.
		return d.readContinuation(l) || !hasPrefix(text, "what():")
	}
	if index < 0 {
		if name := cutExceptionName(l.body); hasExceptionName && hasExceptionSuffix(name) {
			d.readBareException(l, name)
			return true
		}
		return d.readContinuation(l)
	}
	t := &s.Open[index]
	if hasPrefix(text, `File "`) {
		d.readFrame(t, l, text)
		return true
	}
	if indent > t.Indent+1 || indent > 0 && t.Indent == 0 {
		return indent >= t.Indent+len("    ") // Source code and its markers.
	}
	name := cutExceptionName(text)
	isAdjacent := d.lineNumber-t.LastLine <= 3 && bytes.ContainsFunc(name, isLowercase)
	if len(name) == 0 || !hasExceptionSuffix(name) && !isAdjacent {
		return false
	}
	finished := *t
	s.Open = slices.Delete(s.Open, index, index+1)
	if !finished.IsIgnored {
		d.addException(l, finished.Failure, name)
	}
	return true
}

func isLowercase(c rune) bool { return c >= 'a' && c <= 'z' }

// trainingWords are the words in a frame, or in the log's file name, that show that a traceback is a trainer's.
var trainingWords = []string{
	"/torch/", "/torch_npu/", "/transformers/", "/deepspeed/", "lightning/", "/megatron/", "/mindspore/", "/mindformers/",
	"/verl/", "/nemo/", "train", "finetun", "fine_tun",
}

func (d *decoder) readFrame(t *traceback, l *eventLine, text []byte) {
	// The traceback of a handled exception starts at the frame that handles it. That of an
	// uncaught one starts at the main script.
	isMainScript := hasSuffix(text, "in <module>") && !bytes.Contains(text, []byte("-packages/"))
	if !t.HasFrames && !l.isRayWorker && (isMainScript || hasSuffix(text, "in _run_module_as_main")) {
		t.Failure.Certainty = max(t.Failure.Certainty, profile.Uncaught)
	}
	t.HasFrames, t.LastLine = true, d.lineNumber
	hasWord := func(word string) bool { return bytes.Contains(text, []byte(word)) }
	if !d.state.FromTraining && (l.isUncaught || slices.ContainsFunc(trainingWords, hasWord) || d.hasTrainingName()) {
		d.setFromTraining()
	}
}

func (d *decoder) hasTrainingName() bool {
	return slices.ContainsFunc(trainingWords, func(word string) bool { return strings.Contains(filepath.Base(d.path), word) })
}

// cutExceptionName returns the qualified class name that text starts with, if a colon or nothing follows it.
func cutExceptionName(text []byte) []byte {
	length := 0
	for length < len(text) && (isWordByte(text[length]) || text[length] == '.') {
		length++
	}
	name, rest := text[:length], text[length:]
	class := name[bytes.LastIndexByte(name, '.')+1:]
	// Ray prints "RayTaskError(ValueError):".
	isTerminated := len(skipSpaces(rest)) == 0 || rest[0] == ':' || rest[0] == '(' && hasSuffix(name, "RayTaskError")
	if length > maxExceptionLength || len(class) == 0 || !isLetter(class[0]) || !isTerminated {
		return nil
	}
	if len(class) == len(name) && isLowercase(rune(class[0])) {
		return nil
	}
	return name
}

func hasExceptionSuffix(name []byte) bool {
	return len(name) > len("Error") && hasSuffix(name, "Error") || hasSuffix(name, "Exception") || hasSuffix(name, "KeyboardInterrupt")
}

// readBareException reads an exception line that has no traceback.
func (d *decoder) readBareException(l *eventLine, name []byte) {
	s := &d.state.Attempt.Tracebacks
	if s.ContinuationLines > 0 && s.LastLabel == l.label && (hasPrefix(name, "nccl") || s.Last.Signature == "") {
		// The last line of a nested report, such as NCCL's or a DataLoader worker's.
		d.readContinuation(l)
		return
	}
	certainty := profile.Logged
	if !l.isRayWorker && (l.isUncaught || d.signatures.Match(l.body) != nil) {
		certainty = profile.Uncaught
	}
	d.addException(l, newFailure(l, certainty), name)
}

// addException completes failure from the exception line l, and emits it.
func (d *decoder) addException(l *eventLine, failure profile.Failure, name []byte) {
	failure.Exception = string(name)
	timestamp := d.findTimestamp(l.line[:len(l.line)-len(l.body)])
	if d.readLauncherException(l, &failure, timestamp) {
		return
	}
	d.classify(l, &failure)
	s := &d.state.Attempt.Tracebacks
	s.Last, s.LastLabel, s.LastLine = failure, l.label, d.lineNumber
	s.ContinuationLines, s.IsLastDeferred = maxContinuationLines, false
	if strings.HasSuffix(failure.Exception, "RayTaskError") || bytes.Contains(l.body, []byte(": Caught ")) {
		s.ContinuationLines = maxTracebackGap // The message is a whole traceback.
	}
	d.recordUnrankedError(&failure)
	d.addFailure(failure, d.lineNumber, timestamp)
}

// classify sets failure's cause from the signature of l, unless it has a more specific
// one, and reports whether it did. It also takes the identifiers that the message states.
func (d *decoder) classify(l *eventLine, failure *profile.Failure) bool {
	message := l.body[:min(len(l.body), maxMessageBytes)]
	readMessageIdentifiers(message, failure)
	found := d.signatures.Match(message)
	if found == nil || d.signatures.Index(found.Name) >= d.signatures.Index(failure.Signature) {
		return false
	}
	found.Apply(failure)
	return true
}

// readMessageIdentifiers reads the rank, host and step from Megatron's, CANN's and the NCCL watchdog's messages.
func readMessageIdentifiers(message []byte, failure *profile.Failure) {
	rank, isGlobal := findRankAfter(message, ", RankID:")
	if _, rest, found := bytes.Cut(message, []byte("Error: Rank ")); found {
		rank, rest, isGlobal = cutRank(rest)
		if host, found := bytes.CutPrefix(rest, []byte(", node ")); found && isGlobal {
			failure.Host = parseHost(host)
			_, iteration, _ := bytes.Cut(rest, []byte(", iteration "))
			failure.Step, _, _ = cutInteger(iteration)
		} else {
			isGlobal = isGlobal && hasPrefix(rest, ": found")
		}
	}
	if !isGlobal {
		rank, isGlobal = findRankAfter(message, "(default_pg) Rank ")
	}
	switch {
	case failure.Rank != profile.Unknown && !failure.RankInGroup:
	case isGlobal:
		failure.Rank, failure.RankInGroup = rank, false
	default:
		if rank, found := findRankAfter(message, "[Rank "); found {
			failure.Rank, failure.RankInGroup = rank, true
		}
	}
}

func findRankAfter(text []byte, label string) (rank int, found bool) {
	_, rest, _ := bytes.Cut(text, []byte(label))
	rank, _, found = cutRank(rest)
	return rank, found
}

// readContinuation emits the last exception again if a later line of its message gives a more specific cause.
func (d *decoder) readContinuation(l *eventLine) bool {
	s := &d.state.Attempt.Tracebacks
	if s.ContinuationLines == 0 {
		return false
	}
	s.ContinuationLines--
	text := skipSpaces(l.body)
	isWhat := s.IsLastDeferred && hasPrefix(text, "what():")
	isSource := len(l.body)-len(text) >= len("    ") && len(l.body)-len(text) < len("        ")
	// PyTorch's C++ logger prefixes only the first line of a message with the rank.
	isSameWriter := l.label == s.LastLabel || s.Last.Exception == "" && l.rank == profile.Unknown && l.localRank == s.Last.LocalRank
	if !isWhat && (!isSameWriter || isSource || s.IsLastDeferred || startsNativeMessage(text)) {
		return false
	}
	if !d.classify(l, &s.Last) && !isWhat {
		return false
	}
	s.IsLastDeferred = false
	d.recordUnrankedError(&s.Last)
	d.addFailure(s.Last, s.LastLine, 0)
	return true
}

// startsNativeMessage reports whether text starts a message of PyTorch's C++ logger, as in "[E901 10:05:00" or "[W socket.cpp".
func startsNativeMessage(text []byte) bool {
	return len(text) > 2 && text[0] == '[' && strings.IndexByte("IWEF", text[1]) >= 0 && (isDigit(text[2]) || text[2] == ' ')
}

// readTerminateMessage reads the first line of an uncaught C++ exception. The cause is on the next.
func (d *decoder) readTerminateMessage(l *eventLine) {
	if l.isQuoted() {
		return
	}
	s := &d.state.Attempt.Tracebacks
	s.Last = newFailure(l, profile.Uncaught)
	if name, _, found := bytes.Cut(l.after, []byte("'")); found && len(name) <= maxExceptionLength && bytes.IndexByte(name, ' ') < 0 {
		s.Last.Exception = string(name)
	}
	if strings.HasPrefix(s.Last.Exception, "c10::") {
		d.setFromTraining()
	}
	s.LastLabel, s.LastLine, s.ContinuationLines, s.IsLastDeferred = l.label, d.lineNumber, maxContinuationLines, true
}

// isLibraryError reports whether l starts as the error messages of PyTorch, CANN and MindSpore do.
func (l *eventLine) isLibraryError() bool {
	text := skipSpaces(l.body)
	isCANNCode := len(text) > len("EI0002") && text[0] == 'E' && countDigits(text[2:]) == len("0002")
	return isCANNCode || startsNativeMessage(text) || hasPrefix(text, "[Rank ") || hasPrefix(text, "[PG ") ||
		hasPrefix(text, "[ERROR]") || hasPrefix(text, "[CRITICAL]") || hasPrefix(text, "what():")
}

// readWatchdogError reads the message with which NCCL's or HCCL's watchdog aborts the process.
func (d *decoder) readWatchdogError(l *eventLine) {
	if !l.isLibraryError() {
		return
	}
	failure := newFailure(l, profile.Uncaught)
	d.classify(l, &failure)
	if failure.Signature == "" {
		failure.Certainty = profile.Logged // The cause is on other lines.
	}
	s := &d.state.Attempt.Tracebacks
	s.Last, s.LastLabel, s.LastLine = failure, l.label, d.lineNumber
	s.ContinuationLines, s.IsLastDeferred = maxContinuationLines, false
	d.addFailure(failure, d.lineNumber, d.findTimestamp(l.line))
}

// errorLevels mark a line as the report of an error.
var errorLevels = []string{"ERROR", "CRITICAL", "FATAL", "NCCL WARN", "NVRM: "}

// readLoggedError reads a line that has a signature but is no exception. It can explain a failure, and never shows one.
func (d *decoder) readLoggedError(l *eventLine) {
	isSource := hasPrefix(l.body, "    ") && !hasPrefix(l.body, "        ")
	failure := newFailure(l, profile.Logged)
	if isSource || !d.classify(l, &failure) {
		return
	}
	isCustom := d.signatures.Index(failure.Signature) < len(d.customSignatures)
	isReport := len(l.before) == 0 || slices.ContainsFunc(errorLevels, func(level string) bool {
		return bytes.Contains(l.before, []byte(level))
	})
	if !isCustom && !l.isLibraryError() && (!isReport || l.isQuoted()) {
		return
	}
	timestamp := d.findTimestamp(l.line)
	d.addFailure(failure, d.lineNumber, timestamp)
	isTimeout := failure.Cause == profile.CauseTimeout && (isCustom || l.isLibraryError() && failure.Signature == "collective timeout")
	if isTimeout && !d.state.Attempt.isCancelled() {
		d.addTimeout(timestamp)
	}
}

// Signal numbers on Linux.
const (
	sigill  = 4
	sigabrt = 6
	sigbus  = 7
	sigfpe  = 8
	sigkill = 9
	sigsegv = 11
	sigterm = 15
)

// parseSignalName returns the signal whose strsignal(3) description starts text, or zero.
func parseSignalName(text []byte) int {
	for _, s := range []struct {
		description string
		number      int
	}{
		{"Segmentation fault", sigsegv}, {"Aborted", sigabrt}, {"Killed", sigkill}, {"Bus error", sigbus},
		{"Floating point exception", sigfpe}, {"Illegal instruction", sigill}, {"Terminated", sigterm},
	} {
		if hasPrefix(text, s.description) {
			return s.number
		}
	}
	return 0
}

// readFatalSignal reads faulthandler's "Fatal Python error: Aborted", or a shell's "run.sh: line 9: 4551 Killed   python".
func (d *decoder) readFatalSignal(l *eventLine) {
	text := bytes.TrimPrefix(l.body, []byte("Fatal Python error: "))
	if _, rest, found := bytes.Cut(text, []byte(": line ")); found && !l.isQuoted() {
		text = skipAny(rest, "0123456789: ")
	}
	failure := newFailure(l, profile.Uncaught)
	failure.Cause, failure.Signal = profile.CauseSignal, parseSignalName(text)
	if failure.Signal != 0 && !l.isRayWorker {
		d.addFailure(failure, d.lineNumber, 0)
	}
}
