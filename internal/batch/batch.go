// Package batch runs the pipeline over finished output, with no waiting.
package batch

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"time"

	"monitord/detect"
	"monitord/internal/advisor"
	"monitord/internal/alert"
	"monitord/internal/config"
	"monitord/internal/engine"
	"monitord/internal/ingest"
	"monitord/internal/model"
	"monitord/internal/profile/trainlog"
	"monitord/internal/report"
)

// Run evaluates c.Dirs, and writes c.Output if that is set. progress, which may be nil, receives the
// number of bytes read so far.
func Run(ctx context.Context, c *config.Config, progress func(done, total int64)) (*report.Document, error) {
	options, err := c.IngestOptions()
	if err != nil {
		return nil, err
	}
	options.Progress = progress
	var out *output
	if c.Output != "" {
		out, err = newOutput(c)
		if err != nil {
			return nil, err
		}
		defer out.collector.Close()
		options.Tap = out.collector.Tap()
	}
	settings, baseline, err := readBaseline(ctx, c, options)
	if err != nil {
		return nil, err
	}
	run, err := evaluateFiles(ctx, options, settings)
	if err != nil {
		return nil, err
	}
	run.SetScope(report.Scope{Watching: c.Dirs, InputFormats: c.FormatNames()})
	doc := run.Document()
	doc.Notes = append(doc.Notes, describeUnrecognizedLogs(run.unrecognizedLogs)...)
	dimensions, _ := advisor.ParseDimensions(c.Dimension...) // The configuration is valid.
	compared := false
	for i := range doc.Jobs {
		job := &doc.Jobs[i]
		run.addAdvice(job, dimensions)
		if baseline != nil {
			if err := run.compareWithBaseline(job, baseline, len(settings.Loss.Baseline) > 0); err != nil {
				job.Notes = append(job.Notes, "Not compared with the baseline: "+err.Error()+".")
			} else {
				compared = true
			}
		}
	}
	if baseline != nil && !compared {
		return nil, fmt.Errorf("--baseline %s has nothing to compare with this run: both need losses, or both a profile of the same job", c.Baseline)
	}
	if out != nil {
		err = out.write(doc)
	}
	return doc, err
}

// evaluation holds the results for one set of directories.
type evaluation struct {
	*report.History
	advisor *advisor.Advisor
	// unrecognizedLogs is ingest.Result.UnrecognizedLogs.
	unrecognizedLogs []string
}

func (e *evaluation) apply(events ...engine.Event) {
	e.Apply(events...)
	for _, event := range events {
		if closed, ok := event.(engine.FrameClosed); ok {
			e.advisor.Frame(closed.Frame)
		}
	}
}

func evaluateFiles(ctx context.Context, options ingest.Options, settings detect.Settings) (*evaluation, error) {
	now := time.Now()
	run := &evaluation{History: report.NewHistory(report.DefaultSettings(), func() time.Time { return now }), advisor: advisor.New()}
	jobEngine := engine.New(settings)
	jobEngine.SetEventHandler(run.apply)
	result, err := ingest.Analyze(ctx, options, func(m *model.Message) { run.apply(jobEngine.Process(m, now)...) })
	if err != nil {
		return nil, err
	}
	run.apply(jobEngine.Finish()...)
	run.apply(engine.ProblemsFound{Problems: result.Problems})
	run.unrecognizedLogs = result.UnrecognizedLogs
	run.Update(jobEngine.Jobs())
	return run, nil
}

// readBaseline reads the losses and the profile of c.Baseline. The evaluation is nil if that is not set.
func readBaseline(ctx context.Context, c *config.Config, options ingest.Options) (detect.Settings, *evaluation, error) {
	settings, lossErr := c.DetectSettings()
	if c.Baseline == "" || errors.Is(lossErr, fs.ErrNotExist) {
		return settings, nil, lossErr
	}
	options.Roots, options.Tap = []string{c.Baseline}, ingest.Tap{}
	baseline, err := evaluateFiles(ctx, options, c.Detect)
	switch {
	case !errors.Is(err, ingest.ErrNothingFound):
		return settings, baseline, err
	case errors.Is(lossErr, trainlog.ErrNoLosses):
		return settings, nil, fmt.Errorf("%w, or an earlier run's profiler output", lossErr)
	default:
		return settings, &evaluation{advisor: advisor.New()}, lossErr
	}
}

func (e *evaluation) addAdvice(job *report.Job, dimensions []advisor.Dimension) {
	if job.Stats == nil {
		return
	}
	job.Advice = new(e.advisor.Advise(job.Job, dimensions...))
	for i := range job.Alerts {
		if a := &job.Alerts[i]; a.Kind == alert.SlowRank {
			a.Findings = slices.DeleteFunc(e.advisor.AdviseRanks(job.Job, a.Ranks), func(f advisor.Finding) bool {
				return len(dimensions) > 0 && !slices.Contains(dimensions, f.Dimension)
			})
		}
	}
}

// compareWithBaseline returns an error if baseline has neither a profile nor losses to compare job with.
func (e *evaluation) compareWithBaseline(job *report.Job, baseline *evaluation, hasLosses bool) (err error) {
	job.Baseline, err = e.advisor.Compare(job.Job, baseline.advisor)
	if hasLosses && job.Training != nil {
		return nil
	}
	return err
}

// describeUnrecognizedLogs returns a note for each of the first paths, and one that counts the rest.
func describeUnrecognizedLogs(paths []string) (notes []string) {
	const maxListed = 5
	for _, path := range paths[:min(len(paths), maxListed)] {
		notes = append(notes, path+": "+ingest.UnrecognizedLogMessage+".")
	}
	if more := len(paths) - maxListed; more > 0 {
		notes = append(notes, fmt.Sprintf("%d more logs have no recognised step line.", more))
	}
	return notes
}
