// Usage by day as a chart, with totals and budgets.

import { call, read, session } from "./api.js";
import { COLOURS, stackedBars } from "./charts.js";
import { byId, empty, html, notice, show, table } from "./dom.js";
import { compact, dayOf, money, percent, shortDay, whole } from "./format.js";

export const periodMs = 15000;

const DAY_S = 86400;
const MOST_ROWS = 200;
const NO_USAGE = "No usage is recorded for this time. Try a request in the playground.";
const TITLES = { key: "Key", team: "Team", model: "Model", user: "End user" };
const MEASURES = {
  tokens: { title: "Tokens", of: (row) => row.input_tokens + row.output_tokens, format: compact, leastStep: 1 },
  cost: { title: "Cost", of: (row) => row.cost, format: money, leastStep: 1e-6 },
  requests: { title: "Requests", of: (row) => row.requests, format: compact, leastStep: 1 },
};
const FIGURES = [
  ["Requests", "requests", whole],
  ["Failed", "failures", whole],
  ["Input", "input_tokens", whole],
  ["Cached", "cached_tokens", whole],
  ["Output", "output_tokens", whole],
  ["Reasoning", "reasoning_tokens", whole],
  ["Audio, s", "audio_seconds", whole],
  ["Cost", "cost", money],
];

let shown = null;

function asked() {
  const length = Number(byId("usage-days").value);
  const days = Array.from({ length }, (_, place) => dayOf(Date.now() / 1000 - (length - 1 - place) * DAY_S));
  const by = byId("usage-by").value;
  const team = encodeURIComponent(byId("usage-team").value.trim());
  return { days, by: by.split(","), path: `${session.isAdmin ? "admin" : "v1"}/usage?by=day,${by}&since=${days[0]}&team=${team}` };
}

export async function refresh() {
  const query = asked();
  const report = await read(query.path);
  if (query.path !== asked().path) return;
  shown = { ...query, report };
  draw();
}

function draw() {
  if (!shown || byId("usage").hidden) return;
  const { days, by, report } = shown;
  const measure = MEASURES[byId("usage-measure").value];
  const groups = grouped(report.rows, by, days, measure);
  const title = `${measure.title} a day, by ${by.map((name) => TITLES[name].toLowerCase()).join(" and ")}`;
  const series = fewSeries(groups.filter((group) => measure.of(group)));
  const chart = { ...measure, title, labels: days.map(shortDay), series, width: byId("usage-chart").clientWidth };
  const why = groups.length && measure === MEASURES.cost ? "Nothing has a cost. Set “prices” in the config file." : NO_USAGE;
  byId("usage-title").textContent = title;
  show("usage-chart", series.length ? stackedBars(chart) : empty(why));
  show("usage-table", totals(groups, by));
  show("budgets", budgets(report.budgets));
  byId("budgets-card").hidden = !report.budgets.length;
}

// The largest first.
function grouped(rows, by, days, measure) {
  const groups = new Map();
  for (const row of rows) {
    const names = by.map((name) => row[name] ?? "(none)");
    const id = JSON.stringify(names);
    if (!groups.has(id)) groups.set(id, { names, name: names.join(" · "), values: days.map(() => 0) });
    const group = groups.get(id);
    for (const [, figure] of FIGURES) group[figure] = (group[figure] ?? 0) + row[figure];
    if (days.includes(row.day)) group.values[days.indexOf(row.day)] += measure.of(row);
  }
  return [...groups.values()].sort((a, b) => measure.of(b) - measure.of(a));
}

function fewSeries(groups) {
  if (groups.length <= COLOURS) return groups;
  const rest = groups.slice(COLOURS - 1);
  const values = rest[0].values.map((_, day) => rest.reduce((sum, group) => sum + group.values[day], 0));
  return [...groups.slice(0, COLOURS - 1), { name: `${whole(rest.length)} others`, values }];
}

function totals(groups, by) {
  const columns = [
    ...by.map((name, place) => [TITLES[name], "text", (group) => html("b", {}, group.names[place])]),
    ...FIGURES.map(([title, figure, format]) => [title, "number", (group) => format(group[figure])]),
  ];
  const more = groups.length > MOST_ROWS && empty(`These are the largest of ${whole(groups.length)}. The CSV has all.`);
  const sums = FIGURES.map(([, figure]) => [figure, groups.reduce((sum, group) => sum + group[figure], 0)]);
  const all = groups.length > 1 ? [{ names: by.map(() => "(all)"), ...Object.fromEntries(sums) }] : [];
  return html("div", {}, table(columns, [...all, ...groups.slice(0, MOST_ROWS)], "Nothing to add up yet."), more);
}

function budgets(uses) {
  const rows = uses
    .slice(0, MOST_ROWS)
    .map((use) => ({ ...use, holder: use.key ?? `Team ${use.team}` }))
    .flatMap((use) => [
      { ...use, used: use.used_tokens, limit: use.tokens, format: whole, unit: "tokens" },
      { ...use, used: use.used_cost, limit: use.cost, format: money, unit: "in cost" },
    ])
    .filter((row) => row.limit != null)
    .map((row) => ({ ...row, share: row.limit ? row.used / row.limit : 1 }));
  const meter = (row) => html("meter", { value: row.share, low: 0.8, high: 0.999, optimum: 0, "aria-label": `Used by ${row.holder}` });
  const columns = [
    ["Key or team", "text", (row) => html("b", {}, row.holder)],
    ["Used", "short", (row) => `${row.format(row.used)} of ${row.format(row.limit)} ${row.unit} a ${row.per}`],
    ["Share", "", meter],
    ["Left", "number", (row) => (row.share < 1 ? percent(1 - row.share) : html("span", { class: "badge bad" }, "spent"))],
    ["Renews", "number", (row) => shortDay(dayOf(row.renews_at))],
  ];
  return table(columns, rows, "");
}

async function download() {
  const url = URL.createObjectURL(await (await call(`${asked().path}&format=csv`)).blob());
  html("a", { href: url, download: "raygate-usage.csv" }).click();
  URL.revokeObjectURL(url);
}

const complain = (error) => notice("problem", error.message);
byId("usage-controls").addEventListener("change", () => refresh().catch(complain));
byId("usage-csv").addEventListener("click", () => download().catch(complain));
addEventListener("resize", draw);
