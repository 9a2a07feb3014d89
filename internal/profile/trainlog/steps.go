package trainlog

import (
	"bytes"
	"math"
	"time"

	"monitord/internal/profile"
	"monitord/internal/profile/internal/logstep"
)

// lineFormat is a trainer's step line. Each has "key: value" pairs after a header
// that gives the step, so one pass over a line's colons parses all formats.
type lineFormat uint8

const (
	noFormat      lineFormat = iota
	mindFormers              // Epoch:[  1/  3], step:[   60/ 3125], loss: ...
	mindFormersV2            // { step:[   60/ 1000], consumed_samples: ...
	megatron                 // iteration 81/ 1000 | ... | elapsed time per iteration (ms): ...
	titan                    // step: 10  loss: ...
	verl                     // step:10 - actor/pg_loss:0.1 - ...
	nemo                     // Training epoch 0, iteration 17/99 | lr: ...
	nanoGPT                  // iter 10: loss 3.1, time 310.8ms
)

// stepHeader is the start of a step line.
type stepHeader struct {
	format lineFormat
	step   int64
	// isLast is set when the header states a total, and the step has reached it.
	isLast bool
}

// maxHeaderBytes bounds the distance from a header's step number to its colon.
const maxHeaderBytes = 512

// valueSyntax is the syntax of a key's value.
type valueSyntax uint8

const (
	plainNumber valueSyntax = iota
	// millisOrSeconds requires the unit "ms" or "s", and millisOnly the unit "ms".
	millisOrSeconds
	millisOnly
	// cumulativeMillis is the time since the start of training.
	cumulativeMillis
	// stepNumber replaces the header's step.
	stepNumber
)

type key struct {
	text   string
	field  logstep.Field
	syntax valueSyntax
	// tail and mask hold the last 8 bytes of text, so that one comparison rejects most keys.
	tail, mask uint64
}

// keysBySuffix holds the keys of all formats by their last byte. A key precedes its own suffixes.
var keysBySuffix = func() (table [256][]key) {
	for _, k := range []key{
		{text: "lm loss", field: logstep.Loss}, {text: "lm-loss", field: logstep.Loss},
		{text: "reduced_train_loss", field: logstep.Loss}, {text: "train_loss", field: logstep.Loss},
		{text: "lr", field: logstep.LearningRate}, {text: "learning rate", field: logstep.LearningRate},
		{text: "grad norm", field: logstep.GradNorm}, {text: "grad_norm", field: logstep.GradNorm},
		{text: "global_norm", field: logstep.GradNorm},
		{text: "loss scale", field: logstep.LossScale}, {text: "loss_scale", field: logstep.LossScale},
		{text: "tps", field: logstep.Throughput}, {text: "(TFLOP/s/GPU)", field: logstep.Throughput},
		{text: "samples per second", field: logstep.Throughput}, {text: "train_throughput_per_npu", field: logstep.Throughput},
		{text: "throughput", field: logstep.Throughput}, {text: "samples/sec", field: logstep.Throughput},
		{text: "TFLOPS_per_GPU", field: logstep.Throughput},
		{text: "per_step_time", syntax: millisOrSeconds}, {text: "step_time", syntax: millisOrSeconds},
		{text: "train_time", syntax: cumulativeMillis}, {text: "time", syntax: millisOnly},
		{text: "iter time (s)", field: logstep.StepSeconds}, {text: "train_step_timing in s", field: logstep.StepSeconds},
		{text: "skipped iterations", field: logstep.SkippedCount}, {text: "nan iterations", field: logstep.NaNCount},
		{text: "overflow cond", field: logstep.Overflow}, {text: "consecutive_skipped_steps", field: logstep.Overflow},
		{text: "global_step", syntax: stepNumber},
	} {
		k.tail, k.mask = loadTail([]byte(k.text)), ^uint64(0)>>(8*max(0, 8-len(k.text)))
		last := k.text[len(k.text)-1]
		table[last] = append(table[last], k)
	}
	return table
}()

