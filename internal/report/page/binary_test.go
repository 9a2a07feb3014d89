package page_test

import (
	"net"
	"path/filepath"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/servertest"
)

func TestDaemon_ShowsLiveFault(t *testing.T) {
	const name = `<img src=x onerror="window.ran=1">`
	browser := newTab(t)
	work, watched := t.TempDir(), t.TempDir()
	binary, err := servertest.Build(t.Context(), work)
	require.NoError(t, err)
	addr, err := servertest.FreeAddr()
	require.NoError(t, err)
	listens := func() bool {
		conn, err := net.Dial("tcp", addr)
		return err == nil && conn.Close() == nil
	}
	daemon, err := servertest.Start(
		filepath.Join(work, "log"),
		listens,
		binary,
		"run",
		watched,
		"--listen",
		addr,
		"--state-dir",
		filepath.Join(work, "state"),
	)
	require.NoError(t, err)
	defer daemon.Kill()

	browser.run(chromedp.Navigate("http://" + addr))
	browser.waitForText("No job seen yet", watched)
	browser.execute("window.isFirstLoad = true")

	job := newSlowKernelJob(20, 40)
	job.Start = time.Now()
	writer := job.NewWriter(filepath.Join(watched, name))
	for _, expected := range []string{"No fault found", "Rank 5 "} {
		for range 15 {
			require.True(t, writer.Next())
		}
		require.NoError(t, writer.Err())
		browser.waitForText(name, expected)
	}
	browser.activate("See the evidence")
	browser.waitForText("What differs", job.Label().Cause, "► 5")
	assert.True(t, evaluate[bool](browser, "window.isFirstLoad && "+hasNoInjectedMarkup))
}
