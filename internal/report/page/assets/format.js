// Text formatting. The format functions for numbers return null for an unknown value.

const isKnown = value => value !== undefined && value !== null;
const integerFormat = new Intl.NumberFormat('en', {maximumFractionDigits: 0});
// Rounds like Go's "%.0f", so that a cost equals the one in the alert's headline.
const halfEvenFormat = new Intl.NumberFormat('en', {maximumFractionDigits: 0, roundingMode: 'halfEven'});

const formatInteger = value => isKnown(value) ? integerFormat.format(value) : null;
const formatCount = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? '' : 's'}`;
const formatCost = fraction => fraction >= 0.005 ? `${halfEvenFormat.format(100 * fraction)}%` : null;
const formatSpan = span => span.steps > 1 ? `steps ${span.first}–${span.last}` : `step ${span.first}`;
const formatKey = key => key.replaceAll('_', ' ');
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const sum = values => values.reduce((total, value) => total + value, 0);

function formatNumber(value) {
  if (!isKnown(value)) return null;
  const magnitude = Math.abs(value);
  if (magnitude >= 1000 || magnitude === 0) return formatInteger(value);
  if (magnitude < 0.001) return value.toExponential(2);
  return magnitude >= 10 ? value.toFixed(1) : value.toPrecision(3);
}

function formatPercent(fraction) {
  if (!isKnown(fraction)) return null;
  // One decimal near 0% and 100%, where rounding would hide the difference.
  const isNearLimit = fraction < 0.095 || (fraction > 0.95 && fraction < 1);
  return `${(100 * fraction).toFixed(isNearLimit ? 1 : 0)}%`;
}

function formatSignedPercent(fraction) {
  return isKnown(fraction) ? (fraction <= -0.0005 ? '−' : '+') + formatPercent(Math.abs(fraction)) : null;
}

function formatDuration(seconds) {
  if (!isKnown(seconds)) return null;
  if (seconds < 10) return `${Number(seconds.toPrecision(2))} s`;
  if (seconds < 120) return `${Math.round(seconds)} s`;
  if (seconds < 2 * 3600) return `${Number((seconds / 60).toFixed(seconds < 600 ? 1 : 0))} min`;
  if (seconds < 48 * 3600) return `${(seconds / 3600).toFixed(1)} h`;
  return `${(seconds / 86400).toFixed(1)} days`;
}

// Returns null for a missing or zero time.
function formatTime(time) {
  const date = new Date(time ?? 0);
  return date > 0 ? date.toLocaleString([], {dateStyle: 'medium', timeStyle: 'medium'}) : null;
}

function formatList(items, limit = 6) {
  return items.slice(0, limit).join(', ') + (items.length > limit ? ` and ${items.length - limit} more` : '');
}

// Formats ascending ranks as ranges: "ranks 0–3, 7".
function formatRanks(ranks) {
  const ranges = [];
  for (const rank of ranks) {
    if (ranges.at(-1)?.last === rank - 1) ranges.at(-1).last = rank;
    else ranges.push({first: rank, last: rank});
  }
  const texts = ranges.map(({first, last}) => first === last ? first : `${first}–${last}`);
  return `${ranks.length === 1 ? 'rank' : 'ranks'} ${formatList(texts, 8)}`;
}

function computeMedian(values) {
  const sorted = values.filter(isKnown).sort((a, b) => a - b);
  return sorted.length ? (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2 : null;
}
