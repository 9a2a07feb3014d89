package store_test

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/ncruces/go-sqlite3"
	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"golang.org/x/sys/unix"

	"monitord/internal/store"
)

func open(tb testing.TB, dir string) *store.Store {
	tb.Helper()
	s, _ := openWith(tb, dir, store.DefaultSettings())
	return s
}

func openWith(tb testing.TB, dir string, settings store.Settings) (*store.Store, *observer.ObservedLogs) {
	tb.Helper()
	core, logs := observer.New(zap.InfoLevel)
	s, err := store.Open(dir, settings, zap.New(core))
	require.NoError(tb, err)
	tb.Cleanup(func() { require.NoError(tb, s.Close()) })
	return s, logs
}

func loadSection(t *testing.T, s *store.Store, name string) map[string]string {
	t.Helper()
	values := map[string]string{}
	require.NoError(t, s.Load(name, func(key string, value []byte) error {
		values[key] = string(value)
		return nil
	}))
	return values
}

func peek(tb testing.TB, q *store.Queue) []store.Entry {
	tb.Helper()
	entries, err := q.Peek(1 << 30)
	require.NoError(tb, err)
	return entries
}

func drain(tb testing.TB, q *store.Queue) {
	tb.Helper()
	for {
		entries, err := q.Peek(1 << 20)
		require.NoError(tb, err)
		if len(entries) == 0 {
			return
		}
		require.NoError(tb, q.Ack(entries[len(entries)-1].ID))
	}
}

func push(s *store.Store, q *store.Queue, data []byte) error {
	var b store.Batch
	b.Append(q, data, 1)
	return s.Commit(&b)
}

func runSQL(t *testing.T, dir, sql string) {
	t.Helper()
	conn, err := sqlite3.Open(filepath.Join(dir, "state.db"))
	require.NoError(t, err)
	require.NoError(t, conn.Exec(sql))
	require.NoError(t, conn.Close())
}

func TestOpen_RestoresStateAndOutbox(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "new", "a b?c#d%e&f=g+h")
	s := open(t, dir)
	q := s.Queue("points", store.Metrics)
	var b store.Batch
	ready := make(chan struct{}, 1)
	q.Notify(ready)
	b.Merge("judge", map[string][]byte{"kept": []byte("1"), "gone": []byte("2"), "": {}, "odd\x00\xff": []byte("3")})
	b.Put("ingest", "kept", []byte("4"))
	b.Append(q, []byte("first"), 2)
	b.Append(q, []byte("second"), 3)
	require.Empty(t, peek(t, q))
	require.NoError(t, s.Commit(&b))
	require.True(t, b.Empty())
	require.Len(t, ready, 1)

	oldest, err := q.Peek(1)
	require.NoError(t, err)
	require.Len(t, oldest, 1)
	require.NoError(t, q.Ack(oldest[0].ID))
	b.Put("judge", "gone", nil)
	require.NoError(t, s.Commit(&b))
	require.NoError(t, s.Close())

	s = open(t, dir)
	require.NoError(t, s.Rebuilt())
	require.Equal(t, map[string]string{"kept": "1", "": "", "odd\x00\xff": "3"}, loadSection(t, s, "judge"))
	require.Equal(t, []store.QueueStats{{Name: "points", Items: 3, Bytes: 6}}, s.Stats())
	require.Equal(t, []store.Entry{{ID: 2, Items: 3, Data: []byte("second")}}, peek(t, s.Queue("points", store.Metrics)))
}

func TestCommit_VeryLargeValue(t *testing.T) {
	s := open(t, t.TempDir())
	value := make([]byte, 130<<20)
	var b store.Batch
	b.Put("judge", "job", value)
	require.NoError(t, s.Commit(&b))
	require.NoError(t, s.Load("judge", func(_ string, loaded []byte) error {
		require.True(t, bytes.Equal(value, loaded))
		return nil
	}))
}

func TestOpen_CreatesPrivateFiles(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "state")
	s := open(t, dir)
	require.NoError(t, push(s, s.Queue("q", store.Alerts), []byte("x")))
	files, err := filepath.Glob(filepath.Join(dir, "*"))
	require.NoError(t, err)
	require.Len(t, files, 4)
	for _, path := range append(files, dir) {
		info, err := os.Stat(path)
		require.NoError(t, err)
		require.Zero(t, info.Mode().Perm()&0o077, path)
	}
}

