package rootcause

import (
	"context"
	"fmt"
	"strings"

	"monitord/internal/alert"
	"monitord/internal/ingest"
	"monitord/internal/model"
)

// maxCandidateCollectives is the maximum number of the step's collectives that are analyzed.
const maxCandidateCollectives = 4

// Verdict is a slow_rank alert's conclusion about one rank and step.
type Verdict struct {
	Rank  int
	Step  int64
	Bound alert.Bound
	Cause string
}

// ExplainVerdict reads sources again, and describes a collective of the verdict's step
// at which its rank arrived late. The sources must include that rank and one that
// shares a collective with it. The alert is based on more steps, so the text never
// contradicts it: if no collective shows its bound, the result is an error.
func ExplainVerdict(ctx context.Context, settings Settings, read ingest.Options, sources []model.Source, verdict Verdict) (string, error) {
	options := DefaultOptions()
	options.Settings, options.StepID, options.SpillDir = settings, verdict.Step, read.SpillDir
	c := NewCollector(options)
	defer c.Close()
	read.Tap = c.Tap()
	if err := ingest.Reread(ctx, read, sources); err != nil {
		return "", err
	}
	type candidate struct {
		*job
		slow, fast member
	}
	latest := topList[candidate]{limit: maxCandidateCollectives}
	for _, j := range c.groupByJob() {
		j.matching = match(j.recordings)
		for i := range j.operations {
			_, fast := j.findExtremes(&j.operations[i])
			for m := range j.membersOf(&j.operations[i]) {
				if m.in.rank == verdict.Rank && m.duration < fast.duration && m.getStep().hasWork() && fast.getStep().hasWork() {
					latest.insert(candidate{j, m, fast}, float64(fast.duration-m.duration))
				}
			}
		}
	}
	if len(latest.items) == 0 {
		return "", fmt.Errorf("the files show no collective of step %d at which another rank waited for rank %d, with the kernels of both",
			verdict.Step, verdict.Rank)
	}
	for _, late := range latest.items {
		if prefix, text, ok := late.compare(late.slow, late.fast).confirm(verdict); ok {
			return fmt.Sprintf("%s Step %d, %s. %s", prefix, verdict.Step, late.describeOperation(late.operationOf(late.slow)), text), c.store.getError()
		}
	}
	return "", fmt.Errorf("step %d alone is inconclusive about rank %d; the alert rests on more steps", verdict.Step, verdict.Rank)
}

func (v Verdict) isAboutAllKernels() bool { return strings.HasPrefix(v.Cause, "all ") }
