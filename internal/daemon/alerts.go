package daemon

import (
	"cmp"
	"slices"

	"monitord/internal/alert"
	"monitord/internal/report"
)

// AlertList is the response of /api/v1/alerts, and the output of `alerts --json`.
type AlertList struct {
	// Alerts has the firing alerts by descending severity, and then the resolved ones, each group newest first.
	Alerts []ListedAlert `json:"alerts"`
}

// ListedAlert is an alert of the report, with the text that the daemon prints for it.
type ListedAlert struct {
	report.Alert
	Text string `json:"text"`
}

func listAlerts(document *report.Document) *AlertList {
	alerts := slices.Clone(document.FleetAlerts)
	for i := range document.Jobs {
		alerts = append(alerts, document.Jobs[i].Alerts...)
	}
	slices.SortStableFunc(alerts, func(a, b report.Alert) int {
		return cmp.Or(cmp.Compare(getListGroup(&a), getListGroup(&b)), b.Time.Compare(a.Time))
	})
	list := &AlertList{Alerts: make([]ListedAlert, len(alerts))}
	for i := range alerts {
		list.Alerts[i] = ListedAlert{alerts[i], alerts[i].FormatText()}
	}
	return list
}

func getListGroup(a *report.Alert) int {
	severities := []alert.Severity{alert.Critical, alert.Warning, alert.Info}
	if a.State == alert.Resolved {
		return len(severities)
	}
	return slices.Index(severities, a.Severity)
}
