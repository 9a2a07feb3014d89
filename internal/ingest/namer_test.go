package ingest

import (
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monitord/internal/profile"
	"monitord/internal/sim"
	"monitord/watch"
)

// nameJobs returns the job of each file. A file is given as its root, a colon and the rest of its path.
func nameJobs(t *testing.T, list string) (jobs []string) {
	var files []watch.File
	var roots []string
	for file := range strings.FieldsSeq(list) {
		root, rest, _ := strings.Cut(file, ":")
		files, roots = append(files, watch.File{Root: root, Path: root + "/" + rest}), append(roots, root)
	}
	r, err := newReader(fakeFormatOptions(roots...))
	require.NoError(t, err)
	for _, file := range files {
		r.observeFile(file, formatMatch{})
	}
	for _, file := range files {
		jobs = append(jobs, r.identifySource(file, formatMatch{Unit: file.Path}, true).job)
	}
	return jobs
}

func TestJobNamer_Layouts(t *testing.T) {
	for _, c := range []struct{ files, jobs string }{
		{"/w/job:f /w/job:rank_3/f /w/job:node2/f /w/job:rank3/f /w/job:h_1_2_ascend_pt/ASCEND_PROFILER_OUTPUT/f", "job job job job job"},
		{"/w:job/profile/rank_0/h_ascend_ms/f /w:job/msrun_log/f /w:job/profile_traces/iteration_10/f /w:job/logs/f", "job job job job"},
		{"/w:a/f /w:b/f /w:user/project/run1/f /w:user/project/run2/f /w:logs/c/msrun_log/f", "a b user/project/run1 user/project/run2 logs/c"},
		{"/w:a/slurm-101.out /w:a/logs/slurm-102.out /w:a/slurm_logs/train-123456.out /w:a/nohup.out", "a a a a"},
		{"/w:a/nccl-inspector-7/f /w:a/nccl-inspector-unknown-jobid/f /w:a/monitord-probe/x/f", "a a a"},
		{"/w/logs:slurm-101.out /w/logs:slurm-101.err /w/logs:train-123456.out", "slurm-101 slurm-101 train-123456"},
		{"/w:a/none_h3u0ks_b/attempt_2/0/f /w:a/logs/node1/my_run_x1y2z3w4/attempt_0/7/f /w:b/attempt_0/0/f", "a a b"},
		{"/w:a/runs/Jan09_12-13-47_vm/f /w:a/runs/Jan10_08-00-00_vm.example/f /w:runs/b/f /w:runs/c/f", "a a runs/b runs/c"},
		{"/w:a/outputs/tb/20270109-1213/rank_0/f /w:a/outputs/profile_traces/iteration_10/f /w:a/outputs/f", "a a a"},
		{"/w:outputs/2027-01-09/12-00-00/f /w:outputs/2027-01-09/13-00-00/f", "outputs/2027-01-09/12-00-00 outputs/2027-01-09/13-00-00"},
		{"/w:a/jsonl/f /w:a/trace/step_1_10/f /w:a/output/msrun_log/f /w:a/output/tensorboard/rank_0/f", "a a a a"},
		{"/w:a/lightning_logs/version_3/f /w:a/f /w:b/tb_logs/model/version_0/f /w:b/csv_logs/model/version_0/f /w:b/f", "a a b b b"},
		{"/w:a/lightning_logs/version_0/f /w:a/lightning_logs/version_1/f", "a/lightning_logs/version_0 a/lightning_logs/version_1"},
		{"/w:a/f /w:a/traces/baseline/f /w:b/traces/baseline/f /w:c/f /w:c/tb/x/f /w:c/tb/y/f", "a a b/traces/baseline c c/tb/x c/tb/y"},
		{"/w/job/node1:f /w/job/node2:f /w/job/profile/rank_0:f /w/job/r_ascend_pt:ASCEND_PROFILER_OUTPUT/f", "job job job job"},
		{"/mnt/node1/job:f /mnt/node2/job:f", "job job"},
		{"/w/job/profile:f /w/job/logs:f", "job job"},
		{"/w:job/gpu-node-1/f /w:job/compute_node02/f /w:test-node2/f", "job job test-node2"},
		{"/w/traces:f", "traces"},
		{"/x/out:f /y/out:f", "x/out y/out"},
		{"/x:run/f /y:run/f /y:other/f /x:run/g", "run y/run other run"},
		{"/w:job/node2/run/f /w:job/10.0.0.3/run/f /w:gpu8/f", "job/run job/run gpu8"},
	} {
		assert.Equal(t, strings.Fields(c.jobs), nameJobs(t, c.files), c.files)
	}
}

