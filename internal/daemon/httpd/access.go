package httpd

import (
	"crypto/sha256"
	"crypto/subtle"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"strings"
)

const (
	// HealthPath is served to every client, because load balancers send no credentials.
	HealthPath = "/healthz"
	// MetricsPath is served to every local user, unless a token is set.
	MetricsPath = "/metrics"
)

// Access holds the access rules of a Server.
type Access struct {
	// Token, if set, must be sent as a bearer token or as the basic-auth password. Without
	// it, the connection must belong to root, the server's own user or a member of Group.
	Token string
	Group Group
	// Hosts lists the names, besides localhost, that the Host header may contain.
	Hosts []string
	// Certificate enables TLS.
	Certificate *tls.Certificate
}

func (s *Server) enforceAccess(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Header().Set("X-Frame-Options", "DENY")
		if r.URL.Path != HealthPath && !s.authorize(w, r) {
			return
		}
		if r.Method != http.MethodGet && r.Method != http.MethodHead {
			w.Header().Set("Allow", "GET, HEAD")
			http.Error(w, "monitord is read-only", http.StatusMethodNotAllowed)
			return
		}
		next.ServeHTTP(w, r)
	})
}

// authorize reports whether r may be served. If not, it writes the response.
func (s *Server) authorize(w http.ResponseWriter, r *http.Request) bool {
	access := s.access.Load()
	switch {
	case !access.isAllowedHost(r.Host):
		http.Error(w, "unknown Host header; add the name to allowed_hosts in the configuration", http.StatusForbidden)
		return false
	case access.Token != "" && !access.hasValidToken(r):
		w.Header().Set("WWW-Authenticate", `Basic realm="monitord: any user name, and the token as the password"`)
		http.Error(w, "send the token as a bearer token, or as the password", http.StatusUnauthorized)
		return false
	case access.Token != "" || r.URL.Path == MetricsPath:
		return true
	}
	err := s.checkPeer(r, access.Group)
	if err != nil {
		http.Error(w, err.Error(), http.StatusForbidden)
	}
	return err == nil
}

func (s *Server) checkPeer(r *http.Request, group Group) error {
	uid, err := getPeerUID(r.Context())
	switch {
	case err != nil:
		return fmt.Errorf("access denied: cannot identify the owner of the connection (%w); set listen_token_file", err)
	case uid == 0 || uid == os.Geteuid():
		return nil
	case group.Name == "":
		return fmt.Errorf("access denied for uid %d: use sudo, or have an administrator set allowed_group "+
			"to one of your groups, or set listen_token_file, in monitord's configuration", uid)
	case !s.groups.isMember(r.Context(), uid, group):
		return fmt.Errorf("access denied for uid %d: use sudo, or have an administrator add you to "+
			"the group %s (allowed_group)", uid, group.Name)
	}
	return nil
}

// isAllowedHost prevents DNS rebinding.
func (a *Access) isAllowedHost(hostHeader string) bool {
	host, _, err := net.SplitHostPort(hostHeader)
	if err != nil {
		host = strings.Trim(hostHeader, "[]")
	}
	if ip, err := netip.ParseAddr(host); err == nil && (ip.IsLoopback() || a.Token != "") {
		return true
	}
	matches := func(name string) bool { return strings.EqualFold(name, strings.TrimSuffix(host, ".")) }
	return matches("localhost") || slices.ContainsFunc(a.Hosts, matches)
}

func (a *Access) hasValidToken(r *http.Request) bool {
	_, offered, isBasic := r.BasicAuth()
	scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	if !isBasic && strings.EqualFold(scheme, "Bearer") {
		offered = token
	}
	actual, expected := sha256.Sum256([]byte(offered)), sha256.Sum256([]byte(a.Token))
	return subtle.ConstantTimeCompare(actual[:], expected[:]) == 1
}
