package ascend

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"monitord/internal/profile"
	"monitord/internal/profile/internal/jsonscan"
)

// maxMetadata bounds profiler_metadata.json, whose groups list every rank.
const maxMetadata = 64 << 20

// Parallelism holds the job's degrees of parallelism. Zero means not declared.
type Parallelism struct {
	World    int
	Tensor   int
	Pipeline int
	Data     int
	Context  int
}

// UnmarshalJSON also accepts sizes written as 8.0 or "8": the user's script writes them.
func (p *Parallelism) UnmarshalJSON(text []byte) error {
	var args map[string]json.RawMessage
	err := json.Unmarshal(text, &args)
	size := func(key string) int { return jsonscan.Value(args[key+"_size"]).IntOr(0, profile.MaxRanks+1) }
	*p = Parallelism{
		World: size("world"), Tensor: size("tensor_model_parallel"), Pipeline: size("pipeline_model_parallel"),
		Data: size("data_parallel"), Context: size("context_parallel"),
	}
	return err
}

// Coordinates returns a rank's data, pipeline and tensor index in Megatron's order,
// in which tensor neighbours are adjacent and stages furthest apart.
func (p Parallelism) Coordinates(rank int) (data, pipeline, tensor int, ok bool) {
	for _, size := range [...]int{p.Tensor, p.Pipeline, p.Data, max(p.Context, 1)} {
		if size < 1 || size > profile.MaxRanks {
			return 0, 0, 0, false
		}
	}
	replica := rank / p.Tensor / max(p.Context, 1)
	return replica % p.Data, replica / p.Data, rank % p.Tensor, rank >= 0 && replica/p.Data < p.Pipeline
}

// layout holds the job's parallel layout as the framework declares it, in the metadata file or
// in a database.
type layout struct {
	parallelism Parallelism
	groups      map[string]declaredGroup
	environment map[string]any
}

type declaredGroup struct {
	Purpose string `json:"group_name"`
	Ranks   []int  `json:"global_ranks"`
}

// set applies one metadata entry, and ignores unknown keys.
func (l *layout) set(key string, value []byte) error {
	var into any
	switch key {
	case "distributed_args":
		into = &l.parallelism
	case "parallel_group_info":
		into = &l.groups
	case "ENV_VARIABLES":
		into = &l.environment
	default:
		return nil
	}
	var quoted string
	if json.Unmarshal(value, &quoted) == nil {
		value = []byte(quoted) // add_metadata stores JSON as text
	}
	if err := json.Unmarshal(value, into); err != nil {
		return fmt.Errorf("%s: %w", key, err)
	}
	return nil
}

func decodeSmallJSON(in io.Reader, into any) error {
	limited := &io.LimitedReader{R: in, N: maxMetadata}
	err := json.NewDecoder(limited).Decode(into)
	switch {
	case err == nil:
		return nil
	case limited.N == 0:
		return fmt.Errorf("larger than %d MiB", maxMetadata>>20)
	}
	return describeJSONError(err)
}

// describeJSONError converts a parser's error to a user-facing message.
func describeJSONError(err error) error {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return errors.New("empty or truncated")
	}
	return fmt.Errorf("not the profiler's JSON: %w", err)
}

func (d *decoder) readMetadata(in io.Reader) error {
	var entries map[string]json.RawMessage
	if err := decodeSmallJSON(in, &entries); err != nil {
		return err
	}
	var first error
	for _, key := range slices.Sorted(maps.Keys(entries)) {
		first = cmp.Or(first, d.layout.set(key, entries[key]))
	}
	return first
}

func (d *decoder) readInfo(in io.Reader) error {
	var info struct {
		Rank   json.RawMessage `json:"rank_id"`
		Config json.RawMessage `json:"config"`
	}
	err := decodeSmallJSON(in, &info)
	d.setRankIfUnknown(parseRank(strings.Trim(string(info.Rank), `"`)))
	var config struct {
		Common struct {
			WithStack bool `json:"with_stack"`
		} `json:"common_config"`
	}
	if json.Unmarshal(info.Config, &config) == nil && config.Common.WithStack {
		d.out.Set(profile.StackRecording, "true")
	}
	return err
}

// setRankIfUnknown keeps the first rank that any source declares.
func (d *decoder) setRankIfUnknown(rank int) {
	if d.out.Origin.Rank == profile.Unknown {
		d.out.Origin.Rank = rank
	}
}

// declareLayout adds the layout to the stream, with the group names that the records use.
func (d *decoder) declareLayout(formatName func(name string) string) {
	origin := &d.out.Origin
	d.detail.Parallelism = d.layout.parallelism
	for _, name := range slices.Sorted(maps.Keys(d.layout.environment)) {
		value, _ := d.layout.environment[name].(string)
		d.out.Set(name, value)
	}
	if world := d.layout.parallelism.World; world > 0 && world <= profile.MaxRanks {
		origin.World = world
	}
	if _, stage, _, ok := d.layout.parallelism.Coordinates(origin.Rank); ok {
		origin.Stage = stage
	}
	for _, name := range slices.Sorted(maps.Keys(d.layout.groups)) {
		group := d.layout.groups[name]
		if len(group.Ranks) == 0 || slices.Min(group.Ranks) < 0 || slices.Max(group.Ranks) >= profile.MaxRanks {
			continue
		}
		declared := profile.Group{Name: formatName(name), Purpose: group.Purpose, Ranks: group.Ranks, Size: len(group.Ranks)}
		d.out.Groups = append(d.out.Groups, declared)
		d.detail.GroupNames[GroupID(name)] = name
		if target := slices.Index(group.Ranks, origin.Rank); group.Purpose == "pp" && target >= 0 {
			origin.Stage = target
		}
		if group.Purpose == "default_group" && origin.World == 0 {
			origin.World = len(group.Ranks)
		}
	}
}

// declareGroupSizes declares the size of each group that the metadata omits, as far as the link matrix shows it.
func (d *decoder) declareGroupSizes() {
	sizes := map[string]int{}
	for i := range d.detail.Matrix {
		link := &d.detail.Matrix[i]
		sizes[link.Group] = max(sizes[link.Group], link.From+1, link.To+1)
	}
	for _, group := range d.out.Groups {
		delete(sizes, GroupID(group.Name))
	}
	for _, name := range d.groupNames {
		if size := sizes[GroupID(name)]; size > 1 {
			d.out.Groups = append(d.out.Groups, profile.Group{Name: name, Size: size})
		}
	}
}
