package relay

import (
	"cmp"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"go.uber.org/zap"
	"golang.org/x/time/rate"
)

// ErrTokenRequired is returned for an embedded server that other machines can reach without a token.
var ErrTokenRequired = errors.New("is not a loopback address, so it needs a token: " +
	"set token_file or NATS_TOKEN to the same value on the hub and its nodes")

// syncInterval is how often the embedded server calls fsync.
const syncInterval = 2 * time.Second

// embeddedServer is a NATS server within the hub's process.
type embeddedServer struct {
	options    *server.Options
	log        *zap.Logger
	running    atomic.Pointer[server.Server]
	fatal      atomic.Pointer[error]
	logLimiter rate.Sometimes
}

// CheckListen runs the checks that the embedded server runs before it listens.
func (s Settings) CheckListen() error {
	_, err := s.serverOptions("")
	return err
}

func (s Settings) serverOptions(dir string) (*server.Options, error) {
	host, port, err := s.listenAddress()
	if err != nil {
		return nil, err
	}
	token, err := s.token()
	if err != nil {
		return nil, err
	}
	if host == "localhost" {
		host = "127.0.0.1"
	}
	if token == "" && !net.ParseIP(host).IsLoopback() {
		return nil, fmt.Errorf("the NATS address %s %w", s.Listen, ErrTokenRequired)
	}
	options := &server.Options{
		ServerName: "monitord", Host: host, Port: cmp.Or(port, server.RANDOM_PORT), Authorization: token,
		NoSigs: true, MaxPayload: maxPayload,
		// The stream has the size limit. One here would keep max_mib from being changed.
		JetStream: true, StoreDir: dir, JetStreamMaxStore: 1 << 50, JetStreamMaxMemory: 1 << 20,
		SyncInterval: syncInterval,
	}
	if token == "" {
		restrictAnonymousClients(options)
	}
	if s.CertFile != "" {
		certificate, err := tls.LoadX509KeyPair(s.CertFile, s.KeyFile)
		if err != nil {
			return nil, fmt.Errorf("cert_file and key_file: %w", err)
		}
		options.TLSConfig = &tls.Config{Certificates: []tls.Certificate{certificate}, MinVersion: tls.VersionTLS12}
	}
	return options, nil
}

// The users of an embedded server without a token, and the prefix of the hub's reply subjects.
const (
	hubUser        = "hub"
	anonymousUser  = "node"
	hubInboxPrefix = "_HUB"
)

// restrictAnonymousClients lets local clients publish envelopes, but not read those of others.
func restrictAnonymousClients(options *server.Options) {
	options.NoAuthUser = anonymousUser
	options.Users = []*server.User{
		{Username: hubUser, Password: rand.Text()},
		{Username: anonymousUser, Permissions: &server.Permissions{
			Publish:   &server.SubjectPermission{Allow: []string{subjectPrefix + "*", "$JS.API.STREAM.INFO." + streamName}},
			Subscribe: &server.SubjectPermission{Allow: []string{nats.InboxPrefix + ">"}},
		}},
	}
}

// clientOptions returns the options of the hub's own connection.
func (e *embeddedServer) clientOptions() []nats.Option {
	credentials := nats.Token(e.options.Authorization)
	if e.options.Authorization == "" {
		credentials = nats.UserInfo(hubUser, e.options.Users[0].Password)
	}
	return []nats.Option{nats.InProcessServer(e), nats.CustomInboxPrefix(hubInboxPrefix), credentials}
}

func startEmbedded(settings Settings, dir string, log *zap.Logger) (*embeddedServer, error) {
	options, err := settings.serverOptions(dir)
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	e := &embeddedServer{
		options: options, log: log.Named("nats"), logLimiter: rate.Sometimes{First: 10, Interval: time.Minute},
	}
	return e, e.start()
}

func (e *embeddedServer) start() error {
	s, err := server.NewServer(e.options.Clone())
	if err != nil {
		return fmt.Errorf("start NATS: %w", err)
	}
	e.fatal.Store(nil)
	s.SetLogger(serverLog{e}, false, false)
	s.Start()
	e.running.Store(s)
	if e.fatal.Load() == nil && s.ReadyForConnections(time.Minute) {
		e.options.Port = s.Addr().(*net.TCPAddr).Port // A restart reuses a random port.
		return nil
	}
	e.stop()
	if fatal := e.fatal.Load(); fatal != nil {
		return fmt.Errorf("start NATS: %w", *fatal)
	}
	return errors.New("start NATS: not ready after a minute")
}

// restartIfFailed restarts the server if it has stopped, as JetStream does permanently when its disk
// is full. It does nothing if e is nil, as on a hub that uses external servers.
func (e *embeddedServer) restartIfFailed() error {
	if e == nil {
		return nil
	}
	s := e.running.Load()
	if s.Running() && s.JetStreamEnabled() && s.Healthz(&server.HealthzOptions{}).Error == "" {
		return nil
	}
	// Without free space the old server could not close its files, nor a new one open them.
	testFile := filepath.Join(e.options.StoreDir, "space-check")
	err := os.WriteFile(testFile, make([]byte, 1<<20), 0o600)
	_ = os.Remove(testFile)
	if err != nil {
		return fmt.Errorf("the embedded server needs free disk space: %w", err)
	}
	e.stop()
	return e.start()
}

func (e *embeddedServer) stop() {
	s := e.running.Load()
	s.Shutdown()
	s.WaitForShutdown()
}

// InProcessConn implements nats.InProcessConnProvider.
func (e *embeddedServer) InProcessConn() (net.Conn, error) {
	if s := e.running.Load(); s.Running() {
		return s.InProcessConn()
	}
	return nil, errors.New("the embedded server is not running")
}

// serverLog is a server.Logger that never exits the process. It is rate-limited, because a node with a
// wrong token connects several times a second.
type serverLog struct{ *embeddedServer }

func (serverLog) Noticef(string, ...any) {}
func (serverLog) Debugf(string, ...any)  {}
func (serverLog) Tracef(string, ...any)  {}

func (l serverLog) Warnf(format string, args ...any) {
	// The hub's password is random and never leaves the process.
	if !strings.HasPrefix(format, "Plaintext passwords") {
		l.Errorf(format, args...)
	}
}

func (l serverLog) Errorf(format string, args ...any) {
	l.logLimiter.Do(func() {
		l.log.Warn("embedded server error", zap.String("message", fmt.Sprintf(format, args...)))
	})
}

func (l serverLog) Fatalf(format string, args ...any) {
	err := fmt.Errorf(format, args...)
	l.fatal.CompareAndSwap(nil, &err)
}
