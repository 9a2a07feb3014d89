package config

import (
	"errors"
	"fmt"
	"net"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"monitord/internal/advisor"
	"monitord/internal/alert"
	"monitord/internal/relay"
	"monitord/internal/rootcause"
	"monitord/internal/setting"
)

// validate returns the first invalid value, and the name of its table.
func (c *Config) validate() (table string, err error) {
	for _, result := range []struct {
		table string
		err   error
	}{
		{"", c.validateTopLevel()},
		{"", c.Hardware.Validate()}, //nolint:staticcheck // c.Validate would read as validating everything.
		{"", validateTables("webhook", c.Webhooks)},
		{"", validateTables("command", c.Commands)},
		{"", validateTables("silence", c.Silences)},
		{"watch", c.Watch.Validate()},
		{"logs", c.Logs.Validate()},
		{"detect", c.Detect.Validate()},
		{"scheduler", c.Scheduler.Validate()},
		{"explain", c.Explain.Validate()},
		{"influx", c.Influx.Validate()},
		{"metrics", c.Metrics.Validate()},
		{"history", c.History.Validate()},
		{"store", c.Store.Validate()},
		{"nats", c.NATS.Validate()},
	} {
		if result.err != nil {
			return result.table, result.err
		}
	}
	return "", nil
}

func (c *Config) validateTopLevel() error {
	_, port, _ := net.SplitHostPort(c.Address())
	if _, err := strconv.ParseUint(port, 10, 16); err != nil {
		return setting.Errorf("listen", "is %q; write HOST:PORT, such as %s", c.Listen, DefaultListen)
	}
	if err := relay.ValidateURL(c.Hub); c.Hub != "" && err != nil {
		return setting.Errorf("hub", "%w", err)
	}
	switch {
	case slices.Contains(c.Dirs, ""):
		return setting.Errorf("dirs", "contains an empty name; write . for the current directory")
	case c.CommitEvery.Duration < time.Millisecond || c.CommitEvery.Duration > 10*time.Second:
		return setting.Errorf("commit_every", "is %s; it must be between 1ms and 10s", c.CommitEvery)
	case !slices.Contains([]alert.Severity{"", alert.Critical, alert.Warning, alert.Info}, c.FailOn):
		return setting.Errorf("fail_on", "is %q; it must be critical, warning or info", c.FailOn)
	}
	if _, err := advisor.ParseDimensions(c.Dimension...); err != nil {
		return setting.Errorf("dimension", "is invalid: %w", err)
	}
	tables := c.TableOptions()
	tables.Settings = rootcause.DefaultSettings() // [explain] is validated separately.
	return tables.Validate()
}

// locateError adds to err the flag, or the file and line, that set the invalid value.
func locateError(table string, err error, file *document, flags map[string]any) error {
	fieldError, ok := errors.AsType[*setting.FieldError](err)
	if !ok {
		fieldError = &setting.FieldError{Err: fmt.Errorf("is invalid: %w", err)}
	}
	key := strings.Trim(table+"."+fieldError.Key, ".")
	spellings := []string{aliasByKey[key], key}
	for flag := range flags {
		if slices.Contains(spellings, flagToKey(flag)) {
			return errors.New(fieldError.MessageFor("--" + flag))
		}
	}
	for _, spelling := range spellings {
		if line := file.findLine(spelling, max(1, fieldError.Index)); line > 0 {
			return fmt.Errorf("%s: line %d: %s", file.path, line, fieldError.MessageFor(spelling))
		}
	}
	return errors.New(strings.TrimPrefix(file.path+": ", ": ") + fieldError.MessageFor(key))
}

var configType = reflect.TypeFor[Config]()

func listKeys(prefix string, table reflect.Type) (keys []string) {
	for _, field := range reflect.VisibleFields(table) {
		name, _, _ := strings.Cut(field.Tag.Get("toml"), ",")
		if name == "" || name == "-" {
			continue
		}
		inner := field.Type
		if inner.Kind() == reflect.Slice {
			inner = inner.Elem()
		}
		var below []string
		if inner.Kind() == reflect.Struct {
			below = listKeys(prefix+name+".", inner)
		}
		if below == nil {
			below = []string{prefix + name}
		}
		keys = append(keys, below...)
	}
	return keys
}
