// A message in Chat's form, as a turn of a transcript.

import { html } from "./dom.js";

const HEADINGS = { system: "System", developer: "Developer", assistant: "Assistant", tool: "Tool result" };
const KINDS = { system: "system", developer: "system", assistant: "assistant" };

// An image is only named, since the page loads nothing that a caller has chosen.
function textOf(content) {
  if (!Array.isArray(content)) return content;
  return content.map((part) => part.text ?? (part.file ? `[${part.file.filename}]` : "[An image]")).join("\n");
}

const callOf = ({ function: { name, arguments: given } }) =>
  html("div", { class: "call" }, "Tool call ", html("b", {}, name), html("pre", {}, given));

export function turnOf({ role, content, reasoning_content: reasoning, tool_calls: calls = [] }) {
  return html(
    "div",
    { class: `turn ${Object.hasOwn(KINDS, role) ? KINDS[role] : "user"}` },
    role !== "user" && html("b", {}, Object.hasOwn(HEADINGS, role) ? HEADINGS[role] : role),
    reasoning && html("details", {}, html("summary", {}, "Reasoning"), html("div", { class: "reasoning" }, reasoning)),
    html("div", { class: "content" }, textOf(content)),
    calls.map(callOf),
  );
}
