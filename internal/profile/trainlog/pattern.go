package trainlog

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"regexp/syntax"
	"slices"
	"strings"

	"monitord/internal/profile/internal/logstep"
)

// patternGroups holds the group names that a step pattern may use, besides "step".
var patternGroups = map[string]logstep.Field{
	"loss": logstep.Loss, "learning_rate": logstep.LearningRate, "grad_norm": logstep.GradNorm,
	"loss_scale": logstep.LossScale, "throughput": logstep.Throughput, "step_time_ms": logstep.StepMillis,
	"step_time_s": logstep.StepSeconds, "overflow": logstep.Overflow,
}

// pattern is a regular expression from the configuration.
type pattern struct {
	*regexp.Regexp
	// requiredLiteral occurs in every match. Lines without it skip the regular expression.
	requiredLiteral []byte
}

func newPattern(compiled *regexp.Regexp) pattern {
	tree, _ := syntax.Parse(compiled.String(), syntax.Perl) // regexp.Compile has parsed the same text.
	return pattern{Regexp: compiled, requiredLiteral: []byte(findLongestLiteral(tree))}
}

func compileStepPattern(text string) (pattern, error) {
	compiled, err := regexp.Compile(text)
	if err != nil {
		return pattern{}, err
	}
	for _, name := range compiled.SubexpNames() {
		if _, known := patternGroups[name]; !known && name != "" && name != "step" {
			names := strings.Join(slices.Sorted(maps.Keys(patternGroups)), ", ")
			return pattern{}, fmt.Errorf("the group %q is unknown: use step, %s", name, names)
		}
	}
	if compiled.SubexpIndex("step") < 0 {
		return pattern{}, errors.New(`it needs a group named step, as in (?P<step>\d+)`)
	}
	return newPattern(compiled), nil
}

func findLongestLiteral(tree *syntax.Regexp) (longest string) {
	switch {
	case tree.Op == syntax.OpLiteral && tree.Flags&syntax.FoldCase == 0:
		return string(tree.Rune)
	case tree.Op == syntax.OpConcat || tree.Op == syntax.OpCapture:
		for _, sub := range tree.Sub {
			if literal := findLongestLiteral(sub); len(literal) > len(longest) {
				longest = literal
			}
		}
	}
	return longest
}

// readPatterns emits the steps that the first matching pattern finds in line.
func (d *decoder) readPatterns(line []byte) (matched bool) {
	for _, p := range d.patterns {
		if !bytes.Contains(line, p.requiredLiteral) {
			continue
		}
		matches := p.FindAllSubmatch(line, -1)
		for _, match := range matches {
			d.readMatch(p, match, line)
		}
		if len(matches) > 0 {
			return true
		}
	}
	return false
}

func (d *decoder) readMatch(p pattern, match [][]byte, line []byte) {
	step := logstep.Builder{Time: d.findTimestamp(line)}
	isNumbered := false
	for i, name := range p.SubexpNames() {
		switch {
		case name == "" || match[i] == nil:
		case name == "step":
			step.Step, _, isNumbered = cutInteger(match[i])
		default:
			d.readValue(&step, patternGroups[name], match[i])
		}
	}
	if !isNumbered {
		d.out.Problemf(d.path, "line %d: the step is not an integer; skipped", d.lineNumber)
		return
	}
	d.emitStep(&step, line)
}
