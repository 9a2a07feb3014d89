package daemon

import (
	"time"

	systemd "github.com/coreos/go-systemd/v22/daemon"
	"go.uber.org/zap"
)

// systemdNotifier implements sd_notify(3). Without NOTIFY_SOCKET it does nothing.
type systemdNotifier struct {
	log *zap.Logger
	// watchdogInterval is zero when no watchdog is set.
	watchdogInterval time.Duration
	lastWatchdogPing time.Time
}

func newSystemdNotifier(log *zap.Logger) *systemdNotifier {
	timeout, err := systemd.SdWatchdogEnabled(false)
	if err != nil {
		log.Warn("ignoring the watchdog's settings", zap.Error(err))
	}
	return &systemdNotifier{log: log, watchdogInterval: timeout / 4}
}

func (n *systemdNotifier) notifyReady() { n.send(systemd.SdNotifyReady) }
func (n *systemdNotifier) notifyReloading() {
	n.send(systemd.SdNotifyReloading + "\n" + systemd.SdNotifyMonotonicUsec())
}
func (n *systemdNotifier) notifyStopping() { n.send(systemd.SdNotifyStopping) }

// pingWatchdog is called only by the main loop, so that systemd restarts the daemon if the loop
// blocks.
func (n *systemdNotifier) pingWatchdog() {
	if n.watchdogInterval > 0 && time.Since(n.lastWatchdogPing) >= n.watchdogInterval {
		n.lastWatchdogPing = time.Now()
		n.send(systemd.SdNotifyWatchdog)
	}
}

func (n *systemdNotifier) send(state string) {
	if _, err := systemd.SdNotify(false, state); err != nil {
		n.log.Warn("cannot notify systemd", zap.Error(err))
	}
}
