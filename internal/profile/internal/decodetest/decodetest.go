// Package decodetest holds the shared helpers of the decoders' tests.
package decodetest

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"

	"monitord/internal/profile"
)

// DecodeLines decodes text as a whole tailed file.
func DecodeLines(tb testing.TB, format profile.Format, path, text string) *profile.Stream {
	tb.Helper()
	out := profile.NewStream()
	require.NoError(tb, format.NewLineDecoder(out).Decode(path, 1, []byte(text)))
	return out
}

// TakeErrorMessages takes the stream's problems, and returns their messages.
func TakeErrorMessages(out *profile.Stream) []string {
	var messages []string
	for _, p := range out.TakeProblems() {
		messages = append(messages, p.Message)
	}
	return messages
}

// CountKinds counts the stream's records.
func CountKinds(out *profile.Stream) map[profile.Kind]int {
	counts := make(map[profile.Kind]int)
	for _, r := range out.Records {
		counts[r.Kind]++
	}
	return counts
}

// RequireInvariants checks the invariants that a stream must satisfy for any input.
func RequireInvariants(tb testing.TB, out *profile.Stream) {
	tb.Helper()
	require.Less(tb, out.Origin.Rank, profile.MaxRanks)
	require.GreaterOrEqual(tb, out.Origin.Rank, profile.Unknown)
	for _, r := range out.Records {
		require.NotZero(tb, r.Kind)
		require.GreaterOrEqual(tb, r.Duration(), int64(0))
		require.GreaterOrEqual(tb, r.End+out.Shift, r.End)
		require.GreaterOrEqual(tb, r.Bytes, int64(0))
		require.Less(tb, int(max(r.Name, r.Group)), out.Names.Len())
	}
}

// FuzzLines checks that any input decodes to valid records, which are equal whether it is decoded at once or
// line by line.
func FuzzLines(f *testing.F, format profile.Format, path string) {
	f.Fuzz(func(t *testing.T, text []byte) {
		text = append(bytes.Clone(text), '\n')
		whole, split := profile.NewStream(), profile.NewStream()
		_ = format.NewLineDecoder(whole).Decode(path, 1, text) // the invariants also hold after a format mismatch
		decoder, number := format.NewLineDecoder(split), int64(1)
		for line := range bytes.Lines(text) {
			_ = decoder.Decode(path, number, line)
			number++
		}
		RequireInvariants(t, whole)
		require.Equal(t, whole, split)
	})
}

// BenchmarkLines times the decoding of a thousand copies of text.
func BenchmarkLines(b *testing.B, format profile.Format, path, text string) {
	lines := bytes.Repeat([]byte(text), 1000)
	out, records := profile.NewStream(), 0
	out.Drain = func(batch []profile.Record) { records += len(batch) }
	decoder := format.NewLineDecoder(out)
	b.SetBytes(int64(len(lines)))
	b.ReportAllocs()
	for b.Loop() {
		require.NoError(b, decoder.Decode(path, 1, lines))
	}
	b.ReportMetric(float64(records)/b.Elapsed().Seconds(), "records/s")
}
