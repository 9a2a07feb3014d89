package influx

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/influxdata/influxdb-client-go/v2/api"
	influxhttp "github.com/influxdata/influxdb-client-go/v2/api/http"
	"github.com/influxdata/influxdb-client-go/v2/api/write"

	"monitord/internal/secret"
	"monitord/internal/setting"
	"monitord/sink/internal/httpclient"
)

// Settings is the [influx] table. Without a URL, no points are written.
type Settings struct {
	URL string `toml:"url"`
	// Bucket is a database, or database/retention-policy, on InfluxDB 1.
	Bucket string `toml:"bucket"`
	Org    string `toml:"org"`
	// TokenFile is read at each write, so a token can be replaced at any time.
	// Without it the token is INFLUX_TOKEN, or the systemd credential influx-token.
	TokenFile string `toml:"token_file"`
	CAFile    string `toml:"ca_file"`
}

// DefaultSettings returns the defaults.
func DefaultSettings() Settings { return Settings{Bucket: "monitord"} }

// Validate reports the first invalid key. It reads no file.
func (s Settings) Validate() error {
	if s.URL == "" {
		return nil
	}
	address, err := secret.ParseURL(s.URL)
	switch {
	case err != nil:
		return &setting.FieldError{Key: "url", Err: err}
	case address.RawQuery != "":
		return setting.Errorf("url", "must not have a query; set bucket, org and token_file instead")
	case s.Bucket == "":
		return setting.Errorf("bucket", "is empty; on InfluxDB 1 and 3 it is the database's name")
	}
	return nil
}

// Address returns the URL without its credentials, for display.
func (s Settings) Address() string {
	address, err := secret.ParseURL(s.URL)
	if err != nil {
		return ""
	}
	return address.Scheme + "://" + address.Host + strings.TrimRight(address.EscapedPath(), "/")
}

func (s Settings) readToken() (string, error) {
	token, err := secret.Find(s.TokenFile, "INFLUX_TOKEN", "influx-token")
	if err != nil {
		return "", fmt.Errorf("the InfluxDB token: %w", err)
	}
	return token, nil
}

// client makes single writes. It replaces the HTTP layer of the library's blocking API, which follows
// redirects and discards error bodies.
type client struct {
	http     *httpclient.Client
	settings Settings
	user     *url.Userinfo
	writer   api.WriteAPIBlocking
}

func newClient(settings Settings) (*client, error) {
	if err := settings.Validate(); err != nil {
		return nil, err
	}
	address, err := secret.ParseURL(settings.URL)
	if err != nil {
		return nil, err
	}
	if _, err := settings.readToken(); err != nil {
		return nil, err
	}
	c := &client{settings: settings, user: address.User}
	if c.http, err = httpclient.New(settings.CAFile); err != nil {
		return nil, err
	}
	base := strings.TrimSuffix(strings.TrimSuffix(settings.Address(), "/write"), "/api/v2") + "/"
	options := influxhttp.DefaultOptions().SetHTTPDoer(c).SetApplicationName("monitord")
	service := influxhttp.NewService(base, "", options)
	c.writer = api.NewWriteAPIBlocking(settings.Org, settings.Bucket, service, write.DefaultOptions())
	return c, nil
}

// Do implements influxhttp.Doer.
func (c *client) Do(request *http.Request) (*http.Response, error) {
	token, err := c.settings.readToken()
	if err != nil {
		return nil, err
	}
	httpclient.Authorize(request, "Token", token, c.user)
	request.Header.Set("Content-Type", "text/plain; charset=utf-8")
	if err := c.http.Send(request); err != nil {
		return nil, err
	}
	return &http.Response{StatusCode: http.StatusNoContent, Body: http.NoBody}, nil
}

func (c *client) write(ctx context.Context, lines string) error {
	err := c.writer.WriteRecord(ctx, lines)
	if statusError, ok := errors.AsType[*httpclient.StatusError](err); ok {
		switch statusError.Code {
		case http.StatusUnauthorized, http.StatusForbidden:
			statusError.Hint = "check that the token (--influx-token-file or INFLUX_TOKEN; " +
				"user:password on InfluxDB 1) may write to the bucket"
		case http.StatusNotFound:
			statusError.Hint = fmt.Sprintf("check that the bucket or database %q exists, and the URL and org", c.settings.Bucket)
		}
	}
	return err
}

// probe writes a point that is valid on every server.
func (c *client) probe(ctx context.Context) error {
	return c.write(ctx, fmt.Sprintf("monitord,scope=probe ok=true %d\n", time.Now().Truncate(time.Minute).UnixNano()))
}

// Probe makes one test write, outside the outbox.
func Probe(ctx context.Context, settings Settings) error {
	c, err := newClient(settings)
	if err != nil {
		return err
	}
	defer c.http.Close()
	return c.probe(ctx)
}
