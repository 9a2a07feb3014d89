package daemon

import (
	"net/http"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"monitord/internal/alert"
	"monitord/internal/engine"
	"monitord/internal/goodput"
	"monitord/sink/delivery"
)

// The labels. Prometheus reserves "job" for the scrape target.
const (
	jobLabel      = "training_job"
	receiverLabel = "receiver"
)

var (
	buildInfoMetric     = newGauge("build_info", "Always 1.", "version", "role")
	heartbeatMetric     = newGauge("heartbeat_timestamp_seconds", "Time of the main loop's last commit.")
	pausedMetric        = newGauge("paused", "1 while input is paused because the state cannot be saved.")
	filesMetric         = newGauge("files", "Tailed streams, and complete files that are not read yet.")
	readBytesMetric     = newCounter("read_bytes_total", "Input read.")
	unreadBytesMetric   = newGauge("unread_bytes", "Input that is not read yet.")
	activeErrorsMetric  = newGauge("troubles", "Unreadable paths and nearly full volumes.")
	problemsMetric      = newCounter("problems_total", "Input errors.")
	shedBytesMetric     = newCounter("shed_bytes_total", "Input skipped to catch up.")
	metadataCallsMetric = newCounter("metadata_calls_total", "Stat and list calls on watched directories.")
	lagMetric           = newGauge("lag_seconds", "Time since reading was last caught up.")
	stateBytesMetric    = newGauge("state_bytes", "Size of the state on disk.")
	hardwareUpMetric    = newGauge("hardware_source_up", "0 while the exporter or the kernel log cannot be read.", "source")
	outboxBytesMetric   = newGauge("outbox_bytes", "Size of the undelivered output.")

	receiverUpMetric = newGauge("receiver_up", "0 while deliveries fail.", receiverLabel)
	waitingMetric    = newGauge("waiting_items", "Points, notifications or messages in the outbox.", receiverLabel)
	deliveredMetric  = newCounter("delivered_total", "Items delivered.", receiverLabel)
	droppedMetric    = newCounter("dropped_total", "Items evicted from the full outbox.", receiverLabel)
	rejectedMetric   = newCounter("rejected_total", "Items that the receiver rejected permanently.", receiverLabel)

	hubConnectedMetric   = newGauge("hub_connected", "1 while the hub can receive.")
	hubBacklogMetric     = newGauge("hub_backlog_envelopes", "Envelopes queued in NATS.")
	hubNodesMetric       = newGauge("hub_nodes", "Nodes with a recent heartbeat.")
	hubSilentNodesMetric = newGauge("hub_silent_nodes", "Nodes whose heartbeat stopped within the last hour.")
	hubEnvelopesMetric   = newCounter("hub_envelopes_total", "Envelopes by outcome.", "outcome")

	jobRunningMetric   = newGauge("job_running", "0 once the job has ended.", jobLabel)
	jobRanksMetric     = newGauge("job_ranks", "Ranks seen.", jobLabel)
	jobLostRatioMetric = newGauge("job_lost_ratio", "Fraction of step time lost to firing alerts.", jobLabel)
	jobAttemptsMetric  = newGauge("job_attempts", "Launches of the job so far.", jobLabel)
	jobOutcomeMetric   = newGauge("job_outcome", "1 for the outcome of the latest attempt.", jobLabel, "outcome")
	alertsFiringMetric = newGauge("alerts_firing", "Firing alerts.", jobLabel, "kind", "severity")

	// These are gauges, because time is reassigned when an incident is detected after its onset.
	goodputMetric        = newGauge("job_goodput_ratio", "Share of wall time that made progress.", jobLabel)
	wallTimeMetric       = newGauge("job_wall_seconds", "Wall time across all attempts.", jobLabel)
	lostTimeMetric       = newGauge("job_lost_seconds", "Wall time lost, by category.", jobLabel, "category")
	lostDeviceTimeMetric = newGauge("job_lost_device_seconds", "Wall time lost, times the world size.", jobLabel)
)

type metric struct {
	descriptor *prometheus.Desc
	valueType  prometheus.ValueType
}

func newGauge(name, help string, labels ...string) metric {
	return metric{prometheus.NewDesc("monitord_"+name, help, labels, nil), prometheus.GaugeValue}
}

func newCounter(name, help string, labels ...string) metric {
	return metric{prometheus.NewDesc("monitord_"+name, help, labels, nil), prometheus.CounterValue}
}

func newMetricsHandler(getStatus func() *Status) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(
		statusCollector(getStatus),
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{Namespace: "monitord"}))
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError})
}

// statusCollector exposes the latest Status. It is an unchecked collector, because its metrics depend on the role.
type statusCollector func() *Status

