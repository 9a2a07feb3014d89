package sim

import (
	"slices"
	"time"

	"monitord/internal/profile"
)

const (
	// clockSkew is the largest difference between two hosts' clocks.
	clockSkew = time.Second
	// computeStreamID is the compute stream; each axis has a stream after it.
	computeStreamID = 7
	// bytesPerNanosecond turns a healthy transfer's time into its size.
	bytesPerNanosecond = 20
	// jobWideBytes is the size of Job.JobWideReduction.
	jobWideBytes = 2 << 20
	// elementSize is that of bfloat16.
	elementSize = 2
)

// recorder converts one rank's timings to its profiler's records.
type recorder struct {
	*rankState
	stream           *profile.Stream
	names, operators [activityCount]profile.Name
	groupNames       [axisCount]profile.Name
	// epoch is the job's start on this rank's clock.
	epoch int64
	// Only events between windowStart and windowEnd are recorded.
	windowStart, windowEnd int64
	random                 splitMix
	dropRate               float64
	corr                   int64
	sequence               [axisCount][activityCount]int64
	newest                 int64
	// hostRecords and deviceRecords hold the records that have not been delivered.
	hostRecords, deviceRecords []profile.Record
}

func newRecorder(run *Run, state *rankState) recorder {
	j := &run.job
	clock := newRandom(j.Seed, clockSeed, state.rank/j.RanksPerHost)
	r := recorder{
		rankState: state, stream: profile.NewStream(), windowEnd: infinity, dropRate: j.recordDropRate(),
		epoch:  j.Start.UnixNano() + int64(float64(clockSkew/2)*clock.signed()),
		random: newRandom(j.Seed, recordSeed, state.rank, run.attempt),
	}
	origin := &r.stream.Origin
	origin.Rank, origin.Host, origin.Device = state.rank, j.Host(state.rank), state.rank%j.RanksPerHost
	origin.PID = firstPID + 1000*(run.job.Attempt+run.attempt) + state.rank
	for a := range activityCount {
		r.names[a] = r.stream.Names.InternString(j.activityName(a))
		r.operators[a] = r.stream.Names.InternString(activityNames[a].operator)
	}
	for a, g := range state.groups {
		if g != nil {
			r.groupNames[a] = r.stream.Names.InternString(g.name)
		}
	}
	if j.Recording.Staggered {
		r.windowStart = infinity
	}
	return r
}

// listCommunicators returns the rank's communicators.
func (r *recorder) listCommunicators() []*communicator {
	var list []*communicator
	for _, g := range r.groups {
		if g != nil && !slices.Contains(list, g.communicator) {
			list = append(list, g.communicator)
		}
	}
	return list
}

// groupOf returns the group that a Comm of this rank ran on.
func (r *recorder) groupOf(comm *profile.Record) *group {
	return r.groups[comm.TrackID-computeStreamID]
}

// record delivers the current step, and returns the time of its newest event, without the clock offset.
func (r *recorder) record(run *Run, last bool) int64 {
	j := &run.job
	r.windowEnd = min(r.windowEnd, run.killTime)
	if r.windowStart == infinity && run.simulator.stepCount > 1 && r.random.intN(max(5-run.simulator.stepCount, 1)) == 0 {
		r.windowStart = r.drawTimeInStep()
	}
	for i := range j.Faults {
		if f := &j.Faults[i]; f.Kind == Silence && f.From == run.step && f.affects(r.rank) {
			r.windowEnd = r.drawTimeInStep()
		}
	}
	r.collect(run, j.Recording.isSampled(run.step))

	cutoff := r.epoch + r.host
	if last || j.Recording.endsWindow(run.step) && (j.Recording.Gap > 0 || !j.isStreaming()) {
		cutoff = r.epoch + 2*infinity
	}
	r.deliver(j, cutoff)
	r.stream.Finished = last && r.windowEnd == infinity && run.endedCleanly()
	r.stream.Flush()
	return r.newest
}

// drawTimeInStep returns a random time within the current step.
func (r *recorder) drawTimeInStep() int64 {
	return r.stepStart + int64(r.random.uniform()*float64(r.host-r.stepStart))
}

