// The gateway as it is now: its traffic, models, replicas, upstreams and failures.

import { read } from "./api.js";
import { sparkline } from "./charts.js";
import { badge, byId, html, notice, requestLink, show, table } from "./dom.js";
import { ago, compact, duration, percent, whole } from "./format.js";

export const periodMs = 2000;

const named = (name, ...notes) => [html("b", {}, name), ...notes.filter(Boolean).map((note) => html("small", {}, note))];

export async function refresh() {
  const [status, traffic] = await Promise.all([read("admin/status"), read("admin/traffic")]);
  const figures = new Map(Object.entries(traffic.models));
  const withTraffic = (parts) => parts.map((part) => ({ ...figures.get(part.name), ...part }));
  notice("config-error", status.config_error && `The last config was refused: ${status.config_error}`);
  show("problems", problems(status.problems, traffic.time));
  byId("tiles").replaceChildren(...tiles(status, traffic));
  show("models", models(withTraffic(status.models)));
  show("replicas", replicas([...status.models, { ...status.ingress, name: "ingress" }]));
  show("upstreams", upstreams(withTraffic(status.upstreams)));
  show("failures", failures(status, traffic));
}

function problems(rows, now) {
  const text = ({ message, time }) => (time ? `${message} (${ago(now - time)})` : message);
  return html("div", {}, rows.map((row) => html("p", { class: "notice bad" }, text(row))));
}

function tiles(status, { total, series }) {
  const open = [...status.models, ...status.upstreams].reduce((sum, part) => sum + part.requests, 0);
  const tile = (title, value, note, figure) => {
    const line = figure && sparkline(series.map((step) => step[figure]));
    return html("div", { class: "tile" }, html("span", {}, title), html("strong", {}, value ?? "–"), html("span", {}, note), line);
  };
  const slowest = total.first_token_p95_s ? `median; 95% within ${duration(total.first_token_p95_s)}` : "median";
  return [
    tile("Requests a second", compact(total.requests_per_s), `${compact(total.failures_per_s)} failing`, "requests_per_s"),
    tile("Output tokens a second", compact(total.output_tokens_per_s), `${compact(total.input_tokens_per_s)} input`, "output_tokens_per_s"),
    tile("First token", duration(total.first_token_p50_s), slowest, "first_token_p50_s"),
    tile("Cache hits", percent(total.cache_hits), "of input tokens", "cache_hits"),
    tile("Queued now", whole(total.waiting), `of ${whole(open)} open requests, with no token yet`),
  ];
}

const waited = (swap) => swap?.waited_s != null && html("small", {}, `for ${duration(swap.waited_s)} so far`);
const lastSwap = (swap) => [duration(swap.last_s) ?? "–", html("small", {}, swap.loads === 1 ? "1 load" : `${whole(swap.loads)} loads`)];

function models(rows) {
  const columns = [
    ["Model", "text", (row) => named(row.name, row.source !== row.name && row.source)],
    ["State", "text", (row) => [badge(row.state), row.detail && html("small", {}, row.detail), waited(row.swap)]],
    ["Replicas", "number", (row) => `${row.replicas} of ${row.target_replicas}`],
    ["Open", "number", (row) => (row.slots ? `${whole(row.requests)} of ${whole(row.slots)}` : whole(row.requests))],
    ["Queued", "number", (row) => (row.task === "generate" ? whole(row.waiting ?? 0) : null)],
    ["Requests/s", "number", (row) => compact(row.requests_per_s ?? 0)],
    ["Tokens/s", "number", (row) => compact((row.task === "generate" ? row.output_tokens_per_s : row.input_tokens_per_s) ?? 0)],
    ["First token", "number", (row) => duration(row.first_token_p50_s)],
    ["Cache hits", "number", (row) => (row.task === "generate" ? percent(row.cache_hits) : null)],
  ];
  if (rows.some((row) => row.swap)) {
    columns.splice(3, 0, ["Last swap", "number", (row) => row.swap && lastSwap(row.swap)]);
  }
  return table(columns, rows, "No local model is configured. Add one under “models” in the config file.");
}

function replicas(parts) {
  const rows = parts.flatMap((part) => part.replica_states.map((replica) => ({ ...replica, of: part.name })));
  const columns = [
    ["Of", "text", (row) => html("b", {}, row.role ? `${row.of} (${row.role})` : row.of)],
    ["Replica", "short", (row) => html("code", {}, row.id)],
    ["State", "short", (row) => badge(row.state)],
    ["Node", "short", (row) => row.node],
  ];
  return table(columns, rows, "No replica is running.");
}

function upstreams(rows) {
  const backends = (row) => (row.backends ?? []).map((backend) => `${backend.address}: ${backend.state}`);
  const columns = [
    ["Upstream", "text", (row) => named(row.name, ...backends(row))],
    ["State", "short", (row) => badge(row.state)],
    ["Open", "number", (row) => whole(row.requests)],
    ["Tokens/s", "number", (row) => compact(row.output_tokens_per_s ?? 0)],
    ["First token", "number", (row) => duration(row.first_token_p50_s)],
  ];
  return table(columns, rows, "No upstream is configured.");
}

function statusOf({ status, id }) {
  if (status) return html("span", { class: `badge ${status < 500 ? "busy" : "bad"}` }, status);
  return id && html("span", { class: "badge idle" }, "a fallback");
}

// A model's own last failure may have failed no request, as when a replica died or a fallback took over.
function failures(status, traffic) {
  const isListed = (own) => traffic.failures.some((each) => each.model === own.model && each.cause === own.cause);
  const ofModels = [...status.models, ...status.upstreams]
    .filter((part) => part.last_failure)
    .map((part) => ({ ...part.last_failure, model: part.name }))
    .filter((own) => !isListed(own));
  const columns = [
    ["When", "short", (row) => ago(traffic.time - row.time)],
    ["Model", "text", (row) => row.model && [row.model, row.backend && html("small", {}, row.backend)]],
    ["Key", "text", (row) => row.key],
    ["Client got", "short", statusOf],
    ["Cause", "long", (row) => [row.cause, row.id && html("small", {}, row.code && `${row.code} · `, "request ", requestLink(row.id, row.key))]],
    ["Times", "number", (row) => whole(row.count)],
  ];
  return table(columns, [...traffic.failures, ...ofModels].sort((a, b) => b.time - a.time), "Nothing has failed.");
}
