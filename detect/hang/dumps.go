package hang

import (
	"maps"
	"slices"
	"time"

	"monitord/internal/alert"
	"monitord/internal/profile"
)

// maxDumpSpread is the maximum time between two dumps of the same hang, in nanoseconds.
const maxDumpSpread = int64(5 * time.Minute)

// AddDump adds a rank's Flight Recorder dump, unless a later one of that rank is known. It reports
// whether the dump shows a later hang than the rank's previous dump.
func (d *Detector) AddDump(rank int, dump *profile.Dump) (isLaterHang bool) {
	if previous := d.Dumps[rank]; previous != nil {
		lead := dumpLead(dump, previous)
		if lead < 0 {
			return false
		}
		if lead > 0 && dump.Time != previous.Time {
			// The rank has made progress since, so the dumps that are closer to the previous one are obsolete.
			maps.DeleteFunc(d.Dumps, func(_ int, other *profile.Dump) bool {
				return !isSameHang(other, dump) && dumpLead(other, previous) < dumpLead(dump, other)
			})
			isLaterHang = lead > maxDumpSpread
		}
	}
	if d.Dumps == nil {
		d.Dumps = make(map[int]*profile.Dump)
	}
	d.Dumps[rank] = dump
	d.HasNewDumps, d.DumpAge = true, 0
	return isLaterHang
}

// DropDumps discards all dumps and their analysis.
func (d *Detector) DropDumps() {
	d.Dumps, d.HasNewDumps, d.RootCause = nil, false, nil
}

// AnalyzeDumps drops the dumps of earlier hangs, and sets RootCause if the others show a blocked rank.
// restartTime is the event time at which the job last restarted, or zero.
func (d *Detector) AnalyzeDumps(restartTime int64) {
	d.HasNewDumps = false
	newest := d.findNewestDump()
	if newest == nil {
		return
	}
	maps.DeleteFunc(d.Dumps, func(_ int, dump *profile.Dump) bool {
		spansRestart := dump.Time < restartTime-int64(time.Second) && restartTime <= newest.Time
		return dump.Time != 0 && (dump.Time < newest.Time-maxDumpSpread || spansRestart) && !isSameHang(dump, newest)
	})
	if cause, isStuck := findHangRootCause(d.Dumps); isStuck {
		d.RootCause = &cause
	}
}

// findNewestDump returns the dump with the latest entry, or nil. The lowest rank breaks a tie.
func (d *Detector) findNewestDump() (newest *profile.Dump) {
	for _, rank := range slices.Sorted(maps.Keys(d.Dumps)) {
		if dump := d.Dumps[rank]; newest == nil || dump.Time > newest.Time {
			newest = dump
		}
	}
	return newest
}

// isSameHang reports whether two dumps belong together even if their hosts' clocks differ: they
// were written at about the same time, and agree on a group's sequence number to within one.
func isSameHang(a, b *profile.Dump) bool {
	if a.Written == 0 || b.Written == 0 || max(a.Written-b.Written, b.Written-a.Written) > maxDumpSpread {
		return false
	}
	for _, group := range a.Groups {
		index := slices.IndexFunc(b.Groups, func(other profile.DumpGroup) bool { return other.GroupID == group.GroupID })
		if index >= 0 && group.Finished > 0 && max(group.Finished-b.Groups[index].Finished, b.Groups[index].Finished-group.Finished) <= 1 {
			return true
		}
	}
	return false
}

func (d *Detector) findRootInDumps(in *Inactivity) *finding {
	if d.RootCause == nil || len(d.RootCause.Ranks) == 0 {
		return nil
	}
	return d.findBlockedDumps(in)
}

func (d *Detector) findBlockedDumps(in *Inactivity) *finding {
	root := d.RootCause
	if root == nil {
		return nil
	}
	result := &finding{
		waitingCount: root.WaitingCount, cause: root.Collective, sentences: root.describe(),
		evidence: alert.Evidence{Group: root.Group, Collective: root.Collective, Unseen: root.MissingRanks, Waits: root.Waits},
	}
	for _, rank := range root.Ranks {
		result.faulty = append(result.faulty, in.LookUpMember(rank))
	}
	return result
}
