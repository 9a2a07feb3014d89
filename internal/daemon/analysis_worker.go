package daemon

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/pelletier/go-toml/v2"
	"golang.org/x/sys/unix"

	"monitord/internal/alert"
	"monitord/internal/codec"
	"monitord/internal/config"
	"monitord/internal/ingest"
	"monitord/internal/model"
	"monitord/internal/profile/trainlog"
	"monitord/internal/rootcause"
)

// AnalysisWorkerCommand is the subcommand that the daemon runs. It must call RunAnalysisWorker.
const AnalysisWorkerCommand = "second-look"

const (
	maxAnalysisBytes = 4 << 30
	// The worker uses at most 1/analysisCPUDivisor of a core. A low priority alone
	// has no effect on a job in another control group.
	analysisCPUDivisor = 5
)

// analysisRequest is the input of a root cause analysis. That runs in a subprocess, because
// a low-priority thread in the daemon would delay every garbage collection, and so the alerts.
type analysisRequest struct {
	Dirs       []string       `cbor:"Dirs"`
	Host       string         `cbor:"Host"`
	StateDir   string         `cbor:"StateDir"`
	Tables     analysisTables `cbor:"Tables"`
	Sources    []model.Source `cbor:"Sources"`
	FaultyRank int            `cbor:"FaultyRank"`
	Step       int64          `cbor:"Step"`
	Bound      alert.Bound    `cbor:"Bound"`
	Cause      string         `cbor:"Cause"`
	// Since is earlier than the start of the step.
	Since time.Time `cbor:"Since"`
}

// analysisTables holds configuration tables. They have TOML keys only, and so are sent as TOML.
type analysisTables struct {
	Watch   ingest.Settings
	Logs    trainlog.Settings
	Explain rootcause.Settings
}

// tomlTables has no methods, which prevents recursion.
type tomlTables analysisTables

func (t analysisTables) MarshalBinary() ([]byte, error) { return toml.Marshal(tomlTables(t)) }

func (t *analysisTables) UnmarshalBinary(text []byte) error {
	return toml.Unmarshal(text, (*tomlTables)(t))
}

type analysisResponse struct {
	Text    string `cbor:"Text"`
	Failure string `cbor:"Failure"`
}

func (r *analysisRequest) runInSubprocess(ctx context.Context) (string, error) {
	input, err := codec.Marshal(r)
	if err != nil {
		return "", err
	}
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, getExecutablePath(), AnalysisWorkerCommand)
	cmd.Args[0] = os.Args[0]
	cmd.Env = append(os.Environ(), "GOMAXPROCS=1")
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	stdin, err := cmd.StdinPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return "", err
	}
	_, _ = stdin.Write(input) // If this fails, Wait reports the cause.
	if err := cmd.Wait(); ctx.Err() != nil {
		return "", errors.New("the daemon was stopped")
	} else if err != nil {
		reason, _, _ := strings.Cut(stderr.String(), "\n")
		return "", fmt.Errorf("the analysis process failed with %w %s", err, reason)
	}
	var response analysisResponse
	if err := codec.Decode(&stdout, &response); err != nil || response.Failure == "" {
		return response.Text, err
	}
	return "", errors.New(response.Failure)
}

// RunAnalysisWorker lowers the priority of this process, reads a request from in, and writes the
// response to out. It cancels the analysis when in is closed, as happens if the daemon dies.
func RunAnalysisWorker(ctx context.Context, in io.Reader, out io.Writer) error {
	lowerPriority()
	var r analysisRequest
	if err := codec.Decode(in, &r); err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() { // This goroutine ends with the process.
		_, _ = io.Copy(io.Discard, in)
		cancel()
	}()
	text, err := r.analyze(ctx)
	response := analysisResponse{Text: text}
	if err != nil {
		response.Failure = err.Error()
	}
	output, err := codec.Marshal(response)
	if err == nil {
		_, err = out.Write(output)
	}
	return err
}

func (r *analysisRequest) analyze(ctx context.Context) (string, error) {
	c := &config.Config{Dirs: r.Dirs, Host: r.Host, Watch: r.Tables.Watch, Logs: r.Tables.Logs}
	options, err := buildIngestOptions(c, r.StateDir)
	if err != nil {
		return "", err
	}
	options.Since = r.Since
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	startTime, startCPUTime := time.Now(), getCPUTime()
	options.Progress = func(_, total int64) {
		if total > maxAnalysisBytes {
			cancel(fmt.Errorf("the input exceeds %d GiB; run monitord analyze --output DIR --step-id %d",
				maxAnalysisBytes>>30, r.Step))
		}
		select {
		case <-time.After(analysisCPUDivisor*(getCPUTime()-startCPUTime) - time.Since(startTime)):
		case <-ctx.Done():
		}
	}
	text, err := rootcause.ExplainVerdict(ctx, r.Tables.Explain, options, r.Sources,
		rootcause.Verdict{Rank: r.FaultyRank, Step: r.Step, Bound: r.Bound, Cause: r.Cause})
	return text, cmp.Or(context.Cause(ctx), err)
}

func getCPUTime() time.Duration {
	var usage unix.Rusage
	_ = unix.Getrusage(unix.RUSAGE_SELF, &usage) // It cannot fail.
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
