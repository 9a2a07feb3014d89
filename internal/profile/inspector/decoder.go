package inspector

import (
	"bytes"
	"errors"
	"math"
	"strings"

	"monitord/internal/codec"
	"monitord/internal/profile"
	"monitord/internal/profile/internal/jsonscan"
)

var (
	errHeader    = errors.New(`"header" lacks a valid "id", "rank" or "n_ranks"`)
	errNoContext = errors.New("no header and time on this line or before it")
	errOperation = errors.New("the operation lacks its type, sequence number or execution time")
	errReversed  = errors.New("kernel_stop_ts is before kernel_start_ts, so the execution time is invalid")
)

const (
	// maxLinesWithoutHeader is the number of lines without a header after which a file is another format.
	maxLinesWithoutHeader = 100
	// maxGroups bounds the communicators declared; records of further ones are still read.
	maxGroups = 1 << 14
	// maxBytes is above any real message, and keeps sizes from overflowing.
	maxBytes = 1 << 42
)

// state holds the fields that later lines depend on.
type state struct {
	// Rank, World and OneHost are those of the largest communicator so far.
	Rank    int    `cbor:"Rank"`
	World   int    `cbor:"World"`
	OneHost bool   `cbor:"OneHost"`
	Host    string `cbor:"Host"`
	PID     int    `cbor:"PID"`
	// Group, Size and Dumped are inherited by lines that have no header of their own.
	Group    string `cbor:"Group"`
	Size     int    `cbor:"Size"`
	DumpTime int64  `cbor:"Dumped"`
}

type decoder struct {
	out      *profile.Stream
	scanner  jsonscan.Scanner
	schema   jsonscan.Schema
	line     line
	state    state
	group    profile.Name // of state.Group
	declared map[profile.Name]bool
}

// Decode implements profile.LineDecoder.
func (d *decoder) Decode(path string, firstLine int64, lines []byte) error {
	jsonscan.DecodeLines(d.out, path, firstLine, lines, func(line []byte) error { return d.scanner.ScanObjects(line, d.decodeObject) })
	if d.state.World == 0 && firstLine+int64(bytes.Count(lines, []byte("\n"))) > maxLinesWithoutHeader {
		return profile.ErrFormatMismatch
	}
	return nil
}

// Save implements profile.Resumable.
func (d *decoder) Save() []byte {
	saved, _ := codec.Marshal(d.state) // numbers and strings always encode
	return saved
}

// Resume implements profile.Resumable.
func (d *decoder) Resume(saved []byte) error {
	if err := codec.Unmarshal(saved, &d.state); err != nil {
		return err
	}
	if d.state.World > 0 {
		d.enterGroup(d.out.Names.InternString(d.state.Group))
		d.setOrigin()
	}
	return nil
}

func (d *decoder) decodeObject() error {
	d.line = line{}
	l := &d.line
	d.schema.Scan(&d.scanner, l.fields[:])
	err := d.scanner.Err()
	if err == nil {
		err = d.applyContext(l)
	}
	if err != nil {
		// The invalid line may have named another communicator for those that follow.
		d.state.Group, d.group = "", 0
		return err
	}
	if l.fields[nameField] == nil && l.fields[execTimeField] == nil {
		return nil
	}
	return d.addRecord(l)
}

// applyContext applies the line's header and metadata.
func (d *decoder) applyContext(l *line) error {
	if l.fields[dumpTimeField] != nil {
		d.state.DumpTime, _ = l.fields[dumpTimeField].Micros()
		d.state.PID = l.fields[pidField].IntOr(d.state.PID, math.MaxInt32)
		if host := l.fields[hostField].Text(); len(host) > 0 && string(host) != d.state.Host {
			d.state.Host = strings.ToValidUTF8(string(host[:min(len(host), profile.MaxNameLength)]), "\uFFFD")
		}
	}
	if l.fields[idField] == nil && l.fields[rankField] == nil && l.fields[sizeField] == nil {
		return nil
	}
	group := d.out.Names.Intern(l.fields[idField].Text())
	size := l.fields[sizeField].IntOr(0, profile.MaxRanks+1)
	rank := l.fields[rankField].IntOr(profile.Unknown, size)
	if group == 0 || rank == profile.Unknown {
		return errHeader
	}
	if size > d.state.World {
		d.out.Flush() // Earlier records are aggregated under the old origin, however the lines were batched.
		d.state.Rank, d.state.World, d.state.OneHost = rank, size, l.fields[nodesField].IntOr(0, size+1) == 1
	}
	d.state.Size = size
	d.enterGroup(group)
	d.setOrigin()
	return nil
}

func (d *decoder) enterGroup(group profile.Name) {
	if group == d.group {
		return
	}
	d.group, d.state.Group = group, d.out.Names.Text(group)
	if !d.declared[group] && len(d.declared) < maxGroups {
		d.declared[group] = true
		d.out.Groups = append(d.out.Groups, profile.Group{Name: d.state.Group, Size: d.state.Size})
	}
}

func (d *decoder) setOrigin() {
	origin := &d.out.Origin
	origin.Rank, origin.World, origin.OneHost = d.state.Rank, d.state.World, d.state.OneHost
	origin.Host, origin.PID = d.state.Host, d.state.PID
}

func (d *decoder) addRecord(l *line) error {
	if l.isReversed {
		return errReversed
	}
	r := profile.Record{Kind: profile.Comm, Group: d.group, End: l.kernelEnd}
	if r.End <= 0 {
		r.End, r.Flags = d.state.DumpTime, profile.Untimed
	}
	if r.Group == 0 || r.End <= 0 {
		return errNoContext
	}
	r.Name = d.out.Names.Intern(l.fields[nameField].Text())
	r.Seq = int64(l.fields[seqField].IntOr(profile.NoSeq, jsonscan.MaxNumber))
	duration, ok := l.fields[execTimeField].Micros()
	if r.Name == 0 || r.Seq == profile.NoSeq || !ok || duration < 0 || duration > r.End {
		return errOperation
	}
	r.Start, r.Op = r.End-duration, d.out.Names.Op(r.Name)
	r.Bytes = int64(l.fields[bytesField].IntOr(0, maxBytes))
	if r.Op.PointToPoint() {
		r.Peer = uint32(l.fields[peerField].IntOr(-1, d.state.Size) + 1)
	}
	if r.Op == profile.AllGather || r.Op == profile.ReduceScatter {
		r.Bytes *= int64(d.state.Size) // Inspector gives one rank's share
	}
	d.out.Add(&r)
	return nil
}
