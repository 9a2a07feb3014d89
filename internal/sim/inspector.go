package sim

import (
	"fmt"
	"path/filepath"
	"slices"
	"strconv"

	"monitord/internal/profile"
)

var inspectorNames = map[profile.Op]string{
	profile.AllReduce: "AllReduce", profile.AllGather: "AllGather", profile.ReduceScatter: "ReduceScatter",
	profile.Send: "Send", profile.Recv: "Recv",
}

// inspectorOutput writes NCCL Inspector's v4.0 lines, with the sends and
// receives of NCCL 2.30.
type inspectorOutput struct {
	lineFile
	// headers begin each axis's lines, and identity ends their metadata.
	headers                      [axisCount]string
	identity                     string
	dumpTime                     int64
	transfers                    int64
	dropRandom, corruptionRandom splitMix
}

func newInspectorOutput(p process) *inspectorOutput {
	origin := p.stream.Origin
	o := &inspectorOutput{
		process: p, path: filepath.Join(p.directory, fmt.Sprintf("%s-pid%d.log", origin.Host, origin.PID)),
		identity:         fmt.Sprintf(`,"hostname":%q,"pid":%d}`, origin.Host, origin.PID),
		dropRandom:       newRandom(p.job.Seed, recordSeed, p.rank, p.run.attempt),
		corruptionRandom: newRandom(p.job.Seed, corruptionSeed, p.rank),
	}
	for a, g := range p.groups {
		if g == nil {
			continue
		}
		hosts := 1
		for i := 1; i < len(g.ranks); i++ {
			if g.ranks[i]/p.job.RanksPerHost != g.ranks[i-1]/p.job.RanksPerHost {
				hosts++
			}
		}
		hash := newRandom(p.job.Seed, linkSeed, g.id, p.run.attempt)
		o.headers[a] = fmt.Sprintf(`{"header":{"id":"0x%014x","rank":%d,"n_ranks":%d,"nnodes":%d},`+
			`"metadata":{"inspector_output_format_version":"v4.0","git_rev":"","rec_mechanism":"nccl_profiler_interface","dump_timestamp_us":`,
			hash.next()>>8, slices.Index(g.ranks, p.rank), len(g.ranks), hosts)
	}
	return o
}

func (o *inspectorOutput) add(records []profile.Record) {
	dumpInterval := int64(o.job.Recording.DumpInterval)
	for i := range records {
		r := &records[i]
		g := o.groupOf(r)
		o.dumpTime = max(o.dumpTime, r.End-r.End%dumpInterval+dumpInterval)
		switch r.Op {
		case profile.AllReduce:
			o.encode(r, r.Op, r.Bytes, profile.Unknown)
		case profile.AllGather, profile.ReduceScatter:
			o.encode(r, r.Op, r.Bytes/int64(len(g.ranks)), profile.Unknown)
		default:
			if !o.job.Recording.NoTransfers {
				o.addTransfers(r, g)
			}
		}
	}
}

// addTransfers writes the sends and receives that NCCL breaks an exchange into.
func (o *inspectorOutput) addTransfers(r *profile.Record, g *group) {
	for _, peer := range g.members {
		for _, op := range []profile.Op{profile.Send, profile.Recv} {
			if peer != o.rank && (r.Op == op || r.Op == profile.SendRecv || r.Op == profile.AllToAll) {
				o.encode(r, op, r.Bytes/int64(len(g.members)-1), slices.Index(g.ranks, peer))
			}
		}
	}
}

func (o *inspectorOutput) encode(r *profile.Record, op profile.Op, bytes int64, peer int) {
	prefix, sequence := "coll", r.Seq
	size := float64(len(o.groupOf(r).ranks))
	micros := max(r.Duration()/1000, 1)
	algorithm := float64(bytes) / float64(micros) / 1000
	bus := algorithm
	switch op {
	case profile.AllReduce:
		bus *= 2 * (size - 1) / size
	case profile.AllGather, profile.ReduceScatter:
		algorithm, bus = algorithm*size, bus*(size-1)
	default:
		prefix, sequence = "p2p", o.transfers
		o.transfers++
	}
	// A line is lost after it was numbered, and so leaves a gap.
	if o.dropRandom.uniform() < o.job.Recording.Dropped {
		return
	}
	if o.run.step > 0 && o.corruptionRandom.uniform() < o.job.Recording.Corrupted {
		micros += int64((3 + 30*o.corruptionRandom.uniform()) * float64(o.job.StepTime.Microseconds()))
	}
	l := line(o.pending).num(o.headers[r.TrackID-computeStreamID], o.dumpTime/1000).raw(o.identity).
		str(`,"`, prefix).str(`_perf":{"`, prefix).str(`":"`, inspectorNames[op]).str(`","`, prefix).num(`_sn":`, sequence)
	if peer != profile.Unknown {
		l = l.num(`,"p2p_peer":`, int64(peer))
	}
	l = l.str(`,"`, prefix).num(`_msg_size_bytes":`, bytes).str(`,"`, prefix).num(`_exec_time_us":`, micros).
		str(`,"`, prefix).raw(`_timing_source":"kernel_gpu"`)
	l = strconv.AppendFloat(l.str(`,"`, prefix).raw(`_algobw_gbs":`), algorithm, 'f', 6, 64)
	l = strconv.AppendFloat(l.str(`,"`, prefix).raw(`_busbw_gbs":`), bus, 'f', 6, 64)
	if o.job.Recording.Verbose {
		start, end := r.Start/1000, r.End/1000
		l = l.str(`,"event_trace_sn":{"`, prefix).str(`_start_sn":1,"`, prefix).
			raw(`_stop_sn":2,"kernel_events":[{"channel_id":0,"kernel_start_sn":3,"kernel_stop_sn":5,"kernel_record_sn":4}]}`).
			str(`,"event_trace_ts":{"`, prefix).num(`_start_ts":`, start-20).str(`,"`, prefix).num(`_stop_ts":`, start-10).
			num(`,"kernel_events":[{"channel_id":0,"kernel_start_ts":`, start).num(`,"kernel_stop_ts":`, end).
			num(`,"kernel_record_ts":`, end).raw(`}]}`)
	}
	o.pending = l.raw("}}\n")
}

func (o *inspectorOutput) endStep(last bool) { o.flush(last) }
