// Fetches the page that the address names, keeps it fresh, and sends the operator's actions.

import { dress, restackTables, stackWideTables, withLocalTimes } from "./dress.js";
import { patch } from "./patch.js";

const REFRESH_MS = 2000;
const LATE_MS = 10000;
const TIMEOUT_MS = 30000;
const TOKEN_KEY = `coordinator-token:${location.pathname}`;
const THEME_KEY = "coordinator-theme";

const $ = (id) => document.getElementById(id);
const main = $("page");
const token = () => sessionStorage.getItem(TOKEN_KEY) ?? localStorage.getItem(TOKEN_KEY);
const isLive = () => $("live").ariaPressed === "true";

let shown = null; // the address of what is on the screen
let latestRequest = 0; // an answer to any other is dropped
let pointedRow = null; // the table's row that the mouse is on
let freshness = "Live"; // or Held, while rows would move under the mouse, or Stale
let timer, lateTimer, toastTimer, lastKey;
let width = innerWidth;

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
    this.code = body.code;
  }
}

async function request(path, body) {
  const response = await fetch(`dashboard/${path}`, {
    method: body ? "POST" : "GET",
    body: JSON.stringify(body),
    headers: {
      Authorization: `Bearer ${token()}`,
      "Content-Type": "application/json",
      "X-Time-Zone": Intl.DateTimeFormat().resolvedOptions().timeZone,
    },
    signal: AbortSignal.timeout(TIMEOUT_MS),
  }).catch(() => {
    throw new Error("The server does not answer.");
  });
  // A search that is refused comes as a page, with its form.
  if (response.ok || response.headers.has("X-Coordinator-Page")) return response;
  throw new Refusal(response.status, await response.json().catch(() => ({})));
}

// `anew` is for an address that the operator asks for, and `atOnce` for the result of an action.
async function refresh({ anew = false, atOnce = anew } = {}) {
  clearTimeout(timer);
  clearTimeout(lateTimer);
  const thisRequest = ++latestRequest;
  const signedIn = token() !== null;
  $("sign-in").hidden = signedIn;
  $("pages").hidden = $("tools").hidden = !signedIn;
  if (!signedIn) {
    clear();
    $("confirm").close("no");
    $("sign-in").token.focus();
    return;
  }
  const address = location.hash.slice(2) || "overview";
  // A page may name another address, at which its rows stay as they are.
  const again = address === shown && !anew && main.querySelector("[data-again]")?.dataset.again.slice(2);
  const started = performance.now();
  main.ariaBusy = "true";
  lateTimer = setTimeout(showFreshness, LATE_MS, "Stale");
  try {
    if (!/^[a-z]+(\/\d+)?(\?|$)/.test(address)) throw new Refusal(404, {});
    const html = await (await request(`pages/${again || address}`)).text();
    if (thisRequest !== latestRequest) return;
    const fresh = dress(html);
    const hold = address === shown && !atOnce && wouldMovePointedRow(fresh);
    if (!hold) show(address, fresh, anew);
    showFreshness(hold ? "Held" : "Live");
    showProblem("");
  } catch (error) {
    if (thisRequest !== latestRequest) return;
    if (error.status === 401 || error.status === 403) return signOut(error.message);
    if (shown !== address || error.status === 404) clear(address);
    showFreshness("Stale");
    showProblem(shown ? `${error.message} What is shown may be out of date.` : error.message);
  }
  clearTimeout(lateTimer);
  main.ariaBusy = null;
  // A page that is slow to make is asked for less often.
  const pause = Math.max(REFRESH_MS, 10 * (performance.now() - started));
  timer = setTimeout(refreshIfWatched, Math.min(pause, TIMEOUT_MS));
}

function refreshIfWatched() {
  if (isLive() && !document.hidden && !main.ariaBusy && !$("tools").hidden) refresh();
}

