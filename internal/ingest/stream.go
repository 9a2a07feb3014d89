package ingest

import (
	"cmp"
	"errors"
	"slices"
	"strings"
	"time"

	"monitord/internal/aggregate"
	"monitord/internal/archive"
	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/watch"
)

const (
	// maxReadBytes bounds one batch of a stream in which no step closes.
	maxReadBytes = 16 << 20
	// partialStepsAfterLoss is the number of steps after lost records that are marked partial: the
	// one that lost them, and the next, since records are not written in time order.
	partialStepsAfterLoss = 2
)

// stream decodes and aggregates the files of one tailed unit. One goroutine uses it at a time.
type stream struct {
	*reader
	sourceIdentity
	streamProgress
	decoderState
	pacingState
	follower *watch.Follower
	// suspended holds what resume needs while decoderState is empty. It is nil before the first read.
	suspended *resumeState
	// growth is nil unless the files may still grow.
	growth *streamGrowth
	// isScanner is set for a temporary copy of a stream, which does not call the Tap.
	isScanner bool
	// readErr is why the last read failed, or nil.
	readErr error
	// messages holds the output of the current batch.
	messages []model.Message
}

// streamProgress is the persistent state of a stream, apart from its position.
type streamProgress struct {
	// EarlierRecordCount counts the records of the aggregators before the current one.
	EarlierRecordCount int64 `cbor:"Earlier"`
	// HasOutput is set once the stream has yielded training output.
	HasOutput bool `cbor:"Useful"`
	// Ended is set once the stream's open steps have been closed, until it yields more.
	Ended bool `cbor:"Over"`
	// Unrecognized is set when no format accepts the content.
	Unrecognized bool `cbor:"Foreign"`
	// Historic and State are those of the last message.
	Historic bool              `cbor:"Historic"`
	State    model.StreamState `cbor:"State,omitempty"`
	// HasGrown is set once a running writer has been observed.
	HasGrown bool `cbor:"HasGrown,omitempty"`
	// EventTime is the newest timestamp of the last batch that had one.
	EventTime int64 `cbor:"EventTime,omitempty"`
	// PartialStepCount counts the next steps that may have lost records.
	PartialStepCount int `cbor:"Torn,omitempty"`
	// LastStep is the number of the last step summary. LossPath is the file whose loss followed that.
	LastStep int64  `cbor:"LastStep,omitempty"`
	LossPath string `cbor:"LossPath,omitempty"`
	// FormerUnit is the Source.Unit of a log before its first rename, or empty.
	FormerUnit string `cbor:"FormerUnit,omitempty"`
	// SparseWarningPath is the last file whose NUL bytes were reported.
	SparseWarningPath string `cbor:"Holed,omitempty"`
}

// decoderState is the part of a stream that suspend frees.
type decoderState struct {
	out        *profile.Stream
	decoder    profile.LineDecoder
	aggregator *aggregate.Aggregator
	// resumePoints leads from the oldest record of an open step to the current position.
	resumePoints []resumePoint
}

func (r *reader) newStream(identity sourceIdentity) *stream {
	s := &stream{reader: r, sourceIdentity: identity}
	s.follower = watch.NewFollower(r.tree, nil, watch.Cursor{}, s)
	s.follower.IsComplete = true
	return s
}

// newScanner returns a copy of a stream that has not been read yet.
func (s *stream) newScanner() *stream {
	scanner := s.newStream(s.sourceIdentity)
	scanner.isScanner = true
	for _, file := range s.follower.Files() {
		scanner.applyChange(watch.Change{File: file})
	}
	return scanner
}

func (s *stream) applyChange(change watch.Change) {
	s.follower.Apply(change)
	s.hasMore = true
}

func (s *stream) isLive() bool { return s.growth != nil }

func (s *stream) isStarted() bool { return s.follower.Path != "" }

func (s *stream) isLog() bool { return s.Feed.Info().Payload == profile.LogEntries }

func (s *stream) newestModTime() time.Time { return newestModTime(s.follower.Files()) }

func (s *stream) unreadBytes() int64 {
	if s.Unrecognized {
		return 0
	}
	return s.follower.UnreadBytes()
}

func (s *stream) fitsInOneBatch() bool {
	isCompressed := func(file watch.File) bool { return strings.HasSuffix(file.Path, archive.GzipSuffix) }
	return s.unreadBytes() < minReadBytes && !slices.ContainsFunc(s.follower.Files(), isCompressed)
}

// currentSource returns the Source of a message without a step summary.
func (s *stream) currentSource() model.Source {
	switch {
	case s.out == nil:
		return s.source(s.newOutput())
	case s.watermark > 0:
		return s.summarySource(s.out)
	}
	return s.source(s.out)
}

