package httpd

import (
	"context"
	"fmt"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
)

// Groups are resolved with getent and id. Without cgo, os/user reads only the
// files in /etc, and would miss the LDAP accounts that clusters use.
const (
	groupLookupTimeout = 5 * time.Second
	// groupCacheLifetime is how long a change of membership can take to apply.
	groupCacheLifetime = time.Minute
)

// Group is a Unix group. The zero value has no members.
type Group struct {
	Name string
	GID  string
}

// LookupGroup resolves a group name or number. An empty name gives the zero Group.
func LookupGroup(name string) (Group, error) {
	if _, err := strconv.ParseUint(name, 10, 32); err == nil || name == "" {
		return Group{name, name}, nil
	}
	entry, err := runLookup(context.Background(), "getent", "group", "--", name)
	const gidColumn = 2
	columns := strings.Split(entry, ":")
	if err != nil || len(columns) <= gidColumn {
		return Group{}, fmt.Errorf("`getent group` does not find the group %q", name)
	}
	return Group{name, columns[gidColumn]}, nil
}

func runLookup(ctx context.Context, program string, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, groupLookupTimeout)
	defer cancel()
	output, err := exec.CommandContext(ctx, program, args...).Output()
	return string(output), err
}

// groupCache holds the group ids of the users who connected within groupCacheLifetime.
type groupCache struct {
	mu        sync.Mutex
	gidsByUID map[int][]string
	expiry    time.Time
}

func (c *groupCache) isMember(ctx context.Context, uid int, group Group) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if now := time.Now(); now.After(c.expiry) {
		c.gidsByUID = map[int][]string{}
		c.expiry = now.Add(groupCacheLifetime)
	}
	gids, isCached := c.gidsByUID[uid]
	if !isCached {
		// An unknown user gives an error and no output, and so has no groups.
		output, _ := runLookup(context.WithoutCancel(ctx), "id", "-G", strconv.Itoa(uid))
		gids = strings.Fields(output)
		c.gidsByUID[uid] = gids
	}
	return slices.Contains(gids, group.GID)
}
