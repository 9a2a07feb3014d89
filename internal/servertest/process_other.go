//go:build !linux

package servertest

import "os/exec"

func setParentDeathSignal(*exec.Cmd) {}
