package main

import (
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"time"

	"monitord/internal/sim"
)

const (
	probedStepTime = 100 * time.Millisecond
	firstPID       = 52000
)

// probedJob writes the probe's records for one node of data-parallel ranks, as docs/probe.md specifies them.
type probedJob struct {
	dir    string
	random *rand.Rand
	// start is the start of the processes, and now that of the next step.
	start, now time.Time
	// faultStep is the step from which slowRank computes 1.3 times as long.
	faultStep int
	// unwritten holds each rank's lines since its last write.
	unwritten [ranksPerNode][]byte
}

func newProbedJob(dir string, seed uint64, start time.Time, faultStep int) *probedJob {
	return &probedJob{dir: dir, random: rand.New(rand.NewPCG(seed, 0)), start: start, now: start, faultStep: faultStep}
}

// writeStep adds one step of each rank. Every rank waits for the slowest in its backward phase. Like the probe,
// it writes once a second, and at once during the first steps and a slowdown.
func (j *probedJob) writeStep(step int) error {
	const loaderTime, optimizerTime, otherTime, transferTime = 2e6, 3e6, 1e6, 4e6
	const fixedTime = loaderTime + optimizerTime + otherTime + transferTime
	var computeTimes [ranksPerNode]int64
	for rank := range computeTimes {
		factor := 0.98 + 0.02*j.random.Float64()
		if rank == slowRank && step >= j.faultStep {
			factor *= 1.3
		}
		computeTimes[rank] = int64(factor * float64(probedStepTime-fixedTime))
	}
	maxComputeTime := slices.Max(computeTimes[:])
	for rank, computeTime := range computeTimes {
		lines := j.unwritten[rank]
		if step == 0 {
			lines = fmt.Appendf(lines, `{"kind":"header","version":1,"rank":%d,"world_size":%d,"host":"node000","pid":%d,"start_ns":%d}`+"\n",
				rank, ranksPerNode, firstPID+rank, j.start.UnixNano())
		}
		forwardTime, waitTime := computeTime/3, maxComputeTime-computeTime+transferTime
		lines = fmt.Appendf(lines, `{"kind":"step","step":%d,"start_ns":%d,"duration_ns":%d,"phases":{`+
			`"other":{"host_ns":%[4]d,"cpu_ns":%[4]d},"dataloader":{"host_ns":%[5]d,"cpu_ns":%[5]d},`+
			`"forward":{"host_ns":%[6]d,"cpu_ns":%[6]d,"run_queue_ns":20000},`+
			`"backward":{"host_ns":%[7]d,"cpu_ns":%[8]d,"wait_ns":%[9]d,"run_queue_ns":20000},`+
			`"optimizer":{"host_ns":%[10]d,"cpu_ns":%[10]d}},"waits":{"all_reduce":{"count":2,"host_ns":%[9]d}}}`+"\n",
			step, j.now.UnixNano(), maxComputeTime+fixedTime, int64(otherTime), int64(loaderTime), forwardTime,
			computeTime-forwardTime+waitTime, computeTime-forwardTime, waitTime, int64(optimizerTime))
		j.unwritten[rank] = lines
	}
	const earlySteps, stepsPerWrite = 16, int(time.Second / probedStepTime)
	j.now = j.now.Add(time.Duration(maxComputeTime + fixedTime))
	if step >= earlySteps && step < j.faultStep && step%stepsPerWrite != 0 {
		return nil
	}
	return j.flushLines()
}

func (j *probedJob) flushLines() error {
	for rank, lines := range j.unwritten {
		name := fmt.Sprintf("rank%d.node000.%d-%d.000000.jsonl", rank, firstPID+rank, j.start.Unix())
		if err := sim.AppendFile(filepath.Join(j.dir, "monitord-probe", name), lines); err != nil {
			return err
		}
		j.unwritten[rank] = lines[:0]
	}
	return nil
}
