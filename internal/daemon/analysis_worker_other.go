//go:build !linux

package daemon

import (
	"os"

	"golang.org/x/sys/unix"
)

func getExecutablePath() string {
	path, _ := os.Executable() // Starting it reports the failure.
	return path
}

func lowerPriority() { _ = unix.Setpriority(unix.PRIO_PROCESS, 0, 19) }
