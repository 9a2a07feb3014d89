// Bench times the monitord binary on generated inputs of several shapes and sizes, and prints Markdown
// tables. It needs Linux. A run that does not report the injected fault is an error.
//
// If BENCH_PEER_<NAME>, such as BENCH_PEER_KINETO, holds a shell command, it is timed on the same input. It
// receives the input directory as $1 and an output path as $2. MONITORD_CORPUS adds rows for real output.
//
// The peak memory of an analysis cannot read lower than this program's own, about 20 MiB.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"monitord/internal/servertest"
)

// size scales a benchmark's input.
type size int

const (
	small size = iota
	standard
	tenfold
)

var sizeNames = []string{"small", "standard", "tenfold"}

// choose returns the value of a parameter for this size.
func (s size) choose(smallValue, standardValue int) int {
	return [...]int{smallValue, standardValue, 10 * standardValue}[s]
}

// benchmark is a workload that produces rows of the table.
type benchmark struct {
	name    string
	maxSize size
	run     func(*trial) error
	// shapes is nil if the workload has one shape.
	shapes []shape
	// repeatsForBaseline is set if run measures only trial.binary, and the baseline needs its own trial.
	repeatsForBaseline bool
}

var benchmarks = []benchmark{
	{name: "msmonitor", maxSize: tenfold, run: analyzeMsMonitor, shapes: shapes},
	{name: "ascend", maxSize: tenfold, run: analyzeAscend, shapes: shapes},
	{name: "kineto", maxSize: tenfold, run: analyzeKineto, shapes: append(slices.Clip(shapes), gzipShape)},
	{name: "inspector", maxSize: tenfold, run: analyzeInspector},
	{name: "log", maxSize: tenfold, run: analyzeLog},
	{name: "event-file", maxSize: tenfold, run: analyzeEventFile},
	{name: "probe", maxSize: tenfold, run: analyzeProbeRecords},
	{name: "one-trace", maxSize: standard, run: analyzeOneTrace},
	{name: "corpus", maxSize: small, run: analyzeCorpus},
	{name: "node", maxSize: tenfold, run: measureNode, repeatsForBaseline: true},
	{name: "probed-node", maxSize: tenfold, run: measureProbedNode},
	{name: "no-steps", maxSize: standard, run: measureNoSteps},
	{name: "idle", maxSize: standard, run: measureIdle, repeatsForBaseline: true},
	{name: "delay", maxSize: standard, run: measureAlertDelay, repeatsForBaseline: true},
	{name: "page", maxSize: tenfold, run: measurePage, repeatsForBaseline: true},
	{name: "hub", maxSize: standard, run: measureHub, repeatsForBaseline: true},
	{name: "dead-node", maxSize: standard, run: measureHubWithDeadNode, repeatsForBaseline: true},
}

// trial is one benchmark at one size and shape.
type trial struct {
	ctx   context.Context
	name  string
	size  size
	shape shape
	// binary is the program to time, and baseline an earlier build or empty.
	binary, baseline string
	seed             uint64
	runCount         int
	// profileDir, if set, receives a CPU profile of each analysis in place of its times.
	profileDir string
	// label identifies the trial in the table.
	label string
	// dir is empty at the start of the trial.
	dir   string
	table *table
}

