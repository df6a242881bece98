// Charts in SVG.

import { html, svg } from "./dom.js";

const HEIGHT = 240;
const MARGIN = { top: 10, left: 52, bottom: 24 };
const LABEL_WIDTH = 64;
export const COLOURS = 8;

// A null keeps the value before it.
export function sparkline(values) {
  const most = Math.max(...values) || 1;
  let last = 0;
  const points = values.map((value, place) => `${place},${28 - (26 * (last = value ?? last)) / most}`).join(" ");
  return svg(
    "svg",
    { viewBox: `0 0 ${values.length - 1} 30`, preserveAspectRatio: "none", "aria-hidden": "true" },
    svg("polygon", { class: "spark-area", points: `0,30 ${points} ${values.length - 1},30` }),
    svg("polyline", { class: "spark", points }),
  );
}

function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= least);
}

// Each series is {name, values}, with one value for each label.
export function stackedBars({ title, labels, series, width, format, leastStep }) {
  const totals = labels.map((_, place) => series.reduce((sum, each) => sum + each.values[place], 0));
  const step = roundStep(Math.max(Math.max(...totals) / 4, leastStep));
  const ticks = Math.max(Math.ceil(Math.max(...totals) / step), 1);
  const y = (value) => HEIGHT - MARGIN.bottom - (value / (step * ticks)) * (HEIGHT - MARGIN.bottom - MARGIN.top);
  const band = (width - MARGIN.left) / labels.length;
  const chart = svg("svg", { class: "chart", width, height: HEIGHT, role: "img", "aria-label": title });
  for (let tick = 0; tick <= ticks; tick++) {
    const at = y(tick * step);
    chart.append(
      svg("line", { x1: MARGIN.left, x2: width, y1: at, y2: at }),
      svg("text", { x: MARGIN.left - 8, y: at + 4, "text-anchor": "end" }, format(tick * step)),
    );
  }
  labels.forEach((label, place) => {
    const middle = MARGIN.left + band * (place + 0.5);
    const bar = Math.min(0.72 * band, 56);
    let below = 0;
    series.forEach(({ name, values }, colour) => {
      const value = values[place];
      if (!value) return;
      const box = { x: middle - bar / 2, width: bar, y: y(below + value), height: y(below) - y(below + value) };
      const hint = svg("title", {}, `${label}, ${name}: ${format(value)}`);
      chart.append(svg("rect", { ...box, fill: `var(--series-${colour})` }, hint));
      below += value;
    });
    if ((labels.length - 1 - place) % Math.ceil(LABEL_WIDTH / band) === 0) {
      chart.append(svg("text", { x: Math.min(middle, width - 20), y: HEIGHT - 6, "text-anchor": "middle" }, label));
    }
  });
  return html("div", {}, chart, html("ul", { class: "legend" }, series.map(legendEntry)));
}

function legendEntry({ name }, colour) {
  const swatch = html("i");
  swatch.style.background = `var(--series-${colour})`;
  return html("li", {}, swatch, name);
}
