package sim

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"monitord/internal/profile"
)

// Writer writes a job's files, in its Feed's real format, step by step.
type Writer struct {
	// Append adds data, which it must not retain, to the end of a file. Replace it
	// to split the output differently or to keep it in memory. Only the streaming
	// formats use it.
	Append func(path string, data []byte) error

	dir     string
	run     *Run
	outputs []output
	err     error
}

// output is one process's files.
type output interface {
	// add writes records, which it must not retain.
	add(records []profile.Record)
	// endStep follows the records of each step; last is set if no more come.
	endStep(last bool)
}

// NewWriter returns a Writer of the job's files under dir, which it creates.
// It holds no file open between steps, and so needs no closing.
func (j Job) NewWriter(dir string) *Writer {
	w := &Writer{Append: AppendFile, dir: dir}
	w.run = j.Run(func(s *profile.Stream) {
		out, err := w.newOutput(&w.run.recorders[s.Origin.Rank])
		if w.recordError(err); err == nil {
			w.outputs = append(w.outputs, out)
			s.Drain = out.add
		}
	})
	return w
}

func (w *Writer) newOutput(r *recorder) (output, error) {
	p := process{Writer: w, recorder: r, job: &w.run.job, directory: w.dir}
	if p.job.Recording.PerHost {
		p.directory = filepath.Join(w.dir, r.stream.Origin.Host)
	}
	switch p.job.Feed {
	case profile.MsMonitor:
		return &msMonitorOutput{process: p}, nil
	case profile.Inspector:
		return newInspectorOutput(p), nil
	case profile.TrainingLog:
		return &logOutput{lineFile{process: p, path: filepath.Join(p.directory, "train.log")}}, nil
	case profile.Kineto:
		return &windowed{process: p, begin: beginTrace}, nil
	case profile.Ascend:
		return &windowed{process: p, begin: beginDatabase}, nil
	default:
		return nil, fmt.Errorf("the %s feed cannot be simulated", p.job.Feed)
	}
}

// Next writes one more step. It returns false once the job is over or a write
// has failed; see Err.
func (w *Writer) Next() bool {
	if w.err != nil || !w.run.Next() {
		return false
	}
	last := w.run.isDone || w.run.simulator == nil
	for _, out := range w.outputs {
		out.endStep(last)
	}
	if last {
		w.outputs = nil
	}
	return w.err == nil
}

// Err returns the first error.
func (w *Writer) Err() error { return w.err }

// Step is the number of the step that Next last wrote.
func (w *Writer) Step() int { return w.run.Step() }

// Now is the simulated time at which that step ended.
func (w *Writer) Now() time.Time { return w.run.Now() }

func (w *Writer) recordError(err error) {
	if w.err == nil {
		w.err = err
	}
}

// Write writes all of the job's files under dir at once.
func (j Job) Write(dir string) error {
	w := j.NewWriter(dir)
	for more := true; more; {
		more = w.Next()
	}
	return w.Err()
}

// Play writes the job's files under dir in real time, until the job ends or ctx is done.
func (j Job) Play(ctx context.Context, dir string) error {
	began := time.Now()
	if j.Start.IsZero() {
		j.Start = began
	}
	w := j.NewWriter(dir)
	for w.Next() {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(w.Now().Sub(j.Start) - time.Since(began)):
		}
	}
	return w.Err()
}

// AppendFile adds data to a file, creating it and its directories as needed.
func AppendFile(path string, data []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o750); err != nil {
		return err
	}
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o640)
	if err != nil {
		return err
	}
	_, err = f.Write(data)
	return errors.Join(err, f.Close())
}
