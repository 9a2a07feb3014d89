// The view of one rank against its peers: the other ranks of its pipeline stage.

const MAX_PEER_ROWS = 8;

const listPeers = (job, {rank, stage}) => job.stats.per_rank.filter(other => other.stage === stage && other.rank !== rank);

// Returns up to MAX_PEER_ROWS of candidates, in their order, preferring those nearest to rank.
function selectNearestRanks(candidates, rank) {
  const nearest = candidates.toSorted((a, b) => Math.abs(a.rank - rank) - Math.abs(b.rank - rank)).slice(0, MAX_PEER_ROWS);
  return candidates.filter(candidate => nearest.includes(candidate));
}

function renderRankBanner(job, rank, row, alerts) {
  const fault = alerts.find(isFault);
  // A rank without an alert is not known to be healthy unless it was compared with peers.
  const status = fault ? getAlertStatus(fault) : isKnown(row?.own_excess) ? 'ok' : 'info';
  const badge = status === 'info' ? element('span.badge.info', 'NOT COMPARED') : renderBadge(status);
  const host = row?.host ?? (fault?.hosts.length === 1 ? fault.hosts[0] : null);
  return renderBanner(status, 'rank', [badge, renderJobLabels(job)], `Rank ${rank}${host ? ` on ${host}` : ''}`,
    row ? renderFacts([
      ['Self time against peers', formatSignedPercent(row.own_excess)],
      ['Self time, ms', formatNumber(row.own_ms)],
      ['Peers, ms', formatNumber(row.peers_own_ms)],
      ['Device', row.device],
      ['Pipeline stage', job.stats.stages > 1 && String(row.stage)],
      ['Steps', formatInteger(row.steps)],
    ]) : element('p', 'There are no step statistics for this rank.'));
}

function renderRankHistoryCard(job, rank, onset) {
  const rankView = job.rank_views?.[rank];
  if (!job.charts?.recent || !rankView) return null;
  const [range, controls] = renderRangeChoice(job, false);
  const {columns} = job.charts[range];
  const values = rankView[range].map(heat => isKnown(heat) ? heat / 1000 : null);
  const excessChart = renderLineChart('Self time against peers', columns, {values, height: 130, onset, format: formatSignedPercent});
  const hint = 'Self time is the step without exposed communication, so waiting for other ranks does not count.';
  return excessChart && renderCard('Step by step', {hint, controls}, excessChart, renderStepTimeChart(columns, onset));
}

function renderRankComparisonCard(row, peers) {
  const components = {
    own_ms: 'Self time', compute_ms: 'Compute', idle_ms: 'Idle', comm_exposed_ms: 'Exposed communication', wait_ms: 'Waiting',
  };
  const rows = Object.entries(components)
    .map(([field, name]) => ({name, actual_ms: row[field], expected_ms: computeMedian(peers.map(peer => peer[field]))}))
    .filter(({actual_ms, expected_ms}) => isKnown(actual_ms) && isKnown(expected_ms));
  const hint = `The mean step over the whole run in ms, against the median of ${formatCount(peers.length, 'peer')}.`;
  return rows.length > 0 && renderCard('Against its peers', {hint}, renderComparison(rows, 'This rank', 'Peers'));
}

function renderRankOpsCard(job, rank) {
  const rows = (job.rank_views?.[rank]?.ops ?? []).map(op => ({
    name: op.op, actual_ms: op.mean_ms, expected_ms: job.stats.comm_ops.by_type.find(all => all.op === op.op).mean_ms,
  }));
  const hint = 'Mean durations in ms, waiting included. The rank that arrives last has the shortest.';
  return rows.length > 0 && renderCard('Communication operations', {hint}, renderComparison(rows, 'This rank', 'All ranks'));
}

function renderRankView(job, rankText) {
  const rank = /^\d+$/.test(rankText) ? Number(rankText) : NaN;
  const row = job.stats?.per_rank.find(candidate => candidate.rank === rank);
  const alerts = job.alerts.filter(alert => alert.ranks.includes(rank));
  if (!row && alerts.length === 0) {
    return [renderNotFound(`No data for rank ${rankText}`, job.notes.join(' ') || 'This job has no such rank.', renderJobLink(job.job))];
  }
  const sections = [renderRankBanner(job, rank, row, alerts), renderAlertsCard(alerts, false)];
  if (!row) return sections;
  const peers = listPeers(job, row);
  const neighbors = selectNearestRanks(peers.length ? peers : job.stats.per_rank.filter(other => other !== row), rank);
  return [
    sections,
    renderRankHistoryCard(job, rank, alerts[0]?.first_step),
    renderRankComparisonCard(row, peers),
    renderCard(peers.length ? 'Beside its nearest peers' : 'Beside the other ranks', {hint: 'The mean step over the whole run, in ms.'},
      renderRanksTable(job, [row, ...neighbors], new Set([rank]))),
    renderRankOpsCard(job, rank),
    renderFindingsCard(job.advice?.findings.filter(finding => finding.rank === rank && !finding.common)),
  ];
}