func (t *trial) joinPath(parts ...string) string {
	return filepath.Join(append([]string{t.dir}, parts...)...)
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, os.Args[1:], os.Stdout)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string, output io.Writer) error {
	var benchmarkNames, shapeNames []string
	for _, b := range benchmarks {
		benchmarkNames = append(benchmarkNames, b.name)
	}
	for _, s := range append(slices.Clip(shapes), gzipShape) {
		shapeNames = append(shapeNames, s.name)
	}
	template := trial{ctx: ctx, table: &table{output: output}}
	flags := flag.NewFlagSet("bench", flag.ExitOnError)
	flags.StringVar(&template.binary, "binary", "", "the monitord to time (default: build this checkout)")
	flags.StringVar(&template.baseline, "baseline", "", "an earlier monitord `binary` to time in the same run")
	flags.Uint64Var(&template.seed, "seed", rand.Uint64N(1_000_000), "seed of the inputs (default: random)")
	flags.IntVar(&template.runCount, "runs", 3, "runs of each analysis; the median is reported")
	only := flags.String("only", ".*", "a `regexp` that selects among "+strings.Join(benchmarkNames, ", "))
	shapePattern := flags.String("shape", ".*", "a `regexp` that selects among "+strings.Join(shapeNames, ", "))
	sizePattern := flags.String("size", ".*", "a `regexp` that selects among "+strings.Join(sizeNames, ", "))
	parent := flags.String("dir", "", "parent directory of the inputs (default: the temporary directory)")
	flags.StringVar(&template.profileDir, "profile-dir", "", "instead of timing the analyses, write their CPU profiles to this `directory`")
	keep := flags.Bool("keep", false, "keep the inputs, for profiling")
	if err := flags.Parse(args); err != nil {
		return err
	}
	benchmarkNames, onlyErr := selectNames("-only", *only, benchmarkNames)
	shapeNames, shapeErr := selectNames("-shape", *shapePattern, shapeNames)
	selectedSizes, sizeErr := selectNames("-size", *sizePattern, sizeNames)
	if err := errors.Join(onlyErr, shapeErr, sizeErr); err != nil {
		return err
	}

	workDir, err := os.MkdirTemp(*parent, "bench")
	if err != nil {
		return err
	}
	if !*keep {
		defer os.RemoveAll(workDir)
	}
	if template.binary == "" {
		if template.binary, err = servertest.Build(ctx, workDir, "-pgo=auto"); err != nil {
			return err
		}
	}

	template.table.writeHeader()
	var failures []error
	for _, b := range benchmarks {
		for _, t := range b.listTrials(template) {
			if ctx.Err() != nil || !slices.Contains(benchmarkNames, b.name) ||
				!slices.Contains(selectedSizes, sizeNames[t.size]) || b.shapes != nil && !slices.Contains(shapeNames, t.shape.name) {
				continue
			}
			t.dir = filepath.Join(workDir, strings.ReplaceAll(t.label, ", ", "_"))
			err := errors.Join(os.Mkdir(t.dir, 0o750), b.run(&t))
			if !*keep {
				err = errors.Join(err, os.RemoveAll(t.dir))
			}
			if err != nil {
				failures = append(failures, fmt.Errorf("%s: %w", t.label, err))
			}
		}
	}
	template.table.writeRanges()
	fmt.Fprintf(output, "\nSeed %d.\n", template.seed)
	return errors.Join(failures...)
}

// selectNames returns the names that pattern matches in full. Commas in pattern separate alternatives.
func selectNames(flagName, pattern string, names []string) ([]string, error) {
	compiled, err := regexp.Compile("^(" + strings.ReplaceAll(pattern, ",", "|") + ")$")
	if err != nil || !slices.ContainsFunc(names, compiled.MatchString) {
		return nil, fmt.Errorf("%s %q selects none of %s", flagName, pattern, strings.Join(names, ", "))
	}
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return !compiled.MatchString(name) }), nil
}

// listTrials returns a copy of template for each size and shape of b, and for the baseline if b needs that.
func (b *benchmark) listTrials(template trial) (trials []trial) {
	t := template
	t.name = b.name
	for t.size = range b.maxSize + 1 {
		t.label, t.shape = b.name+", "+sizeNames[t.size], shapes[0]
		for _, s := range b.shapes {
			shaped := t
			shaped.shape, shaped.label = s, t.label+", "+s.name
			trials = append(trials, shaped)
		}
		if b.shapes == nil {
			trials = append(trials, t)
		}
		if b.repeatsForBaseline && t.baseline != "" {
			repeated := t
			repeated.binary, repeated.label = t.baseline, t.label+", baseline"
			trials = append(trials, repeated)
		}
	}
	return trials
}
