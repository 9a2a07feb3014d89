package alert

// Wait is a set of ranks of a hung job that are blocked in the same operation.
type Wait struct {
	// Ranks holds the first ranks of the set, and RankCount its size.
	Ranks     []int `json:"ranks" cbor:"ranks"`
	RankCount int   `json:"rank_count" cbor:"rank_count"`
	// Collective is the operation's type, "collective" if the input does not state the type, or empty for
	// the ranks that are not blocked.
	Collective string `json:"collective,omitempty" cbor:"collective,omitempty"`
	Group      string `json:"group,omitempty" cbor:"group,omitempty"`
	// Seq is the collective's sequence number in its group, or zero if it is unknown.
	Seq int64 `json:"seq,omitempty" cbor:"seq,omitempty"`
	// WaitsFor holds the peers that have not issued the operation, if the input shows them.
	WaitsFor []int `json:"waits_for,omitempty" cbor:"waits_for,omitempty"`
}
