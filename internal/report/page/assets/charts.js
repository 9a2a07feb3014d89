// Canvas charts. A canvas is painted once it is in the document and has a width.

const AXIS_HEIGHT = 20;
const LINE_HEIGHT = 13;
// Healthy ranks differ by up to this many thousandths of their self time.
const HEAT_NOISE = 25;

// cursors holds each chart's selected [row, column], by the chart's key.
const cursors = new Map();

const getColor = name => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

// Returns the horizontal layout of columnCount columns. The margin depends only on the canvas
// width, so that the steps of all charts in a card line up.
function computeLayout(canvas, columnCount) {
  const left = canvas.clientWidth < 500 ? 76 : 124;
  const width = canvas.clientWidth - left;
  return {left, width, toX: column => left + column * width / columnCount};
}

// Returns a chart with a cursor that the pointer and the arrow keys move, and a readout below it.
// paint(context, layout, cursor) draws it, and describe(row, column) returns the readout.
function renderChart({key, label, height, rowCount = 1, rowHeight = height, columnCount, initialRow = 0, paint, describe, activate}) {
  const clampCursor = ([row, column]) => [clamp(row, 0, rowCount - 1), clamp(column, 0, columnCount - 1)];
  const moveCursor = (canvas, cursor) => {
    cursors.set(key, cursor && clampCursor(cursor));
    canvas.paint();
  };
  const locate = ({target, offsetX, offsetY}) => {
    const {left, width} = computeLayout(target, columnCount);
    return [Math.floor(offsetY / rowHeight), Math.floor((offsetX - left) / width * columnCount)];
  };
  const canvas = element('canvas', {
    role: 'img', tabindex: 0, 'data-key': key, 'aria-label': `${label}. Arrow keys read the values.`,
    style: `height: ${height}px; cursor: ${activate ? 'pointer' : 'crosshair'}`,
    pointermove: event => moveCursor(event.target, locate(event)),
    pointerdown: event => moveCursor(event.target, locate(event)),
    pointerout: event => event.pointerType === 'mouse' && moveCursor(event.target, null),
    click: event => locate(event)[0] < rowCount && activate?.(locate(event)[0]),
    keydown: event => {
      const cursor = cursors.get(key);
      if (event.key === 'Enter') activate?.(cursor?.[0] ?? initialRow);
      const offset = {ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1]}[event.key];
      if (!offset) return;
      event.preventDefault();
      moveCursor(event.target, cursor ? [cursor[0] + offset[0], cursor[1] + offset[1]] : [initialRow, Infinity]);
    },
  });
  // patchNode copies paint to the canvas that is in the document, so it must use `this`.
  canvas.paint = function () {
    this.width = this.clientWidth * devicePixelRatio;
    this.height = height * devicePixelRatio;
    const context = this.getContext('2d');
    context.scale(devicePixelRatio, devicePixelRatio);
    context.textBaseline = 'middle';
    const cursor = cursors.get(key) && clampCursor(cursors.get(key));
    paint(context, computeLayout(this, columnCount), cursor);
    this.nextSibling.value = cursor ? describe(...cursor) : '';
  };
  return element('figure', {'data-key': key}, canvas, element('output'));
}

function setFont(context, isEmphasized) {
  context.font = `${isEmphasized ? 700 : 400} 11px system-ui, sans-serif`;
  context.fillStyle = getColor(isEmphasized ? 'critical' : 'dim');
}

function drawText(context, text, x, y, alignment, isEmphasized = false) {
  setFont(context, isEmphasized);
  context.textAlign = alignment;
  context.fillText(text, x, y);
}

// Shortens row labels to maxWidth. Hosts differ in their number, so it removes the domains
// and then characters from the start.
function fitLabel(context, label, maxWidth) {
  const fits = text => context.measureText(text).width <= maxWidth;
  if (fits(label)) return label;
  const text = label.split(' – ')[0].replace(/\.[a-z].*/i, '') + (label.includes(' – ') ? '+' : '');
  if (fits(text)) return text;
  let start = 1;
  while (start < text.length - 1 && !fits(`…${text.slice(start)}`)) start++;
  return `…${text.slice(start)}`;
}

function drawStepAxis(context, layout, columns, y) {
  drawText(context, 'step', layout.left - 24, y, 'right');
  const labelWidth = Math.max(...columns.map(column => context.measureText(column.first).width));
  const stride = Math.ceil(Math.max(56, labelWidth + 24) * columns.length / layout.width);
  for (let index = 0; index < columns.length; index += stride) {
    const x = layout.toX(index + 0.5);
    if (x + labelWidth / 2 <= layout.left + layout.width) drawText(context, String(columns[index].first), x, y, 'center');
  }
}

