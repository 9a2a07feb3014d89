package relay

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"monitord/internal/servertest"
)

func TestConsumer_RecoversFromFullDisk(t *testing.T) {
	t.Parallel()
	dir := servertest.MountSmallDisk(t)
	h := startHub(t, newListenSettings(t), dir, nil)
	n := startNode(t, h.Address(), t.TempDir(), DefaultSettings())
	n.send("job", "before")
	h.requireMessages("before")
	n.waitForDelivery()

	filler := filepath.Join(dir, "filler")
	require.ErrorIs(t, os.WriteFile(filler, make([]byte, 4<<20), 0o600), unix.ENOSPC)
	during := string(randomBytes(100_000))
	n.send("job", during)
	waitUntil(t, func() bool { return n.Status().Error != "" && h.Status().Error != "" })

	require.NoError(t, os.Remove(filler))
	n.send("job", "after")
	h.requireMessages(during, "after")
}
