// Realscore runs real PyTorch jobs with injected faults, scores monitord's alerts
// against their labels, and prints Markdown tables.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"monitord/internal/alert"
	"monitord/internal/realjob"
)

var (
	directory = flag.String("dir", "", "`directory` of the recordings; all jobs in it are scored (default a temporary one)")
	count     = flag.Int("count", 122, "jobs to record; 0 scores the existing recordings")
	seed      = flag.Uint64("seed", 0, "seed of the jobs (default random)")
	layouts   = flag.String("layout", strings.Join(realjob.Layouts, ","), "comma-separated `names`")
	scenarios = flag.String("scenario", strings.Join(realjob.Scenarios, ","), "comma-separated `names`")
	windows   = flag.String("window", "1,3,5", "comma-separated profiler window `sizes`, in steps")
	device    = flag.String("device", "cpu", "cpu (gloo) or cuda (NCCL)")
	parallel  = flag.Int("parallel", 3, "jobs to run concurrently")
	binary    = flag.String("monitord", "", "`path` of the binary to score (default: build ./cmd/monitord)")
	verbose   = flag.Bool("v", false, "print the alerts of each job that is not wholly right")
)

func main() {
	flag.Parse()
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "realscore:", err)
		os.Exit(1)
	}
}

func run() error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	scratch, err := os.MkdirTemp("", "realscore-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(scratch) }()
	if *directory == "" {
		*directory = scratch
	}
	if *binary == "" {
		*binary = filepath.Join(scratch, "monitord")
		output, err := exec.CommandContext(ctx, "go", "build", "-o", *binary, "monitord/cmd/monitord").CombinedOutput()
		if err != nil {
			return fmt.Errorf("build monitord: %w\n%s", err, output)
		}
	}
	if *live {
		return scoreLive(ctx, scratch)
	}
	var recordErr error
	if *count > 0 {
		specs, err := generateSpecs()
		if err != nil {
			return err
		}
		recordErr = realjob.Record(ctx, specs, *directory, max(*parallel, 1), os.Stderr)
	}
	return errors.Join(recordErr, scoreRecordings(ctx))
}

func generateSpecs() ([]realjob.Spec, error) {
	if *seed == 0 {
		*seed = 1 + rand.Uint64N(1_000_000_000)
	}
	layoutNames, layoutErr := parseNames(*layouts, realjob.Layouts)
	scenarioNames, scenarioErr := parseNames(*scenarios, realjob.Scenarios)
	if err := errors.Join(layoutErr, scenarioErr); err != nil {
		return nil, err
	}
	var windowSizes []int
	for text := range strings.SplitSeq(*windows, ",") {
		size, err := strconv.Atoi(text)
		if err != nil || size < 0 {
			return nil, fmt.Errorf("-window: %q is not a step count", text)
		}
		windowSizes = append(windowSizes, size)
	}
	specs := realjob.Generate(*seed, *count, layoutNames, scenarioNames, windowSizes)
	for i := range specs {
		specs[i].Device = *device
	}
	fmt.Printf("Seed: %d.\n", *seed)
	return specs, nil
}

func parseNames(list string, choices []string) ([]string, error) {
	names := strings.Split(list, ",")
	for _, name := range names {
		if !slices.Contains(choices, name) {
			return nil, fmt.Errorf("%q is not one of %v", name, choices)
		}
	}
	return names, nil
}

func scoreRecordings(ctx context.Context) error {
	specs, err := realjob.ReadLabels(*directory)
	if err != nil {
		return err
	}
	if len(specs) == 0 {
		return fmt.Errorf("no recorded job in %s", *directory)
	}
	results := make([]realjob.Result, len(specs))
	for i, spec := range specs {
		alerts, err := analyzeJob(ctx, spec.Directory)
		if err != nil {
			return fmt.Errorf("analyze %s: %w", spec.Directory, err)
		}
		results[i] = realjob.Score(spec, alerts)
		printErrors(&results[i], alerts)
	}
	printTables(results)
	return nil
}

func analyzeJob(ctx context.Context, jobDirectory string) ([]alert.Alert, error) {
	output, runErr := exec.CommandContext(ctx, *binary, "analyze", "--json", jobDirectory).Output()
	var report struct {
		Jobs []struct{ Alerts []alert.Alert }
	}
	if err := json.Unmarshal(output, &report); err != nil {
		return nil, errors.Join(runErr, err)
	}
	if len(report.Jobs) != 1 {
		return nil, fmt.Errorf("found %d jobs, expected 1", len(report.Jobs))
	}
	return report.Jobs[0].Alerts, nil
}

func printErrors(result *realjob.Result, alerts []alert.Alert) {
	if len(result.Errors) == 0 {
		return
	}
	fmt.Printf("%s: %s\n", result.Spec.Name, strings.Join(result.Errors, "; "))
	if *verbose {
		fmt.Printf("    %d ranks, faults %+v\n", result.Spec.Ranks, result.Spec.Faults)
		for i := range alerts {
			fmt.Printf("    %s %s: %s\n", alerts[i].Severity, alerts[i].Kind, alerts[i].Summary)
		}
	}
}

func printTables(results []realjob.Result) {
	fmt.Print("\n", realjob.FormatTable("Scenario", results, func(s *realjob.Spec) string { return s.Scenario }))
	fmt.Print("\n", realjob.FormatTable("Layout", results, func(s *realjob.Spec) string { return s.Layout }))
	fmt.Print("\n", realjob.FormatTable("Window", results, func(s *realjob.Spec) string { return strconv.Itoa(s.Window) }))
}
