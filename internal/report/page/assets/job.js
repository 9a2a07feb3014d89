// The view of one job, and the cards that it shares with the rank and alert views.

const STEP_COMPONENTS = [
  ['compute', 'compute'], ['idle', 'idle'], ['other', 'other self time'], ['transfer', 'transfer'], ['wait', 'waiting for other ranks'],
];

// Returns the selected range, 'recent' or 'whole', and the buttons that change it.
function renderRangeChoice(job, prefersWholeRun) {
  const recent = 'Latest steps', whole = job.charts.whole && 'Whole run';
  return renderChoice('range', prefersWholeRun ? {whole, recent} : {recent, whole});
}

function renderStepTimeChart(columns, onset) {
  const values = columns.map(column => column.duration_ms);
  // A first step that compiles would flatten the rest of the line, so the title states it instead.
  const hasWarmUp = values.length > 2 && values[0] > 1.5 * Math.max(...values.slice(1).filter(isKnown));
  const note = hasWarmUp ? `first: ${formatNumber(values[0])}` : null;
  return renderLineChart('Step time, ms', columns, {values: hasWarmUp ? values.with(0, null) : values, note, height: 90, onset});
}

// With focusAlert, the map shows only the ranks that the alert compares.
function renderHeatMapCard(job, focusAlert) {
  if (!job.charts?.recent) return null;
  const [range, controls] = renderRangeChoice(job, focusAlert?.last_step < job.charts.recent.columns[0].first);
  const map = job.charts[range];
  const alerts = focusAlert ? [focusAlert] : job.alerts.filter(isFault);
  const onset = alerts[0]?.first_step;
  const stepTimeChart = renderStepTimeChart(map.columns, onset);
  if (!map.rows.some(row => row.heats.some(isKnown))) return stepTimeChart && renderCard('Step time', {controls}, stepTimeChart);

  // A row of several ranks opens the slowest of them.
  const activate = row => {
    const members = job.stats.per_rank.filter(({rank}) => row.ranks.includes(rank));
    const slowest = members.reduce((a, b) => (b.own_excess ?? 0) > (a.own_excess ?? 0) ? b : a);
    location.hash = new URLSearchParams({job: job.job, rank: slowest.rank});
  };
  const options = {faultyRanks: new Set(alerts.flatMap(alert => alert.ranks)), onset, maxHeat: computeMaxHeat(map), activate};
  const comparedRows = (focusAlert?.compared ?? []).flatMap(({rank}) => map.named.filter(row => row.ranks[0] === rank));
  const rows = comparedRows.length > 1 ? comparedRows : map.rows;
  const isMerged = rows.some(row => row.ranks.length > 1);
  const faultyRows = isMerged ? map.named.filter(row => options.faultyRanks.has(row.ranks[0])).slice(0, 8) : [];
  const hint = [
    'A streak along a row is a slow rank; waiting for others does not count.',
    isMerged && 'Each row shows the slowest of its ranks.',
    onset > map.columns[0].last && 'The dashed line is the onset.',
    'Select a row to open the rank.',
  ].filter(Boolean).join(' ');
  return renderCard('Self time against peers', {hint, controls},
    faultyRows.length > 0 && renderHeatMap('faulty ranks', map.columns, faultyRows, options),
    renderHeatMap('heat map', map.columns, rows, options),
    element('div.legend',
      element('span', 'faster', element('i.ramp'), `${formatPercent(options.maxHeat / 1000)} slower or more`),
      element('span', 'Blank: no data')),
    stepTimeChart);
}

function splitStep(rank) {
  const comm = rank.comm_exposed_ms ?? 0, compute = rank.compute_ms ?? 0, idle = rank.idle_ms ?? 0;
  const wait = Math.min(rank.wait_ms ?? 0, comm);
  return [['compute', compute], ['idle', idle], ['other', rank.own_ms - compute - idle], ['transfer', comm - wait], ['wait', wait]];
}

