package main

import (
	"syscall"
	"time"
)

// increaseTimerSlack lets the kernel delay timers by up to 4 ms. Otherwise the runtime's monitor
// thread wakes every 20 µs during reads, on the job's cores.
func increaseTimerSlack() {
	// This is an optimization. It fails in a build with cgo.
	_, _, _ = syscall.AllThreadsSyscall(syscall.SYS_PRCTL, syscall.PR_SET_TIMERSLACK, uintptr(4*time.Millisecond), 0)
}
