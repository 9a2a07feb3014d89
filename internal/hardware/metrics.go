package hardware

import (
	"fmt"

	"monitord/internal/alert"
)

const (
	dcgmPrefix = "DCGM_FI_DEV_"
	npuPrefix  = "npu_chip_info_"
	// dcgmBlankValue is the lowest of the sentinels with which DCGM marks an unsupported field.
	dcgmBlankValue = 0x7ffffff0
	// npuUncorrectableECC is Ascend's fault code for a multi-bit ECC error in HBM.
	npuUncorrectableECC = 0x80e01801
	// minPCIeReplays is the increase between two scrapes from which replays are reported. A few are normal.
	minPCIeReplays = 8
)

// metricRule defines how one metric is interpreted. Exactly one of reading, toConditions and toError is set.
type metricRule struct {
	// reading is the name of the reading, whose value is the sample times scale.
	reading string
	scale   float64
	// toConditions describes the present state.
	toConditions func(value float64) []string
	// toError is called when the value has changed. It returns nil if the change is no error.
	toError func(previous, current float64) *alert.DeviceError
}

// metricRules covers dcgm-exporter up to 4.8, dcgm-exporter from 4.9, and npu-exporter.
var metricRules = map[string]metricRule{
	dcgmPrefix + "SM_CLOCK":                    {reading: clockReading, scale: 1},
	dcgmPrefix + "GPU_TEMP":                    {reading: temperatureReading, scale: 1},
	dcgmPrefix + "MEMORY_TEMP":                 {reading: memoryTemperatureReading, scale: 1},
	dcgmPrefix + "POWER_USAGE":                 {reading: powerReading, scale: 1},
	dcgmPrefix + "GPU_UTIL":                    {reading: utilizationReading, scale: 1},
	dcgmPrefix + "CLOCK_THROTTLE_REASONS":      {toConditions: decodeThrottleReasons},
	dcgmPrefix + "XID_ERRORS":                  {toError: decodeXidGauge},
	dcgmPrefix + "UNCORRECTABLE_REMAPPED_ROWS": remappedRowsRule,
	dcgmPrefix + "ROW_REMAP_FAILURE":           remapFailureRule,
	dcgmPrefix + "PCIE_REPLAY_COUNTER":         pcieReplayRule,
	dcgmPrefix + "ECC_DBE_VOL_TOTAL":           eccRule,

	dcgmPrefix + "NVLINK_RECOVERY_ERROR_COUNT_TOTAL": nvlinkRule,

	dcgmPrefix + "SM_CLOCK_HERTZ":                {reading: clockReading, scale: 1e-6},
	dcgmPrefix + "GPU_TEMP_CELSIUS":              {reading: temperatureReading, scale: 1},
	dcgmPrefix + "MEMORY_TEMP_CELSIUS":           {reading: memoryTemperatureReading, scale: 1},
	dcgmPrefix + "BOARD_POWER_WATTS":             {reading: powerReading, scale: 1},
	dcgmPrefix + "GPU_UTIL_RATIO":                {reading: utilizationReading, scale: 100},
	dcgmPrefix + "CLOCKS_EVENT_REASONS":          {toConditions: decodeThrottleReasons},
	dcgmPrefix + "XID_ERROR":                     {toError: decodeXidGauge},
	dcgmPrefix + "ROW_REMAP_UNCORRECTABLE_TOTAL": remappedRowsRule,
	dcgmPrefix + "ROW_REMAP_FAILED":              remapFailureRule,
	dcgmPrefix + "PCIE_REPLAY_TOTAL":             pcieReplayRule,
	dcgmPrefix + "NVLINK_RECOVERY_ERROR_TOTAL":   nvlinkRule,

	npuPrefix + "aicore_current_freq":          {reading: clockReading, scale: 1},
	npuPrefix + "temperature":                  {reading: temperatureReading, scale: 1},
	npuPrefix + "hbm_temperature":              {reading: memoryTemperatureReading, scale: 1},
	npuPrefix + "power":                        {reading: powerReading, scale: 1},
	npuPrefix + "utilization":                  {reading: utilizationReading, scale: 1},
	npuPrefix + "health_status":                newHealthRule("failed health check"),
	npuPrefix + "network_status":               newHealthRule("failed network check"),
	npuPrefix + "error_code":                   {toError: decodeNPUErrorCode},
	npuPrefix + "hbm_ecc_double_bit_error_cnt": eccRule,
}

var (
	eccRule          = newCounterRule(1, alert.DeviceError{Description: "uncorrectable ECC error", Fatal: true})
	remappedRowsRule = newCounterRule(1, alert.DeviceError{Description: "row remapped after an uncorrectable ECC error", Fatal: true})
	remapFailureRule = newCounterRule(1, alert.DeviceError{Description: "row remapping failure", Fatal: true})
	nvlinkRule       = newCounterRule(1, alert.DeviceError{Description: "NVLink recovery"})
	pcieReplayRule   = newCounterRule(minPCIeReplays, alert.DeviceError{Description: "PCIe replays"})
)

func newCounterRule(minIncrease float64, deviceError alert.DeviceError) metricRule {
	return metricRule{toError: func(previous, current float64) *alert.DeviceError {
		if current-previous < minIncrease {
			return nil
		}
		return new(deviceError)
	}}
}

// newHealthRule interprets a gauge that is 1 when healthy and 0 when not.
func newHealthRule(condition string) metricRule {
	return metricRule{toConditions: func(value float64) []string {
		if value == 0 {
			return []string{condition}
		}
		return nil
	}}
}

// decodeXidGauge interprets the gauge that keeps the number of the latest Xid indefinitely.
func decodeXidGauge(_, current float64) *alert.DeviceError {
	if current == 0 {
		return nil
	}
	return new(newXidError(int(current)))
}

func decodeNPUErrorCode(_, current float64) *alert.DeviceError {
	if current == 0 {
		return nil
	}
	code := uint64(current)
	return &alert.DeviceError{Description: fmt.Sprintf("fault code 0x%X", code), Fatal: code == npuUncorrectableECC}
}

// decodeThrottleReasons interprets NVML's bit mask. It omits the power cap, which is usual under load.
func decodeThrottleReasons(value float64) (conditions []string) {
	const hardwareSlowdown, thermalSlowdown, powerBrake = 0x08, 0x20 | 0x40, 0x80
	mask := uint64(value)
	if mask&thermalSlowdown != 0 {
		conditions = append(conditions, "thermal throttling")
	}
	if mask&powerBrake != 0 {
		conditions = append(conditions, "power brake")
	}
	if mask&hardwareSlowdown != 0 && conditions == nil {
		conditions = append(conditions, "hardware slowdown")
	}
	return conditions
}
