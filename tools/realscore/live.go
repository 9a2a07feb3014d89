package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"monitord/internal/alert"
	"monitord/internal/probe"
	"monitord/internal/profile/probefeed"
	"monitord/internal/realjob"
)

var (
	live        = flag.Bool("exec", false, "run the jobs without a profiler, under `monitord exec`, and score a live daemon")
	useTorchrun = flag.Bool("torchrun", false, "with -exec, start the ranks with torchrun instead of forking them")
)

// settleTime is how long the daemon runs after the last job, to evaluate its end.
const settleTime = 5 * time.Second

// alertChange is one line of the daemon's output.
type alertChange struct {
	alert.Alert
	received time.Time
}

// scoreLive runs the jobs under one daemon, and scores what it printed and when.
func scoreLive(ctx context.Context, scratch string) error {
	*windows = "0"
	specs, err := generateSpecs()
	if err != nil {
		return err
	}
	script, err := realjob.WriteScript(filepath.Join(scratch, "script"))
	if err != nil {
		return err
	}
	root := filepath.Join(*directory, "jobs")
	if err := os.MkdirAll(root, 0o750); err != nil {
		return err
	}
	changes, err := watchAlerts(ctx, root, filepath.Join(scratch, "state"), func() error {
		var group errgroup.Group
		group.SetLimit(max(*parallel, 1))
		for i := range specs {
			specs[i].Directory = filepath.Join(root, specs[i].Name)
			group.Go(func() error { return runUnderExec(ctx, script, &specs[i]) })
		}
		return group.Wait()
	})
	results := make([]realjob.Result, len(specs))
	var rankDelays, causeDelays []int
	for i, spec := range specs {
		alerts := listFinalAlerts(spec, changes[spec.Name])
		results[i] = realjob.Score(spec, alerts)
		printErrors(&results[i], alerts)
		for _, fault := range spec.Faults {
			rankDelay, causeDelay := measureDelays(spec, fault, changes[spec.Name])
			if *verbose {
				fmt.Printf("%s: rank %d named after %d steps, its cause after %d\n", spec.Name, fault.Rank, rankDelay, causeDelay)
			}
			rankDelays, causeDelays = append(rankDelays, rankDelay), append(causeDelays, causeDelay)
		}
	}
	fmt.Print("\n", realjob.FormatTable("Scenario", results, func(s *realjob.Spec) string { return s.Scenario }))
	fmt.Print("\n", realjob.FormatTable("Layout", results, func(s *realjob.Spec) string { return s.Layout }))
	fmt.Print("\n| Faulty steps until | Faults | Median | 90th percentile | Maximum |\n|---|--:|--:|--:|--:|\n")
	printDelays("the rank is named", rankDelays)
	printDelays("the cause is named", causeDelays)
	return err
}

// watchAlerts runs a daemon on root while runJobs runs, and returns its alert changes by job.
func watchAlerts(ctx context.Context, root, stateDirectory string, runJobs func() error) (map[string][]alertChange, error) {
	daemon := exec.CommandContext(ctx, *binary, "run", root, "--json", "--state-dir", stateDirectory, "--listen", "127.0.0.1:0")
	var log bytes.Buffer
	daemon.Stderr = &log
	output, err := daemon.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := daemon.Start(); err != nil {
		return nil, err
	}
	var group errgroup.Group
	group.Go(func() error {
		err := runJobs()
		time.Sleep(settleTime)
		return errors.Join(err, daemon.Process.Signal(os.Interrupt))
	})
	changes := make(map[string][]alertChange)
	for decoder := json.NewDecoder(output); ; {
		var change alertChange
		if decoder.Decode(&change.Alert) != nil {
			break
		}
		change.received = time.Now()
		changes[change.Job] = append(changes[change.Job], change)
	}
	jobsErr := group.Wait()
	if err := daemon.Wait(); err != nil {
		return changes, errors.Join(jobsErr, fmt.Errorf("the daemon: %w\n%s", err, log.Bytes()))
	}
	return changes, jobsErr
}

func runUnderExec(ctx context.Context, script string, spec *realjob.Spec) error {
	launcher := []string{realjob.FindPython()}
	if *useTorchrun {
		launcher = []string{"torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", strconv.Itoa(spec.Ranks)}
	}
	arguments := slices.Concat([]string{"exec", "--dir", spec.Directory, "--"}, launcher, []string{script, spec.Encode()})
	if output, err := exec.CommandContext(ctx, *binary, arguments...).CombinedOutput(); err != nil {
		return fmt.Errorf("job %s: %w\n%s", spec.Name, err, output)
	}
	return nil
}

// listFinalAlerts returns each alert's last state. One that only the job's end resolved counts as firing.
func listFinalAlerts(spec realjob.Spec, changes []alertChange) []alert.Alert {
	var alerts []alert.Alert
	for i := range changes {
		current := changes[i].Alert
		if current.LastStep >= int64(spec.Steps-1) {
			current.State = alert.Firing
		}
		alerts = append(slices.DeleteFunc(alerts, func(a alert.Alert) bool { return a.ID == current.ID }), current)
	}
	return alerts
}

// measureDelays returns how many faulty steps the rank had completed when the daemon printed its
// rank, and when it printed the right cause. Either is zero if that never happened.
func measureDelays(spec realjob.Spec, fault realjob.Fault, changes []alertChange) (rankDelay, causeDelay int) {
	stepEnds := readStepEnds(spec.Directory, fault.Rank)
	spec.Faults, spec.Scenario, spec.Steps = []realjob.Fault{fault}, "", fault.EndStep
	for i := range changes {
		current := changes[i].Alert
		if current.Kind != alert.SlowRank || current.Severity == alert.Info || !slices.Contains(current.Ranks, fault.Rank) {
			continue
		}
		completedCount, _ := slices.BinarySearch(stepEnds, changes[i].received.UnixNano())
		if rankDelay == 0 {
			rankDelay = completedCount - fault.FirstStep
		}
		current.Ranks = []int{fault.Rank}
		if len(realjob.Score(spec, []alert.Alert{current}).Errors) == 0 {
			return rankDelay, completedCount - fault.FirstStep
		}
	}
	return rankDelay, 0
}

func readStepEnds(jobDirectory string, rank int) (ends []int64) {
	directory := filepath.Join(jobDirectory, probe.Subdirectory)
	entries, _ := os.ReadDir(directory) // without records, the job is scored as missed
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), fmt.Sprintf("rank%d.", rank)) || filepath.Ext(entry.Name()) != ".jsonl" {
			continue
		}
		content, _ := os.ReadFile(filepath.Join(directory, entry.Name()))
		for line := range bytes.Lines(content) {
			if record, err := probefeed.ParseRecord(line); err == nil && record.Kind == "step" {
				ends = append(ends, record.Start+record.Duration)
			}
		}
	}
	return ends
}

func printDelays(title string, delays []int) {
	delays = slices.DeleteFunc(delays, func(delay int) bool { return delay == 0 })
	if slices.Sort(delays); len(delays) > 0 {
		last := len(delays) - 1
		fmt.Printf("| %s | %d | %d | %d | %d |\n", title, len(delays), delays[len(delays)/2], delays[last*9/10], delays[last])
	}
}
