package daemon

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"syscall"

	"go.uber.org/zap"

	"monitord/internal/relay"
	"monitord/sink"
)

// The control API changes the daemon's state. It is HTTP over a Unix socket in the
// state directory, with mode 0600, so that only the daemon's user and root can connect.
const (
	controlSocketName      = "control.sock"
	silencesPath           = "/api/v1/silences"
	maxControlRequestBytes = 16 << 10
)

// SilenceList is the output of `silence list --json`.
type SilenceList struct {
	Silences []sink.Silence `json:"silences"`
}

// withSocketAddress calls use with an address for the socket at path. A path that
// exceeds the size of sun_path is reached through a descriptor of its directory.
func withSocketAddress(path string, use func(address string) error) error {
	if len(path) < len(syscall.RawSockaddrUnix{}.Path) {
		return use(path)
	}
	directory, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer directory.Close()
	return use(fmt.Sprintf("/proc/self/fd/%d/%s", directory.Fd(), filepath.Base(path)))
}

// listenControl binds inside a private directory and then renames the socket into
// place, so that it is never reachable with the permissions of the umask.
func listenControl(stateDir string) (listener *net.UnixListener, err error) {
	privateDir, err := os.MkdirTemp(stateDir, "control-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(privateDir)
	path := filepath.Join(privateDir, controlSocketName)
	err = withSocketAddress(path, func(address string) (err error) {
		listener, err = net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: address})
		return err
	})
	if err != nil {
		return nil, err
	}
	listener.SetUnlinkOnClose(false)
	if err = os.Chmod(path, 0o600); err == nil {
		err = os.Rename(path, filepath.Join(stateDir, controlSocketName))
	}
	if err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return listener, nil
}

func (d *daemon) newControlHandler() http.Handler {
	if d.detection == nil {
		message := "this is a node; manage silences on its hub, at " + relay.Address(d.Config.Hub)
		return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { http.Error(w, message, http.StatusConflict) })
	}
	mux := http.NewServeMux()
	mux.Handle("GET "+silencesPath, serveJSON(func() SilenceList { return SilenceList{d.detection.silences.List(d.Now())} }))
	mux.Handle("POST "+silencesPath, d.serveChange(d.addSilence))
	mux.Handle("DELETE "+silencesPath, d.serveChange(d.removeSilence))
	return http.MaxBytesHandler(mux, maxControlRequestBytes)
}

// serveChange responds with the result of change once that is committed.
func (d *daemon) serveChange(change func(*http.Request) (any, error)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		result, err := change(r)
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
		} else if err := d.requestCommit(r.Context()); err != nil {
			http.Error(w, "the change is active but not saved yet: "+err.Error(), http.StatusServiceUnavailable)
		} else {
			writeJSON(w, result)
		}
	})
}

func (d *daemon) requestCommit(ctx context.Context) error {
	result := make(chan error, 1)
	select {
	case d.commitRequests <- result:
		return <-result
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (d *daemon) addSilence(r *http.Request) (any, error) {
	var silence sink.Silence
	if err := json.NewDecoder(r.Body).Decode(&silence); err != nil {
		return nil, err
	}
	silence, err := d.detection.silences.Add(silence, d.Now())
	if err == nil {
		d.Log.Info("added a silence", zap.Any("silence", silence))
	}
	return silence, err
}

func (d *daemon) removeSilence(r *http.Request) (any, error) {
	id := r.URL.Query().Get("id")
	err := d.detection.silences.Remove(id)
	if err == nil {
		d.Log.Info("removed a silence", zap.String("id", id))
	}
	return struct{}{}, err
}
