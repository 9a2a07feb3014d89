// Package httpclient is the HTTP client of the sinks. It treats every response
// but a plain 2xx as an error, and keeps credentials out of error messages.
package httpclient

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"monitord/internal/alert"
	"monitord/internal/secret"
	"monitord/sink/delivery"
)

const (
	requestTimeout   = 30 * time.Second
	maxResponseBytes = 64 << 10
)

// Client sends requests and returns errors that are safe to log.
type Client struct{ http http.Client }

// New returns a client that trusts the system's certificate authorities and those in caFile, if set.
func New(caFile string) (*Client, error) {
	config, err := secret.ClientTLS(caFile)
	if err != nil {
		return nil, err
	}
	return &Client{http.Client{
		Timeout: requestTimeout,
		Transport: &http.Transport{
			Proxy: http.ProxyFromEnvironment, TLSClientConfig: config, IdleConnTimeout: time.Minute,
		},
		// Following a redirect would turn the POST into a GET, and a login page into a success.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}}, nil
}

// Close closes the idle connections.
func (c *Client) Close() { c.http.CloseIdleConnections() }

// StatusError is an unsuccessful response.
type StatusError struct {
	Code int
	// Body has its secrets redacted.
	Body string
	// Hint is the remediation shown to the user.
	Hint       string
	retryAfter time.Duration
}

func (e *StatusError) Error() string {
	text := fmt.Sprintf("HTTP %d %s", e.Code, http.StatusText(e.Code))
	if e.Body != "" {
		text += ": " + delivery.Truncate(alert.EscapeControlCharacters(e.Body), delivery.MaxQuotedBytes)
	}
	if e.Hint != "" {
		text += "; " + e.Hint
	}
	return text
}

// RetryAfter implements delivery.Throttled.
func (e *StatusError) RetryAfter() time.Duration { return e.retryAfter }

// AsPermanentError returns err if it is a response that rejects the request's content, and otherwise nil.
func AsPermanentError(err error) *StatusError {
	if statusError, ok := errors.AsType[*StatusError](err); ok {
		switch statusError.Code {
		case http.StatusBadRequest, http.StatusRequestEntityTooLarge, http.StatusUnprocessableEntity:
			return statusError
		}
	}
	return nil
}

// Send performs request. It redacts the request's credentials and secrets from the error.
func (c *Client) Send(request *http.Request, secrets ...string) error {
	_, credential, _ := strings.Cut(request.Header.Get("Authorization"), " ")
	_, password, _ := strings.Cut(credential, ":")
	_, basicPassword, _ := request.BasicAuth()
	secrets = append(secrets, credential, password, basicPassword)

	response, err := c.http.Do(request)
	if urlError, ok := errors.AsType[*url.Error](err); ok {
		err = urlError.Err // The wrapper quotes the URL.
	}
	if err != nil {
		return errors.New(secret.Redact(err.Error(), secrets...))
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(io.LimitReader(response.Body, maxResponseBytes))
	statusError := &StatusError{Code: response.StatusCode, retryAfter: parseRetryAfter(response.Header)}
	isHTML := strings.HasPrefix(response.Header.Get("Content-Type"), "text/html")
	switch class := response.StatusCode / 100; {
	case class == 2 && (!isHTML || !strings.Contains(strings.ToLower(string(body)), "<html")):
		return nil
	case class == 2:
		statusError.Hint = "the response is HTML, perhaps a login page; check the URL and any proxy"
	case class == 3:
		statusError.Hint = "redirects are not followed; set the final URL, or credentials for the proxy"
	case !isHTML:
		text := cmp.Or(strings.TrimSpace(string(body)), response.Header.Get("X-Influxdb-Error"))
		statusError.Body = secret.Redact(text, secrets...)
	}
	return statusError
}

func parseRetryAfter(header http.Header) time.Duration {
	value := header.Get("Retry-After")
	if seconds, err := strconv.ParseUint(value, 10, 32); err == nil {
		return time.Duration(seconds) * time.Second
	}
	retryTime, err := http.ParseTime(value)
	if err != nil {
		return 0
	}
	if serverTime, err := http.ParseTime(header.Get("Date")); err == nil {
		return retryTime.Sub(serverTime)
	}
	return time.Until(retryTime)
}

// Authorize sets the Authorization header from token or, if that is empty, from user.
func Authorize(request *http.Request, scheme, token string, user *url.Userinfo) {
	if token != "" {
		request.Header.Set("Authorization", scheme+" "+token)
	} else if user != nil {
		password, _ := user.Password()
		request.SetBasicAuth(user.Username(), password)
	}
}
