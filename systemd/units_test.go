package systemd_test

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestUnits_PassVerifyAndSecurityAnalysis(t *testing.T) {
	analyze, err := exec.LookPath("systemd-analyze")
	if err != nil {
		t.Skip("systemd-analyze is not installed")
	}
	self, err := os.Executable()
	require.NoError(t, err)

	for _, files := range [][]string{{"monitord.service"}, {"monitord-hub.service"}, {"monitord.service", "kernel-log.conf"}} {
		name := files[0]
		t.Run(strings.Join(files, "+"), func(t *testing.T) {
			var text []byte
			for _, file := range files {
				content, err := os.ReadFile(file)
				require.NoError(t, err)
				text = append(text, content...)
			}
			// Verification requires the program to exist.
			unit := filepath.Join(t.TempDir(), name)
			require.NoError(t, os.WriteFile(unit, bytes.ReplaceAll(text, []byte("/usr/bin/monitord"), []byte(self)), 0o644))

			output, err := exec.CommandContext(t.Context(), analyze, "verify", unit).CombinedOutput()
			require.NoError(t, err, "%s", output)
			assert.NotContains(t, string(output), name)

			// The threshold is in tenths of the exposure score. The drop-in adds 0.2 to it.
			threshold := fmt.Sprint("--threshold=", 25+2*(len(files)-1))
			output, err = exec.CommandContext(t.Context(), analyze, "security", "--offline=true", threshold, unit).CombinedOutput()
			assert.NoError(t, err, "%s", output)
		})
	}
}