func TestOpen_LockedDirectory(t *testing.T) {
	dir := t.TempDir()
	first := open(t, dir)
	_, err := store.Open(dir, store.DefaultSettings(), zap.NewNop())
	require.ErrorIs(t, err, store.ErrLocked)
	require.ErrorContains(t, err, dir)
	require.NoError(t, push(first, first.Queue("q", store.Alerts), []byte("still works")))
}

func TestOpen_WaitsForLockRelease(t *testing.T) {
	dir := t.TempDir()
	lock, err := os.Create(filepath.Join(dir, "lock"))
	require.NoError(t, err)
	require.NoError(t, unix.Flock(int(lock.Fd()), unix.LOCK_EX))
	time.AfterFunc(10*time.Millisecond, func() { _ = lock.Close() })
	open(t, dir)
}

func TestOpen_RejectsNewerFormatWithoutWriting(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, open(t, dir).Close())
	// The newer version was killed: its last change is only in the log.
	conn, err := sqlite3.Open(filepath.Join(dir, "state.db"))
	require.NoError(t, err)
	_, err = conn.Config(sqlite3.DBCONFIG_NO_CKPT_ON_CLOSE, true)
	require.NoError(t, err)
	require.NoError(t, conn.Exec("PRAGMA locking_mode = EXCLUSIVE; PRAGMA user_version = 3; DROP TABLE outbox"))
	require.NoError(t, conn.Close())
	readAllFiles := func() map[string][]byte {
		files, err := filepath.Glob(filepath.Join(dir, "*"))
		require.NoError(t, err)
		all := map[string][]byte{}
		for _, path := range files {
			all[path], err = os.ReadFile(path)
			require.NoError(t, err)
		}
		return all
	}
	before := readAllFiles()

	_, err = store.Open(dir, store.DefaultSettings(), zap.NewNop())
	require.ErrorIs(t, err, store.ErrNewer)
	require.Equal(t, before, readAllFiles())
}

func TestOpen_Format1Schema(t *testing.T) {
	dir := t.TempDir()
	dump, err := os.ReadFile("testdata/format1.sql")
	require.NoError(t, err)
	runSQL(t, dir, string(dump))

	s := open(t, dir)
	require.NoError(t, s.Rebuilt())
	require.Equal(t, map[string]string{"llama": "123456789"}, loadSection(t, s, "judge"))
	q := s.Queue("influx/alerts", store.Alerts)
	require.NoError(t, push(s, q, []byte("new")))
	require.Equal(t, []store.Entry{{ID: 7, Items: 2, Data: []byte("123456789")}, {ID: 8, Items: 1, Data: []byte("new")}}, peek(t, q))
}

func TestCommit_UpgradesFormatVersion(t *testing.T) {
	dir := t.TempDir()
	readVersion := func() uint32 {
		file, err := os.ReadFile(filepath.Join(dir, "state.db"))
		require.NoError(t, err)
		const userVersionOffset = 60
		return binary.BigEndian.Uint32(file[userVersionOffset:])
	}
	dump, err := os.ReadFile("testdata/format1.sql")
	require.NoError(t, err)
	runSQL(t, dir, string(dump))
	require.NoError(t, open(t, dir).Close())
	require.EqualValues(t, 1, readVersion())

	s := open(t, dir)
	require.NoError(t, push(s, s.Queue("q", store.Alerts), []byte("x")))
	require.NoError(t, s.Close())
	require.EqualValues(t, 2, readVersion())
}

