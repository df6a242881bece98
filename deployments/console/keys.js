// Creating, rotating and revoking the keys in the store.

import { call, read } from "./api.js";
import { byId, empty, html, notice, show, table } from "./dom.js";
import { timeOf, whole } from "./format.js";

export const periodMs = 15000;

const MOST_KEYS = 200;
const MOST_CHANGES = 50;
const RATES = { requests_per_minute: "requests a minute", tokens_per_minute: "tokens a minute", concurrent_requests: "at once" };

let chosen = null; // the name of the key that the dialog is about

const valueOf = (id) => byId(id).value.trim() || undefined;
const numberOf = (id) => (valueOf(id) === undefined ? undefined : Number(valueOf(id)));

export async function refresh() {
  const search = byId("keys-search").value.trim();
  const [keys, changes] = await Promise.all([
    read(`admin/keys?limit=${MOST_KEYS}&search=${encodeURIComponent(search)}`),
    read(`admin/key_changes?limit=${MOST_CHANGES}`),
  ]);
  if (search !== byId("keys-search").value.trim()) return;
  const more = keys.has_more && empty(`These are the first ${MOST_KEYS}. Search for the others.`);
  show("keys-table", html("div", {}, table(KEY_COLUMNS, keys.data, "There is no such key."), more));
  show("key-changes", table(CHANGE_COLUMNS, changes.data, "No stored key has been made yet."));
}

function limitsOf(key) {
  const limits = Object.entries(RATES).filter(([name]) => key[name]).map(([name, unit]) => `${whole(key[name])} ${unit}`);
  if (key.budget?.tokens != null) limits.push(`${whole(key.budget.tokens)} tokens a ${key.budget.per}`);
  if (key.budget?.cost != null) limits.push(`${key.budget.cost} in cost a ${key.budget.per}`);
  return limits.join(", ") || null;
}

function actionsOf(key) {
  if (key.source === "file") return html("span", { class: "muted" }, "In the config file");
  const button = (action) => html("button", { type: "button", "data-action": action, "data-name": key.name, "aria-label": `${action} ${key.name}` }, action);
  return html("div", { class: "buttons" }, button("Rotate"), button("Revoke"));
}

const KEY_COLUMNS = [
  ["Name", "text", (key) => html("b", {}, key.admin ? `${key.name} (admin)` : key.name)],
  ["Team", "short", (key) => key.team],
  ["Models", "text", (key) => (key.models ? key.models.join(", ") || "None" : null)],
  ["Limits", "text", limitsOf],
  ["Expires", "short", (key) => key.expires],
  ["Change", "", actionsOf],
];
const CHANGE_COLUMNS = [
  ["Time in UTC", "short", (change) => timeOf(change.time)],
  ["Action", "short", (change) => change.action],
  ["Key", "text", (change) => html("b", {}, change.name)],
  ["By", "text", (change) => change.by],
];

function showSecret(made) {
  byId("secret-name").textContent = made.name;
  byId("secret").textContent = made.key;
  byId("secret-dialog").showModal();
}

// Runs a change, and shows its error beside the form that has asked for it.
async function submit(form, problemId, change) {
  const buttons = [...form.querySelectorAll("button")];
  notice(problemId, null);
  for (const button of buttons) button.disabled = true;
  try {
    await change();
  } catch (error) {
    notice(problemId, error.message);
    return;
  } finally {
    for (const button of buttons) button.disabled = false;
  }
  await refresh().catch(complain);
}

function newKey() {
  const amount = numberOf("new-budget");
  const [unit, per] = byId("new-budget-unit").value.split(" ");
  return {
    name: valueOf("new-name"),
    team: valueOf("new-team"),
    models: valueOf("new-models")?.split(/[\s,]+/).filter(Boolean),
    expires: valueOf("new-expires"),
    requests_per_minute: numberOf("new-requests"),
    tokens_per_minute: numberOf("new-tokens"),
    budget: amount === undefined ? undefined : { [unit]: amount, per },
    admin: byId("new-role").value === "admin",
  };
}

function onSubmit(formId, problemId, change) {
  byId(formId).addEventListener("submit", (event) => {
    event.preventDefault();
    submit(byId(formId), problemId, change);
  });
}

const complain = (error) => notice("problem", error.message);
const pathOfChosen = () => `admin/keys/${encodeURIComponent(chosen)}`;

onSubmit("new-key", "new-key-problem", async () => {
  showSecret(await (await call("admin/keys", { body: newKey() })).json());
  byId("new-key").reset();
});
onSubmit("rotate-form", "rotate-problem", async () => {
  const made = await (await call(`${pathOfChosen()}/rotate`, { body: { grace: byId("grace").value } })).json();
  byId("rotate-dialog").close();
  showSecret(made);
});
onSubmit("revoke-form", "revoke-problem", async () => {
  await call(pathOfChosen(), { method: "DELETE" });
  byId("revoke-dialog").close();
});

byId("keys-table").addEventListener("click", ({ target }) => {
  const action = target.dataset.action?.toLowerCase();
  if (!action) return;
  chosen = target.dataset.name;
  byId(`${action}-name`).textContent = chosen;
  notice(`${action}-problem`, null);
  byId(`${action}-dialog`).showModal();
});
for (const button of document.querySelectorAll("dialog .close")) {
  button.addEventListener("click", () => button.closest("dialog").close());
}
byId("secret-dialog").addEventListener("close", () => byId("secret").replaceChildren());
byId("keys-search").addEventListener("input", () => refresh().catch(complain));
