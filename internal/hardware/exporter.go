package hardware

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"monitord/internal/alert"
)

const (
	scrapeTimeout = 5 * time.Second
	// maxResponseBytes is over a hundred times the response of a host with 16 devices.
	maxResponseBytes = 16 << 20
	// maxSampleBytes bounds the lines of the metrics in metricRules, and so the parser's memory.
	maxSampleBytes = 1 << 20
	maxDevices     = 128
	maxLabelBytes  = 256
	// maxScrapeGap is the longest time between two samples for which the time of a change counts as known.
	maxScrapeGap = 2 * time.Minute
)

// scraper reads a dcgm-exporter or npu-exporter endpoint.
type scraper struct {
	url    *url.URL
	client *http.Client
	// states holds the previous samples of each device's error metrics, by device index.
	states map[int]*errorState
}

type errorState struct {
	uuid   string
	time   time.Time
	values map[string]float64
}

// scrapeResult is the content of one response.
type scrapeResult struct {
	// host is the exporter's host name label, or "".
	host    string
	devices []Device
	// errors holds the changes since the previous scrape.
	errors []alert.DeviceError
}

func newScraper(address *url.URL) *scraper {
	return &scraper{url: address, states: map[int]*errorState{}, client: &http.Client{
		Timeout: scrapeTimeout,
		// The exporter is on this node, so proxies do not apply and compression only costs CPU time.
		Transport:     &http.Transport{DisableCompression: true},
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}}
}

func (s *scraper) scrape(ctx context.Context, now time.Time) (*scrapeResult, error) {
	lines, err := s.fetchSamples(ctx)
	if urlError, ok := errors.AsType[*url.Error](err); ok {
		err = urlError.Err // The wrapper repeats the URL.
	}
	if errors.Is(err, context.DeadlineExceeded) {
		return nil, fmt.Errorf("no complete response within %s", s.client.Timeout)
	} else if err != nil {
		return nil, err
	}
	return s.parse(lines, now)
}

// fetchSamples returns the response's lines for the metrics in metricRules.
func (s *scraper) fetchSamples(ctx context.Context) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, s.url.String(), http.NoBody)
	if err != nil {
		return nil, err
	}
	request.Header.Set("Accept", "text/plain")
	response, err := s.client.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("HTTP %d %s", response.StatusCode, http.StatusText(response.StatusCode))
	}
	body := &io.LimitedReader{R: response.Body, N: maxResponseBytes + 1}
	var samples []byte
	lines := bufio.NewScanner(body)
	lines.Buffer(make([]byte, 32<<10), maxSampleBytes)
	for lines.Scan() && len(samples) <= maxSampleBytes {
		name, _, _ := bytes.Cut(lines.Bytes(), []byte("{"))
		if _, isKnown := metricRules[string(name)]; isKnown {
			samples = append(append(samples, lines.Bytes()...), '\n')
		}
	}
	if body.N == 0 || len(samples) > maxSampleBytes || errors.Is(lines.Err(), bufio.ErrTooLong) {
		return nil, fmt.Errorf("the response is too large (the limit is %d MiB, and %d MiB of device metrics)",
			maxResponseBytes>>20, maxSampleBytes>>20)
	}
	return samples, lines.Err()
}

// deviceSamples is a device's identity and its value of each metric.
type deviceSamples struct {
	Device
	values map[string]float64
}

