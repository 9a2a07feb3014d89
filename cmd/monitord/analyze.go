package main

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"time"

	"golang.org/x/term"

	"monitord/internal/alert"
	"monitord/internal/batch"
	"monitord/internal/report"
)

type analyzeCommand struct {
	inputFlags
	configFlag
	JSON   bool   `name:"json" help:"Print the report as JSON."`
	Output string `short:"o" placeholder:"DIR" help:"Also write report.html and cluster_analysis_output/ there."`
	FailOn string `placeholder:"SEVERITY" help:"Exit with 3 if an alert is this severe: critical, warning or info."`
	baselineFlags
	Dimension []string `placeholder:"NAME" help:"Give advice only on these: computation, schedule, memory, communication."`
	TopNum    int      `placeholder:"15" help:"Rows of the table of top collectives."`
	RankID    int      `name:"rank-id" placeholder:"0" help:"The rank whose longest collectives are explained."`
	StepID    int64    `name:"step-id" placeholder:"STEP" help:"Narrow the tables to one step."`
	RankList  string   `placeholder:"0,4,8-15" help:"Narrow the tables to these ranks."`
}

func (*analyzeCommand) Help() string {
	return `Exits with 0 when it analysed something, whatever it found.

Examples:

    monitord analyze /data/profiles/llama-70b
    monitord analyze run2 --output out --rank-id 13
    monitord analyze run2 --baseline run1 --fail-on warning`
}

// The heap grows by analysisGCPercent of its live size plus ballastBytes between collections, so that a small
// heap is collected rarely and a large one stays near its live size. The ballast is never touched.
const (
	analysisGCPercent = 30
	ballastBytes      = 96 << 20
)

func (*analyzeCommand) Run(ctx context.Context, load configLoader) error {
	c, err := load.loadWithDirs()
	if err != nil {
		return err
	}
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(analysisGCPercent)
		defer runtime.KeepAlive(make([]byte, ballastBytes))
	}
	bar := progressLine{due: time.Now().Add(progressDelay), terminal: term.IsTerminal(int(os.Stderr.Fd()))}
	doc, err := batch.Run(ctx, c, bar.show)
	bar.erase()
	if err != nil {
		return err
	}
	write, out := doc.WriteText, bufio.NewWriter(os.Stdout)
	if c.JSON {
		write = doc.WriteJSON
	}
	return cmp.Or(write(out), out.Flush(), checkFailOn(c.FailOn, doc))
}

func checkFailOn(minSeverity alert.Severity, doc *report.Document) error {
	for _, job := range doc.Jobs {
		for _, a := range job.Alerts {
			if minSeverity != "" && a.Severity.AtLeast(minSeverity) {
				return exitError{fmt.Errorf("job %s has a %s %s alert (--fail-on %s)", job.Job, a.Severity, a.Kind, minSeverity), exitAlert}
			}
		}
	}
	return nil
}

const progressDelay, progressInterval = 500 * time.Millisecond, 100 * time.Millisecond

// progressLine shows the progress of a long analysis on a terminal.
type progressLine struct {
	terminal, shown bool
	due             time.Time
}

func (p *progressLine) show(done, total int64) {
	if now := time.Now(); p.terminal && now.After(p.due) {
		p.due, p.shown = now.Add(progressInterval), true
		fmt.Fprintf(os.Stderr, "\r\x1b[KReading: %d%% of %s", 100*done/max(total, 1), formatMiB(total))
	}
}

func (p *progressLine) erase() {
	if p.shown {
		fmt.Fprint(os.Stderr, "\r\x1b[K")
	}
}
