// Package hosts records the incidents of each host across jobs. The records
// outlive the report's history and need no InfluxDB.
package hosts

import (
	"time"

	"monitord/internal/alert"
)

// Document is the response of /api/v1/hosts. Its JSON form is a public interface.
type Document struct {
	// Hosts is sorted by incident count and then by lost time, both descending.
	Hosts         []Host `json:"hosts"`
	RetentionDays int    `json:"retention_days"`
}

// Host sums the incidents in which one host was at fault.
type Host struct {
	Host          string `json:"host"`
	IncidentCount int    `json:"incidents"`
	FiringCount   int    `json:"firing"`
	JobCount      int    `json:"jobs"`
	WeekJobCount  int    `json:"jobs_this_week"`
	// LostSeconds is job wall time. An incident's time is divided equally among its hosts.
	LostSeconds  float64            `json:"lost_seconds"`
	CountByKind  map[alert.Kind]int `json:"kinds"`
	LastIncident time.Time          `json:"last_incident"`
	// Recent holds up to maxRecentIncidents incidents, newest first.
	Recent []Incident `json:"recent"`
}

// Incident is the part of an alert that is kept for a host's history.
type Incident struct {
	ID       string         `json:"id" cbor:"ID"`
	Job      string         `json:"job" cbor:"Job"`
	Kind     alert.Kind     `json:"kind" cbor:"Kind"`
	Severity alert.Severity `json:"severity" cbor:"Severity"`
	State    alert.State    `json:"state" cbor:"State"`
	Cause    string         `json:"cause" cbor:"Cause"`
	Hosts    []string       `json:"hosts" cbor:"Hosts"`
	// Time is when the incident was detected, or its onset if it was found in historic output.
	Time        time.Time `json:"time" cbor:"Time"`
	LostSeconds float64   `json:"lost_seconds" cbor:"LostSeconds"`
}
