package sim

import "time"

// Demo returns the job that monitord demo plays: 16 ranks on two hosts, of which
// rank 13's attention kernel slows after about 5 s, and recovers a minute later.
func Demo() Job {
	return Job{
		Seed: 1, TP: 2, DP: 4, PP: 2, Microbatches: 4, Reduction: Overlapped,
		Steps: 400, StepTime: 250 * time.Millisecond,
		Faults:    []Fault{{Kind: SlowKernel, Ranks: []int{13}, From: 14, Until: 214, Factor: 3.2}},
		Recording: Recording{PerHost: true},
	}
}
