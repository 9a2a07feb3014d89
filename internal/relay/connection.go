package relay

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"monitord/internal/secret"
)

// requestTimeout bounds a request to a server that may have failed.
const requestTimeout = 3 * time.Second

// connection is a NATS connection that reconnects until it is closed.
type connection struct {
	conn *nats.Conn
	js   jetstream.JetStream
	// lastError is the failure of the latest connection attempt.
	lastError atomic.Pointer[error]
	// disconnectCount counts the losses of the connection.
	disconnectCount atomic.Int64
}

// clientOptions reads the credentials and the TLS files.
func (s Settings) clientOptions(servers string) ([]nats.Option, error) {
	if err := ValidateURL(servers); err != nil {
		return nil, fmt.Errorf("the NATS URL %w", err)
	}
	token, err := s.token()
	if err != nil {
		return nil, err
	}
	options := []nats.Option{nats.Token(token)}
	if s.CredsFile != "" {
		options = append(options, nats.UserCredentials(s.CredsFile))
	}
	if s.CAFile != "" {
		config, err := secret.ClientTLS(s.CAFile)
		if err != nil {
			return nil, err
		}
		options = append(options, nats.Secure(config))
	}
	if s.CertFile != "" {
		options = append(options, nats.ClientCert(s.CertFile, s.KeyFile))
	}
	// An option reads its file only when it is applied.
	scratchOptions := nats.GetDefaultOptions()
	for _, option := range options {
		if err := option(&scratchOptions); err != nil {
			return nil, err
		}
	}
	return options, nil
}

// dial succeeds even if no server is reachable yet.
func dial(servers, name string, options []nats.Option) (*connection, error) {
	c := new(connection)
	recordError := func(_ *nats.Conn, err error) {
		if err != nil {
			c.lastError.Store(&err)
		}
	}
	conn, err := nats.Connect(servers, append([]nats.Option{
		nats.Name(name), nats.RetryOnFailedConnect(true), nats.MaxReconnects(-1), nats.IgnoreAuthErrorAbort(),
		nats.ReconnectWait(250 * time.Millisecond), nats.ReconnectJitter(250*time.Millisecond, time.Second),
		nats.ReconnectBufSize(-1), // The outbox is the buffer.
		nats.PingInterval(5 * time.Second), nats.FlusherTimeout(10 * time.Second),
		nats.ReconnectErrHandler(recordError),
		nats.ErrorHandler(func(conn *nats.Conn, _ *nats.Subscription, err error) { recordError(conn, err) }),
		nats.DisconnectErrHandler(func(conn *nats.Conn, err error) {
			c.disconnectCount.Add(1)
			recordError(conn, err)
		}),
	}, options...)...)
	if err != nil {
		return nil, err
	}
	c.conn = conn
	if c.js, err = jetstream.New(conn, jetstream.WithDefaultTimeout(requestTimeout)); err != nil {
		conn.Close()
		return nil, err
	}
	return c, nil
}

// checkConnected returns the reason why there is no connection, or nil.
func (c *connection) checkConnected() error {
	if c.conn.IsConnected() {
		return nil
	}
	cause := c.conn.LastError()
	if recorded := c.lastError.Load(); cause == nil && recorded != nil {
		cause = *recorded
	}
	switch {
	case cause == nil:
		return errors.New("not connected to NATS")
	case strings.Contains(strings.ToLower(cause.Error()), "authorization"):
		return fmt.Errorf("not connected to NATS: %w; set the same token on hub and node (token_file or NATS_TOKEN)", cause)
	}
	return fmt.Errorf("not connected to NATS: %w", cause)
}

// Probe checks that a node could publish to a hub at servers.
func Probe(ctx context.Context, servers string, settings Settings) error {
	options, err := settings.clientOptions(servers)
	if err != nil {
		return err
	}
	c, err := dial(servers, "monitord check", append(options, nats.RetryOnFailedConnect(false)))
	if err != nil {
		return err
	}
	defer c.conn.Close()
	if _, err = c.js.Stream(ctx, streamName); errors.Is(err, jetstream.ErrStreamNotFound) {
		return errNoHub
	}
	return err
}

var errNoHub = errors.New("NATS is reachable, but no hub has created its stream, or the stream has no quorum")
