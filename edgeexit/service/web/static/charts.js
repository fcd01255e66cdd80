// The four telemetry cards: each has a current value and a uPlot chart of its history.

import { getActiveView, requestApi, startPolling, store } from "./api.js";
import { createElement, getElement, renderRadioGroup } from "./dom.js";
import { formatDuration, formatNumber, formatTime } from "./format.js";

const PERIODS = [[600, "10 min"], [3600, "1 h"], [86400, "24 h"], [604800, "7 days"]];
const POINTS_PER_PERIOD = 180; // The resolution of /api/history.
const getRangeFromZero = (_, max) => [0, max * 1.15 || 1];
const METRICS = [
  {
    key: "fps", title: "Frame rate", unit: "fps", getRange: getRangeFromZero,
    getCaption: (status) =>
      status.latency_ms === null ? "The model is idle" : `${status.latency_ms.toFixed(1)} ms in the model`,
  },
  {
    key: "watts", title: "Power", unit: "W", getRange: getRangeFromZero,
    getCaption: (status) => status.energy_source && `Board, ${status.energy_source}`,
  },
  {
    key: "temperature_c", title: "Temperature", unit: "°C", getRange: (min, max) => [min - 8, max + 4],
    getCaption: (status) => (status.cpu_percent === null ? "" : `CPU ${Math.round(status.cpu_percent)}% of a core`),
  },
  {
    key: "battery_percent", title: "Battery", unit: "%", getRange: () => [0, 100],
    getCaption: (status) =>
      status.hours_left !== null ? `About ${formatDuration(status.hours_left * 3600)} left`
      : status.battery_percent === null ? "None found" : "",
  },
];
let periodSeconds = null;
let historyPoints = [];

// A canvas cannot resolve CSS variables. Reading them at each draw follows a change of theme.
const getColor = (name) => getComputedStyle(document.documentElement).getPropertyValue(name);

/** Return the indices of points with a gap on both sides, which a line does not show. */
function findIsolatedPoints({ data: [, values] }) {
  return [...values.keys()].filter((index) => values[index] !== null && (values[index - 1] ?? values[index + 1]) == null);
}

function createPlot(container, onCursorChange) {
  const options = {
    width: 1, // The observer below sets the size.
    height: 1,
    padding: [2, 0, 0, 0],
    pxAlign: false,
    legend: { show: false },
    axes: [{ show: false }, { show: false }],
    scales: { x: { auto: false }, y: { auto: false } },
    cursor: { y: false, hover: { skip: [null] }, points: { size: 7 } },
    hooks: { setCursor: [onCursorChange] },
    series: [
      {},
      {
        width: 2,
        stroke: () => getColor("--accent"),
        fill: () => getColor("--accent-background"),
        fillTo: (plot) => plot.scales.y.min,
        points: { show: false, filter: findIsolatedPoints, size: 3, width: 0, fill: () => getColor("--accent") },
      },
    ],
  };
  const plot = new uPlot(options, [[], []], container);
  new ResizeObserver(([{ contentRect: { width, height } }]) => width && plot.setSize({ width, height })).observe(container);
  // uPlot handles only mouse events. Pointer events also cover touch.
  container.onpointermove = container.onpointerdown = ({ offsetX, offsetY }) => plot.setCursor({ left: offsetX, top: offsetY });
  container.onpointerleave = () => plot.setCursor({ left: -10, top: -10 });
  return plot;
}

function createChart(metric) {
  const container = createElement("div.plot");
  const chart = {
    metric,
    value: createElement("strong"),
    caption: createElement("span.hint.one-line"),
    range: createElement("span.hint.range.one-line"),
    plot: createPlot(container, () => renderValue(chart)),
  };
  const title = createElement("span.hint", metric.title);
  getElement("charts").append(createElement("div.card.chart", title, chart.value, chart.caption, container, chart.range));
  return chart;
}

const charts = METRICS.map(createChart);

export function renderCharts() {
  periodSeconds ??= PERIODS[store.status.uptime_s < 1200 ? 0 : 1][0];
  renderRadioGroup(getElement("periods"), PERIODS, periodSeconds, (seconds) => {
    periodSeconds = seconds;
    refreshHistory();
  });
  charts.forEach(renderChart);
}

function renderChart(chart) {
  const { key, unit, getRange } = chart.metric;
  const points = historyPoints.filter((point) => point[key] !== null);
  const values = points.map((point) => point[key]);
  const [min, max] = points.length ? [Math.min(...values), Math.max(...values)] : [0, 0];
  const [bottom, top] = getRange(min, max);
  chart.plot.batch((plot) => {
    plot.setData(buildSeries(points, key), false);
    plot.setScale("x", { min: store.status.time - periodSeconds, max: store.status.time });
    plot.setScale("y", { min: bottom, max: top });
  });
  renderValue(chart);
  const [minText, maxText] = [min, max].map(formatNumber);
  const rangeText = minText === maxText ? `Steady at ${maxText}` : `${minText} to ${maxText}`;
  chart.range.textContent = points.length ? `${rangeText} ${unit}` : "No readings";
}

/** Show the value and time of the point under the cursor, or else the current status. */
function renderValue({ metric, plot, value, caption }) {
  if (!store.status) return;
  const [timestamp, hoveredValue] = plot.data.map((series) => series[plot.cursor.idxs[1]]);
  const number = hoveredValue ?? store.status[metric.key];
  value.replaceChildren(...(number === null ? ["–"] : [formatNumber(number), createElement("small", metric.unit)]));
  caption.textContent = (hoveredValue == null ? metric.getCaption(store.status) : formatTime(timestamp)) || "\u00a0";
}

/** Return uPlot's [timestamps, values], with a null in each outage so that no line spans it. */
function buildSeries(points, key) {
  const maxGapSeconds = Math.max(5, periodSeconds / POINTS_PER_PERIOD);
  const rows = points.flatMap((point, index) => {
    const startTime = point.time - point.seconds;
    const followsOutage = index > 0 && startTime - points[index - 1].time > maxGapSeconds;
    return [...(followsOutage ? [[startTime, null]] : []), [point.time, point[key]]];
  });
  return [rows.map(([timestamp]) => timestamp), rows.map(([, value]) => value)];
}

async function updateHistory() {
  historyPoints = await requestApi(`history?seconds=${periodSeconds}`);
  renderCharts();
}

const refreshHistory = startPolling(
  updateHistory,
  () => Math.max(10, periodSeconds / POINTS_PER_PERIOD / 2) * 1000,
  () => periodSeconds && getActiveView() === "live",
);
