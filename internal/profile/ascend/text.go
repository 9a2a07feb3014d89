package ascend

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
	"sort"
	"time"

	"monitord/internal/profile"
)

// startTolerance is the maximum difference, in nanoseconds, between a task's start times in two files after a
// spreadsheet has rounded one.
const startTolerance = 10_000

var errRounded = errors.New("a spreadsheet has rounded the start times; use the original file, or format that column as text")

// textExport provides the records that the main database lacks.
type textExport struct {
	*decoder
	// kernels and spans come from kernel_details.csv. Collectives are among the kernels.
	kernels []profile.Record
	spans   stepSpans
	trace   trace
}

// stepSpans holds each step's first start and last end.
type stepSpans map[int64][2]int64

func (s stepSpans) extend(step, start, end int64) {
	if span, ok := s[step]; ok {
		start, end = min(start, span[0]), max(end, span[1])
	}
	s[step] = [2]int64{start, end}
}

// checkComplete returns an error if the kernels' total duration is far below the profiler's own total.
func (t *textExport) checkComplete(kernels []profile.Record) error {
	var listed, summed float64
	for i := range kernels {
		if kernels[i].Kind == profile.Compute {
			listed += float64(kernels[i].Duration()) / 1e3
		}
	}
	for _, row := range t.detail.StepTimes {
		summed += row.Microseconds[Computing]
	}
	if listed < 0.9*summed {
		return fmt.Errorf("its kernels take %.0f us of the %.0f us in the step summary, so rows are missing", listed, summed)
	}
	return nil
}

func (d *decoder) readTextExport(paths map[string]string) {
	t := textExport{decoder: d, spans: stepSpans{}}
	given := d.added
	if given[profile.Compute] == 0 {
		d.readText(paths[kernelFile], t.readKernelDetails)
		d.readText(paths[traceFile], func(in io.Reader) error { return t.readTrace(in, paths[traceFile]) })
	}
	add := func(r profile.Record) {
		if given[r.Kind] == 0 {
			d.add(&r)
		}
	}
	t.emitDeviceRecords(add)
	t.emitHostRecords(paths[traceFile], add)
	t.markSteps()
	d.reportInvalidRecords(cmp.Or(paths[kernelFile], paths[traceFile], paths[operationFile], paths[analysisFile]))
}

// findTask returns the trace's task with the given start time and, if it is not zero, the given label.
func (t *trace) findTask(start int64, label profile.Name) (nearest *profile.Record) {
	const mostTried = 64
	distance := func(r *profile.Record) int64 { return max(r.Start-start, start-r.Start) }
	first := sort.Search(len(t.tasks), func(i int) bool { return t.tasks[i].Start >= start-startTolerance })
	for i := first; i < min(len(t.tasks), first+mostTried) && distance(&t.tasks[i]) <= startTolerance; i++ {
		if task := &t.tasks[i]; (label == 0 || task.Label == label) && (nearest == nil || distance(task) < distance(nearest)) {
			nearest = task
		}
	}
	return nearest
}

func (t *textExport) emitDeviceRecords(add func(profile.Record)) {
	slices.SortStableFunc(t.trace.tasks, func(a, b profile.Record) int { return cmp.Compare(a.Start, b.Start) })
	records := t.trace.tasks
	if len(t.kernels) > 0 {
		records, t.kernels = t.kernels, nil
		for i := range records {
			if r, task := &records[i], t.trace.findTask(records[i].Start, records[i].Label); task != nil {
				r.Start, r.End, r.Corr, r.Bytes = task.Start, task.Start+r.Duration(), task.Corr, task.Bytes
			}
		}
		for _, task := range t.trace.tasks {
			if task.Kind == profile.Copy {
				records = append(records, task)
			}
		}
	}
	for _, r := range t.mergeOperations(records) {
		add(r)
	}
}

// mergeOperations sets the collectives' full group ids, and adds those that
// only the communication summary has.
func (t *textExport) mergeOperations(records []profile.Record) []profile.Record {
	names := &t.out.Names
	byDigits := map[string][]string{}
	for id := range t.detail.GroupNames {
		digits := ("00" + id)[len(id)-1:]
		byDigits[digits] = append(byDigits[digits], id)
	}
	listed := map[profile.Name][]int{}
	for i := range records {
		if r := &records[i]; r.Kind == profile.Comm {
			listed[r.Label] = append(listed[r.Label], i)
			if ids := byDigits[names.Text(r.Group)]; len(ids) == 1 {
				r.Group = names.InternString(ids[0])
			}
		}
	}
	operations := slices.Clone(t.detail.Operations)
	slices.SortStableFunc(operations, func(a, b Operation) int { return cmp.Compare(a.Start, b.Start) })
	for i := range operations {
		o := &operations[i]
		r := profile.Record{Start: o.Start, End: o.Start + int64(math.Round(o.Elapsed*1e6)), Group: names.InternString(o.Group)}
		applyOperationName(names, &r, o.Name)
		t.spans.extend(o.Step, r.Start, r.End)
		if same := listed[r.Label]; len(same) > 0 {
			records[same[0]].Group, listed[r.Label] = r.Group, same[1:]
		} else {
			records = append(records, r)
		}
	}
	return records
}

