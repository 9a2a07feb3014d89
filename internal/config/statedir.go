package config

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// The default names differ, so that a node and a hub can share a machine.
const (
	daemonStateName = "monitord"
	hubStateName    = "monitord-hub"
	systemStateRoot = "/var/lib"
)

// ResolveStateDir returns the state directory of `run`, or of `hub` if hub is set. It is never inside
// a watched directory.
func (c *Config) ResolveStateDir(hub bool) (string, error) {
	name := daemonStateName
	if hub {
		name = hubStateName
	}
	candidates := c.listStateDirs(name)
	for _, dir := range candidates {
		if hub || c.findWatchedParent(dir) == "" {
			return dir, nil
		}
	}
	return "", fmt.Errorf("the state directory %s is inside the watched directory %s; choose another with --state-dir",
		candidates[0], c.findWatchedParent(candidates[0]))
}

// CandidateStateDirs lists the directories in which a running daemon or hub may keep its state.
func (c *Config) CandidateStateDirs() []string {
	if c.StateDir != "" {
		return []string{c.StateDir}
	}
	var dirs []string
	for _, name := range []string{daemonStateName, hubStateName} {
		dirs = append(append(dirs, c.listStateDirs(name)...), filepath.Join(systemStateRoot, name))
	}
	return dirs
}

func (c *Config) listStateDirs(name string) []string {
	fromSystemd, _, _ := strings.Cut(os.Getenv("STATE_DIRECTORY"), ":")
	if chosen := cmp.Or(c.StateDir, fromSystemd); chosen != "" {
		return []string{chosen}
	}
	var dirs []string
	if base := os.Getenv("XDG_STATE_HOME"); filepath.IsAbs(base) {
		dirs = append(dirs, filepath.Join(base, name))
	}
	if os.Geteuid() == 0 {
		dirs = append(dirs, filepath.Join(systemStateRoot, name))
	}
	if home, err := os.UserHomeDir(); err == nil {
		dirs = append(dirs, filepath.Join(home, ".local", "state", name))
	}
	// The fallback is for users who watch their home directory. Another user could have created it.
	fallback := filepath.Join("/var/tmp", name+"-"+strconv.Itoa(os.Geteuid()))
	if len(dirs) == 0 || isOwnedOrAbsent(fallback) {
		dirs = append(dirs, fallback)
	}
	return dirs
}

func isOwnedOrAbsent(path string) bool {
	info, err := os.Lstat(path)
	if err != nil {
		return true
	}
	owner, ok := info.Sys().(*syscall.Stat_t)
	return ok && info.IsDir() && int(owner.Uid) == os.Geteuid()
}

// findWatchedParent returns the watched directory that contains path, or "".
func (c *Config) findWatchedParent(path string) string {
	for _, dir := range c.Dirs {
		relative, err := filepath.Rel(resolvePathWithTimeout(dir), resolvePath(path))
		if err == nil && filepath.IsLocal(relative) {
			return dir
		}
	}
	return ""
}

// resolvePathWithTimeout returns the unresolved path if the mount does not respond. Its goroutine then
// stays blocked.
func resolvePathWithTimeout(path string) string {
	resolved := make(chan string, 1)
	go func() { resolved <- resolvePath(path) }()
	select {
	case path = <-resolved:
	case <-time.After(time.Second):
		path, _ = filepath.Abs(path)
	}
	return path
}

// resolvePath resolves the links in the part of path that exists.
func resolvePath(path string) string {
	if absolute, err := filepath.Abs(path); err == nil {
		path = absolute
	}
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		return resolved
	}
	if parent := filepath.Dir(path); parent != path {
		return filepath.Join(resolvePath(parent), filepath.Base(path))
	}
	return path
}
