package sim

import "time"

// scenario adds a fault, or a benign event, to a generated job.
type scenario struct {
	name string
	// steps is how long the job runs from the onset.
	steps int
	// add reports whether the scenario fits the job's layout.
	add func(*generator) bool
}

var scenarios = []scenario{
	{"throttled", 14, throttled},
	{"throttled-10", 14, func(g *generator) bool { return g.throttle(g.drawRank(), 1.10) }},
	{"throttled-5", 24, func(g *generator) bool { return g.throttle(g.drawRank(), 1.05) }},
	{"slow-kernel", 14, slowKernel},
	{"slow-loader", 14, slowLoader},
	{"slow-dispatch", 14, func(g *generator) bool { return g.slowDispatch(g.drawRank(), 0.05) }},
	{"gc-pauses", 20, func(g *generator) bool {
		return g.inject(0.05, Fault{Kind: Pause, Ranks: g.drawRank(), Every: g.choose(1, 1, 2, 3), Delay: g.drawDuration(0.3, 2)})
	}},
	{"slow-from-start", 6, func(g *generator) bool {
		g.onset = 0
		return g.stageSize() > 1 && throttled(g)
	}},
	{"two-slow-ranks", 14, func(g *generator) bool {
		ranks := g.Perm(g.Ranks())
		return g.Ranks() >= 4 && g.throttle(ranks[:1], g.logUniform(1.2, 1.8)) && g.throttle(ranks[1:2], g.logUniform(1.2, 1.8))
	}},
	{"slow-node", 14, func(g *generator) bool {
		return g.Ranks() > g.RanksPerHost && g.throttle(g.drawHost(), g.logUniform(1.15, 2))
	}},
	{"recovers", 30, func(g *generator) bool {
		until := g.onset + (g.Steps-g.onset)*g.uniformInt(25, 40)/100
		return g.inject(0.05, Fault{Kind: Throttle, Ranks: g.drawRank(), Until: until, Factor: g.logUniform(1.15, 2)})
	}},
	{"slow-amid-imbalance", 20, func(g *generator) bool {
		return g.applyOneOf(heavyLastStage, unevenSequences, transientPauses, checkpoints) && g.throttle(g.drawRank(), g.logUniform(1.5, 2.5))
	}},

	{"gradual-throttle", 70, func(g *generator) bool {
		return g.inject(0.05, Fault{Kind: Throttle, Ranks: g.drawRank(), Ramp: 60, Factor: g.logUniform(1.15, 1.6)})
	}},
	{"gradual-loader", 70, func(g *generator) bool {
		return g.inject(0.05, Fault{Kind: SlowLoader, Ranks: g.drawRank(), Ramp: 60, Delay: g.drawDuration(0.15, 0.6)})
	}},

	{"no-markers", 14, func(g *generator) bool { g.Recording.NoMarkers = true; return anySlowRank(g) }},
	{"no-launches", 14, func(g *generator) bool { g.Recording.NoLaunches = true; return anySlowRank(g) }},
	{"only-collectives", 14, func(g *generator) bool {
		g.Recording.NoLaunches, g.Recording.NoKernels, g.Recording.NoMarkers = true, true, g.bernoulli(0.5)
		return throttled(g)
	}},
	{"staggered-start", 14, func(g *generator) bool {
		g.Recording.Staggered, g.Recording.NoMarkers = true, g.bernoulli(0.5)
		return anySlowRank(g)
	}},
	{"dropped-records", 14, func(g *generator) bool { g.Recording.Dropped = g.logUniform(0.002, 0.03); return anySlowRank(g) }},
	{"sampled-windows", 36, func(g *generator) bool {
		g.Recording.Window, g.Recording.Gap = g.uniformInt(3, 6), g.uniformInt(2, 6)
		return anySlowRank(g)
	}},
	{"one-step-windows", 40, func(g *generator) bool {
		g.Recording.Window, g.Recording.Gap = 1, g.uniformInt(1, 3)
		return anySlowRank(g)
	}},
	{"disordered", 14, func(g *generator) bool { g.Recording.Disordered = true; return anySlowRank(g) }},

	{"slow-link-group", 14, func(g *generator) bool {
		if g.bernoulli(0.5) {
			return g.DP > 1 && g.slowLink(g.drawRank(), DataLinks)
		}
		return g.TP > 1 && g.slowLink(g.drawRank(), TensorLinks)
	}},
	{"slow-link-rank", 14, func(g *generator) bool { return g.TP > 1 && g.DP > 1 && g.slowLink(g.drawRank(), "") }},
	{"slow-link-host", 14, func(g *generator) bool {
		return g.PP > 1 && g.stageSize() > g.RanksPerHost && g.stageSize()%g.RanksPerHost == 0 && g.slowLink(g.drawHost(), RemoteLinks)
	}},
	{"hang", 6, func(g *generator) bool { return g.Ranks() > 1 && g.inject(0, Fault{Kind: Hang, Ranks: g.drawRank()}) }},
	{"silent-rank", 50, func(g *generator) bool {
		g.StepTime = max(g.StepTime, 4*time.Second) // so that the silence outlasts any flush interval
		return g.Ranks() > 1 && g.inject(0, Fault{Kind: Silence, Ranks: g.drawRank()})
	}},
	{"all-slow-device", 20, func(g *generator) bool { return g.inject(0.12, Fault{Kind: Throttle, Factor: g.logUniform(1.2, 1.8)}) }},
	{"all-slow-gradual", 70, func(g *generator) bool {
		return g.inject(0.1, Fault{Kind: Throttle, Ramp: 60, Factor: g.logUniform(1.25, 1.8)})
	}},
	{"all-slow-host", 20, func(g *generator) bool { return g.slowDispatch(nil, 0.12) }},
	{"loader-stall", 20, func(g *generator) bool {
		g.onset *= g.IntN(2)
		return g.inject(0.25, Fault{Kind: SlowLoader, Delay: g.drawDuration(0.4, 2)})
	}},

	{"heavy-stage", 20, heavyLastStage},
	{"uneven-sequences", 30, unevenSequences},
	{"transient-pauses", 30, transientPauses},

	{"healthy", 20, func(*generator) bool { return true }},
	{"brief-pauses", 20, briefPauses},
	{"impossible-durations", 30, func(g *generator) bool {
		g.Recording.Corrupted = g.logUniform(0.002, 0.1)
		return true
	}},
	{"checkpoint", 30, checkpoints},
	{"evaluation", 30, evaluations},
	{"killed", 6, func(g *generator) bool { return g.inject(0, Fault{Kind: Kill}) }},
	{"restart", 24, func(g *generator) bool { return g.inject(0, Fault{Kind: Restart, Until: g.onset + 1}) }},
	{"mixed-healthy", 230, mixedHealthy},
}

