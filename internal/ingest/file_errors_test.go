package ingest

import (
	"os"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/profile"
)

// pollDelay exceeds the time in which a change of an active directory is read.
const pollDelay = time.Second

func requireProblem(t *testing.T, actual *received, path, part string) {
	t.Helper()
	require.Len(t, actual.problems, 1)
	assert.Equal(t, path, actual.problems[0].Path)
	assert.Contains(t, actual.problems[0].Message, part)
}

func TestLive_BuffersPartialLine(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, dir string, h *harness) {
		appendFile(t, dir+"/later/job/a.lines", "1\n2")
		assert.Equal(t, []int64{1}, h.advanceClock(pollDelay).steps())
		assert.False(t, h.live.Behind("later/job"))
		appendFile(t, dir+"/later/job/a.lines", "2\n")
		assert.Equal(t, []int64{1, 22}, h.advanceClock(pollDelay/4).steps())
	})
}

func TestLive_ReadsRotatedFilesInNameOrder(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, dir string, h *harness) {
		appendFile(t, dir+"/a-8.lines", "1\n")
		h.advanceClock(pollDelay)
		appendFile(t, dir+"/a-8.lines", "2")
		appendFile(t, dir+"/a-10.lines", "4\n")
		appendFile(t, dir+"/a-9.lines", "3\n")
		assert.Equal(t, []int64{1, 2, 3, 4}, h.advanceClock(pollDelay).steps())
		appendFile(t, dir+"/a-7.lines", "0\n")
		requireProblem(t, h.advanceClock(pollDelay), dir+"/a-7.lines", "appeared after later files")
	})
}

func TestLive_TruncateAndRewrite(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, dir string, h *harness) {
		appendFile(t, dir+"/a.lines", "1\n2\n")
		h.advanceClock(pollDelay)
		require.NoError(t, os.Truncate(dir+"/a.lines", 0))
		appendFile(t, dir+"/a.lines", "3\n4\n5\n")
		assert.Equal(t, []int64{1, 2, 3, 4, 5}, h.advanceClock(pollDelay).steps())
	})
}

func TestLive_InodeReuseWithStaleOffset(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, dir string, h *harness) {
		appendFile(t, dir+"/a.lines", "1\n2\n")
		h.advanceClock(pollDelay)
		h.kill()
		require.NoError(t, os.Remove(dir+"/a.lines"))
		appendFile(t, dir+"/a.lines", "3\n")
		h.start()
		assert.Equal(t, []int64{1, 2, 3}, h.advanceClock(pollDelay).steps())
	})
}

func TestLive_ReplacementByLongerCopy(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, dir string, h *harness) {
		appendFile(t, dir+"/a.lines", "1\n")
		h.advanceClock(pollDelay)
		appendFile(t, dir+"/copy", "1\n2\n")
		require.NoError(t, os.Rename(dir+"/copy", dir+"/a.lines"))
		assert.Equal(t, []int64{1, 2}, h.advanceClock(pollDelay).steps())
	})
}

func TestLive_RenameWithUnreadData(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, dir string, h *harness) {
		appendFile(t, dir+"/a.lines", "1\n")
		h.advanceClock(pollDelay)
		appendFile(t, dir+"/a.lines", "2\n")
		require.NoError(t, os.Rename(dir+"/a.lines", dir+"/a.lines.1"))
		appendFile(t, dir+"/a.lines", "3\n")
		actual := h.advanceClock(pollDelay)
		assert.Equal(t, []int64{1, 2, 3}, actual.steps())
		assert.Empty(t, actual.problems)
	})
}

func TestLive_DeletionBeforeRead(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, dir string, h *harness) {
		appendFile(t, dir+"/a-1.lines", "1\n\x00") // The NUL byte blocks the stream.
		appendFile(t, dir+"/a-2.lines", "2\n")
		appendFile(t, dir+"/a-3.lines", "3\n")
		h.advanceClock(pollDelay)
		require.NoError(t, os.Remove(dir+"/a-2.lines"))
		actual := h.advanceClock(10 * pollDelay)
		assert.Equal(t, []int64{1, 3}, actual.steps())
		require.NotEmpty(t, actual.problems)
		assert.Equal(t, profile.InputError{Path: dir + "/a-2.lines", Message: "line 1: deleted or overwritten before the rest was read"}, actual.problems[len(actual.problems)-1])
	})
}

