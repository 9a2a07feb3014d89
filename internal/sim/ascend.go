package sim

import (
	_ "embed" // for the schema
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"

	"github.com/ncruces/go-sqlite3"

	"monitord/internal/profile"
)

// databaseBuffer is the number of records that are buffered before they are inserted.
const databaseBuffer = 50_000

// Values of ENUM_API_TYPE and ENUM_HCCL_DATA_TYPE.
const (
	nodeAPI     = 10000
	aclAPI      = 20000
	operatorAPI = 50001
	bfloat16    = 11
)

//go:embed ascend.sql
var ascendSchema string

// database is one profiler directory with its database export.
type database struct {
	*process
	root    string
	pending []profile.Record
	created bool
	strings map[string]int
	// calls counts the runtime calls that launch nothing.
	calls int64

	// These are valid during one flush.
	conn    *sqlite3.Conn
	inserts map[string]*sqlite3.Stmt
	err     error
}

func beginDatabase(p *process, start int64) windowFile {
	origin := p.stream.Origin
	name := fmt.Sprintf("%s_%d_%s_ascend_pt", origin.Host, origin.PID, formatTimestamp(start))
	return &database{process: p, root: filepath.Join(p.directory, name), strings: map[string]int{}}
}

func (d *database) temporaryPath() string { return d.root + ".tmp" }

func (d *database) add(records []profile.Record) error {
	if d.pending = append(d.pending, records...); len(d.pending) < databaseBuffer {
		return nil
	}
	return d.flush()
}

func (d *database) finish() error {
	output := filepath.Join(d.root, "ASCEND_PROFILER_OUTPUT")
	info := fmt.Appendf(nil, `{"config": {"experimental_config": {"_profiler_level": "Level1", "_export_type": ["db"]}}, "rank_id": %d}`, d.rank)
	metadata := fmt.Appendf(nil, `{"parallel_group_info": %s}`, d.groupInfo())
	return errors.Join(
		d.flush(),
		AppendFile(filepath.Join(d.root, fmt.Sprintf("profiler_info_%d.json", d.rank)), info),
		AppendFile(filepath.Join(d.root, "profiler_metadata.json"), metadata),
		os.Mkdir(output, 0o750),
		os.Rename(d.temporaryPath(), filepath.Join(output, fmt.Sprintf("ascend_pytorch_profiler_%d.db", d.rank))),
		AppendFile(filepath.Join(output, "analyse.done"), nil),
	)
}

func (d *database) flush() (err error) {
	if err := os.MkdirAll(d.directory, 0o750); err != nil {
		return err
	}
	if d.conn, err = sqlite3.OpenFlags(d.temporaryPath(), sqlite3.OPEN_READWRITE|sqlite3.OPEN_CREATE); err != nil {
		return err
	}
	d.inserts = map[string]*sqlite3.Stmt{}
	d.err = d.conn.Exec("PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF; BEGIN")
	if !d.created {
		d.created = true
		d.err = errors.Join(d.err, d.conn.Exec(ascendSchema))
		d.insert("HOST_INFO VALUES (?,?)", strconv.Itoa(d.rank/d.job.RanksPerHost), d.stream.Origin.Host)
		d.insert("RANK_DEVICE_MAP VALUES (?,?)", d.rank, d.stream.Origin.Device)
		d.insert("META_DATA VALUES ('parallel_group_info',?)", string(d.groupInfo()))
	}
	for i := range d.pending {
		d.encode(&d.pending[i])
	}
	d.pending = d.pending[:0]
	for _, stmt := range d.inserts {
		d.err = errors.Join(d.err, stmt.Close())
	}
	return errors.Join(d.err, d.conn.Exec("COMMIT"), d.conn.Close())
}

