package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"monitord/internal/hardware/hardwaretest"
	"monitord/internal/profile"
	"monitord/internal/sim"
	"monitord/internal/stat"
)

// measureNode runs the daemon beside 8 ranks that write 5,000 records a second each.
func measureNode(t *trial) error {
	d, err := t.startDaemon("run", t.joinPath("input"))
	if err != nil {
		return err
	}
	defer d.stop()
	const stepsPerSecond = 5
	job := t.newJob(profile.MsMonitor, stepsPerSecond*t.size.choose(6, 20))
	job.Layers, job.StepTime = 13, time.Second/stepsPerSecond // 1,000 records a step
	job.Faults[0].From = job.Steps - 10
	var writer errgroup.Group
	writer.Go(func() error { return job.Play(t.ctx, t.joinPath("input", "job")) })
	warmupErr := t.sleep(2 * time.Second)
	u, err := d.measureDuring(writer.Wait)
	if err = errors.Join(warmupErr, err); err != nil {
		return err
	}
	t.writeRow("`run`, with InfluxDB", fmt.Sprintf("8 ranks, 5,000 records a second each, %d steps", job.Steps), u, u.formatCPUShare())
	return t.waitForSlowRank(d, 10*time.Second)
}

// measureProbedNode runs the daemon beside 8 probed ranks at 10 steps a second, and a mock dcgm-exporter.
func measureProbedNode(t *trial) error {
	metrics := hardwaretest.FormatResponse(hardwaretest.DCGM48, "node000", hardwaretest.NewDevices(ranksPerNode))
	exporter := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, metrics) }))
	defer exporter.Close()
	d, err := t.startDaemon("run", t.joinPath("input"), "--host", "node000", "--device-metrics-url", exporter.URL)
	if err != nil {
		return err
	}
	defer d.stop()
	stepCount := t.size.choose(80, 300)
	job := newProbedJob(t.joinPath("input", "job"), t.seed, time.Now(), stepCount-10)
	var writer errgroup.Group
	writer.Go(func() (err error) {
		for step := 0; step < stepCount && err == nil; step++ {
			err = errors.Join(t.sleep(time.Until(job.now.Add(probedStepTime))), job.writeStep(step))
		}
		return err
	})
	warmupErr := t.sleep(2 * time.Second)
	u, err := d.measureDuring(writer.Wait)
	if err = errors.Join(warmupErr, err); err != nil {
		return err
	}
	t.writeRow("`run`, with InfluxDB and an exporter", fmt.Sprintf("8 ranks, 10 steps a second, %d steps", stepCount), u, u.formatCPUShare())
	return t.waitForSlowRank(d, 10*time.Second)
}

// waitForSlowRank waits until the daemon's report names slowRank.
func (t *trial) waitForSlowRank(d *daemon, timeout time.Duration) error {
	return t.waitUntil("the report to name the slow rank", timeout, 250*time.Millisecond, func() (bool, error) {
		report, err := d.fetchPath("/api/v1/report")
		return err == nil && checkVerdict(report, []int{slowRank}) == nil, err
	})
}

// measureIdle measures the first pass over a tree of finished jobs, and the idle daemon after it.
func measureIdle(t *trial) error {
	modificationTime := time.Now().Add(-72 * time.Hour)
	job := sim.Job{Seed: t.seed, DP: 8, Steps: 17, Start: modificationTime, Recording: sim.Recording{RotateLines: 11}}
	jobCount := t.size.choose(2, 135)
	for i := range jobCount {
		if err := job.Write(t.joinPath("input", fmt.Sprint("user", i%10), fmt.Sprint("run", i))); err != nil {
			return err
		}
	}
	fileCount := 0
	if err := filepath.WalkDir(t.joinPath("input"), func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			fileCount++
		}
		return errors.Join(err, os.Chtimes(path, modificationTime, modificationTime))
	}); err != nil {
		return err
	}
	d, err := t.startDaemon("run", t.joinPath("input"))
	if err != nil {
		return err
	}
	defer d.stop()
	input := fmt.Sprintf("%d finished files", fileCount)
	first, err := d.measureDuring(func() error { return t.waitForSteps(d, jobCount*job.Ranks()*job.Steps) })
	if err != nil {
		return err
	}
	t.writeRow("`run`, first pass", input, first, "")
	if err := t.sleep(time.Duration(t.size.choose(1, 10)) * time.Second); err != nil {
		return err
	}
	u, err := d.measureDuring(func() error { return t.sleep(time.Duration(t.size.choose(3, 60)) * time.Second) })
	if err == nil {
		t.writeRow("`run`, idle", input, u, u.formatCPUShare())
	}
	return err
}

