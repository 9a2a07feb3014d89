package main

import (
	"github.com/grafana/grafana-foundation-sdk/go/alerting"
)

// rule fires for each series of an InfluxQL query whose value meets a condition on $B.
type rule struct {
	uid, title, severity, summary string
	text, condition               string
	// window is the query's time range in seconds, and pending how long the condition must hold.
	window  alerting.Duration
	pending string
	noData  alerting.RuleNoDataState
}

var rules = []rule{
	{
		uid: "monitord-quiet", title: "monitord is quiet", severity: "critical",
		summary:   "monitord on {{ $labels.host }} has written no points for two minutes, so its jobs are not monitored.",
		text:      `SELECT count("uptime_s")` + fromDaemons + `$timeFilter GROUP BY time(1m), "host" fill(0)`,
		condition: "$B < 1", window: 24 * 60 * 60, pending: "2m", noData: alerting.RuleNoDataStateAlerting,
	},
	{
		uid: "monitord-critical", title: "A training job has a critical fault", severity: "critical",
		summary: "{{ $labels.kind }} in job {{ $labels.job }}: {{ $labels.subject }}.",
		text: `SELECT count("id") FROM "monitord" WHERE "scope" = 'alert' AND "severity" = 'critical' ` +
			`AND $timeFilter GROUP BY "job", "kind", "subject"`,
		condition: "$B > 0", window: 60, pending: "0s", noData: alerting.RuleNoDataStateOK,
	},
	{
		uid: "monitord-lag", title: "monitord is behind", severity: "warning",
		summary:   "monitord on {{ $labels.host }} is more than a minute behind its input.",
		text:      `SELECT last("lag_ms") FROM "monitord" WHERE "scope" = 'daemon' AND $timeFilter GROUP BY "host"`,
		condition: "$B > 60000", window: 60, pending: "10m", noData: alerting.RuleNoDataStateOK,
	},
}

const (
	ruleGroup               = "monitord"
	expressionDataSourceUID = "__expr__"
)

func (r rule) build() (alerting.Rule, error) {
	newStage := func(id, source string, model query) *alerting.QueryBuilder {
		model["refId"] = id
		return alerting.NewQueryBuilder(id).DatasourceUid(source).RelativeTimeRange(r.window, 0).Model(model)
	}
	return alerting.NewRuleBuilder(r.title).Uid(r.uid).OrgID(1).RuleGroup(ruleGroup).For(r.pending).
		NoDataState(r.noData).ExecErrState(alerting.RuleExecErrStateError).
		Labels(map[string]string{"severity": r.severity}).Annotations(map[string]string{"summary": r.summary}).
		WithQuery(newStage("A", sourceUID, newInfluxQLQuery("time_series", r.text))).
		WithQuery(newStage("B", expressionDataSourceUID, query{"type": "reduce", "reducer": "last", "expression": "A"})).
		WithQuery(newStage("C", expressionDataSourceUID, query{"type": "math", "expression": r.condition})).
		Condition("C").Build()
}

// buildRuleFile returns Grafana's provisioning file for the rules.
func buildRuleFile() (any, error) {
	var built []alerting.Rule
	for _, r := range rules {
		builtRule, err := r.build()
		if err != nil {
			return nil, err
		}
		built = append(built, builtRule)
	}
	return map[string]any{"apiVersion": 1, "groups": []any{
		map[string]any{"orgId": 1, "name": ruleGroup, "folder": "monitord", "interval": "30s", "rules": built},
	}}, nil
}