func (d *database) encode(r *profile.Record) {
	const (
		callRow     = "CANN_API VALUES (?,?,?,?,?,?)"
		operatorRow = "PYTORCH_API (startNs,endNs,globalTid,connectionId,name,type) VALUES (?,?,?,?,?,?)"
		taskRow     = "TASK VALUES (?,?,?,?,?,?,?,4294967295,?,?,4294967295)"
		// firstCall is above every launch's connection id.
		firstCall = 1 << 40
	)
	origin, name := &d.stream.Origin, d.text(r.Name)
	thread := int64(origin.PID)<<32 | int64(r.TrackID)
	switch {
	case r.Kind == profile.Compute:
		d.insert(taskRow, r.Start, r.End, origin.Device, r.Corr, r.Corr, origin.PID, d.internString("KERNEL_AICORE"), int(r.TrackID), r.Corr)
		d.insert("COMPUTE_TASK_INFO (name,globalTaskId,blockDim,mixBlockDim,taskType,opType) VALUES (?,?,24,0,?,?)",
			d.internString(name), r.Corr, d.internString("AI_CORE"), d.internString(name))
	case r.Kind == profile.Comm:
		group := d.text(r.Group)
		label := d.internString(fmt.Sprintf("%s_%03d_%d_1", name, groupHash(group)%1000, r.Seq))
		d.insert("COMMUNICATION_OP VALUES (?,?,?,?,?,?,0,0,?,?,?,?)",
			label, r.Start, r.End, r.Corr, d.internString(group), r.Corr, bfloat16, d.internString("MESH-RING"), r.Bytes/elementSize, d.internString(name))
		d.insert(taskRow, r.Start, r.End, origin.Device, r.Corr, r.Corr, origin.PID, d.internString("NOTIFY_WAIT"), int(r.TrackID), r.Corr)
		d.insert("COMMUNICATION_TASK_INFO (name,globalTaskId,taskType,planeId,groupName,size,opId) VALUES (?,?,?,0,?,4,?)",
			label, r.Corr, d.internString("Notify_Wait"), d.internString(group), r.Corr)
	case r.Kind == profile.Launch:
		d.insert(callRow, r.Start, r.End, nodeAPI, thread, r.Corr, d.internString(name))
	case r.Kind == profile.Call:
		d.calls++
		d.insert(callRow, r.Start, r.End, aclAPI, thread, firstCall+d.calls, d.internString(name))
	case r.Kind == profile.Operator:
		d.insert(operatorRow, r.Start, r.End, thread, r.Corr, d.internString(name), operatorAPI)
		d.insert("CONNECTION_IDS VALUES (?,?)", r.Corr, r.Corr)
	case r.Kind == profile.Step:
		d.insert("STEP_TIME VALUES (?,?,?)", r.Seq, r.Start, r.End)
	case r.Name == d.names[collecting]:
		d.insert("GC_RECORD VALUES (?,?,?)", r.Start, r.End, thread)
	default:
		d.insert(operatorRow, r.Start, r.End, thread, nil, d.internString(name), operatorAPI)
	}
}

// groupHash is HCCL's id of a group's name.
func groupHash(name string) uint64 {
	var high, low uint32
	for _, c := range []byte(name) {
		high, low = high*29+uint32(c), low*131+uint32(c)
	}
	return uint64(high)<<32 | uint64(low)
}

// internString returns text's id in STRING_IDS.
func (d *database) internString(text string) int {
	id, known := d.strings[text]
	if !known {
		id = len(d.strings)
		d.strings[text] = id
		d.insert("STRING_IDS VALUES (?,?)", id, text)
	}
	return id
}

// insert adds a row, unless the flush has failed already. A nil value is NULL.
func (d *database) insert(into string, values ...any) {
	stmt := d.inserts[into]
	if stmt == nil && d.err == nil {
		stmt, _, d.err = d.conn.Prepare("INSERT INTO " + into)
		d.inserts[into] = stmt
	}
	for i := 0; i < len(values) && d.err == nil; i++ {
		switch v := values[i].(type) {
		case int:
			d.err = stmt.BindInt(i+1, v)
		case int64:
			d.err = stmt.BindInt64(i+1, v)
		case string:
			d.err = stmt.BindText(i+1, v)
		default:
			d.err = stmt.BindNull(i + 1)
		}
	}
	if d.err == nil {
		d.err = stmt.Exec()
	}
}
