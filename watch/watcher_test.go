package watch

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/fsnotify/fsnotify"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func newTree(t *testing.T, s Settings, roots ...string) *Tree {
	tree, err := NewTree(roots, s, func(path string) bool { return strings.HasSuffix(path, ".log") })
	require.NoError(t, err)
	return tree
}

func appendFile(t *testing.T, path, text string) {
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o750))
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	require.NoError(t, err)
	_, err = file.WriteString(text)
	require.NoError(t, errors.Join(err, file.Close()))
}

// observer runs a Watcher and keeps the state that its updates describe.
type observer struct {
	*Watcher
	mu         sync.Mutex
	files      map[string]File
	pathErrors map[string]error
}

func startObserver(t *testing.T, w *Watcher) *observer {
	o := &observer{Watcher: w, files: map[string]File{}, pathErrors: map[string]error{}}
	ctx, cancel := context.WithCancel(context.Background())
	updates := make(chan Update)
	var running sync.WaitGroup
	running.Go(func() { w.Run(ctx, updates); close(updates) })
	running.Go(func() {
		for update := range updates {
			o.mu.Lock()
			for _, c := range update.Changes {
				o.files[c.Path] = c.File
			}
			for _, pathError := range update.Errors {
				o.pathErrors[pathError.Path] = pathError.Err
			}
			o.mu.Unlock()
		}
	})
	t.Cleanup(func() { cancel(); running.Wait() })
	return o
}

func (o *observer) getFile(path string) File {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.files[path]
}

func (o *observer) getPathError(path string) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.pathErrors[path]
}

func newPollingWatcher(t *testing.T, dir string) *Watcher {
	s := DefaultSettings()
	s.Notify = false
	return NewWatcher(newTree(t, s, dir))
}

func advanceClock(d time.Duration) { time.Sleep(d); synctest.Wait() }

// checkFileLifecycle creates, appends to and removes a file, and checks each update on the synctest clock.
func checkFileLifecycle(t *testing.T, o *observer, dir string, pollInterval time.Duration) {
	path := dir + "/a/b/c.log"
	advanceClock(time.Minute)
	appendFile(t, path, "1")
	advanceClock(1500 * time.Millisecond)
	assert.EqualValues(t, 1, o.getFile(path).Size)
	appendFile(t, path, "2")
	advanceClock(2 * pollInterval)
	assert.EqualValues(t, 2, o.getFile(path).Size)
	require.NoError(t, os.RemoveAll(dir+"/a"))
	advanceClock(time.Second + pollInterval)
	assert.Zero(t, o.getFile(path).Size)
	assert.EqualValues(t, 1, o.Health().Directories)
}

func newFakeNotifier(addErr error) *notifier {
	return &notifier{add: func(string) error { return addErr }, remove: func(string) error { return nil }, close: func() error { return nil }}
}

func TestWatcher_PollsWithoutInotify(t *testing.T) {
	// The last one accepts each watch, but loses its events.
	for n, pollInterval := range map[*notifier]time.Duration{
		nil: minPollInterval, newFakeNotifier(syscall.ENOSPC): minPollInterval, newFakeNotifier(nil): minWatchedPollInterval,
	} {
		synctest.Test(t, func(t *testing.T) {
			dir := t.TempDir()
			w := newPollingWatcher(t, dir)
			w.notifier = n
			checkFileLifecycle(t, startObserver(t, w), dir, pollInterval)
		})
	}
}

func TestWatcher_RelistsAfterEventOverflow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir, overflows := t.TempDir(), make(chan error)
		appendFile(t, dir+"/cold/other", "")
		w := newPollingWatcher(t, dir)
		w.notifier = newFakeNotifier(nil)
		w.notifier.errors = overflows
		o := startObserver(t, w)
		advanceClock(time.Hour)
		appendFile(t, dir+"/cold/a.log", "1")
		overflows <- fsnotify.ErrEventOverflow
		advanceClock(time.Second)
		assert.EqualValues(t, 1, o.getFile(dir+"/cold/a.log").Size)
		assert.EqualValues(t, 1, o.Health().Overflows)
	})
}

func TestWatcher_EventTriggersPollOfColdDirectory(t *testing.T) {
	dir := t.TempDir()
	appendFile(t, dir+"/cold/a.log", "1")
	require.NoError(t, os.Chtimes(dir+"/cold/a.log", time.Time{}, time.Now().Add(-2*hotFileDuration)))
	o := startObserver(t, NewWatcher(newTree(t, DefaultSettings(), dir)))
	for size := range int64(3) {
		// Polling alone would find the change only after maxColdPollInterval.
		require.Eventually(t, func() bool { return o.getFile(dir+"/cold/a.log").Size == size+1 }, maxColdPollInterval/2, 5*time.Millisecond)
		appendFile(t, dir+"/cold/a.log", "x")
	}
}

func TestWatcher_UnresponsiveMountDoesNotBlockOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir, mount := t.TempDir(), make(chan struct{})
		appendFile(t, dir+"/mount/a.log", "1")
		w := newPollingWatcher(t, dir)
		w.poll = func(f *directory, now time.Time, req pollRequest) pollResult {
			if f.path == dir+"/mount" {
				<-mount
			}
			return f.poll(now, req)
		}
		o := startObserver(t, w)
		advanceClock(2 * pollTimeout)
		appendFile(t, dir+"/other/a.log", "1")
		advanceClock(2 * time.Second)
		assert.EqualValues(t, 1, o.getFile(dir+"/other/a.log").Size)
		assert.ErrorIs(t, o.getPathError(dir+"/mount"), ErrUnresponsive)
		close(mount)
		advanceClock(time.Second)
		assert.NoError(t, o.getPathError(dir+"/mount"))
		assert.EqualValues(t, 1, o.getFile(dir+"/mount/a.log").Size)
	})
}

func TestWatcher_ColdDirectoriesStayWithinBudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		var paths []string
		for i := range 600 {
			paths = append(paths, fmt.Sprintf("%s/job%d/%d.log", dir, i%100, i))
			appendFile(t, paths[i], "1")
			appendFile(t, fmt.Sprintf("%s/job0/checkpoints/%d/a.log", dir, i%10), "1")
		}
		s := DefaultSettings()
		s.Notify, s.MetadataBudget = false, 10
		o := startObserver(t, NewWatcher(newTree(t, s, dir)))
		advanceClock(time.Second)
		assert.EqualValues(t, 101, o.Health().Directories)
		for _, path := range paths {
			require.EqualValues(t, 1, o.getFile(path).Size, "the initial scan has no budget")
			o.MarkInactive(o.getFile(path))
		}
		advanceClock(2 * time.Minute)
		before := o.Health().MetadataCalls
		appendFile(t, paths[77], "2")
		advanceClock(5 * time.Minute)
		const rootAndChange = 1500
		assert.Less(t, o.Health().MetadataCalls-before, int64(10*300+rootAndChange))
		assert.EqualValues(t, 2, o.getFile(paths[77]).Size)
	})
}

func TestVolume_WarnsBeforeFull(t *testing.T) {
	now, sufficient := time.Now(), capacity{free: 500 << 30, total: 1 << 40}
	assert.NoError(t, new(volume).addReading(volumeUsage{now, sufficient, capacity{}}), "some file systems do not count inodes")
	assert.ErrorContains(t, new(volume).addReading(volumeUsage{now, capacity{1 << 30, 1 << 40}, sufficient}), "GiB")
	assert.ErrorContains(t, new(volume).addReading(volumeUsage{now, sufficient, capacity{10, 1000}}), "inodes")
	var v volume
	var err error
	for i := range 10 {
		assert.NoError(t, err)
		err = v.addReading(volumeUsage{now.Add(time.Duration(i) * volumeInterval), capacity{float64(200-2*i) * (1 << 30), 1 << 40}, sufficient})
	}
	assert.Error(t, err, "it will be full within the hour")
}

func TestPoll_RelistsAfterNewWatch(t *testing.T) {
	dir, now := t.TempDir(), time.Now()
	appendFile(t, dir+"/1.log", "")
	f := directory{tree: newTree(t, DefaultSettings(), dir), root: dir, path: dir}
	f.poll(now, pollRequest{})
	appendFile(t, dir+"/2.log", "")
	appendFile(t, dir+"/3.log", "")
	s := f.poll(now, pollRequest{eventNames: map[string]bool{"3.log": true}, onOpen: func(int, bool) bool { return true }})
	assert.Len(t, s.changes, 2)
}

func TestPoll_ReportsConcurrentlyCreatedFilesInOrder(t *testing.T) {
	const files = 3000
	dir := t.TempDir()
	var writer sync.WaitGroup
	defer writer.Wait()
	writer.Go(func() {
		for i := range files {
			assert.NoError(t, os.WriteFile(fmt.Sprintf("%s/%d.log", dir, i), nil, 0o600))
		}
	})
	f := directory{tree: newTree(t, DefaultSettings(), dir), root: dir, path: dir}
	for len(f.files) < files && !t.Failed() {
		require.NoError(t, f.poll(time.Now(), pollRequest{onOpen: func(int, bool) bool { return true }}).err)
		for i := range len(f.files) {
			_, known := f.files[fmt.Sprintf("%d.log", i)]
			require.True(t, known, "file %d of %d", i, len(f.files))
		}
	}
}