// advance reads at least minBytes, and then until a step closes, and returns the messages.
func (s *stream) advance(minBytes int64) []model.Message {
	s.readErr = nil
	if s.out == nil {
		if s.readErr = s.resume(); s.readErr != nil {
			s.hasMore = false
			return s.finishBatch(false)
		}
	}
	bytesBefore, recordsBefore := s.follower.BytesRead, s.EarlierRecordCount+s.aggregator.RecordCount()
	s.readFiles(minBytes)
	isGrowing := false
	if s.isLive() {
		isGrowing = s.classifyBatch(s.follower.BytesRead - bytesBefore)
		if s.completeIfHistoric() {
			s.readFiles(minBytes)
		}
	}
	s.hasMore, s.readErr = s.follower.State() == watch.Ready, s.follower.Err()
	hasNewRecords := s.EarlierRecordCount+s.aggregator.RecordCount() != recordsBefore
	s.Ended = s.Ended && !hasNewRecords
	if s.follower.State() == watch.AtEnd && (s.follower.IsComplete || s.out.Finished) {
		s.finishSteps()
		s.follower.Release()
	} else if hasNewRecords {
		s.appendProgress(s.aggregator.Progress())
	}
	return s.finishBatch(isGrowing)
}

func (s *stream) readFiles(minBytes int64) {
	startBytes, watermark, recordCount := s.follower.BytesRead, s.watermark, s.aggregator.RecordCount()
	isEnough := func() bool {
		count := s.follower.BytesRead - startBytes
		hasOpenStep := s.watermark == watermark && s.aggregator.RecordCount() != recordCount
		return count >= maxReadBytes || count >= minBytes && !hasOpenStep
	}
	s.follower.Read(isEnough)
	for !s.isLive() && s.follower.State() == watch.Failed {
		s.excludeUnreadableFile()
		s.follower.Read(isEnough)
	}
	s.flushDecoderOutput()
}

// excludeUnreadableFile skips a file of finished output, which is not retried.
func (s *stream) excludeUnreadableFile() {
	problem := newUnreadableProblem(s.follower.Path, s.follower.Err())
	s.messages = append(s.messages, newExclusionMessage(s.currentSource(), model.StreamUnreadable, problem))
	s.follower.SkipFile()
}

// finishBatch sets the job and the stream state of the batch's messages, and returns them.
func (s *stream) finishBatch(isGrowing bool) []model.Message {
	messages := s.messages
	s.messages = nil
	if s.isLive() {
		messages = s.annotateLiveBatch(messages, isGrowing)
	}
	age := s.ageOf(time.Unix(0, s.follower.ModTime))
	for i := range messages {
		messages[i].Historic, messages[i].Age = s.Historic, age
		messages[i].Source.Unit = cmp.Or(s.FormerUnit, messages[i].Source.Unit)
	}
	return messages
}

// finishSteps closes the open steps of a stream that is not expected to grow.
func (s *stream) finishSteps() {
	if s.Ended {
		return
	}
	// Closing the open steps discards the position at which the rank stopped, which locates a hang.
	progress := s.aggregator.Progress()
	if err := recoverPanic(func() error { s.aggregator.Finish(); return nil }); err != nil {
		s.out.Problemf(s.follower.Path, "%v; the last step is skipped", err)
	}
	if !s.isLive() && s.follower.BytesRead == 0 && !s.isLog() && len(s.messages) == 0 {
		s.out.Problemf(s.follower.Path, "empty; its rank is missing")
	}
	s.flushDecoderOutput()
	if s.Tap.End != nil && !s.Unrecognized && !s.isScanner {
		s.Tap.End(s.summarySource(s.out), s.out)
	}
	s.Ended = true
	if s.HasOutput || s.Rank != profile.Unknown {
		s.appendProgress(progress)
	}
	if !s.out.Finished && s.aggregator.RecordCount() > 0 {
		s.PartialStepCount = 1 // If the stream grows after all, its next step lacks the records so far.
	}
	s.resetAggregator()
}

func (s *stream) appendProgress(progress model.Progress) {
	if s.watermark == 0 && !s.Ended && s.resolveJob(&s.out.Origin) != s.job {
		return // Until a step has closed, a wider communicator may show that the job has more hosts.
	}
	progress.Records += s.EarlierRecordCount
	progress.Finished, progress.Exhausted = s.out.Finished, s.Ended
	s.messages = append(s.messages, model.Message{Source: s.currentSource(), Progress: &progress})
}

// flushDecoderOutput moves everything but records from the decoder to the batch.
func (s *stream) flushDecoderOutput() {
	s.flushSummaries()
	m, hasContent := s.takeNonRecordOutput(s.out)
	s.HasOutput = s.HasOutput || isTrainingOutput(&m) || s.aggregator.RecordCount() > 0
	if n := len(m.Logged); n > 0 && s.aggregator.RecordCount() == 0 {
		s.watermark = max(s.watermark, m.Logged[n-1].Step)
	}
	if hasContent {
		s.messages = append(s.messages, m)
	}
}

