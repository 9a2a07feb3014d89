package msmonitor

import (
	"bytes"
	"errors"
	"math"

	"monitord/internal/profile"
	"monitord/internal/profile/internal/hccl"
	"monitord/internal/profile/internal/jsonscan"
)

var (
	errNoKind = errors.New(`no "kind"`)
	errTimes  = errors.New(`"startNs" and "endNs" are not a span of time`)
	errGroups = errors.New(`"parallel_group_info" is not JSON`)
)

// decoder converts each line to at most one record, independently of earlier lines.
type decoder struct {
	out     *profile.Stream
	scanner jsonscan.Scanner
	schema  jsonscan.Schema
	path    string
	roles   []role // by a kernel's profile.Name
	// cache holds records without their times and Corr.
	cache jsonscan.LineCache[profile.Record]
}

// The indexes of a line's fields.
const (
	kindField = iota
	nameField
	startField
	endField
	correlationField
	trackField
	deviceField
	// variantField is a kernel's type, a collective's data type or a marker's source.
	variantField
	// scopeField is a collective's communicator or a marker's domain.
	scopeField
	// amountField is a collective's count, or what a closing line declares.
	amountField
	timestampField
	fieldCount
)

// line holds the fields of any kind of line.
type line [fieldCount]jsonscan.Value

var fieldsByKey = map[string]jsonscan.Action{
	"kind": kindField, "name": nameField, "startNs": startField, "endNs": endField, "correlationId": correlationField,
	"streamId": trackField, "threadId": trackField, "deviceId": deviceField,
	"type": variantField, "dataType": variantField, "sourceKind": variantField,
	"commName": scopeField, "domain": scopeField, "count": amountField, "value": amountField, "rank": amountField,
	"timestamp_ns": timestampField,
}

func newDecoder(out *profile.Stream) profile.LineDecoder {
	return &decoder{out: out, schema: jsonscan.Schema{Classify: func(_, key string) jsonscan.Action {
		if field, used := fieldsByKey[key]; used {
			return field
		}
		return jsonscan.Skip
	}}}
}

// Decode implements profile.LineDecoder.
func (d *decoder) Decode(path string, firstLine int64, lines []byte) error {
	if path != d.path {
		d.path = path
		if c, ok := matchPath(path); ok {
			d.out.Origin.PID = c.PID
			if c.Rank != profile.Unknown {
				d.out.Origin.Rank = c.Rank
			}
		}
	}
	jsonscan.DecodeLines(d.out, path, firstLine, lines, d.decodeLine)
	return nil
}

func (d *decoder) decodeLine(text []byte) error {
	var values [jsonscan.VariableCount]int64
	r := d.cache.Lookup(text, &values)
	if r == nil {
		return d.scanner.ScanObjects(text, func() error { return d.decodeObject(text) })
	}
	r.Start, r.End, r.Corr = values[0], values[1], values[2]
	return d.add(r)
}

// decodeObject decodes the next object of the line text.
func (d *decoder) decodeObject(text []byte) error {
	var l line
	isFirst := text[0] == '{' && d.scanner.Pos() == 1
	d.schema.Scan(&d.scanner, l[:])
	if err := d.scanner.Err(); err != nil {
		return err
	}
	var r profile.Record
	isCacheable := isFirst && d.scanner.Done()
	switch kind := l[kindField].Bare(); string(kind) {
	case "Kernel":
		d.decodeKernel(&l, &r)
	case "Communication":
		d.decodeCommunication(&l, &r)
	case "API", "NodeAPI", "AclAPI", "RuntimeAPI":
		name := l[nameField].Text()
		r.Kind, r.Name = classifyAPI(kind, name), d.out.Names.Intern(name)
	case "Marker":
		d.decodeMarker(&l, &r)
		isCacheable = false
	case "parallel_group_info":
		// With a timestamp, the line is written after the first step. Without, at a clean stop.
		d.out.Finished = d.out.Finished || l[timestampField] == nil
		return d.decodeGroups(l[amountField].Text())
	case "rank_device_map":
		d.out.Finished = true
		if d.out.Origin.Rank == profile.Unknown {
			d.out.Origin.Rank = l[amountField].IntOr(profile.Unknown, profile.MaxRanks)
		}
		return nil
	case "":
		return errNoKind
	}
	r.Start, _ = l[startField].Int()
	r.End, _ = l[endField].Int()
	r.Corr, _ = l[correlationField].Int()
	trackID, _ := l[trackField].Int()
	r.TrackID = uint32(trackID)
	if r.Kind.OnDevice() && d.out.Origin.Device == profile.Unknown {
		d.out.Origin.Device = l[deviceField].IntOr(profile.Unknown, math.MaxInt16)
	}
	if isCacheable {
		d.cache.Store(text, [...]jsonscan.Value{l[startField], l[endField], l[correlationField]}, r)
	}
	return d.add(&r)
}

