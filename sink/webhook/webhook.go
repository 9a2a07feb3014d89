// Package webhook posts alerts to HTTP receivers, as JSON, to Alertmanager or to Slack.
package webhook

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"

	"monitord/internal/alert"
	"monitord/internal/secret"
	"monitord/sink"
	"monitord/sink/internal/httpclient"
)

// minSecretLength is the length from which a part of a URL is redacted from errors.
const minSecretLength = 8

type sender struct {
	settings Settings
	client   *httpclient.Client
}

// NewReceiver reads the files that settings names. It does not contact the webhook.
func NewReceiver(settings Settings) (sink.Receiver, error) {
	client, err := httpclient.New(settings.CAFile)
	s := &sender{settings, client}
	if err == nil {
		_, _, err = s.readCredentials()
	}
	if err != nil {
		return sink.Receiver{}, fmt.Errorf("webhook %q: %w", settings.Label(), err)
	}
	receiver := sink.Receiver{Name: sink.WebhookPrefix + settings.Label(), Filter: settings.Filter, Sender: s}
	if settings.Format == alertmanagerFormat {
		receiver.ResendInterval = alertmanagerResendInterval
	}
	return receiver, nil
}

func (s *sender) readCredentials() (address *url.URL, token string, err error) {
	key, text := "url", s.settings.URL
	if s.settings.URLFile != "" {
		key = "the URL in url_file"
		if text, err = secret.ReadFile(s.settings.URLFile); err != nil {
			return nil, "", fmt.Errorf("url_file: %w", err)
		}
	}
	if s.settings.TokenFile != "" {
		if token, err = secret.ReadFile(s.settings.TokenFile); err != nil {
			return nil, "", fmt.Errorf("token_file: %w", err)
		}
	}
	if address, err = secret.ParseURL(text); err != nil {
		return nil, "", fmt.Errorf("%s %w", key, err)
	}
	return address, token, nil
}

// Send uses one request for Alertmanager, and otherwise one request per notification.
func (s *sender) Send(ctx context.Context, notifications []sink.Notification) error {
	if s.settings.Format == alertmanagerFormat {
		return s.postJSON(ctx, buildAlertmanagerBody(notifications, time.Now()))
	}
	for i := range notifications {
		var body any = notifications[i].Alert
		if s.settings.Format == slackFormat {
			body = buildSlackBody(notifications[i].Alert)
		}
		if err := s.postJSON(ctx, body); err != nil {
			return err
		}
	}
	return nil
}

func (s *sender) Close() { s.client.Close() }

func (s *sender) postJSON(ctx context.Context, body any) error {
	address, token, err := s.readCredentials()
	if err != nil {
		return err
	}
	encoded, err := json.Marshal(body)
	if err != nil {
		return sink.PermanentError{Err: err}
	}
	user := address.User
	secrets := findURLSecrets(address)
	address.User = nil
	if s.settings.Format == alertmanagerFormat && !strings.HasSuffix(strings.TrimRight(address.Path, "/"), "/alerts") {
		address = address.JoinPath("api/v2/alerts")
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, address.String(), bytes.NewReader(encoded))
	if err != nil {
		return fmt.Errorf("the URL of webhook %q is invalid", s.settings.Label())
	}
	request.Header.Set("Content-Type", "application/json")
	request.Header.Set("User-Agent", "monitord")
	httpclient.Authorize(request, "Bearer", token, user)
	err = s.client.Send(request, secrets...)
	if httpclient.AsPermanentError(err) != nil {
		return sink.PermanentError{Err: err}
	}
	return err
}

// findURLSecrets returns the parts of address that could be keys, because an error response may echo them.
func findURLSecrets(address *url.URL) (secrets []string) {
	text := address.RequestURI() + "/" + address.Path
	for part := range strings.FieldsFuncSeq(text, func(r rune) bool { return strings.ContainsRune("/?&=", r) }) {
		if len(part) >= minSecretLength {
			secrets = append(secrets, part)
		}
	}
	return secrets
}

// SendTestNotification posts a synthetic critical alert, bypassing the outbox and
// the filter. Alertmanager resolves it after five minutes.
func SendTestNotification(ctx context.Context, settings Settings) error {
	receiver, err := NewReceiver(settings)
	if err != nil {
		return err
	}
	defer receiver.Sender.Close()
	now := time.Now()
	a := alert.Alert{
		ID: "test-" + rand.Text()[:8], Job: "monitord-test", Kind: alert.Blind, Severity: alert.Critical, State: alert.Firing,
		Subject: "test page", Ranks: []int{}, Hosts: []string{}, Bound: alert.UnknownBound, Cause: "test",
		Summary:   "This is a test page from monitord check. Nothing is wrong.",
		FirstStep: -1, DetectedStep: -1, LastStep: -1, Since: now, Time: now,
	}
	return receiver.Sender.Send(ctx, []sink.Notification{{Alert: a, StartsAt: now, EndsAt: now.Add(5 * time.Minute)}})
}