// waitForSteps waits until InfluxDB holds pointCount step points.
func (t *trial) waitForSteps(d *daemon, pointCount int) error {
	return t.waitUntil(fmt.Sprint(pointCount, " step points"), 5*time.Minute, time.Second/2, func() (bool, error) {
		stored, err := d.readStatistic("write", "pointReq")
		if err != nil || stored < int64(pointCount) { // The counter is cheaper than the query.
			return false, err
		}
		result, err := d.influx.Query(`SELECT count("duration_ms") FROM "step"`)
		return len(result) > 0 && parseInteger(result[0].Values[0][1]) >= int64(pointCount), err
	})
}

func parseInteger(value any) int64 {
	number, _ := value.(json.Number)
	n, _ := number.Int64() // Any other value is zero.
	return n
}

// observedAlert holds the time at which an alert was first read from InfluxDB, and its deciding step.
type observedAlert struct {
	time time.Time
	step int
}

// waitForAlerts polls InfluxDB until it holds a slow_rank alert for jobCount jobs.
func (t *trial) waitForAlerts(d *daemon, jobCount int, timeout time.Duration) (map[string]observedAlert, error) {
	seen := map[string]observedAlert{}
	query := fmt.Sprintf(`SELECT first("detected_step") FROM "alert" WHERE "kind" = 'slow_rank' AND "ranks" = '%d' GROUP BY "job"`, slowRank)
	return seen, t.waitUntil(fmt.Sprint(jobCount, " alerts"), timeout, 20*time.Millisecond, func() (bool, error) {
		result, err := d.influx.Query(query)
		for _, series := range result {
			if job := series.Tags["job"]; seen[job].time.IsZero() {
				seen[job] = observedAlert{time.Now(), int(parseInteger(series.Values[0][1]))}
			}
		}
		return len(seen) >= jobCount, err
	})
}

// measureAlertDelay measures, over many jobs, the latency from writing the deciding step to the alert in InfluxDB.
func measureAlertDelay(t *trial) error {
	d, err := t.startDaemon("run", t.joinPath("input"))
	if err != nil {
		return err
	}
	defer d.stop()
	// Steps are longer than the target, so that a wait for the next step would exceed it.
	const healthySteps, stepTime, stagger = 12, 1500 * time.Millisecond, 170 * time.Millisecond
	writeTimes := make([][]time.Time, t.size.choose(5, 100))
	var seen map[string]observedAlert
	var group errgroup.Group
	for i := range writeTimes {
		group.Go(func() error {
			job := sim.Job{
				Seed: t.seed + uint64(i), TP: 2, DP: 4, Steps: healthySteps + 6, StepTime: stepTime, Start: time.Now(),
				Faults: []sim.Fault{{Kind: sim.Throttle, Ranks: []int{slowRank}, From: healthySteps, Factor: 1.3}},
			}
			err := t.sleep(time.Duration(i) * stagger)
			w := job.NewWriter(t.joinPath("input", fmt.Sprint("job", i)))
			for err == nil && w.Next() {
				writeTimes[i] = append(writeTimes[i], time.Now())
				if w.Step() >= healthySteps-1 {
					err = t.sleep(stepTime)
				}
			}
			return errors.Join(err, w.Err())
		})
	}
	group.Go(func() (err error) {
		seen, err = t.waitForAlerts(d, len(writeTimes), time.Minute)
		return err
	})
	u, err := d.measureDuring(group.Wait)
	if err != nil {
		return err
	}
	var delays []float64
	for i, times := range writeTimes {
		current, ok := seen[fmt.Sprint("job", i)]
		if !ok {
			return fmt.Errorf("no alert for job%d", i)
		}
		delays = append(delays, current.time.Sub(times[current.step]).Seconds())
	}
	slices.Sort(delays)
	t.writeRow("deciding step on disk to alert in InfluxDB", fmt.Sprintf("%d jobs of 8 ranks", len(writeTimes)), u,
		fmt.Sprintf("median %.2f s, 99th percentile %.2f s", stat.Quantile(delays, 0.5), stat.Quantile(delays, 0.99)))
	return nil
}

