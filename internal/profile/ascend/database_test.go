package ascend

import (
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/ncruces/go-sqlite3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/corpustest"
	"monitord/internal/profile"
)

func listMatchedFiles(t testing.TB, directory string) (files []string) {
	t.Helper()
	require.NoError(t, filepath.WalkDir(directory, func(path string, _ fs.DirEntry, err error) error {
		if _, ok := Format.MatchPath(path); ok {
			files = append(files, path)
		}
		return err
	}))
	return files
}

func decode(t testing.TB, directory string) *profile.Stream {
	t.Helper()
	out := profile.NewStream()
	require.NoError(t, Format.DecodeFiles(t.Context(), os.Open, listMatchedFiles(t, directory), out))
	return out
}

func filterByKind(s *profile.Stream, kind profile.Kind) (records []profile.Record) {
	for _, r := range s.Records {
		if r.Kind == kind {
			records = append(records, r)
		}
	}
	return records
}

func TestDatabase_RealRecording(t *testing.T) {
	s := decode(t, corpustest.Path(t, "ascend/db-level1/rank0_ascend_pt"))
	assert.Empty(t, s.TakeProblems())
	assert.Equal(t, profile.Origin{Host: "ubuntu", Stage: profile.Unknown}, s.Origin)
	for kind, count := range map[profile.Kind]int{profile.Compute: 187, profile.Comm: 4, profile.Copy: 24, profile.Step: 1, profile.Clock: 3} {
		assert.Len(t, filterByKind(s, kind), count, "kind %d", kind)
	}
	last := filterByKind(s, profile.Comm)[3]
	assert.Equal(t, "hcom_allReduce__210_3_1", s.Names.Text(last.Label))
	assert.Equal(t, "17148521525495523210", GroupID(s.Names.Text(last.Group)))
	assert.Equal(t, []int64{3, 4 * 2469696, 8764155}, []int64{last.Seq, last.Bytes, last.Duration()})
}

func BenchmarkDatabase(b *testing.B) {
	directories, err := filepath.Glob(corpustest.Simulated(b, "ascend-db-throttled") + "/*_ascend_pt")
	require.NoError(b, err)
	files := listMatchedFiles(b, directories[0])
	for b.Loop() {
		out := profile.NewStream()
		out.Drain = func([]profile.Record) {}
		require.NoError(b, Format.DecodeFiles(b.Context(), os.Open, files, out))
	}
}

const smallDatabase = `
CREATE TABLE TASK (startNs, endNs, connectionId, globalTaskId, taskType, streamId);
INSERT INTO TASK VALUES (110, 150, 0, 0, 9, 2), (105, 195, 4000000000, 1, 4, 2);
CREATE TABLE COMPUTE_TASK_INFO (name, globalTaskId, taskType, opType);
INSERT INTO COMPUTE_TASK_INFO VALUES (0, 0, 9, NULL);
CREATE TABLE COMMUNICATION_OP (opName, startNs, endNs, connectionId, groupName, opType, retry);
INSERT INTO COMMUNICATION_OP VALUES (1, 160, 190, 1, 2, 6, 1);
CREATE TABLE CANN_API (startNs, endNs, type, connectionId, name);
INSERT INTO CANN_API VALUES (101, 102, 10000, 0, 5), (103, 104, 10000, 1, 5);
CREATE TABLE MSTX_EVENTS (startNs, endNs, message, connectionId);
INSERT INTO MSTX_EVENTS VALUES (100, 200, 3, 4000000000);
`

const smallStrings = `
CREATE TABLE STRING_IDS (id, value);
INSERT INTO STRING_IDS VALUES (0, 'Unique'), (1, 'hcom_allReduce__503_8_1'), (2, 'group_name_3'), (3, 'step 7'),
	(4, 'MsTx'), (5, 'launch'), (6, 'hcom_allReduce_'), (9, 'KERNEL_AICPU');
`

func execute(t testing.TB, path, sql string) {
	t.Helper()
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o750))
	conn, err := sqlite3.Open(path)
	require.NoError(t, err)
	require.NoError(t, conn.Exec("PRAGMA synchronous = OFF; PRAGMA page_size = 512;"+sql))
	require.NoError(t, conn.Close())
}

