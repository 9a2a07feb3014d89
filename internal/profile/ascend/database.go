package ascend

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"

	"monitord/internal/profile"
	"monitord/internal/profile/ascend/snapshot"
	"monitord/internal/profile/internal/hccl"
)

// Values of the type columns of CANN_API and PYTORCH_API.
const (
	nodeAPI    = 10000
	queueAPI   = 50002
	pythonCall = 50003
)

// Task types that are not kernels.
const (
	copyTask = "MEMCPY_ASYNC"
	markTask = "MsTx"
)

// tables reads one SQLite file, and reports its errors as stream problems.
type tables struct {
	*snapshot.DB
	*decoder
	path string
}

// scan reads an optional table.
func (t *tables) scan(table, columns string, visit func(row *snapshot.Row)) {
	t.reportScanError(table, t.Scan(t.ctx, table, columns, visit))
}

func (t *tables) reportScanError(table string, err error) {
	if err != nil && !errors.Is(err, snapshot.ErrNoTable) {
		t.out.Problemf(t.path, "table %s: %v; the rest of it is skipped", table, err)
	}
}

// scanStrict is like scan, but a read error fails the unit: missing kernels or collectives would be counted as
// idle time.
func (t *tables) scanStrict(table, columns string, visit func(row *snapshot.Row)) {
	rows := 0
	err := t.Scan(t.ctx, table, columns, func(row *snapshot.Row) { rows++; visit(row) })
	if err != nil && rows > 0 {
		t.corruptionErr = cmp.Or(t.corruptionErr, fmt.Errorf("%s: table %s, row %d: %w", filepath.Base(t.path), table, rows+1, err))
	} else {
		t.reportScanError(table, err)
	}
}

// reportMissingTable reports a missing table and the data that is unavailable as a result.
func (t *tables) reportMissingTable(table, loss string) {
	if !t.Has(table) {
		t.out.Problemf(t.path, "no table %s: %s", table, loss)
	}
}

// withTables runs read on the database at path.
func (d *decoder) withTables(path string, read func(*tables) error) error {
	db, err := snapshot.Open(d.ctx, d.open, path)
	if err != nil {
		return err
	}
	err = read(&tables{DB: db, decoder: d, path: path})
	if changed := db.Close(); changed != nil {
		return changed
	}
	return err
}

// database reads the main database by plain scans, and joins them in memory:
// that is several times faster than SQL's joins.
type database struct {
	*tables
	strings stringTable
	// monitor is set for msMonitor's database.
	monitor bool
	// queued holds the connections that have work on the device.
	queued idMap[bool]
	// markedSteps maps the connection of a step's mark to the step, plus one.
	markedSteps map[int64]int64
}

var errNoStrings = errors.New("table STRING_IDS is missing or empty")

func decodeMonitor(ctx context.Context, open profile.Opener, files []string, out *profile.Stream) error {
	if len(files) != 1 {
		return profile.ErrFormatMismatch
	}
	d := newDecoder(ctx, open, out)
	if pathMatch, ok := matchMonitorDatabase(files[0]); ok {
		out.Origin.Rank, out.Origin.PID = pathMatch.Rank, pathMatch.PID
	}
	err := d.withTables(files[0], func(t *tables) error { return readDatabase(t, true) })
	if errors.Is(err, errNoStrings) {
		return fmt.Errorf("msMonitor writes the names only when it stops: %w", profile.ErrIncomplete)
	}
	if err != nil {
		return err
	}
	d.declareLayout(func(name string) string { return name })
	d.reportInvalidRecords(files[0])
	out.Finished = true
	return cmp.Or(ctx.Err(), d.corruptionErr)
}

func readDatabase(t *tables, monitor bool) error {
	db := database{tables: t, monitor: monitor, strings: stringTable{names: &t.out.Names}, markedSteps: map[int64]int64{}}
	db.scanStrict("STRING_IDS", "id value", func(row *snapshot.Row) {
		db.strings.add(row.Int(0), row.Bytes(1))
	})
	if len(db.strings.entries) == 0 {
		return errNoStrings
	}
	db.readOrigin()
	db.readSteps()
	db.readMarks()
	db.readTasks()
	db.readCollectives()
	db.readCalls()
	db.readOperators()
	db.readGarbageCollections()
	db.readClock()
	if !monitor {
		db.reportMissingTable("TASK", "its kernels are unknown; profile with ProfilerActivity.NPU")
		db.reportMissingTable("COMPUTE_TASK_INFO", "its kernels are unknown; profile with ProfilerActivity.NPU")
		db.reportMissingTable("CANN_API", "host and device delays cannot be distinguished; profile with ProfilerActivity.CPU and NPU")
		if db.Has("COMMUNICATION_TASK_INFO") {
			db.reportMissingTable("COMMUNICATION_OP", "its collectives are unknown; export the profile again")
		}
	}
	return nil
}

