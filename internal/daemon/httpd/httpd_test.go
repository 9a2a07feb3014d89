package httpd

import (
	"context"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"go.uber.org/zap"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func startServer(t *testing.T, access Access) *Server {
	t.Helper()
	s, err := Listen("127.0.0.1:0", access)
	require.NoError(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan error)
	go func() {
		done <- s.Serve(ctx, http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}), zap.NewNop())
	}()
	t.Cleanup(func() {
		cancel()
		assert.NoError(t, <-done)
	})
	return s
}

func getStatusCode(t *testing.T, s *Server, change func(*http.Request)) int {
	t.Helper()
	r, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+s.Address(), http.NoBody)
	require.NoError(t, err)
	r.Close = true
	change(r)
	response, err := http.DefaultClient.Do(r)
	require.NoError(t, err)
	require.NoError(t, response.Body.Close())
	return response.StatusCode
}

func TestServer_AllowsOnlyGetAndHead(t *testing.T) {
	s := startServer(t, Access{})
	for method, expected := range map[string]int{"GET": 200, "HEAD": 200, "POST": 405, "PUT": 405, "DELETE": 405} {
		assert.Equal(t, expected, getStatusCode(t, s, func(r *http.Request) { r.Method = method }), method)
	}
}

func TestServer_RejectsUnknownHostHeader(t *testing.T) {
	s := startServer(t, Access{Hosts: []string{"monitor.test"}})
	for host, expected := range map[string]int{
		"localhost:80": 200, "LOCALHOST": 200, "[::1]:9": 200, "[::1]": 200, "127.0.0.1": 200, "monitor.test.:443": 200,
		"other.test": 403, "localhost.other.test": 403, "127.0.0.1.other.test": 403, "192.0.2.1": 403,
	} {
		assert.Equal(t, expected, getStatusCode(t, s, func(r *http.Request) { r.Host = host }), host)
	}
}

func TestServer_RequiresCurrentToken(t *testing.T) {
	s := startServer(t, Access{Token: "first"})
	bearer := func(token string) func(*http.Request) {
		return func(r *http.Request) { r.Header.Set("Authorization", "Bearer "+token) }
	}
	assert.Equal(t, 401, getStatusCode(t, s, func(*http.Request) {}))
	assert.Equal(t, 401, getStatusCode(t, s, bearer("firs")))
	assert.Equal(t, 200, getStatusCode(t, s, bearer("first")))
	assert.Equal(t, 200, getStatusCode(t, s, func(r *http.Request) { r.SetBasicAuth("anyone", "first") }))

	s.SetAccess(Access{Token: "second"})
	assert.Equal(t, 401, getStatusCode(t, s, bearer("first")))
	assert.Equal(t, 200, getStatusCode(t, s, bearer("second")))
}

func TestCheck_NonLoopbackAddressRequiresToken(t *testing.T) {
	for _, address := range []string{":9717", "0.0.0.0:9717", "[::]:9717", "192.0.2.1:9717"} {
		require.ErrorIs(t, Check(address, Access{}), ErrTokenRequired, address)
		require.NoError(t, Check(address, Access{Token: "secret"}), address)
	}
}
