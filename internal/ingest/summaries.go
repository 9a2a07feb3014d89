package ingest

import "monitord/internal/model"

// flushSummaries emits the output of a decoder that yields step summaries instead of records.
func (s *stream) flushSummaries() {
	decoder, ok := s.decoder.(model.SummaryDecoder)
	if !ok {
		return
	}
	summaries, stall := decoder.TakeSummaries()
	s.HasOutput = s.HasOutput || len(summaries) > 0 || stall != nil
	for _, summary := range summaries {
		s.emit(summary, nil)
	}
	if stall != nil {
		s.messages = append(s.messages, model.Message{Source: s.source(s.out), Stall: stall})
	}
}
