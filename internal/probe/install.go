// Package probe holds the Python probe that `monitord exec` injects into a job, installs it in the
// job's directory, and sends it requests. Package probefeed decodes what it writes.
package probe

import (
	"crypto/sha256"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"monitord/internal/profile/signature"
)

//go:embed python/sitecustomize.py python/monitord_probe/*.py
var sources embed.FS

// Subdirectory is the directory, within a job's, that holds the probe and its output.
const Subdirectory = "monitord-probe"

// Options configures the probe.
type Options struct {
	// DisableWindows turns profiler windows off.
	DisableWindows bool
	// PythonPath is the job's own PYTHONPATH, which follows the probe's entry.
	PythonPath string
}

// Install writes the probe under jobDirectory, which it creates if necessary, and returns the
// environment variables that enable it, as NAME=value. The probe is installed there because that
// directory is the one that all of the job's nodes and containers can read.
func Install(jobDirectory string, options Options) ([]string, error) {
	directory, err := filepath.Abs(filepath.Join(jobDirectory, Subdirectory))
	if err != nil {
		return nil, err
	}
	if strings.ContainsRune(directory, os.PathListSeparator) {
		return nil, fmt.Errorf("%s contains %q, which PYTHONPATH cannot hold", jobDirectory, os.PathListSeparator)
	}
	modulePath := filepath.Join(directory, "python-"+hashSources())
	if err := extractSources(modulePath); err != nil {
		return nil, err
	}
	if options.PythonPath != "" {
		modulePath += string(os.PathListSeparator) + options.PythonPath
	}
	variables := []string{"MONITORD_PROBE_DIR=" + directory, "PYTHONPATH=" + modulePath}
	if options.DisableWindows {
		variables = append(variables, "MONITORD_PROBE_WINDOWS=0")
	}
	return variables, nil
}

// hashSources names this build's probe, so that an upgrade never changes the files of a running job.
func hashSources() string {
	hash := sha256.New()
	// Reading an embedded file system cannot fail.
	_ = fs.WalkDir(sources, ".", func(path string, _ fs.DirEntry, _ error) error {
		content, _ := sources.ReadFile(path)
		_, _ = fmt.Fprintf(hash, "%s %d\n%s", path, len(content), content)
		return nil
	})
	_, _ = hash.Write(listErrorPhrases())
	return fmt.Sprintf("%x", hash.Sum(nil)[:6])
}

// extractSources creates target atomically, since every node of a job may do so at once.
func extractSources(target string) error {
	if _, err := os.Stat(target); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(target), 0o777); err != nil { //nolint:gosec // the job's umask applies
		return err
	}
	staging, err := os.MkdirTemp(filepath.Dir(target), ".staging-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(staging) }()
	if err := os.CopyFS(staging, sources); err != nil {
		return err
	}
	phrasesPath := filepath.Join(staging, "python", "monitord_probe", "phrases.txt")
	if err := os.WriteFile(phrasesPath, listErrorPhrases(), 0o666); err != nil { //nolint:gosec // the job's umask applies
		return err
	}
	if err := os.Rename(filepath.Join(staging, "python"), target); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

// listErrorPhrases returns one phrase per line. An exit record holds those that its exception's
// message contains, so that the exception can be classified without storing the message.
func listErrorPhrases() []byte {
	var lines []byte
	for _, entry := range signature.Builtin {
		for _, phrase := range entry.Phrases {
			lines = fmt.Appendln(lines, phrase)
		}
	}
	return lines
}