// lineScan holds what the pass over a line's colons finds besides steps.
type lineScan struct {
	// isNested is set for a segment of a nested progress bar.
	isNested bool
	// barEnd is the index after a progress bar that starts the segment, or zero.
	barEnd int
	// hasExceptionName is set when a word that ends in "Error" or "Exception" precedes a colon.
	hasExceptionName bool
}

// readSteps emits the steps that line prints. There are several when writers interleave within a line.
func (d *decoder) readSteps(line []byte, scan *lineScan) {
	var (
		header stepHeader
		step   logstep.Builder
		// timestampIndex is the first colon of the newest timestamp that no step has used.
		timestampIndex int
	)
	for index := 1; index < len(line); index++ {
		offset := bytes.IndexByte(line[index:], ':')
		if offset < 0 {
			break
		}
		index += offset
		before, after := line[:index], line[index+1:]
		var found stepHeader
		switch last := line[index-1]; {
		case isDigit(last) && len(after) > 2 && after[2] == ':' && isTimestamp(line, index):
			timestampIndex = index
			index += len(":04:05") - 1
			continue
		case isDigit(last) && len(after) > 2 && after[2] == '<' && scan.barEnd == 0:
			scan.barEnd = d.readBar(line, index, scan.isNested)
			index = max(index, scan.barEnd-1)
			continue
		case isDigit(last):
			found = parseNanoGPTHeader(before, after)
		case last == '\'' && hasSuffix(before, "{'loss'"):
			d.finishStep(header, &step, line)
			header = stepHeader{}
			index += d.readTrainerLine(line, index-len("'loss'"), d.parseTimestampAt(line, timestampIndex))
			continue
		case last == 'r' && hasSuffix(before, "Error") || last == 'n' && hasSuffix(before, "Exception"):
			scan.hasExceptionName = true
		default:
			found = parseHeader(before, after)
		}
		if found.format != noFormat {
			d.finishStep(header, &step, line)
			header, step = found, logstep.Builder{Step: found.step, Time: d.parseTimestampAt(line, timestampIndex)}
			timestampIndex = 0
			d.readHeaderValues(header.format, &step, before, after)
		} else if header.format != noFormat {
			d.readPair(header.format, &step, before, after)
		}
	}
	d.finishStep(header, &step, line)
}

func (d *decoder) parseTimestampAt(line []byte, colonIndex int) int64 {
	if colonIndex == 0 {
		return 0
	}
	return d.timestamps.parse(line, colonIndex, d.zone)
}

// readHeaderValues reads the values that belong to the header's own colon.
func (d *decoder) readHeaderValues(format lineFormat, step *logstep.Builder, before, after []byte) {
	switch format {
	case megatron:
		if hasSuffix(before, "(s)") {
			d.readValue(step, logstep.StepSeconds, after)
		} else {
			d.readValue(step, logstep.StepMillis, after)
		}
	case nemo:
		d.readPair(format, step, before, after)
	case nanoGPT:
		d.readValue(step, logstep.Loss, after[len(" loss "):])
		if _, duration, found := bytes.Cut(after, []byte(", time ")); found {
			d.readDuration(step, millisOrSeconds, duration)
		}
	case verl:
		d.setFromTraining()
		// A line with validation metrics alone is no training step.
		if _, rest, _ := cutInteger(after); !hasPrefix(rest, " - val") {
			step.PolicyLoss = true
		}
	default:
	}
}

func (d *decoder) finishStep(header stepHeader, step *logstep.Builder, line []byte) {
	format := header.format
	switch loss := step.Values[logstep.Loss]; {
	case format == noFormat, format == verl && !step.PolicyLoss && step.Present == 0:
		return
	case format == verl:
		step.PolicyLoss, step.ScalerUnknown = !step.Has(logstep.Loss), true
	case format == titan && loss < 0 && loss == math.Trunc(loss) && !math.IsInf(loss, 0):
		// On pipeline stages without a loss, torchtitan sums a placeholder of -1 over the data-parallel ranks.
		step.Clear(logstep.Loss)
	case format == nemo:
		step.ScalerUnknown = true
	}
	d.emitStep(step, line)
	if header.isLast {
		d.addEnd(profile.EndFinished, "finished", step.Time)
	}
}

