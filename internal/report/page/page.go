// Package page renders the live page and the HTML report. Each is one document
// with inline style and script, and makes no request to any other server.
package page

import (
	"crypto/sha256"
	"embed"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"monitord/internal/report"
)

//go:embed assets
var assets embed.FS

// scriptNames lists the scripts in execution order. They share one global scope.
var scriptNames = []string{
	"format.js", "dom.js", "components.js", "charts.js", "status.js", "goodput.js",
	"fleet.js", "job.js", "rank.js", "alert.js", "hosts.js", "app.js",
}

func readAsset(name string) string {
	content, err := assets.ReadFile("assets/" + name)
	if err != nil {
		panic(err) // The name is a constant.
	}
	return string(content)
}

// assemblePage returns the HTML with data embedded, and the content security
// policy that allows only its inline script and style.
func assemblePage(data []byte) (html, policy string) {
	var script strings.Builder
	script.WriteString("'use strict';\n")
	for _, name := range scriptNames {
		script.WriteString(readAsset(name))
	}
	style := readAsset("page.css")
	policy = fmt.Sprintf("default-src 'none'; script-src %s; style-src %s; connect-src 'self'; img-src data:; "+
		"base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'",
		hashSource(script.String()), hashSource(style))
	placeholders := strings.NewReplacer(
		"{{policy}}", policy, "{{style}}", style, "{{script}}", script.String(), "{{data}}", string(data))
	return placeholders.Replace(readAsset("page.html")), policy
}

func hashSource(text string) string {
	sum := sha256.Sum256([]byte(text))
	return "'sha256-" + base64.StdEncoding.EncodeToString(sum[:]) + "'"
}

// Write writes doc as one self-contained HTML file.
func Write(w io.Writer, doc *report.Document) error {
	// Marshal escapes "<", so no string can close the script element that holds the data.
	data, err := json.Marshal(newView(doc, func(string) bool { return true }, hasSavedRankView))
	if err != nil {
		return fmt.Errorf("encode the report: %w", err)
	}
	html, _ := assemblePage(data)
	_, err = io.WriteString(w, html)
	return err
}

// Handler serves the live page at "/", and the data that it polls at "/view".
// The query parameters job and rank select whose statistics are included.
func Handler(history *report.History) http.Handler {
	html, policy := assemblePage([]byte("null"))
	mux := http.NewServeMux()
	mux.HandleFunc("GET /{$}", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Security-Policy", policy+"; frame-ancestors 'none'")
		w.Header().Set("Content-Type", "text/html; charset=utf-8")
		w.Header().Set("Referrer-Policy", "no-referrer")
		_, _ = io.WriteString(w, html) // fails only if the client has disconnected
	})
	mux.HandleFunc("GET /view", func(w http.ResponseWriter, r *http.Request) {
		query := r.URL.Query()
		requestedRank, err := strconv.Atoi(query.Get("rank"))
		hasRank := err == nil
		isSelected := func(job string) bool { return slices.Contains(query["job"], job) }
		isRequested := func(_ *report.Job, rank int) bool { return hasRank && rank == requestedRank }
		data, err := json.Marshal(newView(history.Overview(query["job"]...), isSelected, isRequested))
		if err != nil {
			http.Error(w, "encode the report: "+err.Error(), http.StatusInternalServerError)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		w.Header().Set("Cache-Control", "no-store")
		_, _ = w.Write(data) // fails only if the client has disconnected
	})
	return mux
}
