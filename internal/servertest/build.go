package servertest

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
)

// Version is the version of a binary from Build.
const Version = "1.2.3-test"

// Build compiles this checkout's monitord into dir, and returns its path.
func Build(ctx context.Context, dir string, flags ...string) (string, error) {
	binary := filepath.Join(dir, "monitord")
	// Profile-guided optimization would recompile every dependency. A later flag can enable it.
	arguments := []string{"build", "-pgo=off", "-buildvcs=false", "-ldflags", "-w -X main.version=" + Version, "-o", binary}
	cmd := exec.CommandContext(ctx, "go", slices.Concat(arguments, flags, []string{"monitord/cmd/monitord"})...)
	out, err := cmd.CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("build monitord: %w\n%s", err, out)
	}
	return binary, nil
}

// Main is the TestMain of a package whose tests share one binary.
func Main(m *testing.M, binary *string) {
	dir, err := os.MkdirTemp("", "monitord")
	if err != nil {
		panic(err)
	}
	defer os.RemoveAll(dir)
	if err := os.Chmod(dir, 0o755); err != nil { //nolint:gosec // Tests run the binary as a second user.
		panic(err)
	}
	if *binary, err = Build(context.Background(), dir); err != nil {
		panic(err)
	}
	m.Run()
}
