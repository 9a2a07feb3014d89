// The view of one alert's evidence.

const READING_LABELS = {
  clock_mhz: 'Clock, MHz', temperature_c: 'Temperature, °C', memory_temperature_c: 'Memory temperature, °C',
  power_w: 'Power, W', utilization_percent: 'Utilization, %',
};
// Stacks are collapsed beyond this many frames.
const VISIBLE_FRAME_COUNT = 6;

// rankCount exceeds the length of ranks if the list is truncated.
function renderRankGroup(job, ranks, rankCount = ranks.length) {
  if (rankCount === 1) return renderRankLink(job, ranks[0], formatRanks(ranks));
  return formatRanks(ranks) + (rankCount > ranks.length ? ', …' : '') + (rankCount > 2 ? ` (${formatInteger(rankCount)})` : '');
}

function renderWaitsCard(job, alert) {
  const {waits} = alert.evidence;
  const isHighlighted = wait => wait.ranks.some(rank => alert.ranks.includes(rank));
  const hint = 'Ranks are grouped by the collective that they are blocked in. ► marks the ranks at the root of the hang.';
  return waits && renderCard('Who waits for whom', {hint}, renderTable([
    ['Ranks', wait => element('b', isHighlighted(wait) && '► ', renderRankGroup(job, wait.ranks, wait.rank_count)), 'prose.title'],
    ['Blocked in', wait => wait.collective ? element('code', wait.collective) : 'no collective', 'left'],
    ['Group', wait => wait.group || null, 'name'],
    ['Sequence number', wait => wait.seq],
    ['Waits for', wait => wait.waits_for?.length ? renderRankGroup(job, wait.waits_for) : null, 'prose'],
  ], waits, {isHighlighted, isStacked: true}));
}

function renderStacksCard(job, alert) {
  const renderFrames = frames => element('ol.frames', frames.map(
    frame => element('li', element('b', frame.function), ' ', element('span.dim', `${frame.file}:${frame.line}`))));
  const renderStack = ({ranks, collective, frames}) => {
    const isFaulty = ranks.some(rank => alert.ranks.includes(rank));
    const outerFrames = (frames ?? []).slice(VISIBLE_FRAME_COUNT);
    return element(isFaulty ? 'div.stack.highlighted' : 'div.stack',
      element('h3', isFaulty && '► ', renderRankGroup(job, ranks), collective && [' in ', element('code', collective)]),
      renderFrames((frames ?? []).slice(0, VISIBLE_FRAME_COUNT)),
      outerFrames.length > 0 &&
        element('details', element('summary', formatCount(outerFrames.length, 'outer frame')), renderFrames(outerFrames)));
  };
  const {stacks} = alert.evidence;
  return stacks && renderCard('Python stacks', {hint: 'Ranks with equal stacks are grouped. The innermost frame is first.'},
    stacks.map(renderStack));
}

function renderDevice(device) {
  const identity = [
    isKnown(device.rank) && `rank ${device.rank}`, device.uuid, device.pci_address,
    device.matched_by === 'assumed_index' && 'the device index is assumed', ...device.conditions ?? [],
    device.peer_count > 0 && `compared with the median of ${formatCount(device.peer_count, 'other device')}`,
  ];
  return element('div.device',
    element('h3', `${device.type} ${device.index} on ${device.host}`),
    element('p.hint', identity.filter(Boolean).join(' · ')),
    device.readings?.length > 0 && renderTable([
      ['Reading', reading => (reading.abnormal ? '►\u00a0' : '') + (READING_LABELS[reading.name] ?? formatKey(reading.name)), 'wrapping'],
      ['Device', reading => formatInteger(reading.value)],
      ['Others', reading => formatInteger(reading.peer_median)],
    ], device.readings, {isHighlighted: reading => reading.abnormal}));
}

function renderHardwareCard(hardware) {
  if (!hardware) return null;
  const controls = element(`span.badge.${hardware.status === 'abnormal' ? 'warning' : 'info'}`, hardware.status.toUpperCase());
  return renderCard('Hardware', {controls},
    element('div.devices', hardware.devices?.map(renderDevice)),
    !hardware.devices && !hardware.errors && element('p', hardware.summary),
    hardware.errors && renderTable([
      ['Error', error => element('b', error.xid ? `Xid ${error.xid}: ` : '', error.description), 'prose.title'],
      ['Host', error => error.host, 'left'],
      ['Device', error => error.index ?? error.pci_address ?? error.uuid],
      ['Time', error => formatTime(error.time), 'left'],
      ['Relevance', error => error.new ? 'at the time of the incident' : 'earlier', 'left'],
    ], hardware.errors, {isHighlighted: error => error.new, isStacked: true}));
}

