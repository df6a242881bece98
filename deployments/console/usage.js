// Usage by day as a chart, with totals and budgets.

import { call, read, session } from "./api.js";
import { COLOURS, stackedBars } from "./charts.js";
import { byId, empty, html, notice, show, table } from "./dom.js";
import { compact, dayOf, money, percent, shortDay, whole } from "./format.js";

export const periodMs = 15000;

const DAY_S = 86400;
const MOST_ROWS = 200;
const MOST_DAYS = 400;
const INCOMPLETE = "The store takes no writes now, so the latest requests are missing.";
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

function listMonths() {
  const today = new Date();
  for (let back = 0; back <= 12; back++) {
    const first = new Date(Date.UTC(today.getUTCFullYear(), today.getUTCMonth() - back));
    const last = new Date(Date.UTC(today.getUTCFullYear(), today.getUTCMonth() - back + 1, 0));
    const name = first.toLocaleDateString("en", { month: "long", year: "numeric", timeZone: "UTC" });
    byId("usage-months").append(new Option(name, `${dayOf(first / 1000)} ${dayOf(last / 1000)}`));
  }
}

// The gateway reads an age such as 7d, so that the period is the same as for `raygate usage`.
function askedPeriod() {
  const time = byId("usage-time").value;
  if (time === "dates") return { since: byId("usage-since").value, until: byId("usage-until").value };
  const [since, until = ""] = time.split(" ");
  return { since, until };
}

function pathFor(by, period, format = "json") {
  const query = new URLSearchParams({ by, ...period, team: byId("usage-team").value.trim(), format });
  return `${session.isAdmin ? "admin" : "v1"}/usage?${query}`;
}

function daysOf({ since, until, rows }) {
  const last = Math.floor((until ? until - 1 : Date.now() / 1000) / DAY_S);
  const firstUsed = rows.length ? Date.parse(rows[0].day) / 1000 / DAY_S : last;
  let first = Math.floor(since / DAY_S);
  if (last - first > MOST_DAYS) first = Math.max(firstUsed, last - MOST_DAYS);
  return Array.from({ length: Math.max(last - first + 1, 1) }, (_, place) => dayOf((first + place) * DAY_S));
}

export async function refresh() {
  const askedPath = () => pathFor(`day,${byId("usage-by").value}`, askedPeriod());
  const path = askedPath();
  const report = await read(path);
  if (path !== askedPath()) return;
  shown = { days: daysOf(report), by: report.by.slice(1), report };
  const since = report.since ? dayOf(report.since) : "the first record";
  const until = report.until ? `the end of ${dayOf(report.until - 1)}` : "now";
  byId("usage-period").textContent = `From ${since} until ${until}, in UTC.`;
  notice("usage-incomplete", report.incomplete ? INCOMPLETE : null);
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

function leftOf({ share, used, limit, format }) {
  if (share >= 1) return html("span", { class: "badge bad" }, "spent");
  const percentage = share > 0.99 ? "under 1%" : percent(Math.min(1 - share, used ? 0.99 : 1));
  return [percentage, html("small", {}, format(limit - used))];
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
    ["Left", "number", leftOf],
    ["Renews", "number", (row) => shortDay(dayOf(row.renews_at))],
  ];
  return table(columns, rows, "");
}

async function download() {
  const path = pathFor(byId("usage-by").value, askedPeriod(), "csv");
  const url = URL.createObjectURL(await (await call(path)).blob());
  html("a", { href: url, download: "raygate-usage.csv" }).click();
  URL.revokeObjectURL(url);
}

const complain = (error) => notice("problem", error.message);
byId("usage-time").addEventListener("change", () => {
  for (const label of document.querySelectorAll(".usage-date")) label.hidden = byId("usage-time").value !== "dates";
  byId("usage-since").value = shown?.days[0] ?? "";
  byId("usage-until").value = shown?.days.at(-1) ?? "";
});
byId("usage-controls").addEventListener("change", () => refresh().then(() => notice("problem", null), complain));
byId("usage-csv").addEventListener("click", () => download().catch(complain));
addEventListener("resize", draw);
listMonths();
