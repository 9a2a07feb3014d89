package ascend

import (
	"slices"
	"strconv"
	"strings"

	"monitord/internal/profile"
)

// internVariant returns the Seq of the Compute records with these attributes.
func (d *decoder) internVariant(kernelType, taskType, shapes string) int64 {
	names := &d.out.Names
	variant := profile.KernelVariant{TaskType: names.Intern([]byte(taskType)), Shapes: names.Intern([]byte(shapes))}
	if kernelType == "GroupedMatmul" {
		variant.ExpertTokens = countExpertTokens(shapes)
	}
	seq, known := d.variants[variant]
	if !known {
		seq = d.out.AddVariant(variant)
		d.variants[variant] = seq
		d.budget.usedBytes += 2 * mapEntrySize
	}
	return seq
}

// countExpertTokens sums the first dimensions of a GroupedMatmul's inputs. The
// last two inputs are the weights and the group list.
func countExpertTokens(shapes string) (tokens int64) {
	inputs := slices.DeleteFunc(strings.Split(strings.Trim(shapes, `"`), ";"), func(shape string) bool { return shape == "" })
	for _, shape := range inputs[:max(len(inputs)-2, 0)] {
		first, _, _ := strings.Cut(shape, ",")
		dimension, err := strconv.ParseUint(strings.TrimSpace(first), 10, 32)
		if err != nil {
			return 0
		}
		tokens += int64(dimension)
	}
	return tokens
}
