package main

import (
	"errors"

	"github.com/alecthomas/kong"

	"monitord/internal/config"
)

// These types only declare flags. Their values reach the commands through
// config.Load, as the keys of the same names. A flag tagged local:"" is not a
// configuration key, and its command reads the field directly.

type configFlag struct {
	Config string `placeholder:"FILE" help:"A TOML file, in which every flag is a key. Flags override it."`
}

type inputFlags struct {
	Dirs []string `arg:"" optional:"" name:"dir" help:"Directories with profiler output or training logs, at any depth."`
	Host string   `placeholder:"NAME" help:"The host of ranks whose data and path name none. Only for a node's own disk."`
}

type baselineFlags struct {
	Baseline string  `placeholder:"PATH" help:"An earlier, good run to compare with: a directory, a training log or a list of losses."`
	Atol     float64 `placeholder:"1e-4" help:"Absolute tolerance of the loss check."`
	Rtol     float64 `placeholder:"1e-4" help:"Relative tolerance of the loss check."`
}

type stateDirFlag struct {
	StateDir string `placeholder:"DIR" help:"The state directory (default: /var/lib/monitord for root, else ~/.local/state/monitord)."`
}

type addressFlags struct {
	stateDirFlag
	Listen          string `placeholder:"ADDR" help:"Address of the page, the API and /metrics (default: ${listen}). Port 0 picks a free one."`
	ListenTokenFile string `placeholder:"FILE" help:"File with the token that HTTP clients must send. Required for any address but loopback."`
	ListenCertFile  string `placeholder:"FILE" help:"The daemon's PEM certificate. It enables HTTPS."`
}

// serverFlags are the flags of the commands that serve HTTP.
type serverFlags struct {
	addressFlags
	ListenKeyFile string `placeholder:"FILE" help:"The private key of --listen-cert-file."`
	AllowedGroup  string `placeholder:"GROUP" help:"The group that may read the page and the API without a token, besides root and the daemon's user."`
}

// clientFlags are the flags of the commands that query a running daemon.
type clientFlags struct {
	configFlag
	addressFlags
	JSON bool `name:"json" help:"Print JSON."`
}

type detectionFlags struct {
	JSON            bool   `name:"json" help:"Print each change of an alert as one line of JSON."`
	HangAfter       string `placeholder:"DURATION" help:"Time without output before hang detection starts, such as 2m (default: derived from the step time)."`
	InfluxURL       string `name:"influx-url" placeholder:"URL" help:"InfluxDB 1, 2 or 3 to write points and alerts to."`
	InfluxBucket    string `placeholder:"NAME" help:"Its bucket or database (default: monitord)."`
	InfluxOrg       string `placeholder:"NAME" help:"Its organisation, for InfluxDB 2."`
	InfluxTokenFile string `placeholder:"FILE" help:"File with its token (default: the variable INFLUX_TOKEN)."`
}

type hardwareFlags struct {
	DeviceMetricsURL string `name:"device-metrics-url" placeholder:"URL" help:"This node's dcgm-exporter or npu-exporter. Its readings are attached to alerts."`
	KernelLog        string `placeholder:"PATH" help:"This node's kernel log, /dev/kmsg or a file. Its Xid errors are attached to alerts."`
}

type nodeFlag struct {
	Hub string `placeholder:"URL" help:"Run as a node: send step summaries to the hub at nats://HOST:PORT."`
}

// configLoader reads the configuration file, and applies the flags that were given.
type configLoader func() (*config.Config, error)

func newConfigLoader(command *kong.Context) configLoader {
	var path string
	flagValues := map[string]any{}
	for _, step := range command.Path {
		switch {
		case step.Positional != nil && step.Positional.Name == "dir" && step.Positional.IsSlice():
			flagValues["dirs"] = step.Positional.Target.Interface()
		case step.Flag != nil && step.Flag.Name == "config":
			path = step.Flag.Target.String()
		case step.Flag != nil && !step.Flag.Tag.Has("local"):
			flagValues[step.Flag.Name] = step.Flag.Target.Interface()
		}
	}
	return func() (*config.Config, error) {
		c, err := config.Load(path, flagValues)
		if err != nil {
			return nil, newUsageError(err)
		}
		return c, nil
	}
}

// loadWithDirs also requires at least one input directory.
func (load configLoader) loadWithDirs() (*config.Config, error) {
	c, err := load()
	if err == nil && len(c.Dirs) == 0 {
		return nil, newUsageError(errors.New("name a directory with profiler output or training logs, " +
			"after the command or as dirs in the configuration"))
	}
	return c, err
}
