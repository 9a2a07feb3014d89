package sim

import (
	"fmt"
	"math"
	"time"

	"monitord/internal/profile"
)

// logOutput writes Megatron-LM's step lines, which only the last rank prints.
// Its iterations count from one.
type logOutput struct{ lineFile }

func (o *logOutput) add(records []profile.Record) {
	if o.rank != o.job.Ranks()-1 {
		return
	}
	for i := range records {
		if r := &records[i]; r.Kind == profile.Step {
			o.encode(r)
		}
	}
}

func (o *logOutput) encode(step *profile.Record) {
	random := newRandom(o.job.Seed, lossSeed, int(step.Seq))
	value := (2 + 9/math.Sqrt(1+float64(step.Seq)/20)) * (1 + 0.01*random.signed())
	printed, nans := fmt.Sprintf("%.6E", value), 0
	if o.job.hasFault(NaNLoss, o.run.step) {
		printed, nans = "nan", 1
	}
	batch := int64(o.job.DP * o.job.Microbatches)
	o.pending = fmt.Appendf(o.pending, " [%s] iteration %8d/%8d | consumed samples: %12d | elapsed time per iteration (ms): %.1f"+
		" | learning rate: 3.000000E-04 | global batch size: %5d | lm loss: %s | loss scale: 1.0 | grad norm: %.3f"+
		" | number of skipped iterations:   0 | number of nan iterations: %3d |\n",
		time.Unix(0, step.End).Format(time.DateTime), step.Seq+1, o.job.Steps, (step.Seq+1)*batch,
		float64(step.Duration())/1e6, batch, printed, value/4*(1+0.2*random.signed()), nans)
}

func (o *logOutput) endStep(last bool) { o.flush(last) }
