package join

import (
	"fmt"
	"strings"
	"time"

	"monitord/internal/model"
	"monitord/internal/profile"
)

const (
	ms    = time.Millisecond
	grace = 10 * time.Second
	epoch = int64(1_700_000_000 * time.Second)
)

// newStepMessage returns a rank's step summary with a duration of 100 ms.
func newStepMessage(rank int, step int64) *model.Message {
	return &model.Message{
		Source: model.Source{Origin: profile.Origin{Rank: rank, PID: 100 + rank, Device: rank, Stage: profile.Unknown}},
		Summary: &model.StepSummary{
			Step: step, Start: epoch + step*int64(100*ms), Duration: 100 * ms,
			Capabilities: model.HasCompute | model.HasComm | model.HasCommTimes,
		},
	}
}

// withRestartedProcess moves a message to another process, an hour later.
func withRestartedProcess(m *model.Message) *model.Message {
	m.Source.PID += 1000
	m.Summary.Start += int64(time.Hour)
	return m
}

func withoutStep(m *model.Message) *model.Message {
	m.Summary.Step, m.Summary.Boundary, m.Summary.Partial = profile.Unknown, model.Unsegmented, true
	return m
}

func newFinishedMessage(rank int) *model.Message {
	return &model.Message{Source: newStepMessage(rank, 0).Source, Progress: &model.Progress{Finished: true}}
}

// addCollective appends an operation that ends at offset end in the step. The pointer is valid until the next
// call.
func addCollective(m *model.Message, group string, op profile.Op, duration, end time.Duration) *model.Collective {
	summary, index := m.Summary, 0
	for index < len(summary.Groups) && summary.Groups[index].Name != group {
		index++
	}
	if index == len(summary.Groups) {
		summary.Groups = append(summary.Groups, model.Group{Name: group})
	}
	summary.Groups[index].Time += duration
	summary.Comm += duration
	summary.Collectives = append(summary.Collectives, model.Collective{End: summary.Start + int64(end), Duration: duration, Bytes: 1000, Seq: profile.NoSeq, Group: uint16(index), Op: op})
	return &summary.Collectives[len(summary.Collectives)-1]
}

// harness is a Joiner and its recorded output.
type harness struct {
	*Joiner
	world           int
	frames          []*Frame
	newSummaryCount int
	problems        []string
}

// newHarness announces the given number of ranks, which all declare that world size.
func newHarness(feed profile.Feed, ranks int) *harness {
	h := &harness{Joiner: New("job", feed), world: ranks}
	for rank := range ranks {
		h.send(&model.Message{Source: newStepMessage(rank, 0).Source})
	}
	return h
}

func (h *harness) emit(f *Frame) { h.frames = append(h.frames, f) }

func (h *harness) send(messages ...*model.Message) {
	for _, m := range messages {
		m.Source.World = h.world
		isNewSummary, problem := h.Accept(m, h.emit)
		if isNewSummary {
			h.newSummaryCount++
		}
		if problem != nil {
			h.problems = append(h.problems, problem.Message)
		}
	}
}

func (h *harness) sendStep(step int64, ranks ...int) {
	for _, rank := range ranks {
		h.send(newStepMessage(rank, step))
	}
}

func (h *harness) advanceClock(elapsed time.Duration) { h.AdvanceClock(elapsed, grace, h.emit) }

// drainFrames formats the frames since the last call, as in "3:0,1 -2; late 3:2". Each attempt adds a prime to
// the step, and a minus sign marks a missing rank.
func (h *harness) drainFrames() string {
	var all []string
	for _, f := range h.frames {
		var ranks []string
		for _, rank := range f.Ranks {
			ranks = append(ranks, fmt.Sprint(rank.Rank))
		}
		text := fmt.Sprintf("%d%s:%s", f.Step, strings.Repeat("'", f.Attempt), strings.Join(ranks, ","))
		for _, m := range f.Missing {
			text += fmt.Sprint(" -", m.Rank)
		}
		if f.Late {
			text = "late " + text
		}
		all = append(all, text)
	}
	h.frames = nil
	return strings.Join(all, "; ")
}

// joinOneStep returns the frame of one step, after fill has edited each rank's message.
func joinOneStep(ranks int, fill func(rank int, m *model.Message)) *Frame {
	h := newHarness(profile.MsMonitor, ranks)
	for rank := range ranks {
		m := newStepMessage(rank, 1)
		m.Summary.Start += int64(rank) * int64(time.Hour) // clock offset
		fill(rank, m)
		h.send(m)
	}
	return h.frames[0]
}

func mapRanks[T any](f *Frame, of func(RankStep) T) (all []T) {
	for _, r := range f.Ranks {
		all = append(all, of(r))
	}
	return all
}

// waitMillis returns the ranks' wait times in milliseconds, with -1 for unknown.
func waitMillis(f *Frame) []int {
	return mapRanks(f, func(r RankStep) int {
		if !r.WaitKnown {
			return -1
		}
		return int(r.Wait / ms)
	})
}

func stageNumbers(f *Frame) []int { return mapRanks(f, func(r RankStep) int { return r.Stage }) }
