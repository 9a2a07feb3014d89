package sim

import (
	"fmt"
	"path/filepath"
	"time"

	"monitord/internal/profile"
)

// msMonitorOutput writes JSON lines with sorted keys, as msMonitor does.
type msMonitorOutput struct {
	lineFile
	lines   int
	opened  int64
	markers int64
}

func (m *msMonitorOutput) add(records []profile.Record) {
	for i := range records {
		if r := &records[i]; m.path == "" || m.lines == m.job.Recording.RotateLines {
			m.rotate(r.End)
		}
		m.pending = m.encode(m.pending, &records[i]).raw("}\n")
		m.lines++
	}
}

func (m *msMonitorOutput) rotate(now int64) {
	m.flush(true)
	m.lines, m.opened = 0, max(now, m.opened+int64(time.Millisecond))
	m.path = filepath.Join(m.directory, fmt.Sprintf("msmonitor_%d_%s_%d.jsonl", m.stream.Origin.PID, formatTimestamp(m.opened), m.rank))
}

func (m *msMonitorOutput) encode(l line, r *profile.Record) line {
	device, trackID, pid := int64(m.stream.Origin.Device), int64(r.TrackID), int64(m.stream.Origin.PID)
	switch r.Kind {
	case profile.Compute:
		return l.num(`{"correlationId":`, r.Corr).num(`,"deviceId":`, device).num(`,"endNs":`, r.End).
			str(`,"kind":"Kernel","name":"`, m.text(r.Name)).num(`","startNs":`, r.Start).
			num(`,"streamId":`, trackID).raw(`,"type":"KERNEL_AICORE"`)
	case profile.Comm:
		return l.str(`{"algType":"MESH-RING","commName":"`, m.text(r.Group)).num(`","correlationId":`, r.Corr).
			num(`,"count":`, r.Bytes/elementSize).num(`,"dataType":"BFP16","deviceId":`, device).num(`,"endNs":`, r.End).
			str(`,"kind":"Communication","name":"`, m.text(r.Name)).num(`","startNs":`, r.Start).num(`,"streamId":`, trackID)
	case profile.Launch, profile.Call:
		kind := "NodeAPI"
		if r.Kind == profile.Call {
			kind = "AclAPI"
		}
		return l.num(`{"correlationId":`, r.Corr).num(`,"endNs":`, r.End).str(`,"kind":"`, kind).
			str(`","name":"`, m.text(r.Name)).num(`","processId":`, pid).num(`,"startNs":`, r.Start).num(`,"threadId":`, trackID)
	case profile.DeviceStep:
		return l.num(`{"deviceId":`, device).num(`,"domain":"default","endNs":`, r.End).num(`,"id":`, 2*r.Seq+2).
			num(`,"kind":"Marker","name":"step `, r.Seq).num(`","sourceKind":"Device","startNs":`, r.Start).num(`,"streamId":`, trackID)
	default:
		l = l.num(`{"domain":"default","endNs":`, r.End)
		if r.Kind == profile.Step {
			l = l.num(`,"id":`, 2*r.Seq+2).num(`,"kind":"Marker","name":"step `, r.Seq)
		} else {
			m.markers++
			l = l.num(`,"id":`, 2*m.markers-1).str(`,"kind":"Marker","name":"`, m.text(r.Name))
		}
		return l.num(`","processId":`, pid).num(`,"sourceKind":"Host","startNs":`, r.Start).num(`,"threadId":`, trackID)
	}
}

func (m *msMonitorOutput) endStep(last bool) {
	if m.stream.Finished && m.path != "" {
		m.pending = fmt.Appendf(m.pending, `{"kind":"parallel_group_info","value":%q}`+"\n", m.groupInfo())
		m.pending = fmt.Appendf(m.pending, `{"device":[%d],"kind":"rank_device_map","rank":%d}`+"\n", m.stream.Origin.Device, m.rank)
	}
	m.flush(last)
}
