// The latest requests, and the cache misses that have cost most. The URL names the request that is open.

import { read } from "./api.js";
import { badge, byId, html, notice, requestLink, show, table } from "./dom.js";
import { duration, timeOf, whole } from "./format.js";
import { MISS_REASONS, showRequest } from "./request.js";

export const periodMs = 15000;

let before = ""; // where the page of the list begins, unless it is the newest
let next = null;

const REQUEST_COLUMNS = [
  ["Arrived", "short", (request) => timeOf(request.time)],
  ["Request", "text", (request) => requestLink(request.id, request.key)],
  ["Key", "text", (request) => request.key],
  ["Model", "text", (request) => request.model],
  ["Outcome", "short", (request) => badge(request.outcome)],
  ["Cache miss", "text", (request) => MISS_REASONS[request.cache_miss?.reason]],
  ["First token", "number", (request) => duration(request.first_token_s)],
  ["Total", "number", (request) => duration(request.total_s)],
];
const MISS_COLUMNS = [
  ["Key", "text", (row) => html("b", {}, row.key)],
  ["Reason", "text", (row) => MISS_REASONS[row.reason]],
  ["Latest", "text", (row) => requestLink(row.example, row.key)],
  ["Requests", "number", (row) => whole(row.requests)],
  ["Tokens", "number", (row) => whole(row.tokens)],
];

function filters() {
  const given = [...new FormData(byId("request-filters"))].map(([name, value]) => [name, value.trim()]);
  return String(new URLSearchParams(given));
}

async function showLists() {
  const query = filters();
  const page = before;
  const [listed, misses] = await Promise.all([read(`admin/requests?${query}&before=${page}`), read(`admin/cache_misses?${query}`)]);
  if (query !== filters() || page !== before) return;
  next = listed.next;
  show("requests-table", table(REQUEST_COLUMNS, listed.data, "No request matches."));
  show("cache-misses", table(MISS_COLUMNS, misses.data, "No prompt was read again."));
  byId("requests-older").hidden = !listed.has_more;
  byId("requests-newest").hidden = !before;
}

export async function refresh() {
  const asked = new URLSearchParams(location.hash.split("?")[1]);
  await Promise.all([showRequest(asked.get("id"), asked.get("key") ?? ""), showLists()]);
}

function showFrom(start) {
  before = start;
  showLists().then(
    () => notice("problem", null),
    (error) => notice("problem", error.message),
  );
}

byId("request-filters").addEventListener("change", () => showFrom(""));
byId("request-filters").addEventListener("submit", (event) => event.preventDefault());
byId("requests-newest").addEventListener("click", () => showFrom(""));
byId("requests-older").addEventListener("click", () => showFrom(next));
byId("request-search").addEventListener("submit", (event) => {
  event.preventDefault();
  location.hash = `requests?${new URLSearchParams({ id: byId("request-id").value.trim() })}`;
});
