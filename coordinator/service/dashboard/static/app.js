// Fetches the page that the address names, keeps it fresh, and sends the operator's actions.

import { patch } from "./patch.js";

const REFRESH_MS = 2000;
const TIMEOUT_MS = 30000;
const TOKEN_KEY = `coordinator-token:${location.pathname}`;
const THEME_KEY = "coordinator-theme";

const $ = (id) => document.getElementById(id);
const main = $("page");
const token = () => sessionStorage.getItem(TOKEN_KEY) ?? localStorage.getItem(TOKEN_KEY);
const isLive = () => $("live").ariaPressed === "true";

let shown = null; // the address of what is on the screen
let latestRequest = 0; // an answer to any other is dropped
let timer, toastTimer, lastKey;

class Refusal extends Error {
  constructor(status, body) {
    super(
      body.message ??
        {
          401: "That is not an operator's token, or it has expired or been revoked.",
          403: "This token may look, but not change anything.",
          404: "There is no such page.",
          503: "The database is unavailable.",
        }[status] ??
        `The server answered ${status}.`,
    );
    this.status = status;
  }
}

async function request(path, body) {
  const response = await fetch(`dashboard/${path}`, {
    method: body ? "POST" : "GET",
    body: JSON.stringify(body),
    headers: { Authorization: `Bearer ${token()}`, "Content-Type": "application/json" },
    signal: AbortSignal.timeout(TIMEOUT_MS),
  }).catch(() => {
    throw new Error("The server does not answer.");
  });
  if (!response.ok) throw new Refusal(response.status, await response.json().catch(() => ({})));
  return response;
}

async function refresh() {
  clearTimeout(timer);
  const thisRequest = ++latestRequest;
  const signedIn = token() !== null;
  $("sign-in").hidden = signedIn;
  $("pages").hidden = $("tools").hidden = !signedIn;
  if (!signedIn) {
    clear();
    $("sign-in").token.focus();
    return;
  }
  const address = location.hash.slice(2) || "overview";
  const started = performance.now();
  try {
    if (!/^[a-z]+(\/\d+)?(\?|$)/.test(address)) throw new Refusal(404, {});
    const html = await (await request(`pages/${address}`)).text();
    if (thisRequest !== latestRequest) return;
    show(address, html);
    showProblem("");
  } catch (error) {
    if (thisRequest !== latestRequest) return;
    if (error.status === 401 || error.status === 403) return signOut(error.message);
    if (shown !== address || error.status === 404) clear();
    showProblem(shown ? `${error.message} What is shown may be out of date.` : error.message);
  }
  // A page that is slow to make is asked for less often.
  const pause = Math.max(REFRESH_MS, 10 * (performance.now() - started));
  timer = setTimeout(refreshIfWatched, Math.min(pause, TIMEOUT_MS));
}

function refreshIfWatched() {
  if (isLive() && !document.hidden && token() !== null) refresh();
}

function show(address, html) {
  const fresh = Object.assign(document.createElement("template"), { innerHTML: html }).content;
  for (const time of fresh.querySelectorAll("time")) {
    time.textContent = localTime(time.dateTime).replace("T", " ");
  }
  for (const input of fresh.querySelectorAll("[data-moment]")) {
    if (input.dataset.moment) input.setAttribute("value", localTime(input.dataset.moment));
  }
  const page = address.split("?")[0];
  const isNewPage = page !== shown?.split("?")[0];
  const focused = document.activeElement;
  const focusedInside = main.contains(focused);
  if (isNewPage) main.replaceChildren();
  patch(main, fresh);
  if (address !== shown) main.querySelectorAll("form").forEach((form) => form.reset());
  if (isNewPage) scrollTo(0, 0);
  if (isNewPage || focusedInside) {
    (!isNewPage && focused.isConnected ? focused : main).focus({ preventScroll: true });
  }
  shown = address;
  document.title = `${main.querySelector("h1").textContent} · coordinator`;
  for (const link of $("pages").children) link.ariaCurrent = link.hash === `#/${page}` ? "page" : null;
}