function renderFailureCard(failure) {
  return failure && renderCard('First failure', {hint: 'monitord stores no log text. The error message is at this location.'}, renderFacts([
    ['Exception', failure.exception],
    ['Signature', failure.signature],
    ['Exit code', failure.exit_code],
    ['Signal', failure.signal],
    ['Local rank', failure.local_rank],
    ['Location', failure.path && element('code', failure.path, failure.line && `:${failure.line}`)],
  ], 'small'));
}

function renderDifferencesCard({differences, peers}) {
  return differences && renderCard('What differs', {hint: 'Time per step in ms, the largest difference first.'},
    peers ? renderComparison(differences, 'Slow rank', 'Peers') : renderComparison(differences, 'Actual', 'Expected'));
}

// Shows the alert's ranks beside their peers. If the alert names no peers, it shows the nearest other ranks.
function renderComparedRanksCard(job, alert) {
  const faultyRanks = new Set(alert.ranks);
  let rows = alert.compared ?? [];
  let hint = 'The mean step since the alert fired, in ms.';
  if (job.stats && faultyRanks.size > 0 && rows.every(({rank}) => faultyRanks.has(rank))) {
    const {true: faulty = [], false: others = []} = Object.groupBy(job.stats.per_rank, ({rank}) => faultyRanks.has(rank));
    rows = [...faulty.slice(0, MAX_PEER_ROWS), ...selectNearestRanks(others, alert.ranks[0])];
    hint = 'The mean step over the whole run, in ms.';
  }
  const title = faultyRanks.size > 0 ? 'The faulty ranks beside their peers' : 'The ranks concerned';
  return rows.length > 0 && renderCard(title, {hint}, renderRanksTable(job, rows, faultyRanks));
}

// Shows a slow group beside the other groups that run the same operations.
function renderGroupsCard(job, {kind, evidence}) {
  if (kind !== 'slow_link' || !job.stats) return null;
  const isHighlighted = op => op.group === evidence.group;
  const {true: own = [], false: others = []} = Object.groupBy(job.stats.comm_ops.by_group, isHighlighted);
  const comparable = others.filter(other => own.length === 0 || own.some(({op}) => op === other.op));
  const rows = [...own, ...comparable.slice(0, MAX_PEER_ROWS)];
  return rows.length > 0 && renderCard('The group beside other groups', {hint: 'Durations in ms over the whole run, waiting included.'},
    renderOpsTable(job, rows, isHighlighted));
}

function renderRootCauseCard(analysis) {
  if (!analysis) return null;
  const text = {
    pending: 'The trace files are being read.', failed: `The analysis could not be completed: ${analysis.text}`,
  }[analysis.status] ?? analysis.text;
  return renderCard('Root cause analysis', {}, element('p', text));
}

function renderSuspectsCard(job, suspects) {
  return suspects && renderCard('Suspects', {hint: 'There are too few steps to report a rank as slow.'}, renderTable([
    ['Rank', suspect => renderRankLink(job, suspect.rank)],
    ['Self time beyond peers, ms', suspect => formatNumber(suspect.excess_ms)],
    ['Arrived last', suspect => `${suspect.arrived_last} of ${suspect.collectives}`],
  ], suspects));
}

// Lists the scalar evidence, whatever its keys, and the alert's identity.
function renderDetailsCard(alert) {
  const {evidence} = alert;
  const scalars = Object.entries({...evidence.numbers, ...evidence})
    .filter(([, value]) => typeof value !== 'object')
    .map(([key, value]) => [formatKey(key), typeof value === 'number' && !Number.isInteger(value) ? formatNumber(value) : String(value)]);
  return renderCard('Details', {}, renderFacts([
    ...scalars,
    ['device UUID', formatList((evidence.processes ?? []).map(process => process.device_uuid).filter(Boolean), 2)],
    ['unseen ranks', evidence.unseen && formatRanks(evidence.unseen)],
    ['detected at step', alert.detected_step >= 0 && String(alert.detected_step)],
    ['onset', formatTime(alert.since)],
    ['id', alert.id],
  ], 'small'));
}

function renderAlertCharts(job, alert) {
  if (alert.kind === 'crash') return renderGoodputCard(job);
  return alert.kind === 'loss' || !job.stats ? renderTrainingCard(job, alert.first_step) : renderHeatMapCard(job, alert);
}

// job is undefined for an alert that concerns all jobs.
function renderAlertView(job, alert) {
  const {evidence} = alert;
  return [
    renderAlertBanner(alert, job, false),
    job && [
      renderFailureCard(evidence.failure),
      renderWaitsCard(job, alert),
      renderStacksCard(job, alert),
      renderHardwareCard(evidence.hardware),
      renderDifferencesCard(evidence),
      renderRootCauseCard(alert.second_look),
      renderGroupsCard(job, alert),
      alert.kind !== 'crash' && renderComparedRanksCard(job, alert),
      renderFindingsCard(alert.findings),
      renderSuspectsCard(job, evidence.suspects),
      renderAlertCharts(job, alert),
    ],
    renderDetailsCard(alert),
  ];
}