func TestOpen_RenamesCorruptDatabaseAndLogs(t *testing.T) {
	value := bytes.Repeat([]byte("value"), 10_000)
	for name, corrupt := range map[string]func(file []byte) []byte{
		"overwritten":  func(file []byte) []byte { return bytes.Repeat([]byte("garbage "), len(file)/8) },
		"truncated":    func(file []byte) []byte { return file[:len(file)/2] },
		"zeroed pages": func(file []byte) []byte { clear(file[4096:]); return file },
		"flipped bit":  func(file []byte) []byte { file[bytes.LastIndex(file, value[:50])] ^= 1; return file },
		"lost table":   func(file []byte) []byte { return bytes.ReplaceAll(file, []byte("outbox"), []byte("oatbox")) },
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			s := open(t, dir)
			var b store.Batch
			b.Put("judge", "job", value)
			require.NoError(t, s.Commit(&b))
			require.NoError(t, s.Close())
			file, err := os.ReadFile(filepath.Join(dir, "state.db"))
			require.NoError(t, err)
			file = corrupt(file)
			require.NoError(t, os.WriteFile(filepath.Join(dir, "state.db"), file, 0o600))

			s, logs := openWith(t, dir, store.DefaultSettings())
			require.ErrorIs(t, s.Rebuilt(), store.ErrCorrupt)
			require.Equal(t, 1, logs.FilterLevelExact(zap.ErrorLevel).Len())
			require.Empty(t, loadSection(t, s, "judge"))
			require.NoError(t, push(s, s.Queue("q", store.Alerts), []byte("x")))
			renamed, err := os.ReadFile(filepath.Join(dir, "damaged.db"))
			require.NoError(t, err)
			require.Equal(t, file, renamed)
		})
	}
}

func TestPeek_SkipsCorruptEntry(t *testing.T) {
	dir := t.TempDir()
	s := open(t, dir)
	for _, data := range []string{"a", "b", "c"} {
		require.NoError(t, push(s, s.Queue("q", store.Metrics), []byte(data)))
	}
	require.NoError(t, s.Close())
	runSQL(t, dir, "UPDATE outbox SET data = x'00' WHERE id = 2")

	q := open(t, dir).Queue("q", store.Metrics)
	require.Equal(t, []store.Entry{{ID: 1, Items: 1, Data: []byte("a")}}, peek(t, q))
	require.NoError(t, q.Ack(1))
	require.Equal(t, []store.Entry{{ID: 3, Items: 1, Data: []byte("c")}}, peek(t, q))
	require.Equal(t, store.QueueStats{Name: "q", Items: 1, Bytes: 1, Dropped: 1}, q.Stats())
}

func TestCommit_EvictsOldestMetricsBeforeAlerts(t *testing.T) {
	s, logs := openWith(t, t.TempDir(), store.Settings{OutboxMiB: 1})
	alerts, metrics := s.Queue("alerts", store.Alerts), s.Queue("metrics", store.Metrics)
	makeQuarterMiB := func(tag byte) []byte { return bytes.Repeat([]byte{tag}, 1<<18) }
	listTags := func(q *store.Queue) (all []byte) {
		for _, entry := range peek(t, q) {
			all = append(all, entry.Data[0])
		}
		return all
	}
	require.NoError(t, push(s, alerts, makeQuarterMiB('A')))
	for _, tag := range []byte("12345") {
		require.NoError(t, push(s, metrics, makeQuarterMiB(tag)))
	}
	require.Equal(t, "A", string(listTags(alerts)))
	require.Equal(t, "345", string(listTags(metrics)))

	for _, tag := range []byte("BCDE") {
		require.NoError(t, push(s, alerts, makeQuarterMiB(tag)))
	}
	require.Equal(t, "BCDE", string(listTags(alerts)))
	require.Equal(t, []store.QueueStats{{Name: "alerts", Items: 4, Bytes: 1 << 20, Dropped: 1}, {Name: "metrics", Dropped: 5}}, s.Stats())

	require.NoError(t, alerts.Clear())
	require.NoError(t, push(s, metrics, makeQuarterMiB('6')))
	require.Equal(t, 2, logs.Len(), "one line as dropping begins and one as it ends")
}

func TestCommit_FailureIsAtomicAndRetryable(t *testing.T) {
	s := open(t, t.TempDir())
	q := s.Queue("q", store.Metrics)
	var b store.Batch
	b.Put("ingest", "offset", []byte("9"))
	b.Append(q, make([]byte, 4<<20), 1)

	var unlimited unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_FSIZE, &unlimited))
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: 1 << 20, Max: unlimited.Max}))
	err := s.Commit(&b)
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_FSIZE, &unlimited))
	require.ErrorIs(t, err, store.ErrFull)
	require.Empty(t, loadSection(t, s, "ingest"))
	require.Empty(t, peek(t, q))
	require.Zero(t, q.Stats().Bytes)

	require.NoError(t, s.Commit(&b))
	require.Equal(t, map[string]string{"offset": "9"}, loadSection(t, s, "ingest"))
	require.Len(t, peek(t, q), 1)
}

