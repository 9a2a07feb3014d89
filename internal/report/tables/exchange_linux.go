package tables

import "golang.org/x/sys/unix"

// exchange swaps two paths atomically, if both exist and the file system supports it.
func exchange(a, b string) bool {
	return unix.Renameat2(unix.AT_FDCWD, a, unix.AT_FDCWD, b, unix.RENAME_EXCHANGE) == nil
}