func (db *database) readOrigin() {
	origin := &db.out.Origin
	db.scan("HOST_INFO", "hostName", func(row *snapshot.Row) {
		name := row.Bytes(0)
		origin.Host = strings.ToValidUTF8(string(name[:min(len(name), profile.MaxNameLength)]), "?")
	})
	db.scan("RANK_DEVICE_MAP", "rankId deviceId", func(row *snapshot.Row) {
		db.setRankIfUnknown(parseRank(row.Text(0)))
		origin.Device = parseRank(row.Text(1))
	})
	db.scan("META_DATA", "name value", func(row *snapshot.Row) {
		if err := db.layout.set(row.Text(0), row.Bytes(1)); err != nil {
			db.out.Problemf(db.path, "table META_DATA: %v; skipped", err)
		}
	})
}

// newTimedRecord starts a record from a row whose first columns are its start and end.
func newTimedRecord(kind profile.Kind, row *snapshot.Row) profile.Record {
	return profile.Record{Kind: kind, Start: row.Int(0), End: row.Int(1)}
}

func (db *database) readSteps() {
	db.scan("STEP_TIME", "startNs endNs id", func(row *snapshot.Row) {
		r := newTimedRecord(profile.Step, row)
		r.Seq = row.Int(2)
		db.add(&r)
	})
}

func (db *database) readMarks() {
	db.scan("MSTX_EVENTS", "startNs endNs message globalTid? connectionId?", func(row *snapshot.Row) {
		r := newTimedRecord(profile.Range, row)
		message := row.Int(2)
		text := db.strings.text(message)
		r.TrackID = uint32(row.Int(3))
		if kind, step := classifyHostEvent(text); kind == profile.Step {
			r.Kind, r.Seq = kind, step
			if !row.IsNull(4) {
				db.markedSteps[row.Int(4)] = step + 1
			}
		} else if r.End <= r.Start || strings.HasPrefix(text, "{") {
			return // an instant, or a collective's description
		} else {
			r.Name = db.strings.name(message)
		}
		db.add(&r)
	})
}

// kernel holds a task's attributes from COMPUTE_TASK_INFO.
type kernel struct {
	name, label profile.Name
	flags       profile.Flags
	variant     int64
	// kind is zero for a task that produces no record.
	kind profile.Kind
}

// readKernels returns the distinct kernels, with a placeholder at index 0, and each task's index among them.
func (db *database) readKernels() (kernels []kernel, ofTask *idMap[int32]) {
	kernels, ofTask = []kernel{{}}, new(idMap[int32])
	described := map[[4]int64]int32{}
	db.scanStrict("COMPUTE_TASK_INFO", "globalTaskId name opType? taskType? inputShapes?", func(row *snapshot.Row) {
		ids := [4]int64{row.Int(1), readID(row, 2), readID(row, 3), readID(row, 4)}
		index, ok := described[ids]
		if !ok {
			declared := db.strings.text(ids[1])
			if db.monitor {
				declared = db.strings.text(ids[0]) // as in its JSON lines
			}
			k := kernel{
				name:  db.out.Names.InternString(normalizeKernelType(declared, db.strings.text(ids[0]))),
				label: db.strings.name(ids[0]), flags: coreFlags(db.strings.text(ids[2])), kind: profile.Compute,
			}
			k.variant = db.internVariant(declared, db.strings.text(ids[2]), db.strings.text(ids[3]))
			switch name, core := db.strings.text(ids[0]), db.strings.text(ids[2]); {
			case !db.monitor: // the profiler lists only compute kernels in this table
			case hccl.IsCommTask(name) || hccl.IsCommTask(core):
				k = kernel{}
			case hccl.IsCopyTask(name) || hccl.IsCopyTask(core):
				k.kind = profile.Copy
			}
			index, kernels = int32(len(kernels)), append(kernels, k)
			described[ids] = index
		}
		ofTask.set(row.Int(0), index)
	})
	return kernels, ofTask
}

// readID reads an id that may be NULL, and distinguishes NULL from id 0.
func readID(row *snapshot.Row, column int) int64 {
	if id := row.Int(column); id != 0 {
		return id
	}
	if len(row.Bytes(column)) == 0 {
		return -1
	}
	return 0
}

// readCorrelation converts a connection id to a Corr. Ids start at zero, and a task without one has NULL or -1.
func readCorrelation(row *snapshot.Row, column int) int64 { return max(readID(row, column), -1) + 1 }

