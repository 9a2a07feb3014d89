package engine_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/internal/sim"
)

// describeAttempts formats the job's attempts, as in "1-30 cancelled".
func (h *harness) describeAttempts() (descriptions []string) {
	status, _ := h.engine.Job("j")
	for _, a := range status.Attempts {
		descriptions = append(descriptions, fmt.Sprintf("%d-%d %s", a.FirstStep, a.LastStep, a.Outcome))
	}
	return descriptions
}

func cancellationMessage(unit, schedulerID string) *model.Message {
	source := logSource(unit, profile.Unknown)
	source.SchedulerID = schedulerID
	return &model.Message{Source: source, LogEvents: []profile.LogEvent{{Kind: profile.JobEnded, End: profile.EndCancelled}}}
}

func TestAttempts_SourcesThatShowTheSameRestartCountOnce(t *testing.T) {
	h := newHarness(t)
	for rank := range 2 {
		unit := fmt.Sprintf("worker_%d.log", rank)
		h.logSteps(unit, rank, 1, 25, nil)
		h.logSteps(unit, rank, 21, 39, nil)
	}
	h.playSteps(recordJob("j", job(sim.Fault{Kind: sim.Restart, From: 25, Until: 26}, sim.Fault{Kind: sim.Kill, From: 39})))
	assert.Equal(t, []string{"1-25 unknown", "21-39 running"}, h.describeAttempts())
}

func TestAttempts_UndatedLogsKeepTheirStepsInAnyOrder(t *testing.T) {
	ranges := [][2]int64{{1, 100}, {81, 200}, {201, 250}}
	for _, order := range [][]int{{0, 1, 2}, {0, 2, 1}, {1, 0, 2}, {1, 2, 0}, {2, 0, 1}, {2, 1, 0}} {
		h := newHarness(t)
		for _, index := range order {
			h.logSteps(fmt.Sprintf("run_%d.log", index), profile.Unknown, ranges[index][0], ranges[index][1], nil)
		}
		status, _ := h.engine.Job("j")
		assert.Equal(t, 270, status.Steps, order)
	}
}

func TestAttempts_RankLogsInDifferentTimeZonesAreOneAttempt(t *testing.T) {
	h := newHarness(t)
	for node, zoneOffset := range []time.Duration{0, 8 * time.Hour, -time.Hour} {
		h.logSteps(fmt.Sprintf("node%d.log", node), profile.Unknown, 1, 30, func(s *profile.LogStep) {
			s.Time = h.now.Add(zoneOffset + time.Duration(s.Step)*time.Second).UnixNano()
		})
	}
	assert.Equal(t, []string{"1-30 running"}, h.describeAttempts())
}

func TestAttempts_SchedulerLogEndsLatestAttempt(t *testing.T) {
	h := newHarness(t)
	h.logSteps("train.log", profile.Unknown, 1, 30, nil)
	h.logSteps("train.log", profile.Unknown, 21, 50, nil)
	h.accept(cancellationMessage("slurm-101.out", "101"))
	h.finish()
	assert.Equal(t, []string{"1-30 unknown", "21-50 cancelled"}, h.describeAttempts())
}

func TestAttempts_StepsJustAfterCancellationDoNotResumeJob(t *testing.T) {
	h := newHarness(t)
	h.logSteps("train.log", profile.Unknown, 1, 30, nil)
	h.accept(cancellationMessage("train.log", ""))
	h.logSteps("train.log", profile.Unknown, 31, 33, nil)
	h.advanceClock(time.Minute)
	assert.Equal(t, []string{"1-33 cancelled"}, h.describeAttempts())
}

func TestAttempts_SurviveEvictionOfCancelledJob(t *testing.T) {
	h := newHarness(t)
	h.logSteps("slurm-101.out", profile.Unknown, 1, 30, nil)
	h.accept(cancellationMessage("slurm-101.out", "101"))
	h.advanceClock(15 * time.Minute)
	require.Equal(t, []string{"j"}, h.evicted)
	h.restart()
	h.logSteps("slurm-102.out", profile.Unknown, 21, 50, nil)
	assert.Equal(t, []string{"1-30 cancelled", "21-50 running"}, h.describeAttempts())
}
