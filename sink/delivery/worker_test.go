package delivery_test

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/store"
	"monitord/sink/delivery"
	"monitord/sink/internal/sinktest"
)

func TestStatus_DeliveredNeverDecreasesDuringPartialRejection(t *testing.T) {
	env := sinktest.NewEnv(t)
	queue := env.Outbox.Queue("points", store.Metrics)
	var batch store.Batch
	batch.Append(queue, []byte("accepted"), 10)
	batch.Append(queue, []byte("partly rejected"), 10)
	require.NoError(t, env.Outbox.Commit(&batch))

	var worker *delivery.Worker
	var observed []int64
	worker = delivery.New("test", env.Log, delivery.Route{Queue: queue, Deliver: func(_ context.Context, entries []store.Entry) error {
		if string(entries[0].Data) == "partly rejected" {
			worker.Reject(4, "", errors.New("outside the retention period"))
		}
		observed = append(observed, worker.Status().Delivered)
		return nil
	}})
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	worker.Run(ctx)
	assert.Equal(t, []int64{0, 10, 16}, append(observed, worker.Status().Delivered))
	assert.EqualValues(t, 4, worker.Status().Rejected)
}
