package daemon

import (
	"os"

	"golang.org/x/sys/unix"
)

// getExecutablePath refers to the running binary, even after an upgrade has replaced its file.
func getExecutablePath() string { return "/proc/self/exe" }

// lowerPriority sets nice 19 and the idle I/O class, as far as the sandbox allows. Both are per-thread
// attributes, so they are set through a new process group.
func lowerPriority() {
	const ioprioWhoGroup, ioprioIdle = 2, 3 << 13
	_ = unix.Setpgid(0, 0)
	_ = unix.Setpriority(unix.PRIO_PGRP, os.Getpid(), 19)
	_, _, _ = unix.Syscall(unix.SYS_IOPRIO_SET, ioprioWhoGroup, uintptr(os.Getpid()), ioprioIdle)
}
