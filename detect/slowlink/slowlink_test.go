package slowlink

import (
	"math"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/detect/internal/detecttest"
	"monitord/internal/alert"
	"monitord/internal/join"
	"monitord/internal/model"
	"monitord/internal/profile"
)

const (
	messageBytes = 100e6
	// healthyNanosPerByte makes a transfer take 10 ms of a 100 ms step.
	healthyNanosPerByte = 0.1
)

// groupMembers holds the groups of 8 ranks on 4 hosts: two stages of two hosts, with two
// data-parallel groups each (0 to 3), and the pairs between the stages (4 to 7).
var groupMembers = [][]int{{0, 2}, {1, 3}, {4, 6}, {5, 7}, {0, 4}, {1, 5}, {2, 6}, {3, 7}}

type harness struct {
	*detecttest.Harness
	detector Detector
}

func newHarness() *harness { return &harness{Harness: detecttest.New()} }

// runSteps evaluates stepCount steps in which the slow groups take factor times as long per byte.
func (h *harness) runSteps(stepCount int, bytes int64, factor float64, slowGroups ...int) {
	for range stepCount {
		f := detecttest.NewFrame(8, 2, 100*time.Millisecond, model.HasCompute|model.HasComm|model.HasDevice)
		for i, members := range groupMembers {
			f.Groups = append(f.Groups, join.GroupStep{
				Name: strconv.Itoa(i), Members: members, Complete: true, Matched: true, PointToPoint: i >= 4,
				Ops: []join.OpStep{{Op: profile.AllReduce, Count: 1, Bytes: bytes, NanosPerByte: healthyNanosPerByte}},
			})
		}
		for _, i := range slowGroups {
			f.Groups[i].Ops[0].NanosPerByte *= factor
		}
		h.detector.Observe(h.NextStep(f))
	}
}

func TestDetector_NamesRanksThatSlowGroupsShare(t *testing.T) {
	for name, c := range map[string]struct {
		slowGroups []int
		ranks      []int
		hosts      []string
		suspects   []alert.Suspect
	}{
		"one group":             {[]int{1}, []int{1, 3}, []string{"node0", "node1"}, nil},
		"one rank's groups":     {[]int{1, 7}, []int{3}, []string{"node1"}, nil},
		"one host's groups":     {[]int{0, 1, 6, 7}, []int{2, 3}, []string{"node1"}, nil},
		"either of two hosts":   {[]int{0, 1}, []int{}, []string{}, []alert.Suspect{{Rank: 0}, {Rank: 2}}},
		"groups of other hosts": {[]int{0, 2}, []int{}, []string{}, []alert.Suspect{{Rank: 0}, {Rank: 2}, {Rank: 4}, {Rank: 6}}},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHarness()
			h.runSteps(20, messageBytes, 1)
			h.runSteps(6, messageBytes, 4, c.slowGroups...)
			require.Len(t, h.Alerts(), 1)
			a := h.Alerts()[0]
			assert.Equal(t, []any{c.ranks, c.hosts, c.suspects}, []any{a.Ranks, a.Hosts, a.Evidence.Suspects})
			assert.EqualValues(t, 20, a.FirstStep)
			assert.Equal(t, []float64{4, 2.5, 10}, []float64{
				a.Evidence.Numbers["slowdown_ratio"], a.Evidence.Numbers["bandwidth_gb_per_s"],
				a.Evidence.Numbers["expected_bandwidth_gb_per_s"],
			})
		})
	}
}

func TestDetector_DelaysAlertWhileMoreGroupsSlow(t *testing.T) {
	h := newHarness()
	h.runSteps(20, messageBytes, 1)
	h.runSteps(1, messageBytes, 4, 1)
	h.runSteps(5, messageBytes, 4, 1, 7)
	changes := h.Job.Tracker.TakeChanges()
	require.NotEmpty(t, changes)
	for _, change := range changes {
		assert.Equal(t, []int{3}, change.Ranks)
	}
}

func TestDetector_IgnoresBenignChanges(t *testing.T) {
	for name, run := range map[string]func(*harness){
		"below the floor": func(h *harness) { h.runSteps(40, messageBytes, 1.15, 0) },
		"two slow steps":  func(h *harness) { h.runSteps(2, messageBytes, 8, 0) },
		"small messages":  func(h *harness) { h.runSteps(40, 1000, 8, 0) },
	} {
		h := newHarness()
		h.runSteps(20, messageBytes, 1)
		run(h)
		h.runSteps(10, messageBytes, 1)
		assert.Empty(t, h.Alerts(), name)
	}
}

func TestDetector_KeepsBaselineDuringOtherTraffic(t *testing.T) {
	h := newHarness()
	h.runSteps(10, messageBytes, 1)
	h.runSteps(5, messageBytes, 4, 4)
	h.runSteps(4, 4*messageBytes, 4, 4)
	for range 20 {
		h.runSteps(1, 4*messageBytes, 4, 4)
		h.runSteps(1, messageBytes, 4, 4)
	}
	require.Len(t, h.Alerts(), 1)
	assert.Equal(t, alert.Firing, h.Alerts()[0].State)

	h.runSteps(40, messageBytes, 0.9, 4)
	assert.Equal(t, alert.Resolved, h.Alerts()[0].State)
	h.runSteps(5, messageBytes, 4, 4)
	assert.Len(t, h.Alerts(), 2)
}

func TestDetector_ReplacesStoredNaNBaseline(t *testing.T) {
	h := newHarness()
	h.runSteps(10, messageBytes, 1)
	h.detector.Groups["4"].Baseline = math.NaN()
	h.runSteps(10, messageBytes, 1)
	h.runSteps(5, messageBytes, 4, 4)
	assert.Len(t, h.Alerts(), 1)
}
