package diagnosis

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"monitord/internal/alert"
	"monitord/internal/model"
)

// millis maps the names of kernels or host activities to their times.
type millis map[string]int

func (m millis) list() (times []model.NameTime, total time.Duration) {
	for name, value := range m {
		times = append(times, model.NameTime{Name: name, Time: time.Duration(value) * time.Millisecond})
		total += time.Duration(value) * time.Millisecond
	}
	return times, total
}

func newSummary(kernels, idle millis) *model.StepSummary {
	s := &model.StepSummary{Capabilities: model.HasCompute | model.HasComm}
	s.Kernels, s.Compute = kernels.list()
	s.IdleIn, s.InteriorIdle = idle.list()
	return s
}

func TestExplain_CauseExplainsHalfOfTheExcess(t *testing.T) {
	healthy := millis{"gemm": 40, "attention": 20, "norm": 20, "softmax": 10, "copy": 60}
	extend := func(extra millis) millis {
		sum := millis{}
		for _, m := range []millis{healthy, extra} {
			for name, value := range m {
				sum[name] += value
			}
		}
		return sum
	}
	const device, host = alert.DeviceBound, alert.HostBound
	for name, test := range map[string]struct {
		hasDevice     bool
		kernels, idle millis
		bound         alert.Bound
		cause         string
	}{
		"one kernel":      {true, millis{"attention": 30}, nil, device, "attention"},
		"an extra kernel": {true, millis{"spin": 30}, nil, device, "spin"},
		"throttling":      {true, healthy, nil, device, "all kernels"},
		"three kernels":   {true, millis{"attention": 20, "norm": 20, "softmax": 20}, nil, device, "several kernels"},
		"the loader":      {true, nil, millis{model.CauseLoader: 30}, host, model.CauseLoader},
		"many small gaps": {true, nil, millis{"aten::add": 10, "aten::mul": 10, "forward": 10}, host, model.CauseDispatch},
		"three causes": {
			true, millis{"gemm": 20}, millis{model.CauseLoader: 20, model.CauseGC: 20}, host, CauseUnexplained,
		},
		"an operator beside a tiny idle excess": {false, millis{"gemm": 90}, millis{model.CauseSync: 1}, host, "gemm"},
		"all operators":                         {false, healthy, nil, host, "all operators"},
	} {
		actual, reference := newSummary(extend(test.kernels), test.idle), newSummary(healthy, nil)
		if test.hasDevice {
			actual.Capabilities |= model.HasDevice
		}
		var d Diagnosis
		selfTime := Comparison{Actual: float64(actual.SelfTime()), Expected: float64(reference.SelfTime())}
		d.Add(actual, reference, selfTime, CompareDeviceTime(actual, reference))
		bound := d.ClassifyBound(actual.Capabilities)
		assert.Equal(t, test.bound, bound, name)
		assert.Equal(t, test.cause, d.Explain(bound, Reference{PeerCount: 3}).Cause, name)
	}
}

func TestExplain_DominantOperatorIsNotAllOperators(t *testing.T) {
	actual, reference := newSummary(millis{"gemm": 600, "add": 5}, nil), newSummary(millis{"gemm": 300, "add": 3}, nil)
	var d Diagnosis
	device := CompareDeviceTime(actual, reference)
	d.Add(actual, reference, device, device)
	assert.Equal(t, "gemm", d.Explain(alert.HostBound, Reference{}).Cause)
}
