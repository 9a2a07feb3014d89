package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"monitord/internal/influxtest"
	"monitord/internal/servertest"
)

// daemon is a running monitord with its own InfluxDB.
type daemon struct {
	process *servertest.Process
	influx  *influxtest.Server
	url     string
}

// startDaemon runs monitord with args, and returns once it serves its report.
func (t *trial) startDaemon(args ...string) (*daemon, error) {
	addr, err := servertest.FreeAddr()
	if err = errors.Join(err, os.MkdirAll(t.joinPath("influx"), 0o750), os.MkdirAll(t.joinPath("input"), 0o750)); err != nil {
		return nil, err
	}
	d := &daemon{url: "http://" + addr}
	if d.influx, err = influxtest.Launch(t.joinPath("influx"), influxtest.Options{}); err != nil {
		return nil, err
	}
	args = append(args, "--state-dir", t.joinPath("state"), "--listen", addr, "--influx-url", d.influx.URL, "--influx-bucket", influxtest.Bucket)
	isReady := func() bool {
		_, err := d.fetchPath("/api/v1/report")
		return err == nil
	}
	if d.process, err = servertest.Start(t.joinPath("monitord.log"), isReady, t.binary, args...); err != nil {
		d.influx.Stop()
		return nil, err
	}
	return d, nil
}

func (d *daemon) stop() {
	d.process.Kill()
	d.influx.Stop()
}

func (d *daemon) fetchPath(path string) ([]byte, error) {
	client := http.Client{Timeout: time.Minute}
	response, err := client.Get(d.url + path)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("GET %s: %s", path, response.Status)
	}
	return io.ReadAll(response.Body)
}

// measureDuring returns the daemon's CPU time while work runs, and its peak memory so far.
func (d *daemon) measureDuring(work func() error) (usage, error) {
	clock := int32(^d.process.PID()<<3 | 2) // the encoding of clock_getcpuclockid
	var before, after unix.Timespec
	startTime := time.Now()
	if err := errors.Join(unix.ClockGettime(clock, &before), work(), unix.ClockGettime(clock, &after)); err != nil {
		return usage{}, err
	}
	u := usage{wall: time.Since(startTime), cpu: time.Duration(after.Nano() - before.Nano())}
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", d.process.PID()))
	if err != nil {
		return usage{}, err
	}
	for key, size := range map[string]*int64{"VmHWM:": &u.peakBytes, "RssFile:": &u.mappedBytes} {
		_, kibibytes, _ := bytes.Cut(status, []byte(key))
		if _, err := fmt.Sscan(string(kibibytes), size); err != nil {
			return usage{}, err
		}
		*size <<= 10
	}
	return u, nil
}

func (t *trial) sleep(d time.Duration) error {
	select {
	case <-t.ctx.Done():
		return t.ctx.Err()
	case <-time.After(d):
		return nil
	}
}

// waitUntil calls isDone at each interval until it returns true or an error, or timeout elapses.
func (t *trial) waitUntil(description string, timeout, interval time.Duration, isDone func() (bool, error)) error {
	for deadline := time.Now().Add(timeout); time.Now().Before(deadline); {
		if ok, err := isDone(); ok || err != nil {
			return err
		}
		if err := t.sleep(interval); err != nil {
			return err
		}
	}
	return fmt.Errorf("timed out after %v waiting for %s", timeout, description)
}
