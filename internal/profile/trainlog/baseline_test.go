package trainlog

import (
	"compress/gzip"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func writeFile(t *testing.T, dir, name, text string) string {
	t.Helper()
	path := filepath.Join(dir, name)
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(t, os.WriteFile(path, []byte(text), 0o644))
	return path
}

func TestReadBaseline_ListAndTableFormats(t *testing.T) {
	list := Baseline{Losses: map[int64]float64{1: 2.5, 2: 1.25, 3: 0.5}, InOrder: true}
	table := Baseline{Losses: map[int64]float64{10: 2.5, 2000: 1.25}}
	for text, expected := range map[string]Baseline{
		"2.5\n1.25\n0.5":                               list,
		"\uFEFF2.5\r\n\r\n1.25\r\n5e-1\r\n":            list,
		"\xff\xfe2\x00.\x005\x00\n\x00":                {Losses: map[int64]float64{1: 2.5}, InOrder: true},
		"# seed 0\nLosses of run 7\n2.5, 1.25,\n0.5\n": list,
		"loss\n2,5\n1,25\n0,5\n":                       list,
		"2,5; 1,25; 0,5":                               list,
		"2.5 1.25 0.5\n":                               list,
		"[2.5,1.25,0.5]":                               list,
		"expected = np.array([\n  2.5, 1.25,\n  0.5,\n], dtype=np.float32)\n":  list,
		"{\"losses\": [2.5, 1.25, 0.5]}":                                       list,
		"loss,lr\n2.5,1\n1.25,1\n0.5,1\n":                                      list,
		"10 2.5\n2000 1.25\n":                                                  table,
		"10,2.5\n2000,1.25\n":                                                  table,
		"10: 2.5\n2000: 1.25\n":                                                table,
		"Run 7\nStep;Loss\n10;2,5\n;\n2000;1,25\n":                             table,
		"loss\tstep\n2.5\t10\n\t11\n1.25\t2,000\n":                             table,
		"Wall time,Step,Value\n1.7e9,10,2.5\n1.8e9,\"2,000\",1.25\n":           table,
		"| step | loss |\n|---|---|\n| 10 | 2.5 |\n| 2000 | 1.25 |\n":          table,
		"step: 10 loss: 9\nrestart\nstep: 10 loss: 2.5\nstep: 2000 loss: 1.25": table,
	} {
		actual, err := ReadBaseline(writeFile(t, t.TempDir(), "baseline", text), DefaultSettings())
		require.NoError(t, err, text)
		assert.Equal(t, expected, actual, text)
	}
}

func TestReadBaseline_RejectsAmbiguousInput(t *testing.T) {
	for text, expected := range map[string]string{
		"":                                "no losses found",
		"nothing here\n":                  "no losses found",
		"2.5\n1.2x\n":                     `line 2: "1.2x" is not a number`,
		"step,a_loss,b_loss\n1,2.5,3.5\n": "line 1: cannot determine which column",
		"1 2.5 0.1\n2 2.4 0.1\n":          "line 1: cannot determine which column",
		"step,loss\n1,2,5\n":              "line 2 has more cells",
		"step;loss\n999;2,5\n1.000;2,4\n": `line 3: the step "1.000"`,
	} {
		_, err := ReadBaseline(writeFile(t, t.TempDir(), "baseline", text), DefaultSettings())
		assert.ErrorContains(t, err, expected, text)
	}
}

func TestReadBaseline_Directory(t *testing.T) {
	dir := t.TempDir()
	writeFile(t, dir, "trace.json", "step: 9 loss: 9\n")
	_, err := ReadBaseline(dir, DefaultSettings())
	require.ErrorIs(t, err, ErrNoLosses)

	writeFile(t, dir, "msrun_log/worker_0.log", "step: 1 loss: 2\n")
	writeFile(t, dir, "msrun_log/worker_1.log", "step: 1 loss: 3\nstep: 2 loss: 1\n")
	actual, err := ReadBaseline(dir, DefaultSettings())
	require.NoError(t, err)
	assert.Equal(t, Baseline{Losses: map[int64]float64{1: 2, 2: 1}}, actual)
}

func TestReadBaseline_GzipLog(t *testing.T) {
	var compressed strings.Builder
	w := gzip.NewWriter(&compressed)
	_, err := w.Write([]byte("step: 1 loss: 2.5\n"))
	require.NoError(t, errors.Join(err, w.Close()))
	dir := t.TempDir()
	for _, path := range []string{writeFile(t, dir, "worker_0.log.gz", compressed.String()), dir} {
		baseline, err := ReadBaseline(path, DefaultSettings())
		require.NoError(t, err)
		assert.Equal(t, map[int64]float64{1: 2.5}, baseline.Losses)
	}
}

func TestReadBaseline_EventFileAndMetricsTable(t *testing.T) {
	data, err := os.ReadFile("../scalars/testdata/events.out.tfevents")
	require.NoError(t, err)
	dir := t.TempDir()
	baseline, err := ReadBaseline(writeFile(t, dir, "events.out.tfevents.1.host", string(data)), DefaultSettings())
	require.NoError(t, err)
	assert.Equal(t, map[int64]float64{1: 4.5, 2: 3.5, 3: 2.5, 4: 1.5}, baseline.Losses)

	writeFile(t, dir, "version_0/metrics.csv", "step,train_loss\n4,9\n5,0.5\n")
	baseline, err = ReadBaseline(dir, DefaultSettings())
	require.NoError(t, err)
	assert.Equal(t, map[int64]float64{1: 4.5, 2: 3.5, 3: 2.5, 4: 1.5, 5: 0.5}, baseline.Losses)
}

func FuzzParseList(f *testing.F) {
	for _, seed := range []string{"2.5\n1,5\n", "x = [1.5,\n2]", "step;loss\n1;2,5\n", "1 2.5\n"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		baseline, _ := parseList(text)
		for step := range baseline.Losses {
			assert.GreaterOrEqual(t, step, int64(0))
		}
	})
}
