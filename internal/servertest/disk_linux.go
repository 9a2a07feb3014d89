package servertest

import (
	"testing"

	"golang.org/x/sys/unix"
)

// MountSmallDisk returns a directory on a file system of 4 MiB. It skips the test for a
// user who may not mount one.
func MountSmallDisk(tb testing.TB) string {
	tb.Helper()
	dir := tb.TempDir()
	if err := unix.Mount("tmpfs", dir, "tmpfs", 0, "size=4m"); err != nil {
		tb.Skipf("cannot mount a small file system: %v", err)
	}
	tb.Cleanup(func() {
		if err := unix.Unmount(dir, unix.MNT_DETACH); err != nil {
			tb.Error(err)
		}
	})
	return dir
}