func (statusCollector) Describe(chan<- *prometheus.Desc) {}

func (c statusCollector) Collect(output chan<- prometheus.Metric) {
	s := c()
	w := sampleWriter(output)
	w.write(buildInfoMetric, 1, s.Version, s.Role)
	w.write(heartbeatMetric, float64(s.Time.Unix()))
	w.write(pausedMetric, boolToFloat(s.Paused != ""))
	w.write(filesMetric, float64(s.Files))
	w.write(readBytesMetric, float64(s.ReadBytes))
	w.write(unreadBytesMetric, float64(s.UnreadBytes))
	w.write(activeErrorsMetric, float64(len(s.ActiveProblems)))
	w.write(problemsMetric, float64(s.Problems))
	w.write(shedBytesMetric, float64(s.ShedBytes))
	w.write(metadataCallsMetric, float64(s.MetadataCalls))
	w.write(lagMetric, s.LagSeconds)
	w.write(stateBytesMetric, float64(s.StateBytes))
	w.write(outboxBytesMetric, float64(s.OutboxBytes))
	for _, source := range s.Hardware {
		w.write(hardwareUpMetric, boolToFloat(source.Error == ""), source.Name)
	}
	for i := range s.Deliveries {
		w.writeDelivery(&s.Deliveries[i])
	}
	if s.Relay != nil {
		w.writeRelay(s.Relay)
	}
	for i := range s.jobs {
		w.writeJob(s.jobs[i])
		w.writeGoodput(s.jobs[i].Job, s.getGoodput(s.jobs[i].Job))
	}
}

type sampleWriter chan<- prometheus.Metric

func (w sampleWriter) write(m metric, value float64, labelValues ...string) {
	for i := range labelValues {
		labelValues[i] = strings.ToValidUTF8(labelValues[i], "\uFFFD")
	}
	w <- prometheus.MustNewConstMetric(m.descriptor, m.valueType, value, labelValues...)
}

func (w sampleWriter) writeDelivery(s *delivery.Status) {
	w.write(receiverUpMetric, boolToFloat(s.Error == ""), s.Name)
	w.write(waitingMetric, float64(s.Waiting), s.Name)
	w.write(deliveredMetric, float64(s.Delivered), s.Name)
	w.write(droppedMetric, float64(s.Dropped), s.Name)
	w.write(rejectedMetric, float64(s.Rejected), s.Name)
}

func (w sampleWriter) writeRelay(s *RelayStatus) {
	w.write(hubConnectedMetric, boolToFloat(s.Connected))
	w.write(hubBacklogMetric, float64(s.Backlog))
	w.write(hubNodesMetric, float64(s.Nodes))
	w.write(hubSilentNodesMetric, float64(len(s.SilentNodes)))
	w.write(hubEnvelopesMetric, float64(s.Accepted), "accepted")
	w.write(hubEnvelopesMetric, float64(s.Repeated), "repeated")
	w.write(hubEnvelopesMetric, float64(s.Refused), "refused")
	w.write(hubEnvelopesMetric, float64(s.Lost), "lost")
}

func (w sampleWriter) writeJob(job *engine.Status) {
	type alertLabels struct{ kind, severity string }
	counts := map[alertLabels]float64{}
	for i := range job.Alerts {
		if a := &job.Alerts[i]; a.State == alert.Firing && !a.Historic {
			counts[alertLabels{string(a.Kind), string(a.Severity)}]++
		}
	}
	for labels, count := range counts {
		w.write(alertsFiringMetric, count, job.Job, labels.kind, labels.severity)
	}
	if job.Job == noJob {
		return
	}
	w.write(jobRunningMetric, boolToFloat(!job.Ended), job.Job)
	w.write(jobRanksMetric, float64(job.Ranks), job.Job)
	w.write(jobLostRatioMetric, job.LostFraction, job.Job)
	w.write(jobAttemptsMetric, float64(max(len(job.Attempts), 1)), job.Job)
	w.write(jobOutcomeMetric, 1, job.Job, string(job.Outcome))
}

func (w sampleWriter) writeGoodput(job string, report *goodput.Report) {
	if report == nil {
		return
	}
	w.write(goodputMetric, report.Fraction, job)
	w.write(wallTimeMetric, report.WallSeconds, job)
	for category, seconds := range report.LostSeconds {
		w.write(lostTimeMetric, seconds, job, category)
	}
	if report.LostDeviceHours != nil {
		w.write(lostDeviceTimeMetric, *report.LostDeviceHours*time.Hour.Seconds(), job)
	}
}

func boolToFloat(value bool) float64 {
	if value {
		return 1
	}
	return 0
}