function drawOnset(context, layout, columns, top, bottom, step) {
  const index = columns.findLastIndex(column => column.first <= step && step <= column.last);
  if (index <= 0) return;
  context.fillStyle = getColor('text');
  for (let y = top; y < bottom; y += 6) context.fillRect(Math.round(layout.toX(index)) - 1, y, 1, 3);
}

// Returns a function from a heat to its color. For slow ranks, lightness alone is monotonic.
function createHeatScale(maxHeat) {
  const parse = name => getColor(name).match(/\w\w/g).map(hex => parseInt(hex, 16));
  const [even, slow, slowest, fast] = ['even', 'slow', 'slowest', 'fast'].map(parse);
  const mix = (from, to, share) => `rgb(${from.map((channel, i) => Math.round(channel + (to[i] - channel) * share))})`;
  const noiseShare = 0.08;
  return heat => {
    const magnitude = Math.abs(heat);
    const share = magnitude <= HEAT_NOISE ? noiseShare * magnitude / HEAT_NOISE :
      noiseShare + (1 - noiseShare) * Math.min(1, (magnitude - HEAT_NOISE) / (maxHeat - HEAT_NOISE));
    if (heat < 0) return mix(even, fast, share);
    return share < 0.5 ? mix(even, slow, 2 * share) : mix(slow, slowest, 2 * share - 1);
  };
}

// Returns the end of the color scale, from the 90th percentile of the column maxima, so that one
// spike does not fade the other cells.
function computeMaxHeat(map) {
  const maxima = map.columns.map((_, i) => Math.max(0, ...map.rows.map(row => row.heats[i]))).sort((a, b) => a - b);
  const typical = maxima[Math.floor(0.9 * (maxima.length - 1))];
  return [200, 300, 500, 1000].find(limit => limit >= typical) ?? 2000;
}

// activate(row) is called when a row is clicked.
function renderHeatMap(key, columns, rows, {faultyRanks, onset, maxHeat, activate}) {
  const rowHeight = clamp(Math.floor(400 / rows.length), 2, 20);
  const mapHeight = rowHeight * rows.length;
  const isFaulty = rows.map(row => row.ranks.some(rank => faultyRanks.has(rank)));
  const drawRowLabels = (context, layout) => {
    const usedPositions = [];
    const drawRowLabel = index => {
      const y = Math.max(6, (index + 0.5) * rowHeight);
      const minDistance = isFaulty[index] || rowHeight >= 12 ? 12 : 24;
      if (usedPositions.some(other => Math.abs(other - y) < minDistance)) return;
      usedPositions.push(y);
      setFont(context, isFaulty[index]);
      const label = fitLabel(context, rows[index].label, layout.left - (isFaulty[index] ? 20 : 8));
      drawText(context, isFaulty[index] ? `${label} ►` : label, layout.left - 6, y, 'right', isFaulty[index]);
    };
    [...rows.keys()].sort((a, b) => isFaulty[b] - isFaulty[a]).forEach(drawRowLabel);
  };
  const paint = (context, layout, cursor) => {
    const getHeatColor = createHeatScale(maxHeat);
    const rowGap = rowHeight >= 6 ? 1 : 0;
    const columnGap = layout.width / columns.length >= 5 ? rowGap : 0;
    const toX = column => Math.round(layout.toX(column));
    rows.forEach((row, rowIndex) => row.heats.forEach((heat, column) => {
      if (!isKnown(heat)) return;
      context.fillStyle = getHeatColor(heat);
      context.fillRect(toX(column), rowIndex * rowHeight, toX(column + 1) - toX(column) - columnGap, rowHeight - rowGap);
    }));
    drawRowLabels(context, layout);
    drawStepAxis(context, layout, columns, mapHeight + AXIS_HEIGHT / 2 + 1);
    drawOnset(context, layout, columns, 0, mapHeight, onset);
    if (!cursor) return;
    const [rowIndex, column] = cursor;
    context.strokeStyle = getColor('text');
    context.strokeRect(toX(column), rowIndex * rowHeight, toX(column + 1) - toX(column), rowHeight);
  };
  const describe = (rowIndex, column) => {
    const heat = rows[rowIndex].heats[column];
    const value = isKnown(heat) ? `${formatSignedPercent(heat / 1000)} against peers` : 'no data';
    return `${rows[rowIndex].label}, ${formatSpan(columns[column])}: ${value}`;
  };
  return renderChart({
    key, label: 'Self time against peers, by rank and step', height: mapHeight + AXIS_HEIGHT,
    rowCount: rows.length, rowHeight, columnCount: columns.length, initialRow: Math.max(0, isFaulty.indexOf(true)),
    paint, describe, activate: rowIndex => activate(rows[rowIndex]),
  });
}