func (s *stream) emit(summary *model.StepSummary, records []profile.Record) {
	if s.PartialStepCount > 0 && summary.Boundary != model.Unsegmented {
		summary.Partial = true
		s.PartialStepCount--
	}
	if count := summary.Step - s.LastStep - 1; s.LossPath != "" && s.LastStep > 0 && count > 1 {
		s.out.Problemf(s.LossPath, "%d steps (%d to %d) were lost before they were read; keep output for longer",
			count, s.LastStep+1, summary.Step-1)
	}
	s.LastStep, s.LossPath = summary.Step, ""
	source := s.summarySource(s.out)
	if s.Tap.Step != nil && !s.isScanner {
		s.Tap.Step(source, s.out, summary, records)
	}
	s.watermark = max(s.watermark, summary.End())
	s.messages = append(s.messages, model.Message{Source: source, Summary: summary})
}

func (s *stream) resetDecoder() {
	s.out = s.newOutput()
	s.decoder = s.Formats[s.format].NewLineDecoder(s.out)
	s.aggregator, s.resumePoints = aggregate.New(s.out, s.emit), nil
}

func (s *stream) resetAggregator() {
	s.EarlierRecordCount += s.aggregator.RecordCount()
	s.aggregator, s.resumePoints = aggregate.New(s.out, s.emit), nil
}

// discardOpenSteps drops the open steps, after records were lost.
func (s *stream) discardOpenSteps() {
	s.resetAggregator()
	s.PartialStepCount = partialStepsAfterLoss
}

// skipToEnd skips all but the last margin bytes of the stream, and returns the number of skipped bytes.
func (s *stream) skipToEnd(margin int64) int64 {
	skipped := s.follower.SkipToEnd(margin)
	if skipped > 0 {
		s.discardOpenSteps()
	}
	return skipped
}

// Framing implements watch.Consumer.
func (s *stream) Framing() watch.Framing {
	format := &s.Formats[s.format]
	return watch.Framing{MaxLength: profile.MaxLine, SplitAtCR: format.SplitAtCR, Split: format.Frame}
}

// BeforeChunk implements watch.Consumer.
func (s *stream) BeforeChunk() { s.recordResumePoint() }

// Consume implements watch.Consumer.
func (s *stream) Consume(chunk watch.Chunk) {
	path := s.follower.Path
	if chunk.TooLong {
		s.out.Problemf(path, "line %d: longer than %d MiB; skipped", chunk.FirstLine, profile.MaxLine>>20)
	}
	if chunk.NULCount > 0 && (s.HasOutput || !s.isLog()) && s.SparseWarningPath != path {
		s.SparseWarningPath = path
		s.out.Problemf(path, "line %d or later: NUL bytes in place of data, or UTF-16 with no byte order mark; they are skipped",
			chunk.FirstLine)
	}
	if len(chunk.Lines) == 0 {
		return
	}
	s.out.Finished = s.out.Finished && !s.Ended // Output after a clean stop belongs to a new run.
	err := recoverPanic(func() error {
		defer s.out.Flush()
		return s.decoder.Decode(path, chunk.FirstLine, chunk.Lines)
	})
	if errors.Is(err, profile.ErrFormatMismatch) {
		s.tryNextFormat()
		return
	}
	if err != nil {
		s.out.Records = nil
		s.out.Problemf(path, "lines %d to %d: %v; skipped", chunk.FirstLine, s.follower.At.Lines, err)
		s.discardOpenSteps()
	}
	s.Ended = s.Ended && len(s.out.Logged) == 0
	s.HasOutput = s.HasOutput || s.aggregator.RecordCount() > 0 || len(s.out.Logged) > 0
}

// tryNextFormat restarts the current file with the next format that matches its path, if there is one.
func (s *stream) tryNextFormat() {
	next, ok := s.matchNextFormat(s.follower.Path, s.formatMatch)
	s.Unrecognized = !ok
	if ok {
		s.formatMatch = next
		s.follower.Rewind()
	}
	s.resetDecoder()
}

// IsDiscarding implements watch.Consumer.
func (s *stream) IsDiscarding() bool { return s.Unrecognized }

// IsConfirmed implements watch.Consumer. It reports whether the stream is known to be a job's output,
// and does not merely have a matching name.
func (s *stream) IsConfirmed() bool {
	return !s.Unrecognized && (s.HasOutput || s.Rank != profile.Unknown)
}

// OwnsFile implements watch.Consumer. The numbered log of one rank does not own that of another.
func (s *stream) OwnsFile(path string) bool {
	return archive.Parse(s.Unit).Number == "" ||
		strings.TrimSuffix(path, archive.GzipSuffix) == strings.TrimSuffix(s.Unit, archive.GzipSuffix)
}

// HandleRename implements watch.Consumer.
func (s *stream) HandleRename(oldPath, newPath string) {
	for i := range s.resumePoints {
		if s.resumePoints[i].Path == oldPath {
			s.resumePoints[i].Path = newPath
		}
	}
}

// HandleReplacement implements watch.Consumer.
func (s *stream) HandleReplacement() {
	if s.Unrecognized {
		s.formatMatch, _ = s.matchFormat(s.follower.Path, 0)
		s.Unrecognized = false
		s.resetDecoder()
	}
}

// HandleProblem implements watch.Consumer.
func (s *stream) HandleProblem(path, message string, isGap bool) {
	s.out.Problemf(path, "%s", message)
	if isGap {
		s.LossPath = path
		s.discardOpenSteps()
	}
}
