// The view of the hosts that were at fault, across jobs.

// Returns a saved report's hosts in the form of api/v1/hosts, which only a daemon serves.
function summarizeHosts(report) {
  const faults = listAllAlerts(report).filter(alert => isFault(alert) && alert.kind !== 'blind');
  const hosts = [...new Set(faults.flatMap(alert => alert.hosts))].map(host => {
    const alerts = faults.filter(alert => alert.hosts.includes(host));
    return {
      host, incidents: alerts.length, jobs: new Set(alerts.map(alert => alert.job)).size, recent: alerts,
    };
  });
  return {hosts: hosts.sort((a, b) => b.incidents - a.incidents)};
}

function renderHostsView(report, hostsDocument) {
  const {hosts, retention_days: retentionDays} = hostsDocument;
  const period = retentionDays ? `in the last ${formatCount(retentionDays, 'day')}` : 'in this report';
  if (hosts.length === 0) return [renderBanner('info', 'hosts', null, `No host was at fault ${period}.`)];

  // A host's history outlives the report's, so only the alerts that are still kept are links.
  const alertIds = new Set(listAllAlerts(report).map(alert => alert.id));
  const renderIncident = ({id, job, kind, cause}) => {
    const text = `${kind} in ${job}${cause ? ` (${cause})` : ''}`;
    return element('li', alertIds.has(id) ? renderLink({job, alert: id}, text) : text);
  };
  const [rows, moreButton] = paginate('hosts', hosts, 25);
  const hint = `Hosts that were at fault ${period}, the most incidents first. A host at fault in several jobs should be drained.`;
  return [renderCard('Hosts', {hint}, renderTable([
    ['Host', host => [element('b', host.host), host.firing > 0 && [' ', element('span.badge.warning', 'FIRING')]], 'name.title'],
    ['Incidents', host => host.incidents],
    ['Jobs', host => host.jobs],
    ['Jobs this week', host => host.jobs_this_week],
    ['Time lost', host => host.lost_seconds > 0 ? formatDuration(host.lost_seconds) : null],
    ['Last incident', host => formatTime(host.last_incident), 'left'],
    ['Latest incidents', host => element('ul.plain', host.recent.slice(0, 3).map(renderIncident)), 'prose.title'],
  ], rows, {getKey: host => host.host, isStacked: true}), moreButton)];
}
