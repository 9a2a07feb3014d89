package webhook

import (
	"strconv"
	"strings"
	"time"

	"monitord/internal/alert"
	"monitord/sink"
	"monitord/sink/delivery"
)

const (
	alertmanagerResendInterval = 15 * time.Second
	// alertmanagerLifetime is how long Alertmanager keeps an alert firing without a
	// resend. It exceeds the duration of a restart or an upgrade.
	alertmanagerLifetime = 15 * time.Minute
	// maxSlackBytes is the most that Slack displays without truncation.
	maxSlackBytes = 3000
)

type alertmanagerAlert struct {
	Labels      map[string]string `json:"labels"`
	Annotations map[string]string `json:"annotations"`
	StartsAt    time.Time         `json:"startsAt"`
	EndsAt      time.Time         `json:"endsAt"`
}

// buildAlertmanagerBody uses as labels only the fields that are constant during
// an incident, and the severity, which Alertmanager routes by.
func buildAlertmanagerBody(notifications []sink.Notification, now time.Time) []alertmanagerAlert {
	body := make([]alertmanagerAlert, len(notifications))
	for i, notification := range notifications {
		a := notification.Alert
		body[i] = alertmanagerAlert{
			Labels: map[string]string{
				"alertname": "monitord_" + string(a.Kind), "id": a.ID, "job": a.Job, "kind": string(a.Kind),
				"severity": string(a.Severity), "subject": a.Subject,
			},
			Annotations: map[string]string{
				"summary": a.FormatTitle(), "description": strings.Join(a.FormatDetails(), "\n"),
				"ranks": alert.FormatRankRanges(a.Ranks), "hosts": alert.FormatHosts(a.Hosts), "bound": string(a.Bound), "cause": a.Cause,
				"lost_fraction": strconv.FormatFloat(a.LostFraction, 'f', 3, 64),
			},
			StartsAt: notification.StartsAt, EndsAt: notification.EndsAt,
		}
		if notification.EndsAt.IsZero() {
			body[i].EndsAt = now.Add(alertmanagerLifetime)
		}
		if body[i].EndsAt.Before(notification.StartsAt) { // The clock was set back.
			body[i].StartsAt = body[i].EndsAt
		}
	}
	return body
}

var slackEscapes = strings.NewReplacer("&", "&amp;", "<", "&lt;", ">", "&gt;")

// buildSlackBody disables markup, mentions and previews, so that names stay plain text.
func buildSlackBody(a alert.Alert) map[string]any {
	return map[string]any{
		"text":   slackEscapes.Replace(delivery.Truncate(strings.TrimSpace(a.FormatText()), maxSlackBytes)),
		"mrkdwn": false, "parse": "none", "link_names": false, "unfurl_links": false, "unfurl_media": false,
	}
}
