package ascend

import (
	"io"
	"strconv"
	"strings"

	"monitord/internal/profile"
)

// spreadsheetDigits is how many digits a spreadsheet keeps of a number that it
// does not round for display: start times to ten microseconds.
const spreadsheetDigits = 15

// readKernelDetails reads kernel_details.csv.
func (t *textExport) readKernelDetails(in io.Reader) error {
	const startHeader = "Start Time(us)"
	s, err := openCSV(in, startHeader)
	if err != nil {
		return err
	}
	name, start, duration := s.require("Name"), s.require(startHeader), s.require("Duration(us)")
	kind, core, stream, step := s.column("Type"), s.column("Accelerator Core"), s.column("Stream ID"), s.column("Step Id")
	shapes := s.column("Input Shapes")
	names := &t.out.Names
	var rows chunkedList[profile.Record]
	steps, digits := stepSpans{}, 0
	for s.next() {
		if s.text(duration) == notAvailable || s.text(start) == notAvailable {
			continue
		}
		r := profile.Record{Kind: profile.Compute, Start: s.parseNanos(start)}
		r.End = r.Start + s.parseNanos(duration)
		if mantissa, _, scientific := strings.Cut(strings.ToUpper(s.text(start)), "E"); scientific {
			digits = max(digits, len(mantissa)-1)
		} else {
			digits = spreadsheetDigits
		}
		switch label, core := s.text(name), s.text(core); {
		case core != "HCCL" && core != "COMMUNICATION" && !strings.HasPrefix(label, "hcom_"):
			trackID, _ := strconv.ParseUint(s.text(stream), 10, 32) // N/A at level 0
			r.Name, r.Label = names.InternString(normalizeKernelType(s.text(kind), label)), names.InternString(strings.Clone(label))
			r.Flags, r.TrackID = coreFlags(core), uint32(trackID)
			r.Seq = t.internVariant(s.text(kind), core, s.text(shapes))
		case isCollectiveKernel(label):
			continue
		default:
			r.Name = names.InternString(s.text(kind))
			applyOperationName(names, &r, strings.Clone(label))
		}
		known := len(steps)
		steps.extend(parseStep(s.text(step)), r.Start, r.End)
		rows.add(&t.budget, r, (len(steps)-known)*stepSize)
	}
	if s.err != nil {
		return s.err
	}
	records := rows.drain()
	if len(records) > 1 && digits < spreadsheetDigits {
		return errRounded
	}
	if err := t.checkComplete(records); err != nil {
		return err
	}
	t.kernels, t.spans = records, steps
	return nil
}

// isCollectiveKernel recognises the kernel that executes a collective which also has its own row.
func isCollectiveKernel(name string) bool {
	return strings.HasSuffix(name, "AivKernel") || strings.HasSuffix(name, "AicpuKernel")
}
