// Package subprocess prepares the programs that the user configures.
package subprocess

import (
	"context"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"time"
)

// NewCommand returns a command whose whole process group is killed when ctx ends. Its
// environment is the daemon's, without the tokens and the notification socket.
func NewCommand(ctx context.Context, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Env = slices.DeleteFunc(os.Environ(), func(variable string) bool {
		name, _, _ := strings.Cut(variable, "=")
		return strings.HasSuffix(name, "_TOKEN") || name == "NOTIFY_SOCKET" || name == "CREDENTIALS_DIRECTORY"
	})
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	cmd.WaitDelay = time.Second
	return cmd
}

// PrefixBuffer keeps the first MaxBytes bytes that are written to it, and discards the rest.
type PrefixBuffer struct {
	MaxBytes int
	Bytes    []byte
}

func (b *PrefixBuffer) Write(p []byte) (int, error) {
	b.Bytes = append(b.Bytes, p[:min(len(p), b.MaxBytes-len(b.Bytes))]...)
	return len(p), nil
}
