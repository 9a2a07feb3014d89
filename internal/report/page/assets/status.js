// The status of alerts and jobs, and the banners and tables that show it.

// Each status has a badge text and a CSS class for its color.
const STATUSES = {
  critical: ['▲ CRITICAL', 'critical'],
  warning: ['◆ WARNING', 'warning'],
  failed: ['◆ FAILED', 'warning'],
  silent: ['◇ SILENT', 'warning'],
  unevaluated: ['? NOT EVALUATED', 'warning'],
  stale: ['? NO CONNECTION', 'critical'],
  missing: ['? NOT FOUND', 'info'],
  info: ['NOTICE', 'info'],
  resolved: ['RESOLVED', 'info'],
  ok: ['✓ OK', 'ok'],
};

const isFiring = alert => alert.state === 'firing';
const isFault = alert => alert.severity !== 'info';
// In a report on finished output, a resolved alert is as important as a firing one.
const isCurrent = alert => isFiring(alert) || !state.report.live;
const isCurrentFault = alert => isCurrent(alert) && isFault(alert);
const listAllAlerts = report => [...report.fleet_alerts, ...report.jobs.flatMap(job => job.alerts)];
const getFaultyRanks = job => new Set(job.alerts.filter(isFault).flatMap(alert => alert.ranks));

// A notice is resolved when its job ends, but still describes that job.
function getAlertStatus(alert) {
  const hasJobEnded = () => state.report.jobs.find(job => job.job === alert.job)?.ended;
  return isCurrent(alert) || (!isFault(alert) && hasJobEnded()) ? alert.severity : 'resolved';
}

// A job's alerts are sorted with the most urgent first.
function getJobStatus(job) {
  const currentFault = job.alerts.find(isCurrentFault);
  if (currentFault) return currentFault.severity;
  if (job.outcome === 'failed') return 'failed';
  if (job.alerts.some(alert => isFiring(alert) && alert.kind === 'hang')) return 'silent';
  if (job.not_evaluated || job.steps === 0) return 'unevaluated';
  if (job.alerts.some(isFault)) return 'resolved';
  const hasNotice = job.excluded || job.alerts.some(alert => isCurrent(alert) || job.ended);
  return hasNotice ? 'info' : 'ok';
}

function renderBadge(status) {
  // Without a connection, the last known status may no longer be true.
  if (status === 'ok' && state.connectionError) return element('span.badge.info', '? UNKNOWN');
  const [text, className] = STATUSES[status];
  return element(`span.badge.${className}${status === 'critical' ? '.filled' : ''}`, text);
}

function renderAlertBadges(alert) {
  return [
    renderBadge(getAlertStatus(alert)),
    alert.silenced && element('span.badge.info', 'SILENCED'),
    alert.historic && element('span.badge.info', 'OLD OUTPUT'),
  ];
}

function renderBanner(status, key, labels, title, ...body) {
  return element(`section.banner.${STATUSES[status][1]}`, {'data-key': `banner ${key}`},
    element('div.toolbar', labels), element('h1', title), body);
}

function renderStatusBanner(status, title, labels, ...body) {
  return renderBanner(status, status, [renderBadge(status), labels], title, body);
}

function renderNotFound(title, explanation, ...links) {
  return renderStatusBanner('missing', title, null, element('p', explanation), element('p.links', links));
}

// Returns the outcome of an ended job, or the age of a running job's latest output.
function describeActivity(job) {
  if (!['running', 'unknown'].includes(job.outcome)) return job.outcome;
  if (job.ended) return 'ended';
  if (!job.last_seen) return null;
  const ageSeconds = (state.serverTime - Date.parse(job.last_seen)) / 1000;
  return ageSeconds < 10 ? 'running' : `last output ${formatDuration(ageSeconds)} ago`;
}

function formatRankCount(job) {
  if (job.ranks_unknown || job.ranks === 0) return null;
  return formatInteger(job.ranks) + (job.world > job.ranks ? ` of ${formatInteger(job.world)}` : '');
}

