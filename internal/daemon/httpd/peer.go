package httpd

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
)

// maxTableScans allows for the kernel skipping a row of a socket table that changes while it is read.
const maxTableScans = 3

var errSocketNotFound = errors.New("its socket is not in /proc/self/net")

type peerLookupKey struct{}

// withPeerLookup stores a function that finds the owner of conn at most once.
func withPeerLookup(ctx context.Context, conn net.Conn) context.Context {
	return context.WithValue(ctx, peerLookupKey{}, sync.OnceValues(func() (int, error) {
		client, clientError := netip.ParseAddrPort(conn.RemoteAddr().String())
		server, serverError := netip.ParseAddrPort(conn.LocalAddr().String())
		if err := errors.Join(clientError, serverError); err != nil {
			return 0, err
		}
		return findSocketOwner(client, server)
	}))
}

func getPeerUID(ctx context.Context) (int, error) {
	return ctx.Value(peerLookupKey{}).(func() (int, error))() // Serve sets it for every connection.
}

// findSocketOwner returns the uid that owns the client's end of a local TCP connection.
// It reads /proc, because the systemd units deny the netlink sockets that sock_diag needs.
func findSocketOwner(client, server netip.AddrPort) (uid int, err error) {
	for range maxTableScans {
		if client.Addr().Is4() {
			uid, err = searchSocketFile("/proc/self/net/tcp", client, server)
			if !errors.Is(err, errSocketNotFound) {
				return uid, err
			}
		}
		// An IPv6 socket can connect to an IPv4 address too.
		if uid, err = searchSocketFile("/proc/self/net/tcp6", mapToIPv6(client), mapToIPv6(server)); err == nil {
			return uid, nil
		}
	}
	return 0, err
}

func mapToIPv6(address netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom16(address.Addr().As16()), address.Port())
}

func searchSocketFile(path string, local, remote netip.AddrPort) (uid int, err error) {
	file, err := os.Open(path)
	if err != nil {
		return 0, err
	}
	defer file.Close()
	return searchSocketTable(file, local, remote)
}

// searchSocketTable returns the uid of the socket with these addresses, in the format of proc_net(5).
func searchSocketTable(table io.Reader, local, remote netip.AddrPort) (uid int, err error) {
	const uidColumn, inodeColumn = 7, 9
	addresses := ": " + formatSocketAddress(local) + " " + formatSocketAddress(remote) + " "
	rows := bufio.NewScanner(table)
	for rows.Scan() {
		row := rows.Text()
		if !strings.Contains(row, addresses) {
			continue
		}
		// A socket that its process has closed has no inode, and is listed with uid 0.
		if columns := strings.Fields(row); len(columns) > inodeColumn && columns[inodeColumn] != "0" {
			return strconv.Atoi(columns[uidColumn])
		}
	}
	return 0, errors.Join(errSocketNotFound, rows.Err())
}

// formatSocketAddress prints the address as 32-bit words in host byte order, and then the port.
func formatSocketAddress(address netip.AddrPort) string {
	var text []byte
	for word := range slices.Chunk(address.Addr().AsSlice(), 4) {
		text = fmt.Appendf(text, "%08X", binary.NativeEndian.Uint32(word))
	}
	return fmt.Sprintf("%s:%04X", text, address.Port())
}
