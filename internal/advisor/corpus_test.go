package advisor

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/detect"
	"monitord/internal/corpustest"
	"monitord/internal/engine"
	"monitord/internal/ingest"
	"monitord/internal/model"
	"monitord/internal/profile"
	"monitord/internal/profile/ascend"
	"monitord/internal/profile/kineto"
	"monitord/internal/profile/msmonitor"
)

// observer passes an engine's frames to an Advisor.
type observer struct {
	*Advisor
	job string
}

func (o *observer) handleEvents(events ...engine.Event) {
	for _, event := range events {
		if closed, ok := event.(engine.FrameClosed); ok {
			o.job = closed.Frame.Job
			o.Frame(closed.Frame)
		}
	}
}

func adviseDirectory(t *testing.T, dir string) []Finding {
	t.Helper()
	o := &observer{Advisor: New()}
	jobEngine := engine.New(detect.DefaultSettings())
	_, err := ingest.Analyze(t.Context(), ingest.Options{
		Roots: []string{dir}, Formats: []profile.Format{ascend.Format, msmonitor.Format, kineto.Format}, Settings: ingest.DefaultSettings(),
	}, func(m *model.Message) { o.handleEvents(jobEngine.Process(m, time.Time{})...) })
	require.NoError(t, err)
	for _, event := range jobEngine.Finish() {
		o.handleEvents(event)
	}
	findings := o.Advise(o.job).Findings
	require.NotEmpty(t, findings)
	return findings
}

func TestAdvise_FirstFindingIsTheSimulatedFault(t *testing.T) {
	for name, expected := range map[string][]any{
		"kineto-slow-kernel": {"kernels", 7}, "ascend-db-slow-loader": {"dataloader", 0},
		"ascend-db-gc-pauses": {"gc", 7}, "msmonitor-slow-dispatch": {"dispatch", 1}, "msmonitor-slow-link": {"group_transfer", 1},
	} {
		t.Run(name, func(t *testing.T) {
			first := adviseDirectory(t, corpustest.Simulated(t, name))[0]
			assert.Equal(t, expected, []any{first.Kind, first.Rank})
		})
	}
}

func TestAdvise_RealJobs(t *testing.T) {
	for name, kind := range map[string]string{
		"kineto/resnet50-0-loader-workers": "dataloader", "kineto/gloo-muon-slow-loader": "dataloader", "ascend/pp2dp2": "stage_imbalance",
	} {
		assert.Equal(t, kind, adviseDirectory(t, corpustest.Path(t, name))[0].Kind, name)
	}
}

func TestAdvise_NamesVocabularyKernelsOfTheLastStage(t *testing.T) {
	first := adviseDirectory(t, corpustest.Path(t, "ascend/pp2dp2"))[0]
	assert.Regexp(t, `Vocabulary-sized kernels \(an input dimension of 151936.* account for 9\d% of the gap`, first.Summary)
	require.NotEmpty(t, first.Details)
	assert.Contains(t, first.Details[0].Name, "151936")
}

func TestAdvise_RealAscendJobWithTwoOfEightRanks(t *testing.T) {
	for _, name := range []string{"ascend/text-level1", "ascend/db-level1"} {
		findings := adviseDirectory(t, corpustest.Path(t, name))
		assert.Equal(t, "exposed_communication", findings[0].Kind, name)
		assert.Contains(t, findings[1].Action, "with_stack", name)
		for _, f := range findings {
			assert.NotContains(t, []string{"compile", "small_packets", "clock"}, f.Kind, "%s: each costs under 1%% of the step", name)
		}
	}
}
