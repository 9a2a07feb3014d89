// A job's goodput, and the timeline of its attempts.

const CATEGORY_LABELS = {
  productive: 'Productive', startup: 'Start-up', redone: 'Redone steps', downtime: 'Downtime', hang: 'Hangs',
  checkpoint: 'Checkpoints', slow_rank: 'Slow ranks and links', stall: 'Stalls', unknown: 'Unknown',
};
// The number of cursor positions on the timeline.
const TIMELINE_COLUMN_COUNT = 240;

// Returns each segment's start and end in seconds, and the [category, share] pairs in it.
function locateSegments(segments) {
  let end = 0;
  return segments.map(segment => {
    const start = end, seconds = sum(Object.values(segment));
    end += seconds;
    const shares = Object.keys(CATEGORY_LABELS).filter(category => segment[category]).map(category => [category, segment[category] / seconds]);
    return {start, end, shares};
  });
}

function renderTimeline({segments, attempts}) {
  const located = locateSegments(segments);
  const totalSeconds = located.at(-1).end;
  const columnSeconds = totalSeconds / TIMELINE_COLUMN_COUNT;
  const [barTop, barHeight] = [24, 56];
  const describeAttempt = attempt => `steps ${attempt.first_step}–${attempt.last_step}`;
  const paint = (context, layout, cursor) => {
    drawText(context, 'attempts', layout.left - 8, 9, 'right');
    drawText(context, 'wall time', layout.left - 8, barTop + barHeight / 2, 'right');
    for (const attempt of attempts) {
      const [start, end] = [attempt.start_s, attempt.end_s].map(seconds => layout.toX(seconds / columnSeconds));
      context.fillStyle = getColor('line');
      context.fillRect(start, 0, Math.max(1, end - start - 1), 18);
      const label = describeAttempt(attempt);
      if (context.measureText(label).width + 8 < end - start) drawText(context, label, start + 4, 9, 'left');
    }
    const colors = Object.fromEntries(Object.keys(CATEGORY_LABELS).map(category => [category, getColor(category)]));
    for (const {start, end, shares} of located) {
      const [left, right] = [start, end].map(seconds => Math.round(layout.toX(seconds / columnSeconds)));
      let y = barTop + barHeight;
      for (const [category, share] of shares) {
        y -= barHeight * share;
        context.fillStyle = colors[category];
        context.fillRect(left, y, right - left, barHeight * share);
      }
    }
    for (const [share, alignment] of [[0, 'left'], [0.5, 'center'], [1, 'right']]) {
      const x = layout.left + share * layout.width;
      drawText(context, formatDuration(share * totalSeconds), x, barTop + barHeight + AXIS_HEIGHT / 2, alignment);
    }
    if (!cursor) return;
    context.fillStyle = getColor('text');
    context.fillRect(Math.round(layout.toX(cursor[1] + 0.5)), 0, 1, barTop + barHeight);
  };
  const describe = (_, index) => {
    const seconds = (index + 0.5) * columnSeconds;
    const attempt = attempts.find(({start_s, end_s}) => start_s <= seconds && seconds <= end_s);
    const shares = located.find(({end}) => seconds <= end).shares.filter(([, share]) => share >= 0.005)
      .map(([category, share]) => `${CATEGORY_LABELS[category].toLowerCase()} ${formatCost(share)}`);
    return `After ${formatDuration(seconds)}${attempt ? `, in the attempt with ${describeAttempt(attempt)}` : ''}: ${shares.join(', ')}`;
  };
  return renderChart({
    key: 'timeline', label: 'Attempts and lost time', height: barTop + barHeight + AXIS_HEIGHT,
    columnCount: TIMELINE_COLUMN_COUNT, paint, describe,
  });
}

function renderGoodputCard(job) {
  const {goodput, goodput_timeline: timeline} = job;
  if (!goodput) return null;
  const categories = Object.entries({productive: goodput.productive_s, ...goodput.lost_s})
    .filter(([, seconds]) => seconds >= goodput.wall_s / 2000)
    .sort(([, a], [, b]) => b - a);
  const hint = `The share of wall time that made progress, from the timestamps of the ${goodput.source} input.`;
  return renderCard('Goodput', {hint},
    renderFacts([
      ['Goodput', formatPercent(goodput.fraction)],
      ['Wall time', formatDuration(goodput.wall_s)],
      ['Lost', formatDuration(Math.max(0, goodput.wall_s - goodput.productive_s))],
      ['Device-hours lost', goodput.lost_device_hours >= 0.01 && formatNumber(goodput.lost_device_hours)],
      ['Attempts', job.attempts],
    ], 'small'),
    timeline?.segments && (categories.length > 1 || job.attempts > 1) && renderTimeline(timeline),
    categories.length > 1 && renderLegend(categories.map(([category, seconds]) => [
      category, `${CATEGORY_LABELS[category]} ${formatDuration(seconds)} (${formatPercent(seconds / goodput.wall_s)})`,
    ])));
}
