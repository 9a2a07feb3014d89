package daemon

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"time"

	"monitord/internal/config"
	"monitord/internal/hosts"
	"monitord/sink"
)

const (
	clientTimeout    = 30 * time.Second
	maxResponseBytes = 1 << 30
	maxErrorBytes    = 1 << 10
)

// FetchStatus queries the daemon that c describes.
func FetchStatus(ctx context.Context, c *config.Config) (*Status, error) {
	status := new(Status)
	if err := fetchDocument(ctx, c, statusPath, status); err != nil {
		return nil, err
	}
	if status.Role == "" {
		return nil, errors.New("the server is not monitord; check --listen")
	}
	return status, nil
}

// FetchHosts queries the daemon that c describes.
func FetchHosts(ctx context.Context, c *config.Config) (*hosts.Document, error) {
	document := new(hosts.Document)
	return document, fetchDocument(ctx, c, hostsPath, document)
}

// FetchAlerts queries the daemon that c describes.
func FetchAlerts(ctx context.Context, c *config.Config) (*AlertList, error) {
	list := new(AlertList)
	return list, fetchDocument(ctx, c, alertsPath, list)
}

// endpoint is an address at which a daemon may be listening.
type endpoint struct {
	address string
	// certificate is the PEM certificate that the daemon must present. It is empty without TLS.
	certificate []byte
}

// listEndpoints returns the addresses in the state directories, and then the configured one.
func listEndpoints(c *config.Config) (endpoints []endpoint, err error) {
	if c.Listen == "" || strings.HasSuffix(c.Listen, ":0") {
		for _, dir := range c.CandidateStateDirs() {
			if content, err := os.ReadFile(filepath.Join(dir, addressFile)); err == nil {
				address, certificate, _ := bytes.Cut(content, []byte("\n"))
				endpoints = append(endpoints, endpoint{string(address), certificate})
			}
		}
	}
	if c.Listen == "" && c.StateDir != "" {
		return endpoints, nil
	}
	configured := endpoint{address: c.Address()}
	if c.ListenCertFile != "" {
		configured.certificate, err = os.ReadFile(c.ListenCertFile)
	}
	return append(endpoints, configured), err
}

// fetchDocument decodes the response of the first endpoint that accepts a connection into target.
func fetchDocument(ctx context.Context, c *config.Config, path string, target any) error {
	token, err := c.ReadListenToken()
	if err != nil {
		return err
	}
	endpoints, err := listEndpoints(c)
	if err != nil {
		return err
	}
	var nodeError error
	err = fmt.Errorf("no monitord is running with the state directory %s, or you may not read it; try --listen", c.StateDir)
	for _, e := range endpoints {
		err = e.get(ctx, path, token, target)
		if isFromNode(err) { // A hub may run on the same machine.
			nodeError = err
			continue
		}
		networkError, ok := errors.AsType[*net.OpError](err)
		if !ok || networkError.Op != "dial" {
			return err
		}
		err = fmt.Errorf("no monitord is running at %s (%w); start `monitord run`, or give its --listen, --state-dir or --config",
			e.address, networkError.Err)
	}
	return cmp.Or(nodeError, err)
}

// isFromNode reports whether err is a node's response to a request that only its hub can serve.
func isFromNode(err error) bool {
	response, ok := errors.AsType[*responseError](err)
	return ok && response.code == http.StatusConflict
}

func (e endpoint) get(ctx context.Context, path, token string, target any) error {
	address := url.URL{Scheme: "http", Host: e.address, Path: path}
	if host, port, _ := net.SplitHostPort(e.address); host == "" || net.ParseIP(host).IsUnspecified() {
		address.Host = net.JoinHostPort("127.0.0.1", port)
	}
	transport := new(http.Transport)
	if len(e.certificate) > 0 {
		address.Scheme = "https"
		transport.TLSClientConfig = pinCertificate(e.certificate)
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address.String(), http.NoBody)
	if err != nil {
		return err
	}
	if token != "" {
		request.Header.Set("Authorization", "Bearer "+token)
	}
	err = roundTrip(transport, request, target)
	if response, ok := errors.AsType[*responseError](err); ok {
		switch response.code {
		case http.StatusUnauthorized:
			return fmt.Errorf("the daemon at %s requires a token; give --listen-token-file", e.address)
		case http.StatusForbidden, http.StatusConflict:
			return err
		default:
			return fmt.Errorf("%s returned HTTP %d; check --listen, and give --listen-cert-file if it uses TLS", e.address, response.code)
		}
	}
	return err
}