// emitHostRecords correlates the trace's calls and operators with its tasks, which must be sorted.
func (t *textExport) emitHostRecords(path string, add func(profile.Record)) {
	queued := map[int64]bool{}
	for i := range t.trace.tasks {
		queued[t.trace.tasks[i].Corr] = t.trace.tasks[i].Corr != 0
	}
	firstLaunch := map[int64]int64{} // by the operator's start
	for _, f := range t.trace.fromOperators {
		if corr := t.trace.findFlowTarget(f); corr != 0 {
			firstLaunch[f.from] = min(cmp.Or(firstLaunch[f.from], corr), corr)
		}
	}
	t.trace.fromOperators = nil
	t.eachHostRecord(path, func(r profile.Record) {
		switch {
		case r.Kind == profile.Operator:
			r.Corr = firstLaunch[r.Start]
		case r.Kind == profile.Call && queued[r.Corr]:
			r.Kind = profile.Launch
		case r.Kind != profile.Launch:
			r.Corr = 0
		}
		if r.Kind == profile.Launch {
			delete(queued, r.Corr)
		}
		add(r)
	})
	// Level 0 has no calls, but its flows show when each launch began.
	slices.SortFunc(t.trace.fromLaunches, func(a, b flow) int { return cmp.Or(cmp.Compare(a.from, b.from), cmp.Compare(a.to, b.to)) })
	for _, f := range t.trace.fromLaunches {
		if corr := t.trace.findFlowTarget(f); queued[corr] {
			delete(queued, corr)
			add(profile.Record{Kind: profile.Launch, Start: f.from, End: f.from, Corr: corr, Name: t.out.Names.InternString("launch")})
		}
	}
}

// findFlowTarget returns the Corr of the task that a complete flow points to, or zero.
func (t *trace) findFlowTarget(f flow) int64 {
	if task := t.findTask(f.to, 0); task != nil && task.Start == f.to && f.from != 0 {
		return task.Corr
	}
	return 0
}

// markSteps replaces missing step markers with the span of each step's work.
func (t *textExport) markSteps() {
	if t.has(profile.Step) {
		return
	}
	delete(t.spans, profile.Unknown)
	if rows := t.detail.StepTimes; len(rows) == 1 && len(t.spans) <= 1 && t.deviceSpan[1] > 0 {
		t.spans = stepSpans{rows[0].Step: t.deviceSpan}
	}
	for _, step := range slices.Sorted(maps.Keys(t.spans)) {
		t.add(&profile.Record{Kind: profile.Step, Seq: step, Start: t.spans[step][0], End: t.spans[step][1]})
	}
}

// emitBreakdowns emits the profiler's own totals if there are no kernels.
func (d *decoder) emitBreakdowns() {
	if d.has(profile.Compute) {
		return
	}
	for _, row := range d.detail.StepTimes {
		of := func(column int) time.Duration { return time.Duration(math.Round(row.Microseconds[column] * 1e3)) }
		d.out.Breakdowns = append(d.out.Breakdowns, profile.Breakdown{
			Step: row.Step, Compute: of(Computing), Comm: of(Communication), Overlap: of(Overlapped), Idle: of(Free),
		})
	}
}

// The packet sizes, in megabytes, below which a transport does not reach its bandwidth.
const (
	smallRDMAPacket = 1
	smallSDMAPacket = 16
)

// emitLinks emits the rank's traffic by transport and, where its groups are
// declared, by peer.
func (d *decoder) emitLinks() {
	indexes := map[profile.Link]int{}
	add := func(key profile.Link, megabytes, milliseconds float64) *profile.Link {
		index, ok := indexes[key]
		if !ok {
			index, indexes[key], d.out.Links = len(d.out.Links), len(d.out.Links), append(d.out.Links, key)
		}
		link := &d.out.Links[index]
		link.Bytes += int64(math.Round(megabytes * 1e6))
		link.Transit += time.Duration(math.Round(milliseconds * 1e6))
		return link
	}
	for i := range d.detail.Operations {
		o := &d.detail.Operations[i]
		for _, t := range o.Transports {
			if t.Megabytes == 0 {
				continue
			}
			key, small := profile.Link{Step: o.Step, From: d.out.Origin.Rank, To: profile.Unknown, Transport: "SDMA"}, float64(smallSDMAPacket)
			if t.Name == "RDMA" {
				key.Transport, small = t.Name, smallRDMAPacket
			}
			if t.Name != key.Transport {
				t.Megabytes, t.Milliseconds = 0, 0 // repeated as SDMA, which lacks only the packets
			}
			link := add(key, t.Megabytes, t.Milliseconds)
			link.Elapsed += time.Duration(math.Round(min(t.Milliseconds, cmp.Or(o.Transit, t.Milliseconds)) * 1e6))
			for size, packets := range t.Packets {
				if size < small {
					link.SmallBytes += int64(math.Round(size * packets.Count * 1e6))
					link.SmallTransit += time.Duration(math.Round(packets.Milliseconds * 1e6))
				}
			}
		}
	}
	members := map[string][]int{}
	for _, g := range d.out.Groups {
		members[GroupID(g.Name)] = slices.Sorted(slices.Values(g.Ranks))
	}
	for i := range d.detail.Matrix {
		l := &d.detail.Matrix[i]
		if ranks := members[l.Group]; !l.IsSample() && l.From != l.To && max(l.From, l.To) < len(ranks) && l.Megabytes > 0 {
			add(profile.Link{Step: l.Step, From: ranks[l.From], To: ranks[l.To], Transport: l.Transport}, l.Megabytes, l.Milliseconds)
		}
	}
}
