package model

import "monitord/internal/profile"

// SummaryDecoder is a profile.LineDecoder whose input already holds per-step totals, so that it
// yields summaries instead of records.
type SummaryDecoder interface {
	// TakeSummaries returns the summaries decoded since the last call, and the latest
	// stall report if one was decoded after them.
	TakeSummaries() ([]*StepSummary, *profile.Stall)
}

// WorkPhases are the phases of a step that run the model. A feed that has no kernels lists them in their place.
var WorkPhases = []string{"forward", "backward", "optimizer", "graph"}
