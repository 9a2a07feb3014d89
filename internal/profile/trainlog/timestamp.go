package trainlog

import "time"

// timestampLayout has a 0 for each digit of a timestamp. Its first colon is at timestampColonIndex.
const (
	timestampLayout     = "0000-00-00 00:00:00"
	timestampColonIndex = 13
)

// isTimestamp reports whether line[colonIndex] is the first colon of a timestamp.
func isTimestamp(line []byte, colonIndex int) bool {
	start := colonIndex - timestampColonIndex
	if start < 0 || start+len(timestampLayout) > len(line) || line[colonIndex+3] != ':' {
		return false
	}
	for i, c := range (*[len(timestampLayout)]byte)(line[start:]) {
		if isDigit(c) != (timestampLayout[i] == '0') {
			return false
		}
	}
	return true
}

// timestampParser caches the start of the last minute that it parsed, since time.Date is slow.
type timestampParser struct {
	minuteText [len("0000-00-00 00:00")]byte
	zone       *time.Location
	minute     int64
}

// parse returns the timestamp that isTimestamp found, in epoch nanoseconds, or zero if a field is out of range.
func (p *timestampParser) parse(line []byte, colonIndex int, zone *time.Location) int64 {
	text := line[colonIndex-timestampColonIndex:]
	twoDigits := func(i int) int { return int(text[i]-'0')*10 + int(text[i+1]-'0') }
	second, nanos := twoDigits(17), 0
	rest := text[len(timestampLayout):]
	if len(rest) > 1 && (rest[0] == '.' || rest[0] == ',') {
		digitCount := countDigits(rest[1:])
		for i, scale := 1, int(1e8); i <= digitCount; i, scale = i+1, scale/10 {
			nanos += int(rest[i]-'0') * scale
		}
		rest = rest[1+digitCount:]
	}
	offset, hasOffset := parseZoneOffset(rest)
	if hasOffset {
		zone = time.UTC
	}
	if minuteText := [len(p.minuteText)]byte(text); minuteText != p.minuteText || zone != p.zone {
		year, month, day, hour, minute := twoDigits(0)*100+twoDigits(2), twoDigits(5), twoDigits(8), twoDigits(11), twoDigits(14)
		if year < 1971 || year > 2200 || month < 1 || month > 12 || day < 1 || day > 31 || hour > 23 || minute > 59 {
			return 0
		}
		p.minuteText, p.zone = minuteText, zone
		p.minute = time.Date(year, time.Month(month), day, hour, minute, 0, 0, zone).UnixNano()
	}
	if second > 60 {
		return 0
	}
	return p.minute + int64(second-offset)*1e9 + int64(nanos)
}

// parseZoneOffset reads "Z", "+08:00" or "-0700", and returns the seconds east of UTC.
func parseZoneOffset(text []byte) (seconds int, found bool) {
	if !hasPrefix(text, "+") && !hasPrefix(text, "-") {
		return 0, hasPrefix(text, "Z")
	}
	for _, layout := range []string{"-07:00", "-0700"} {
		if parsed, err := time.Parse(layout, string(text[:min(len(text), len(layout))])); err == nil {
			_, seconds = parsed.Zone()
			return seconds, true
		}
	}
	return 0, false
}

// findTimestamp returns the first timestamp in text, or zero.
func (d *decoder) findTimestamp(text []byte) int64 {
	for index, c := range text {
		if c == ':' && isTimestamp(text, index) {
			return d.timestamps.parse(text, index, d.zone)
		}
	}
	return 0
}

// parseGlogTime reads "0109 11:40:26.244000" as the first such time from two days before reference on, or returns zero.
func parseGlogTime(text []byte, reference int64, zone *time.Location) int64 {
	const layout = "0102 15:04:05.000000"
	parsed, err := time.ParseInLocation(layout, string(text[:min(len(text), len(layout))]), zone)
	if err != nil {
		return 0
	}
	earliest := time.Unix(0, reference).In(zone).AddDate(0, 0, -2)
	parsed = parsed.AddDate(earliest.Year(), 0, 0) // Its year is 0.
	if parsed.Before(earliest) {
		parsed = parsed.AddDate(1, 0, 0)
	}
	return parsed.UnixNano()
}
