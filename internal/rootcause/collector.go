package rootcause

import (
	"math"
	"sync"
	"time"

	"monitord/internal/ingest"
	"monitord/internal/interval"
	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/internal/profile/ascend"
)

// Collector collects the analyses' input while the pipeline reads the files.
type Collector struct {
	options Options
	store   recordStore

	mu   sync.Mutex
	open map[*profile.Stream]*recording
	all  []*recording
}

// NewCollector returns an empty Collector, which must be closed.
func NewCollector(options Options) *Collector {
	return &Collector{
		options: options, store: recordStore{dir: options.SpillDir, budget: memoryBudget},
		open: map[*profile.Stream]*recording{},
	}
}

// Close releases the temporary file, if one was needed.
func (c *Collector) Close() { c.store.close() }

// recording holds the retained data of one stream.
type recording struct {
	source       model.Source
	rank         int
	names        []string // by profile.Name
	groups       []profile.Group
	detail       *ascend.Detail // or nil
	steps        []step
	parts        partList
	classes      []partClass
	kernels      []*kernelSeries
	expertTokens int64
	gaps         []gap // the longest, longest first

	busyUntil int64 // the end of the latest covered step's work
	// These are needed only while the stream is read.
	classIndexes        map[partClass]uint32
	kernelsByID         map[kernelID]*kernelSeries
	stepParts           []part
	compute, comm, busy interval.Spans
	packing             []byte
}

// step is one step summary, whether or not the options cover it.
type step struct {
	StepTime
	covered bool
	// timed is set when StepTime has more than the communication time.
	timed      bool
	hasKernels bool
	// hostOnly is set when the work ran on no device, as with gloo.
	hostOnly bool
	events   packedRecords
}

// hasWork reports whether the step records what the rank did between collectives.
func (s *step) hasWork() bool { return s.hasKernels || s.hostOnly }

// Tap returns the ingest.Options.Tap that feeds c.
func (c *Collector) Tap() ingest.Tap {
	return ingest.Tap{Step: c.addStep, End: func(source model.Source, s *profile.Stream) { c.addStep(source, s, nil, nil) }}
}

// addStep adds a closed step and its records or, with a nil summary, the end of a
// stream. Calls for different streams may be concurrent.
func (c *Collector) addStep(source model.Source, s *profile.Stream, summary *model.StepSummary, records []profile.Record) {
	if source.Feed.Info().Payload != profile.StepSummaries {
		return
	}
	r := c.getRecording(s, summary == nil)
	r.source, r.rank, r.groups = source, source.Rank, s.Groups
	r.detail, _ = s.Detail.(*ascend.Detail)
	if summary == nil {
		r.compute, r.comm, r.busy, r.packing = nil, nil, nil, nil
		r.classIndexes, r.kernelsByID, r.stepParts = nil, nil, nil
		return
	}
	r.steps = append(r.steps, step{Rank: r.rank, Step: summary.Step})
	if !c.options.coversRank(r.rank) {
		return
	}
	for id := len(r.names); id < s.Names.Len(); id++ {
		r.names = append(r.names, s.Names.Text(profile.Name(id)))
	}
	current := &r.steps[len(r.steps)-1]
	current.covered = c.options.coversStep(summary.Step)
	// A delay can begin in the step before.
	if (current.covered || c.options.coversStep(summary.Step+1)) && !source.Feed.Info().CollectivesOnly {
		var count int
		r.packing, count = pack(r.packing[:0], records)
		current.events = c.store.put(r.packing, count)
	}
	if current.covered {
		r.addParts(records)
		r.addKernels(s, records)
		r.addTimes(current, summary, records)
	}
}

func (c *Collector) getRecording(s *profile.Stream, last bool) *recording {
	c.mu.Lock()
	defer c.mu.Unlock()
	r := c.open[s]
	if r == nil {
		r = &recording{classIndexes: map[partClass]uint32{}, kernelsByID: map[kernelID]*kernelSeries{}}
		c.open[s], c.all = r, append(c.all, r)
	}
	if last {
		delete(c.open, s)
	}
	return r
}

func (r *recording) addTimes(s *step, summary *model.StepSummary, records []profile.Record) {
	s.timed = summary.Capabilities.Has(model.HasCompute)
	s.hostOnly = s.timed && !summary.Capabilities.Has(model.HasDevice)
	s.Duration, s.Compute, s.Comm, s.Overlap = summary.Duration, summary.Compute, summary.Comm, summary.Overlap
	s.Copies, s.ExposedCopies, s.Idle = summary.Copies, summary.ExposedCopies, summary.InteriorIdle
	r.compute, r.comm = r.compute[:0], r.comm[:0]
	var receiving interval.Spans
	copies := interval.Span{Start: math.MaxInt64, End: math.MinInt64}
	for i := range records {
		c := &records[i]
		switch span := (interval.Span{Start: c.Start, End: c.End}); c.Kind {
		case profile.Compute:
			r.compute = append(r.compute, span)
		case profile.Comm:
			if r.comm = append(r.comm, span); c.Op == profile.Recv {
				receiving = append(receiving, span)
			}
		case profile.Copy:
			copies = interval.Span{Start: min(copies.Start, c.Start), End: max(copies.End, c.End)}
		default:
		}
	}
	s.receiving = receiving.Union().Length()
	if s.hasKernels = len(r.compute) > 0; !s.hasKernels {
		return
	}
	if r.busy = r.compute.Union().Merge(r.comm.Union(), r.busy[:0]); len(r.busy) == 0 {
		return
	}
	first, last := r.busy[0].Start, r.busy[len(r.busy)-1].End
	// The span matches each profiler's own tools: Ascend's measure from the first
	// kernel or collective to the last, and the others include copies.
	if !r.source.Feed.Info().NamesCollectives {
		first, last = min(first, copies.Start), max(last, copies.End)
	}
	s.Idle = time.Duration(last-first) - r.busy.Length()
	s.preparing = time.Duration(max(first-summary.Start, 0))
	for _, span := range r.busy {
		if r.busyUntil != 0 && span.Start > r.busyUntil {
			r.addGap(interval.Span{Start: r.busyUntil, End: span.Start})
		}
		r.busyUntil = max(r.busyUntil, span.End)
	}
}