function localTime(iso) {
  const moment = new Date(iso);
  return new Date(moment - moment.getTimezoneOffset() * 60000).toISOString().slice(0, 19);
}

function clear() {
  main.replaceChildren();
  shown = null;
}

function showProblem(text) {
  if ($("problem").textContent !== text) $("problem").textContent = text;
  $("problem").hidden = !text;
}

function toast(text, failed) {
  Object.assign($("toast"), { textContent: text, className: failed ? "failed" : "" });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("toast").textContent = ""), 8000);
}

function signOut(why) {
  sessionStorage.removeItem(TOKEN_KEY);
  localStorage.removeItem(TOKEN_KEY);
  showProblem(why);
  refresh();
}

function confirmed(question) {
  const dialog = $("confirm");
  $("question").textContent = question;
  dialog.returnValue = "no";
  dialog.showModal();
  return new Promise((answer) => (dialog.onclose = () => answer(dialog.returnValue === "yes")));
}

// What it acts on is read before the question is put, since the page goes on changing behind it.
async function act(element, fields = {}) {
  const { action, confirm, ...target } = element.dataset;
  if (confirm && !(await confirmed(confirm))) return;
  try {
    toast((await (await request(`actions/${action}`, { ...target, ...fields })).json()).message);
  } catch (error) {
    toast(error.message, true);
  }
  refresh();
}

function go(address) {
  if (location.hash === `#/${address}`) refresh();
  else location.hash = `#/${address}`;
}

function setTheme(theme) {
  if (theme) document.documentElement.dataset.theme = theme;
}

function moveAlongSlot(event) {
  const slot = event.target.closest(".slot > svg");
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!slot || !step) return false;
  const bars = [...slot.children];
  const place = bars.indexOf(event.target);
  const bar = place < 0 ? bars.at(step < 0 ? -1 : 0) : bars[place + step];
  if (bar) {
    bar.focus();
    toast(bar.firstChild.textContent);
  }
  return true;
}

function shortcut(key, before) {
  if (before === "g") [...$("pages").children].find((link) => link.hash[2] === key)?.click();
  else if (key === "/") $("find").elements.id.focus();
  else if (key === "p") $("live").click();
  else if (key === "?") $("help").showModal();
  else return false;
  return true;
}

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || token() === null) return;
  if (event.target.closest("input, select, dialog")) return;
  const handled = moveAlongSlot(event) || shortcut(event.key, lastKey);
  lastKey = handled ? null : event.key;
  if (handled) event.preventDefault();
});

main.addEventListener("click", (event) => {
  const button = event.target.closest("button[data-action]");
  if (button) act(button);
});

main.addEventListener("submit", (event) => {
  event.preventDefault();
  const form = event.target;
  const fields = Object.fromEntries([...new FormData(form)].filter(([, value]) => value !== ""));
  if (form.dataset.action) return act(form, fields);
  if (fields.until) fields.until = new Date(Date.parse(fields.until) + 999).toISOString();
  go(`${form.dataset.page}?${new URLSearchParams(fields)}`);
});

$("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const form = event.target;
  (form.remember.checked ? localStorage : sessionStorage).setItem(TOKEN_KEY, form.token.value.trim());
  form.reset();
  refresh();
});

$("find").addEventListener("submit", (event) => {
  event.preventDefault();
  go(`jobs/${event.target.elements.id.value.trim()}`);
  event.target.reset();
});

$("live").onclick = () => {
  $("live").ariaPressed = String(!isLive());
  refreshIfWatched();
};
$("theme").onclick = () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const theme = (document.documentElement.dataset.theme ?? system) === "dark" ? "light" : "dark";
  localStorage.setItem(THEME_KEY, theme);
  setTheme(theme);
};
$("keys").onclick = () => $("help").showModal();
$("skip").onclick = () => main.focus();
$("sign-out").onclick = () => signOut("");
addEventListener("hashchange", refresh);
document.addEventListener("visibilitychange", refreshIfWatched);

setTheme(localStorage.getItem(THEME_KEY));
refresh();
