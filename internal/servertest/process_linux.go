package servertest

import (
	"os/exec"
	"syscall"
)

// setParentDeathSignal kills the server if the test panics or times out.
func setParentDeathSignal(cmd *exec.Cmd) {
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
}
