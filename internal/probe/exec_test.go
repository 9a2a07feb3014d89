package probe_test

import (
	"bufio"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestExec_PassesStreamsArgumentsAndExitCode(t *testing.T) {
	t.Parallel()
	command := newExecCommand(t, t.TempDir(), "sh", "-c", `cat; echo "$@" >&2; exit 42`, "sh", "--dir", "--help", "--", "a b")
	command.Stdin = strings.NewReader("input")
	assert.Equal(t, commandResult{"input", "--dir --help -- a b\n", 42}, runCommand(t, command))
}

func TestExec_BecomesTheCommand(t *testing.T) {
	t.Parallel()
	command := newExecCommand(t, t.TempDir(), "sh", "-c", "echo $$; exec sleep 600")
	stdout, err := command.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, command.Start())
	pid, err := bufio.NewReader(stdout).ReadString('\n')
	require.NoError(t, err)
	assert.Equal(t, strconv.Itoa(command.Process.Pid)+"\n", pid)
	require.NoError(t, command.Process.Signal(syscall.SIGUSR1))
	require.EqualError(t, command.Wait(), "signal: user defined signal 1")
}

func TestExec_KeepsIgnoredSignalsIgnored(t *testing.T) {
	t.Parallel()
	script := `trap "" INT HUP; exec "$0" exec --dir "$1" -- sh -c 'kill -INT $$; kill -HUP $$; echo alive'`
	assert.Equal(t, "alive\n", mustSucceed(t, exec.CommandContext(t.Context(), "sh", "-c", script, monitord, t.TempDir())).stdout)
}

func TestExec_ReportsCommandErrorsLikeAShell(t *testing.T) {
	t.Parallel()
	directory := t.TempDir()
	writeFile(t, filepath.Join(directory, "data"), "")
	assert.Equal(t, 127, runCommand(t, newExecCommand(t, directory, filepath.Join(directory, "absent"))).exitCode)
	assert.Equal(t, 126, runCommand(t, newExecCommand(t, directory, filepath.Join(directory, "data"))).exitCode)
	assert.Equal(t, 2, runCommand(t, newExecCommand(t, directory)).exitCode)
}

func TestExec_RunsTheJobIfTheDirectoryCannotBeCreated(t *testing.T) {
	t.Parallel()
	file := filepath.Join(t.TempDir(), "file")
	writeFile(t, file, "")
	result := mustSucceed(t, newExecCommand(t, filepath.Join(file, "job"), "echo", "trained"))
	assert.Equal(t, "trained\n", result.stdout)
	assert.Regexp(t, `^monitord: the job runs without the probe: .*not a directory\n$`, result.stderr)
}

func TestExec_ChainsToAnExistingSitecustomize(t *testing.T) {
	t.Parallel()
	site, directory := t.TempDir(), t.TempDir()
	writeFile(t, filepath.Join(site, "sitecustomize.py"), "print('customized')\nVALUE = 7\n")
	script := "import sitecustomize, sys; print(sitecustomize.VALUE, 'torch' in sys.modules, [p for p in sys.path if 'monitord-probe' in p])"
	// The inner exec must not install the probe a second time.
	command := newExecCommand(t, directory, monitord, "exec", "--dir", t.TempDir(), "--", python, "-c", script)
	command.Env = append(command.Env, "PYTHONPATH="+site)
	assert.Equal(t, commandResult{stdout: "customized\n7 False []\n"}, runCommand(t, command))
	assert.Empty(t, readRecords(t, directory, "header"))
}

func TestExec_WarnsOnceOnAnUnknownTorch(t *testing.T) {
	t.Parallel()
	for _, version := range []string{"1.13.0", "99.0"} {
		site := t.TempDir()
		writeFile(t, filepath.Join(site, "torch", "__init__.py"), "__version__ = '"+version+"'\n")
		// Libraries look a package up before they import it.
		script := "import importlib.util; importlib.util.find_spec('torch'); import torch; print(type(torch.__loader__).__name__)"
		command := newExecCommand(t, t.TempDir(), python, "-c", script)
		command.Env = append(command.Env, "PYTHONPATH="+site)
		result := mustSucceed(t, command)
		assert.Equal(t, "SourceFileLoader\n", result.stdout)
		assert.Regexp(t, `^monitord probe: disabled: .*\n$`, result.stderr)
	}
}

func TestExec_PrintsAnEquivalentEnvironment(t *testing.T) {
	t.Parallel()
	directory := filepath.Join(t.TempDir(), `it's $(a) job`)
	const printVariables = `echo "$MONITORD_PROBE_DIR $PYTHONPATH"`
	direct := newExecCommand(t, directory, "sh", "-c", printVariables)
	direct.Env = append(direct.Env, "PYTHONPATH=/opt/own")
	sourced := exec.CommandContext(t.Context(), "sh", "-c", `eval "$("$0" exec --dir "$1" --print-env)"; `+printVariables, monitord, directory)
	sourced.Env = direct.Env
	expected := mustSucceed(t, direct).stdout
	assert.Contains(t, expected, directory)
	assert.Equal(t, expected, mustSucceed(t, sourced).stdout)
}

func TestProfile_FailsWithoutARunningJob(t *testing.T) {
	t.Parallel()
	result := runCommand(t, exec.CommandContext(t.Context(), monitord, "profile", t.TempDir()))
	assert.Equal(t, 1, result.exitCode)
	assert.Contains(t, result.stderr, "no job that was started with monitord exec is training there")
}
