// Scoreboard scores the detectors on simulated jobs and prints a Markdown table.
package main

import (
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"

	"monitord/internal/sim"
	"monitord/internal/sim/score"
)

var (
	scenarios = flag.String("scenario", "", "comma-separated `names` (default all): "+strings.Join(sim.Scenarios(), ", "))
	views     = flag.String("view", "", "comma-separated `names` (default all): profiler, inspector, inspector-lossy")
	seed      = flag.Uint64("seed", 0, "the first seed (default a fresh one)")
	count     = flag.Int("count", 16, "jobs for each scenario and view")
	healthy   = flag.Int("healthy", 0, "instead of the table, count false positives in this many `rank-steps` without fault")
	maxRanks  = flag.Int("max-ranks", 0, "skip the seeds whose job has more `ranks` (default no limit)")
	misses    = flag.Bool("misses", false, "describe each miss, with the flags that play it again")
	verbose   = flag.Bool("v", false, "describe every job")
	write     = flag.String("write", "", "instead of scoring, write the first job's files under this `directory`")
)

func main() {
	flag.Parse()
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "scoreboard:", err)
		os.Exit(1)
	}
}

func run() error {
	if *seed == 0 {
		*seed = 1 + rand.Uint64N(1_000_000_000)
	}
	cases, err := selectCases()
	if err != nil {
		return err
	}
	if len(cases) == 0 {
		return errors.New("these flags select no job")
	}
	if *write != "" {
		job, err := cases[0].Job()
		if err != nil {
			return err
		}
		return job.Write(*write)
	}
	results, err := score.Play(cases)
	if err != nil {
		return err
	}
	for _, r := range results {
		if *verbose || *misses && r.Miss != "" {
			fmt.Println(r.Describe())
		}
	}
	if *healthy > 0 {
		fmt.Print(score.FormatFalsePositives(results))
	} else {
		fmt.Print(score.FormatTable(results))
	}
	fmt.Printf("\nFirst seed: %d.\n", *seed)
	return nil
}

func selectCases() ([]score.Case, error) {
	scenarioNames, err := parseChoices(*scenarios, sim.Scenarios())
	if err != nil {
		return nil, err
	}
	viewNames, err := parseChoices(*views, score.Views)
	if err != nil {
		return nil, err
	}
	if *healthy > 0 {
		return score.HealthyCases(viewNames[0], *seed, *healthy)
	}
	return score.Cases(scenarioNames, viewNames, *seed, max(*count, 0), *maxRanks)
}

// parseChoices returns the choices that list names, or all of them for an empty list.
func parseChoices[T ~string](list string, choices []T) ([]T, error) {
	if list == "" {
		return choices, nil
	}
	var selected []T
	for name := range strings.SplitSeq(list, ",") {
		if !slices.Contains(choices, T(name)) {
			return nil, fmt.Errorf("%q is not one of %v", name, choices)
		}
		selected = append(selected, T(name))
	}
	return selected, nil
}
