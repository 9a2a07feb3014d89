package influx_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"monitord/internal/influxtest"
	"monitord/sink/internal/sinktest"
)

// BenchmarkInflux is the time from a commit until a real InfluxDB has its points.
func BenchmarkInflux(b *testing.B) {
	for _, ranks := range []int{1, 10_240} {
		b.Run(fmt.Sprint(ranks, " points"), func(b *testing.B) {
			server := influxtest.New(b, influxtest.Options{})
			w := newWriter(sinktest.NewEnv(b), newSettings(server.URL))
			w.Start(w.Run)
			for step := 0; b.Loop(); step++ {
				var lines strings.Builder
				for rank := range ranks {
					fmt.Fprintf(&lines, "step,feed=msmonitor,host=node%d,job=llama,rank=%d step=%di,duration_ms=1000.%[4]d,compute_ms=700.%[4]d,"+
						"comm_exposed_ms=200.%[4]d,overlap_ms=50.%[4]d,wait_ms=20.%[4]d,idle_ms=90.%[4]d,own_ms=800.%[4]d,own_ratio=1.0%[4]d,stage=0i %d\n",
						rank/8, rank, step, rank*(step+7), time.Unix(1700000000+int64(step), 0).UnixNano())
				}
				w.commit("", lines.String())
				for w.Status().Waiting > 0 {
					time.Sleep(100 * time.Microsecond)
				}
			}
			require.Zero(b, w.Status().Rejected)
		})
	}
}
