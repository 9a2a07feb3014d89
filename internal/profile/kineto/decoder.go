package kineto

import (
	"bytes"
	"errors"
	"hash/crc32"
	"math"
	"time"

	"monitord/internal/profile"
	"monitord/internal/profile/internal/jsonscan"
	"monitord/internal/profile/internal/traceevent"
)

var errTimes = errors.New(`"ts" or "dur" is no usable number`)

// minRecordedCall is the duration from which any runtime call is kept. Event queries and similar calls,
// which outnumber launches, are far shorter.
const minRecordedCall = 100 * time.Microsecond

type decoder struct {
	out         *profile.Stream
	traitCache  traitCache
	collectives collectiveResolver
	recordCount int64
	// base is the header's time base, and latestStart the maximum event start time.
	base, latestStart  int64
	hasMultipleDevices bool
}

func (d *decoder) decodeEvent(e *traceevent.Event) error {
	if string(e.Phase) != `"X"` {
		return nil
	}
	category := categoryOf(e.Category.Bare(), e.Name.Bare())
	if category == ignored {
		return nil
	}
	start, hasStart := e.Time.Micros()
	duration, hasDuration := e.Duration.Micros()
	if !hasStart || !hasDuration || start+duration > jsonscan.MaxNumber {
		return errTimes
	}
	if start == 0 && d.latestStart > int64(time.Hour) {
		return nil // the tracer lost this event's time
	}
	d.latestStart = max(d.latestStart, start)
	r := profile.Record{Start: start, End: start + max(duration, 0), TrackID: parseThreadID(e.TID)}
	if duration < 0 {
		r.Flags = profile.Truncated
	}
	switch category {
	case operator, oldOperator, annotation:
		d.decodeHostEvent(e, category, &r)
	case runtimeCall:
		d.decodeRuntimeCall(e, &r)
	case kernel, memory:
		d.decodeDeviceEvent(e, category, &r)
	case deviceAnnotation:
		if step, ok := parseStepNumber(e.Name.Bare()); ok {
			r.Kind, r.Seq = profile.DeviceStep, step
		}
	case garbageCollection:
		r.Kind, r.Name = profile.Range, d.out.Names.InternString("gc")
	}
	if r.Kind == 0 {
		return nil
	}
	d.recordCount++
	if category != kernel || !d.collectives.deferKernel(&r, d.collectives.findIssuer(e)) {
		d.out.Add(&r)
	}
	return nil
}

func (d *decoder) decodeHostEvent(e *traceevent.Event, category category, r *profile.Record) {
	if d.out.Origin.PID == 0 {
		d.out.Origin.PID = e.PID.IntOr(0, math.MaxInt32)
	}
	if string(e.Arg("finished")) == "false" {
		r.Flags |= profile.Truncated
	}
	name := e.Name.Text()
	if step, ok := parseStepNumber(name); ok {
		r.Kind, r.Seq = profile.Step, step
		return
	}
	names := &d.out.Names
	r.Kind, r.Name = profile.Operator, names.Intern(name)
	traits := d.traitCache.lookup(names, r.Name)
	if category == annotation || traits&annotationName != 0 || (category == oldOperator && traits&operatorName == 0) {
		r.Kind = profile.Range
	}
	switch {
	case traits&glooCall != 0:
		r.Kind, r.Op, r.Seq, r.Bytes = profile.Comm, names.Op(r.Name), profile.NoSeq, inputBytes(e)
		r.Flags |= profile.OnHost
	case traits&ncclCall != 0:
		d.collectives.ncclCalls.add(r, collectiveInfo{op: names.Op(r.Name), seq: profile.NoSeq, bytes: inputBytes(e)})
	case traits&paramComms != 0:
		info := parseCollectiveInfo(e, names)
		d.collectives.paramCommsCalls.add(r, info)
		d.collectives.addIssuer(e, r, info.op)
	case traits&processGroupCall != 0:
		d.collectives.addIssuer(e, r, names.Op(r.Name))
	}
}

func (d *decoder) decodeRuntimeCall(e *traceevent.Event, r *profile.Record) {
	r.Name = d.out.Names.Intern(e.Name.Text())
	switch traits := d.traitCache.lookup(&d.out.Names, r.Name); {
	case traits&launchCall != 0:
		r.Kind = profile.Launch
		r.Corr, _ = e.Arg("correlation").Int()
		d.collectives.recordLaunch(r, d.collectives.findIssuer(e))
	case traits&blockingCall != 0 || r.Duration() >= int64(minRecordedCall):
		r.Kind = profile.Call
	}
}

func (d *decoder) decodeDeviceEvent(e *traceevent.Event, category category, r *profile.Record) {
	names := &d.out.Names
	r.Kind, r.Name = profile.Copy, names.Intern(e.Name.Text())
	r.Corr, _ = e.Arg("correlation").Int()
	if category == memory {
		return
	}
	d.recordDevice(e.PID.IntOr(profile.Unknown, math.MaxInt16))
	r.Kind = profile.Compute
	if traits := d.traitCache.lookup(names, r.Name); traits&commKernel != 0 {
		r.Kind, r.Op, r.Seq = profile.Comm, names.Op(r.Name), profile.NoSeq
		if traits&expertKernel != 0 {
			r.Op = profile.AllToAll
		}
		parseCollectiveInfo(e, names).apply(r)
	}
}

// recordDevice sets the origin's device. finish clears it if kernels ran on several devices.
func (d *decoder) recordDevice(device int) {
	origin := &d.out.Origin
	d.hasMultipleDevices = d.hasMultipleDevices || (origin.Device != profile.Unknown && origin.Device != device)
	origin.Device = device
}

func (d *decoder) finish() {
	d.collectives.flush(d.out)
	if d.hasMultipleDevices {
		d.out.Origin.Device = profile.Unknown
	}
	// Tools that rewrite a trace to epoch times leave the base in its header.
	const year2001 = 1e18
	if d.latestStart < year2001 && d.base > 0 && d.base+d.latestStart <= jsonscan.MaxNumber {
		d.out.Shift = d.base
	}
}

// parseThreadID returns the id of a thread or stream, which may be written as 7, "7", "stream 7" or a
// name.
func parseThreadID(tid jsonscan.Value) uint32 {
	text := bytes.TrimPrefix(tid.Bare(), []byte("stream "))
	if len(text) > 0 && text[0]-'0' <= 9 {
		if n, ok := jsonscan.Value(text).Int(); ok {
			return uint32(n)
		}
	}
	return crc32.ChecksumIEEE(text)
}
