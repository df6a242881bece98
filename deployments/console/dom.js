// Builds elements. A string always becomes a text node, so no name or model output can become markup.

export const byId = (id) => document.getElementById(id);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

export const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const TONES = {
  good: ["ready", "ok", "running"],
  idle: ["idle", "untried", "cancelled"],
  bad: ["failed", "failing", "resting", "unreachable", "error", "overloaded"],
};

export function badge(state) {
  const tone = Object.keys(TONES).find((name) => TONES[name].includes(state)) ?? "busy";
  return html("span", { class: `badge ${tone}` }, state.replaceAll("_", " "));
}

// A client chooses its requests' ids, so the key is part of the link.
export function requestLink(id, key) {
  return html("a", { href: `#requests?${new URLSearchParams({ id, key: key ?? "" })}` }, id);
}

export const empty = (text) => html("p", { class: "empty" }, text);

// What has not changed is left alone, so that a selection in it survives a refresh.
export function show(id, element) {
  if (!byId(id).firstChild?.isEqualNode(element)) byId(id).replaceChildren(element);
}

export function notice(id, text) {
  if (byId(id).textContent !== (text ?? "")) byId(id).textContent = text ?? "";
  byId(id).hidden = !text;
}

// Each column is [title, class, a function from a row to its cell].
export function table(columns, rows, whenEmpty) {
  if (!rows.length) return empty(whenEmpty);
  const head = columns.map(([title, kind]) => html("th", { scope: "col", class: kind }, title));
  const cellOf = (row, [title, kind, cell]) => html("td", { class: kind, "data-title": title }, cell(row) ?? "–");
  const line = (row) => html("tr", {}, columns.map((column) => cellOf(row, column)));
  return html("table", {}, html("thead", {}, html("tr", {}, head)), html("tbody", {}, rows.map(line)));
}