func TestSize_BoundedAndShrinksAfterBacklog(t *testing.T) {
	s := open(t, t.TempDir())
	q := s.Queue("q", store.Metrics)
	random := rand.New(rand.NewPCG(1, 2))
	runCommits := func() {
		for i := range 300 {
			var b store.Batch
			b.Put("judge", strconv.Itoa(i), make([]byte, random.IntN(50_000)))
			b.Put("judge", strconv.Itoa((i+297)%300), nil)
			b.Append(q, make([]byte, random.IntN(50_000)), 1)
			require.NoError(t, s.Commit(&b))
			drain(t, q)
		}
	}
	runCommits()
	steadySize := s.Size()
	runCommits()
	require.LessOrEqual(t, s.Size(), steadySize+256<<10)

	for range 48 {
		require.NoError(t, push(s, q, make([]byte, 1<<20)))
	}
	require.Greater(t, s.Size(), int64(48<<20))
	drain(t, q)
	runCommits()
	require.Less(t, s.Size(), int64(18<<20))
}

// TestCommit_AtomicUnderKill runs itself as the process that is killed.
func TestCommit_AtomicUnderKill(t *testing.T) {
	const variable = "STORE_TEST_CHILD"
	if dir := os.Getenv(variable); dir != "" {
		s := open(t, dir)
		q := s.Queue("q", store.Metrics)
		for n := q.Stats().Items + 1; ; n++ {
			var b store.Batch
			b.Put("ingest", "count", strconv.AppendInt(nil, n, 10))
			b.Append(q, make([]byte, 9000), 1)
			require.NoError(t, s.Commit(&b))
			fmt.Println(n)
		}
	}
	dir := t.TempDir()
	random := rand.New(rand.NewPCG(3, 4))
	for range 10 {
		target := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
		target.Env = append(os.Environ(), variable+"="+dir)
		out, err := target.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, target.Start())
		lines := bufio.NewScanner(out)
		require.True(t, lines.Scan())
		time.Sleep(time.Duration(random.IntN(20_000)) * time.Microsecond)
		require.NoError(t, target.Process.Kill())
		confirmed := lines.Text()
		for lines.Scan() {
			confirmed = lines.Text()
		}
		require.Error(t, target.Wait())

		s := open(t, dir)
		require.NoError(t, s.Rebuilt())
		queued := len(peek(t, s.Queue("q", store.Metrics)))
		require.Equal(t, strconv.Itoa(queued), loadSection(t, s, "ingest")["count"])
		require.Contains(t, []string{strconv.Itoa(queued), strconv.Itoa(queued - 1)}, confirmed)
		require.NoError(t, s.Close())
	}
}

// BenchmarkCommit is one second of a small job: its state and points in, and the points out.
func BenchmarkCommit(b *testing.B) {
	s := open(b, b.TempDir())
	q := s.Queue("q", store.Metrics)
	state, points := make([]byte, 64<<10), make([]byte, 8<<10)
	random := rand.NewChaCha8([32]byte{})
	for b.Loop() {
		_, _ = random.Read(state)
		var batch store.Batch
		batch.Put("judge", "job", state)
		batch.Append(q, points, 64)
		require.NoError(b, s.Commit(&batch))
		drain(b, q)
	}
}

func TestSetInFlight_SurvivesReopenButNotNewDatabase(t *testing.T) {
	dir := t.TempDir()
	s := open(t, dir)
	reopen := func() *store.Queue {
		require.NoError(t, s.Close())
		s = open(t, dir)
		return s.Queue("stdout", store.Alerts)
	}
	q := reopen()
	require.NoError(t, push(s, q, []byte("first")))
	require.NoError(t, q.SetInFlight(1))
	require.EqualValues(t, 1, reopen().RecoveredInFlightID())
	require.EqualValues(t, 1, reopen().RecoveredInFlightID())

	require.NoError(t, s.Close())
	require.NoError(t, os.Remove(filepath.Join(dir, "state.db")))
	q = reopen()
	require.NoError(t, push(s, q, []byte("another first")))
	require.Zero(t, reopen().RecoveredInFlightID())
}
