// Package sim simulates a synchronous training job with labelled faults, and
// records it as real profilers do. It does not depend on the detectors.
//
// A Job is plain data, and the same Job always gives the same output:
//
//	job := sim.Job{TP: 2, DP: 4, Steps: 40, Faults: []sim.Fault{
//		{Kind: sim.Throttle, Ranks: []int{5}, From: 20, Factor: 1.3},
//	}}
//	err := job.Write(dir) // or Play, NewWriter or Run
//	label := job.Label()
package sim

import (
	"cmp"
	"fmt"
	"time"

	"monitord/internal/profile"
)

// Job describes a training job and how it is recorded. Every zero field has a
// default; the zero Job is one healthy rank under msMonitor.
type Job struct {
	Seed uint64
	// Feed is the recorder: profile.MsMonitor (the default), Ascend, Kineto,
	// Inspector or TrainingLog.
	Feed profile.Feed
	// TP, DP and PP are the degrees of tensor, data and pipeline parallelism.
	// Ranks are numbered in that order, tensor fastest.
	TP, DP, PP int
	// RanksPerHost is 8 by default.
	RanksPerHost int
	// Steps is 40 by default. Step 0 compiles.
	Steps int
	// Layers per stage is 2 by default, and Microbatches is PP.
	Layers, Microbatches int
	// StepTime is roughly that of a healthy step, 200 ms by default.
	StepTime time.Duration
	// Start is when the job begins. Each host's clock is offset by up to ±0.5 s.
	// The default is a fixed date, or the current time for Play.
	Start time.Time
	// Attempt counts the job's earlier runs, whose processes had other ids.
	Attempt int

	// GPipe runs all forward passes first, instead of 1F1B.
	GPipe bool
	// Chunks, if above 1, is the number of model chunks per stage of an interleaved
	// 1F1B schedule. Each has Layers layers, and the last stage sends to the first.
	Chunks int
	// BatchedSends makes a send and a receive with one neighbour one operation.
	BatchedSends bool
	// PairGroups gives each pair of adjacent stages a communicator, instead of
	// one for the pipeline.
	PairGroups bool
	Reduction  Reduction
	// Experts adds a mixture of experts, with uneven all-to-alls, to each layer.
	Experts bool
	// JobWideReduction adds a 2 MiB all-reduce over all ranks to each step.
	JobWideReduction bool
	// RunAhead omits the synchronization at the step's end, so that only a full
	// launch queue blocks the host.
	RunAhead bool
	// HostLoad is dispatch time as a share of kernel time, 0.2 by default.
	HostLoad float64
	// CommLoad scales all transfer times, 1 by default.
	CommLoad float64
	// Jitter is the largest relative variation of a kernel's time, 0.03 by default.
	Jitter float64
	// Contention is the relative slowdown of a kernel while an asynchronous collective
	// occupies the device, transferring or waiting.
	Contention float64
	// HostNoise is the mean of a heavy-tailed host delay in each step, as a share of StepTime.
	HostNoise float64
	// HeavyStage is the last stage's extra work, as a share of its layers'.
	HeavyStage float64
	// Uneven is the largest relative variation of a microbatch's sequence length.
	Uneven float64

	Faults    []Fault
	Recording Recording
}

// Reduction is the way in which data-parallel ranks combine their gradients.
type Reduction uint8

// The reductions.
const (
	// AfterBackward all-reduces once the backward passes are over.
	AfterBackward Reduction = iota
	// Overlapped all-reduces each layer while the next one computes.
	Overlapped
	// Sharded prefetches each layer with an all-gather, and reduce-scatters
	// its gradients, as FSDP does.
	Sharded
)

func (r Reduction) String() string { return [...]string{"after backward", "overlapped", "sharded"}[r] }

// Recording selects the records that the profiler omits, and the layout of its files.
type Recording struct {
	// These disable kinds of record.
	NoMarkers, NoLaunches, NoKernels bool
	// Staggered starts each rank's recording at a random time in steps 1 to 3.
	Staggered bool
	// Dropped is the share of records that are lost.
	Dropped float64
	// Corrupted is the share of Inspector lines, after step 0, with a duration of several steps.
	Corrupted float64
	// Window steps are recorded, then Gap steps are not, and so on. A
	// whole-file format writes one file per rank and window.
	Window, Gap int
	// Disordered delivers host and device records in separate batches, the
	// device's late, so that a step's marker precedes its last kernels.
	Disordered bool

	// PerHost puts each host's files in a subdirectory named after it.
	PerHost bool
	// RotateLines is the length of an msMonitor file, 10,000 by default.
	RotateLines int
	// Buffer makes a tailed format write only whole blocks of this many bytes
	// until it stops, so that files end mid-line.
	Buffer int
	// KernelNameLength pads the names of compute kernels to this many bytes, as template arguments do.
	KernelNameLength int
	// Gzip compresses Kineto traces.
	Gzip bool
	// NoTransfers omits sends and receives from Inspector lines, as NCCL before 2.30 does.
	NoTransfers bool
	// DumpInterval is how often Inspector writes, 10 ms by default.
	DumpInterval time.Duration
	// Verbose adds start times to Inspector lines.
	Verbose bool
}

func (r *Recording) isSampled(step int) bool {
	return r.Window == 0 || step%(r.Window+r.Gap) < r.Window
}

func (r *Recording) endsWindow(step int) bool {
	return r.Window > 0 && step%(r.Window+r.Gap) == r.Window-1
}

// Ranks is the job's size.
func (j Job) Ranks() int { return max(j.TP, 1) * max(j.DP, 1) * max(j.PP, 1) }

// Host names the host that a rank runs on.
func (j Job) Host(rank int) string {
	return fmt.Sprintf("node%03d", rank/j.withDefaults().RanksPerHost)
}

// withDefaults returns j with its zero fields set to their defaults.
func (j Job) withDefaults() Job {
	j.Feed = cmp.Or(j.Feed, profile.MsMonitor)
	j.TP, j.DP, j.PP = max(j.TP, 1), max(j.DP, 1), max(j.PP, 1)
	j.RanksPerHost = cmp.Or(j.RanksPerHost, 8)
	j.Steps = cmp.Or(j.Steps, 40)
	j.Layers = cmp.Or(j.Layers, 2)
	if j.PP == 1 || j.Chunks < 1 {
		j.Chunks = 1
	}
	j.Microbatches = cmp.Or(j.Microbatches, j.PP)
	j.StepTime = cmp.Or(j.StepTime, 200*time.Millisecond)
	j.HostLoad = cmp.Or(j.HostLoad, 0.2)
	j.CommLoad = cmp.Or(j.CommLoad, 1)
	j.Jitter = cmp.Or(j.Jitter, 0.03)
	j.Recording.RotateLines = cmp.Or(j.Recording.RotateLines, 10_000)
	j.Recording.DumpInterval = cmp.Or(j.Recording.DumpInterval, 10*time.Millisecond)
	if j.Start.IsZero() {
		j.Start = time.Date(2026, time.March, 2, 9, 0, 0, 0, time.UTC)
	}
	return j
}

// isNVIDIA reports whether the job's kernels and calls have CUDA's names.
func (j *Job) isNVIDIA() bool { return j.Feed == profile.Kineto || j.Feed == profile.Inspector }

// isStreaming reports whether the profiler writes while steps run.
func (j *Job) isStreaming() bool { return j.Feed != profile.Kineto && j.Feed != profile.Ascend }