// Tries the change on an unseen copy of the page.
function wouldMovePointedRow(fresh) {
  if (!pointedRow?.isConnected || !pointedRow.closest("tbody").querySelector("a, button")) return false;
  const copy = Object.assign(main.cloneNode(true), { id: "", className: "rehearsal" });
  const row = copy.querySelectorAll("tr")[[...main.querySelectorAll("tr")].indexOf(pointedRow)];
  document.body.append(copy);
  const before = row.getBoundingClientRect().top;
  patch(copy, fresh.cloneNode(true));
  stackWideTables(copy);
  const moves = !row.isConnected || Math.abs(row.getBoundingClientRect().top - before) > 2;
  copy.remove();
  return moves;
}

function show(address, fresh, anew) {
  const page = address.split("?")[0];
  const isNewPage = page !== shown?.split("?")[0];
  const focused = document.activeElement;
  const focusedInside = main.contains(focused);
  if (isNewPage) main.replaceChildren();
  patch(main, fresh);
  if (address !== shown || anew) {
    main.querySelectorAll("form").forEach((form) => form.reset());
    restackTables(main);
  } else stackWideTables(main);
  if (isNewPage) scrollTo(0, 0);
  if (isNewPage || focusedInside) {
    (!isNewPage && focused.isConnected ? focused : main).focus({ preventScroll: true });
  }
  shown = address;
  document.title = `${main.querySelector("h1").textContent} · coordinator`;
  for (const link of $("pages").children) link.ariaCurrent = link.hash === `#/${page}` ? "page" : null;
}

// The search form of the page at this address stays, with what was typed.
function clear(address) {
  const form = main.querySelector("form[data-page]");
  const kept = form && form.dataset.page === address?.split("?")[0] ? [main.firstElementChild, form] : [];
  for (const node of [...main.childNodes]) if (!kept.includes(node)) node.remove();
  main.ariaBusy = shown = null;
}

function showFreshness(now = freshness) {
  freshness = now;
  $("live").textContent = $("live").dataset.state = isLive() ? freshness : "Paused";
}

function showProblem(text) {
  if ($("problem").textContent !== text) $("problem").textContent = text;
  $("problem").hidden = !text;
}

function toast(text, kind = "") {
  Object.assign($("toast"), { textContent: withLocalTimes(text), className: kind });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("toast").textContent = ""), kind ? 20000 : 8000);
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
  if (!confirm || (await confirmed(confirm))) await send(action, { ...target, ...fields });
}

async function send(action, body) {
  try {
    const done = await (await request(`actions/${action}`, body)).json();
    toast(done.message, done.is_warning ? "partly" : "");
  } catch (error) {
    if (error.code !== "unconfirmed") toast(error.message, "failed");
    else if (await confirmed(error.message)) return send(action, { ...body, confirmed: true });
  }
  refresh({ atOnce: true });
}

function go(address) {
  if (location.hash === `#/${address}`) refresh({ anew: true });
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

addEventListener("click", (event) => {
  if (event.target.closest("a")?.getAttribute("href") === location.hash) refresh({ anew: true });
});

// A finger points at nothing until it taps.
for (const type of ["pointerover", "pointerout"]) {
  addEventListener(type, (event) => {
    const under = type === "pointerover" ? event.target : event.relatedTarget;
    pointedRow = (event.pointerType !== "touch" && under?.closest?.("#page tbody tr")) || null;
    if (!pointedRow && freshness === "Held") refreshIfWatched();
  });
}

// Another tab has signed in or out, or changed the theme.
addEventListener("storage", (event) => {
  setTheme(localStorage.getItem(THEME_KEY));
  if (![TOKEN_KEY, null].includes(event.key) || sessionStorage.getItem(TOKEN_KEY) !== null) return;
  showProblem(token() === null ? "You were signed out in another tab." : "");
  refresh({ atOnce: true });
});

addEventListener("resize", () => {
  if (width !== innerWidth) restackTables(main);
  width = innerWidth;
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
  showFreshness();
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
addEventListener("hashchange", () => refresh({ anew: true }));
document.addEventListener("visibilitychange", refreshIfWatched);

setTheme(localStorage.getItem(THEME_KEY));
refresh();
