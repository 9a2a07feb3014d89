package hardware

import (
	"bytes"
	"errors"
	"io"
	"os"
	"regexp"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"monitord/internal/alert"
)

const (
	// maxBacklogBytes is how much of the end of an existing file is read, and the most that one poll reads.
	maxBacklogBytes = 8 << 20
	// readBufferBytes exceeds the largest /dev/kmsg record, and bounds the length of a line.
	readBufferBytes = 64 << 10
	maxSeenLines    = 4096
)

var (
	driverTag   = []byte("NVRM: ")
	xidPattern  = regexp.MustCompile(`NVRM: Xid \((?:PCI:)?([0-9A-Fa-f:.]+)[^)]*\): (\d{1,4})\b`)
	uuidPattern = regexp.MustCompile(`NVRM: GPU at (?:PCI:)?([0-9A-Fa-f:.]+): (GPU-[0-9A-Fa-f-]{1,64})`)
	kmsgPattern = regexp.MustCompile(`^\d+,\d+,(\d+),`)
)

// kernelLog follows /dev/kmsg or a text file, and extracts the NVIDIA driver's Xid errors.
type kernelLog struct {
	path string
	// fd is -1 while the log is closed. It is a raw descriptor, because os.File would block on a device.
	fd   int
	stat unix.Stat_t
	// offset is the read position in a regular file.
	offset int64
	buffer []byte
	// isBacklog is set while lines are read that were written before the log was opened.
	isBacklog bool
	// isNewFile is set if the file was created since the previous poll, so that its backlog is recent.
	isNewFile bool
	// seenLines prevents duplicates when the file is rewritten, as by `dmesg > file`.
	seenLines map[string]bool
	uuidByPCI map[string]string
}

func newKernelLog(path string) *kernelLog {
	return &kernelLog{
		path: path, fd: -1, buffer: make([]byte, 0, readBufferBytes),
		seenLines: map[string]bool{}, uuidByPCI: map[string]string{},
	}
}

func (k *kernelLog) isRegular() bool { return k.stat.Mode&unix.S_IFMT == unix.S_IFREG }

func (k *kernelLog) open() error {
	fd, err := unix.Open(k.path, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		k.isNewFile = errors.Is(err, os.ErrNotExist)
		return err
	}
	k.fd, k.offset, k.buffer, k.isBacklog = fd, 0, k.buffer[:0], true
	if err = unix.Fstat(fd, &k.stat); err == nil && k.isRegular() && k.stat.Size > maxBacklogBytes {
		k.offset, err = unix.Seek(fd, -maxBacklogBytes, io.SeekEnd)
	}
	return err
}

func (k *kernelLog) close() {
	if k.fd >= 0 {
		_ = unix.Close(k.fd)
		k.fd = -1
	}
}

// poll returns the errors that were logged since the previous call. It follows rotation and truncation.
func (k *kernelLog) poll(now time.Time) (found []alert.DeviceError, err error) {
	if k.fd >= 0 {
		found, err = k.readAvailable(now)
		if err == nil && !k.wasReplaced() {
			return found, nil
		}
		k.close()
		k.isNewFile = err == nil
	}
	if err = k.open(); err == nil {
		var backlog []alert.DeviceError
		backlog, err = k.readAvailable(now)
		found = append(found, backlog...)
	}
	if err != nil {
		k.close()
	}
	return found, err
}

func (k *kernelLog) wasReplaced() bool {
	var current unix.Stat_t
	return k.isRegular() && (unix.Stat(k.path, &current) != nil || current.Ino != k.stat.Ino || current.Size < k.offset)
}

func (k *kernelLog) readAvailable(now time.Time) (found []alert.DeviceError, err error) {
	for limit := k.offset + maxBacklogBytes; k.offset <= limit; {
		if len(k.buffer) > readBufferBytes/2 { // No kernel message is this long.
			k.buffer = k.buffer[:0]
		}
		size, err := unix.Read(k.fd, k.buffer[len(k.buffer):cap(k.buffer)])
		switch {
		case errors.Is(err, unix.EPIPE), errors.Is(err, unix.EINTR): // EPIPE reports overwritten records.
			continue
		case errors.Is(err, unix.EAGAIN), size == 0:
			k.isBacklog = false
			return found, nil
		case err != nil:
			return found, err
		}
		k.offset += int64(size)
		text := k.buffer[:len(k.buffer)+size]
		end := bytes.LastIndexByte(text, '\n') + 1
		for line := range bytes.Lines(text[:end]) {
			if bytes.Contains(line, driverTag) {
				found = k.appendError(found, string(line), now)
			}
		}
		k.buffer = append(k.buffer[:0], text[end:]...)
	}
	return found, nil
}

func (k *kernelLog) appendError(found []alert.DeviceError, line string, now time.Time) []alert.DeviceError {
	if match := uuidPattern.FindStringSubmatch(line); match != nil && len(k.uuidByPCI) < maxDevices {
		k.uuidByPCI[normalizePCIAddress(match[1])] = match[2]
	}
	match := xidPattern.FindStringSubmatch(line)
	if match == nil || k.seenLines[line] {
		return found
	}
	if !strings.HasPrefix(line, string(driverTag)) { // Without a timestamp, equal lines can be distinct errors.
		if len(k.seenLines) >= maxSeenLines {
			clear(k.seenLines)
		}
		k.seenLines[line] = true
	}
	xid, _ := strconv.Atoi(match[2])
	deviceError := newXidError(xid)
	deviceError.PCIAddress = normalizePCIAddress(match[1])
	deviceError.UUID = k.uuidByPCI[deviceError.PCIAddress]
	deviceError.Time = k.estimateTime(line, now)
	return append(found, deviceError)
}

// estimateTime prefers the arrival time, which no time zone affects. It returns zero if the time is unknown.
func (k *kernelLog) estimateTime(line string, now time.Time) time.Time {
	if !k.isBacklog {
		return now
	}
	// The time since boot is usable only from the device, since a file may predate this boot.
	if match := kmsgPattern.FindStringSubmatch(line); match != nil && !k.isRegular() {
		micros, _ := strconv.ParseInt(match[1], 10, 64)
		var uptime unix.Timespec
		_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &uptime) // It cannot fail for this clock.
		return now.Add(-max(0, time.Duration(uptime.Nano())-time.Duration(micros)*time.Microsecond))
	}
	if timestamp, ok := parseTimestamp(line, now); ok && !timestamp.After(now) {
		return timestamp
	}
	if k.isNewFile {
		return now
	}
	return time.Time{}
}

// parseTimestamp parses the wall time at the start of a line from rsyslog, journalctl or dmesg.
func parseTimestamp(line string, now time.Time) (time.Time, bool) {
	firstField, _, _ := strings.Cut(line, " ")
	for _, layout := range []string{time.RFC3339, "2006-01-02T15:04:05Z0700"} {
		if timestamp, err := time.Parse(layout, firstField); err == nil {
			return timestamp, true
		}
	}
	if bracketed, _, ok := strings.Cut(strings.TrimPrefix(line, "["), "]"); ok {
		if timestamp, err := time.ParseInLocation(time.ANSIC, bracketed, now.Location()); err == nil {
			return timestamp, true
		}
	}
	timestamp, err := time.ParseInLocation(time.Stamp, line[:min(len(line), len(time.Stamp))], now.Location())
	if err != nil {
		return time.Time{}, false
	}
	timestamp = timestamp.AddDate(now.Year(), 0, 0) // The traditional syslog format has no year.
	if timestamp.After(now.AddDate(0, 0, 1)) {
		timestamp = timestamp.AddDate(-1, 0, 0)
	}
	return timestamp, true
}