func (db *database) readTasks() {
	kernels, ofTask := db.readKernels()
	db.scanStrict("TASK", "startNs endNs globalTaskId connectionId? streamId? taskType?", func(row *snapshot.Row) {
		var r profile.Record
		if k := &kernels[ofTask.get(row.Int(2))]; k.kind != 0 {
			r = newTimedRecord(k.kind, row)
			r.Name, r.Label, r.Flags, r.Seq = k.name, k.label, k.flags, k.variant
		} else {
			switch taskType := readID(row, 5); db.strings.text(taskType) {
			case copyTask:
				r = newTimedRecord(profile.Copy, row)
				r.Name = db.strings.name(taskType)
			case markTask:
				if step := db.markedSteps[row.Int(3)]; step > 0 {
					r = newTimedRecord(profile.DeviceStep, row)
					r.Seq = step - 1
					db.add(&r)
				}
				return
			default:
				return
			}
		}
		r.Corr, r.TrackID = readCorrelation(row, 3), uint32(row.Int(4))
		db.addDeviceRecord(&r)
	})
}

func (db *database) addDeviceRecord(r *profile.Record) {
	db.queued.set(r.Corr, true)
	db.add(r)
}

func (db *database) readCollectives() {
	sizes := map[int64]int64{}
	db.scan("ENUM_HCCL_DATA_TYPE", "id name", func(row *snapshot.Row) {
		sizes[row.Int(0)] = hccl.ElementSize(row.Bytes(1))
	})
	const columns = "startNs endNs opName opType? groupName? connectionId? count? dataType? retry?"
	db.scanStrict("COMMUNICATION_OP", columns, func(row *snapshot.Row) {
		r := newTimedRecord(profile.Comm, row)
		r.Name, r.Group = db.strings.name(readID(row, 3)), db.strings.name(readID(row, 4))
		r.Corr = readCorrelation(row, 5)
		r.Bytes = computeMessageSize(row.Int(6), sizes[readID(row, 7)])
		if row.Int(8) > 0 {
			r.Flags = profile.Retried
		}
		if name := db.strings.text(row.Int(2)); db.monitor {
			// Names are numbered from the start of this rank's recording, so only the type is comparable across ranks.
			r.Op, r.Seq = db.out.Names.Op(r.Name), profile.NoSeq
			if r.Op == profile.OtherOp {
				r.Op = profile.ParseOp(name)
			}
		} else {
			applyOperationName(&db.out.Names, &r, name)
		}
		db.addDeviceRecord(&r)
	})
}

// computeMessageSize returns zero for an invalid element count, such as -1 for unknown.
func computeMessageSize(count, elementSize int64) int64 {
	if count < 0 || count > 1<<48 {
		return 0
	}
	return count * elementSize
}

func (db *database) readCalls() {
	db.scan("CANN_API", "startNs endNs connectionId name type? globalTid?", func(row *snapshot.Row) {
		r := newTimedRecord(profile.Call, row)
		name, corr := row.Int(3), readCorrelation(row, 2)
		r.Name, r.TrackID = db.strings.name(name), uint32(row.Int(5))
		if corr != 0 && db.queued.get(corr) && !db.monitor || row.Int(4) == nodeAPI && db.isLaunchName(name) {
			r.Kind, r.Corr = profile.Launch, corr
		}
		db.add(&r)
	})
}

// isLaunchName reports whether a call at the node level with this name is a launch.
func (db *database) isLaunchName(name int64) bool {
	text := db.strings.text(name)
	return text == "launch" || db.monitor && hccl.IsNodeLaunch([]byte(text))
}

func (db *database) readOperators() {
	var launches idMap[int64] // an operator's first
	db.scan("CONNECTION_IDS", "id connectionId", func(row *snapshot.Row) {
		id, corr := row.Int(0), readCorrelation(row, 1)
		if first := launches.get(id); db.queued.get(corr) && (first == 0 || corr < first) {
			launches.set(id, corr)
		}
	})
	var kinds idMap[profile.Kind] // by name
	db.scan("PYTORCH_API", "startNs endNs name type? globalTid? connectionId?", func(row *snapshot.Row) {
		if apiType := row.Int(3); apiType == queueAPI || apiType == pythonCall {
			return
		}
		name := row.Int(2)
		r := newTimedRecord(kinds.get(int64(db.strings.name(name))), row)
		r.Name, r.TrackID = db.strings.name(name), uint32(row.Int(4))
		if r.Kind == 0 || r.Kind == profile.Step {
			r.Kind, r.Seq = classifyHostEvent(db.strings.text(name))
			kinds.set(int64(r.Name), r.Kind)
		}
		if r.Kind == profile.Operator {
			r.Corr = launches.get(readID(row, 5))
		}
		db.add(&r)
	})
}

func (db *database) readGarbageCollections() {
	db.scan("GC_RECORD", "startNs endNs globalTid?", func(row *snapshot.Row) {
		r := newTimedRecord(profile.Range, row)
		r.Name, r.TrackID = db.out.Names.InternString(gcRange), uint32(row.Int(2))
		db.add(&r)
	})
}

func (db *database) readClock() {
	db.scan("AICORE_FREQ", "timestampNs timestampNs freq", func(row *snapshot.Row) {
		r := newTimedRecord(profile.Clock, row)
		r.Seq = row.Int(2)
		db.add(&r)
	})
}
