// Package influx writes line protocol from the outbox to InfluxDB 1, 2 or 3.
package influx

import (
	"bytes"
	"context"
	"net/http"
	"regexp"
	"strconv"
	"strings"

	"github.com/klauspost/compress/snappy"
	"go.uber.org/zap"

	"monitord/internal/store"
	"monitord/sink/delivery"
	"monitord/sink/internal/httpclient"
)

const (
	// entryBytes is the size of the line protocol in one outbox entry, before Snappy compression.
	entryBytes = 256 << 10
	// batchBytes bounds the entries of one delivery, and requestBytes one request. InfluxDB 3 takes a
	// second to answer any write, so requests must be large.
	batchBytes   = 1 << 20
	requestBytes = 5 << 20
)

// Writer writes points through the outbox, alerts before metrics. To change its settings, stop it and
// run a new one.
type Writer struct {
	client          *client
	alerts, metrics *store.Queue
	worker          *delivery.Worker
	// maxRequestBytes is reduced after each HTTP 413 response.
	maxRequestBytes int
}

// NewWriter requires settings.URL. It reads the token and the CA file, and does not contact the
// server.
func NewWriter(settings Settings, outbox *store.Store, log *zap.Logger) (*Writer, error) {
	client, err := newClient(settings)
	if err != nil {
		return nil, err
	}
	w := &Writer{
		client: client, maxRequestBytes: requestBytes,
		alerts: outbox.Queue("influx/alerts", store.Alerts), metrics: outbox.Queue("influx/metrics", store.Metrics),
	}
	w.worker = delivery.New("influxdb", log.With(zap.String("url", settings.Address())),
		delivery.Route{Queue: w.alerts, MaxBytes: batchBytes, Deliver: (&batchWriter{Writer: w}).writeNext},
		delivery.Route{Queue: w.metrics, MaxBytes: batchBytes, Deliver: (&batchWriter{Writer: w}).writeNext})
	return w, nil
}

// Enqueue copies line protocol, one point a line, into the batch. Committing
// the batch starts the delivery.
func (w *Writer) Enqueue(batch *store.Batch, alerts, points []byte) {
	enqueueLines(batch, w.alerts, alerts)
	enqueueLines(batch, w.metrics, points)
}

func enqueueLines(batch *store.Batch, queue *store.Queue, lines []byte) {
	var scratch []byte
	for len(lines) > 0 {
		end := len(lines)
		if end > entryBytes {
			end = entryBytes + bytes.IndexByte(lines[entryBytes:], '\n') + 1
		}
		scratch = snappy.Encode(scratch[:cap(scratch)], lines[:end])
		batch.Append(queue, bytes.Clone(scratch), bytes.Count(lines[:end], []byte("\n")))
		lines = lines[end:]
	}
}

// Run delivers until ctx is cancelled, and then drains the queues.
func (w *Writer) Run(ctx context.Context) {
	defer w.client.http.Close()
	w.worker.Run(ctx)
}

// Status may be called from any goroutine.
func (w *Writer) Status() delivery.Status { return w.worker.Status() }

// batchWriter writes one batch, and isolates rejected lines by bisection. A point is only ever
// rewritten with identical bytes, which is idempotent on all InfluxDB versions.
type batchWriter struct {
	*Writer
	// chunks is a stack of the lines that remain to be written.
	chunks []string
	// rejectedLines were each rejected in a request of their own. reason is the latest error.
	rejectedLines []string
	reason        error
	// serverVerified is set once the server has accepted a probe after a rejection.
	serverVerified bool
}

// writeNext makes one request, which bounds how long metrics can delay an alert.
func (b *batchWriter) writeNext(ctx context.Context, entries []store.Entry) error {
	if len(b.chunks) == 0 && len(b.rejectedLines) == 0 {
		b.decompress(entries)
	}
	if len(b.chunks) > 0 {
		if err := b.writeChunk(ctx); err != nil {
			return err
		}
	}
	if len(b.chunks) > 0 {
		return delivery.ErrUnfinished
	}
	if len(b.rejectedLines) > 0 {
		rejectedLines := b.rejectedLines
		b.rejectedLines = nil
		if err := b.verifyServer(ctx); err != nil {
			b.chunks = rejectedLines
			return err
		}
		b.worker.Reject(len(rejectedLines), delivery.Truncate(rejectedLines[len(rejectedLines)-1], delivery.MaxQuotedBytes), b.reason)
	}
	b.chunks, b.serverVerified = nil, false
	return nil
}

func (b *batchWriter) decompress(entries []store.Entry) {
	var all strings.Builder
	var scratch []byte
	for _, entry := range entries {
		lines, err := snappy.Decode(scratch[:cap(scratch)], entry.Data)
		if err != nil {
			b.worker.Reject(entry.Items, "", err)
			continue
		}
		all.Write(lines)
		scratch = lines
	}
	if all.Len() > 0 {
		b.chunks = []string{all.String()}
	}
}

func (b *batchWriter) writeChunk(ctx context.Context) error {
	chunk := b.topChunk()
	if len(chunk) > b.maxRequestBytes && b.bisect() {
		return nil
	}
	err := b.client.write(ctx, chunk)
	statusError := httpclient.AsPermanentError(err)
	if err != nil && statusError == nil {
		return err
	}
	if statusError != nil {
		tooLarge := statusError.Code == http.StatusRequestEntityTooLarge
		switch dropped := parseDroppedCount(statusError); {
		case dropped > 0:
			b.worker.Reject(dropped, "", statusError)
		case !b.serverVerified:
			return b.verifyServer(ctx) // The next call retries the same chunk.
		case b.bisect():
			if tooLarge {
				b.maxRequestBytes = max(len(chunk)/2, min(b.maxRequestBytes, 64<<10))
			}
			return nil
		default:
			b.rejectedLines, b.reason = append(b.rejectedLines, chunk), statusError
		}
	}
	b.chunks = b.chunks[:len(b.chunks)-1]
	return nil
}

// verifyServer distinguishes an invalid point from a server that rejects every write, for example
// because org is missing. Only the former justifies dropping data.
func (b *batchWriter) verifyServer(ctx context.Context) error {
	err := b.client.probe(ctx)
	if statusError := httpclient.AsPermanentError(err); statusError != nil && parseDroppedCount(statusError) > 0 {
		err = nil
	}
	b.serverVerified = err == nil
	return err
}

func (b *batchWriter) topChunk() string { return b.chunks[len(b.chunks)-1] }

// bisect splits the top chunk at a line boundary. It returns false if the chunk is a single line.
func (b *batchWriter) bisect() bool {
	chunk := b.topChunk()
	middle := len(chunk) / 2
	splitIndex := strings.LastIndexByte(chunk[:middle], '\n') + 1
	if splitIndex == 0 {
		splitIndex = strings.IndexByte(chunk, '\n') + 1
	}
	if splitIndex == 0 || splitIndex == len(chunk) {
		return false
	}
	b.chunks = append(b.chunks[:len(b.chunks)-1], chunk[splitIndex:], chunk[:splitIndex])
	return true
}

var partialWritePattern = regexp.MustCompile(`(?s)partial write.* dropped=(\d+)`)

// parseDroppedCount returns the number of points that InfluxDB 1 or 2 dropped from a partial write.
// Historic output can be entirely outside the retention period, and bisection would cost two requests
// per point.
func parseDroppedCount(statusError *httpclient.StatusError) int {
	match := partialWritePattern.FindStringSubmatch(statusError.Body)
	if match == nil {
		return 0
	}
	dropped, _ := strconv.Atoi(match[1])
	return dropped
}
