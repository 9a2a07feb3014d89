// Package config reads the TOML file, in which every flag is a key too. Flags override the file, and
// the file overrides the defaults.
package config

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"github.com/pelletier/go-toml/v2"

	"monitord/detect"
	"monitord/internal/alert"
	"monitord/internal/daemon/scheduler"
	"monitord/internal/hardware"
	"monitord/internal/ingest"
	"monitord/internal/points"
	"monitord/internal/profile/trainlog"
	"monitord/internal/relay"
	"monitord/internal/report"
	"monitord/internal/rootcause"
	"monitord/internal/setting"
	"monitord/internal/store"
	"monitord/sink"
	"monitord/sink/influx"
)

// Config is every setting. docs/configuration.md describes the keys.
type Config struct {
	Dirs            []string         `toml:"dirs"`
	Host            string           `toml:"host"`
	JSON            bool             `toml:"json"`
	Baseline        string           `toml:"baseline"`
	StateDir        string           `toml:"state_dir"`
	CommitEvery     setting.Duration `toml:"commit_every"`
	Listen          string           `toml:"listen"`
	ListenTokenFile string           `toml:"listen_token_file"`
	ListenCertFile  string           `toml:"listen_cert_file"`
	ListenKeyFile   string           `toml:"listen_key_file"`
	AllowedGroup    string           `toml:"allowed_group"`
	AllowedHosts    []string         `toml:"allowed_hosts"`
	Hub             string           `toml:"hub"`
	TestPage        bool             `toml:"test_page"`
	Analyze
	aliases
	Hardware
	Receivers
	Silences []sink.Silence `toml:"silence"`

	Watch     ingest.Settings    `toml:"watch"`
	Logs      trainlog.Settings  `toml:"logs"`
	Detect    detect.Settings    `toml:"detect"`
	Scheduler scheduler.Settings `toml:"scheduler"`
	Explain   rootcause.Settings `toml:"explain"`
	Influx    influx.Settings    `toml:"influx"`
	Metrics   points.Settings    `toml:"metrics"`
	History   report.Settings    `toml:"history"`
	Store     store.Settings     `toml:"store"`
	NATS      relay.Settings     `toml:"nats"`
}

// Hardware holds the top-level keys of the hardware evidence.
type Hardware = hardware.Settings

// Analyze holds the top-level keys that only `analyze` reads.
type Analyze struct {
	Output    string         `toml:"output"`
	FailOn    alert.Severity `toml:"fail_on"`
	TopNum    int            `toml:"top_num"`
	RankID    int            `toml:"rank_id"`
	StepID    int64          `toml:"step_id"`
	RankList  RankList       `toml:"rank_list"`
	Dimension StringList     `toml:"dimension"`
}

// aliases are the top-level keys of flags whose setting belongs to a table.
type aliases struct {
	HangAfter       *setting.Duration `toml:"hang_after"`
	Atol            *float64          `toml:"atol"`
	Rtol            *float64          `toml:"rtol"`
	InfluxURL       *string           `toml:"influx_url"`
	InfluxBucket    *string           `toml:"influx_bucket"`
	InfluxOrg       *string           `toml:"influx_org"`
	InfluxTokenFile *string           `toml:"influx_token_file"`
	NATSListen      *string           `toml:"nats_listen"`
	NATSURL         *string           `toml:"nats_url"`
}

// aliasByKey maps a key within a table to its top-level alias.
var aliasByKey = map[string]string{
	"detect.hang_after": "hang_after", "detect.loss.atol": "atol", "detect.loss.rtol": "rtol",
	"influx.url": "influx_url", "influx.bucket": "influx_bucket", "influx.org": "influx_org",
	"influx.token_file": "influx_token_file",
	"nats.listen":       "nats_listen", "nats.url": "nats_url",
}

func (c *Config) applyAliases() {
	override(&c.Detect.HangAfter, c.HangAfter)
	override(&c.Detect.Loss.Atol, c.Atol)
	override(&c.Detect.Loss.Rtol, c.Rtol)
	override(&c.Influx.URL, c.InfluxURL)
	override(&c.Influx.Bucket, c.InfluxBucket)
	override(&c.Influx.Org, c.InfluxOrg)
	override(&c.Influx.TokenFile, c.InfluxTokenFile)
	if c.NATSListen != nil {
		c.NATS.Listen, c.NATS.URL = *c.NATSListen, ""
	}
	override(&c.NATS.URL, c.NATSURL)
	c.aliases = aliases{}
}

func override[T any](value, with *T) {
	if with != nil {
		*value = *with
	}
}

// Default returns the default settings.
func Default() *Config {
	return &Config{
		CommitEvery: setting.For(time.Second), TopNum: rootcause.DefaultOptions().TopNum, StepID: rootcause.AllSteps,
		Watch: ingest.DefaultSettings(), Logs: trainlog.DefaultSettings(),
		Detect: detect.DefaultSettings(), Scheduler: scheduler.DefaultSettings(), Explain: rootcause.DefaultSettings(),
		Influx: influx.DefaultSettings(), Metrics: points.DefaultSettings(), History: report.DefaultSettings(),
		Store: store.DefaultSettings(), NATS: relay.DefaultSettings(),
	}
}

// Load reads the file at path, if that is not empty, and then the flags, which
// are keyed by name without the leading dashes. An error is one line that names
// the flag, or the key and its line.
func Load(path string, flags map[string]any) (*Config, error) {
	c, file := Default(), &document{}
	if path != "" {
		text, err := readText(path)
		if errors.Is(err, fs.ErrNotExist) {
			return nil, fmt.Errorf("%s: no such file; correct --config, or omit it to use the defaults", path)
		} else if err != nil {
			return nil, fmt.Errorf("--config: %w", err)
		}
		file = parseDocument(path, text)
		if err := file.decode(c); err != nil {
			return nil, err
		}
		c.applyAliases()
	}
	for flag, value := range flags {
		text, err := toml.Marshal(map[string]any{flagToKey(flag): value})
		if err == nil {
			err = decodeStrictly(text, c)
		}
		if err != nil {
			return nil, fmt.Errorf("--%s: %s", flag, describeDecodeError(err))
		}
	}
	c.applyAliases()
	if table, err := c.validate(); err != nil {
		return nil, locateError(table, err, file, flags)
	}
	return c, nil
}

// Keys lists every key, with dots after the names of tables.
func Keys() []string { return listKeys("", configType) }

// NodeName identifies this daemon in its health points and on a hub.
func (c *Config) NodeName() string {
	hostname, _ := os.Hostname()
	return cmp.Or(c.Host, hostname)
}

// DetectSettings returns the [detect] table with the baseline's losses, which it reads.
func (c *Config) DetectSettings() (detect.Settings, error) {
	settings := c.Detect
	if c.Baseline == "" {
		return settings, nil
	}
	baseline, err := trainlog.ReadBaseline(c.Baseline, c.Logs)
	if err != nil {
		return settings, err
	}
	settings.Loss.Baseline, settings.Loss.BaselineInOrder = baseline.Losses, baseline.InOrder
	return settings, nil
}

// TableOptions selects the contents of the tables of `analyze --output`.
func (c *Config) TableOptions() rootcause.Options {
	return rootcause.Options{Settings: c.Explain, TopNum: c.TopNum, RankID: c.RankID, StepID: c.StepID, RankList: c.RankList}
}
