package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"

	"monitord/internal/probe"
)

const (
	// installTimeout bounds the delay of a job whose directory does not respond.
	installTimeout = 10 * time.Second
	// The exit codes of a shell for a command that it cannot run.
	exitNotExecutable = 126
	exitNotFound      = 127
)

type execCommand struct {
	Dir       string   `local:"" required:"" placeholder:"DIR" help:"The job's directory. The probe and its output go in DIR/monitord-probe."`
	NoWindows bool     `local:"" help:"Never run torch.profiler in the job."`
	PrintEnv  bool     `local:"" help:"Print the environment variables that enable the probe, as shell commands, and run nothing."`
	Command   []string `arg:"" optional:"" passthrough:"partial" help:"The command that starts the job."`
}

func (*execCommand) Help() string {
	return `Examples:

    monitord exec --dir /data/runs/llama -- torchrun --nproc-per-node 8 train.py
    monitord exec --dir /data/runs/llama -- srun python train.py
    monitord exec --dir /data/runs/llama --print-env > probe.env`
}

// Run replaces this process with the command, so that signals, streams and the exit status are its own.
func (c *execCommand) Run() error {
	arguments := c.Command
	if len(arguments) > 0 && arguments[0] == "--" {
		arguments = arguments[1:]
	}
	switch {
	case c.Dir == "":
		return newUsageError(errors.New("--dir is empty; name the job's directory"))
	case c.PrintEnv && len(arguments) > 0:
		return newUsageError(errors.New("--print-env takes no command"))
	case c.PrintEnv:
		return c.printEnvironment()
	case len(arguments) == 0:
		return newUsageError(errors.New("name the command to run, after --"))
	}
	path, err := exec.LookPath(arguments[0])
	if err != nil && !errors.Is(err, exec.ErrDot) {
		return newCommandError(err)
	}
	variables, err := c.installProbe(os.Getenv("PYTHONPATH"))
	if err != nil {
		fmt.Fprintf(os.Stderr, "monitord: the job runs without the probe: %v\n", err)
	}
	for _, variable := range variables {
		name, value, _ := strings.Cut(variable, "=")
		if err := os.Setenv(name, value); err != nil {
			return err
		}
	}
	err = syscall.Exec(path, arguments, os.Environ()) //nolint:gosec // running the user's command is the purpose
	if errors.Is(err, syscall.ENOEXEC) {              // a script without #!, which execvp passes to the shell
		err = syscall.Exec("/bin/sh", append([]string{"sh", path}, arguments[1:]...), os.Environ()) //nolint:gosec // as above
	}
	return newCommandError(fmt.Errorf("run %s: %w", path, err))
}

func newCommandError(err error) error {
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		return exitError{err, exitNotFound}
	}
	return exitError{err, exitNotExecutable}
}

func (c *execCommand) installProbe(pythonPath string) ([]string, error) {
	type result struct {
		variables []string
		err       error
	}
	done := make(chan result, 1)
	// After a timeout the process execs or exits, which ends this goroutine.
	go func() {
		variables, err := probe.Install(c.Dir, probe.Options{DisableWindows: c.NoWindows, PythonPath: pythonPath})
		done <- result{variables, err}
	}()
	select {
	case r := <-done:
		return r.variables, r.err
	case <-time.After(installTimeout):
		return nil, fmt.Errorf("%s did not respond within %v", c.Dir, installTimeout)
	}
}

// printEnvironment prints commands that keep the PYTHONPATH of the shell that runs them.
func (c *execCommand) printEnvironment() error {
	variables, err := c.installProbe("")
	for _, variable := range variables {
		name, value, _ := strings.Cut(variable, "=")
		value = "'" + strings.ReplaceAll(value, "'", `'\''`) + "'"
		if name == "PYTHONPATH" {
			value += `"${PYTHONPATH:+:$PYTHONPATH}"`
		}
		fmt.Printf("export %s=%s\n", name, value)
	}
	return err
}
