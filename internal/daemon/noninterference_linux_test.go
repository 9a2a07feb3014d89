package daemon

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ncruces/go-sqlite3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"monitord/internal/profile"
	"monitord/internal/report"
	"monitord/internal/sim"
)

func TestRun_DoesNotLockRollbackJournalWriter(t *testing.T) {
	t.Parallel()
	dir := filepath.Join(t.TempDir(), "llama")
	require.NoError(t, sim.Job{Feed: profile.Ascend, DP: 1, Steps: 40}.Write(dir))
	databases, err := filepath.Glob(filepath.Join(dir, "*", "*", "ascend_pytorch_profiler*.db"))
	require.NoError(t, err)
	require.Len(t, databases, 1)
	writer, err := sqlite3.Open(databases[0])
	require.NoError(t, err)
	defer writer.Close()
	require.NoError(t, errors.Join(writer.BusyTimeout(0), writer.Exec("PRAGMA journal_mode = DELETE; PRAGMA synchronous = OFF; CREATE TABLE extra (n)")))

	h := startDaemon(t, newTestConfig(t, dir), false)
	h.waitForStatus("the file", func(s *Status) bool { return s.Files > 0 })
	var read atomic.Bool
	var writing errgroup.Group
	writing.Go(func() (err error) {
		for i := 0; err == nil && !read.Load(); i++ {
			// In the end it only takes its locks, so that the file settles and is read meanwhile.
			statement := "BEGIN EXCLUSIVE; COMMIT"
			if i < 500 {
				statement = "INSERT INTO extra VALUES (1)"
			}
			err = writer.Exec(statement)
			time.Sleep(100 * time.Microsecond)
		}
		return err
	})
	defer func() {
		read.Store(true)
		assert.NoError(t, writing.Wait())
	}()
	h.waitForJob(func(j *report.Job) bool { return j.Steps == 40 })
}

func TestRun_CheckpointsAreNotOpenedAndStayWithinMetadataBudget(t *testing.T) {
	t.Parallel()
	const filesPerDirectory = 100
	dir, old := filepath.Join(t.TempDir(), "llama"), time.Now().Add(-72*time.Hour)
	require.NoError(t, sim.Job{DP: 2, Steps: 10}.Write(dir))
	opens, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	require.NoError(t, err)
	defer unix.Close(opens)
	for i := range soakSize(200_000) / filesPerDirectory {
		// Only the first name is excluded by default.
		directory := filepath.Join(dir, []string{"checkpoints", "weights"}[i%2], fmt.Sprint("save", i))
		require.NoError(t, os.MkdirAll(directory, 0o750))
		first := filepath.Join(directory, "model.safetensors")
		require.NoError(t, os.WriteFile(first, []byte("weights"), 0o600))
		for shard := range filesPerDirectory - 1 {
			require.NoError(t, os.Link(first, filepath.Join(directory, fmt.Sprintf("__%d_0.distcp", shard))))
		}
		// The watch is on the file, and so on all its names.
		_, err := unix.InotifyAddWatch(opens, first, unix.IN_OPEN)
		require.NoError(t, err)
	}
	require.NoError(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && (entry.IsDir() || filepath.Dir(path) == dir) {
			err = os.Chtimes(path, old, old)
		}
		return err
	}))

	c := newTestConfig(t, dir)
	h := startDaemon(t, c, false)
	before := h.waitForJob(func(j *report.Job) bool { return j.Ended })
	after := h.waitForStatus("some seconds", func(s *Status) bool { return s.Time.Sub(before.Time) > 4*time.Second })
	seconds := after.Time.Sub(before.Time).Seconds()
	assert.LessOrEqual(t, float64(after.MetadataCalls-before.MetadataCalls), float64(c.Watch.MetadataBudget)*(seconds+1))
	_, err = unix.Read(opens, make([]byte, 4096))
	assert.ErrorIs(t, err, unix.EAGAIN, "a checkpoint was opened")
}