func TestMonitorDatabase_IncompleteUntilStopped(t *testing.T) {
	path := filepath.Join(t.TempDir(), "msmonitor_77_20270101104000123_3.db")
	execute(t, path, smallDatabase)
	require.ErrorIs(t, MonitorFormat.DecodeFiles(t.Context(), os.Open, []string{path}, profile.NewStream()), profile.ErrIncomplete)

	execute(t, path, smallStrings)
	s := profile.NewStream()
	require.NoError(t, MonitorFormat.DecodeFiles(t.Context(), os.Open, []string{path}, s))
	assert.Empty(t, s.TakeProblems())
	assert.Equal(t, []int{3, 77}, []int{s.Origin.Rank, s.Origin.PID})
	assert.Equal(t, []profile.Record{{Kind: profile.Step, Start: 100, End: 200, Seq: 7}}, filterByKind(s, profile.Step))
	assert.Equal(t, []profile.Record{{Kind: profile.DeviceStep, Start: 105, End: 195, Seq: 7}}, filterByKind(s, profile.DeviceStep))
	kernel, comm := filterByKind(s, profile.Compute)[0], filterByKind(s, profile.Comm)[0]
	assert.Equal(t, "Unique", s.Names.Text(kernel.Name))
	assert.Equal(t, profile.AICPU, kernel.Flags)
	assert.Equal(t, filterByKind(s, profile.Launch)[0].Corr, kernel.Corr)
	assert.NotZero(t, kernel.Corr, "connection 0 is a real one")
	assert.Equal(t, []any{profile.AllReduce, int64(profile.NoSeq), profile.Retried}, []any{comm.Op, comm.Seq, comm.Flags})
}

func TestDatabase_MissingTableOmitsOnlyItsRecords(t *testing.T) {
	directory := t.TempDir()
	execute(t, filepath.Join(directory, outputDirectory, "ascend_mindspore_profiler_2.db"), smallDatabase+smallStrings+"DROP TABLE CANN_API")
	s := decode(t, directory)
	assert.Contains(t, requireOneError(t, s), "no table CANN_API")
	assert.Equal(t, 2, s.Origin.Rank)
	assert.Len(t, filterByKind(s, profile.Compute), 1)
	assert.EqualValues(t, 8, filterByKind(s, profile.Comm)[0].Seq)
}

// Kernels lost after a corrupt page would count as idle time, and cause a false positive.
func TestDatabase_CorruptKernelTableFailsTheDirectory(t *testing.T) {
	directory := t.TempDir()
	path := filepath.Join(directory, outputDirectory, "ascend_pytorch_profiler_2.db")
	execute(t, path, smallDatabase+smallStrings+`WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 300)
		INSERT INTO TASK SELECT 200 + i, 201 + i, 0, 0, 9, 2 FROM n`)
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	clear(data[len(data)-512:])
	require.NoError(t, os.WriteFile(path, data, 0o600))
	assert.ErrorContains(t, Format.DecodeFiles(t.Context(), os.Open, []string{path}, profile.NewStream()), "ascend_pytorch_profiler_2.db: table TASK, row ")
}

// The caller retries only if the error wraps the permission error; matching text is not sufficient.
func TestDirectory_ReturnsPermissionError(t *testing.T) {
	denied := func(path string) (*os.File, error) {
		return nil, &os.PathError{Op: "open", Path: path, Err: os.ErrPermission}
	}
	err := Format.DecodeFiles(t.Context(), denied, []string{"w_ascend_pt/ascend_pytorch_profiler_2.db"}, profile.NewStream())
	assert.ErrorIs(t, err, os.ErrPermission)
}

func FuzzDatabase(f *testing.F) {
	seed := filepath.Join(f.TempDir(), "seed.db")
	execute(f, seed, smallDatabase+smallStrings)
	data, err := os.ReadFile(seed)
	require.NoError(f, err)
	f.Add(data)
	f.Fuzz(func(t *testing.T, data []byte) { decodeFuzzInput(t, "ascend_pytorch_profiler_0.db", string(data)) })
}