func TestPreview_MergesHostDirectories(t *testing.T) {
	dir := t.TempDir()
	for _, path := range []string{
		"job/alpha/alpha-pid1.log", "job/beta/beta.example.org-pid2.log", "alpha/nccl-inspector-7/alpha-pid3.log", "beta/nccl-inspector-7/beta-pid4.log",
		"a/alpha-pid5.log", "b/alpha-pid6.log", "sweep/0/alpha-pid7.log", "sweep/1/beta-pid8.log", "tuned/tuned_0.17.pt.trace.json",
	} {
		appendFile(t, dir+"/"+path, "")
	}
	previews, _, err := Preview(t.Context(), realFormatOptions(t, dir))
	require.NoError(t, err)
	files := map[string]int{}
	for _, s := range previews {
		files[s.Job] = s.Files
	}
	assert.Equal(t, map[string]int{"job": 2, filepath.Base(dir): 2, "a": 1, "b": 1, "sweep/0": 1, "sweep/1": 1, "tuned": 1}, files)
}

func TestJobIdentity_SingleHostJobsStaySeparate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		for i, host := range []string{"alpha", "beta"} {
			written := writeSimulatedJob(t, sim.Job{Seed: uint64(i), Feed: profile.Inspector, TP: 2, DP: 2, PP: 1, Steps: 12})
			entries, err := os.ReadDir(written)
			require.NoError(t, err)
			for _, e := range entries {
				appendFile(t, dir+"/"+host+"/"+strings.Replace(e.Name(), "node000", host, 1), readFile(t, written+"/"+e.Name()))
			}
		}
		o := realFormatOptions(t, dir)
		h := startHarness(t, o)
		for _, actual := range []*received{runAnalyze(t, o), h.advanceClock(pollDelay)} {
			require.Len(t, actual.summariesByUnit(), 8)
			for _, m := range actual.messages {
				require.Equal(t, filepath.Base(filepath.Dir(m.Source.Unit)), m.Source.Job)
			}
		}
		assert.ElementsMatch(t, []string{"alpha", "beta"}, slices.Collect(maps.Keys(h.live.scheduler.jobs)))
	})
}

func TestJobNamer_PathPatternsTakePrecedence(t *testing.T) {
	o := realFormatOptions(t, "/w")
	o.Settings.PathPatterns = []string{`/runs/(?P<job>[a-z]+)(?P<scheduler_id>\d+)/(?P<host>[^/]+)/`}
	r, err := newReader(o)
	require.NoError(t, err)
	id := r.identifySource(watch.File{Root: "/w", Path: "/w/runs/llama7/alpha/f"}, formatMatch{}, true)
	assert.Equal(t, []string{"llama", "alpha", "7"}, []string{id.job, id.host, id.schedulerID})
	assert.Empty(t, r.identifySource(watch.File{Root: "/w", Path: "/w/job/node2/f"}, formatMatch{}, true).host)

	s := DefaultSettings()
	s.PathPatterns = []string{"(.*)"}
	assert.ErrorContains(t, s.Validate(), "path_patterns")
}

func TestWindowSortKey_OrdersByTimeThenRank(t *testing.T) {
	for _, expected := range [][]string{
		{"z_9.1700000000001.json", "a_7.1700000000002.json", "z_9.1700000005001.json"},
		{"rank2/step9.json", "rank10/step9.json", "rank2/step10.json", "rank10/step10.json"},
		{"iteration_9/rank1.json", "iteration_10/rank0.json"},
	} {
		actual := slices.Sorted(slices.Values(expected))
		slices.SortFunc(actual, func(a, b string) int { return strings.Compare(windowSortKey(a), windowSortKey(b)) })
		assert.Equal(t, expected, actual)
	}
}
