package influxtest

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// buildInfluxd returns the path of influxd, which the module in ./influxd pins and
// the go command keeps in its build cache. The first build takes a minute.
var buildInfluxd = sync.OnceValues(func() (string, error) {
	module, err := findToolModule()
	if err != nil {
		return "", err
	}
	// Test packages run concurrently: one builds, and the others use the cache.
	lock, err := os.Open(filepath.Clean(module))
	if err != nil {
		return "", err
	}
	defer lock.Close()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		return "", fmt.Errorf("lock %s: %w", module, err)
	}

	var stderr strings.Builder
	cmd := exec.CommandContext(context.Background(), "go", "tool", "-n", "influxd")
	cmd.Dir, cmd.Stderr = module, &stderr
	// -trimpath lets all checkouts share one build.
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "GOWORK=off", "GOFLAGS=-trimpath")
	path, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("build influxd: %w\n%s", err, &stderr)
	}
	return strings.TrimSpace(string(path)), nil
})

func findToolModule() (string, error) {
	if _, file, _, _ := runtime.Caller(0); filepath.IsAbs(file) {
		return filepath.Join(filepath.Dir(file), "influxd"), nil
	}
	cmd := exec.CommandContext(context.Background(), "go", "list", "-f", "{{.Dir}}", "monitord/internal/influxtest")
	dir, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("find the module that pins influxd; run this inside the checkout: %w", err)
	}
	return filepath.Join(strings.TrimSpace(string(dir)), "influxd"), nil
}
