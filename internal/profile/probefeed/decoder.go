package probefeed

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"

	"monitord/internal/codec"
	"monitord/internal/model"
	"monitord/internal/profile"
)

// maxNameLength bounds the host names, identifiers and function names that are kept.
const maxNameLength = 256

// Python writes a file name that is not UTF-8 with unpaired surrogates. It never repeats a key, and checking is slow.
var parseOptions = json.JoinOptions(jsontext.AllowInvalidUTF8(true), jsontext.AllowDuplicateNames(true))

// ParseRecord decodes one line.
func ParseRecord(line []byte) (*Record, error) {
	record := new(Record)
	return record, json.Unmarshal(line, record, parseOptions)
}

// decoderState holds the state that later lines depend on.
type decoderState struct {
	// Origin is valid if HasHeader is set.
	Origin    profile.Origin `cbor:"Origin"`
	HasHeader bool           `cbor:"HasHeader"`
	// IsUnsupported is set after a header of another version, whose lines are ignored.
	IsUnsupported bool  `cbor:"IsUnsupported"`
	LastStep      int64 `cbor:"LastStep"`
}

type decoder struct {
	decoderState
	out       *profile.Stream
	summaries []*model.StepSummary
	stall     *profile.Stall
}

// Decode implements profile.LineDecoder.
func (d *decoder) Decode(path string, firstLine int64, lines []byte) error {
	lineNumber := firstLine - 1
	for line := range bytes.Lines(lines) {
		lineNumber++
		if len(bytes.TrimSpace(line)) == 0 {
			continue
		}
		record, err := ParseRecord(line)
		if err != nil {
			err = errors.New("not a record of the probe")
		} else {
			err = d.applyRecord(record, profile.LogEvent{Path: path, Line: lineNumber, After: d.LastStep, FromTraining: true})
		}
		if err != nil {
			d.out.Problemf(path, "line %d: %v; skipped", lineNumber, err)
		}
	}
	return nil
}

// applyRecord takes one record. event locates it, for the events that it yields.
func (d *decoder) applyRecord(record *Record, event profile.LogEvent) error {
	switch {
	case record.Kind == "header":
		return d.applyHeader(record, event)
	case d.IsUnsupported:
	case !d.HasHeader:
		return errors.New("a record before any header")
	case record.Kind == "step":
		summary, err := summarizeStep(record, d.Origin.World)
		if err != nil {
			return err
		}
		d.summaries, d.stall, d.LastStep = append(d.summaries, summary), nil, record.Step
	case record.Kind == "stall":
		stall, err := decodeStall(record, d.Origin.Rank)
		stall.InheritDump(d.stall)
		d.stall = stall
		return err
	case record.Kind == "exit":
		if describeExit(record, &d.Origin, &event) {
			if event.Failure != nil && event.Failure.Cause == profile.CauseTimeout {
				timeout := event
				timeout.Kind, timeout.Reason, timeout.Failure = profile.CollectiveTimedOut, "a collective timed out", nil
				d.out.AddEvent(timeout)
			}
			d.out.AddEvent(event)
		}
		d.out.Finished = true
	}
	return nil
}

func (d *decoder) applyHeader(record *Record, event profile.LogEvent) error {
	if d.IsUnsupported = record.Version != Version; d.IsUnsupported {
		return fmt.Errorf("format version %d, but this monitord reads version %d", record.Version, Version)
	}
	if record.Rank < 0 || record.Rank >= record.WorldSize || record.WorldSize > profile.MaxRanks {
		return fmt.Errorf("rank %d in a world of size %d", record.Rank, record.WorldSize)
	}
	origin := &d.out.Origin
	origin.Rank, origin.World, origin.Host, origin.PID = record.Rank, record.WorldSize, truncateName(record.Host), record.PID
	if record.SchedulerID != "" {
		origin.SchedulerID = truncateName(record.SchedulerID)
	}
	if record.Stage != nil && *record.Stage >= 0 {
		origin.Stage = *record.Stage
	}
	if device := record.Device; device != nil {
		origin.Device, origin.DeviceUUID, origin.PCIAddress = device.Index, truncateName(device.UUID), truncateName(device.PCIAddress)
	}
	if !d.HasHeader {
		event.Kind, event.Time = profile.ProcessStarted, record.Start
		d.out.AddEvent(event)
	}
	d.Origin, d.HasHeader = *origin, true
	return nil
}

func truncateName(name string) string {
	if len(name) <= maxNameLength {
		return name
	}
	return string(bytes.ToValidUTF8([]byte(name[len(name)-maxNameLength:]), nil))
}

// TakeSummaries implements model.SummaryDecoder.
func (d *decoder) TakeSummaries() ([]*model.StepSummary, *profile.Stall) {
	summaries, stall := d.summaries, d.stall
	d.summaries, d.stall = nil, nil
	return summaries, stall
}

// Save implements profile.Resumable.
func (d *decoder) Save() []byte {
	saved, _ := codec.Marshal(d.decoderState) // numbers and strings always encode
	return saved
}

// Resume implements profile.Resumable.
func (d *decoder) Resume(saved []byte) error {
	err := codec.Unmarshal(saved, &d.decoderState)
	if err == nil && d.HasHeader {
		d.out.Origin = d.Origin
	}
	return err
}
