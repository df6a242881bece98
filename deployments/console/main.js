// Signing in, moving between pages, and refreshing the one that is open.

import { read, session } from "./api.js";
import { byId, notice } from "./dom.js";
import * as keys from "./keys.js";
import * as overview from "./overview.js";
import * as playground from "./playground.js";
import * as requests from "./requests.js";
import * as usage from "./usage.js";

const RETRY_MS = 2000;
const SIGN_OUT_CAUSE = "raygate-sign-out-cause";
const CHANGE = "raygate-change";
const tabs = [...byId("tabs").children];

let pages = null; // those that the caller may see, once that is known
let timer = null;
let visit = 0;

function display(name) {
  for (const id of ["sign-in", "overview", "requests", "usage", "keys", "playground"]) byId(id).hidden = id !== name;
  for (const tab of tabs) {
    tab.hidden = !pages?.[tab.hash.slice(1)];
    tab.ariaCurrent = tab.hash === `#${name}` ? "page" : null;
  }
  byId("tabs").hidden = !pages;
  byId("sign-out").hidden = !(pages && session.key);
}

// By loading the page again, so that nothing which the key has shown stays in it.
function signOut(problem) {
  session.key = null;
  sessionStorage.setItem(SIGN_OUT_CAUSE, problem);
  location.reload();
}

function loseAdmin() {
  sessionStorage.setItem(CHANGE, "This key no longer has “admin: true”, so it sees only its own usage and the playground.");
  location.reload();
}

function askForKey(problem) {
  if (pages) return signOut(problem);
  session.key = null;
  display("sign-in");
  notice("problem", null);
  byId("sign-in-problem").textContent = problem || sessionStorage.getItem(SIGN_OUT_CAUSE);
  sessionStorage.removeItem(SIGN_OUT_CAUSE);
  byId("key").focus();
}

async function allowedPages() {
  try {
    await read("admin/status");
    session.isAdmin = true;
  } catch (error) {
    if (error.status !== 403) throw error;
    session.isAdmin = false;
  }
  if (!session.isAdmin) return { usage, playground };
  return session.key ? { overview, requests, usage, keys, playground } : { overview, requests, usage, playground };
}

async function refresh() {
  clearTimeout(timer);
  const thisVisit = ++visit;
  let waitMs = RETRY_MS;
  try {
    pages ??= await allowedPages();
    const asked = location.hash.slice(1).split(/[/?]/)[0];
    const name = Object.hasOwn(pages, asked) ? asked : Object.keys(pages)[0];
    display(name);
    await pages[name].refresh();
    waitMs = pages[name].periodMs;
    notice("problem", null);
  } catch (error) {
    if (thisVisit !== visit) return;
    if (error.status === 401) return askForKey(session.key ? error.message : "");
    if (error.status === 403 && session.isAdmin && session.key) return loseAdmin();
    notice("problem", error.status === 400 ? error.message : `${error.message} What is shown may be out of date.`);
  }
  if (thisVisit === visit && !document.hidden) timer = setTimeout(refresh, waitMs);
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  byId("key").value = "";
  if (!/^[ -~]+$/.test(key)) return askForKey("The API key is not valid.");
  session.key = key;
  refresh();
});
byId("sign-out").addEventListener("click", () => signOut(""));
addEventListener("hashchange", refresh);
// Back may bring a whole page from the browser's memory, with all that an earlier key has shown in it.
addEventListener("pagehide", () => document.body.replaceChildren());
addEventListener("pageshow", (event) => event.persisted && location.reload());
notice("change", sessionStorage.getItem(CHANGE));
sessionStorage.removeItem(CHANGE);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
refresh();
