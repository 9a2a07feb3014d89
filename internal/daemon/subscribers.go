package daemon

import (
	"time"

	"go.uber.org/zap"

	"monitord/internal/alert"
	"monitord/internal/config"
	"monitord/internal/engine"
	"monitord/internal/points"
	"monitord/internal/store"
	"monitord/sink/delivery"
	"monitord/sink/influx"
)

func (p *detectionPipeline) updateHistory(event engine.Event) { p.history.Apply(event) }

func (p *detectionPipeline) updateAdvisor(event engine.Event) {
	switch e := event.(type) {
	case engine.FrameClosed:
		p.advisor.Frame(e.Frame)
	case engine.AlertChanged:
		p.updateFindings(&e.Alert)
	case engine.AlertHeld:
		p.updateFindings(&e.Alert)
	case engine.JobEvicted:
		p.advisor.RemoveJob(e.Job)
	}
}

// updateFindings keeps the previous findings if the advisor has none, as after a restart.
func (p *detectionPipeline) updateFindings(a *alert.Alert) {
	if !isFiringSlowRank(a) {
		return
	}
	if findings := p.advisor.AdviseRanks(a.Job, a.Ranks); len(findings) > 0 {
		p.history.SetFindings(a.Job, a.ID, findings)
	}
}

func isFiringSlowRank(a *alert.Alert) bool {
	return a.Kind == alert.SlowRank && a.State == alert.Firing && len(a.Ranks) > 0
}

// notify passes alerts to stdout, the webhooks and the commands.
func (p *detectionPipeline) notify(event engine.Event) {
	switch e := event.(type) {
	case engine.AlertChanged:
		p.notifier.RecordAlert(e.Alert, p.now())
		p.changedAlerts = append(p.changedAlerts, e.Alert)
	case engine.JobEvicted:
		p.notifier.ResolveJob(e.Job, p.now())
	}
}

// pointExporter converts events into points, and writes them to InfluxDB.
type pointExporter struct {
	recorder *points.Recorder
	outbox   *store.Store
	log      *zap.Logger

	settings influx.Settings
	// writer and workers are nil without an InfluxDB URL. No points are created then.
	writer  *influx.Writer
	workers *workerGroup
}

func (x *pointExporter) prepare(c *config.Config) (apply func(), err error) {
	var writer *influx.Writer
	if c.Influx.URL != "" {
		if writer, err = influx.NewWriter(c.Influx, x.outbox, x.log); err != nil {
			return nil, err
		}
	} else if c.Influx != influx.DefaultSettings() {
		x.log.Warn("InfluxDB has settings but no URL, so no points are written; add --influx-url")
	}
	return func() {
		x.recorder.Configure(c.Metrics)
		if c.Influx == x.settings {
			return
		}
		stopWorkers(x.workers)
		x.settings, x.writer, x.workers = c.Influx, writer, nil
		if writer != nil {
			x.workers = startWorkers(writer.Run)
		}
	}, nil
}

func (x *pointExporter) handleEvent(event engine.Event) {
	switch event.(type) {
	case engine.JobEnded, engine.JobEvicted: // The recorder may hold state from when InfluxDB was configured.
		x.recorder.Apply(event)
	default:
		if x.writer != nil {
			x.recorder.Apply(event)
		}
	}
}

func (x *pointExporter) recordHealth(now time.Time, health points.Health) {
	if x.writer != nil {
		x.recorder.RecordHealth(now, health)
	}
}

// enqueue moves the recorded points into batch, including the open windows if isFinal is set.
func (x *pointExporter) enqueue(batch *store.Batch, isFinal bool) {
	if isFinal {
		x.recorder.Preview()
	}
	alertLines, metricLines := x.recorder.Take()
	if x.writer != nil {
		x.writer.Enqueue(batch, alertLines, metricLines)
	}
}

func (x *pointExporter) getStatus() []delivery.Status {
	if x.writer == nil {
		return nil
	}
	return []delivery.Status{x.writer.Status()}
}
