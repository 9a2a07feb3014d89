package hardware

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"monitord/internal/alert"
	"monitord/internal/secret"
	"monitord/internal/setting"
)

const (
	// scrapeInterval is npu-exporter's refresh interval. dcgm-exporter's is 30 s.
	scrapeInterval    = 5 * time.Second
	kernelLogInterval = 500 * time.Millisecond
	errorRetention    = 7 * 24 * time.Hour
	maxErrors         = 64
)

// Settings holds the top-level keys that enable the collector. Both are empty by default.
type Settings struct {
	DeviceMetricsURL string `toml:"device_metrics_url"`
	KernelLog        string `toml:"kernel_log"`
}

// Validate reports the first invalid key. It reads no file.
func (s Settings) Validate() error {
	if _, err := secret.ParseURL(s.DeviceMetricsURL); s.DeviceMetricsURL != "" && err != nil {
		return &setting.FieldError{Key: "device_metrics_url", Err: err}
	}
	return nil
}

// SourceStatus is the state of the exporter or of the kernel log.
type SourceStatus struct {
	// Name is "device metrics" or "kernel log".
	Name string `json:"name"`
	// Location is the URL without credentials, or the path.
	Location string `json:"location"`
	// Error is the failure of the latest attempt, and Detail describes the latest success.
	Error  string `json:"error,omitempty"`
	Detail string `json:"detail,omitempty"`
}

// Collector polls the sources on its own goroutines, so that none can delay an alert.
type Collector struct {
	log       *zap.Logger
	now       func() time.Time
	scraper   *scraper   // or nil
	kernelLog *kernelLog // or nil
	// update holds the latest snapshot until TakeUpdate.
	update atomic.Pointer[Snapshot]

	mu                             sync.Mutex
	hostNames                      []string
	exporterHost                   string
	publishedAt                    time.Time
	devices                        []Device
	errors                         []alert.DeviceError
	scraperStatus, kernelLogStatus SourceStatus
}

// NewCollector requires valid settings, and opens nothing. host is the configured host name, or "".
func NewCollector(settings Settings, host string, now func() time.Time, log *zap.Logger) *Collector {
	hostname, _ := os.Hostname()
	c := &Collector{log: log, now: now, hostNames: []string{host, hostname}}
	if address, err := secret.ParseURL(settings.DeviceMetricsURL); err == nil {
		if address.Path == "" {
			address.Path = "/metrics"
		}
		c.scraper = newScraper(address)
		location := url.URL{Scheme: address.Scheme, Host: address.Host, Path: address.Path}
		c.scraperStatus = SourceStatus{Name: "device metrics", Location: location.String(), Detail: "no response yet"}
		if !isLocalAddress(address.Hostname(), hostname) {
			c.hostNames = []string{host, address.Hostname()}
		}
	}
	if settings.KernelLog != "" {
		c.kernelLog = newKernelLog(settings.KernelLog)
		c.kernelLogStatus = SourceStatus{Name: "kernel log", Location: settings.KernelLog, Detail: "not read yet"}
	}
	return c
}

func isLocalAddress(name, hostname string) bool {
	ip, _ := netip.ParseAddr(name)
	return ip.IsLoopback() || ip.IsUnspecified() || name == "localhost" || isSameHost(name, hostname)
}

// Run polls until ctx is cancelled.
func (c *Collector) Run(ctx context.Context) {
	var pollers sync.WaitGroup
	if c.scraper != nil {
		pollers.Go(func() { runPeriodically(ctx, scrapeInterval, c.pollExporter) })
	}
	if c.kernelLog != nil {
		pollers.Go(func() { runPeriodically(ctx, kernelLogInterval, c.pollKernelLog) })
	}
	pollers.Wait()
	c.close()
}

func runPeriodically(ctx context.Context, interval time.Duration, poll func(context.Context)) {
	for ctx.Err() == nil {
		poll(ctx)
		select {
		case <-time.After(interval):
		case <-ctx.Done():
		}
	}
}

// Check polls each source once, instead of Run, and returns the results.
func (c *Collector) Check(ctx context.Context) []SourceStatus {
	defer c.close()
	if c.scraper != nil {
		c.pollExporter(ctx)
	}
	if c.kernelLog != nil {
		c.pollKernelLog(ctx)
	}
	return c.Status()
}

func (c *Collector) close() {
	if c.scraper != nil {
		c.scraper.client.CloseIdleConnections()
	}
	if c.kernelLog != nil {
		c.kernelLog.close()
	}
}

