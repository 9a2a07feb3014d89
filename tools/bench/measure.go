package main

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime/debug"
	"slices"
	"syscall"
	"time"
)

// usage is the resource usage of a process.
type usage struct {
	wall, cpu time.Duration
	// peakBytes is the peak resident set size.
	peakBytes int64
	// mappedBytes is the part of a daemon's resident set that is clean pages of its binary.
	mappedBytes int64
}

func (u usage) formatCPUShare() string {
	return fmt.Sprintf("%.2f%% of one core; %d MiB of the memory is the binary", 100*u.cpu.Seconds()/u.wall.Seconds(), u.mappedBytes>>20)
}

// result is one run of a command.
type result struct {
	usage
	stdout []byte
}

// measureCommands runs the commands in turn, runCount times, so that a change of load affects all alike.
// It returns each command's run with the median wall time.
func (t *trial) measureCommands(runCount int, commands ...[]string) ([]result, error) {
	runs := make([][]result, len(commands))
	for range max(runCount, 1) {
		for i, command := range commands {
			r, err := t.runCommand(command)
			if err != nil {
				return nil, err
			}
			runs[i] = append(runs[i], r)
		}
	}
	var medians []result
	for _, results := range runs {
		slices.SortFunc(results, func(a, b result) int { return cmp.Compare(a.wall, b.wall) })
		medians = append(medians, results[len(results)/2])
	}
	return medians, nil
}

// runCommand removes the trial's output directory, and runs command.
func (t *trial) runCommand(command []string) (result, error) {
	// A child inherits its parent's peak resident set size, so reset that first.
	debug.FreeOSMemory()
	if err := errors.Join(os.RemoveAll(t.joinPath("output")), os.WriteFile("/proc/self/clear_refs", []byte("5"), 0)); err != nil {
		return result{}, err
	}
	var stderr bytes.Buffer
	cmd := exec.CommandContext(t.ctx, command[0], command[1:]...)
	cmd.Stderr = &stderr
	start := time.Now()
	stdout, err := cmd.Output()
	if err != nil {
		return result{}, fmt.Errorf("%s: %w\n%s", cmd, err, &stderr)
	}
	state := cmd.ProcessState
	u := usage{wall: time.Since(start), cpu: state.UserTime() + state.SystemTime(), peakBytes: state.SysUsage().(*syscall.Rusage).Maxrss << 10}
	return result{u, stdout}, nil
}
