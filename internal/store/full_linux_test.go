package store_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"monitord/internal/servertest"
	"monitord/internal/store"
)

func TestOutbox_DrainsAfterFillingDisk(t *testing.T) {
	s := open(t, servertest.MountSmallDisk(t))
	q := s.Queue("q", store.Metrics)
	for range 3 {
		var err error
		for err == nil {
			err = push(s, q, make([]byte, 100<<10))
		}
		require.ErrorIs(t, err, store.ErrFull)
		require.Greater(t, q.Stats().Bytes, int64(3<<20), "%v with %d bytes on disk", err, s.Size())
		drain(t, q)
	}
}

func TestStore_RecoversWhenDiskSpaceIsFreed(t *testing.T) {
	dir := servertest.MountSmallDisk(t)
	s := open(t, dir)
	q := s.Queue("q", store.Metrics)
	require.NoError(t, push(s, q, []byte("before")))
	filler := filepath.Join(dir, "filler")
	require.ErrorIs(t, os.WriteFile(filler, make([]byte, 4<<20), 0o600), unix.ENOSPC)

	require.ErrorIs(t, q.Ack(1), store.ErrFull)
	require.Empty(t, peek(t, q), "a delivered entry is not returned again")
	require.ErrorIs(t, push(s, q, []byte("during")), store.ErrFull)

	require.NoError(t, os.Remove(filler))
	require.NoError(t, push(s, q, []byte("after")))
	require.Equal(t, []store.Entry{{ID: 2, Items: 1, Data: []byte("after")}}, peek(t, q))
	drain(t, q)
	require.Zero(t, q.Stats().Items)
}
