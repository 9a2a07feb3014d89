package daemon

import (
	"errors"
	"maps"
	"reflect"
	"slices"
	"time"

	"go.uber.org/zap"

	"monitord/internal/advisor"
	"monitord/internal/alert"
	"monitord/internal/config"
	"monitord/internal/daemon/scheduler"
	"monitord/internal/engine"
	"monitord/internal/hardware"
	"monitord/internal/hosts"
	"monitord/internal/model"
	"monitord/internal/points"
	"monitord/internal/report"
	"monitord/internal/store"
	"monitord/sink"
	"monitord/sink/stdout"
)

// The names of the detection pipeline's sections in the store.
const (
	engineSection   = "judge"
	pointsSection   = "metrics"
	historySection  = "report"
	notifierSection = "pager"
	silencesSection = "silences"
	hardwareSection = "hardware"
	hostsSection    = "hosts"
)

// detectionPipeline is the consumer of `run` and `hub`. It passes messages to the
// engine, annotates the resulting alerts, and publishes the events to the subscribers.
type detectionPipeline struct {
	log    *zap.Logger
	now    func() time.Time
	isHub  bool
	config *config.Config

	engine    *engine.Engine
	scheduler *scheduler.Poller

	// hardware and hosts annotate alerts.
	hardware *hardware.Annotator
	hosts    *hosts.Registry
	// hasNewSnapshot is set until the open alerts are annotated again, at lastAnnotation.
	hasNewSnapshot bool
	lastAnnotation time.Time

	// subscribers receive every event, in this order.
	subscribers []func(engine.Event)
	history     *report.History
	advisor     *advisor.Advisor
	exporter    *pointExporter
	silences    *sink.SilenceSet
	notifier    *sink.Notifier
	printer     *stdout.Printer
	analyses    *analysisQueue
	workers     *workerGroup

	// changedAlerts holds the alerts to be printed, since the last appendToBatch.
	changedAlerts []alert.Alert
	// jobs holds each job's annotated status. The values are shared with other goroutines, and never modified.
	jobs map[string]*engine.Status
}

func newDetectionPipeline(d *daemon, onBrokenPipe func()) (*detectionPipeline, error) {
	c := d.Config
	p := &detectionPipeline{
		log: d.Log, now: d.Now, isHub: d.Hub, jobs: map[string]*engine.Status{},
		engine:   engine.NewLive(c.Detect),
		history:  report.NewHistory(c.History, d.Now),
		advisor:  advisor.NewRecent(),
		hardware: hardware.NewAnnotator(hardwareCrashAdvice),
		hosts:    hosts.NewRegistry(d.Now),
		exporter: &pointExporter{recorder: points.New(c.Metrics), outbox: d.store, log: d.Log},
		silences: new(sink.SilenceSet),
		printer:  stdout.NewPrinter(d.Alerts, c.JSON, onBrokenPipe, d.store, d.Log),
	}
	p.notifier = sink.NewNotifier(d.store, p.silences, d.Log)
	p.engine.SetEventHandler(p.publish)
	p.analyses = newAnalysisQueue(p.history, d.stateDir)
	p.subscribers = []func(engine.Event){p.updateHistory, p.updateAdvisor, p.exporter.handleEvent, p.notify}
	if !d.Hub { // A hub has no files to analyze.
		p.subscribers = append(p.subscribers, p.analyses.handleEvent)
	}
	for section, state := range p.listSections() {
		if err := d.store.Load(section, state.Load); err != nil {
			return nil, wrapStateError(d.stateDir, err)
		}
	}
	if err := configure(p.prepare, c); err != nil {
		return nil, err
	}
	p.updateJobs(p.engine.Jobs())
	p.scheduler = scheduler.NewPoller(d.Log)
	p.workers = startWorkers(p.notifier.Run, p.printer.Run, p.analyses.run)
	return p, nil
}

func (p *detectionPipeline) listSections() map[string]persistent {
	return map[string]persistent{
		engineSection: p.engine, pointsSection: p.exporter.recorder, historySection: p.history,
		notifierSection: p.notifier, silencesSection: p.silences, hostsSection: p.hosts, hardwareSection: p.hardware,
	}
}

func (p *detectionPipeline) prepare(c *config.Config) (apply func(), err error) {
	settings, err := c.DetectSettings()
	if err != nil {
		return nil, err
	}
	applyExporter, err := p.exporter.prepare(c)
	if err != nil {
		return nil, err
	}
	receivers, err := c.NewReceivers(p.now)
	if err != nil {
		return nil, err
	}
	return func() {
		applyExporter()
		// Unchanged receivers keep their counters and rate limits.
		if p.config == nil || !reflect.DeepEqual(c.Receivers, p.config.Receivers) {
			p.notifier.SetReceivers(receivers)
		}
		p.silences.Configure(c.Silences)
		p.engine.Configure(settings)
		p.history.Configure(c.History)
		p.history.SetScope(p.buildScope(c))
		p.analyses.config = c
		p.config = c
	}, nil
}