func (c *Collector) pollExporter(ctx context.Context) {
	result, err := c.scraper.scrape(ctx, c.now())
	if errors.Is(err, context.Canceled) {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.recordResult(&c.scraperStatus, err)
	if err != nil {
		return
	}
	c.scraperStatus.Detail = alert.FormatCount(len(result.devices), result.devices[0].Type)
	c.exporterHost = result.host
	// A device that has fallen off the bus disappears from the response, but its errors still need its identity.
	for _, previous := range c.devices {
		if !slices.ContainsFunc(result.devices, func(d Device) bool { return d.Index == previous.Index }) {
			result.devices = append(result.devices, previous)
		}
	}
	c.devices = result.devices
	c.publish(result.errors)
}

func (c *Collector) pollKernelLog(context.Context) {
	found, err := c.kernelLog.poll(c.now())
	if errors.Is(err, os.ErrPermission) || errors.Is(err, os.ErrNotExist) && c.kernelLog.path == "/dev/kmsg" {
		err = fmt.Errorf("%w; under systemd, install the drop-in kernel-log.conf (docs/hardware.md)", err)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	previous := c.kernelLogStatus
	c.recordResult(&c.kernelLogStatus, err)
	if err == nil {
		c.kernelLogStatus.Detail = "readable"
	}
	// The snapshot is also repeated without an exporter, for a hub that has restarted.
	if len(found) > 0 || c.kernelLogStatus != previous || c.now().Sub(c.publishedAt).Abs() >= 2*scrapeInterval {
		c.publish(found)
	}
}

// recordResult logs the first failure and the recovery.
func (c *Collector) recordResult(status *SourceStatus, err error) {
	switch {
	case err != nil && status.Error == "":
		c.log.Warn("cannot read the "+status.Name, zap.String("location", status.Location), zap.Error(err))
	case err == nil && status.Error != "":
		c.log.Info("reading the "+status.Name+" again", zap.String("location", status.Location))
	}
	status.Error, status.Detail = "", ""
	if err != nil {
		status.Error = err.Error()
	}
}

// publish adds newErrors, and replaces the pending snapshot.
func (c *Collector) publish(newErrors []alert.DeviceError) {
	c.publishedAt = c.now()
	c.errors = mergeErrors(slices.Concat(c.errors, newErrors), c.devices, c.publishedAt)
	names := slices.Insert(slices.Clone(c.hostNames), 1, c.exporterHost)
	c.update.Store(&Snapshot{
		HostNames: slices.DeleteFunc(names, func(name string) bool { return name == "" }),
		Time:      c.publishedAt, Devices: c.devices, Errors: c.errors,
		HasKernelLog: c.kernelLogStatus.Detail == "readable",
	})
}

// mergeErrors completes each error's device identity, and keeps the newest error of each
// type on each device. That also merges an Xid that both sources report.
func mergeErrors(all []alert.DeviceError, devices []Device, now time.Time) (merged []alert.DeviceError) {
	type errorKey struct {
		uuid, pciAddress, description string
		index, xid                    int
	}
	isMerged := map[errorKey]bool{}
	slices.SortStableFunc(all, func(a, b alert.DeviceError) int { return b.Time.Compare(a.Time) })
	for _, e := range all {
		if device, _ := findDevice(devices, e.UUID, e.PCIAddress); device != nil {
			e.Index, e.UUID, e.PCIAddress = new(device.Index), cmp.Or(device.UUID, e.UUID), cmp.Or(device.PCIAddress, e.PCIAddress)
		}
		key := errorKey{uuid: e.UUID, pciAddress: e.PCIAddress, description: e.Description, xid: e.Xid}
		if e.Index != nil {
			key.index = *e.Index
		}
		isExpired := !e.Time.IsZero() && now.Sub(e.Time) > errorRetention
		if !isMerged[key] && !isExpired && len(merged) < maxErrors {
			merged = append(merged, e)
		}
		isMerged[key] = true
	}
	return merged
}

// TakeUpdate returns the snapshot if there is a new one since the previous call, and otherwise nil.
func (c *Collector) TakeUpdate() *Snapshot { return c.update.Swap(nil) }

// Status returns the state of each configured source.
func (c *Collector) Status() []SourceStatus {
	c.mu.Lock()
	defer c.mu.Unlock()
	statuses := []SourceStatus{c.scraperStatus, c.kernelLogStatus}
	return slices.DeleteFunc(statuses, func(status SourceStatus) bool { return status.Name == "" })
}
