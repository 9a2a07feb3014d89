package config

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"

	"monitord/internal/daemon/httpd"
	"monitord/internal/secret"
)

// DefaultListen is the default HTTP address.
const DefaultListen = "127.0.0.1:9717"

// Address returns the HTTP address.
func (c *Config) Address() string { return cmp.Or(c.Listen, DefaultListen) }

// ReadListenToken returns the HTTP token, or "" if none is set.
func (c *Config) ReadListenToken() (string, error) {
	token, err := secret.Find(c.ListenTokenFile, "MONITORD_TOKEN", "listen-token")
	if err != nil {
		return "", fmt.Errorf("the HTTP token: %w", err)
	}
	return token, nil
}

// Access returns the rules of the HTTP server. It reads the token, the certificate and the group database.
func (c *Config) Access() (access httpd.Access, err error) {
	if access.Token, err = c.ReadListenToken(); err != nil {
		return access, err
	}
	if access.Group, err = httpd.LookupGroup(c.AllowedGroup); err != nil {
		return access, fmt.Errorf("allowed_group: %w", err)
	}
	if (c.ListenCertFile == "") != (c.ListenKeyFile == "") {
		return access, errors.New("TLS needs both --listen-cert-file and --listen-key-file")
	}
	if c.ListenCertFile != "" {
		certificate, err := tls.LoadX509KeyPair(c.ListenCertFile, c.ListenKeyFile)
		if err != nil {
			return access, fmt.Errorf("listen_cert_file and listen_key_file: %w", err)
		}
		access.Certificate = &certificate
	}
	listenHost, _, _ := net.SplitHostPort(c.Listen)
	hostname, _ := os.Hostname()
	access.Hosts = slices.DeleteFunc(
		append([]string{listenHost, hostname}, c.AllowedHosts...), func(name string) bool { return name == "" })
	return access, nil
}
