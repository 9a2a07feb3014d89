package trainlog

import (
	"encoding/binary"
	"strings"

	"monitord/internal/profile"
	"monitord/internal/profile/signature"
)

// eventLine is a line that contains a marker's phrase.
type eventLine struct {
	prefix
	// line is the whole line, and body the part after its prefixes.
	line, body []byte
	// before and after are the parts of body on either side of the phrase.
	before, after []byte
}

// marker selects the parser of a line by a phrase of at least minPhraseLength bytes.
type marker struct {
	phrase string
	read   func(*decoder, *eventLine)
}

func listMarkers() []marker {
	finished := func(d *decoder, l *eventLine) { d.readTrainerEnd(l, profile.EndFinished, "finished") }
	checkpointStarted := func(d *decoder, l *eventLine) { d.readCheckpoint(l, profile.CheckpointStarted) }
	checkpointFinished := func(d *decoder, l *eventLine) { d.readCheckpoint(l, profile.CheckpointFinished) }
	markers := []marker{
		{tracebackHeader, (*decoder).readTracebackHeader},
		{"Error executing job with overrides", (*decoder).expectUncaughtTraceback},
		{" terminated with the following error", (*decoder).expectUncaughtTraceback},
		{"Exception ignored ", (*decoder).expectIgnoredTraceback},
		{"--- Logging error ---", (*decoder).expectIgnoredTraceback},
		{"During handling of the above exception", (*decoder).expectChainedTraceback},
		{"The above exception was the direct cause", (*decoder).expectChainedTraceback},
		{"terminate called after throwing an instance of '", (*decoder).readTerminateMessage},
		{"thread terminated with exception", (*decoder).readWatchdogError},
		{"Fatal Python error: ", (*decoder).readFatalSignal},
		{"Segmentation fault", (*decoder).readFatalSignal},
		{"(core dumped)", (*decoder).readFatalSignal},
		{" Killed      ", (*decoder).readFatalSignal},

		{"Setting OMP_NUM_THREADS environment variable", (*decoder).readLauncherStart},
		{"will restart worker group", (*decoder).readLauncherStart},
		{" closing signal SIG", (*decoder).readClosingSignal},
		{"failed (exitcode:", (*decoder).readWorkerFailure},
		{"Root Cause (first observed failure)", (*decoder).readSummaryRootCause},
		{"  time      : ", (*decoder).readSummaryTime},
		{"  host      : ", (*decoder).readSummaryHost},
		{"  rank      : ", (*decoder).readSummaryRank},
		{"  exitcode  : ", (*decoder).readSummaryExitCode},
		{" death signal, shutting down workers", (*decoder).readLauncherSignal},
		{"Main process received SIG", (*decoder).readLauncherSignal},
		{"*** SIGTERM received at time=", (*decoder).readLauncherSignal},
		{"Detected KeyboardInterrupt", (*decoder).readLauncherSignal},
		{"] exits with return code = ", (*decoder).readDeepSpeedExit},
		{" exit with exception", (*decoder).readMsrunExit},

		{" CANCELLED AT ", (*decoder).readSlurmCancellation},
		{"srun: error: ", (*decoder).readSrunError},
		{" oom-kill event", (*decoder).readSlurmOOMKill},
		{" oom_kill event", (*decoder).readSlurmOOMKill},
		{"exceeded memory limit", (*decoder).readSlurmOOMKill},
		{"srun: Job step aborted", (*decoder).readSrunTermination},
		{"srun: Terminating ", (*decoder).readSrunTermination},
		{"srun: Force Terminated", (*decoder).readSrunTermination},

		{"worker group successfully finished", finished},
		{"All workers successfully exit", finished},
		{" exits successfully.", finished},
		{"Training Over!", finished},
		{"- Training completed", finished},
		{"Training completed. Do not forget", finished},
		{"[after training is done]", finished},
		{"{'train_runtime': ", finished},
		{"***** train metrics *****", finished},
		{"`Trainer.fit` stopped: ", finished},
		{"Final validation metrics", finished},
		{"[exiting program ", func(d *decoder, l *eventLine) {
			d.readTrainerEnd(l, profile.EndCancelled, "stopped by the trainer")
		}},

		{"aving checkpoint", checkpointStarted},
		{"aving model checkpoint", checkpointStarted},
		{"Saving the checkpoint", checkpointStarted},
		{"Saving ckpt", checkpointStarted},
		{"Start to save checkpoint", checkpointStarted},
		{"aved checkpoint", checkpointFinished},
		{"heckpoint saved", checkpointFinished},
		{"Finished saving the checkpoint", checkpointFinished},

		{"using world size: ", (*decoder).readWorldSize},
		{"dist_world_size=", (*decoder).readWorldSize},
		{"processes registered. Starting with ", (*decoder).readWorldSize},
		{"Rank 0] step=", func(d *decoder, l *eventLine) { d.readDeepSpeedLine(l.line, l.after) }},
		{"{'eval_loss': ", func(d *decoder, l *eventLine) { d.readEvaluationLine(l.after) }},
	}
	// A shorter phrase is matched only within a recognised error message.
	for _, s := range signature.Builtin {
		for _, phrase := range s.Phrases {
			if len(phrase) >= minPhraseLength {
				markers = append(markers, marker{phrase, (*decoder).readLoggedError})
			}
		}
	}
	return markers
}

