package ingest

import (
	"errors"
	"io/fs"
	"math"
	"slices"

	"monitord/internal/aggregate"
	"monitord/internal/profile"
	"monitord/watch"
)

// maxResumePoints bounds a stream's resume points. At the limit every second one is dropped, which
// only lengthens a replay.
const maxResumePoints = 256

// streamCheckpoint is the stored state of a stream.
type streamCheckpoint struct {
	watch.Cursor
	streamProgress
	// File identifies the file at Cursor.Path. It is zero in state format 1.
	File fileRecord `cbor:"File,omitzero"`
	// Allocation is a copy of the state of the stream's allocation, if it has one.
	Allocation *allocationState `cbor:"Allocation,omitempty"`
	// Resume is nil if the stream has never had a decoder.
	Resume *resumeState `cbor:"Resume,omitempty"`
}

// resumePoint is a position from which decoding can restart.
type resumePoint struct {
	Path string         `cbor:"Path"`
	At   watch.Position `cbor:"At"`
	// Ordinal is the aggregator's record count at that position.
	Ordinal  int64          `cbor:"Ordinal"`
	Origin   profile.Origin `cbor:"Origin"`
	Finished bool           `cbor:"Finished"`
	Decoder  []byte         `cbor:"Decoder,omitempty"`
}

// resumeState describes the content to replay: from the oldest record of an open step to the current position.
type resumeState struct {
	Format  string      `cbor:"Format"`
	From    resumePoint `cbor:"From"`
	Current resumePoint `cbor:"Here"`
	// Paths lists the files from From to Current.
	Paths      []string             `cbor:"Paths"`
	Aggregator aggregate.Checkpoint `cbor:"Folder"`
}

// recordResumePoint appends the current position to resumePoints, unless it is the last one.
func (s *stream) recordResumePoint() {
	if !s.isLive() {
		return
	}
	point := resumePoint{
		Path: s.follower.Path, At: s.follower.At, Ordinal: s.aggregator.RecordCount(),
		Origin: s.out.Origin, Finished: s.out.Finished,
	}
	if n := len(s.resumePoints); n > 0 && s.resumePoints[n-1].Path == point.Path && s.resumePoints[n-1].At == point.At {
		return
	}
	if resumable, ok := s.decoder.(profile.Resumable); ok {
		point.Decoder = resumable.Save()
	}
	if len(s.resumePoints) >= maxResumePoints {
		kept := s.resumePoints[:1]
		for i, other := range s.resumePoints[1:] {
			if i%2 == 1 || other.Path != kept[len(kept)-1].Path {
				kept = append(kept, other)
			}
		}
		s.resumePoints = kept
	}
	s.resumePoints = append(s.resumePoints, point)
}

// buildResumeState returns the state to resume from, and drops the resume points that it does not need.
func (s *stream) buildResumeState() *resumeState {
	if s.out == nil {
		return s.suspended
	}
	s.recordResumePoint()
	state := &resumeState{Format: s.Formats[s.format].Name, Aggregator: s.aggregator.Checkpoint()}
	for len(s.resumePoints) > 1 && s.resumePoints[1].Ordinal <= state.Aggregator.OldestOrdinal {
		s.resumePoints = s.resumePoints[1:]
	}
	state.From, state.Current = s.resumePoints[0], s.resumePoints[len(s.resumePoints)-1]
	for _, point := range s.resumePoints {
		state.Paths = append(state.Paths, point.Path)
	}
	state.Paths = slices.Compact(state.Paths)
	return state
}

func (s *stream) buildCheckpoint() *streamCheckpoint {
	checkpoint := &streamCheckpoint{Cursor: s.follower.Cursor, streamProgress: s.streamProgress, Resume: s.buildResumeState()}
	checkpoint.File = s.buildFileRecord()
	if s.allocation != nil {
		_, state, _ := s.allocations.getState(s.allocation)
		checkpoint.Allocation = &state
	}
	return checkpoint
}

