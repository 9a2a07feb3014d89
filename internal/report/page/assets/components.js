// Components that several views use. Their options are kept in the URL fragment.

const getRoute = () => new URLSearchParams(location.hash.slice(1));

// Changes the fragment without adding a history entry.
function setRouteParameter(name, value) {
  const route = getRoute();
  route.set(name, value);
  history.replaceState(null, '', `#${route}`);
}

function renderLink(route, ...children) {
  const href = `#${new URLSearchParams(route)}`;
  return element('a', {href, 'data-key': href}, children);
}

const renderJobLink = name => renderLink({job: name}, name);
const renderRankLink = (job, rank, text = rank) => renderLink({job: job.job, rank}, text);

// options has an optional hint and optional controls.
function renderCard(title, options, ...body) {
  return element('section', {'data-key': title},
    element('div.toolbar', element('h2', title), options.controls),
    options.hint && element('p.hint', options.hint), body);
}

function renderListCard(title, items) {
  return items.length > 0 && renderCard(title, {}, element('ul', items.map(item => element('li', item))));
}

// entries are [name, value]. Those with an empty value are omitted.
function renderFacts(entries, sizeClass = '') {
  return element(`dl.facts.${sizeClass}`, entries.filter(([, value]) => value || value === 0).map(
    ([name, value]) => element('div', {'data-key': name}, element('dt', name), element('dd', value))));
}

// columns are [title, getCell(row), className]. A column without a known value is omitted.
// On a narrow screen, a table with isStacked shows each row as a block, and any other scrolls.
function renderTable(columns, rows, {getKey, isHighlighted, isStacked} = {}) {
  const shown = columns
    .map(([title, getCell, className = '']) => ({title, className, cells: rows.map(getCell)}))
    .filter(column => column.cells.some(isKnown));
  const renderCell = (column, rowIndex) => {
    const cell = column.cells[rowIndex];
    const attributes = {'data-key': column.title, 'data-label': column.title};
    return element(`td.${column.className}.${isKnown(cell) ? '' : 'empty'}`, attributes, cell ?? '–');
  };
  const renderRow = (row, index) => element(isHighlighted?.(row) ? 'tr.highlighted' : 'tr', {'data-key': getKey?.(row)},
    shown.map(column => renderCell(column, index)));
  return element('div.scroll', {'data-key': 'table'}, element(isStacked ? 'table.stacked' : 'table',
    element('thead', element('tr', shown.map(column => element(`th.${column.className}`, {scope: 'col'}, column.title)))),
    element('tbody', rows.map(renderRow))));
}

// parts are [className, size]. fullSize corresponds to the full width.
function renderStackedBar(parts, fullSize) {
  return element('div.stacked-bar', {'aria-hidden': true}, parts.filter(([, size]) => size > 0).map(
    ([className, size]) => element(`i.${className}`, {style: `width: ${100 * size / fullSize}%`})));
}

// entries are [className, label].
function renderLegend(entries) {
  return element('div.legend', entries.map(([className, label]) => element('span', element(`i.${className}`), label)));
}

// labels maps each value of a URL parameter to its label; a value with an empty label is not offered.
// Returns the selected value, by default the first, and the buttons that change it.
function renderChoice(parameter, labels) {
  const values = Object.keys(labels).filter(value => labels[value]);
  const requested = getRoute().get(parameter);
  const selected = values.includes(requested) ? requested : values[0];
  const renderButton = value => element('button', {
    'aria-pressed': value === selected,
    'data-key': value,
    click: () => {
      setRouteParameter(parameter, value);
      render();
    },
  }, labels[value]);
  return [selected, values.length > 1 && element('div.choice', values.map(renderButton))];
}

// Returns the first rows, and a button that shows more by raising the limit in a URL parameter.
function paginate(parameter, rows, defaultLimit) {
  const limit = Math.max(defaultLimit, Number(getRoute().get(parameter)) || 0);
  const click = () => {
    setRouteParameter(parameter, limit * 4);
    render();
  };
  const button = rows.length > limit && element('p.dim', {'data-key': parameter},
    element('button', {click}, 'Show more'), ` ${formatInteger(limit)} of ${formatInteger(rows.length)}`);
  return [rows.slice(0, limit), button];
}

// rows have name, actual_ms and expected_ms, and optionally level.
function renderComparison(rows, actualTitle, expectedTitle) {
  const fullSize = Math.max(...rows.flatMap(row => [row.actual_ms, row.expected_ms]));
  const renderBars = row => [
    renderStackedBar([['actual', row.actual_ms]], fullSize), renderStackedBar([['expected', row.expected_ms]], fullSize),
  ];
  return [
    renderTable([
      ['Name', row => element('b', row.name), 'prose.title'],
      ['Level', row => row.level, 'left'],
      ['', renderBars, 'bars'],
      [actualTitle, row => formatNumber(row.actual_ms)],
      [expectedTitle, row => formatNumber(row.expected_ms)],
      ['Difference', row => formatNumber(row.actual_ms - row.expected_ms)],
      ['Ratio', row => row.expected_ms > 0 ? `${(row.actual_ms / row.expected_ms).toFixed(2)}×` : null],
    ], rows, {getKey: row => row.name, isStacked: true}),
    renderLegend([['actual', `${actualTitle.toLowerCase()} (upper bar)`], ['expected', expectedTitle.toLowerCase()]]),
  ];
}
