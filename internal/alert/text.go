package alert

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

// FormatText returns the alert for a terminal: its title, then its details as indented lines.
func (a *Alert) FormatText() string {
	var text strings.Builder
	text.WriteString(a.FormatTitle() + "\n")
	for _, line := range a.FormatDetails() {
		text.WriteString("  " + line + "\n")
	}
	return text.String()
}

// FormatTitle returns one line with the severity, kind, job, faulty ranks, bound
// and steps. Control characters are escaped.
func (a *Alert) FormatTitle() string {
	level := strings.ToUpper(string(a.Severity))
	if a.State == Resolved {
		level = "RESOLVED"
	}
	fields := []string{level + " " + string(a.Kind)}
	if a.Job != "" {
		fields = append(fields, "job "+a.Job+a.formatSchedulerID())
	}
	if subject := a.formatSubject(); subject != "" {
		fields = append(fields, subject)
	}

	var qualifiers []string
	if a.hasBound() {
		qualifiers = append(qualifiers, string(a.Bound)+"-bound")
	}
	switch {
	case a.FirstStep < 0:
	case a.hasEndedStepRange():
		qualifiers = append(qualifiers, fmt.Sprintf("from step %d to %d", a.FirstStep, a.LastStep))
	case a.Kind.info().isEvent:
		qualifiers = append(qualifiers, fmt.Sprintf("at step %d", a.FirstStep))
	default:
		qualifiers = append(qualifiers, fmt.Sprintf("since step %d", a.FirstStep))
	}
	if a.Historic {
		qualifiers = append(qualifiers, "(in old output)")
	}
	if len(qualifiers) > 0 {
		fields = append(fields, strings.Join(qualifiers, " "))
	}
	return EscapeControlCharacters(strings.Join(fields, "  "))
}

func (a *Alert) hasBound() bool { return a.Bound != "" && a.Bound != UnknownBound }

func (a *Alert) hasEndedStepRange() bool {
	return a.State == Resolved && a.FirstStep >= 0 && a.LastStep > a.FirstStep && !a.Kind.info().isEvent
}

// formatSubject returns words such as "rank 13 (node001, device 5)", or "" for the whole job.
func (a *Alert) formatSubject() string {
	location := FormatHosts(a.Hosts)
	switch {
	case len(a.Ranks) == 0 && len(a.Hosts) > 0:
		return Pluralize(len(a.Hosts), "host ", "hosts ") + location
	case len(a.Ranks) == 0 && a.Subject == "job":
		return ""
	case len(a.Ranks) == 0:
		return a.Subject
	case len(a.Ranks) == 1:
		location = strings.TrimPrefix(location+a.formatDevice()+a.formatPID(), ", ")
	}
	if location == "" {
		return FormatRanks(a.Ranks)
	}
	return FormatRanks(a.Ranks) + " (" + location + ")"
}

// FormatDetails returns the lines that follow the title. Control characters are
// escaped, so that a name cannot add a line.
func (a *Alert) FormatDetails() []string {
	lines := append([]string(nil), a.Sentences...)
	if len(lines) == 0 && a.Summary != "" {
		lines = []string{a.Summary}
	}
	lines = append(lines, a.formatNodeEvidence()...)
	if a.State == Resolved {
		lines = []string{"Ended: " + cmp.Or(a.Reason, "back to normal"), "It was: " + strings.Join(lines, " ")}
	}
	if a.Next != "" {
		lines = append(lines, "Next: "+a.Next)
	}
	for i, line := range lines {
		lines[i] = EscapeControlCharacters(line)
	}
	return lines
}

// FormatHeadline returns one sentence for a report, such as "Rank 13 on node001 is
// slow (device-bound, MatMul), costing 14% of step time." It is not escaped.
func (a *Alert) FormatHeadline() string {
	sentence := Capitalize(a.describeIncident())
	if a.hasEndedStepRange() {
		sentence += fmt.Sprintf(" in steps %d to %d", a.FirstStep, a.LastStep)
	}
	var causes []string
	if a.Kind == SlowRank && a.hasBound() {
		causes = append(causes, string(a.Bound)+"-bound")
	}
	if a.Cause != "" {
		causes = append(causes, a.Cause)
	}
	if len(causes) > 0 {
		sentence += " (" + strings.Join(causes, ", ") + ")"
	}
	if a.LostFraction >= minReportedLoss && !a.Kind.info().stopsJob {
		sentence += ", costing " + FormatPercent(a.LostFraction) + " of step time"
	}
	return sentence + "."
}

func (a *Alert) describeIncident() string {
	var parts []string
	if len(a.Ranks) > 0 {
		parts = append(parts, FormatRanks(a.Ranks))
	}
	if len(a.Hosts) > 0 {
		parts = append(parts, FormatHosts(a.Hosts))
	}
	faulty := strings.Join(parts, " on ")

	info := a.Kind.info()
	statement, verb := info.firing, Pluralize(len(a.Ranks), "is", "are")
	if a.State == Resolved {
		statement, verb = info.resolved, Pluralize(len(a.Ranks), "was", "were")
	}
	switch {
	case a.Kind == SlowRank && a.Severity == Info && len(a.Evidence.Suspects) > 0:
		return fmt.Sprintf("rank %d is the first suspect", a.Evidence.Suspects[0].Rank)
	case a.Kind == SlowRank && a.Severity == Info:
		return cmp.Or(faulty, "a rank") + " may be slow"
	case a.Kind == SlowRank && len(a.Ranks) > 0:
		return faulty + " " + verb + " slow"
	case info.location != "" && faulty != "":
		return statement + info.location + faulty
	default:
		return statement
	}
}

// EscapeControlCharacters replaces control characters, bidirectional overrides
// and invalid UTF-8 with Go escape sequences.
func EscapeControlCharacters(text string) string {
	var out strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		encoded := text[:size]
		if !unicode.IsGraphic(r) || r == utf8.RuneError && size == 1 {
			encoded = strings.Trim(strconv.QuoteToASCII(encoded), `"`)
		}
		out.WriteString(encoded)
		text = text[size:]
	}
	return out.String()
}
