package ingest

import (
	"cmp"
	"path/filepath"

	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/watch"
)

// sourceIdentity is what the path of a stream or unit states.
type sourceIdentity struct {
	formatMatch
	job, host, schedulerID string
	launch                 profile.LaunchPath
	// singleHostJob replaces job if the data states that the job has one host. It is empty unless a
	// directory in the path is named as the file's host.
	singleHostJob string
	// allocation is nil unless the path names one. It then decides the job.
	allocation *allocation
}

// observeFile passes a discovered file to the namer. Call it for all files of a batch before identifySource.
func (r *reader) observeFile(file watch.File, match formatMatch) {
	if !match.Ambiguous {
		r.namer.observe(file.Root, new(parseLocation(file.Root, file.Path, match.Host)))
	}
}

// allocationRequest holds the arguments of allocationTable.acquire that a path gives.
type allocationRequest struct {
	name        allocationName
	separateJob string
	isRoot      bool
}

// identifySource returns the identity of file's stream or unit. isNew is set if file has just been discovered.
func (r *reader) identifySource(file watch.File, match formatMatch, isNew bool) sourceIdentity {
	id, request := r.locateSource(file, match)
	if len(r.legacyNames) > 0 {
		if name := r.legacyJobName(file, match.Host); r.legacyNames[name] {
			id.job = name
			return id
		}
	}
	if isNew {
		r.aliases.release(id.job) // The former path of a renamed job is in use again.
	}
	id.job = r.aliases.resolve(id.job)
	if request != nil {
		request.separateJob = r.aliases.resolve(request.separateJob)
		id.allocation = r.allocations.acquire(id.job, request, match.Unit)
	}
	return id
}

// locateSource returns the identity that file's path alone gives, and its allocation if it names one.
func (r *reader) locateSource(file watch.File, match formatMatch) (sourceIdentity, *allocationRequest) {
	namer, root := r.namer, file.Root
	loc := parseLocation(root, file.Path, match.Host)
	id := sourceIdentity{
		formatMatch: match, launch: loc.launch, job: namer.matchGroup("job", file.Path),
		host:        cmp.Or(namer.matchGroup("host", file.Path), r.Host),
		schedulerID: cmp.Or(namer.matchGroup("scheduler_id", file.Path), loc.schedulerID),
	}
	if id.job != "" {
		return id, nil
	}
	run := namer.resolveRun(root, &loc)
	id.job = namer.assignName(root, run)
	if match.Host != "" {
		if single := parseLocation(root, file.Path, ""); len(single.run) != len(loc.run) {
			id.singleHostJob = namer.assignName(root, namer.resolveRun(root, &single))
		}
	}
	if loc.allocation.id == "" || !r.isTailed(match) {
		return id, nil
	}
	request := &allocationRequest{loc.allocation, namer.assignAllocationName(root, run, loc.allocation), len(run) == 0}
	isLogRoot := request.isRoot && isOutputDirectory(filepath.Base(namer.rootDirectories[root]))
	if loc.allocation.family == schedulerFamily && (file.Path == root || isLogRoot) {
		id.job = request.separateJob // The root is one log, or the log directory of any number of runs.
		return id, nil
	}
	return id, request
}

// resolveJob returns the job, given what the data has stated so far.
func (id *sourceIdentity) resolveJob(origin *profile.Origin) string {
	if origin.OneHost {
		return cmp.Or(id.singleHostJob, id.job)
	}
	return id.job
}

// newOutput returns the Stream that a decoder of the source writes to.
func (id *sourceIdentity) newOutput() *profile.Stream {
	out := profile.NewStream()
	out.Origin.Rank, out.Origin.PID = id.Rank, id.PID
	out.Origin.SchedulerID, out.Origin.Launch = id.schedulerID, id.launch
	return out
}

func (id *sourceIdentity) source(out *profile.Stream) model.Source {
	source := model.Source{Job: id.resolveJob(&out.Origin), Feed: id.Feed, Unit: id.Unit, Origin: out.Origin}
	source.Host = cmp.Or(source.Host, id.host)
	source.SchedulerID = cmp.Or(source.SchedulerID, id.schedulerID)
	return source
}

// summarySource is source for a stream that yields step summaries, which always have a rank.
func (id *sourceIdentity) summarySource(out *profile.Stream) model.Source {
	source := id.source(out)
	if id.Feed.Info().Payload == profile.StepSummaries {
		source.ResolveRank()
	}
	return source
}

// announcement returns the message that makes the engine wait for the rank, if the path states one.
func (id *sourceIdentity) announcement(historic bool) []model.Message {
	if id.Rank == profile.Unknown {
		return nil
	}
	return []model.Message{{Source: id.source(id.newOutput()), Historic: historic}}
}

// takeNonRecordOutput moves everything but records from out to a message, and reports whether there was any.
func (id *sourceIdentity) takeNonRecordOutput(out *profile.Stream) (model.Message, bool) {
	m := model.Message{Source: id.source(out), Logged: out.Logged, LogEvents: out.LogEvents, Dump: out.Dump, Problems: out.TakeProblems()}
	for i := range m.Problems {
		m.Problems[i].Path = cmp.Or(m.Problems[i].Path, m.Source.Unit) // the aggregator knows no path
	}
	out.Logged, out.LogEvents, out.Dump = nil, nil, nil
	return m, len(m.Logged)+len(m.LogEvents)+len(m.Problems) > 0 || m.Dump != nil
}

// isTrainingOutput reports whether m holds data that only a training job writes.
func isTrainingOutput(m *model.Message) bool {
	for i := range m.LogEvents {
		if m.LogEvents[i].FromTraining {
			return true
		}
	}
	return m.Summary != nil || m.Dump != nil || m.Stall != nil || len(m.Logged) > 0
}

// rankKey identifies one rank of one feed, which many units can hold data of.
type rankKey struct {
	job  string
	feed profile.Feed
	rank int
}

func (id *sourceIdentity) rankKey() rankKey { return rankKey{id.job, id.Feed, id.Rank} }
