package daemon

import (
	"maps"
	"reflect"
	"slices"
	"time"

	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"monitord/internal/alert"
	"monitord/internal/config"
	"monitord/internal/ingest"
	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/internal/store"
)

const (
	ingestSection = "ingest"
	// caughtUpBytes is the number of unread bytes below which the lag is zero.
	caughtUpBytes = 1 << 20
)

// fileSource is the source of `run`: the watched directories.
type fileSource struct {
	log      *zap.Logger
	store    *store.Store
	stateDir string
	config   *config.Config

	live    *ingest.Live
	output  chan messageBatch
	workers *workerGroup
	// checkpoint holds the offsets of the messages that were consumed since the last appendToBatch.
	checkpoint map[string][]byte

	// previousHealth sums the counters of the readers that reloads have replaced.
	previousHealth ingest.Health
	problemCount   int64
	warningLimiter rate.Sometimes
	caughtUpAt     time.Time
}

func newFileSource(d *daemon) (*fileSource, error) {
	f := &fileSource{
		log: d.Log, store: d.store, stateDir: d.stateDir, output: make(chan messageBatch), checkpoint: map[string][]byte{},
		warningLimiter: rate.Sometimes{First: 50, Interval: 10 * time.Second}, caughtUpAt: time.Now(),
	}
	return f, configure(f.prepare, d.Config)
}

// prepare creates a new reader at the committed offsets, if the input settings have changed.
func (f *fileSource) prepare(c *config.Config) (apply func(), err error) {
	inputSettings := func(c *config.Config) []any { return []any{c.Dirs, c.Host, c.Watch, c.Logs} }
	if f.config != nil && reflect.DeepEqual(inputSettings(c), inputSettings(f.config)) {
		return func() {}, nil
	}
	options, err := buildIngestOptions(c, f.stateDir)
	if err != nil {
		return nil, err
	}
	live, err := ingest.NewLive(options)
	if err != nil {
		return nil, err
	}
	err = f.store.Load(ingestSection, func(key string, state []byte) error {
		if err := live.Load(key, state); err != nil {
			f.log.Warn("a stored checkpoint is corrupt; its input is read again", zap.Error(err))
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return func() { f.replaceReader(c, live) }, nil
}

func (f *fileSource) replaceReader(c *config.Config, live *ingest.Live) {
	if f.live != nil {
		f.close()
		f.previousHealth = f.health()
	}
	f.config, f.live = c, live
	f.workers = startWorkers(live.Run, newForwarder(live.Batches(), f.output, f.wrapBatch))
	f.log.Info("watching", zap.Strings("dirs", c.Dirs))
}

func buildIngestOptions(c *config.Config, stateDir string) (ingest.Options, error) {
	options, err := c.IngestOptions()
	options.SpillDir, options.Skip = stateDir, []string{stateDir}
	return options, err
}

func (f *fileSource) wrapBatch(batch ingest.Batch) messageBatch {
	return func(accept func(*model.Message)) { f.consumeBatch(batch, accept) }
}

func (f *fileSource) consumeBatch(batch ingest.Batch, accept func(*model.Message)) {
	for i := range batch.Messages {
		f.recordProblems(batch.Messages[i].Problems)
		accept(&batch.Messages[i])
	}
	if len(batch.Problems) > 0 {
		f.recordProblems(batch.Problems)
		accept(&model.Message{Source: model.Source{Origin: profile.NewStream().Origin}, Problems: batch.Problems})
	}
	maps.Copy(f.checkpoint, batch.Checkpoint)
}

// recordProblems counts problems, and logs them at a limited rate. The report lists all.
func (f *fileSource) recordProblems(problems []profile.InputError) {
	f.problemCount += int64(len(problems))
	for _, p := range problems {
		f.warningLimiter.Do(func() { f.log.Warn(alert.EscapeControlCharacters(p.Path + ": " + p.Message)) })
	}
}

func (f *fileSource) batches() <-chan messageBatch { return f.output }

func (f *fileSource) isLagging(job string) bool { return f.live.Behind(job) }

func (f *fileSource) appendToBatch(batch *store.Batch, _ time.Time, _ bool) error {
	batch.Merge(ingestSection, f.checkpoint)
	f.checkpoint = map[string][]byte{}
	return nil
}

func (f *fileSource) markCommitted() {}

func (f *fileSource) health() ingest.Health {
	h := f.live.Health()
	h.BytesRead += f.previousHealth.BytesRead
	h.ShedBytes += f.previousHealth.ShedBytes
	h.MetadataCalls += f.previousHealth.MetadataCalls
	return h
}

func (f *fileSource) fillStatus(s *Status) {
	h := f.health()
	s.Watching, s.Files, s.Problems = f.config.Dirs, int64(h.Streams+h.Pending), f.problemCount
	s.ReadBytes, s.ShedBytes, s.MetadataCalls = h.BytesRead, h.ShedBytes, h.MetadataCalls
	s.ActiveProblems = slices.Concat(h.Unreadable, h.Warnings)
	for _, unread := range h.Lag {
		s.UnreadBytes += unread
	}
	if s.UnreadBytes < caughtUpBytes {
		f.caughtUpAt = s.Time
	}
	s.LagSeconds = s.Time.Sub(f.caughtUpAt).Seconds()
}

func (f *fileSource) close() { stopWorkers(f.workers) }
