package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"monitord/internal/alert"
	"monitord/internal/profile"
	"monitord/internal/sim"
)

// dataset is the input of an analysis.
type dataset struct {
	dir string
	// count is the input's size in unit. If it is zero, unit describes the input.
	count int
	unit  string
	// faultyRanks is empty if the verdict is not checked.
	faultyRanks []int
	// isNewFormat is set if the baseline may be unable to read the input.
	isNewFormat bool
}

func analyzeMsMonitor(t *trial) error {
	return t.analyzeJob(t.newSizedJob(profile.MsMonitor, t.size.choose(150_000, 1_250_000)))
}

func analyzeAscend(t *trial) error {
	return t.analyzeJob(t.newSizedJob(profile.Ascend, t.size.choose(150_000, 1_250_000)))
}

func analyzeKineto(t *trial) error {
	return t.analyzeJob(t.newSizedJob(profile.Kineto, t.size.choose(50_000, 200_000)))
}

func analyzeInspector(t *trial) error {
	return t.analyzeJob(t.newJob(profile.Inspector, t.size.choose(30, 330)))
}

func analyzeOneTrace(t *trial) error {
	return t.analyzeJob(sim.Job{Seed: t.seed, Feed: profile.Kineto, Layers: 32, Microbatches: 8, Steps: t.size.choose(6, 680)})
}

func analyzeLog(t *trial) error {
	job := sim.Job{Seed: t.seed, Feed: profile.TrainingLog, Layers: 1, Steps: t.size.choose(3000, 300_000)}
	job.Recording.Buffer = 1 << 20
	if err := job.Write(t.joinPath("input")); err != nil {
		return err
	}
	return t.analyzeDataset(dataset{dir: t.joinPath("input"), count: job.Steps, unit: "step lines"})
}

func analyzeEventFile(t *trial) error {
	stepCount := t.size.choose(2000, 200_000)
	if err := writeEventFile(t.joinPath("input"), t.seed, stepCount); err != nil {
		return err
	}
	return t.analyzeDataset(dataset{dir: t.joinPath("input"), count: stepCount * len(scalarTags), unit: "scalars", isNewFormat: true})
}

func analyzeProbeRecords(t *trial) error {
	stepCount := t.size.choose(100, 10_000)
	job := newProbedJob(t.joinPath("input"), t.seed, time.Now().Add(-24*time.Hour), stepCount/2)
	for step := range stepCount {
		if err := job.writeStep(step); err != nil {
			return err
		}
	}
	return t.analyzeDataset(dataset{
		dir: t.joinPath("input"), count: stepCount * ranksPerNode, unit: "step records", faultyRanks: []int{slowRank}, isNewFormat: true,
	})
}

// analyzeCorpus covers the formats that are not simulated.
func analyzeCorpus(t *trial) error {
	corpus := os.Getenv("MONITORD_CORPUS")
	if corpus == "" {
		fmt.Fprintln(os.Stderr, "bench: MONITORD_CORPUS is not set; skipping real output")
		return nil
	}
	var failures []error
	for _, name := range []string{
		"ascend/db-level1", "ascend/text-level1", "kineto/dlrm-8ranks", "flight-recorder/gpu_error_1st", "logs/mindformers",
	} {
		failures = append(failures, t.analyzeDataset(dataset{dir: filepath.Join(corpus, name), unit: name}))
	}
	return errors.Join(failures...)
}

// analyzeJob writes the files of job and times their analysis.
func (t *trial) analyzeJob(job sim.Job) error {
	if err := job.Write(t.joinPath("input")); err != nil {
		return err
	}
	return t.analyzeDataset(dataset{dir: t.joinPath("input"), count: countRecords(job), unit: "records", faultyRanks: job.Label().Ranks})
}

// analyzeDataset times `analyze` without and with --output, the baseline, and the peer.
func (t *trial) analyzeDataset(data dataset) error {
	if t.profileDir != "" {
		return t.profileAnalysis(data.dir)
	}
	fileCount, byteCount, err := measureDirectory(data.dir)
	if err != nil {
		return err
	}
	megabytes := float64(byteCount) / 1e6
	input := fmt.Sprintf("%d files, %.0f MB, %s", fileCount, megabytes, strings.TrimPrefix(fmt.Sprint(data.count, " ", data.unit), "0 "))
	modes := []struct {
		name string
		args []string
	}{
		{"`analyze`", []string{"analyze", "--json", data.dir}},
		{"`analyze --output`", []string{"analyze", "--json", "--output", t.joinPath("output"), data.dir}},
	}
	var (
		usages   []usage
		failures []error
	)
	for _, mode := range modes {
		commands := [][]string{append([]string{t.binary}, mode.args...)}
		if t.baseline != "" && !data.isNewFormat {
			commands = append(commands, append([]string{t.baseline}, mode.args...))
		}
		results, err := t.measureCommands(t.runCount, commands...)
		if err != nil {
			return err
		}
		current := results[0].usage
		usages, failures = append(usages, current), append(failures, checkVerdict(results[0].stdout, data.faultyRanks))
		notes := fmt.Sprintf("%.0f MB per CPU second", megabytes/current.cpu.Seconds())
		if data.count > 0 {
			notes += "; " + t.recordFigure(mode.name+", million per CPU second", float64(data.count)/1e6/current.cpu.Seconds())
		}
		t.writeRow(mode.name, input, current, notes)
		for _, baseline := range results[1:] {
			t.writeRow(mode.name+", baseline", input, baseline.usage,
				t.recordFigure("baseline CPU over "+mode.name, baseline.cpu.Seconds()/current.cpu.Seconds()))
		}
	}

	if command := os.Getenv("BENCH_PEER_" + strings.ToUpper(strings.ReplaceAll(t.name, "-", "_"))); command != "" {
		// A peer runs once, since it takes up to 100 times as long.
		results, err := t.measureCommands(1, []string{"sh", "-c", command, "peer", data.dir, t.joinPath("output")})
		if err != nil {
			return err
		}
		peer := results[0].usage
		var notes []string
		for i, mode := range modes {
			notes = append(notes,
				t.recordFigure("peer CPU over "+mode.name, peer.cpu.Seconds()/usages[i].cpu.Seconds()),
				t.recordFigure("peer wall over "+mode.name, peer.wall.Seconds()/usages[i].wall.Seconds()))
		}
		t.writeRow("peer", input, peer, strings.Join(notes, "; "))
	}
	return errors.Join(failures...)
}

// checkVerdict returns an error unless an alert in report names exactly faultyRanks, or that is empty.
func checkVerdict(report []byte, faultyRanks []int) error {
	var document struct {
		Jobs []struct {
			Alerts []alert.Alert `json:"alerts"`
		} `json:"jobs"`
	}
	if err := json.Unmarshal(report, &document); err != nil || len(faultyRanks) == 0 {
		return err
	}
	for _, job := range document.Jobs {
		if slices.ContainsFunc(job.Alerts, func(a alert.Alert) bool { return slices.Equal(a.Ranks, faultyRanks) }) {
			return nil
		}
	}
	return fmt.Errorf("no alert in the report names ranks %v", faultyRanks)
}

func measureDirectory(dir string) (fileCount int, byteCount int64, err error) {
	err = filepath.Walk(dir, func(_ string, info fs.FileInfo, err error) error {
		if err == nil && !info.IsDir() {
			fileCount++
			byteCount += info.Size()
		}
		return err
	})
	return fileCount, byteCount, err
}
