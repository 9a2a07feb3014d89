package sim

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/klauspost/compress/gzip"

	"monitord/internal/profile"
)

const (
	// traceBasePeriod is the period to which Kineto rounds its base time down.
	traceBasePeriod = int64(7_889_238 * time.Second)
	// traceBuffer is the size of a trace's write buffer.
	traceBuffer = 1 << 20
)

var collectiveNames = map[profile.Op]string{
	profile.AllReduce: "allreduce", profile.AllGather: "_allgather_base", profile.ReduceScatter: "_reduce_scatter_base",
	profile.AllToAll: "all_to_allv", profile.Send: "send", profile.Recv: "recv", profile.SendRecv: "coalesced",
}

// trace is one Kineto trace, laid out as its C++ writer does.
type trace struct {
	*process
	path    string
	base    int64
	pending line
	// groupArgs holds the arguments that describe each axis's group.
	groupArgs  [axisCount]string
	compressor *gzip.Writer
	compressed bytes.Buffer
}

func beginTrace(p *process, start int64) windowFile {
	origin := p.stream.Origin
	t := &trace{
		process: p, base: start - start%traceBasePeriod,
		path: filepath.Join(p.directory, fmt.Sprintf("%s_%d.%d.pt.trace.json", origin.Host, origin.PID, start)),
	}
	if p.job.Recording.Gzip {
		t.path += ".gz"
		t.compressor = gzip.NewWriter(&t.compressed)
	}
	var configs []string
	for _, c := range p.listCommunicators() {
		configs = append(configs, fmt.Sprintf(`{"pg_name": %q, "pg_desc": %q, "backend_config": "cuda:nccl", "pg_size": %d, "ranks": [%s]}`,
			c.name, c.purpose, len(c.ranks), listRanks(c.ranks)))
	}
	for a, g := range p.groups {
		if g == nil {
			continue
		}
		const longest = 30 // Kineto shortens longer lists
		ranks := listRanks(g.ranks)
		if len(g.ranks) > longest {
			ranks = listRanks(g.ranks[:longest-1]) + ", ..., " + listRanks(g.ranks[len(g.ranks)-1:])
		}
		t.groupArgs[a] = fmt.Sprintf(`, "Group size": %d, "dtype": "BFloat16", "In split size": "[]", "Out split size": "[]", `+
			`"Process Group Name": %q, "Process Group Description": %q, "Process Group Ranks": "[%s]"`, len(g.ranks), g.name, g.purpose, ranks)
	}
	t.pending = fmt.Appendf(nil, `
{
  "schemaVersion": 1,
  "deviceProperties": [
    {
      "id": %d, "name": "NVIDIA H100 80GB HBM3", "totalGlobalMem": 84929347584,
      "computeMajor": 9, "computeMinor": 0, "warpSize": 32, "numSms": 132
    }
  ],
  "distributedInfo": {"backend": "nccl", "rank": %d, "world_size": %d, "pg_count": %d, "pg_config": [%s]},
  "host_name": %q,
  "displayTimeUnit": "ms",
  "baseTimeNanoseconds": %d,
  "traceEvents": [
`, origin.Device, origin.Rank, p.job.Ranks(), len(configs), strings.Join(configs, ", "), origin.Host, t.base)
	return t
}

func listRanks(ranks []int) string {
	texts := make([]string, len(ranks))
	for i, rank := range ranks {
		texts[i] = strconv.Itoa(rank)
	}
	return strings.Join(texts, ", ")
}

func (t *trace) temporaryPath() string { return t.path + ".tmp" }

func (t *trace) add(records []profile.Record) error {
	for i := range records {
		t.encode(&records[i])
	}
	if len(t.pending) < traceBuffer {
		return nil
	}
	return t.flush(false)
}

