// Package scheduler queries whether a job still runs, through a configured command.
package scheduler

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"time"

	"monitord/internal/setting"
	"monitord/internal/subprocess"
)

// Settings is the [scheduler] table.
type Settings struct {
	// Command is a program and its arguments, in which {job} is replaced by Job.Name and {id} by
	// Job.ID. It is empty if the scheduler is not queried.
	Command []string `toml:"command"`
	// Running, when set, must also match the output of a command that succeeds.
	Running string `toml:"running"`
	// Timeout bounds one query, and Every is the interval between the queries for one job.
	Timeout setting.Duration `toml:"timeout"`
	Every   setting.Duration `toml:"every"`
}

// Job identifies a job to query.
type Job struct {
	Name string
	// ID is the scheduler's job id, or empty if neither the data nor a path states it.
	ID string
}

// DefaultSettings returns settings without a command.
func DefaultSettings() Settings {
	return Settings{Timeout: setting.For(10 * time.Second), Every: setting.For(30 * time.Second)}
}

// Validate returns an error for the first invalid key.
func (s Settings) Validate() error {
	if len(s.Command) > 0 && (s.Command[0] == "" || strings.Contains(s.Command[0], "{")) {
		return setting.Errorf("command", `must start with a program, as in ["squeue", "-h", "-j", "{id}"]`)
	}
	if _, err := regexp.Compile(s.Running); err != nil {
		return setting.Errorf("running", "is invalid: %w", err)
	}
	if s.Timeout.Duration <= 0 {
		return setting.Errorf("timeout", "must be above zero")
	}
	if s.Every.Duration <= 0 {
		return setting.Errorf("every", "must be above zero")
	}
	return nil
}

// maxOutput bounds the output that Settings.Running is matched against.
const maxOutput = 64 << 10

// queryRunning reports whether job runs: exit status 0 means that it does, 1 that it does not, and
// any other is an error. The command runs without a shell, with the job's name in MONITORD_JOB.
func (s Settings) queryRunning(ctx context.Context, job Job) (bool, error) {
	args, err := s.expandArguments(job)
	if err != nil {
		return false, err
	}
	ctx, cancel := context.WithTimeout(ctx, s.Timeout.Duration)
	defer cancel()
	output := subprocess.PrefixBuffer{MaxBytes: maxOutput}
	cmd := subprocess.NewCommand(ctx, s.Command[0], args...)
	cmd.Env = append(cmd.Env, "MONITORD_JOB="+job.Name)
	cmd.Stdout = &output
	err = cmd.Run()
	switch {
	case ctx.Err() != nil:
		return false, fmt.Errorf("%s timed out after %s", s.Command[0], s.Timeout)
	case err == nil:
		return regexp.Match(s.Running, output.Bytes)
	case cmd.ProcessState.ExitCode() == 1:
		return false, nil
	default:
		return false, fmt.Errorf("%s: %w", s.Command[0], err)
	}
}

// expandArguments replaces the placeholders. Any user who can create a directory chooses a job's
// name and id, so an argument that would then start with "-" is rejected.
func (s Settings) expandArguments(job Job) ([]string, error) {
	replacer := strings.NewReplacer("{job}", job.Name, "{id}", job.ID)
	args := make([]string, 0, len(s.Command))
	for _, template := range s.Command[1:] {
		if job.ID == "" && strings.Contains(template, "{id}") {
			return nil, errors.New("the job has no scheduler id for {id}; name its log slurm-ID.out, or set path_patterns")
		}
		arg := replacer.Replace(template)
		if strings.HasPrefix(arg, "-") && !strings.HasPrefix(template, "-") {
			return nil, fmt.Errorf("the argument %q would be read as an option", arg)
		}
		args = append(args, arg)
	}
	return args, nil
}