// measurePage times requests to a daemon that has read one job.
func measurePage(t *trial) error {
	job := t.newJob(profile.MsMonitor, 40)
	job.Layers, job.Microbatches, job.DP, job.Start = 2, 1, t.size.choose(4, 64), time.Now()
	if err := job.Write(t.joinPath("input", "job")); err != nil {
		return err
	}
	d, err := t.startDaemon("run", t.joinPath("input"))
	if err != nil {
		return err
	}
	defer d.stop()
	if err := errors.Join(t.waitForSteps(d, job.Ranks()*job.Steps), t.waitForSlowRank(d, time.Minute)); err != nil {
		return err
	}
	const requestCount = 20
	for _, path := range []string{"/", "/view?job=job", "/api/v1/report", "/metrics"} {
		var body []byte
		u, err := d.measureDuring(func() (err error) {
			for i := 0; i < requestCount && err == nil; i++ {
				body, err = d.fetchPath(path)
			}
			return err
		})
		if err != nil {
			return err
		}
		t.writeRow(fmt.Sprintf("%d times `GET %s`", requestCount, path), fmt.Sprintf("%d ranks, %d steps", job.Ranks(), job.Steps), u,
			fmt.Sprintf("%.1f ms and %.0f kB each", 1000*u.wall.Seconds()/requestCount, float64(len(body))/1000))
	}
	return nil
}

// measureNoSteps runs the daemon beside 4 ranks that launch 10,000 kernels a second each in a random order, like an inference server.
func measureNoSteps(t *trial) error {
	d, err := t.startDaemon("run", t.joinPath("input"))
	if err != nil {
		return err
	}
	defer d.stop()
	const rankCount, kernelsPerSecond, retainedFileCount = 4, 10_000, 30
	secondCount, start, random := t.size.choose(30, 600), time.Now(), rand.New(rand.NewPCG(t.seed, 0))
	formatPath := func(rank, second int) string {
		timestamp := start.Add(time.Duration(second) * time.Second).Format("20060102150405")
		return t.joinPath("input", "job", fmt.Sprintf("msmonitor_%d_%s000_%d.jsonl", firstPID+rank, timestamp, rank))
	}
	var lines []byte
	var writtenBytes int64
	u, err := d.measureDuring(func() (err error) {
		for second := 0; second < secondCount && err == nil; second++ {
			err = t.sleep(time.Until(start.Add(time.Duration(second+1) * time.Second)))
			for rank := range rankCount {
				lines = lines[:0]
				for i := second * kernelsPerSecond; i < (second+1)*kernelsPerSecond; i++ {
					launchTime := start.UnixNano() + int64(i)*int64(time.Second/kernelsPerSecond)
					lines = fmt.Appendf(lines, `{"correlationId":%[1]d,"endNs":%[3]d,"kind":"NodeAPI","name":"launch","startNs":%[2]d,"threadId":1}`+"\n"+
						`{"correlationId":%[1]d,"deviceId":%[5]d,"endNs":%[4]d,"kind":"Kernel","name":"Kernel%[6]d","startNs":%[3]d,"streamId":7}`+"\n",
						i+1, launchTime, launchTime+9000, launchTime+90_000, rank, random.IntN(20))
				}
				writtenBytes += int64(len(lines))
				err = errors.Join(err, sim.AppendFile(formatPath(rank, second), lines), os.RemoveAll(formatPath(rank, second-retainedFileCount)))
			}
		}
		return err
	})
	if err != nil {
		return err
	}
	t.writeRow("`run`, with InfluxDB", fmt.Sprintf("4 ranks without steps, 10,000 kernels a second each, %d s", secondCount), u, u.formatCPUShare())
	return t.waitUntil("the daemon to read all lines", 10*time.Second, time.Second/4, func() (bool, error) {
		var status struct {
			ReadBytes int64 `json:"read_bytes"`
		}
		body, err := d.fetchPath("/api/v1/status")
		err = errors.Join(err, json.Unmarshal(body, &status))
		return status.ReadBytes == writtenBytes, err
	})
}