func (p *detectionPipeline) buildScope(c *config.Config) report.Scope {
	scope := report.Scope{
		Live: true, Watching: c.Dirs, InputFormats: c.FormatNames(),
		Silenced: func(a alert.Alert) bool { return p.silences.IsSilenced(&a, p.now()) },
	}
	if p.isHub {
		scope.Watching = []string{"the nodes that send to this hub"}
	}
	return scope
}

func (p *detectionPipeline) accept(m *model.Message, now time.Time) {
	if !p.isHub {
		p.analyses.recordSource(m)
	}
	p.hardware.RecordSource(&m.Source)
	p.publish(p.engine.Process(m, now)...)
}

func (p *detectionPipeline) publish(events ...engine.Event) {
	for _, event := range events {
		switch e := event.(type) {
		case engine.AlertChanged:
			p.hardware.Track(&e.Alert, p.now())
			p.hardware.Annotate(&e.Alert, p.now())
			e.Alert.Evidence.HostHistory = p.hosts.Record(&e.Alert)
			event = e
		case engine.JobEvicted:
			delete(p.jobs, e.Job)
			p.hosts.ResolveJob(e.Job)
			p.hardware.RemoveJob(e.Job)
		}
		p.dispatch(event)
	}
}

func (p *detectionPipeline) dispatch(event engine.Event) {
	for _, handleEvent := range p.subscribers {
		handleEvent(event)
	}
}

func (p *detectionPipeline) updateJobs(statuses []engine.Status) {
	for i := range statuses {
		p.annotateJob(&statuses[i])
		p.jobs[statuses[i].Job] = new(statuses[i])
	}
	p.history.Update(statuses)
}

func (p *detectionPipeline) tick(now time.Time, isLagging func(job string) bool) {
	if len(p.config.Scheduler.Command) > 0 {
		p.scheduler.Poll(p.config.Scheduler, p.listOverdueJobs(), now, func(job string, running bool) {
			p.publish(p.engine.SetSchedulerState(job, running)...)
		})
	}
	p.publish(p.engine.Tick(now, isLagging)...)
	p.exporter.recorder.Tick(now, isLagging)
	p.updateJobs(p.engine.ChangedJobs())
	p.completeAlerts(now)
}

func (p *detectionPipeline) reportHealth(now time.Time, status *Status) {
	p.exporter.recordHealth(now, status.health())
	for _, job := range p.jobs {
		for i := range job.Alerts {
			p.updateFindings(&job.Alerts[i])
		}
	}
}

func (p *detectionPipeline) needsCommit() bool {
	return len(p.changedAlerts) > 0 || p.exporter.recorder.PendingBytes() > maxPendingBytes
}

func (p *detectionPipeline) appendToBatch(batch *store.Batch, now time.Time, isFinal bool) error {
	p.updateJobs(p.engine.ChangedJobs())
	p.exporter.enqueue(batch, isFinal)
	err := errors.Join(p.printer.Enqueue(batch, p.changedAlerts), p.notifier.Enqueue(batch, now))
	p.changedAlerts = nil
	if isFinal {
		err = errors.Join(err, appendChanges(batch, historySection, p.history.SaveAll))
	}
	for section, state := range p.listSections() {
		err = errors.Join(err, appendChanges(batch, section, state.Save))
	}
	return err
}

func (p *detectionPipeline) fillStatus(s *Status) {
	s.Deliveries = slices.Concat(s.Deliveries, p.exporter.getStatus(), p.notifier.Status())
	s.Deliveries = append(s.Deliveries, p.printer.Status())
	s.jobs = slices.AppendSeq(make([]*engine.Status, 0, len(p.jobs)), maps.Values(p.jobs))
	s.getGoodput = p.history.Goodput
	p.history.SetActiveProblems(s.ActiveProblems)
}

func (p *detectionPipeline) close() {
	p.scheduler.Close()
	stopWorkers(p.workers, p.exporter.workers)
}

func (p *detectionPipeline) listOverdueJobs() (jobs []scheduler.Job) {
	for _, name := range p.engine.OverdueJobs() {
		status, _ := p.engine.Job(name)
		jobs = append(jobs, scheduler.Job{Name: name, ID: status.SchedulerID})
	}
	return jobs
}
