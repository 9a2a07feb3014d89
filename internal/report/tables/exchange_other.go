//go:build !linux

package tables

func exchange(_, _ string) bool { return false }