func TestLive_DeletionAfterLastWrite(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, dir string, h *harness) {
		appendFile(t, dir+"/a-1.lines", "1\n")
		h.advanceClock(pollDelay)
		appendFile(t, dir+"/a-1.lines", "2\n")
		require.NoError(t, os.Remove(dir+"/a-1.lines"))
		appendFile(t, dir+"/a-2.lines", "3\n")
		h.advanceClock(pollDelay)
		appendFile(t, dir+"/a-2.lines", "4\n")
		require.NoError(t, os.Rename(dir+"/a-2.lines", t.TempDir()+"/archived"))
		actual := h.advanceClock(pollDelay)
		assert.Equal(t, []int64{1, 2, 3, 4}, actual.steps(), "needs a temporary directory on a local file system")
		assert.Empty(t, actual.problems)
	})
}

func TestLive_SparseRegionIsFilled(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, dir string, h *harness) {
		appendFile(t, dir+"/job/a.lines", "1\n\x00\x003\n")
		assert.Equal(t, []int64{1}, h.advanceClock(pollDelay).steps())
		assert.True(t, h.live.Behind("job"))
		require.NoError(t, os.WriteFile(dir+"/job/a.lines", []byte("1\n2\n3\n"), 0o600))
		actual := h.advanceClock(2 * pollDelay)
		assert.Equal(t, []int64{1, 2, 3}, actual.steps())
		assert.Empty(t, actual.problems)
	})
}

func TestLive_SparseRegionTimesOut(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, dir string, h *harness) {
		appendFile(t, dir+"/a.lines", "1\n"+strings.Repeat("\x00", 2*profile.MaxLine)+"2\n")
		actual := h.advanceClock(10 * pollDelay)
		assert.Equal(t, []int64{1, 2}, actual.steps())
		requireProblem(t, actual, dir+"/a.lines", "NUL bytes")
	})
}

func TestLive_SkipsOverlongLineAcrossRestart(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, dir string, h *harness) {
		appendFile(t, dir+"/a.lines", "1\n"+strings.Repeat("x", profile.MaxLine+9))
		h.advanceClock(pollDelay)
		h.restart()
		appendFile(t, dir+"/a.lines", "xx\n2\n")
		actual := h.advanceClock(pollDelay)
		assert.Equal(t, []int64{1, 2}, actual.steps())
		requireProblem(t, actual, dir+"/a.lines", "line 2: longer than 4 MiB")
	})
}

func TestLive_RecoversFromDecoderPanic(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, dir string, h *harness) {
		appendFile(t, dir+"/a.lines", "panic\n")
		requireProblem(t, h.advanceClock(pollDelay), dir+"/a.lines", "a bug")
		appendFile(t, dir+"/b.whole", "panic\n.")
		appendFile(t, dir+"/a.lines", "1\n")
		actual := h.advanceClock(pollDelay)
		assert.Equal(t, []int64{1}, actual.steps())
		assert.Len(t, actual.problems, 2)
	})
}

func TestLive_IgnoresFIFOsAndSymlinks(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, dir string, h *harness) {
		outside := t.TempDir()
		appendFile(t, outside+"/secret.lines", "7\n")
		require.NoError(t, syscall.Mkfifo(dir+"/pipe.lines", 0o600))
		require.NoError(t, os.Symlink(dir, dir+"/loop"))
		require.NoError(t, os.Symlink(outside, dir+"/out"))
		require.NoError(t, os.Symlink(outside+"/secret.lines", dir+"/b.lines"))
		require.NoError(t, os.Symlink("a.lines", dir+"/latest.lines"))
		appendFile(t, dir+"/a.lines", "1\n")
		actual := h.advanceClock(pollDelay)
		assert.Equal(t, []int64{1}, actual.steps())
		requireProblem(t, actual, dir+"/b.lines", "leads out")
	})
}