// parseHeader recognises the colon that starts a step's pairs, given the text on either side.
func parseHeader(before, after []byte) stepHeader {
	switch before[len(before)-1] {
	case 'h':
		if hasSuffix(before, "Epoch") {
			return parseMindFormersHeader(after)
		}
	case ')':
		if hasSuffix(before, "elapsed time per iteration (ms)") || hasSuffix(before, "elapsed time per iteration (s)") {
			return parseIterationHeader(megatron, before[:len(before)-len("iteration (ms)")])
		}
	case 'p':
		if hasSuffix(before, "{ step") && hasPrefix(after, "[") {
			if step, total, _, ok := cutFraction(after[1:]); ok {
				return stepHeader{mindFormersV2, step, step == total}
			}
		} else if hasSuffix(before, "step") {
			return parseStepHeader(before[:len(before)-len("step")], after)
		}
	case 's':
		// DeepSpeed's pipeline engine prints "steps: 2 loss: 12.8004 iter time (s): 145.206".
		if hasSuffix(before, "steps") && hasWordSuffix(before, "steps") {
			return parseStepHeader(before[:len(before)-len("steps")], after)
		}
	case 'r':
		if hasSuffix(before, " | lr") && bytes.Contains(lastBytes(before, maxHeaderBytes), []byte("Training epoch ")) {
			return parseIterationHeader(nemo, before)
		}
	}
	return stepHeader{}
}

func parseMindFormersHeader(text []byte) stepHeader {
	epoch, epochCount, text, hasEpoch := cutFraction(skipAny(text, " ["))
	text, hasLabel := bytes.CutPrefix(skipAny(text, "], "), []byte("step:"))
	step, stepsPerEpoch, _, hasStep := cutFraction(skipAny(text, " ["))
	if !hasEpoch || !hasLabel || !hasStep || max(epoch, stepsPerEpoch) > 1<<31 {
		return stepHeader{}
	}
	return stepHeader{mindFormers, max(0, epoch-1)*stepsPerEpoch + step, epoch == epochCount && step == stepsPerEpoch}
}

// parseIterationHeader takes the last "iteration N/ M" of text, since an earlier one belongs to a truncated line.
func parseIterationHeader(format lineFormat, text []byte) (found stepHeader) {
	text = lastBytes(text, maxHeaderBytes)
	for {
		var more bool
		if _, text, more = bytes.Cut(text, []byte("iteration ")); !more {
			return found
		}
		if step, total, _, ok := cutFraction(text); ok {
			found = stepHeader{format, step, step == total}
		}
	}
}

// parseStepHeader parses "step: 10  loss:", "step:10/500 train_time:" and "step:10 - key:".
func parseStepHeader(before, after []byte) stepHeader {
	step, rest, ok := cutInteger(after)
	if !ok {
		return stepHeader{}
	}
	if hasPrefix(rest, " - ") && isDigit(after[0]) && (len(before) == 0 || lastByte(before) == ' ') {
		if name, _, found := bytes.Cut(rest[len(" - "):], []byte(":")); found && bytes.IndexByte(name, '/') > 0 {
			return stepHeader{format: verl, step: step}
		}
	}
	header := stepHeader{format: titan, step: step}
	if hasPrefix(rest, "/") {
		var total int64
		total, rest, _ = cutInteger(rest[1:])
		header.isLast = step == total
	}
	rest = skipAny(rest, " ,|")
	if !hasPrefix(rest, "loss:") && !hasPrefix(rest, "train_loss:") && !hasPrefix(rest, "train_time:") {
		return stepHeader{}
	}
	// Evaluation prints the same form.
	if len(before) == 0 || hasSuffix(before, "INFO - ") {
		return header
	}
	before = bytes.TrimRight(before, " _-:]")
	word := bytes.ToLower(lastBytes(before, len("evaluation")+1))
	for _, phase := range []string{"validate", "validation", "valid", "val", "evaluation", "test"} {
		if hasSuffix(word, phase) {
			return stepHeader{}
		}
	}
	return header
}

