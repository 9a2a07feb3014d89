package influxtest_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"monitord/internal/influxtest"
)

func TestServer_PointsSurviveRestart(t *testing.T) {
	server := influxtest.New(t, influxtest.Options{Auth: true, TLS: true})
	require.NoError(t, server.Write([]byte("b,job=x n=1i 1700000000000000001\na text=\"t\",f=0.5 2\n")))

	server.Stop()
	_, err := server.Points()
	require.Error(t, err)
	require.NoError(t, server.Start())

	points, err := server.Points()
	require.NoError(t, err)
	require.Len(t, points, 2)
	require.Equal(t, map[string]any{"text": "t", "f": 0.5}, points[0].Fields)
	require.Equal(t, influxtest.Point{
		Measurement: "b", Tags: map[string]string{"job": "x"}, Fields: map[string]any{"n": 1.0}, Time: 1700000000000000001,
	}, points[1])

	require.NoError(t, server.Reset())
	points, err = server.Points()
	require.NoError(t, err)
	require.Empty(t, points)
}