// collect queues the step's records. Counters advance even when it is not sampled.
func (r *recorder) collect(run *Run, sampled bool) {
	j := &run.job
	isRecorded := func(hidden bool) bool { return sampled && !hidden && j.Feed != profile.Inspector }
	markers, launches, kernels := isRecorded(j.Recording.NoMarkers),
		isRecorded(j.Recording.NoLaunches), isRecorded(j.Recording.NoKernels)
	operators := launches && !j.isStreaming()
	thread := uint32(r.stream.Origin.PID)
	addHost := func(kind profile.Kind, name profile.Name, corr, start, end int64) {
		r.addRecord(&r.hostRecords, start, end, profile.Record{Kind: kind, Name: name, Corr: corr, TrackID: thread})
	}
	for index := range r.stage.ops {
		o, t := &r.stage.ops[index], &r.timings[index]
		if index == r.pauseIndex && r.pause > 0 && operators {
			addHost(profile.Range, r.names[collecting], 0, r.pauseStart, r.pauseStart+r.pause)
		}
		if !o.onDevice() {
			switch {
			case o.activity == synchronizing && launches:
				addHost(profile.Call, r.names[o.activity], 0, t.start, t.end)
			case o.activity != synchronizing && markers && t.end > t.start:
				addHost(profile.Range, r.names[o.activity], 0, t.start, t.end)
			}
			continue
		}
		r.corr++
		if launches {
			addHost(profile.Launch, r.names[launching], r.corr, t.launch, t.launched)
		}
		if operators {
			addHost(profile.Operator, r.operators[o.activity], r.corr, t.issue, t.launched)
		}
		if o.axis != noAxis {
			if comm := r.newCommRecord(run.simulator, o); sampled {
				r.addRecord(&r.deviceRecords, t.start, t.end, comm)
			}
		} else if kernels {
			r.addRecord(&r.deviceRecords, t.start, t.end,
				profile.Record{Kind: profile.Compute, Name: r.names[o.activity], Corr: r.corr, TrackID: computeStreamID})
		}
	}
	if markers {
		number := int64(run.step - run.rewoundSteps)
		r.addRecord(&r.hostRecords, r.stepStart, r.host, profile.Record{Kind: profile.Step, Seq: number, TrackID: thread})
		if j.Feed != profile.Ascend {
			r.addRecord(&r.deviceRecords, r.timings[1].start, r.compute,
				profile.Record{Kind: profile.DeviceStep, Seq: number, TrackID: computeStreamID})
		}
	}
	if r.host < r.windowEnd {
		r.newest = max(r.newest, r.host)
	}
}

func (r *recorder) newCommRecord(e *simulator, o *op) profile.Record {
	comm := profile.Record{
		Kind: profile.Comm, Op: activityNames[o.activity].op, Name: r.names[o.activity], Group: r.groupNames[o.axis],
		Corr: r.corr, TrackID: computeStreamID + uint32(o.axis), Seq: profile.NoSeq, Bytes: 4,
	}
	if o.cost == jobWideCost {
		comm.Bytes = jobWideBytes
	} else if o.axis != worldAxis {
		const block = 1024
		comm.Bytes = (1 + int64(o.cost*e.costNanos*e.CommLoad*r.messageScale(o)*bytesPerNanosecond)/block) * block
	}
	group := o.axis
	if group == downstream && r.groups[upstream] != nil &&
		r.groups[upstream].communicator == r.groups[downstream].communicator {
		group = upstream
	}
	counter := &r.sequence[group][0] // Ascend counts per group, NCCL per group and type
	if e.Feed == profile.Inspector {
		counter = &r.sequence[group][o.activity]
	}
	if e.Feed == profile.Inspector || e.Feed == profile.Ascend {
		comm.Seq = *counter
	}
	*counter++
	return comm
}

// addRecord queues a record, unless it is dropped or outside the window.
func (r *recorder) addRecord(queue *[]profile.Record, start, end int64, record profile.Record) {
	if start < r.windowStart || end >= r.windowEnd || r.dropRate > 0 && r.random.uniform() < r.dropRate {
		return
	}
	r.newest = max(r.newest, end)
	record.Start, record.End = r.epoch+start, r.epoch+end
	*queue = append(*queue, record)
}

// deliver adds the records that end by cutoff to the stream, in approximate order of their ends.
func (r *recorder) deliver(j *Job, cutoff int64) {
	if j.Recording.Disordered {
		cutoff -= int64(r.random.uniform() * 0.4 * float64(j.StepTime))
	}
	host, device := r.hostRecords, r.deviceRecords
	for len(host) > 0 {
		if len(device) > 0 && device[0].End < host[0].End && !j.Recording.Disordered {
			r.stream.Add(&device[0])
			device = device[1:]
		} else {
			r.stream.Add(&host[0])
			host = host[1:]
		}
	}
	for ; len(device) > 0 && device[0].End <= cutoff; device = device[1:] {
		r.stream.Add(&device[0])
	}
	r.hostRecords, r.deviceRecords = r.hostRecords[:0], append(r.deviceRecords[:0], device...)
}

// recordDropRate returns the share of records that are lost. Inspector loses lines instead.
func (j *Job) recordDropRate() float64 {
	if j.Feed == profile.Inspector {
		return 0
	}
	return j.Recording.Dropped
}
