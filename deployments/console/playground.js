// A chat with any model, and the same request as a curl command.

import { call, chunksOf, read, session, urlOf } from "./api.js";
import { byId, empty, html } from "./dom.js";
import { Reply } from "./reply.js";

export const periodMs = 15000;

const PATH = "v1/chat/completions";
const EXAMPLE_TOOL = {
  type: "function",
  function: {
    name: "get_weather",
    description: "The weather in a city",
    parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
  },
};

let history = [];
let lastSent = null;
let running = null;

export async function refresh() {
  const [listed, status] = await Promise.all([read("v1/models"), session.isAdmin ? read("admin/status") : null]);
  const cannotChat = (status?.models ?? []).filter((each) => each.task && each.task !== "generate").map((each) => each.name);
  const names = listed.data.map((each) => each.id).filter((name) => !cannotChat.includes(name));
  const select = byId("model");
  if (String([...select.options].map((option) => option.value)) !== String(names)) {
    const chosen = select.value;
    select.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  }
  byId("send").disabled = !names.length;
  if (!names.length) byId("composer-problem").textContent = "There is no chat model that you may use.";
  showCurl();
}

const resultFields = () => [...byId("results").querySelectorAll("textarea")];

function newMessages() {
  const results = resultFields().map((field) => ({ role: "tool", tool_call_id: field.name, content: field.value }));
  return results.length ? results : byId("message").value.trim() ? [{ role: "user", content: byId("message").value }] : [];
}

function readTools() {
  try {
    return [JSON.parse(byId("tools").value)].flat();
  } catch (error) {
    throw new Error(`The tools are not valid JSON: ${error.message}`);
  }
}

function requestWith(messages) {
  const system = byId("system").value.trim() ? [{ role: "system", content: byId("system").value }] : [];
  const request = { model: byId("model").value, messages: [...system, ...messages] };
  if (byId("temperature").value) request.temperature = Number(byId("temperature").value);
  if (byId("max-tokens").value) request.max_tokens = Number(byId("max-tokens").value);
  if (byId("tools").value.trim()) request.tools = readTools();
  return { ...request, stream: true, stream_options: { include_usage: true } };
}

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

// The request that is being typed, or else the last one that was sent.
function showCurl() {
  const typed = newMessages().some((message) => message.content) && [...history, ...newMessages()];
  try {
    const request = requestWith(typed || lastSent || [{ role: "user", content: "Hello" }]);
    byId("curl").textContent = [
      `curl -N ${quoted(urlOf(PATH))}`,
      ...(session.key ? ['-H "Authorization: Bearer $RAYGATE_KEY"'] : []),
      "-H 'Content-Type: application/json'",
      `-d ${quoted(JSON.stringify(request, null, 2))}`,
    ].join(" \\\n  ");
  } catch (error) {
    byId("curl").textContent = error.message;
  }
}

function askForResults(calls) {
  const field = (each) => html("label", {}, `Result of ${each.function.name}`, html("textarea", { name: each.id, rows: 2 }));
  byId("results").replaceChildren(...calls.map(field));
  byId("message-label").hidden = calls.length > 0;
}

function setRunning(controller) {
  running = controller;
  byId("stop").hidden = !controller;
  byId("send").hidden = Boolean(controller);
  byId("transcript").setAttribute("aria-busy", Boolean(controller));
}

function followingEnd(change) {
  const box = byId("transcript");
  const isAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 40;
  change();
  if (isAtEnd) box.scrollTop = box.scrollHeight;
}

function turnOf({ role, content }) {
  return html("div", { class: "turn user" }, role === "tool" && html("b", {}, "Tool result"), html("div", { class: "content" }, content));
}

async function send() {
  const added = newMessages();
  if (running || !added.length) return;
  const body = requestWith([...history, ...added]);
  const [reply, controller, fields] = [new Reply(body.model), new AbortController(), resultFields()];
  lastSent = [...history, ...added];
  byId("transcript").querySelector(".empty")?.remove();
  byId("transcript").append(...added.map(turnOf), reply.element);
  byId("transcript").scrollTop = byId("transcript").scrollHeight;
  if (!fields.length) byId("message").value = "";
  setRunning(controller);
  showCurl();
  try {
    for await (const chunk of chunksOf(await call(PATH, { body, signal: controller.signal }))) {
      followingEnd(() => reply.take(chunk));
    }
    followingEnd(() => (history = [...lastSent, reply.finish()]));
    askForResults(history.at(-1).tool_calls ?? []);
  } catch (error) {
    // The turn is left out of the history, and its message is offered again.
    followingEnd(() => reply.fail(controller.signal.aborted ? "Stopped." : error.message));
    if (!fields.length && reply.element.isConnected) byId("message").value ||= added[0].content;
  } finally {
    setRunning(null);
    if (!document.activeElement.closest("#settings, header")) (resultFields()[0] ?? byId("message")).focus();
  }
}

function clear() {
  running?.abort();
  [history, lastSent] = [[], null];
  byId("transcript").replaceChildren(empty("Send a message to start. Reasoning and tool calls appear here too."));
  askForResults([]);
  showCurl();
}

async function copy() {
  getSelection().selectAllChildren(byId("curl"));
  if (!navigator.clipboard) return; // plain HTTP has none, and the selection must do
  await navigator.clipboard.writeText(byId("curl").textContent);
  byId("copy").textContent = "Copied";
  setTimeout(() => (byId("copy").textContent = "Copy"), 1500);
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  byId("composer-problem").textContent = "";
  send().catch((error) => (byId("composer-problem").textContent = error.message));
});
byId("composer").addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing && event.target.matches("textarea")) {
    event.preventDefault();
    byId("send").click();
  }
});
byId("example-tool").addEventListener("click", () => {
  byId("tools").value = JSON.stringify([EXAMPLE_TOOL], null, 2);
  showCurl();
});
byId("playground").addEventListener("input", showCurl);
byId("stop").addEventListener("click", () => running?.abort());
byId("clear").addEventListener("click", clear);
byId("copy").addEventListener("click", copy);
clear();