// Returns the vertical scale for values: the tick values, and a function from a value to its y.
// It covers all values, and is logarithmic if they are positive and span more than a factor of 20.
function createValueScale(values, top, bottom) {
  let low = Math.min(...values), high = Math.max(...values);
  const isLogarithmic = low > 0 && high > 20 * low;
  const [transform, invert] = isLogarithmic ? [Math.log, Math.exp] : [value => value, value => value];
  // A minimum range keeps noise from filling the chart.
  const padding = Math.max(0, Math.max(Math.abs(high) / 10, 1e-9) - (high - low)) / 2;
  [low, high] = [transform(low - padding), transform(high + padding)];
  return {
    isLogarithmic,
    ticks: [low, (low + high) / 2, high].map(invert),
    toY: value => bottom - (bottom - top) * (transform(value) - low) / (high - low),
  };
}

// Draws one value per column as a line. A column may have a maximum above its value, which is drawn as
// a thin vertical line, and may be marked as not finite.
function renderLineChart(name, columns, {values, maxima = [], notFinite = [], note, height, onset, format = formatNumber}) {
  if (values.filter(isKnown).length < 2 && !notFinite.includes(true)) return null;
  const finiteValues = [...values, ...maxima].filter(isKnown);
  const scale = createValueScale(finiteValues.length ? finiteValues : [0, 1], LINE_HEIGHT + 14, height - 6);
  const paint = (context, layout, cursor) => {
    const toX = index => layout.toX(index + 0.5);
    const notes = [scale.isLogarithmic && 'log scale', note].filter(Boolean).join('; ');
    drawText(context, notes ? `${name} (${notes})` : name, layout.left, LINE_HEIGHT / 2, 'left');
    for (const tick of finiteValues.length ? scale.ticks : []) {
      drawText(context, format(tick), layout.left - 8, scale.toY(tick), 'right');
      context.fillStyle = getColor('line');
      context.fillRect(layout.left, Math.round(scale.toY(tick)), layout.width, 1);
    }
    context.fillStyle = context.strokeStyle = getColor('compute');
    context.beginPath();
    values.forEach((value, index) => {
      if (!isKnown(value)) return;
      const [x, y] = [toX(index), scale.toY(value)];
      if (isKnown(values[index - 1])) context.lineTo(x, y);
      else context.moveTo(x, y);
      if (!isKnown(values[index - 1]) && !isKnown(values[index + 1])) context.fillRect(x - 1.5, y - 1.5, 3, 3);
      if (maxima[index] > value) context.fillRect(x - 0.5, scale.toY(maxima[index]), 1, y - scale.toY(maxima[index]));
    });
    Object.assign(context, {lineWidth: 2, lineJoin: 'round'}).stroke();
    let previousMarkX = -Infinity;
    notFinite.forEach((isMarked, index) => {
      if (!isMarked || toX(index) - previousMarkX < 12) return;
      previousMarkX = Math.min(toX(index), layout.left + layout.width - 6);
      drawText(context, '✕', previousMarkX, LINE_HEIGHT + 6, 'center', true);
    });
    drawStepAxis(context, layout, columns, height + AXIS_HEIGHT / 2);
    drawOnset(context, layout, columns, LINE_HEIGHT + 2, height, onset);
    if (!cursor) return;
    context.fillStyle = getColor('dim');
    context.fillRect(Math.round(toX(cursor[1])), LINE_HEIGHT, 1, height - LINE_HEIGHT);
  };
  const describe = (_, index) => `${name}, ${formatSpan(columns[index])}: ` + ([
    isKnown(values[index]) && format(values[index]),
    maxima[index] > values[index] && `highest ${format(maxima[index])}`,
    notFinite[index] && 'NaN or infinite',
  ].filter(Boolean).join(', ') || 'no data');
  const label = `${name}, from ${format(scale.ticks[0])} to ${format(scale.ticks.at(-1))}`;
  return renderChart({key: name, label, height: height + AXIS_HEIGHT, columnCount: columns.length, paint, describe});
}
