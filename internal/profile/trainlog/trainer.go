package trainlog

import (
	"bytes"
	"iter"

	"monitord/internal/profile"
	"monitord/internal/profile/internal/logstep"
)

// iterateDictionary yields the keys and values of a flat Python dictionary, given the text after its opening brace.
func iterateDictionary(text []byte) iter.Seq2[[]byte, []byte] {
	return func(yield func(key, value []byte) bool) {
		for hasPrefix(text, "'") {
			key, rest, found := bytes.Cut(text[1:], []byte("': "))
			if !found || !yield(key, bytes.TrimPrefix(rest, []byte("'"))) {
				return
			}
			_, text, _ = bytes.Cut(rest, []byte(", "))
		}
	}
}

// readTrainerLine reads the dictionary that transformers' Trainer prints, whose first key
// is at line[start]. It returns the number of bytes to skip.
func (d *decoder) readTrainerLine(line []byte, start int, timestamp int64) int {
	text, _, _ := bytes.Cut(line[start:], []byte("}"))
	step := logstep.Builder{Time: timestamp, ScalerUnknown: true}
	var isNumbered, hasEpoch bool
	for key, value := range iterateDictionary(text) {
		switch string(key) {
		case "loss":
			d.readValue(&step, logstep.Loss, value)
		case "grad_norm":
			d.readValue(&step, logstep.GradNorm, value)
		case "learning_rate":
			d.readValue(&step, logstep.LearningRate, value)
		case "train_tokens_per_second", "throughput":
			d.readValue(&step, logstep.Throughput, value)
		case "epoch":
			d.state.Bar.TrainerEpoch, _, hasEpoch = cutNumber(value)
		case "global_step/max_steps", "global_step", "step", "iteration":
			step.Step, _, isNumbered = cutInteger(value)
		case "reward", "objective/kl":
			step.PolicyLoss = true
		}
	}
	// Keras and user code print dictionaries that start with 'loss' too.
	if step.Has(logstep.Loss) && (isNumbered || hasEpoch) {
		if !isNumbered {
			d.numberTrainerStep(&step)
		}
		if s := &d.state.Bar; s.IsPresent && step.Step >= s.Count {
			d.measureTrainerStep(&step)
		}
		d.emitStep(&step, line)
	}
	return max(0, len(text)-len("'loss':"))
}

// numberTrainerStep takes the step from the progress bar, since Trainer's line does not state it.
func (d *decoder) numberTrainerStep(step *logstep.Builder) {
	s := &d.state.Bar
	next, hasNext := findNextBar(d.following)
	if s.IsCleared && hasNext {
		s.LoggedSteps = nil // The line stands alone between an erasure and a redraw, so stdout is unbuffered.
	}
	switch {
	case len(s.LoggedSteps) > 0:
		step.Step, s.LoggedSteps = s.LoggedSteps[0], s.LoggedSteps[1:]
	case s.IsPresent && hasNext && s.isRedraw(&next):
		step.Step = next.count
	case s.IsPresent && s.StepTime < maxBarLag && d.state.HasSteps && s.Count == d.state.Step:
		step.Step = s.Count + 1
	case s.IsPresent:
		step.Step = max(1, s.Count)
	default:
		step.Source, step.Step = profile.AuxiliaryLine, 1
		if d.state.Source == profile.AuxiliaryLine && !d.state.Attempt.HasEnded {
			step.Step = d.state.Step + 1
		}
	}
}

// measureTrainerStep sets the step time from the bar: from its elapsed time where whole
// seconds are precise enough, and otherwise from its smoothed rate.
func (d *decoder) measureTrainerStep(step *logstep.Builder) {
	s := &d.state.Bar
	d.measureElapsed(step, s.Elapsed)
	d.state.ElapsedTimer = logstep.Timer{Step: step.Step, Clock: int64(s.Elapsed), Started: true}
	step.Set(logstep.StepSeconds, s.StepTime.Seconds())
}

// readEvaluationLine drops the queued step of a buffered evaluation line, unless a training line shared that step.
func (d *decoder) readEvaluationLine(text []byte) {
	s := &d.state.Bar
	_, value, _ := bytes.Cut(text, []byte("'epoch': "))
	epoch, _, ok := cutNumber(bytes.TrimPrefix(value, []byte("'")))
	if ok && epoch != s.TrainerEpoch && len(s.LoggedSteps) > 0 {
		s.LoggedSteps, s.TrainerEpoch = s.LoggedSteps[1:], epoch
	}
}
