package main

import (
	"slices"
	"strings"
	"testing"

	"github.com/alecthomas/kong"
	"github.com/stretchr/testify/assert"

	"monitord/internal/config"
)

func TestFlags_HaveConfigKeys(t *testing.T) {
	for _, command := range newParser().Model.Leaves(true) {
		var flags []*kong.Flag
		for node := command; node.Parent != nil; node = node.Parent {
			flags = append(flags, node.Flags...)
		}
		hasConfigFlag := slices.ContainsFunc(flags, func(flag *kong.Flag) bool { return flag.Name == "config" })
		for _, flag := range flags {
			if flag.Name != "config" && !flag.Tag.Has("local") {
				assert.True(t, hasConfigFlag, command.Name)
				assert.Contains(t, config.Keys(), strings.ReplaceAll(flag.Name, "-", "_"), command.Name)
			}
		}
	}
}
