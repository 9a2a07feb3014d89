package trainlog

import (
	"bytes"

	"monitord/internal/profile"
)

// prefix holds what launchers and log collectors put before a process's own text.
type prefix struct {
	// label is a hash of the parts that identify the process, or zero when there are none.
	label uint32
	// rank and localRank are profile.Unknown when absent.
	rank, localRank int
	// host is that of pdsh's prefix.
	host []byte
	// isUncaught is set for "[rank3]: ", which PyTorch's sys.excepthook adds to an uncaught exception.
	isUncaught bool
	// isRayWorker is set for "(TaskRunner pid=15) ". A Ray worker survives its exceptions.
	isRayWorker bool
}

// parsePrefix splits line into its prefixes and the rest, whose indentation it keeps. It recognizes:
//
//	2026-03-01T10:00:00Z stderr F   a container runtime's or collector's timestamp
//	 3:                             srun --label
//	node7:                          pdsh
//	[1,3]<stderr>:                  mpirun --tag-output
//	(TaskRunner pid=15)             Ray
//	[default3]:                     torchrun --tee, with the local rank
//	[rank3]:                        PyTorch, with the global rank
func parsePrefix(line []byte) (p prefix, body []byte) {
	p.rank, p.localRank = profile.Unknown, profile.Unknown
	body = skipTimestampPrefix(line)
	for {
		length := p.readProcessPrefix(body)
		if length == 0 {
			return p, body
		}
		p.label = hashLabel(p.label, body[:length])
		body = body[length:]
	}
}

// parseLabel returns a hash of the srun and torchrun prefixes of a step line, or zero. It is much faster than parsePrefix.
func parseLabel(line []byte) uint32 {
	const maxRoleBytes = 24
	text := skipSpaces(line)
	length := countDigits(text)
	if !hasPrefix(text[length:], ": ") {
		length = 0
	} else if length > 0 {
		length += len(": ")
	}
	if hasPrefix(text[length:], "[") {
		role := text[length:min(len(text), length+maxRoleBytes)]
		if end := bytes.IndexByte(role, ']'); end > 0 && isDigit(role[end-1]) && hasPrefix(role[end:], "]:") {
			length += end
		}
	}
	return hashLabel(0, text[:length])
}

// hashLabel extends an FNV-1a hash by text, without the spaces that pad a number.
func hashLabel(hash uint32, text []byte) uint32 {
	for _, c := range text {
		if c != ' ' {
			hash = (hash ^ uint32(c)) * 0x01000193
		}
	}
	return hash
}

func skipTimestampPrefix(line []byte) []byte {
	text := bytes.TrimPrefix(line, []byte("["))
	if !isTimestamp(text, timestampColonIndex) {
		return line
	}
	_, text, _ = bytes.Cut(text[len(timestampLayout):], []byte(" "))
	if hasPrefix(text, "stdout F ") || hasPrefix(text, "stderr F ") {
		return text[len("stdout F "):]
	}
	return text
}

// readProcessPrefix reads one prefix, and returns its length, or zero.
func (p *prefix) readProcessPrefix(text []byte) int {
	const maxPrefixBytes = 128
	head := text[:min(len(text), maxPrefixBytes)]
	switch {
	case hasPrefix(head, "["):
		return p.readBracketPrefix(head)
	case hasPrefix(head, "("):
		name, _, found := bytes.Cut(head, []byte(") "))
		if !found || !bytes.Contains(name, []byte("pid=")) {
			return 0
		}
		p.isRayWorker = true
		return len(name) + len(") ")
	}
	name := skipSpaces(head)
	length, digitCount := 0, 0
	for ; length < len(name) && isHostByte(name[length]); length++ {
		if isDigit(name[length]) {
			digitCount++
		}
	}
	if digitCount == 0 || !hasPrefix(name[length:], ": ") && string(name[length:]) != ":" || hasPrefix(name, "slurmstepd") {
		return 0
	}
	if digitCount < length {
		if len(name) < len(head) {
			return 0
		}
		p.host = name[:length]
	}
	return min(len(head), len(head)-len(name)+length+len(": "))
}

func (p *prefix) readBracketPrefix(text []byte) int {
	name, rest, found := bytes.Cut(text[1:], []byte("]"))
	if hasPrefix(rest, "<stdout>:") || hasPrefix(rest, "<stderr>:") {
		_, rankText, _ := bytes.Cut(name, []byte(","))
		if rank, _, ok := cutRank(rankText); ok {
			p.rank = rank
		}
		return len(name) + len("[]<stdout>:")
	}
	role := bytes.TrimRight(name, "0123456789")
	number, _, isNumbered := cutRank(name[len(role):])
	if !found || !isNumbered || !hasPrefix(rest, ":") || len(role) == 0 || bytes.IndexByte(role, ' ') >= 0 {
		return 0
	}
	length := len(name) + len("[]:")
	rest = rest[1:]
	// torchtitan names its torchrun role "rank", so the text that follows distinguishes the two prefixes.
	switch {
	case string(role) == "rank" && startsNativeMessage(rest):
		p.rank = number
	case string(role) == "rank" && hasPrefix(rest, " ") && !isIndentedByTwo(rest):
		p.rank, p.isUncaught = number, true
		length++
	default:
		p.localRank = number
	}
	return length
}

func isIndentedByTwo(text []byte) bool { return len(text)-len(skipSpaces(text)) == 2 }

func isHostByte(c byte) bool { return isDigit(c) || c >= 'a' && c <= 'z' || c == '-' || c == '.' }

// cutRank reads a rank after any spaces.
func cutRank(text []byte) (rank int, rest []byte, ok bool) {
	text = skipSpaces(text)
	length := countDigits(text)
	number, _, ok := cutInteger(text[:length])
	if !ok || number >= profile.MaxRanks {
		return profile.Unknown, text, false
	}
	return int(number), text[length:], true
}

// parseHost returns the host name that starts text, or "".
func parseHost(text []byte) string {
	const maxHostBytes = 253
	length := 0
	for length < len(text) && (isWordByte(text[length]) || isHostByte(text[length])) {
		length++
	}
	if length > maxHostBytes {
		return ""
	}
	return string(text[:length])
}
