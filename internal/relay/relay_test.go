package relay

import (
	"bytes"
	"encoding/hex"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/zap"

	"monitord/internal/codec"
	"monitord/internal/servertest"
)

func randomBytes(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

func TestRelay_RetainsEnvelopeUntilCommit(t *testing.T) {
	h := startHub(t, newListenSettings(t), t.TempDir(), nil)
	n := startNode(t, h.Address(), t.TempDir(), DefaultSettings())
	const job = "team a/run.>*\xff"
	n.Add(job, []byte("a"))
	n.Add(job, []byte("b"))
	n.commit()
	require.Equal(t, &Envelope{
		Node: "node001", Job: job, Messages: [][]byte{[]byte("a"), []byte("b")}, Health: []byte("heartbeat"), Sender: n.sender, Seq: 1,
	}, h.receiveEnvelope())

	h.AckSaved() // of a commit that did not cover the envelope
	require.NoError(t, h.connection.conn.Flush())
	require.Equal(t, 1, h.countStored())
	h.commit()
	waitUntil(t, func() bool { return h.countStored() == 0 })

	waitUntil(t, func() bool { return n.Status().Delivered == 2 })
	n.SendHeartbeat("idle")
	n.commit()
	heartbeat := h.receiveEnvelope()
	require.Equal(t, "idle", heartbeat.Job)
	require.Empty(t, heartbeat.Messages)
	require.Equal(t, Status{Connected: true, Accepted: 2}, h.Status())
	require.NoError(t, Probe(t.Context(), h.Address(), DefaultSettings()))
}

func TestPublisher_StartsBeforeHub(t *testing.T) {
	settings, dir := newListenSettings(t), t.TempDir()
	require.Error(t, Probe(t.Context(), settings.Listen, settings))
	n := startNode(t, "nats://"+settings.Listen, dir, settings)
	n.send("job", makeMessages(0, 5)...)
	waitUntil(t, func() bool { return strings.Contains(n.Status().Error, "not connected") })
	backlog := n.Status().WaitingBytes
	n.SendHeartbeat("job")
	n.commit()
	require.Equal(t, backlog, n.Status().WaitingBytes, "heartbeats do not accumulate")
	n.stop()

	n = startNode(t, settings.Listen, dir, settings)
	n.send("job", makeMessages(5, 10)...)
	startHub(t, settings, t.TempDir(), nil).requireMessages(makeMessages(0, 10)...)
}

func TestConsumer_RedeliversUncommittedEnvelopesInOrder(t *testing.T) {
	settings, dir := newListenSettings(t), t.TempDir()
	h := startHub(t, settings, dir, nil)
	n := startNode(t, h.Address(), t.TempDir(), settings)
	n.send("job", makeMessages(0, 30)...)
	h.requireMessages(makeMessages(0, 10)...)
	h.commit()
	h.requireMessages(makeMessages(10, 20)...)
	h.save() // committed, and never acknowledged
	h.requireMessages(makeMessages(20, 25)...)
	n.waitForDelivery()
	h.stop()

	n.send("job", makeMessages(30, 40)...)
	h = startHub(t, settings, dir, h.state)
	h.requireMessages(makeMessages(20, 40)...)
	require.GreaterOrEqual(t, h.Status().Repeated, int64(10))
	h.commit()
	waitUntil(t, func() bool { return h.countStored() == 0 })
}

func TestPublisher_ResendsAfterServerDataLoss(t *testing.T) {
	settings := newListenSettings(t)
	h := startHub(t, settings, t.TempDir(), nil)
	n := startNode(t, h.Address(), t.TempDir(), settings)
	n.send("job", makeMessages(0, 5)...)
	h.requireMessages(makeMessages(0, 2)...)
	h.commit()
	n.waitForDelivery()
	h.stop()

	h = startHub(t, settings, t.TempDir(), h.state) // with none of the server's files
	n.send("job", makeMessages(5, 7)...)
	h.requireMessages(makeMessages(2, 7)...)
	require.Zero(t, h.Status().Lost)
}

func TestConsumer_NewSenderIsNotDuplicate(t *testing.T) {
	h := startHub(t, newListenSettings(t), t.TempDir(), nil)
	for _, message := range makeMessages(0, 2) {
		n := startNode(t, h.Address(), t.TempDir(), DefaultSettings())
		n.send("job", message)
		h.requireMessages(message)
		n.stop()
	}
}

func encodeEnvelope(t *testing.T, value any) []byte {
	t.Helper()
	plain, err := codec.Marshal(value)
	require.NoError(t, err)
	return compressor().EncodeAll(plain, []byte{version})
}

func TestConsumer_CountsMalformedDuplicateAndLostEnvelopes(t *testing.T) {
	h := startHub(t, newListenSettings(t), t.TempDir(), nil)
	waitUntil(t, func() bool { return h.Status().Connected })
	first := encodeEnvelope(t, Envelope{Job: "job", Sender: 7, Seq: 1, Messages: [][]byte{[]byte("first")}})
	for _, data := range [][]byte{
		first, nil, []byte("hello"), first[:len(first)-3], append([]byte{version + 1}, first[1:]...),
		encodeEnvelope(t, "text"), encodeEnvelope(t, Envelope{}), encodeEnvelope(t, Envelope{Seq: 1, Health: make([]byte, maxDecoded)}), first,
		encodeEnvelope(t, map[string]any{"Job": "job", "Sender": 7, "Seq": 4, "Messages": [][]byte{[]byte("later")}, "AddedField": 1}),
	} {
		_, err := h.connection.js.Publish(t.Context(), subjectOf(0), data)
		require.NoError(t, err)
	}
	h.requireMessages("first", "later")
	status := h.Status()
	require.Equal(t, []int64{2, 7, 1, 2}, []int64{status.Accepted, status.Refused, status.Repeated, status.Lost})
	h.commit()
	waitUntil(t, func() bool { return h.countStored() == 0 })
}

func TestDecodeEnvelope_Version1(t *testing.T) {
	wire, err := hex.DecodeString("0128b52ffd0400a90100a6644e6f6465616e634a6f62656c6c616d61684d6573736167657381420102664865616c746841036653656e6465720463536571056e6e44f9")
	require.NoError(t, err)
	e, err := decodeEnvelope(wire)
	require.NoError(t, err)
	require.Equal(t, &Envelope{Node: "n", Job: "llama", Messages: [][]byte{{1, 2}}, Health: []byte{3}, Sender: 4, Seq: 5}, e)
	require.Equal(t, "monitord.25", subjectOf(partitionOf(e.Job)))
}

func TestPublisher_SplitsBatchAndSkipsOversizedMessage(t *testing.T) {
	h := startHub(t, newListenSettings(t), t.TempDir(), nil)
	n := startNode(t, h.Address(), t.TempDir(), DefaultSettings())
	data := randomBytes(maxPayload + 1)
	n.Add("job", data)
	for part := range 10 {
		n.Add("job", data[part*200_000:][:200_000])
	}
	n.commit()
	var actual []byte
	for range 5 {
		actual = append(actual, bytes.Join(h.receiveEnvelope().Messages, nil)...)
	}
	require.Equal(t, data[:2_000_000], actual)
	require.EqualValues(t, 1, n.Status().Rejected)
}

func TestCheckListen_NonLoopbackAddressRequiresToken(t *testing.T) {
	t.Setenv("NATS_TOKEN", "")
	settings := DefaultSettings()
	require.NoError(t, settings.CheckListen())
	for _, settings.Listen = range []string{":4222", "0.0.0.0:4222", "[::]:4222", "192.0.2.1:4222", "hub.example:4222"} {
		require.ErrorIs(t, settings.CheckListen(), ErrTokenRequired, settings.Listen)
	}
	t.Setenv("NATS_TOKEN", "secret")
	require.NoError(t, settings.CheckListen())
}

func TestEmbeddedServer_AnonymousClientCanPublishButNotRead(t *testing.T) {
	h := startHub(t, newListenSettings(t), t.TempDir(), nil)
	client, err := dial(h.Address(), "local user", nil)
	require.NoError(t, err)
	defer client.conn.Close()
	subscription, err := client.conn.SubscribeSync(subjectPrefix + ">")
	require.NoError(t, err)
	require.NoError(t, client.conn.Flush())
	require.ErrorContains(t, client.conn.LastError(), "Permissions Violation")

	startNode(t, h.Address(), t.TempDir(), DefaultSettings()).send("job", "private")
	h.requireMessages("private")
	require.NoError(t, client.conn.Flush())
	pendingCount, _, _ := subscription.Pending()
	require.LessOrEqual(t, pendingCount, 0)
}

func TestRelay_TokenAndTLS(t *testing.T) {
	dir := t.TempDir()
	settings := newListenSettings(t)
	settings.TokenFile = filepath.Join(dir, "token")
	require.NoError(t, os.WriteFile(settings.TokenFile, []byte("right-secret\r\n"), 0o600))
	var err error
	settings.CertFile, settings.KeyFile, err = servertest.WriteCertificate(dir)
	require.NoError(t, err)
	h := startHub(t, settings, dir, nil)

	t.Setenv("NATS_TOKEN", "wrong-secret")
	require.ErrorContains(t, Probe(t.Context(), h.Address(), Settings{TokenFile: settings.TokenFile}), "certificate")
	unauthorized := startNode(t, h.Address(), t.TempDir(), Settings{CAFile: settings.CertFile})
	unauthorized.send("job", "refused")
	waitUntil(t, func() bool { return strings.Contains(unauthorized.Status().Error, "same token") })
	require.NotContains(t, unauthorized.Status().Error, "wrong-secret")

	startNode(t, h.Address(), t.TempDir(), Settings{CAFile: settings.CertFile, TokenFile: settings.TokenFile}).send("job", "authorized")
	h.requireMessages("authorized")
}

func TestNewConsumer_PortInUse(t *testing.T) {
	settings := newListenSettings(t)
	startHub(t, settings, t.TempDir(), nil)
	_, err := NewConsumer(settings, t.TempDir(), zap.NewNop())
	require.ErrorContains(t, err, "address already in use")
}

func TestConsumer_EnforcesStreamSizeLimit(t *testing.T) {
	settings, dir := newListenSettings(t), t.TempDir()
	h := startHub(t, settings, dir, nil)
	n := startNode(t, h.Address(), t.TempDir(), settings)
	for range 8 {
		n.send("job", string(randomBytes(300_000)))
	}
	n.waitForDelivery()
	h.stop()

	settings.MaxMiB = 1
	h = startHub(t, settings, dir, nil)
	require.EqualValues(t, 6, h.receiveEnvelope().Seq, "the oldest envelopes were discarded")
}

func TestSettings_ValidateNamesInvalidKey(t *testing.T) {
	for key, change := range map[string]func(*Settings){
		"listen":    func(s *Settings) { s.Listen = "4222" },
		"url must":  func(s *Settings) { s.URL = "http://user:hunter2@127.0.0.1:4222" },
		"key_file":  func(s *Settings) { s.CertFile = "cert.pem" },
		"max_mib":   func(s *Settings) { s.MaxMiB = 0 },
		"max_age":   func(s *Settings) { s.MaxAge.Duration = 0 },
		"hub_index": func(s *Settings) { s.HubIndex = 1 },
		"need url":  func(s *Settings) { s.Hubs = 2 },
	} {
		settings := DefaultSettings()
		change(&settings)
		require.ErrorContains(t, settings.Validate(), key)
		require.NotContains(t, settings.Validate().Error(), "hunter2")
	}
	require.Equal(t, "nats://a:1,tls://b", Address("user:hunter2@a:1, tls://hunter2@b"))
}

func FuzzDecodeEnvelope(f *testing.F) {
	plain, err := codec.Marshal(Envelope{Job: "job", Seq: 1, Messages: [][]byte{{1}}})
	require.NoError(f, err)
	f.Add(plain)
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, wire := range [][]byte{data, compressor().EncodeAll(data, []byte{version})} {
			e, err := decodeEnvelope(wire)
			require.NotEqual(t, e == nil, err == nil)
		}
	})
}

// BenchmarkHub passes one node's envelope, of eight 2.5 KB messages, through the
// embedded server. A job of 10,240 ranks sends 1,280 of them a step.
func BenchmarkHub(b *testing.B) {
	const nodes = 32
	h := startHub(b, newListenSettings(b), b.TempDir(), nil)
	waitUntil(b, func() bool { return h.Status().Connected })
	messages := slices.Collect(slices.Chunk(randomBytes(8*2500), 2500))
	var senders sync.WaitGroup
	defer senders.Wait()
	b.ResetTimer()
	for sender := range nodes {
		l, err := dial(h.Address(), "node", nil)
		require.NoError(b, err)
		senders.Go(func() {
			defer l.conn.Close()
			e := Envelope{Job: "job", Sender: uint64(sender), Messages: messages}
			for i := sender; i < b.N; i += nodes {
				e.Seq++
				wire, err := e.appendTo(nil)
				assert.NoError(b, err)
				_, err = l.js.Publish(b.Context(), subjectOf(partitionOf(e.Job)), wire)
				assert.NoError(b, err)
			}
		})
	}
	for i := range b.N {
		if h.receiveEnvelope(); i%1280 == 0 {
			h.commit()
		}
	}
}
