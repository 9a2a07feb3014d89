package config

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"
)

func load(t *testing.T, text string, flags map[string]any) (*Config, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "monitord.toml")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return Load(path, flags)
}

func mustLoad(t *testing.T, text string, flags map[string]any) *Config {
	t.Helper()
	c, err := load(t, text, flags)
	require.NoError(t, err)
	return c
}

func TestLoad_FlagsOverrideEveryKeySpelling(t *testing.T) {
	for _, text := range []string{
		"state-dir = '/a-b'\nhang-after = '1m'\ninflux-bucket = 'b'\njson = true",
		"state_dir = '/a-b'\nhang_after = '1m'\ninflux_bucket = 'b'\njson = true",
		"'state-dir' = '/a-b'\njson = true\ninflux.bucket = 'b'\n[detect]\nhang_after = '1m'",
	} {
		c := mustLoad(t, text, nil)
		assert.Equal(t, []any{"/a-b", time.Minute, "b", true}, []any{c.StateDir, c.Detect.HangAfter.Duration, c.Influx.Bucket, c.JSON})
		c = mustLoad(t, text, map[string]any{"state-dir": "/c", "hang-after": "5s", "json": false})
		assert.Equal(t, []any{"/c", 5 * time.Second, "b", false}, []any{c.StateDir, c.Detect.HangAfter.Duration, c.Influx.Bucket, c.JSON})
	}
	assert.Equal(t, []string{"c"}, mustLoad(t, "dirs = ['a', 'b']", map[string]any{"dirs": []string{"c"}}).Dirs)
}

func TestLoad_EncodingsAndLineEndings(t *testing.T) {
	const text = "# 节点\nhost = 'node001'\n\n[detect]\ngrace = '3s'\n"
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
	require.NoError(t, err)
	for _, saved := range []string{"\ufeff" + text, strings.ReplaceAll(text, "\n", "\r\n"), strings.TrimSpace(text), wide} {
		assert.Equal(t, mustLoad(t, text, nil), mustLoad(t, saved, nil))
	}
}

func TestLoad_ErrorsNameKeyAndLine(t *testing.T) {
	const hook = "[[webhook]]\nurl = 'http://127.0.0.1:1'\n"
	for text, expected := range map[string]string{
		"[[silence]]\njob='a'":                       "line 1: silence 1: until is missing",
		"[[silence]]\nuntil=2030-01-31":              "line 1: silence 1: set job, host or kind",
		"[[silence]]\nkind='slow'\nuntil=2030-01-31": `line 1: silence 1: kind has "slow"`,
		"[[webhook]]\nname='x'":                      "line 1: webhook 1: set either url or url_file",
		"[[webhook]]\nurl='h/path'":                  "line 1: webhook 1: url must",
		hook + "min_severity='info'":                 "line 1: webhook 1: min_severity",
		hook + hook:                                  "line 3: webhook 2: name",
		"[[command]]\nname='x'":                      "line 1: command 1: command must start with a program",
		"[[command]]\ncommand=['drain', '{host}']":   "line 1: command 1: command has no placeholders",
		"host = 'a'\n\nhots = 'b'":                   `line 3: unknown key "hots"`,
		"[detcet]\ngrace = '1s'":                     `line 1: unknown key "detcet"`,
		"grace = '1s'":                               `line 1: unknown key "grace"; write grace under [detect]`,
		"[detect]\nstate-dir = '/a'":                 `line 2: unknown key "detect.state-dir"; write state_dir above the first [table]`,
		"influx_token = 'secret'":                    `line 1: unknown key "influx_token"`,
		"dirs = [\n'a',\n]\njson = 'yes'":            "line 4: json: write true or false, not this string",
		"dirs = '/data'":                             "line 1: dirs: write a list in [brackets]",
		"\nhang-after = 90":                          `line 2: hang_after: "90" is not a duration`,
		"[detect]\ngrace = 'soon'\nloss.atol = 1":    `line 2: detect.grace: "soon" is not a duration`,
		"[detect]\n\ncritical_steps = 0":             "line 3: detect.critical_steps is 0",
		"[detect.loss]\natol = -1":                   "line 2: detect.loss.atol is -1",
		"\ninflux-url = 'secret@localhost'":          "line 2: influx_url must have the form",
		"[watch]\npath_patterns = ['(']":             "line 2: watch.path_patterns",
		hook + hook + "format = 'sms'":               `line 3: webhook 2: format is "sms"`,
		"host = “a”":                                 `line 1: "host": '“' (U+201C) in column 8`,
		"dirs = ['é',\u00a0'b']":                     `line 1: "dirs": '\u00a0' (U+00A0) in column 13`,
		"host = node001":                             `line 1: "host": `,
		"state-dir = '/a'\nstate_dir = '/b'":         `line 2: "state_dir": `,
		"host = 'a":                                  `line 1: "host": `,
	} {
		_, err := load(t, text, nil)
		require.ErrorContains(t, err, "monitord.toml: "+expected, text)
		assert.NotContains(t, err.Error(), "secret")
		assert.NotContains(t, err.Error(), "\n")
	}
	_, err := load(t, "atol = 1", map[string]any{"atol": -1.0})
	require.ErrorContains(t, err, "--atol is -1")
}