// pinCertificate accepts exactly the first certificate of certificatePEM. Name
// verification would fail, because a certificate rarely names the loopback address.
func pinCertificate(certificatePEM []byte) *tls.Config {
	block, rest := pem.Decode(certificatePEM)
	for block != nil && block.Type != "CERTIFICATE" {
		block, rest = pem.Decode(rest)
	}
	return &tls.Config{
		InsecureSkipVerify: true, //nolint:gosec // VerifyConnection compares the certificate.
		VerifyConnection: func(state tls.ConnectionState) error {
			if block == nil || !bytes.Equal(block.Bytes, state.PeerCertificates[0].Raw) {
				return errors.New("the daemon's certificate differs from the one in --listen-cert-file")
			}
			return nil
		},
	}
}

// responseError is a response other than 200.
type responseError struct {
	code int
	body string
}

func (e *responseError) Error() string { return e.body }

func roundTrip(transport *http.Transport, request *http.Request, target any) error {
	request.Close = true
	response, err := (&http.Client{Timeout: clientTimeout, Transport: transport}).Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		body, _ := io.ReadAll(io.LimitReader(response.Body, maxErrorBytes))
		return &responseError{response.StatusCode, strings.TrimSpace(string(body))}
	}
	if err := json.NewDecoder(io.LimitReader(response.Body, maxResponseBytes)).Decode(target); err != nil {
		return fmt.Errorf("the response of %s is not a monitord document; check --listen", request.URL.Host)
	}
	return nil
}

// AddSilence adds a silence to the daemon that c describes, and returns it with its id.
func AddSilence(ctx context.Context, c *config.Config, silence sink.Silence) (added sink.Silence, err error) {
	body, err := json.Marshal(silence)
	if err == nil {
		err = callControl(ctx, c, http.MethodPost, silencesPath, body, &added)
	}
	return added, err
}

// ListSilences returns the active silences of the daemon that c describes.
func ListSilences(ctx context.Context, c *config.Config) (list SilenceList, err error) {
	err = callControl(ctx, c, http.MethodGet, silencesPath, nil, &list)
	return list, err
}

// RemoveSilence removes a silence from the daemon that c describes.
func RemoveSilence(ctx context.Context, c *config.Config, id string) error {
	return callControl(ctx, c, http.MethodDelete, silencesPath+"?id="+url.QueryEscape(id), nil, new(struct{}))
}

// callControl sends a request to the first daemon that is not a node.
func callControl(ctx context.Context, c *config.Config, method, path string, body []byte, target any) error {
	failure := errors.New("no monitord is running; start `monitord run`, or give its --state-dir or --config")
	for _, dir := range c.CandidateStateDirs() {
		request, err := http.NewRequestWithContext(ctx, method, "http://localhost"+path, bytes.NewReader(body))
		if err != nil {
			return err
		}
		err = roundTrip(newControlTransport(filepath.Join(dir, controlSocketName)), request, target)
		networkError, isNetworkError := errors.AsType[*net.OpError](err)
		switch {
		case isFromNode(err):
			failure = err
		case errors.Is(err, os.ErrPermission):
			failure = fmt.Errorf("permission denied for the control socket in %s; run this as root or as the daemon's user", dir)
		case errors.Is(err, os.ErrNotExist), isNetworkError && networkError.Op == "dial":
		default:
			return err
		}
	}
	return failure
}

func newControlTransport(socketPath string) *http.Transport {
	return &http.Transport{DialContext: func(ctx context.Context, _, _ string) (conn net.Conn, err error) {
		err = withSocketAddress(socketPath, func(address string) (err error) {
			conn, err = new(net.Dialer).DialContext(ctx, "unix", address)
			return err
		})
		return conn, err
	}}
}