function renderJobLabels(job) {
  const properties = [
    job.scheduler_id && `scheduler id ${job.scheduler_id}`,
    formatRankCount(job) && `${formatRankCount(job)} ${Math.max(job.ranks, job.world ?? 0) === 1 ? 'rank' : 'ranks'}`,
    job.host_count > 0 && formatCount(job.host_count, 'host'),
    formatCount(job.steps, 'step'),
    job.attempts > 1 && formatCount(job.attempts, 'attempt'),
    job.feeds.join(' + '),
    describeActivity(job),
  ];
  return [element('b', renderJobLink(job.job)), element('span.dim', properties.filter(Boolean).join(' · '))];
}

function describeFaultyRanks(alert, job) {
  const {ranks, evidence} = alert;
  if (ranks.length !== 1) return formatList(ranks);
  const device = evidence.processes?.[0]?.device ?? evidence.devices?.[0];
  const pid = evidence.processes?.[0]?.pid;
  return [job ? renderRankLink(job, ranks[0]) : ranks[0], isKnown(device) && `, device ${device}`, pid && `, pid ${pid}`];
}

function renderAlertBanner(alert, job, hasEvidenceLink, title = alert.headline) {
  const isOver = !isFiring(alert) && alert.kind !== 'crash';
  const hasStepRange = isOver && alert.last_step > alert.first_step;
  const renderParagraph = (label, text) => text && element('p', {'data-key': label}, label && element('b', `${label}: `), text);
  const hostHistory = (alert.evidence.host_history ?? []).filter(host => host.jobs_this_week > 1)
    .map(host => `${host.host} was at fault in ${host.jobs_this_week} jobs this week.`);
  const labels = [renderAlertBadges(alert), element('code', alert.kind), job && renderJobLabels(job)];
  return renderBanner(getAlertStatus(alert), alert.id, labels, title,
    renderFacts([
      [alert.hosts.length > 1 ? 'Hosts' : 'Host', formatList(alert.hosts, 3)],
      [alert.ranks.length > 1 ? 'Ranks' : 'Rank', describeFaultyRanks(alert, job)],
      ['Limited by', alert.bound !== 'unknown' && alert.bound],
      ['Cause', alert.cause],
      ['Step time lost', alert.kind !== 'hang' && formatCost(alert.lost_fraction)],
      [hasStepRange ? 'Steps' : isOver || alert.kind === 'crash' ? 'At step' : 'Since step',
        alert.first_step >= 0 && alert.first_step + (hasStepRange ? `–${alert.last_step}` : '')],
    ]),
    renderParagraph('Resolved', alert.reason),
    renderParagraph(isOver ? 'While it was firing' : '', alert.summary),
    renderParagraph('Hardware', alert.evidence.hardware?.summary),
    renderParagraph('History', hostHistory.join(' ')),
    renderParagraph('Next', alert.next.replace(/^Next: /, '')),
    hasEvidenceLink && element('p', {'data-key': 'link'}, renderLink({job: alert.job, alert: alert.id}, 'See the evidence →')));
}

function renderAlertsCard(alerts, hasJobColumn) {
  const [rows, moreButton] = paginate('alerts', alerts, 10);
  return alerts.length > 0 && renderCard('Alerts', {}, renderTable([
    ['State', renderAlertBadges, 'left.unlabelled'],
    ['Job', alert => hasJobColumn ? alert.job || 'all jobs' : null, 'name.unlabelled'],
    ['Alert', alert => renderLink({job: alert.job, alert: alert.id}, alert.headline), 'prose.title'],
    ['Since step', alert => alert.first_step >= 0 ? alert.first_step : null],
  ], rows, {getKey: alert => alert.id, isStacked: true}), moreButton);
}

// problems have a path and a message, and optionally a job.
function renderProblemsCard(title, hint, problems, hasJobColumn = false) {
  const [rows, moreButton] = paginate('problems', problems, 10);
  return rows.length > 0 && renderCard(title, {hint}, renderTable([
    ['Job', problem => hasJobColumn && problem.job ? renderJobLink(problem.job) : null, 'name'],
    ['Path', problem => problem.path ? element('code', problem.path) : null, 'prose.title'],
    ['Cause', problem => problem.message, 'prose.title'],
  ], rows, {isStacked: true}), moreButton);
}

// A watched directory that cannot be read affects every view.
function renderDirectoryProblems(report) {
  return report.unreadable_directories?.map(({path, message}) => element('section.banner.warning', {'data-key': path},
    element('p', element('b', 'Watched directory '), element('code', path), `: ${message}`)));
}
