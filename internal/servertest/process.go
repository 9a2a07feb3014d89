// Package servertest holds what tests need to run a real server on loopback.
package servertest

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"sync"
	"time"
)

// reserved keeps the sockets that FreeAddr has bound from being collected.
var reserved sync.Map

// FreeAddr returns a loopback address that stays free for a server, even across its restarts. The port
// is below the ephemeral range, and a UDP socket with the same number reserves it against other test
// processes.
func FreeAddr() (addr string, err error) {
	for range 100 {
		addr = fmt.Sprint("127.0.0.1:", 20000+rand.IntN(12000))
		var reservation net.PacketConn
		if reservation, err = new(net.ListenConfig).ListenPacket(context.Background(), "udp", addr); err != nil {
			continue
		}
		reserved.Store(addr, reservation)
		var l net.Listener
		if l, err = new(net.ListenConfig).Listen(context.Background(), "tcp", addr); err == nil {
			return addr, l.Close()
		}
	}
	return "", err
}

// Process is a running server.
type Process struct {
	cmd    *exec.Cmd
	exited chan struct{}
}

// Start runs a program with its output in the file log, and returns once ready
// reports true.
func Start(log string, ready func() bool, program string, args ...string) (*Process, error) {
	out, err := os.Create(log)
	if err != nil {
		return nil, err
	}
	defer out.Close()
	p := &Process{exited: make(chan struct{})}
	p.cmd = exec.CommandContext(context.Background(), program, args...)
	p.cmd.Stdout, p.cmd.Stderr = out, out
	p.cmd.Env = []string{} // servers take settings from the environment
	setParentDeathSignal(p.cmd)
	if err := p.cmd.Start(); err != nil {
		return nil, err
	}
	go func() {
		_ = p.cmd.Wait()
		close(p.exited)
	}()

	timeout := time.After(time.Minute)
	for !ready() {
		select {
		case <-time.After(10 * time.Millisecond):
			continue
		case <-p.exited:
			err = errors.New("exited")
		case <-timeout:
			err = errors.New("is not ready after a minute")
		}
		p.Kill()
		output, _ := os.ReadFile(log)
		return nil, fmt.Errorf("%s %w:\n%s", program, err, output)
	}
	return p, nil
}

// Kill sends SIGKILL, and waits for the process.
func (p *Process) Kill() {
	_ = p.cmd.Process.Kill()
	<-p.exited
}

// PID is the server's process id.
func (p *Process) PID() int { return p.cmd.Process.Pid }
