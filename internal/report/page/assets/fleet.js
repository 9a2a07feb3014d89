// The view of all jobs.

const SETUP_INSTRUCTIONS = [
  ['PyTorch', 'Start the job with ', 'monitord exec --dir DIR -- torchrun ...'],
  ['torch.profiler', 'A repeating schedule, and ', 'on_trace_ready=tensorboard_trace_handler(DIR)'],
  ['Ascend, live', 'msMonitor with JSON lines as its output: ',
    'dyno --certs-dir CERTS npu-monitor --npu-monitor-start --export-type Jsonl --log-file DIR'],
  ['Ascend profiler', 'torch_npu.profiler or mindspore.profiler, with ', 'on_trace_ready=tensorboard_trace_handler(DIR)'],
  ['NCCL Inspector', 'The plugin, with ',
    'NCCL_INSPECTOR_ENABLE=1 NCCL_INSPECTOR_DUMP_DIR=DIR NCCL_INSPECTOR_DUMP_THREAD_INTERVAL_MICROSECONDS=100000'],
  ['No profiler', 'Write the training log to DIR, for step time, loss, crashes and goodput.'],
];

function renderEmptyFleet(report) {
  return [
    renderBanner('info', 'empty', null, report.live ? 'No job seen yet' : 'No job was seen',
      report.watching.length > 0 && element('p', 'Watching ', report.watching.map(path => [element('code', path), ' '])),
      element('p.dim', report.live && 'A job appears here as soon as its first step is written. ',
        'To see a simulated one, run ', element('code', 'monitord demo'), '.')),
    renderCard('Collect data from a job', {hint: 'DIR is the job\'s directory, under a watched one. The manual has the full settings.'},
      renderTable([
        ['Producer', ([producer]) => element('b', producer), 'left.title'],
        ['How', ([, text, code]) => [text, code && element('code', code)], 'prose.title'],
      ], SETUP_INSTRUCTIONS, {isStacked: true})),
    renderListCard('Input formats', report.looks_for),
  ];
}

// Returns the banner for jobs without a current fault. It reports "no fault" only for the evaluated ones.
function renderFleetSummary(report) {
  const jobsByStatus = Map.groupBy(report.jobs, getJobStatus);
  const exceptions = Object.entries({failed: 'failed', silent: 'silent', unevaluated: 'not evaluated'})
    .filter(([status]) => jobsByStatus.has(status))
    .map(([status, text]) => ({status, text, count: jobsByStatus.get(status).length}));
  const otherCount = report.jobs.length - sum(exceptions.map(({count}) => count));
  const sentences = exceptions.map(({text, count}) => `${formatCount(count, 'job')} ${text}.`);
  if (otherCount > 0) {
    const jobs = formatCount(otherCount, exceptions.length ? 'other job' : 'job');
    sentences.push(`No fault ${report.live ? 'is firing' : 'found'} in ${jobs}.`);
  }
  const hasNotice = jobsByStatus.has('info') || report.unreadable_directories;
  return renderStatusBanner(exceptions[0]?.status ?? (hasNotice ? 'info' : 'ok'), sentences.join(' '));
}

// Returns the cost that the job's verdict states.
function getJobCost(job) {
  const alert = job.alerts[0];
  return alert && alert.kind !== 'hang' && job.verdict.includes(alert.headline) ? alert.lost_fraction : 0;
}

function renderJobsCard(jobs) {
  const comparators = {
    urgency: () => 0,
    goodput: (a, b) => (a.goodput?.fraction ?? 2) - (b.goodput?.fraction ?? 2),
    name: (a, b) => a.job.localeCompare(b.job, 'en', {numeric: true}),
  };
  const [order, controls] = renderChoice('sort', {
    urgency: 'Most urgent', goodput: jobs.some(job => job.goodput) && 'Lowest goodput', name: 'By name',
  });
  const [rows, moreButton] = paginate('jobs', jobs.toSorted(comparators[order]), 25);
  return renderCard('Jobs', {controls}, renderTable([
    ['State', job => renderBadge(getJobStatus(job)), 'left.unlabelled'],
    ['Job', job => element('b', renderJobLink(job.job)), 'name.unlabelled'],
    ['Verdict', job => job.verdict, 'prose.title'],
    ['Ranks', formatRankCount],
    ['Steps', job => formatInteger(job.steps)],
    ['Step time lost', job => formatCost(getJobCost(job))],
    ['Goodput', job => formatPercent(job.goodput?.fraction)],
    ['Status', describeActivity, 'left'],
  ], rows, {getKey: job => job.job, isStacked: true}), moreButton);
}

function renderFleetView(report) {
  const statusOrder = ['critical', 'warning', 'info', 'resolved'];
  const alertsByStatus = Map.groupBy(listAllAlerts(report), getAlertStatus);
  const alerts = statusOrder.flatMap(status => alertsByStatus.get(status) ?? []);
  const mostUrgent = alerts.find(isCurrentFault);
  return [
    mostUrgent && renderAlertBanner(mostUrgent, report.jobs.find(job => job.job === mostUrgent.job), true),
    report.jobs.length === 0 ? renderEmptyFleet(report) : [!mostUrgent && renderFleetSummary(report), renderJobsCard(report.jobs)],
    renderAlertsCard(alerts, true),
    renderProblemsCard('Problems', 'Input that was skipped.', report.problems, true),
    renderListCard('Notes', report.notes),
  ];
}
