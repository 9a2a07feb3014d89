package realjob

import (
	"context"
	"embed"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
)

//go:embed python/*.py
var sources embed.FS

// labelSuffix follows a job's name in the name of its label file, which is beside its directory.
const labelSuffix = ".label"

// WriteScript writes the job's source under directory, and returns the path of its main script.
// That takes a Spec's Encode result as its only argument, under python or torchrun.
func WriteScript(directory string) (string, error) {
	return filepath.Join(directory, "python", "job.py"), os.CopyFS(directory, sources)
}

// Encode returns the spec as one line of JSON.
func (s *Spec) Encode() string {
	encoded, _ := json.Marshal(s) // numbers and strings always encode
	return string(encoded)
}

// Record runs the jobs, at most parallelism at a time, from one Python process. Each job that
// succeeds leaves its output and its label under directory. The jobs' stderr goes to log.
func Record(ctx context.Context, specs []Spec, directory string, parallelism int, log io.Writer) error {
	scriptDirectory, err := os.MkdirTemp("", "realjob-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(scriptDirectory) }()
	script, err := WriteScript(scriptDirectory)
	if err != nil {
		return err
	}
	server := exec.CommandContext(ctx, FindPython(), script, "--serve")
	server.Stderr = log
	requests, stdinErr := server.StdinPipe()
	responses, stdoutErr := server.StdoutPipe()
	if err := errors.Join(stdinErr, stdoutErr); err != nil {
		return err
	}
	if err := server.Start(); err != nil {
		return fmt.Errorf("start Python: %w", err)
	}
	err = dispatch(specs, directory, parallelism, requests, json.NewDecoder(responses))
	return errors.Join(err, requests.Close(), server.Wait())
}

// FindPython returns the interpreter that is installed with torchrun, which has PyTorch.
func FindPython() string {
	torchrun, _ := exec.LookPath("torchrun")
	return filepath.Join(filepath.Dir(torchrun), "python3")
}

func dispatch(specs []Spec, directory string, parallelism int, requests io.Writer, responses *json.Decoder) error {
	var failures []error
	running := make(map[string]Spec)
	for len(specs)+len(running) > 0 {
		if len(specs) > 0 && len(running) < parallelism {
			spec := specs[0]
			spec.Directory = filepath.Join(directory, spec.Name)
			if _, err := fmt.Fprintln(requests, spec.Encode()); err != nil {
				return fmt.Errorf("submit job %s: %w", spec.Name, err)
			}
			running[spec.Name], specs = spec, specs[1:]
			continue
		}
		var response struct {
			Name      string
			Succeeded bool
		}
		if err := responses.Decode(&response); err != nil {
			return fmt.Errorf("read a job's exit status: %w", err)
		}
		spec := running[response.Name]
		delete(running, response.Name)
		if !response.Succeeded {
			failures = append(failures, fmt.Errorf("job %s failed", spec.Name))
		} else if err := os.WriteFile(spec.Directory+labelSuffix, []byte(spec.Encode()+"\n"), 0o600); err != nil {
			return err
		}
	}
	return errors.Join(failures...)
}

// ReadLabels returns the jobs that are recorded under directory, sorted by name.
func ReadLabels(directory string) ([]Spec, error) {
	entries, err := os.ReadDir(directory)
	if err != nil {
		return nil, err
	}
	entries = slices.DeleteFunc(entries, func(e os.DirEntry) bool { return filepath.Ext(e.Name()) != labelSuffix })
	specs := make([]Spec, len(entries))
	for i, entry := range entries {
		path := filepath.Join(directory, entry.Name())
		encoded, err := os.ReadFile(path)
		if err != nil {
			return nil, err
		}
		if err := json.Unmarshal(encoded, &specs[i]); err != nil {
			return nil, fmt.Errorf("label %s: %w", path, err)
		}
		specs[i].Directory = filepath.Join(directory, specs[i].Name)
	}
	return specs, nil
}
