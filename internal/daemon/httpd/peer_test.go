package httpd

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestFindSocketOwner_OpenAndClosedConnections(t *testing.T) {
	for _, address := range []string{"127.0.0.1:0", "[::1]:0"} {
		t.Run(address, func(t *testing.T) {
			listener, err := net.Listen("tcp", address)
			if err != nil {
				t.Skipf("cannot listen: %v", err)
			}
			defer listener.Close()
			conn, err := net.Dial("tcp", listener.Addr().String())
			require.NoError(t, err)
			client, server := netip.MustParseAddrPort(conn.LocalAddr().String()), netip.MustParseAddrPort(listener.Addr().String())
			uid, err := findSocketOwner(client, server)
			require.NoError(t, err)
			assert.Equal(t, os.Geteuid(), uid)

			require.NoError(t, conn.Close())
			_, err = findSocketOwner(client, server)
			require.Error(t, err, "the kernel lists a closed socket with uid 0")
		})
	}
}

func TestSearchSocketTable_SelectsClientEnd(t *testing.T) {
	client, server := netip.MustParseAddrPort("127.0.0.1:40000"), netip.MustParseAddrPort("127.0.0.1:9717")
	formatRow := func(local, remote netip.AddrPort, uid, inode int) string {
		return fmt.Sprintf("   1: %s %s 01 00000000:00000000 00:00000000 00000000 %5d        0 %d 1\n",
			formatSocketAddress(local), formatSocketAddress(remote), uid, inode)
	}
	table := formatRow(server, client, 0, 11) + formatRow(client, server, 0, 0) + formatRow(client, server, 1234, 12)
	uid, err := searchSocketTable(strings.NewReader(table), client, server)
	require.NoError(t, err)
	assert.Equal(t, 1234, uid)
}

func TestLookupGroup_NameNumberAndUnknown(t *testing.T) {
	for _, name := range []string{"root", "0"} {
		group, err := LookupGroup(name)
		require.NoError(t, err)
		assert.True(t, new(groupCache).isMember(t.Context(), 0, group))
	}
	_, err := LookupGroup("no-such-group")
	require.ErrorContains(t, err, "no-such-group")
}
