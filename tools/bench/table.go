package main

import (
	"cmp"
	"fmt"
	"io"
	"slices"
)

// table prints a row for each measurement, and then the range of each derived figure over the shapes.
type table struct {
	output io.Writer
	ranges []*figureRange
}

// figureRange holds the values of one figure of one benchmark and size. Higher values are better.
type figureRange struct {
	benchmark, figure string
	samples           []sample
}

type sample struct {
	shape string
	value float64
}

func (t *table) writeHeader() {
	fmt.Fprint(t.output, "| Benchmark | Work | Input | Wall (s) | CPU (s) | Peak (MiB) | Notes |\n|---|---|---|--:|--:|--:|---|\n")
}

func (t *trial) writeRow(work, input string, u usage, notes string) {
	fmt.Fprintf(t.table.output, "| %s | %s | %s | %.3f | %.3f | %.0f | %s |\n",
		t.label, work, input, u.wall.Seconds(), u.cpu.Seconds(), float64(u.peakBytes)/(1<<20), notes)
}

// recordFigure adds this trial's value to the range of figure, and returns both as text.
func (t *trial) recordFigure(figure string, value float64) string {
	name := t.name + ", " + sizeNames[t.size]
	index := slices.IndexFunc(t.table.ranges, func(r *figureRange) bool { return r.benchmark == name && r.figure == figure })
	if index < 0 {
		index = len(t.table.ranges)
		t.table.ranges = append(t.table.ranges, &figureRange{benchmark: name, figure: figure})
	}
	r := t.table.ranges[index]
	r.samples = append(r.samples, sample{t.shape.name, value})
	return fmt.Sprintf("%s: %.2f", figure, value)
}

// writeRanges prints the worst and the best shape of each figure that was measured on several shapes.
func (t *table) writeRanges() {
	header := "\n| Benchmark | Figure | Worst shape | Best shape |\n|---|---|---|---|\n"
	for _, r := range t.ranges {
		if len(r.samples) < 2 {
			continue
		}
		slices.SortFunc(r.samples, func(a, b sample) int { return cmp.Compare(a.value, b.value) })
		worst, best := r.samples[0], r.samples[len(r.samples)-1]
		fmt.Fprintf(t.output, "%s| %s | %s | %.2f (%s) | %.2f (%s) |\n",
			header, r.benchmark, r.figure, worst.value, worst.shape, best.value, best.shape)
		header = ""
	}
}
