package profile

import "strings"

// Op is the type of a communication operation, independent of the format.
// The values are stored and sent between daemons: only append.
type Op uint8

// The operation types.
const (
	OtherOp Op = iota
	AllReduce
	AllGather
	ReduceScatter
	AllToAll
	Broadcast
	Reduce
	Gather
	Scatter
	Barrier
	Send
	Recv
	// SendRecv is a batch of sends and receives. NCCL runs an all-to-all as one
	// too, so without metadata it can be either.
	SendRecv
)

var opNames = [...]string{
	"other", "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast",
	"reduce", "gather", "scatter", "barrier", "send", "recv", "send_recv",
}

func (o Op) String() string {
	if int(o) < len(opNames) {
		return opNames[o]
	}
	return opNames[OtherOp]
}

// PointToPoint reports whether o involves a pair of ranks and not a whole group.
func (o Op) PointToPoint() bool { return o == Send || o == Recv || o == SendRecv }

// opSpellings is ordered so that no entry is contained in a later one.
var opSpellings = []struct {
	text string
	op   Op
}{
	{"allreduce", AllReduce}, {"allgather", AllGather}, {"reducescatter", ReduceScatter},
	{"alltoall", AllToAll}, {"broadcast", Broadcast}, {"sendrecv", SendRecv}, {"send", Send},
	{"recv", Recv}, {"receive", Recv}, {"reduce", Reduce}, {"gather", Gather},
	{"scatter", Scatter}, {"barrier", Barrier},
}

// ParseOp recognises the operation in a name such as hcom_allReduce_,
// gloo:all_reduce or ncclDevKernel_AllGather_RING_LL. It allocates: in a hot
// path use Names.Op, which caches the result.
func ParseOp(name string) Op {
	normalized := strings.ToLower(strings.ReplaceAll(name, "_", ""))
	for _, s := range opSpellings {
		if strings.Contains(normalized, s.text) {
			return s.op
		}
	}
	return OtherOp
}
