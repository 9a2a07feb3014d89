package ingest

import (
	"cmp"
	"slices"

	"monitord/internal/model"
	"monitord/internal/profile"
)

// pacingState orders the reads of a stream relative to the other streams of its job.
type pacingState struct {
	// hasMore is set while there may be something to read now.
	hasMore bool
	// watermark is the end time of the newest step summary, or a log's newest step number.
	watermark int64
	// readPhase, if positive, makes a log wait for the logs with a lower one.
	readPhase  int
	firstBatch *deferredBatch
}

// deferredBatch is a stream's first batch. It is deferred until the pacer has its start time,
// since the stream may be a later attempt of a rank that is still being read.
type deferredBatch struct {
	messages  []model.Message
	watermark int64
}

// readBatch is advance, except that it returns a stream's first step summaries one call later.
func (s *stream) readBatch() []model.Message {
	if deferred := s.firstBatch; deferred != nil {
		s.firstBatch, s.watermark = nil, deferred.watermark
		return deferred.messages
	}
	isFirst := s.watermark == 0
	messages := s.advance(minReadBytes)
	index := slices.IndexFunc(messages, func(m model.Message) bool { return m.Summary != nil })
	if !isFirst || index < 0 {
		return messages
	}
	s.firstBatch = &deferredBatch{messages: messages, watermark: s.watermark}
	s.watermark, s.hasMore = messages[index].Summary.Start, true
	return nil
}

// pacer selects the streams of one feed with the lowest watermarks, so that the ranks' steps arrive
// together and few summaries wait for their frame.
type pacer struct {
	// stride is how far slowestStream advanced from startWatermark in its last batch.
	stride         int64
	slowestStream  *stream
	startWatermark int64
}

// selectStreams returns the streams within two strides of the lowest watermark, lowest first.
// All of streams have more to read. It sorts them in place.
func (p *pacer) selectStreams(streams []*stream) (selected []*stream) {
	if p.slowestStream != nil && p.startWatermark > 0 {
		p.stride = max(0, p.slowestStream.watermark-p.startWatermark)
	}
	p.slowestStream = nil
	if len(streams) == 0 {
		return nil
	}
	slices.SortStableFunc(streams, func(a, b *stream) int { return cmp.Compare(a.watermark, b.watermark) })
	p.slowestStream, p.startWatermark = streams[0], streams[0].watermark
	selectedRanks := map[int]bool{}
	for _, s := range streams {
		if (s.watermark-p.startWatermark)/2 > p.stride {
			break
		}
		rank := s.Rank
		if s.out != nil {
			rank = s.out.Origin.Rank
		}
		if s.firstBatch == nil || rank == profile.Unknown || !selectedRanks[rank] {
			selected = append(selected, s)
		}
		selectedRanks[rank] = true
	}
	return selected
}
