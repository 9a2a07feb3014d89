package daemon

import (
	"errors"
	"slices"

	"go.uber.org/zap"

	"monitord/internal/config"
)

func (d *daemon) reload() {
	d.systemd.notifyReloading()
	defer d.systemd.notifyReady()
	if err := d.reconfigure(); err != nil {
		d.Log.Error("keeping the old configuration", zap.Error(err))
		return
	}
	d.Log.Info("reloaded the configuration")
}

// reconfigure applies all of the new configuration, or none of it.
func (d *daemon) reconfigure() error {
	c, err := d.Reload()
	if err != nil {
		return err
	}
	if keys := revertStaticSettings(c, d.Config); len(keys) > 0 {
		d.Log.Warn("these settings change only with a restart", zap.Strings("keys", keys))
	}
	withStateDir := *c
	withStateDir.StateDir = d.stateDir
	_, stateDirError := withStateDir.ResolveStateDir(d.Hub)
	// A new reader starts from the committed offsets, so they must be current.
	if err := errors.Join(stateDirError, d.commitNow()); err != nil {
		return err
	}
	var changes []func()
	for _, prepare := range []prepareFunc{d.prepareServer, d.prepareHardware, d.consumer.prepare, d.source.prepare} {
		apply, err := prepare(c)
		if err != nil {
			return err
		}
		changes = append(changes, apply)
	}
	for _, apply := range changes {
		apply()
	}
	d.Config = c
	return nil
}

// prepareFunc has the contract of component.prepare.
type prepareFunc func(*config.Config) (apply func(), err error)

// configure applies the initial configuration.
func configure(prepare prepareFunc, c *config.Config) error {
	apply, err := prepare(c)
	if err == nil {
		apply()
	}
	return err
}

// revertStaticSettings resets the settings that require a restart, and returns the keys that had changed.
func revertStaticSettings(c, old *config.Config) []string {
	return slices.Concat(
		revertSetting("state_dir", &c.StateDir, old.StateDir),
		revertSetting("listen", &c.Listen, old.Listen),
		revertSetting("listen_cert_file", &c.ListenCertFile, old.ListenCertFile),
		revertSetting("listen_key_file", &c.ListenKeyFile, old.ListenKeyFile),
		revertSetting("json", &c.JSON, old.JSON),
		revertSetting("hub", &c.Hub, old.Hub),
		revertSetting("[store]", &c.Store, old.Store),
		revertSetting("[nats]", &c.NATS, old.NATS))
}

func revertSetting[T comparable](key string, value *T, old T) []string {
	if *value == old {
		return nil
	}
	*value = old
	return []string{key}
}