// add adds r to the stream, unless it has no kind.
func (d *decoder) add(r *profile.Record) error {
	switch {
	case r.Kind == 0:
	case r.Start <= 0 || r.End < r.Start:
		return errTimes
	default:
		d.out.Finished = false // monitoring can be started again in the same process
		d.out.Add(r)
	}
	return nil
}

func (d *decoder) decodeKernel(l *line, r *profile.Record) {
	r.Name = d.out.Names.Intern(l[nameField].Text())
	switch variant := l[variantField].Bare(); string(variant) {
	case "KERNEL_AICORE", "KERNEL_AIVEC", "KERNEL_MIX_AIC", "KERNEL_MIX_AIV":
	case "KERNEL_AICPU", "AI_CPU":
		r.Flags = profile.AICPU
	default:
		if byType := classifyKernel(string(variant)); byType != computeRole {
			r.Kind = byType.kind()
			return
		}
	}
	for len(d.roles) <= int(r.Name) {
		d.roles = append(d.roles, 0)
	}
	if d.roles[r.Name] == 0 {
		d.roles[r.Name] = classifyKernel(d.out.Names.Text(r.Name))
	}
	r.Kind = d.roles[r.Name].kind()
}

func (d *decoder) decodeCommunication(l *line, r *profile.Record) {
	names := &d.out.Names
	r.Kind, r.Seq = profile.Comm, profile.NoSeq
	r.Name, r.Group = names.Intern(l[nameField].Text()), names.Intern(l[scopeField].Text())
	r.Op = names.Op(r.Name)
	r.Bytes = int64(l[amountField].IntOr(0, maxCount)) * hccl.ElementSize(l[variantField].Bare())
}

func (d *decoder) decodeMarker(l *line, r *profile.Record) {
	domain := l[scopeField].Text()
	// An instant covers no time, and the communication domain repeats the collectives.
	if bytes.Equal(l[startField], l[endField]) || string(l[endField]) == "0" || string(domain) == "communication" {
		return
	}
	name := l[nameField].Text()
	step, isStep := parseStepMarker(name, domain)
	onDevice := string(l[variantField].Bare()) == "Device"
	switch {
	case isStep && onDevice:
		r.Kind, r.Seq = profile.DeviceStep, step
	case isStep:
		r.Kind, r.Seq = profile.Step, step
	case !onDevice:
		r.Kind, r.Name = profile.Range, d.out.Names.Intern(name)
	}
}

// decodeGroups reads an object that describes each communicator under its name.
func (d *decoder) decodeGroups(text []byte) error {
	if len(text) == 0 {
		return nil
	}
	var groups []profile.Group
	var s jsonscan.Scanner
	s.Reset(text)
	s.Expect('{')
	for name := s.Key(); name != nil; name = s.Key() {
		if !s.Object() {
			continue
		}
		group := profile.Group{Name: string(name)}
		for key := s.Key(); key != nil; key = s.Key() {
			switch value := s.Value(); string(key) {
			case "group_name":
				group.Purpose = string(value.Text())
			case "global_ranks":
				group.Ranks = value.Ranks(profile.MaxRanks)
				group.Size = len(group.Ranks)
			}
		}
		groups = append(groups, group)
	}
	if s.Err() != nil {
		return errGroups
	}
	d.out.Flush() // Earlier steps close without the groups, however the lines were batched.
	d.out.Groups = groups
	return nil
}
