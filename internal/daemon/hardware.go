package daemon

import (
	"monitord/internal/config"
	"monitord/internal/hardware"
)

// localNode is the node name of what a daemon reads itself.
const localNode = ""

// hardwareInput runs the hardware collector of `run`. On a hub its collector has no sources.
type hardwareInput struct {
	settings  hardware.Settings
	host      string
	collector *hardware.Collector
	workers   *workerGroup
}

func (d *daemon) prepareHardware(c *config.Config) (apply func(), err error) {
	var settings hardware.Settings
	if !d.Hub {
		settings = c.Hardware
	}
	return func() {
		input := &d.hardware
		if input.collector != nil && input.settings == settings && input.host == c.Host {
			return
		}
		stopWorkers(input.workers)
		collector := hardware.NewCollector(settings, c.Host, d.Now, d.Log)
		*input = hardwareInput{settings, c.Host, collector, startWorkers(collector.Run)}
	}, nil
}

// forwardSnapshot passes a new snapshot, if there is one, to the consumer.
func (d *daemon) forwardSnapshot() {
	if snapshot := d.hardware.collector.TakeUpdate(); snapshot != nil {
		d.consumer.acceptSnapshot(snapshot)
	}
}