func (t *trace) encode(r *profile.Record) {
	name := t.text(r.Name)
	if r.Kind == profile.Step || r.Kind == profile.DeviceStep {
		name = "ProfilerStep#" + strconv.FormatInt(r.Seq, 10)
	}
	category, pid := "user_annotation", int64(t.stream.Origin.PID)
	switch r.Kind {
	case profile.Compute, profile.Comm:
		category, pid = "kernel", int64(t.stream.Origin.Device)
	case profile.DeviceStep:
		category, pid = "gpu_user_annotation", int64(t.stream.Origin.Device)
	case profile.Launch, profile.Call:
		category = "cuda_runtime"
	case profile.Operator:
		category = "cpu_op"
	default:
	}
	l := t.pending.str("  {\n    \"ph\": \"X\", \"cat\": \"", category).str(`", "name": "`, name).
		num(`", "pid": `, pid).num(`, "tid": `, int64(r.TrackID)).
		micros(",\n    \"ts\": ", r.Start-t.base).micros(`, "dur": `, r.Duration()).
		num(",\n    \"args\": {\n      \"External id\": ", r.Corr)
	phase := ""
	switch category {
	case "kernel":
		phase = "f"
		l = l.num(`, "queued": 0, "device": `, pid).num(`, "context": 1, "stream": `, int64(r.TrackID)).num(`, "correlation": `, r.Corr).
			raw(`, "registers per thread": 168, "shared memory": 65536, "blocks per SM": 7.757576, "warps per SM": 62.060608,` +
				` "grid": [1024, 1, 1], "block": [256, 1, 1], "est. achieved occupancy %": 13`)
		if r.Kind == profile.Comm {
			l = t.collectiveArgs(l, r)
		}
	case "cuda_runtime":
		l = l.num(`, "cbid": 211, "correlation": `, r.Corr)
		if r.Kind == profile.Launch {
			phase = "s"
		}
	default:
		l = l.num(`, "Record function id": 0, "Ev Idx": `, r.Corr)
	}
	l = l.raw("\n    }\n  },\n")
	if phase != "" {
		l = l.str("  {\n    \"ph\": \"", phase).num(`", "id": `, r.Corr).num(`, "pid": `, pid).num(`, "tid": `, int64(r.TrackID)).
			micros(`, "ts": `, r.Start-t.base).raw(",\n    \"cat\": \"ac2g\", \"name\": \"ac2g\"\n  },\n")
	}
	t.pending = l
}

func (t *trace) collectiveArgs(l line, r *profile.Record) line {
	in, out := r.Bytes/elementSize, r.Bytes/elementSize
	switch size := int64(len(t.groupOf(r).ranks)); r.Op {
	case profile.AllGather:
		in /= size
	case profile.ReduceScatter:
		out /= size
	default:
	}
	return l.str(`, "Collective name": "`, collectiveNames[r.Op]).num(`", "In msg nelems": `, in).
		num(`, "Out msg nelems": `, out).raw(t.groupArgs[r.TrackID-computeStreamID])
}

// micros appends nanoseconds as microseconds with three decimals.
func (l line) micros(before string, nanos int64) line {
	return append(l.num(before, nanos/1000), '.', '0'+byte(nanos/100%10), '0'+byte(nanos/10%10), '0'+byte(nanos%10))
}

func (t *trace) flush(last bool) error {
	data := t.pending
	t.pending = t.pending[:0]
	if t.compressor != nil {
		t.compressed.Reset()
		_, err := t.compressor.Write(data)
		if last && err == nil {
			err = t.compressor.Close()
		}
		if err != nil {
			return err
		}
		data = t.compressed.Bytes()
	}
	return AppendFile(t.temporaryPath(), data)
}

func (t *trace) finish() error {
	t.pending = t.pending.raw("  {\n    \"name\": \"Record Window End\", \"ph\": \"i\", \"s\": \"g\",\n").
		micros(`    "pid": "", "tid": "", "ts": `, t.epoch+t.newest-t.base).
		str("\n  }\n  ],\n  \"traceName\": \"", filepath.Base(t.path)).raw("\"\n}")
	if err := t.flush(true); err != nil {
		return err
	}
	return os.Rename(t.temporaryPath(), t.path)
}