func (s *scraper) parse(lines []byte, now time.Time) (*scrapeResult, error) {
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(bytes.NewReader(lines))
	if parseError, ok := errors.AsType[expfmt.ParseError](err); ok {
		return nil, fmt.Errorf("a device metric is malformed: %.200s", parseError.Msg)
	} else if err != nil {
		return nil, err
	}
	result := new(scrapeResult)
	devices := map[int]*deviceSamples{}
	for name, family := range families {
		for _, metric := range family.GetMetric() {
			device, host, ok := identifyDevice(name, metric)
			if !ok {
				continue
			}
			if host != "" && result.host != "" && host != result.host {
				return nil, errors.New("the response covers several hosts; use the exporter of this node")
			}
			result.host = cmp.Or(host, result.host)
			if devices[device.Index] == nil {
				devices[device.Index] = &deviceSamples{device, map[string]float64{}}
			}
			if value := metric.GetUntyped().GetValue(); isValidSample(name, value) {
				devices[device.Index].values[name] = value
			}
		}
	}
	if len(devices) == 0 {
		return nil, errors.New("the response has no dcgm-exporter or npu-exporter metrics")
	}
	for _, index := range slices.Sorted(maps.Keys(devices)) {
		result.devices = append(result.devices, devices[index].toDevice(now))
		result.errors = append(result.errors, s.findErrors(devices[index], now)...)
	}
	return result, nil
}

func identifyDevice(metricName string, metric *dto.Metric) (device Device, host string, ok bool) {
	device.Type = "GPU"
	if strings.HasPrefix(metricName, npuPrefix) {
		device.Type = "NPU"
	}
	for _, label := range metric.GetLabel() {
		value := label.GetValue()
		if len(value) > maxLabelBytes {
			continue
		}
		switch name := label.GetName(); {
		case name == "gpu", name == "id" && device.Type == "NPU":
			index, err := strconv.Atoi(value)
			device.Index, ok = index, err == nil && index >= 0 && index < maxDevices
		case name == "UUID", name == "uuid":
			device.UUID = value
		case name == "pci_bus_id", name == "pcie_bus_info":
			device.PCIAddress = normalizePCIAddress(value)
		case name == "Hostname", name == "hostname":
			host = value
		}
	}
	return device, host, ok
}

// isValidSample rejects NaN and the exporters' markers for an unknown value.
func isValidSample(metricName string, value float64) bool {
	rule := metricRules[metricName]
	switch {
	case rule.reading == memoryTemperatureReading && value == 0: // The device has no such sensor.
		return false
	case rule.reading != "":
		value *= rule.scale
	case strings.HasPrefix(metricName, npuPrefix): // Fault codes use all 32 bits.
		return value >= 0 && value <= math.MaxUint32
	}
	return value >= 0 && value < dcgmBlankValue
}

func (d *deviceSamples) toDevice(now time.Time) Device {
	device := d.Device
	device.Time = now
	device.Readings = map[string]float64{}
	for name, value := range d.values {
		if rule := metricRules[name]; rule.reading != "" {
			device.Readings[rule.reading] = alert.Round(value * rule.scale)
		} else if rule.toConditions != nil {
			device.Conditions = append(device.Conditions, rule.toConditions(value)...)
		}
	}
	slices.Sort(device.Conditions)
	device.Conditions = slices.Compact(device.Conditions)
	return device
}

// findErrors compares the error metrics with their previous values. The errors that the
// first scrape finds may be months old, so they get no time.
func (s *scraper) findErrors(device *deviceSamples, now time.Time) (found []alert.DeviceError) {
	state := s.states[device.Index]
	if state == nil || state.uuid != device.UUID {
		state = &errorState{uuid: device.UUID, values: map[string]float64{}}
		s.states[device.Index] = state
	}
	for _, name := range slices.Sorted(maps.Keys(device.values)) {
		rule, value := metricRules[name], device.values[name]
		if rule.toError == nil {
			continue
		}
		previous, isKnown := state.values[name]
		state.values[name] = value
		deviceError := rule.toError(previous, value)
		if value == previous || deviceError == nil {
			continue
		}
		deviceError.Index, deviceError.UUID, deviceError.PCIAddress = new(device.Index), device.UUID, device.PCIAddress
		// The Xid gauge is absent until the first Xid. Any other metric that appears late has no baseline.
		if now.Sub(state.time) <= maxScrapeGap && (isKnown || deviceError.Xid != 0) {
			deviceError.Time = now
		}
		found = append(found, *deviceError)
	}
	state.time = now
	return found
}
