package kineto

import (
	"strings"

	"monitord/internal/profile"
	"monitord/internal/profile/internal/jsonscan"
)

func parseHostName(value jsonscan.Value) string {
	const maxHostNameBytes = 255
	text := value.Text()
	return strings.ToValidUTF8(string(text[:min(len(text), maxHostNameBytes)]), "\uFFFD")
}

func (d *decoder) decodeDistributedInfo(info jsonscan.Value) {
	s := jsonscan.Scanner{Lenient: true}
	s.Reset(info)
	s.Expect('{')
	for key := s.Key(); key != nil; key = s.Key() {
		switch string(key) {
		case "rank":
			d.out.Origin.Rank = s.Value().IntOr(profile.Unknown, profile.MaxRanks)
		case "world_size":
			d.out.Origin.World = s.Value().IntOr(0, profile.MaxRanks+1)
		case "pg_config":
			d.out.Groups = decodeProcessGroups(&s)
		default:
			s.Value()
		}
	}
}

func decodeProcessGroups(s *jsonscan.Scanner) []profile.Group {
	var groups []profile.Group
	if !s.Array() {
		return nil
	}
	for s.Element() {
		s.Expect('{')
		if group := decodeProcessGroup(s); group.Name != "" {
			groups = append(groups, group)
		}
	}
	return groups
}

func decodeProcessGroup(s *jsonscan.Scanner) profile.Group {
	var group profile.Group
	for key := s.Key(); key != nil; key = s.Key() {
		switch value := s.Value(); string(key) {
		case "pg_name":
			group.Name = string(value.Text())
		case "pg_desc":
			if purpose := string(value.Text()); purpose != "undefined" {
				group.Purpose = purpose
			}
		case "pg_size":
			group.Size = value.IntOr(0, profile.MaxRanks+1)
		case "ranks":
			group.Ranks = value.Ranks(profile.MaxRanks)
		}
	}
	if group.Size == 0 {
		group.Size = len(group.Ranks)
	}
	if group.Size != len(group.Ranks) {
		group.Ranks = nil
	}
	return group
}