func TestLive_RecoversFromPermissionError(t *testing.T) {
	if os.Geteuid() == 0 {
		require.NoError(t, syscall.Seteuid(65534))
		t.Cleanup(func() { require.NoError(t, syscall.Seteuid(0)) })
	}
	runWithFakeClock(t, func(t *testing.T, dir string, h *harness) {
		paths := []string{dir + "/job/a-1.lines", dir + "/job/b.whole", dir + "/job/rank_1"}
		appendFile(t, paths[0], "1\n")
		appendFile(t, dir+"/job/a-2.lines", "2\n")
		appendFile(t, paths[1], "3\n.")
		appendFile(t, paths[2]+"/a.lines", "4\n")
		for _, path := range paths {
			require.NoError(t, os.Chmod(path, 0))
		}
		actual := h.advanceClock(20 * pollDelay)
		assert.Empty(t, actual.steps())
		assert.Len(t, actual.problems, 3, "each is reported once")
		assert.True(t, h.live.Behind("job"))
		for _, path := range paths {
			require.NoError(t, os.Chmod(path, 0o700))
		}
		assert.ElementsMatch(t, []int64{1, 2, 3, 4}, h.advanceClock(10*pollDelay).steps())
		assert.Empty(t, h.live.Health().Unreadable)
		assert.False(t, h.live.Behind("job"))
	})
}

func TestLive_RootCreatedAndReplaced(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		root := t.TempDir() + "/root"
		h := startHarness(t, fakeFormatOptions(root))
		requireProblem(t, h.advanceClock(pollDelay), root, "no such directory")
		appendFile(t, root+"/job/a.lines", "1\n")
		assert.Equal(t, []int64{1}, h.advanceClock(2*pollDelay).steps())
		require.NoError(t, os.Rename(root, root+".old"))
		appendFile(t, root+"/job/a.lines", "2\n")
		assert.Equal(t, []int64{1, 2}, h.advanceClock(2*pollDelay).steps())
	})
}

func TestLive_ReadsUnitWhenCompleteAndWhenChanged(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, dir string, h *harness) {
		appendFile(t, dir+"/a.whole", "1\n")
		assert.Empty(t, h.advanceClock(10*pollDelay).steps())
		appendFile(t, dir+"/a.whole", ".")
		assert.Equal(t, []int64{1}, h.advanceClock(2*pollDelay).steps())
		h.restart()
		assert.Equal(t, []int64{1}, h.advanceClock(pollDelay).steps())
		require.NoError(t, os.Remove(dir+"/a.whole"))
		appendFile(t, dir+"/a.whole", "2\n.")
		actual := h.advanceClock(pollDelay)
		assert.Equal(t, []int64{1, 2}, actual.steps())
		assert.Empty(t, actual.problems)
	})
}

func TestLive_QuiescenceDelaysLaterWindows(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, dir string, h *harness) {
		appendFile(t, dir+"/w9.quiescent", "9\n.")
		appendFile(t, dir+"/w10.whole", "10\n.")
		assert.Empty(t, h.advanceClock(3*pollDelay).steps())
		assert.Equal(t, []int64{9, 10}, h.advanceClock(5*pollDelay).steps())
	})
}

func TestLive_ReportsIncompleteUnitOnce(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, dir string, h *harness) {
		appendFile(t, dir+"/a.whole", "1\n")
		assert.Empty(t, h.advanceClock(time.Minute).problems)
		h.advanceClock(2 * time.Minute)
		h.restart()
		requireProblem(t, h.advanceClock(5*time.Minute), dir+"/a.whole", "not completely written")
	})
}

func TestLive_DeletesCheckpointsOfRemovedFiles(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, dir string, h *harness) {
		for _, job := range []string{"/x", "/y", "/z"} {
			appendFile(t, dir+job+"/a.lines", "1\n")
			appendFile(t, dir+job+"/a.whole", "2\n.")
		}
		h.advanceClock(10 * time.Minute)
		assert.Len(t, h.store, 6)
		assert.Zero(t, h.live.Health().Streams, "idle streams are evicted")
		require.NoError(t, os.RemoveAll(dir+"/x"))
		h.advanceClock(time.Minute)
		assert.Len(t, h.store, 4)
		h.kill()
		require.NoError(t, os.RemoveAll(dir+"/y"))
		h.start()
		assert.Len(t, h.advanceClock(pollDelay).steps(), 6)
		assert.Len(t, h.store, 2)
	})
}
