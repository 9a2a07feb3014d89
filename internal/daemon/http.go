package daemon

import (
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"go.uber.org/zap"

	"monitord/internal/config"
	"monitord/internal/daemon/httpd"
	"monitord/internal/relay"
	"monitord/internal/report"
	"monitord/internal/report/page"
)

const (
	// addressFile, in the state directory, is read by the client commands. It holds the
	// bound address on its first line, followed by the PEM certificate if TLS is enabled.
	addressFile = "address"
	reportPath  = "/api/v1/report"
	statusPath  = "/api/v1/status"
	alertsPath  = "/api/v1/alerts"
	hostsPath   = "/api/v1/hosts"
	// stallTimeout is the time without a commit after which the health check fails.
	stallTimeout = 2 * time.Minute
)

// listen falls back to a free port if the default one is in use, for example by another user's daemon.
func (d *daemon) listen() error {
	access, err := d.Config.Access()
	if err != nil {
		return err
	}
	d.server, err = httpd.Listen(d.Config.Address(), access)
	if d.Config.Listen == "" && errors.Is(err, syscall.EADDRINUSE) {
		d.Log.Warn(config.DefaultListen + " is in use; using a free port")
		d.server, err = httpd.Listen("127.0.0.1:0", access)
	}
	if err == nil {
		d.writeAddressFile(access)
	}
	return err
}

func (d *daemon) prepareServer(c *config.Config) (apply func(), err error) {
	access, err := c.Access()
	if err != nil {
		return nil, err
	}
	if err := httpd.Check(d.server.Address(), access); err != nil {
		return nil, err
	}
	return func() {
		d.server.SetAccess(access)
		d.writeAddressFile(access)
	}, nil
}

func (d *daemon) writeAddressFile(access httpd.Access) {
	content := []byte(d.server.Address() + "\n")
	if access.Certificate != nil {
		block := &pem.Block{Type: "CERTIFICATE", Bytes: access.Certificate.Certificate[0]}
		content = append(content, pem.EncodeToMemory(block)...)
	}
	if err := os.WriteFile(filepath.Join(d.stateDir, addressFile), content, 0o600); err != nil {
		d.Log.Warn("cannot write the address file; `monitord status` will need --listen", zap.Error(err))
	}
}

func (d *daemon) closeListener() {
	d.server.Close()
	_ = os.Remove(filepath.Join(d.stateDir, addressFile))
	_ = os.Remove(filepath.Join(d.stateDir, controlSocketName))
}

func (d *daemon) newHandler() http.Handler {
	mux := http.NewServeMux()
	if d.detection == nil {
		note := "this is a node: jobs and alerts are on its hub, at " + relay.Address(d.Config.Hub)
		mux.HandleFunc("/{$}", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, note) })
		empty := report.NewHistory(d.Config.History, d.Now).Document()
		empty.Live, empty.Notes = true, []string{note}
		mux.Handle(reportPath, serveJSON(func() *report.Document { return empty }))
		refuse := func(w http.ResponseWriter, _ *http.Request) { http.Error(w, note, http.StatusConflict) }
		mux.HandleFunc(hostsPath, refuse)
		mux.HandleFunc(alertsPath, refuse)
	} else {
		mux.Handle("/", page.Handler(d.detection.history))
		mux.Handle(reportPath, serveJSON(d.detection.history.Document))
		mux.Handle(hostsPath, serveJSON(d.detection.hosts.Document))
		mux.Handle(alertsPath, serveJSON(func() *AlertList { return listAlerts(d.detection.history.Overview()) }))
	}
	mux.Handle(statusPath, serveJSON(d.getStatusWithReport))
	mux.Handle(httpd.MetricsPath, newMetricsHandler(d.status.Load))
	mux.HandleFunc(httpd.HealthPath, d.serveHealth)
	return mux
}

func (d *daemon) getStatusWithReport() *Status {
	status := *d.status.Load()
	if d.detection != nil {
		status.Report = d.detection.history.Overview()
	}
	return &status
}

// serveHealth needs no authentication, so its response contains no detail.
func (d *daemon) serveHealth(w http.ResponseWriter, _ *http.Request) {
	switch status := d.status.Load(); {
	case status.Paused != "":
		http.Error(w, "paused: the state cannot be saved", http.StatusServiceUnavailable)
	case time.Since(status.Time) > stallTimeout:
		http.Error(w, "the main loop is stalled", http.StatusServiceUnavailable)
	default:
		fmt.Fprintln(w, "ok")
	}
}

func serveJSON[T any](getDocument func() T) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { writeJSON(w, getDocument()) })
}

func writeJSON(w http.ResponseWriter, value any) {
	text, err := json.Marshal(value)
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Cache-Control", "no-store")
	_, _ = w.Write(append(text, '\n')) // It fails only if the client has disconnected.
}
