package ascend

import (
	"strconv"
	"strings"
	"unsafe"

	"monitord/internal/profile"
	"monitord/internal/profile/ascend/snapshot"
	"monitord/internal/profile/internal/jsonscan"
)

// entryColumns are those of an Entry in analysis.db.
const entryColumns = "hccl_op_name group_name step? type? "

// readAnalysis reads from analysis.db the summaries that the text export lacks.
func readAnalysis(t *tables) error {
	before, held := *t.detail, t.budget.usedBytes
	if len(t.detail.StepTimes) == 0 {
		t.readStepTraceTime()
	}
	if len(t.detail.Operations) == 0 {
		t.readAnalyzerTimes()
	}
	if len(t.detail.Matrix) == 0 {
		t.readAnalyzerMatrix()
	}
	err := t.budget.check()
	if err != nil {
		*t.detail = before
		t.budget.release(held)
	}
	return err
}

// scanSummary is like scan, but stops when the memory budget is exhausted.
func (t *tables) scanSummary(table, columns string, visit func(row *snapshot.Row)) {
	t.scan(table, columns, func(row *snapshot.Row) {
		if !t.budget.isExhausted() {
			visit(row)
		}
	})
}

func readEntry(row *snapshot.Row) (entry Entry, ok bool) {
	name, _, _ := strings.Cut(row.Text(0), "@")
	entry = Entry{Name: name, Group: row.Text(1), Step: parseStep(row.Text(2)), PointToPoint: row.Text(3) == "p2p"}
	return entry, !strings.HasPrefix(name, totalEntry)
}

// readQuantities reads consecutive columns, and reports whether all are within the valid range.
func (t *tables) readQuantities(row *snapshot.Row, first int, into ...*float64) bool {
	for i, target := range into {
		if *target = row.Float(first + i); !isValidQuantity(*target) {
			t.out.Problemf(t.path, "column %s: %g is out of range; its row is skipped", row.Name(first+i), *target)
			return false
		}
	}
	return true
}

func (t *tables) readStepTraceTime() {
	const columns = "step computing communication_not_overlapped overlapped communication free " +
		"stage? bubble? communication_not_overlapped_and_exclude_receive? preparing?"
	var rows chunkedList[StepTime]
	t.scanSummary("StepTraceTime", columns, func(row *snapshot.Row) {
		times := StepTime{Step: parseStep(row.Text(0))}
		for i := range times.Microseconds {
			if !t.readQuantities(row, 1+i, &times.Microseconds[i]) {
				return
			}
		}
		rows.add(&t.budget, times, 0)
	})
	t.detail.StepTimes = rows.drain()
}

func (t *tables) readAnalyzerTimes() {
	indexes := map[Entry]int{}
	const times = "start_timestamp elapse_time transit_time? wait_time? synchronization_time? idle_time?"
	t.scanSummary("CommAnalyzerTime", entryColumns+times, func(row *snapshot.Row) {
		entry, ok := readEntry(row)
		o := Operation{Entry: entry}
		if ok && t.readQuantities(row, 5, &o.Elapsed, &o.Transit, &o.Wait, &o.Synchronization, &o.Idle) {
			o.Start, _ = jsonscan.Value(strconv.FormatFloat(row.Float(4), 'f', 3, 64)).Micros()
			indexes[entry], t.detail.Operations = len(t.detail.Operations), append(t.detail.Operations, o)
			t.budget.usedBytes += 2*int(unsafe.Sizeof(o)) + 2*mapEntrySize + o.extraSize()
		}
	})
	// A transport's own values repeat in the row of each packet size.
	const traffic = "transport_type transit_size transit_time bandwidth? large_packet_ratio? package_size? count? total_duration?"
	t.scanSummary("CommAnalyzerBandwidth", entryColumns+traffic, func(row *snapshot.Row) {
		entry, _ := readEntry(row)
		index, ok := indexes[entry]
		read := Transport{Name: row.Text(4)}
		var size float64
		var packets Packets
		if !ok || len(t.detail.Operations[index].Transports) >= maxTransports || !t.readQuantities(row, 5,
			&read.Megabytes, &read.Milliseconds, &read.Bandwidth, &read.LargePacketRatio, &size, &packets.Count, &packets.Milliseconds) {
			return
		}
		o := &t.detail.Operations[index]
		t.budget.usedBytes -= o.extraSize()
		transport := o.transport(read.Name)
		read.Packets = transport.Packets
		if *transport = read; packets.Count > 0 {
			transport.count(size, packets)
		}
		t.budget.usedBytes += o.extraSize()
	})
}

func (t *tables) readAnalyzerMatrix() {
	const columns = "src_rank dst_rank transport_type op_name? transit_size transit_time"
	var links chunkedList[MatrixLink]
	t.scanSummary("CommAnalyzerMatrix", entryColumns+columns, func(row *snapshot.Row) {
		entry, ok := readEntry(row)
		link := MatrixLink{
			Entry: entry, From: parseRank(row.Text(4)), To: parseRank(row.Text(5)),
			Transport: row.Text(6), Operation: row.Text(7),
		}
		if ok && min(link.From, link.To) != profile.Unknown && t.readQuantities(row, 8, &link.Megabytes, &link.Milliseconds) {
			links.add(&t.budget, link, link.extraSize())
		}
	})
	t.detail.Matrix = links.drain()
}