func parseNanoGPTHeader(before, after []byte) stepHeader {
	if !hasPrefix(after, " loss ") {
		return stepHeader{}
	}
	label := bytes.TrimRight(before, "0123456789")
	step, _, ok := cutInteger(before[len(label):])
	if !ok || !hasWordSuffix(label, "iter ") {
		return stepHeader{}
	}
	return stepHeader{format: nanoGPT, step: step}
}

// readDeepSpeedLine reads "[Rank 0] step=20, skipped=1, lr=[5e-05]" from text, which starts at the step number.
func (d *decoder) readDeepSpeedLine(line, text []byte) {
	number, rest, ok := cutInteger(text)
	if !ok || number == 0 || !hasPrefix(rest, ", skipped=") {
		return
	}
	step := logstep.Builder{Step: number, Time: d.findTimestamp(line), Source: profile.AuxiliaryLine}
	if _, rate, found := bytes.Cut(rest, []byte(", lr=")); found {
		d.readValue(&step, logstep.LearningRate, rate)
	}
	d.emitStep(&step, line)
}

// readPair reads the value after a colon, if the key before it is known.
func (d *decoder) readPair(format lineFormat, step *logstep.Builder, before, after []byte) {
	if format == verl {
		d.readVerlPair(step, before[bytes.LastIndexByte(before, ' ')+1:], after)
		return
	}
	tail := loadTail(before)
	keys := keysBySuffix[byte(tail)]
	for i := range keys {
		k := &keys[i]
		if tail&k.mask != k.tail || !hasWordSuffix(before, k.text) {
			continue
		}
		switch {
		case k.syntax == stepNumber:
			if number, _, ok := cutInteger(after); ok && format == nemo {
				step.Step = number
			}
		case k.syntax != plainNumber:
			d.readDuration(step, k.syntax, after)
		case format == mindFormersV2 && k.field == logstep.GradNorm && hasPrefix(after, " NaN"):
			// This spelling means that there is no norm. A computed NaN prints as "nan".
		default:
			d.readValue(step, k.field, after)
		}
		return
	}
	if hasSuffix(before, "loss") {
		// "loss" alone is the total; "aux loss" and "mtp_loss" are components.
		name := before[:len(before)-len("loss")]
		isQualified := isWordByte(lastByte(name)) ||
			lastByte(name) == ' ' && isWordByte(lastByte(name[:len(name)-1])) && step.Present != 0
		switch {
		case hasSuffix(name, "val_"):
		case isQualified:
			d.readValue(step, logstep.PartialLoss, after)
		default:
			d.readValue(step, logstep.Loss, after)
		}
	}
}

func (d *decoder) readVerlPair(step *logstep.Builder, name, value []byte) {
	switch string(name) {
	case "train/loss":
		d.readValue(step, logstep.Loss, value)
	case "actor/pg_loss":
		d.readValue(step, logstep.PartialLoss, value)
	case "actor/grad_norm", "train/grad_norm":
		d.readValue(step, logstep.GradNorm, value)
	case "actor/lr", "train/lr":
		d.readValue(step, logstep.LearningRate, value)
	case "timing_s/step", "train/time(s)":
		d.readValue(step, logstep.StepSeconds, value)
	case "perf/throughput":
		d.readValue(step, logstep.Throughput, value)
	}
}

func (d *decoder) readDuration(step *logstep.Builder, syntax valueSyntax, text []byte) {
	value, rest, ok := cutNumber(text)
	switch unit := skipSpaces(rest); {
	case !ok:
	case hasPrefix(unit, "ms") && syntax == cumulativeMillis:
		if value >= 0 && value < math.MaxInt64/1e6 {
			d.measureElapsed(step, time.Duration(value*1e6))
		}
	case hasPrefix(unit, "ms"):
		step.Set(logstep.StepMillis, value)
	case hasPrefix(unit, "s") && syntax == millisOrSeconds:
		step.Set(logstep.StepSeconds, value)
	}
}

func (d *decoder) readValue(step *logstep.Builder, field logstep.Field, text []byte) {
	if value, _, ok := cutNumber(text); ok {
		step.Set(field, value)
	} else if field == logstep.Loss && !hasPrefix(skipSpaces(text), "N/A") {
		d.out.Problemf(d.path, "line %d: the loss is not a number; skipped", d.lineNumber)
	}
}