function renderRanksTable(job, ranks, highlightedRanks) {
  const fullSize = ranks.reduce((longest, rank) => Math.max(longest, rank.own_ms + (rank.comm_exposed_ms ?? 0)), 0);
  const millisecondColumn = (title, field) => [title, rank => formatNumber(rank[field])];
  const isHighlighted = ({rank}) => highlightedRanks.has(rank);
  const usedComponents = new Set(ranks.flatMap(splitStep).filter(([, size]) => size > fullSize / 1000).map(([name]) => name));
  return [
    renderTable([
      ['Rank', row => renderRankLink(job, row.rank, isHighlighted(row) ? `► ${row.rank}` : row.rank)],
      ['vs peers', rank => formatSignedPercent(rank.own_excess)],
      ['Mean step', rank => renderStackedBar(splitStep(rank), fullSize), 'bars'],
      ['Host', rank => rank.host, 'left'],
      ['Stage', rank => job.stats.stages > 1 ? rank.stage : null],
      millisecondColumn('Step', 'duration_ms'), millisecondColumn('Self', 'own_ms'),
      millisecondColumn('Compute', 'compute_ms'), millisecondColumn('Idle', 'idle_ms'),
      millisecondColumn('Exposed comm', 'comm_exposed_ms'), millisecondColumn('Wait', 'wait_ms'),
      millisecondColumn('Overlap', 'overlap_ms'),
    ], ranks, {getKey: ({rank}) => rank, isHighlighted}),
    renderLegend(STEP_COMPONENTS.filter(([name]) => usedComponents.has(name))),
  ];
}

function renderRanksCard(job) {
  const ranks = job.stats.per_rank, faultyRanks = getFaultyRanks(job);
  const [rank, slowest] = ['By rank', ranks.length > 1 && 'Slowest first'];
  const [order, controls] = renderChoice('order', ranks.length > 16 ? {slowest, rank} : {rank, slowest});
  const compareSlowness = (a, b) => faultyRanks.has(b.rank) - faultyRanks.has(a.rank) || (b.own_excess ?? 0) - (a.own_excess ?? 0);
  const [rows, moreButton] = paginate('ranks', order === 'rank' ? ranks : ranks.toSorted(compareSlowness), 16);
  const hint = 'In ms, over the whole run. A slow rank has the most self time, and the others wait for it.';
  return renderCard('Mean step per rank', {hint, controls}, renderRanksTable(job, rows, faultyRanks), moreButton);
}

function renderOpsTable(job, ops, isHighlighted) {
  const numberColumn = (title, field) => [title, op => formatNumber(op[field])];
  const quartileColumn = (title, field) => [title, op => (op.quartiles_estimated ? '~' : '') + formatNumber(op[field])];
  return [
    renderTable([
      ['Operation', op => op.op, 'left'],
      ['Rank', op => isKnown(op.rank) ? renderRankLink(job, op.rank) : null],
      ['Group', op => op.group, 'left'],
      ['Count', op => formatInteger(op.count)],
      numberColumn('Mean', 'mean_ms'), numberColumn('Std', 'std_ms'), numberColumn('Min', 'min_ms'),
      quartileColumn('Q1', 'q1_ms'), quartileColumn('Median', 'median_ms'), quartileColumn('Q3', 'q3_ms'),
      numberColumn('Max', 'max_ms'), numberColumn('Sum', 'sum_ms'),
      ['GB', op => isKnown(op.bytes) ? formatNumber(op.bytes / 1e9) : null],
      numberColumn('GB/s with waiting', 'bandwidth_gb_s'),
    ], ops, {getKey: op => `${op.op} ${op.rank} ${op.group}`, isHighlighted}),
    ops.some(op => op.quartiles_estimated) && element('p.hint', '~ marks an estimate from a histogram.'),
  ];
}

function renderOpsCard(job) {
  const tables = job.stats.comm_ops;
  const [grouping, controls] = renderChoice('ops', {
    by_type: 'By type', by_group: tables.by_group.length > 0 && 'By group', by_rank: 'By rank',
  });
  const ops = tables[grouping], totalCount = job.op_row_counts[grouping];
  const [rows, moreButton] = paginate('op_rows', ops, 16);
  const hint = 'Durations in ms, waiting included.' + (totalCount > ops.length ?
    ` These are the ${ops.length} costliest of ${formatCount(totalCount, 'row')}; the JSON report has all.` : '');
  return rows.length > 0 && renderCard('Communication operations', {hint, controls}, renderOpsTable(job, rows), moreButton);
}

function renderTransportsCard({transports}) {
  return transports && renderCard('Link traffic', {hint: 'Over all ranks, waiting excluded.'}, renderTable([
    ['Transport', row => row.transport, 'left'],
    ['GB', row => formatNumber(row.bytes / 1e9)],
    ['Transit, ms', row => formatNumber(row.transit_ms)],
    ['GB/s', row => formatNumber(row.bandwidth_gb_s)],
  ], transports));
}

