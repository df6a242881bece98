// A chat with any model, and the same request as a curl command.

import { call, chunksOf, read, session, urlOf } from "./api.js";
import { byId, empty, html, notice } from "./dom.js";
import { Reply } from "./reply.js";
import { turnOf } from "./turns.js";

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
let models = null; // those that can chat, once they are known

export async function refresh() {
  const [listed, status] = await Promise.all([read("v1/models"), session.isAdmin ? read("admin/status") : null]);
  const cannotChat = (status?.models ?? []).filter((each) => each.task && each.task !== "generate").map((each) => each.name);
  models = listed.data.map((each) => each.id).filter((name) => !cannotChat.includes(name));
  chooseModel(byId("model").value || models[0]);
}

// A model that has gone stays chosen, so that no other answers in its place unnoticed.
function chooseModel(chosen) {
  const select = byId("model");
  const names = [...new Set([...(models ?? []), chosen])].filter(Boolean);
  if (String([...select.options].map((option) => option.value)) !== String(names)) {
    select.replaceChildren(...names.map((name) => new Option(name, name)));
  }
  select.value = chosen;
  let problem = null;
  if (!chosen) problem = "There is no chat model that you may use.";
  else if (models && !models.includes(chosen)) problem = `The model “${chosen}” is no longer available. Choose another.`;
  notice("model-problem", problem);
  byId("send").disabled = Boolean(problem);
  showCurl();
}

const resultFields = () => [...byId("results").querySelectorAll("textarea")];

function newMessages() {
  const results = resultFields().map((field) => ({ role: "tool", tool_call_id: field.name, content: field.value }));
  return results.length ? results : byId("message").value.trim() ? [{ role: "user", content: byId("message").value }] : [];
}

function jsonIn(id, what) {
  try {
    return JSON.parse(byId(id).value);
  } catch (error) {
    throw new Error(`${what} are not valid JSON: ${error.message}`);
  }
}

function requestWith(messages) {
  const system = byId("system").value.trim() ? [{ role: "system", content: byId("system").value }] : [];
  const others = byId("other-fields").value.trim() ? jsonIn("other-fields", "The other fields") : {};
  if (others?.constructor !== Object) throw new Error("The other fields must be a JSON object.");
  const request = { ...others, model: byId("model").value, messages: [...system, ...messages] };
  if (byId("temperature").value) request.temperature = Number(byId("temperature").value);
  if (byId("max-tokens").value) request.max_tokens = Number(byId("max-tokens").value);
  if (byId("tools").value.trim()) request.tools = [jsonIn("tools", "The tools")].flat();
  return { ...request, stream: true, stream_options: { include_usage: true } };
}

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

// The request that is being typed, or else the last one that was sent.
function showCurl() {
  const typed = newMessages().some((message) => message.content) && [...history, ...newMessages()];
  byId("curl-key").hidden = !session.key;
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
  const field = (each) => html("label", {}, `Result of ${each.function.name}`, html("textarea", { name: each.id, rows: 2, autocomplete: "off" }));
  byId("results").replaceChildren(...calls.map(field));
  byId("message-label").hidden = calls.length > 0;
}

function setRunning(controller) {
  running = controller;
  byId("stop").disabled = !controller;
  byId("send").ariaDisabled = Boolean(controller);
  byId("transcript").setAttribute("aria-busy", Boolean(controller));
}

function followingEnd(change) {
  const box = byId("transcript");
  const isAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 40;
  change();
  if (isAtEnd) box.scrollTop = box.scrollHeight;
}

async function send() {
  const added = newMessages();
  if (running || !(added.length || lastSent === history)) return;
  const sent = [...history, ...added];
  const body = requestWith(sent);
  const reply = new Reply(body.model);
  const turns = [...added.map(turnOf), reply.element];
  const controller = new AbortController();
  const before = lastSent;
  lastSent = sent;
  byId("transcript").querySelector(".empty")?.remove();
  byId("transcript").append(...turns);
  byId("transcript").scrollTop = byId("transcript").scrollHeight;
  if (added[0]?.role === "user") byId("message").value = "";
  setRunning(controller);
  showCurl();

  let answer = null;
  let failure = null;
  try {
    for await (const chunk of chunksOf(await call(PATH, { body, signal: controller.signal }))) {
      followingEnd(() => reply.take(chunk));
    }
    followingEnd(() => (answer = reply.finish()));
  } catch (error) {
    failure = controller.signal.aborted ? "Stopped." : error.message;
    followingEnd(() => (answer = reply.breakOff(failure)));
  }
  setRunning(null);
  if (!reply.element.isConnected) return; // another chat has begun

  // The transcript shows exactly what the next request will send.
  if (answer) {
    history = [...sent, answer];
    askForResults(answer.tool_calls ?? []);
  } else {
    for (const turn of turns) turn.remove();
    if (added[0]?.role === "user") byId("message").value = [added[0].content, byId("message").value].filter(Boolean).join("\n");
    byId("composer-problem").textContent = failure;
    lastSent = before;
  }
  showCurl();
  if (!document.activeElement.closest("#settings, header")) (resultFields()[0] ?? byId("message")).focus();
}

function clear() {
  running?.abort();
  history = [];
  lastSent = null;
  byId("transcript").replaceChildren(empty("Send a message to start. Reasoning and tool calls appear here too."));
  byId("composer-problem").textContent = "";
  askForResults([]);
  showCurl();
}

// Show a captured request, so that Send asks it again. `messages` end before its reply.
export function openRequest({ model, messages, tools, settings }) {
  const { temperature, max_tokens: maxTokens, ...others } = settings;
  const hasSystem = messages[0]?.role === "system" && typeof messages[0].content === "string";
  clear();
  byId("system").value = hasSystem ? messages[0].content : "";
  byId("temperature").value = temperature ?? "";
  byId("max-tokens").value = maxTokens ?? "";
  byId("tools").value = tools.length ? JSON.stringify(tools, null, 2) : "";
  byId("other-fields").value = Object.keys(others).length ? JSON.stringify(others, null, 2) : "";
  byId("message").value = "";
  history = messages.slice(hasSystem ? 1 : 0);
  lastSent = history;
  byId("transcript").replaceChildren(...history.map(turnOf));
  chooseModel(model);
  location.hash = "playground";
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
// The second click of a double click would send whatever the reply has asked for, if that came quickly.
byId("send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
byId("composer").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || !event.target.matches("textarea")) return;
  event.preventDefault();
  const fields = resultFields();
  const next = fields.includes(event.target) && fields[fields.indexOf(event.target) + 1];
  if (next) next.focus();
  else byId("send").click();
});
addEventListener("keydown", (event) => event.key === "Escape" && !byId("playground").hidden && running?.abort());
byId("model").addEventListener("change", () => chooseModel(byId("model").value));
byId("example-tool").addEventListener("click", () => {
  byId("tools").value = JSON.stringify([EXAMPLE_TOOL], null, 2);
  showCurl();
});
byId("playground").addEventListener("input", showCurl);
byId("stop").addEventListener("click", () => running?.abort());
byId("clear").addEventListener("click", clear);
byId("copy").addEventListener("click", copy);
clear();
