package tables

import (
	"bufio"
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"strconv"

	"monitord/internal/profile"
	"monitord/internal/profile/ascend"
	"monitord/internal/rootcause"
)

// jsonFile has no write function when the input lacks its data.
type jsonFile struct {
	name, missingInputHint string
	write                  func(*bufio.Writer)
}

func jsonFiles(r *rootcause.Result) []jsonFile {
	files := []jsonFile{
		{name: "cluster_communication.json", missingInputHint: missingCollectivesHint},
		{name: "communication_group.json", missingInputHint: missingCollectivesHint},
		{name: "cluster_communication_matrix.json", missingInputHint: missingMatrixHint},
	}
	if len(r.Communicators) > 0 {
		files[0].write = func(out *bufio.Writer) { writeCommunication(out, r.Communicators) }
		files[1].write = func(out *bufio.Writer) { writeJSON(out, buildGroups(r.Communicators)) }
	}
	if slices.ContainsFunc(r.Communicators, func(c *rootcause.Communicator) bool { return len(c.Links) > 0 }) {
		files[2].write = func(out *bufio.Writer) { writeJSON(out, buildMatrix(r.Communicators)) }
	}
	return files
}

func writeJSON(out *bufio.Writer, value any) {
	_ = json.NewEncoder(out).Encode(value) // out keeps a write error, and the decoders admit only finite numbers
}

// totalName begins the key of a group's sums.
const totalName = "Total Op Info"

func stepKey(step int64) string {
	if step == profile.Unknown {
		return "step"
	}
	return "step" + strconv.FormatInt(step, 10)
}

// ratio has four decimals, and is zero for a divisor near zero.
func ratio(dividend, divisor float64) float64 {
	if math.Abs(divisor) < 1e-15 {
		return 0
	}
	return math.Round(dividend/divisor*1e4) / 1e4
}

type groupInfo struct {
	Type    string `json:"type"`
	Ranks   []int  `json:"rank_set"`
	ID      string `json:"group_name"`
	Name    string `json:"group_id"`
	Purpose string `json:"pg_name"`
}

func buildGroups(communicators []*rootcause.Communicator) map[string]any {
	sets := map[string][][]int{"collective": {}, "p2p": {}}
	var infos []groupInfo
	for _, c := range communicators {
		kind := "collective"
		if c.PointToPoint {
			kind = "p2p"
		}
		sets[kind] = append(sets[kind], c.Ranks)
		infos = append(infos, groupInfo{kind, c.Ranks, c.ID, c.Name, c.Purpose})
	}
	return map[string]any{"collective": sets["collective"], "p2p": sets["p2p"], "comm_group_parallel_info": infos}
}

type matrixCell struct {
	Transport    string  `json:"Transport Type"`
	Milliseconds float64 `json:"Transit Time(ms)"`
	Megabytes    float64 `json:"Transit Size(MB)"`
	Operation    string  `json:"Op Name"`
	Bandwidth    float64 `json:"Bandwidth(GB/s)"`
}

// matrix is keyed by ranks, step, entry and link.
type matrix map[string]map[string]map[string]map[string]*matrixCell

func child[M ~map[K]V, K comparable, V ~map[string]W, W any](parent M, key K) V {
	if parent[key] == nil {
		parent[key] = V{}
	}
	return parent[key]
}

func buildMatrix(communicators []*rootcause.Communicator) matrix {
	m := matrix{}
	for _, c := range communicators {
		ranks := formatTuple(c.Ranks)
		for i := range c.Links {
			link := &c.Links[i]
			entries := child(child(m, ranks), stepKey(link.Step))
			addLink(child(entries, link.Name+"@"+c.ID), link)
			if !link.IsSample() {
				addLink(child(entries, totalName+"@"+c.ID), link)
			}
		}
	}
	return m
}

func addLink(cells map[string]*matrixCell, link *ascend.MatrixLink) {
	key := fmt.Sprintf("%d-%d", link.From, link.To)
	if cells[key] == nil {
		cells[key] = &matrixCell{}
	}
	cell := cells[key]
	cell.Transport, cell.Operation = link.Transport, link.Operation
	cell.Megabytes += link.Megabytes
	cell.Milliseconds += link.Milliseconds
	cell.Bandwidth = ratio(cell.Megabytes, cell.Milliseconds)
}
