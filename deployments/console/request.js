// One request: its facts, its timeline and its capture.

import { call, read } from "./api.js";
import { badge, byId, empty, html, requestLink } from "./dom.js";
import { duration, percent, timeOf, whole } from "./format.js";
import { openRequest } from "./playground.js";
import { turnOf } from "./turns.js";

export const MISS_REASONS = {
  new: "A new conversation",
  system_changed: "The system prompt changed",
  tools_changed: "The tools changed",
  messages_changed: "An earlier message changed",
  template: "The template rendered the history differently",
  moved: "It moved to another replica",
  evicted: "Its blocks were evicted",
};
// Each has its name and its colour.
const PHASES = {
  limits: ["Limits", "series-6"],
  guards: ["Guards", "series-3"],
  prepare: ["Preparing", "series-7"],
  failed_attempt: ["A failed attempt", "bad"],
  model_start: ["The model's start", "series-5"],
  queue: ["Queue", "series-1"],
  prompt: ["Reading the prompt", "series-4"],
  engine: ["Queued in the engine, or reading the prompt", "series-4"],
  upstream: ["Waiting for the upstream", "series-0"],
  generate: ["Generating", "series-2"],
  failover: ["Moving to another replica", "busy"],
};

let opened = null;

// A request that has ended never changes, so it is read only once.
export async function showRequest(id, key) {
  const wanted = id && JSON.stringify([id, key]);
  if (wanted === opened) return;
  opened = wanted;
  byId("request").hidden = !id;
  if (!id) return;
  byId("request-title").textContent = `Request ${id}`;
  for (const part of ["facts", "timeline", "capture"]) byId(`request-${part}`).replaceChildren();
  byId("request").focus();
  try {
    const request = await read(`admin/requests/${encodeURIComponent(id)}?${new URLSearchParams({ key })}`);
    const capture = request.has_capture && (await captureOf(request));
    if (wanted !== opened) return;
    byId("request-facts").append(facts(request));
    byId("request-timeline").append(timeline(request));
    byId("request-capture").append(html("h3", {}, "Capture"), captureView(capture));
  } catch (error) {
    if (wanted !== opened) return;
    opened = null;
    if (error.status !== 404) throw error;
    byId("request-facts").append(empty(error.message));
  }
}

async function captureOf({ id, key }) {
  const lines = (await (await call(`v1/captures?${new URLSearchParams({ request: id, key })}`)).text()).trim();
  return lines && JSON.parse(lines.split("\n").at(-1));
}

function missOf({ reason, tokens, message, role, previous_request: previous }) {
  if (reason === "new") return `${MISS_REASONS.new}, of which ${whole(tokens)} tokens were read.`;
  const place = message === null ? "" : `: number ${message}, the ${role}'s`;
  return [`${MISS_REASONS[reason]}${place}. ${whole(tokens)} tokens were read again after `, requestLink(previous), "."];
}

function facts(request) {
  const { input_tokens: input, cached_tokens: cached, output_tokens: output, asked, model, team } = request;
  const rows = {
    Arrived: timeOf(request.time),
    Key: team ? `${request.key} (team ${team})` : request.key,
    Model: asked && asked !== model ? `${model ?? "None"} (asked for as ${asked})` : model,
    Replica: request.replica,
    Backend: request.backend,
    Outcome: [badge(request.outcome), ` ${request.status} ${request.cause ?? ""}`],
    Tokens: `${whole(input)} in, ${whole(cached)} of them cached, and ${whole(output)} out`,
    "Cache miss": request.cache_miss && missOf(request.cache_miss),
    Others: request.others_with_id && `${whole(request.others_with_id)} earlier requests have the same id.`,
  };
  const known = Object.entries(rows).filter(([, value]) => value);
  return html("dl", { class: "facts" }, known.flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]));
}

function coloured(element, phase) {
  element.style.background = `var(--${PHASES[phase][1]})`;
  return element;
}

function timeline({ timeline: spans, phases, total_s: totalS, failovers, fallbacks }) {
  const bars = spans.filter((span) => span.end_s - span.start_s > totalS / 1000).map(({ phase, start_s: start, end_s: end }) => {
    const bar = coloured(html("span", { title: `${PHASES[phase][0]}: ${duration(end - start)}` }), phase);
    bar.style.flexGrow = (1000 * (end - start)) / totalS;
    return bar;
  });
  const entry = (phase) => {
    const seconds = phases[`${phase}_s`];
    return seconds > 0 && html("li", {}, coloured(html("i"), phase), `${PHASES[phase][0]} ${duration(seconds)} (${percent(seconds / totalS)})`);
  };
  const events = [
    ...fallbacks.map((event) => ({ ...event, what: `${[event.model, event.backend ?? event.replica].filter(Boolean).join(" at ")} failed` })),
    ...failovers.map((event) => ({ ...event, what: `it left replica ${event.replica ?? "(unknown)"}` })),
  ].sort((a, b) => a.at_s - b.at_s);
  return html(
    "div",
    {},
    html("h3", {}, `It took ${duration(totalS)}`),
    html("div", { class: "timeline", "aria-hidden": "true" }, bars),
    html("ul", { class: "legend" }, Object.keys(PHASES).map(entry)),
    html("ul", { class: "events" }, events.map((event) => html("li", {}, `After ${duration(event.at_s)}, ${event.what}: ${event.cause}`))),
  );
}

function captureView(capture) {
  if (!capture) return empty("There is none. Only the keys that have “capture: true” are captured.");
  const { messages, prompt, text } = capture;
  const turns = messages ?? [{ role: "user", content: String(prompt) }, { role: "assistant", content: text }];
  const transcript = html("div", { class: "turns", tabindex: 0, role: "region", "aria-label": "Capture" }, turns.map(turnOf));
  if (!messages) return transcript;

  const button = html("button", { type: "button" }, "Open in the playground");
  button.addEventListener("click", () => openRequest({ ...capture, messages: withoutReply(capture) }));
  return html("div", {}, transcript, button);
}

function withoutReply({ messages, has_reply: hasReply, prefill }) {
  if (!hasReply) return messages;
  const earlier = messages.slice(0, -1);
  return prefill === null ? earlier : [...earlier, { role: "assistant", content: prefill }];
}
