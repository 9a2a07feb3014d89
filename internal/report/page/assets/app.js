// Routing and polling. A saved report has its data embedded, and does not poll.

const POLL_INTERVAL_MS = 1000;
const HIDDEN_POLL_INTERVAL_MS = 10000;
const MAX_POLL_INTERVAL_MS = 15000;
const REQUEST_TIMEOUT_MS = 15000;

const savedReport = JSON.parse(document.getElementById('data').textContent);
const state = {
  report: savedReport,
  hosts: savedReport && summarizeHosts(savedReport),
  // loadedQuery is the query that report was fetched with, which decides whose statistics it has.
  loadedQuery: '',
  serverTime: Date.now(),
  lastResponseTime: null,
  connectionError: null,
};
let latestRequestId = 0, pollTimer;

// Makes an empty route explicit once there is a job, so that the view stays when jobs come and go.
function pinDefaultRoute() {
  const route = getRoute(), {jobs, fleet_alerts: fleetAlerts} = state.report;
  if (jobs.length === 0 || ['job', 'view', 'alert'].some(name => route.has(name))) return;
  if (jobs.length === 1 && fleetAlerts.length === 0) setRouteParameter('job', jobs[0].job);
  else setRouteParameter('view', 'jobs');
}

function getViewQuery() {
  return new URLSearchParams([...getRoute()].filter(([name]) => name === 'job' || name === 'rank')).toString();
}

function renderView(report, route) {
  const loadingCard = !state.connectionError && element('p.dim', 'Loading…');
  if (route.get('view') === 'hosts') return state.hosts ? renderHostsView(report, state.hosts) : loadingCard;
  const jobName = route.get('job'), job = report.jobs.find(candidate => candidate.job === jobName);
  const allJobsLink = renderLink({view: 'jobs'}, 'All jobs');
  if (jobName && !job) {
    return renderNotFound(`There is no job named ${jobName}`, 'Its history may have expired, or the link may be wrong.', allJobsLink);
  }
  if (route.has('alert')) {
    const alert = (job?.alerts ?? report.fleet_alerts).find(candidate => candidate.id === route.get('alert'));
    return alert ? renderAlertView(job, alert) : renderNotFound(`There is no alert with the id ${route.get('alert')}`,
      'It may have expired, or the link may be wrong.', job && renderJobLink(job.job), allJobsLink);
  }
  if (!job) return renderFleetView(report);
  if (!route.has('rank')) return renderJobView(report, job);
  return savedReport || state.loadedQuery === getViewQuery() ? renderRankView(job, route.get('rank')) : loadingCard;
}

function renderConnectionBanner() {
  const since = state.lastResponseTime ? ` since ${state.lastResponseTime.toLocaleTimeString()}` : '';
  return renderStatusBanner('stale', `No response from monitord${since}`, null,
    element('p', `${state.connectionError}. ${state.report ? 'What follows may be out of date. ' : ''}Retrying.`));
}

function renderHeader(route, firingFaults) {
  const jobName = route.get('job');
  const renderTab = (view, label) => {
    const link = renderLink({view}, label);
    if (route.get('view') === view) link.setAttribute('aria-current', 'page');
    return link;
  };
  let connection = element('span.dim', savedReport ? 'Saved report' : '● Live');
  if (state.connectionError) connection = element('span.badge.critical.filled', '▲ No connection');
  const silentJobs = savedReport ? [] : (state.report?.jobs ?? []).filter(job => getJobStatus(job) === 'silent');
  const severity = firingFaults.some(alert => alert.severity === 'critical') ? 'critical' : 'warning';
  const renderCounter = (className, text) => renderLink({view: 'jobs'}, element(`span.badge.${className}`, text));
  return [
    element('nav', {'aria-label': 'Views'},
      element('b.brand', 'monitord'), renderTab('jobs', 'Jobs'), renderTab('hosts', 'Hosts')),
    element('nav.breadcrumbs', {'aria-label': 'Breadcrumbs'}, jobName && [
      renderJobLink(jobName),
      route.has('rank') && element('span', `rank ${route.get('rank')}`),
      route.has('alert') && element('span', 'alert'),
    ]),
    element('div.indicators', {role: 'status'},
      !savedReport && !state.connectionError && [
        firingFaults.length > 0 && renderCounter(severity, `${formatInteger(firingFaults.length)} firing`),
        silentJobs.length > 0 && renderCounter('warning', `${formatInteger(silentJobs.length)} silent`),
      ], connection),
  ];
}

function render() {
  const {report} = state;
  if (report) pinDefaultRoute();
  const route = getRoute();
  const firingFaults = report ? listAllAlerts(report).filter(alert => isFiring(alert) && isFault(alert)) : [];
  const sections = [
    state.connectionError && renderConnectionBanner(),
    report && [renderDirectoryProblems(report), renderView(report, route)],
  ];
  const main = document.getElementById('main');
  patchChildren(document.getElementById('header'), renderHeader(route, firingFaults));
  patchChildren(main, sections.flat(Infinity).filter(Boolean));
  main.querySelectorAll('canvas').forEach(canvas => canvas.paint());

  const prefix = state.connectionError ? '(no connection) ' : firingFaults.length > 0 ? `(${firingFaults.length}) ` : '';
  document.title = `${prefix}${route.get('job') ? `${route.get('job')} · ` : ''}monitord`;
  const announcement = firingFaults.map(alert => `${alert.severity} ${alert.kind} in ${alert.job}, ${alert.subject}.`);
  patchChildren(document.getElementById('announcement'), [new Text(announcement.join(' '))]);
}

// path is relative, so that the page works under any prefix behind a proxy.
async function fetchJSON(path) {
  const url = new URL(path, location.origin + location.pathname);
  const response = await fetch(url, {signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS)});
  if (!response.ok) throw new Error(`HTTP ${response.status}: ${(await response.text()).slice(0, 300).trim()}`);
  return {body: await response.json(), serverTime: Date.parse(response.headers.get('Date')) || Date.now()};
}

async function poll() {
  clearTimeout(pollTimer);
  const requestId = ++latestRequestId, startTime = performance.now(), query = getViewQuery();
  let update;
  try {
    const {body: report, serverTime} = await fetchJSON(`view?${query}`);
    const hosts = getRoute().get('view') === 'hosts' ? (await fetchJSON('api/v1/hosts')).body : state.hosts;
    update = {report, hosts, serverTime, loadedQuery: query, lastResponseTime: new Date(), connectionError: null};
  } catch (error) {
    update = {connectionError: error.message.replace(/\.$/, '')};
  }
  if (requestId !== latestRequestId) return;
  // A slow response is polled less often, so that an open page uses at most a tenth of a core in the daemon.
  const minInterval = document.hidden ? HIDDEN_POLL_INTERVAL_MS : POLL_INTERVAL_MS;
  pollTimer = setTimeout(poll, clamp(10 * (performance.now() - startTime), minInterval, MAX_POLL_INTERVAL_MS));
  Object.assign(state, update);
  render();
  if (getViewQuery() !== query) poll();
}

addEventListener('hashchange', () => {
  const main = document.getElementById('main');
  cursors.clear();
  main.replaceChildren();
  render();
  scrollTo(0, 0);
  main.focus({preventScroll: true});
  if (!savedReport) poll();
});
addEventListener('resize', render);
matchMedia('(prefers-color-scheme: dark)').addEventListener('change', render);

if (savedReport) {
  render();
} else {
  document.addEventListener('visibilitychange', poll);
  poll();
}