// A search for each phrase in each line would dominate the decoding time. Instead, the
// 4-gram at every markerStride bytes of a line is looked up among the 4-grams at
// markerStride consecutive offsets of each phrase: any occurrence of a phrase covers one.
const (
	markerStride    = 8
	gramLength      = 4
	minPhraseLength = markerStride + gramLength - 1
	gramHashBits    = 16
)

// markerIndex is a q-gram index of markers.
type markerIndex struct {
	markers []marker
	// filter has a bit for the hash of each indexed 4-gram. It fits in the L1 cache.
	filter [1 << gramHashBits / 64]uint64
	// sites is keyed by the hash divided by 64.
	sites [1 << gramHashBits / 64][]gramSite
}

// gramSite is the position of a 4-gram within a phrase.
type gramSite struct {
	marker, offset int
	// head holds the phrase's first 8 bytes.
	head uint64
}

func newMarkerIndex(markers []marker) *markerIndex {
	index := &markerIndex{markers: markers}
	for i, m := range markers {
		// The filter's hit rate decides the speed, so the least common part of the phrase is indexed.
		start := findRarestWindow(m.phrase)
		for offset := start; offset < start+markerStride; offset++ {
			hash := hashGram([]byte(m.phrase[offset:]))
			index.filter[hash/64] |= 1 << (hash % 64)
			index.sites[hash/64] = append(index.sites[hash/64], gramSite{i, offset, binary.LittleEndian.Uint64([]byte(m.phrase))})
		}
	}
	return index
}

// frequentText holds the words that occur in most lines of a training log.
const frequentText = " iteration      consumed samples: elapsed time per iteration (ms): throughput per GPU learning rate: " +
	"global batch size: lm loss: loss scale: grad norm: number of skipped iterations: number of nan iterations: " +
	"- mindformers[core/callback/callback.py] - INFO - Epoch: step: per_step_time: overflow cond: False, memory: root -"

// findRarestWindow returns the start of the minPhraseLength bytes of phrase that have the fewest 4-grams of frequentText.
func findRarestWindow(phrase string) (best int) {
	countFrequentGrams := func(start int) (count int) {
		for offset := start; offset < start+markerStride; offset++ {
			count += strings.Count(frequentText, phrase[offset:offset+gramLength])
		}
		return count
	}
	bestCount := countFrequentGrams(0)
	for start := 1; start+minPhraseLength <= len(phrase) && bestCount > 0; start++ {
		if count := countFrequentGrams(start); count < bestCount {
			best, bestCount = start, count
		}
	}
	return best
}

func hashGram(text []byte) uint32 {
	return binary.LittleEndian.Uint32(text) * 0x9e3779b1 >> (32 - gramHashBits)
}

// find returns the marker in line that is listed first, and the index of its phrase, or nil.
func (x *markerIndex) find(line []byte) (found *marker, phraseIndex int) {
	best := len(x.markers)
	for index := 0; index+gramLength <= len(line); index += markerStride {
		hash := hashGram(line[index : index+gramLength])
		if x.filter[hash/64]&(1<<(hash%64)) == 0 {
			continue
		}
		for _, site := range x.sites[hash/64] {
			start := index - site.offset
			if start < 0 || start+minPhraseLength > len(line) || binary.LittleEndian.Uint64(line[start:]) != site.head {
				continue
			}
			if site.marker < best && hasPrefix(line[start:], x.markers[site.marker].phrase) {
				best, found, phraseIndex = site.marker, &x.markers[site.marker], start
			}
		}
	}
	return found, phraseIndex
}