function renderTrainingCard(job, onset) {
  const {training} = job;
  if (!training) return null;
  const points = job.charts.log;
  const notFiniteCount = training.losses_not_finite;
  const hint = [
    points.some(point => point.steps > 1) && 'Each point is a mean over several steps; a thin line reaches their highest loss.',
    notFiniteCount > 0 && '✕ marks a loss that is NaN or infinite.',
  ].filter(Boolean).join(' ');
  return renderCard('Training log', {hint},
    renderFacts([
      ['Latest loss', training.last_loss_not_finite ? 'NaN or infinite' : training.last_loss?.toPrecision(5)],
      ['Lowest loss', training.min_loss?.toPrecision(5)],
      ['Median step, ms', formatNumber(training.median_step_ms)],
      ['Learning rate', formatNumber(training.learning_rate)],
      ['Gradient norm', formatNumber(training.grad_norm)],
      ['Overflows', training.overflows > 0 && training.overflows],
      ['Not finite', notFiniteCount > 0 && `${formatCount(notFiniteCount, 'step')}, from ${training.first_step_not_finite}`],
    ], 'small'),
    renderLineChart('Loss', points, {
      values: points.map(point => point.loss), maxima: points.map(point => point.max_loss),
      notFinite: points.map(point => point.not_finite ?? false), height: 160, onset,
    }),
    !job.charts.recent && renderStepTimeChart(points, onset));
}

function renderFindingsCard(findings = []) {
  const renderFinding = finding => [finding.summary, finding.details && element('ul.dim', finding.details.slice(0, 3).map(
    detail => element('li', `${detail.name}: ${formatNumber(detail.actual_ms)} ms against ${formatNumber(detail.expected_ms)}`)))];
  return findings.length > 0 && renderCard('Advice', {hint: 'Sorted by avoidable time. A finding is not an alert.'}, renderTable([
    ['Dimension', finding => finding.dimension, 'left'],
    ['Avoidable, ms', finding => formatNumber(finding.at_stake_ms)],
    ['Of the step', finding => formatPercent(finding.share)],
    ['Finding', renderFinding, 'prose.title'],
    ['What to do', finding => finding.action, 'prose.title'],
  ], findings, {isStacked: true}));
}

function renderBaselineCard(baseline) {
  if (!baseline) return null;
  const [part, controls] = renderChoice('baseline', {
    breakdown: 'Step',
    kernels: baseline.kernels.length > 0 && 'Kernels',
    host_operators: baseline.host_operators.length > 0 && 'Host operators',
    collectives: baseline.collectives.length > 0 && 'Collectives',
  });
  const [rows, moreButton] = paginate('changes', part === 'breakdown' ? [baseline.step, ...baseline.breakdown] : baseline[part], 12);
  const hint = 'Means per rank and step in ms, the largest change first.';
  return renderCard(`Against the baseline ${baseline.baseline_job}`, {hint, controls},
    renderComparison(rows, 'This run', 'Baseline'), moreButton);
}

function renderJobBanner(job) {
  const status = getJobStatus(job);
  const silenceNotice = status === 'silent' && job.alerts.find(alert => isFiring(alert) && alert.kind === 'hang');
  if (silenceNotice) {
    return [silenceNotice, renderStatusBanner(status, silenceNotice.headline, renderJobLabels(job), element('p', silenceNotice.summary))];
  }
  const fault = job.alerts.find(isFault);
  if (fault) return [fault, renderAlertBanner(fault, job, true, fault === job.alerts[0] ? job.verdict : fault.headline)];
  const notice = job.alerts.find(alert => job.verdict.includes(alert.headline));
  return [null, renderStatusBanner(status, job.verdict, renderJobLabels(job), notice && element('p', notice.summary))];
}

function renderJobView(report, job) {
  const [bannerAlert, banner] = renderJobBanner(job);
  const skippedAnalyses = (job.advice?.skipped ?? []).map(skipped => `Not analysed: ${skipped.analysis}. ${skipped.collect}`);
  // The report's own notes, and problems without a job, belong to this job only if it is the only one.
  const isOnlyJob = report.jobs.length === 1;
  const isOwnProblem = problem => problem.job ? problem.job === job.job : isOnlyJob;
  return [
    banner,
    job.excluded && renderProblemsCard('Excluded input', 'These files are not evaluated.', job.excluded),
    job.alerts.some(alert => alert !== bannerAlert) && renderAlertsCard(job.alerts, false),
    renderHeatMapCard(job),
    renderGoodputCard(job),
    job.stats && [renderRanksCard(job), renderOpsCard(job), renderTransportsCard(job.stats)],
    renderTrainingCard(job, job.alerts.find(alert => alert.kind === 'loss')?.first_step),
    renderFindingsCard(job.advice?.findings),
    renderBaselineCard(job.baseline),
    renderProblemsCard('Problems', 'Input that was skipped.', report.problems.filter(isOwnProblem)),
    renderListCard('Notes', [...job.notes, ...skippedAnalyses, ...(isOnlyJob ? report.notes : [])]),
  ];
}