func (s *stream) buildFileRecord() fileRecord {
	record := fileRecord{ModTime: s.follower.ModTime}
	if files := s.follower.Files(); len(files) > 0 && files[0].Path == s.follower.Path {
		record = newFileRecord(files[0])
	}
	record.Job, record.IsLive = s.job, s.HasOutput && !s.Historic
	return record
}

// suspend frees the decoder and the open records. resume reads them again.
func (s *stream) suspend() {
	s.suspended, s.decoderState = s.buildResumeState(), decoderState{}
}

// resume creates the decoder and rebuilds the open steps. It continues without those if their
// content no longer exists. If that cannot be read now, it returns the error and the stream stays suspended.
func (s *stream) resume() error {
	state := s.suspended
	if state == nil {
		s.resetDecoder()
		return nil
	}
	path := s.follower.Path
	for match, ok := s.formatMatch, true; ok; match, ok = s.matchNextFormat(path, match) {
		if s.Formats[match.format].Name == state.Format {
			s.formatMatch = match
		}
	}
	err := recoverPanic(func() error { return s.replay(state) })
	if _, isIOError := errors.AsType[*fs.PathError](err); isIOError && !errors.Is(err, fs.ErrNotExist) {
		s.decoderState = decoderState{}
		return err
	}
	if err != nil {
		s.EarlierRecordCount += state.Aggregator.RecordCount
		state.Current.Ordinal, s.PartialStepCount, s.LossPath = 0, partialStepsAfterLoss, state.From.Path
		if s.restoreDecoder(state.Current) != nil {
			s.resetDecoder()
		}
		s.out.Problemf(state.From.Path, "line %d: deleted or changed before it was read to its end; its open steps are skipped",
			state.From.At.Lines+1)
	} else if files := s.follower.Files(); len(files) > 0 && files[0].Path != path {
		s.LossPath = path // The files between may have been deleted too.
	}
	s.suspended = nil
	return nil
}

func (s *stream) restoreDecoder(point resumePoint) error {
	s.resetDecoder()
	s.out.Origin, s.out.Finished, s.resumePoints = point.Origin, point.Finished, []resumePoint{point}
	if s.out.Origin.Launch.Agent == "" {
		s.out.Origin.Launch = s.launch // State format 1 does not hold it.
	}
	if resumable, ok := s.decoder.(profile.Resumable); ok && point.Decoder != nil {
		return recoverPanic(func() error { return resumable.Resume(point.Decoder) })
	}
	return nil
}

// replay passes the records of the open steps to a new aggregator, and emits no message.
func (s *stream) replay(state *resumeState) error {
	if err := s.restoreDecoder(state.From); err != nil {
		return err
	}
	s.aggregator.Restore(state.Aggregator, state.From.Ordinal)
	if state.From.Path == state.Current.Path && state.From.At == state.Current.At {
		return nil
	}
	// The aggregator emits summaries during a replay only if the content has changed.
	defer func(count int) { s.messages = s.messages[:count] }(len(s.messages))
	position := state.From.At
	for i, path := range state.Paths {
		if i > 0 {
			position = watch.Position{}
			// This point only keeps path in Paths until Current is the oldest one needed.
			s.resumePoints = append(s.resumePoints, resumePoint{Path: path, Ordinal: state.Current.Ordinal})
		}
		endOffset := int64(math.MaxInt64)
		if path == state.Current.Path {
			endOffset = state.Current.At.Offset
		}
		var err error
		position, err = s.follower.Replay(path, position, endOffset, func(chunk watch.Chunk) error {
			err := s.decoder.Decode(path, chunk.FirstLine, chunk.Lines)
			s.out.Flush()
			s.takeNonRecordOutput(s.out)
			return err
		})
		if err != nil {
			return err
		}
	}
	if position != state.Current.At || s.aggregator.RecordCount() != state.Aggregator.RecordCount {
		return watch.ErrReplaced
	}
	s.resumePoints = append(s.resumePoints, state.Current)
	return nil
}
