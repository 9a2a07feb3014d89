package watch

import (
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestScan_AppliesIncludeAndExcludePatterns(t *testing.T) {
	dir := t.TempDir() + "/checkpoints"
	for _, name := range []string{"a.log", "data/b.log", "msmonitor-checkpoint/c.log", "job/checkpoint-500/d.log", ".git/e.log",
		"cluster_analysis_output/f.log", "x_ascend_pt/PROF_1/g.log", "job/h.bin"} {
		appendFile(t, dir+"/"+name, "")
	}
	scan := func(include, exclude []string) (names string) {
		s := DefaultSettings()
		s.Include, s.Exclude = include, exclude
		listing, err := newTree(t, s, dir).Scan(t.Context(), dir)
		require.NoError(t, err)
		for _, f := range listing.Files {
			names += f.Path[len(f.Path)-5:][:1]
		}
		return names
	}
	assert.Equal(t, "abc", scan(nil, nil))
	assert.Equal(t, "ac", scan(nil, []string{"data/"}))
	assert.Equal(t, "c", scan(nil, []string{"data/**", dir + "/a.*"}))
	assert.Equal(t, "ab", scan([]string{"data", "a.*"}, nil))
	assert.ErrorContains(t, Settings{MetadataBudget: 1, Exclude: []string{"["}}.Validate(), "exclude")
}

func TestOpen_StaysInsideSymlinkedRoot(t *testing.T) {
	dir := t.TempDir()
	appendFile(t, dir+"/real/a.log", "")
	appendFile(t, dir+"/secret/b.log", "")
	require.NoError(t, os.Symlink("real", dir+"/root"))
	require.NoError(t, os.Symlink("../secret", dir+"/real/out"))
	require.NoError(t, syscall.Mkfifo(dir+"/real/pipe.log", 0o600))
	tree := newTree(t, DefaultSettings(), dir+"/root")
	assert.NoError(t, tree.CheckReadable(dir+"/root/a.log"))
	assert.Error(t, tree.CheckReadable(dir+"/root/out/b.log"))
	assert.Error(t, tree.CheckReadable(dir+"/root/../secret/b.log"))
	assert.ErrorIs(t, tree.CheckReadable(dir+"/root/pipe.log"), ErrNotRegular)
}

func TestTail_ReturnsEachLineOnce(t *testing.T) {
	dir := t.TempDir()
	tree, path := newTree(t, DefaultSettings(), dir), dir+"/a.log"
	rapid.Check(t, func(r *rapid.T) {
		require.NoError(r, os.WriteFile(path, nil, 0o600))
		var position Position
		var expected, actual strings.Builder
		for _, length := range rapid.SliceOfN(rapid.SampledFrom([]int{-1, -1, 1, 200, chunkSize}), 0, 12).Draw(r, "pieces") {
			piece := "\n"
			if length > 0 {
				piece = strings.Repeat("x", length)
			}
			appendFile(t, path, piece)
			expected.WriteString(piece)
			tail, err := tree.openTail(path, position, Framing{MaxLength: 16 * chunkSize}, nil)
			require.NoError(r, err)
			for chunk := (Chunk{}); !chunk.atEnd; position = tail.Position {
				chunk, err = tail.next()
				require.NoError(r, err)
				require.EqualValues(r, strings.Count(actual.String(), "\n")+1, chunk.FirstLine)
				actual.Write(chunk.Lines)
			}
			tail.close()
		}
		require.Equal(r, expected.String()[:strings.LastIndexByte(expected.String(), '\n')+1], actual.String())
	})
}

// readAll returns the content that framing yields from at on, and advances at.
func readAll(t *testing.T, tree *Tree, path string, position *Position, framing Framing) (content string) {
	tail, err := tree.openTail(path, *position, framing, nil)
	require.NoError(t, err)
	defer tail.close()
	for chunk := (Chunk{}); !chunk.atEnd; *position = tail.Position {
		chunk, err = tail.next()
		require.NoError(t, err)
		content += string(chunk.Lines)
	}
	return content
}

func TestTail_Framing(t *testing.T) {
	// A record is a length byte and as many bytes. One longer than 8 is skipped.
	splitRecord := func(data []byte, _ bool) int {
		switch {
		case len(data) > 0 && data[0] > 8:
			return max(1+int(data[0]), len(data)+1)
		case len(data) > 0 && int(data[0]) < len(data):
			return 1 + int(data[0])
		}
		return 0
	}
	for name, c := range map[string]struct {
		framing          Framing
		writes, expected []string
	}{
		"records": {
			Framing{MaxLength: 8, Split: splitRecord},
			[]string{"\x02\x00", "\n\x01a\x09", "123456789"}, []string{"", "\x02\x00\n\x01a", ""},
		},
		"carriage returns": {
			Framing{MaxLength: 8, SplitAtCR: true}, []string{"a\nb\rc", "d\r", "\ne"}, []string{"a\nb\r", "cd\r", "\n"},
		},
	} {
		dir := t.TempDir()
		tree, path := newTree(t, DefaultSettings(), dir), dir+"/a.log"
		var position Position
		for i, text := range c.writes {
			appendFile(t, path, text)
			assert.Equal(t, c.expected[i], readAll(t, tree, path, &position, c.framing), "%s, write %d", name, i)
		}
	}
}
