package relay

import (
	"context"
	"fmt"
	"maps"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest"

	"monitord/internal/servertest"
	"monitord/internal/store"
)

const testTimeout = 2 * time.Minute

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func freeAddr(tb testing.TB) string {
	tb.Helper()
	addr, err := servertest.FreeAddr()
	require.NoError(tb, err)
	return addr
}

func newListenSettings(tb testing.TB) Settings {
	tb.Helper()
	settings := DefaultSettings()
	settings.Listen = freeAddr(tb)
	return settings
}

func waitUntil(tb testing.TB, condition func() bool) {
	tb.Helper()
	require.Eventually(tb, condition, testTimeout, 5*time.Millisecond)
}

// runInBackground runs run until the returned function is called or the test ends.
func runInBackground(tb testing.TB, run func(context.Context), after func()) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { run(ctx) })
	stop = sync.OnceFunc(func() {
		cancel()
		running.Wait()
		after()
	})
	tb.Cleanup(stop)
	return stop
}

type node struct {
	*Publisher
	tb     testing.TB
	outbox *store.Store
	stop   func()
}

func startNode(tb testing.TB, servers, dir string, settings Settings) *node {
	tb.Helper()
	outbox, err := store.Open(dir, store.DefaultSettings(), zap.NewNop())
	require.NoError(tb, err)
	p, err := NewPublisher(servers, "node001", settings, outbox, zaptest.NewLogger(tb))
	require.NoError(tb, err)
	return &node{p, tb, outbox, runInBackground(tb, p.Run, func() { require.NoError(tb, outbox.Close()) })}
}

func (n *node) commit() {
	var batch store.Batch
	require.NoError(n.tb, n.Enqueue(&batch, []byte("heartbeat")))
	require.NoError(n.tb, n.outbox.Commit(&batch))
}

// send commits each message in an envelope of its own.
func (n *node) send(job string, messages ...string) {
	for _, message := range messages {
		n.Add(job, []byte(message))
		n.commit()
	}
}

func (n *node) waitForDelivery() {
	n.tb.Helper()
	waitUntil(n.tb, func() bool { return n.Status().WaitingBytes == 0 })
}

type hub struct {
	*Consumer
	tb    testing.TB
	state map[string][]byte
	stop  func()
}

func startHub(tb testing.TB, settings Settings, dir string, state map[string][]byte) *hub {
	tb.Helper()
	c, err := NewConsumer(settings, dir, zaptest.NewLogger(tb))
	require.NoError(tb, err)
	h := &hub{Consumer: c, tb: tb, state: map[string][]byte{}}
	for key, value := range state {
		require.NoError(tb, c.Load(key, value))
		h.state[key] = value
	}
	h.stop = runInBackground(tb, c.Run, c.Close)
	return h
}

func (h *hub) receiveEnvelope() *Envelope {
	h.tb.Helper()
	timeout := time.After(testTimeout)
	for {
		select {
		case d := <-h.Deliveries():
			if e := h.Accept(d); e != nil {
				return e
			}
		case <-timeout:
			h.tb.Fatalf("no envelope arrived: %+v", h.Status())
		}
	}
}

// requireMessages requires that exactly these messages arrive next.
func (h *hub) requireMessages(expected ...string) {
	h.tb.Helper()
	var actual []string
	for len(actual) < len(expected) {
		for _, message := range h.receiveEnvelope().Messages {
			actual = append(actual, string(message))
		}
	}
	require.Equal(h.tb, expected, actual)
}

func (h *hub) save() {
	changes, err := h.Save()
	require.NoError(h.tb, err)
	maps.Copy(h.state, changes)
}

func (h *hub) commit() {
	h.save()
	h.AckSaved()
}

// countStored returns the number of envelopes in NATS, or -1.
func (h *hub) countStored() int {
	stream, err := h.connection.js.Stream(context.Background(), streamName)
	if err != nil {
		return -1
	}
	return int(stream.CachedInfo().State.Msgs)
}

func makeMessages(from, to int) (messages []string) {
	for i := from; i < to; i++ {
		messages = append(messages, fmt.Sprint("message ", i))
	}
	return messages
}
