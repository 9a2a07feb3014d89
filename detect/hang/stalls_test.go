package hang

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"monitord/detect"
	"monitord/internal/alert"
	"monitord/internal/join"
	"monitord/internal/profile"
)

func TestEvaluate_FindsTheRootInStalls(t *testing.T) {
	type stalls = []profile.Stall
	waiting, busy := profile.Stall{Collective: "all_gather"}, profile.Stall{DeviceBusy: true}
	saving, done := profile.Stall{Activity: profile.Checkpointing}, profile.Stall{Activity: profile.OutsideLoop}
	finalBarrier := profile.Stall{Activity: profile.OutsideLoop, Collective: "barrier"}
	const timeout, overdue = 10 * time.Second, 150 * time.Second
	for name, test := range map[string]struct {
		stalls    stalls
		idle, age time.Duration
		hasDevice bool
		// expected is nil if there is no hang.
		expected []int
		bound    alert.Bound
	}{
		"one rank does not wait":    {stalls: stalls{waiting, {}, waiting}, idle: timeout, expected: []int{1}, bound: alert.HostBound},
		"before the timeout":        {stalls: stalls{waiting, {}, waiting}, idle: timeout / 2},
		"reports of a killed job":   {stalls: stalls{waiting, {}, waiting}, idle: 5 * time.Second, age: time.Minute},
		"all wait":                  {stalls: stalls{waiting, waiting}, idle: timeout, expected: []int{}, bound: alert.UnknownBound},
		"none waits":                {stalls: stalls{{}, {}}, idle: timeout, expected: []int{}, bound: alert.HostBound},
		"checkpoint":                {stalls: stalls{saving, waiting}, idle: overdue},
		"checkpoint beside polling": {stalls: stalls{saving, {}, waiting}, idle: overdue},
		"stuck checkpoint":          {stalls: stalls{saving, waiting}, idle: time.Hour, expected: []int{0}, bound: alert.HostBound},
		"work after training":       {stalls: stalls{done, done}, idle: time.Hour},
		"final barrier":             {stalls: stalls{done, finalBarrier}, idle: overdue},
		"one rank left the loop":    {stalls: stalls{done, waiting}, idle: timeout, expected: []int{0}, bound: alert.HostBound},
		"suspended job":             {stalls: stalls{{Stopped: true}}, idle: time.Hour},
		"stuck kernel":              {stalls: stalls{waiting, busy}, idle: timeout, hasDevice: true, expected: []int{1}, bound: alert.DeviceBound},
		"blocked launch holds the GIL": {
			stalls: stalls{{HoldsGIL: true}, busy, {}}, idle: timeout, hasDevice: true, expected: []int{2}, bound: alert.HostBound,
		},
		"several busy devices": {
			stalls: stalls{busy, busy, waiting}, idle: timeout, hasDevice: true, expected: []int{}, bound: alert.UnknownBound,
		},
	} {
		t.Run(name, func(t *testing.T) {
			var d Detector
			for rank, stall := range test.stalls {
				origin := profile.Origin{Rank: rank, World: len(test.stalls), Device: profile.Unknown}
				if test.hasDevice {
					origin.Device = rank
				}
				stall.Idle = test.idle
				d.AddStall(&origin, &stall, 0)
			}
			c := &detect.Context{Job: new(detect.NewJobState("job")), Feed: Owner}
			d.Evaluate(c, &Inactivity{
				Clock: test.age, IdleTime: test.idle + test.age, Timeout: timeout, IsOverdue: true,
				IsUnobserved: func(int) bool { return false },
				LookUpMember: func(rank int) join.Member { return join.Member{Rank: rank} },
			})
			if found := c.Firing(Key); test.expected == nil {
				assert.Nil(t, found)
			} else if assert.NotNil(t, found) {
				assert.Equal(t, test.expected, found.Ranks)
				assert.Equal(t, test.bound, found.Bound)
			}
		})
	}
}

func TestAddStacks_GroupsEqualStacksWithTheFaultyFirst(t *testing.T) {
	s := stallSnapshot{reports: make(map[int]*stallReport)}
	for rank := range 64 {
		stack := []profile.StackFrame{{Function: "gather", File: "/job/model.py", Line: 10 + rank/62}}
		s.reports[rank] = &stallReport{Stall: profile.Stall{Collective: "all_gather", Stack: stack}}
	}
	s.reports[13].Stall = profile.Stall{Stack: []profile.StackFrame{{Function: "read_shard", File: "/job/data.py", Line: 88}}}
	f := finding{faulty: []join.Member{{Rank: 13}}}
	s.addStacks(&f)
	assert.Equal(t, []string{"1 rank in read_shard (data.py:88), 63 in all_gather."}, f.sentences)
	assert.Len(t, f.evidence.Stacks, 3)
	assert.Equal(t, []int{13}, f.evidence.Stacks[0].Ranks)
	assert.Equal(t, []int{62, 63}, f.evidence.Stacks[1].Ranks)
}