// inject adds a fault that starts at the onset and must cost minLoss of the step time.
func (g *generator) inject(minLoss float64, f Fault) bool {
	f.From, g.minLoss = g.onset, max(g.minLoss, minLoss)
	g.Faults = append(g.Faults, f)
	return true
}

func (g *generator) applyOneOf(adds ...func(*generator) bool) bool { return adds[g.IntN(len(adds))](g) }

func (g *generator) throttle(ranks []int, factor float64) bool {
	return g.inject(min(0.3*(factor-1), 0.05), Fault{Kind: Throttle, Ranks: ranks, Factor: factor})
}

func (g *generator) slowDispatch(ranks []int, minLoss float64) bool {
	return g.inject(minLoss, Fault{Kind: SlowDispatch, Ranks: ranks, Factor: g.logUniform(1.3, 2.5) / g.HostLoad})
}

func (g *generator) slowLink(ranks []int, over Links) bool {
	return g.inject(0.05, Fault{Kind: SlowLink, Ranks: ranks, Over: over, Factor: g.logUniform(2, 8)})
}

func throttled(g *generator) bool { return g.throttle(g.drawRank(), g.logUniform(1.12, 2.5)) }

func slowKernel(g *generator) bool {
	return g.inject(0.04, Fault{Kind: SlowKernel, Ranks: g.drawRank(), Factor: g.logUniform(1.8, 6)})
}

func slowLoader(g *generator) bool {
	return g.inject(0.05, Fault{Kind: SlowLoader, Ranks: g.drawRank(), Delay: g.drawDuration(0.1, 1.5)})
}

func anySlowRank(g *generator) bool { return g.applyOneOf(throttled, slowKernel, slowLoader) }

func heavyLastStage(g *generator) bool {
	g.HeavyStage = g.logUniform(minHeavyStage, 1)
	return g.PP > 1
}

func unevenSequences(g *generator) bool {
	g.Uneven = g.logUniform(minUneven, 0.4)
	return g.DP > 1
}

// transientPauses delay about every second step, each time on a random rank. With fewer
// than eight ranks they recur on one too often to be distinguished from a fault.
func transientPauses(g *generator) bool {
	f := Fault{Kind: Pause, From: 1, Chance: g.logUniform(0.3, 0.7) / float64(g.Ranks()), Delay: g.drawDuration(0.5, 1.5)}
	if g.RunAhead {
		f.Delay += g.StepTime // or the launch queue would hide them
	}
	g.Faults = append(g.Faults, f)
	return g.Ranks() >= 8
}

func briefPauses(g *generator) bool {
	return g.inject(0, Fault{Kind: Pause, Ranks: g.drawRank(), Until: g.onset + g.uniformInt(1, 2), Delay: g.drawDuration(0.3, 4)})
}

func checkpoints(g *generator) bool {
	f := Fault{Kind: Checkpoint, From: g.uniformInt(8, 20), Every: g.uniformInt(10, 25), Delay: g.drawDuration(3, 25)}
	if g.bernoulli(0.5) {
		f.Ranks = []int{0}
	}
	g.Faults = append(g.Faults, f)
	return true
}

func evaluations(g *generator) bool {
	g.Faults = append(g.Faults, Fault{Kind: Evaluation, From: g.uniformInt(8, 20), Every: g.uniformInt(10, 25)})
	return true
}

// mixedHealthy is a long job with a random mixture of the benign events.
func mixedHealthy(g *generator) bool {
	for _, add := range []func(*generator) bool{heavyLastStage, unevenSequences, transientPauses, briefPauses, checkpoints, evaluations} {
		if before := g.Job; g.bernoulli(0.4) && !add(g) {
			g.Job = before
		}
	}
	return true
}
