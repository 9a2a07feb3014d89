// Package secret reads credentials and certificate authorities, and keeps
// credentials out of messages.
package secret

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"unicode"

	textunicode "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const maxBytes = 16 << 10

// ReadFile returns the single line in a file.
func ReadFile(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	decoder := textunicode.BOMOverride(transform.Nop)
	text, err := io.ReadAll(transform.NewReader(io.LimitReader(file, maxBytes), decoder))
	if err != nil {
		return "", err
	}
	return parseSingleLine(path, string(text))
}

func parseSingleLine(source, text string) (string, error) {
	switch text = strings.TrimSpace(text); {
	case text == "":
		return "", fmt.Errorf("%s is empty", source)
	case strings.ContainsFunc(text, unicode.IsControl):
		return "", fmt.Errorf("%s must contain only the secret, on one line", source)
	}
	return text, nil
}

// Find returns the secret from the first source that is set: the file at path, the environment
// variable, or the systemd credential. It returns "" if none is.
func Find(path, variable, credential string) (string, error) {
	if path != "" {
		return ReadFile(path)
	}
	if value := os.Getenv(variable); strings.TrimSpace(value) != "" {
		return parseSingleLine(variable, value)
	}
	if dir := os.Getenv("CREDENTIALS_DIRECTORY"); dir != "" {
		if value, err := ReadFile(filepath.Join(dir, credential)); !os.IsNotExist(err) {
			return value, err
		}
	}
	return "", nil
}

// ParseURL parses an HTTP or HTTPS URL. Its error continues a sentence that starts
// with the key, and does not quote address, which may contain a secret.
func ParseURL(address string) (*url.URL, error) {
	parsed, err := url.Parse(strings.TrimSpace(address))
	if err != nil || parsed.Scheme != "http" && parsed.Scheme != "https" || parsed.Hostname() == "" {
		return nil, errors.New("must have the form http://HOST:PORT or https://HOST:PORT, " +
			"with any special character of a password percent-encoded")
	}
	return parsed, nil
}

// Redact replaces each of the secrets in text.
func Redact(text string, secrets ...string) string {
	for _, value := range secrets {
		if value != "" {
			text = strings.ReplaceAll(text, value, "[redacted]")
		}
	}
	return text
}

// ClientTLS trusts the system's authorities and those in caFile, if it is set.
func ClientTLS(caFile string) (*tls.Config, error) {
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if caFile == "" {
		return config, nil
	}
	authorities, err := os.ReadFile(caFile)
	if err != nil {
		return nil, fmt.Errorf("ca_file: %w", err)
	}
	if config.RootCAs, err = x509.SystemCertPool(); err != nil {
		config.RootCAs = x509.NewCertPool()
	}
	if !config.RootCAs.AppendCertsFromPEM(authorities) {
		return nil, fmt.Errorf("ca_file: %s contains no PEM certificate", caFile)
	}
	return config, nil
}
