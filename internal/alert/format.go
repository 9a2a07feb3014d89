package alert

import (
	"fmt"
	"math"
	"strconv"
	"strings"
)

// maxListItems is the number of rank ranges or host names that a list prints.
const maxListItems = 8

// minReportedLoss is the smallest lost fraction that does not round to 0%.
const minReportedLoss = 0.005

// Round rounds an evidence value to three decimals.
func Round(value float64) float64 { return math.Round(value*1e3) / 1e3 }

// RoundMillis converts nanoseconds to milliseconds with three decimals.
func RoundMillis(nanos float64) float64 { return Round(nanos / 1e6) }

// FormatNanos formats a duration in nanoseconds with two to four significant digits.
func FormatNanos(nanos float64) string {
	switch millis := nanos / 1e6; {
	case millis >= 10_000:
		return fmt.Sprintf("%.0f s", millis/1000)
	case millis >= 10:
		return fmt.Sprintf("%.0f ms", millis)
	default:
		return fmt.Sprintf("%.2g ms", millis)
	}
}

// FormatPercent formats a fraction of one, as in "17%".
func FormatPercent(fraction float64) string { return fmt.Sprintf("%.0f%%", 100*fraction) }

// FormatRatio formats a ratio, as in "1.25x" or "2.1x".
func FormatRatio(ratio float64) string {
	if ratio < 2 {
		return fmt.Sprintf("%.2fx", ratio)
	}
	return fmt.Sprintf("%.1fx", ratio)
}

// Pluralize returns singular if count is 1, and plural otherwise.
func Pluralize(count int, singular, plural string) string {
	if count == 1 {
		return singular
	}
	return plural
}

// FormatCount formats a count with a regular noun, as in "1 rank" or "3 ranks".
func FormatCount(count int, noun string) string {
	return fmt.Sprintf("%d %s", count, Pluralize(count, noun, noun+"s"))
}

// FormatStep returns a phrase such as " at step 3", or "" if step is negative (unknown).
func FormatStep(preposition string, step int64) string {
	if step < 0 {
		return ""
	}
	return fmt.Sprintf(" %s step %d", preposition, step)
}

// FormatRanks formats ascending ranks, as in "rank 3" or "ranks 0-7, 12".
func FormatRanks(ranks []int) string {
	return Pluralize(len(ranks), "rank ", "ranks ") + FormatRankRanges(ranks)
}

// FormatRankRanges formats ascending ranks, as in "0-7, 12". After maxListItems
// ranges it prints the number of remaining ranks.
func FormatRankRanges(ranks []int) string {
	var ranges []string
	next := 0
	for next < len(ranks) && len(ranges) < maxListItems {
		first := next
		next++
		for next < len(ranks) && ranks[next] == ranks[next-1]+1 {
			next++
		}
		text := strconv.Itoa(ranks[first])
		if next-first > 1 {
			text += "-" + strconv.Itoa(ranks[next-1])
		}
		ranges = append(ranges, text)
	}
	return joinTruncated(ranges, len(ranks)-next)
}

// FormatHosts formats at most maxListItems host names, and the number of the others.
func FormatHosts(hosts []string) string {
	listed := hosts[:min(len(hosts), maxListItems)]
	return joinTruncated(listed, len(hosts)-len(listed))
}

func joinTruncated(items []string, omittedCount int) string {
	text := strings.Join(items, ", ")
	if omittedCount > 0 {
		text += fmt.Sprintf(" and %d more", omittedCount)
	}
	return text
}

// FormatCost returns the sentence that states the lost fraction of step time and,
// if blockedCount is positive, the number of ranks that wait for the faulty ones.
func FormatCost(lostFraction float64, blockedCount, faultyCount int) string {
	if lostFraction < minReportedLoss {
		return "The step time is not affected so far."
	}
	text := "The job loses " + FormatPercent(lostFraction) + " of its step time"
	if blockedCount <= 0 {
		return text + "."
	}
	return fmt.Sprintf("%s; %s %s for %s.", text, FormatCount(blockedCount, "rank"),
		Pluralize(blockedCount, "waits", "wait"), Pluralize(faultyCount, "this one", "these"))
}

// Capitalize converts the first byte of ASCII text to upper case.
func Capitalize(text string) string {
	if text == "" || text[0] < 'a' || text[0] > 'z' {
		return text
	}
	return strings.ToUpper(text[:1]) + text[1:]
}