func TestLoad_ListsAsStringsOrArrays(t *testing.T) {
	for text, expected := range map[string]RankList{"[0, 4]": {0, 4}, "'4, 0,4'": {0, 4}, "'8-10 1'": {1, 8, 9, 10}, "'all'": nil, "3": {3}} {
		assert.Equal(t, expected, mustLoad(t, "rank-list = "+text, nil).RankList, text)
	}
	for _, text := range []string{"'3-1'", "'-1'", "'0-9999999999'", "'one'"} {
		_, err := load(t, "rank-list = "+text, nil)
		require.ErrorContains(t, err, "is not a rank", text)
	}
	assert.Equal(t, mustLoad(t, "dimension = ['memory', 'schedule']", nil), mustLoad(t, "dimension = 'memory,schedule'", nil))
}

func TestResolveStateDir_AvoidsWatchedDirectories(t *testing.T) {
	home := t.TempDir()
	link := filepath.Join(t.TempDir(), "link")
	require.NoError(t, os.Symlink(home, link))
	t.Setenv("STATE_DIRECTORY", "")
	t.Setenv("XDG_STATE_HOME", home)
	resolve := func(c Config, hub bool) string {
		dir, err := c.ResolveStateDir(hub)
		require.NoError(t, err)
		return dir
	}
	assert.Equal(t, filepath.Join(home, "monitord"), resolve(Config{Dirs: []string{home + "2"}}, false))
	assert.Equal(t, filepath.Join(home, "monitord-hub"), resolve(Config{}, true))
	assert.NotContains(t, resolve(Config{Dirs: []string{link}}, false), home)
	_, err := (&Config{Dirs: []string{home}, StateDir: filepath.Join(link, "a", "b")}).ResolveStateDir(false)
	require.ErrorContains(t, err, "is inside the watched directory")

	t.Setenv("STATE_DIRECTORY", "/srv/first:/srv/second")
	assert.Equal(t, "/srv/first", resolve(Config{}, false))
}

// In the example, "#key = value" shows a default and "##key = value" an example.
func TestExampleFile_MatchesDefaultsAndListsEveryKey(t *testing.T) {
	example, err := os.ReadFile("../../packaging/monitord.toml")
	require.NoError(t, err)
	uncomment := func(marks string) string {
		return regexp.MustCompile(`(?m)^`+marks+`([a-z\[])`).ReplaceAllString(string(example), "$1")
	}
	assert.Equal(t, mustLoad(t, string(example), nil), mustLoad(t, uncomment("#"), nil))
	asShipped := mustLoad(t, string(example), nil)
	asShipped.Dirs = nil
	assert.Equal(t, Default(), asShipped)

	whole := uncomment("##?")
	mustLoad(t, whole, nil)
	shown := parseDocument("", []byte(whole))
	for _, key := range Keys() {
		if table, _, isInTable := strings.Cut(key, "."); !isInTable || slices.Contains([]string{"webhook", "command", "silence"}, table) {
			continue
		}
		assert.Positive(t, shown.findLine(key, 1), "the example lacks %s", key)
	}
}

func TestDocs_ListEveryKey(t *testing.T) {
	var manual string
	for _, page := range []string{"configuration", "paging"} {
		text, err := os.ReadFile("../../docs/" + page + ".md")
		require.NoError(t, err)
		manual += string(text)
	}
	for _, key := range Keys() {
		if !strings.Contains(manual, "`"+key[strings.LastIndex(key, ".")+1:]+"`") {
			t.Errorf("docs/configuration.md lacks %s", key)
		}
	}
}

func TestLoad_SilenceTimeFormats(t *testing.T) {
	for _, until := range []string{"2030-01-31T18:00:00Z", "2030-01-31 18:00:00", "2030-01-31", "'2030-01-31T18:00:00+08:00'"} {
		c := mustLoad(t, "[[silence]]\nhost='a'\nuntil="+until, nil)
		assert.Equal(t, "2030-01-31", c.Silences[0].Until.Format(time.DateOnly))
	}
}
