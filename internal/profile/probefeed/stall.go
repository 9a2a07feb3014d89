package probefeed

import (
	"bytes"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"monitord/internal/archive"
	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/internal/profile/flightrec"
)

// maxStackDepth bounds the frames of a stack. The innermost are kept.
const maxStackDepth = 64

var (
	// "checkpoint" alone is also the name of activation checkpointing, which isTrainingHelper excludes.
	checkpointFunction = regexp.MustCompile(`(?i)(^|_)(save|ckpt|checkpoint(ing)?|snapshot|persist|upload)(_|$)`)
	evaluationFunction = regexp.MustCompile(`(?i)(^|_)(eval|evaluate|evaluation|val|validate|validation)(_|$)|^(test|predict|generate|estimate_loss)(_(step|loop|model|epoch))?$`)
	compilerFile       = regexp.MustCompile(`/torch/(_dynamo/convert_frame|_inductor/(compile_fx|async_compile|codecache)|utils/cpp_extension)\.py$|/triton/(compiler/|runtime/autotuner)`)
)

// decodeStall returns the stall even if the embedded Flight Recorder dump yields an error.
func decodeStall(record *Record, rank int) (*profile.Stall, error) {
	stall := &profile.Stall{
		Time: record.Time, Step: record.Step, Duration: time.Duration(record.Duration), Idle: time.Duration(record.Idle),
		Activity: classifyActivity(record), Collective: truncateName(record.Collective), DeviceBusy: record.DeviceBusy,
		HoldsGIL: record.HoldsGIL, Stopped: record.Stopped,
	}
	for _, frame := range record.Stack[:min(len(record.Stack), maxStackDepth)] {
		frame.Function, frame.File = truncateName(frame.Function), truncateName(frame.File)
		stall.Stack = append(stall.Stack, frame)
	}
	if len(record.FlightRecorder) == 0 {
		return stall, nil
	}
	ring, err := archive.Decompress(bytes.NewReader(record.FlightRecorder))
	if err == nil {
		stall.Dump, err = flightrec.Decode(ring, rank, time.Unix(0, record.Time))
	}
	if err != nil {
		return stall, fmt.Errorf("the Flight Recorder dump of a stall: %w", err)
	}
	// The stall's own Idle shows whether the rank is running.
	stall.Dump.Running = false
	return stall, nil
}

// classifyActivity uses the phase that the probe states, or else the names of the functions that the
// training loop has called. The loop's own callers, such as train_and_evaluate, are not evidence.
func classifyActivity(record *Record) profile.StallActivity {
	frames := record.Stack[:min(max(record.InnerFrames, 0), len(record.Stack))]
	hasFunction := func(pattern *regexp.Regexp) bool {
		return slices.ContainsFunc(frames, func(frame profile.StackFrame) bool {
			return pattern.MatchString(frame.Function) && !isTrainingHelper(frame)
		})
	}
	switch {
	case record.Phase == model.CauseCheckpoint:
		return profile.Checkpointing
	case record.Phase == model.CauseEval || hasFunction(evaluationFunction):
		return profile.Evaluating
	case record.Phase != "backward" && hasFunction(checkpointFunction):
		return profile.Checkpointing
	case slices.ContainsFunc(frames, func(frame profile.StackFrame) bool { return compilerFile.MatchString(frame.File) }):
		return profile.Compiling
	case record.OutsideLoop:
		return profile.OutsideLoop
	default:
		return profile.Training
	}
}

// isTrainingHelper reports whether frame runs in ordinary steps, although its name suggests otherwise.
func isTrainingHelper(frame profile.StackFrame) bool {
	name := strings.ToLower(frame.Function)
	isActivationCheckpoint := strings.Contains(name, "forward") || strings.Contains(name, "activation") ||
		strings.Contains(frame.File, "/torch/utils/checkpoint.py") || strings.Contains(frame.File, "/tensor_parallel/") ||
		strings.Contains(frame.File, "activation_checkpoint")
	return isActivationCheckpoint || name == "_maybe_log_save_evaluate"
}
