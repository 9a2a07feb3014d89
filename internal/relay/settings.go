// Package relay carries opaque messages from node daemons to a hub through NATS JetStream: at least
// once, in order for each node and job, and deduplicated on arrival.
package relay

import (
	"errors"
	"fmt"
	"net"
	"net/url"
	"strconv"
	"strings"
	"time"

	"monitord/internal/secret"
	"monitord/internal/setting"
)

// Settings configures both ends. A node uses only the credentials and TLS files.
type Settings struct {
	// Listen is the address of a hub's embedded server.
	Listen string `toml:"listen"`
	// URL is a comma-separated list of external servers, which replace the embedded one.
	URL string `toml:"url"`

	// TokenFile holds the secret that nodes and hub share. Without it the token
	// is NATS_TOKEN, or the systemd credential nats-token.
	TokenFile string `toml:"token_file"`
	// CredsFile is a NATS credentials file, for external servers.
	CredsFile string `toml:"creds_file"`
	// CAFile is the authority that signed the servers' certificates.
	CAFile string `toml:"ca_file"`
	// CertFile and KeyFile enable TLS in the embedded server. Otherwise they are the client
	// certificate.
	CertFile string `toml:"cert_file"`
	KeyFile  string `toml:"key_file"`

	// MaxMiB and MaxAge bound the stream. The oldest envelopes are discarded first.
	MaxMiB int              `toml:"max_mib"`
	MaxAge setting.Duration `toml:"max_age"`
	// Replicas is the stream's replication factor. Zero means three in a cluster, and one otherwise.
	Replicas int `toml:"replicas"`
	// Hubs is the number of hubs that the jobs are partitioned over. HubIndex is zero-based.
	Hubs     int `toml:"hubs"`
	HubIndex int `toml:"hub_index"`
}

// DefaultSettings returns the defaults.
func DefaultSettings() Settings {
	return Settings{Listen: "127.0.0.1:4222", MaxMiB: 4096, MaxAge: setting.For(24 * time.Hour), Hubs: 1}
}

// Validate reports the first invalid key. It reads no file.
func (s Settings) Validate() error {
	switch {
	case (s.CertFile == "") != (s.KeyFile == ""):
		return setting.Errorf("cert_file", "and key_file must be set together")
	case s.MaxMiB < 1 || s.MaxMiB > 1<<24:
		return setting.Errorf("max_mib", "is %d; it must be between 1 and %d", s.MaxMiB, 1<<24)
	case s.MaxAge.Duration < time.Second:
		return setting.Errorf("max_age", "is %s; it must be at least 1s", s.MaxAge)
	case s.Replicas < 0 || s.Replicas > 5:
		return setting.Errorf("replicas", "is %d; it must be between 1 and 5, or 0 for automatic", s.Replicas)
	case s.Hubs < 1 || s.Hubs > partitionCount:
		return setting.Errorf("hubs", "is %d; it must be between 1 and %d", s.Hubs, partitionCount)
	case s.HubIndex < 0 || s.HubIndex >= s.Hubs:
		return setting.Errorf("hub_index", "is %d; with hubs = %d it must be between 0 and %d", s.HubIndex, s.Hubs, s.Hubs-1)
	case s.URL != "":
		if err := ValidateURL(s.URL); err != nil {
			return setting.Errorf("url", "%w", err)
		}
		return nil
	case s.Replicas > 1 || s.Hubs > 1:
		return errors.New("replicas and hubs above 1 need url: the embedded server is a single server, for one hub")
	}
	_, _, err := s.listenAddress()
	return err
}

func (s Settings) listenAddress() (host string, port int, err error) {
	host, portText, err := net.SplitHostPort(strings.TrimPrefix(s.Listen, "nats://"))
	number, portErr := strconv.ParseUint(portText, 10, 16)
	if err != nil || portErr != nil {
		return "", 0, setting.Errorf("listen", "is %q; write HOST:PORT, such as 127.0.0.1:4222", s.Listen)
	}
	return host, int(number), nil
}

// ValidateURL checks a list of servers. Its error follows the name of the key
// or flag, and does not quote the list, which may hold a password.
func ValidateURL(servers string) error {
	_, err := parseServers(servers)
	return err
}

func parseServers(servers string) ([]*url.URL, error) {
	var all []*url.URL
	for server := range strings.SplitSeq(servers, ",") {
		server = strings.TrimSpace(server)
		if !strings.Contains(server, "://") {
			server = "nats://" + server
		}
		parsed, err := url.Parse(server)
		if err != nil || parsed.Scheme != "nats" && parsed.Scheme != "tls" ||
			parsed.Hostname() == "" || strings.Trim(parsed.Path, "/") != "" {
			return nil, errors.New("must have the form nats://HOST:PORT or tls://HOST:PORT, with commas between several")
		}
		all = append(all, parsed)
	}
	return all, nil
}

// Address returns a list of servers without their credentials, for display.
func Address(servers string) string {
	all, _ := parseServers(servers)
	names := make([]string, len(all))
	for i, server := range all {
		names[i] = server.Scheme + "://" + server.Host
	}
	return strings.Join(names, ",")
}

func (s Settings) token() (string, error) {
	token, err := secret.Find(s.TokenFile, "NATS_TOKEN", "nats-token")
	if err != nil {
		return "", fmt.Errorf("the NATS token: %w", err)
	}
	return token, nil
}
