package logstep

import (
	"slices"
	"strings"
	"unicode"
)

// LossPriority orders the candidates for the training loss. The highest is chosen.
type LossPriority uint8

// The priorities. The values are persisted.
const (
	// ComponentLoss is any other metric with "loss" in its name, such as aux_loss.
	ComponentLoss LossPriority = iota + 1
	// EpochLoss is the mean over an epoch.
	EpochLoss
	// PolicyGradientLoss is the actor's objective in reinforcement learning.
	PolicyGradientLoss
	// PerSampleLoss is DeepSpeed's Train/Samples/train_loss, whose step axis counts samples.
	PerSampleLoss
	// TotalLoss is named by "loss" and neutral words only, such as train/loss or lm loss.
	TotalLoss
	// ConfiguredLoss is the metric that the user names.
	ConfiguredLoss
)

// Metric is the meaning of a metric's name.
type Metric struct {
	Field Field
	// Priority is set when Field is Loss.
	Priority LossPriority
}

var (
	evaluationWords = []string{"val", "valid", "validation", "validate", "eval", "evaluation", "test", "dev"}
	// excludedWords mark a summary of a metric, or a copy on another axis as in "lm loss vs samples".
	excludedWords = []string{"vs", "best", "max", "min", "std", "weight", "coef"}
	neutralWords  = []string{
		"train", "training", "step", "batch", "iter", "lm", "total", "global", "avg", "mean", "metrics", "reduced",
		"samples", "actor",
	}
	// metricsByName is keyed by a name's words, without the neutral ones.
	metricsByName = map[string]Field{
		"lr": LearningRate, "learning rate": LearningRate, "grad norm": GradNorm, "gradient norm": GradNorm,
		"loss scale": LossScale, "throughput": Throughput, "throughput tps": Throughput, "perf throughput": Throughput,
	}
	stepSecondsNames = []string{"iteration-time", "train_step_timing in s", "time_metrics/end_to_end(s)", "timing_s/step"}
)

// IsEvaluation reports whether name has a word such as "val" or "eval".
func IsEvaluation(name string) bool { return containsAny(splitWords(name), evaluationWords) }

// ClassifyMetric interprets the name of a TensorBoard tag, a CSV column or a progress
// bar's value. It reports false for a metric that is not used.
func ClassifyMetric(name string) (Metric, bool) {
	if slices.Contains(stepSecondsNames, name) {
		return Metric{Field: StepSeconds}, true
	}
	words := splitWords(name)
	if containsAny(words, evaluationWords) || containsAny(words, excludedWords) {
		return Metric{}, false
	}
	isPerSample := slices.Contains(words, "samples")
	words = slices.Compact(slices.DeleteFunc(words, func(word string) bool { return slices.Contains(neutralWords, word) }))
	essential := strings.Join(words, " ")
	if field, found := metricsByName[essential]; found {
		return Metric{Field: field}, true
	}
	switch {
	case essential == "loss" && isPerSample:
		return Metric{Loss, PerSampleLoss}, true
	case essential == "loss":
		return Metric{Loss, TotalLoss}, true
	case essential == "pg loss" || essential == "policy loss":
		return Metric{Loss, PolicyGradientLoss}, true
	case essential == "loss epoch" || essential == "epoch loss":
		return Metric{Loss, EpochLoss}, true
	case slices.Contains(words, "loss") && !slices.Contains(words, "scale"):
		return Metric{Loss, ComponentLoss}, true
	case len(words) > 1 && words[0] == "lr":
		// Lightning's LearningRateMonitor appends the optimizer's name.
		return Metric{Field: LearningRate}, true
	}
	return Metric{}, false
}

func splitWords(name string) []string {
	return strings.FieldsFunc(strings.ToLower(name), func(c rune) bool { return !unicode.IsLetter(c) })
}

func containsAny(words, candidates []string) bool {
	return slices.ContainsFunc(words, func(word string) bool { return slices.Contains(candidates, word) })
}

// maxCachedMetrics bounds a MetricCache, and maxMetricName the names that it classifies.
const (
	maxCachedMetrics = 4096
	maxMetricName    = 256
)

// MetricCache memoizes ClassifyMetric. The zero value is ready to use.
type MetricCache struct {
	// LossName is the configured name of the training loss, or empty.
	LossName string
	entries  map[string]cachedMetric
}

type cachedMetric struct {
	metric Metric
	isUsed bool
}

// Classify returns the result of ClassifyMetric. It does not allocate for a name that it has seen.
func (c *MetricCache) Classify(name []byte) (Metric, bool) {
	entry, found := c.entries[string(name)]
	if found || len(name) > maxMetricName {
		return entry.metric, entry.isUsed
	}
	entry.metric, entry.isUsed = ClassifyMetric(string(name))
	if c.LossName != "" && c.LossName == string(name) {
		entry = cachedMetric{Metric{Loss, ConfiguredLoss}, true}
	}
	if c.entries == nil || len(c.entries) >= maxCachedMetrics {
		c.entries = make(map[string]cachedMetric)
	}
	c.entries[string(name)] = entry
	return entry.metric, entry.isUsed
}
