// Package influxtest builds and runs a real InfluxDB 1.8 on loopback, for
// tests and benchmarks.
package influxtest

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"monitord/internal/servertest"
)

// Bucket is the database that every Server has.
const Bucket = "monitord"

const (
	user     = "writer"
	password = "s3cret-pa55word"
)

// Options chooses how a Server differs from InfluxDB's defaults.
type Options struct {
	// Auth makes the server require Server.Token.
	Auth bool
	// TLS enables HTTPS, with the certificate in Server.CAFile.
	TLS bool
	// MaxBody is the largest request in bytes; zero means InfluxDB's 25 MB.
	MaxBody int
}

// Server is an influxd. Stop and Start must not run at the same time.
type Server struct {
	URL    string
	Token  string // empty without Options.Auth
	CAFile string // empty without Options.TLS

	dir     string
	client  *http.Client
	process *servertest.Process
}

// New starts a server that lasts as long as the test.
func New(tb testing.TB, options Options) *Server {
	tb.Helper()
	s, err := Launch(tb.TempDir(), options)
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(s.Stop)
	return s
}

// Launch starts a server that keeps its files in dir. The caller stops it.
func Launch(dir string, options Options) (*Server, error) {
	s := &Server{dir: dir}
	if err := s.configure(options); err != nil {
		return nil, err
	}
	if err := s.Start(); err != nil {
		return nil, err
	}
	setup := []string{"CREATE DATABASE " + Bucket}
	if options.Auth {
		setup = []string{fmt.Sprintf("CREATE USER %s WITH PASSWORD '%s' WITH ALL PRIVILEGES", user, password), setup[0]}
		s.Token = user + ":" + password
	}
	for _, statement := range setup {
		if _, err := s.Query(statement); err != nil {
			s.Stop()
			return nil, err
		}
	}
	return s, nil
}

const configuration = `reporting-disabled = true
bind-address = "127.0.0.1:0"
[meta]
dir = %q
[data]
dir = %q
wal-dir = %q
query-log-enabled = false
[monitor]
store-enabled = false
[subscriber]
enabled = false
[continuous_queries]
enabled = false
[logging]
level = "warn"
suppress-logo = true
[http]
bind-address = %q
log-enabled = false
pprof-enabled = false
auth-enabled = %t
max-body-size = %d
https-enabled = %t
https-certificate = %q
https-private-key = %q
`

func (s *Server) configure(options Options) error {
	addr, err := servertest.FreeAddr()
	if err != nil {
		return err
	}
	s.URL = "http://" + addr
	transport := &http.Transport{DisableKeepAlives: true}
	s.client = &http.Client{Transport: transport, Timeout: 2 * time.Minute}
	var keyFile string
	if options.TLS {
		s.URL = "https://" + addr
		if s.CAFile, keyFile, err = servertest.WriteCertificate(s.dir); err != nil {
			return err
		}
		authority, err := os.ReadFile(s.CAFile)
		if err != nil {
			return err
		}
		transport.TLSClientConfig = &tls.Config{RootCAs: x509.NewCertPool(), MinVersion: tls.VersionTLS12}
		transport.TLSClientConfig.RootCAs.AppendCertsFromPEM(authority)
	}
	return os.WriteFile(s.path("influxdb.conf"), fmt.Appendf(nil, configuration,
		s.path("meta"), s.path("data"), s.path("wal"), addr,
		options.Auth, cmp.Or(options.MaxBody, 25_000_000), options.TLS, s.CAFile, keyFile), 0o600)
}

func (s *Server) path(name string) string { return filepath.Join(s.dir, name) }

// Start restarts a stopped server, with the same address and data.
func (s *Server) Start() error {
	if s.process != nil {
		return nil
	}
	influxd, err := buildInfluxd()
	if err != nil {
		return err
	}
	ready := func() bool {
		_, err := s.request(http.MethodGet, "/ping", "", "")
		return err == nil
	}
	s.process, err = servertest.Start(s.path("influxd.log"), ready, influxd, "run", "-config", s.path("influxdb.conf"))
	return err
}

// Stop kills the server, if it runs. The writes that it acknowledged survive.
func (s *Server) Stop() {
	if s.process != nil {
		s.process.Kill()
		s.process = nil
	}
}
