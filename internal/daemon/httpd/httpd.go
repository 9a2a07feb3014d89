// Package httpd is a read-only HTTP server with timeouts, optional TLS and access control.
package httpd

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/net/netutil"
)

const (
	maxConnections  = 256
	maxHeaderBytes  = 32 << 10
	shutdownTimeout = time.Second
)

// ErrTokenRequired is returned for an address that other machines can reach.
var ErrTokenRequired = errors.New("an address other than loopback needs a token: give its file with --listen-token-file")

// Server is a bound TCP address with its access rules.
type Server struct {
	listener net.Listener
	access   atomic.Pointer[Access]
	groups   groupCache
}

// Check reports whether Listen would accept address and access. It binds nothing.
func Check(address string, access Access) error {
	_, err := resolveAddress(address, access)
	return err
}

func resolveAddress(address string, access Access) (*net.TCPAddr, error) {
	resolved, err := net.ResolveTCPAddr("tcp", address)
	if err == nil && !resolved.IP.IsLoopback() && access.Token == "" {
		err = ErrTokenRequired
	}
	if err != nil {
		return nil, fmt.Errorf("listen %s: %w", address, err)
	}
	return resolved, nil
}

// Listen binds address. The caller must then call Serve or Close.
func Listen(address string, access Access) (*Server, error) {
	resolved, err := resolveAddress(address, access)
	if err != nil {
		return nil, err
	}
	listener, err := net.ListenTCP("tcp", resolved)
	if err != nil {
		return nil, fmt.Errorf("%w; choose another address with --listen", err)
	}
	s := &Server{listener: netutil.LimitListener(listener, maxConnections)}
	s.SetAccess(access)
	if access.Certificate != nil {
		s.listener = tls.NewListener(s.listener, &tls.Config{
			MinVersion:     tls.VersionTLS12,
			GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return s.access.Load().Certificate, nil },
		})
	}
	return s, nil
}

// Address is the bound address, with the actual port.
func (s *Server) Address() string { return s.listener.Addr().String() }

// URL is the bound address with its scheme.
func (s *Server) URL() string {
	if s.access.Load().Certificate != nil {
		return "https://" + s.Address()
	}
	return "http://" + s.Address()
}

// Close releases the address.
func (s *Server) Close() { _ = s.listener.Close() }

// SetAccess replaces the access rules and the certificate. It cannot enable or disable TLS.
func (s *Server) SetAccess(access Access) { s.access.Store(&access) }

// Serve enforces the access rules in front of handler, until ctx is cancelled.
func (s *Server) Serve(ctx context.Context, handler http.Handler, log *zap.Logger) error {
	return Serve(ctx, s.listener, s.enforceAccess(handler), log)
}

// Serve serves handler on listener until ctx is cancelled. It enforces no access rules.
func Serve(ctx context.Context, listener net.Listener, handler http.Handler, log *zap.Logger) error {
	server := &http.Server{
		Handler:           handler,
		ReadHeaderTimeout: 5 * time.Second,
		ReadTimeout:       10 * time.Second,
		WriteTimeout:      30 * time.Second,
		IdleTimeout:       time.Minute,
		MaxHeaderBytes:    maxHeaderBytes,
		ErrorLog:          zap.NewStdLog(log),
		BaseContext:       func(net.Listener) context.Context { return ctx },
		ConnContext:       withPeerLookup,
	}
	served := make(chan error, 1)
	go func() { served <- server.Serve(listener) }()
	select {
	case err := <-served:
		return fmt.Errorf("cannot serve HTTP: %w", err)
	case <-ctx.Done():
	}
	shutdownCtx, cancel := context.WithTimeout(context.WithoutCancel(ctx), shutdownTimeout)
	defer cancel()
	if server.Shutdown(shutdownCtx) != nil {
		_ = server.Close()
	}
	<-served //nolint:errcheck // It is always http.ErrServerClosed.
	return nil
}
