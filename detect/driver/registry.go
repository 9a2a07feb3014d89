package driver

import (
	"monitord/detect"
	"monitord/detect/coverage"
	"monitord/detect/imbalance"
	"monitord/detect/loss"
	"monitord/detect/slowlink"
	"monitord/detect/slowrank"
	"monitord/detect/stall"
	"monitord/detect/steptime"
	"monitord/internal/alert"
)

// To register a detector, add a field with a new key to feedState or logState, and
// add that field to the type's listDetectors.

// feedState holds the detectors of one attempt of one feed of frames.
type feedState struct {
	detect.Run
	slowrank.Detector                    // embedded, because format 1 stores its keys at this level
	SlowLink          slowlink.Detector  `cbor:"Links"`
	StepTime          steptime.Detector  `cbor:"Pace"`
	Stall             stall.Detector     `cbor:"Stall"`
	Imbalance         imbalance.Detector `cbor:"Imbalance"`
	Coverage          coverage.Detector  `cbor:"Blind"`
}

// listDetectors returns the detectors in evaluation order. Those that read
// Context.Stages must follow slowrank's.
func (f *feedState) listDetectors() []detect.Detector {
	return []detect.Detector{&f.Coverage, &f.Detector, &f.SlowLink, &f.StepTime, &f.Stall, &f.Imbalance}
}

// logState holds the detectors of one attempt's training log.
type logState struct {
	Attempt   alert.Attempt        `cbor:"Attempt"`
	StepCount int                  `cbor:"Lines"`
	Loss      loss.Detector        `cbor:"Loss"`
	StepTime  steptime.LogDetector `cbor:"Pace"`
}

func (l *logState) listDetectors() []detect.Detector {
	return []detect.Detector{&l.Loss, &l.StepTime}
}
