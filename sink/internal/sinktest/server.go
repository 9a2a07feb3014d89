package sinktest

import (
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"testing"
)

// Server is an HTTP server that records the request bodies that it accepts.
type Server struct {
	*httptest.Server
	mu           sync.Mutex
	reject       RejectFunc
	accepted     []string
	requestCount int
}

// RejectFunc either responds to a request and returns true, or returns false to accept it.
type RejectFunc func(w http.ResponseWriter, r *http.Request, body string) bool

// NewServer starts a server. If reject is nil, it accepts every request.
func NewServer(tb testing.TB, reject RejectFunc) *Server {
	tb.Helper()
	s := &Server{reject: reject}
	s.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		s.mu.Lock()
		defer s.mu.Unlock()
		s.requestCount++
		if s.reject == nil || !s.reject(w, r, string(body)) {
			s.accepted = append(s.accepted, string(body))
			w.WriteHeader(http.StatusNoContent)
		}
	}))
	tb.Cleanup(s.Close)
	return s
}

// RejectAll responds to every request with statusCode and body.
func RejectAll(statusCode int, body string) RejectFunc {
	return func(w http.ResponseWriter, _ *http.Request, _ string) bool {
		http.Error(w, body, statusCode)
		return true
	}
}

// AcceptAll makes the server accept every later request.
func (s *Server) AcceptAll() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.reject = nil
}

// Bodies returns the accepted request bodies in order.
func (s *Server) Bodies() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.accepted)
}

// RequestCount includes the rejected requests.
func (s *Server) RequestCount() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.requestCount
}
