package tables

import (
	"bufio"
	"encoding/json"
	"iter"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"monitord/internal/profile/ascend"
	"monitord/internal/rootcause"
)

// document streams cluster_communication.json, which has an entry for each
// rank's part in each operation and so can be larger than the input.
type document struct {
	out  *bufio.Writer
	text []byte
}

// key starts a member of the open object. The key needs no escaping.
func (d *document) key(key string) {
	if last := d.text[len(d.text)-1]; last != '{' {
		d.text = append(d.text, ',')
	}
	d.text = append(append(append(d.text, '"'), key...), '"', ':')
}

// open starts a member that is an object.
func (d *document) open(key string) {
	if strings.ContainsFunc(key, func(c rune) bool { return c < ' ' || c == '"' || c == '\\' || c == utf8.RuneError }) {
		quoted, _ := json.Marshal(key) // a string always marshals
		key = string(quoted[1 : len(quoted)-1])
	}
	d.key(key)
	d.text = append(d.text, '{')
}

func (d *document) close() {
	_, _ = d.out.Write(d.text) // out keeps the error
	d.text = append(d.text[:0], '}')
}

func (d *document) number(key string, value float64) {
	d.key(key)
	d.text = appendNumber(d.text, value)
}

// appendNumber has a fast path for multiples of one millionth.
func appendNumber(text []byte, value float64) []byte {
	if math.Float64bits(value) == 0 {
		return append(text, '0')
	}
	const million = 1_000_000
	millionths := math.Round(value * million)
	if value < 0 || value > 1e9 || millionths/million != value {
		return strconv.AppendFloat(text, value, 'f', -1, 64)
	}
	return appendScaled(text, int64(millionths), million)
}

// appendScaled appends value / scale exactly, for a scale that is a power of ten.
func appendScaled(text []byte, value, scale int64) []byte {
	text = strconv.AppendInt(text, value/scale, 10)
	if value%scale <= 0 {
		return text
	}
	point := len(text)
	text = strconv.AppendInt(text, scale+value%scale, 10)
	text[point] = '.'
	for text[len(text)-1] == '0' {
		text = text[:len(text)-1]
	}
	return text
}

func writeCommunication(out *bufio.Writer, communicators []*rootcause.Communicator) {
	byRanks := map[string][]*rootcause.Communicator{}
	for _, c := range communicators {
		byRanks[formatTuple(c.Ranks)] = append(byRanks[formatTuple(c.Ranks)], c)
	}
	d := &document{out: out, text: []byte{'{'}}
	for _, ranks := range slices.Sorted(maps.Keys(byRanks)) {
		d.open(ranks)
		d.steps(byRanks[ranks])
		d.close()
	}
	_, _ = out.Write(append(d.text, '}', '\n'))
}

// steps writes the operations of communicators that have the same ranks.
func (d *document) steps(communicators []*rootcause.Communicator) {
	var steps []int64
	for _, c := range communicators {
		steps = append(steps, c.Steps()...)
	}
	slices.Sort(steps)
	for _, step := range slices.Compact(steps) {
		d.open(stepKey(step))
		totals := map[string]map[int]*ascend.Operation{} // by group and rank
		for _, c := range communicators {
			if totals[c.ID] == nil {
				totals[c.ID] = map[int]*ascend.Operation{}
			}
			d.operations(c.Operations(step), totals[c.ID])
		}
		for _, id := range slices.Sorted(maps.Keys(totals)) {
			if len(totals[id]) == 0 {
				continue
			}
			d.open(totalName + "@" + id)
			for _, rank := range slices.Sorted(maps.Keys(totals[id])) {
				d.part(rank, totals[id][rank], true)
			}
			d.close()
		}
		d.close()
	}
}

func (d *document) operations(operations iter.Seq[[]rootcause.RankOperation], totals map[int]*ascend.Operation) {
	for parts := range operations {
		d.open(parts[0].Name + "@" + parts[0].Group)
		for _, p := range parts {
			d.part(p.Rank, p.Operation, false)
			total := totals[p.Rank]
			if total == nil {
				total = &ascend.Operation{}
				totals[p.Rank] = total
			}
			total.Add(p.Operation)
		}
		d.close()
	}
}

func (d *document) part(rank int, o *ascend.Operation, total bool) {
	d.open(strconv.Itoa(rank))
	d.text = append(d.text, `"Communication Time Info":{`...)
	if !total {
		d.key("Start Timestamp(us)")
		d.text = appendScaled(d.text, o.Start, 1000)
	}
	d.number("Elapse Time(ms)", o.Elapsed)
	d.number("Transit Time(ms)", o.Transit)
	d.number("Wait Time(ms)", o.Wait)
	d.number("Synchronization Time(ms)", o.Synchronization)
	d.number("Idle Time(ms)", o.Idle)
	d.number("Wait Time Ratio", ratio(o.Wait, o.Wait+o.Transit))
	d.number("Synchronization Time Ratio", ratio(o.Synchronization, o.Synchronization+o.Transit))
	d.text = append(d.text, `},"Communication Bandwidth Info":{`...)
	for i := range o.Transports {
		d.transport(&o.Transports[i], total)
	}
	d.text = append(d.text, '}', '}')
}

func (d *document) transport(t *ascend.Transport, total bool) {
	d.open(t.Name)
	d.number("Transit Size(MB)", t.Megabytes)
	d.number("Transit Time(ms)", t.Milliseconds)
	if total {
		d.number("Bandwidth(GB/s)", ratio(t.Megabytes, t.Milliseconds))
	} else {
		d.number("Bandwidth(GB/s)", t.Bandwidth)
		d.number("Large Packet Ratio", t.LargePacketRatio)
	}
	d.open("Size Distribution")
	for _, size := range slices.Sorted(maps.Keys(t.Packets)) {
		d.key(formatPythonFloat(size))
		d.text = append(appendNumber(append(d.text, '['), t.Packets[size].Count), ',')
		d.text = append(appendNumber(d.text, t.Packets[size].Milliseconds), ']')
	}
	d.text = append(d.text, '}', '}')
}

// formatPythonFloat formats a number as Python does, since it serves as a key.
func formatPythonFloat(value float64) string {
	if value != 0 && value < 1e-4 {
		return strconv.FormatFloat(value, 'e', -1, 64)
	}
	text := strconv.FormatFloat(value, 'f', -1, 64)
	if !strings.Contains(text, ".") {
		text += ".0"
	}
	return text
}
