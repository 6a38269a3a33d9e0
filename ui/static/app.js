// What every page does: stay up to date, load its slow parts, and act on its buttons.

import { ask, listen, morph, parse, pause, personalize, queryOf, sentence, tell } from "./page.js";

const live = new AbortController();
let latestRefresh = 0;

/** Brings each [data-live] element to what the page's address gives now. */
async function refresh() {
  const thisRefresh = ++latestRefresh;
  const html = await ask(location.href).catch((error) => {
    if (error.status === 401 || error.status === 404) location.reload();
    throw error;
  });
  if (thisRefresh !== latestRefresh) return;
  const fresh = parse(html);
  document.title = fresh.title;
  for (const region of document.querySelectorAll("[data-live]")) morph(region, fresh.getElementById(region.id));
  if (document.body.dataset.socket && !fresh.body.dataset.socket) {
    delete document.body.dataset.socket;
    live.abort();
    document.querySelectorAll("[data-loads-at-end]").forEach(load);
  }
}

/** @type {WeakMap<HTMLElement, AbortController>} */
const loads = new WeakMap();

/** @param {HTMLElement} place */
async function load(place) {
  const isFirst = !loads.has(place);
  loads.get(place)?.abort();
  const { signal } = loads.set(place, new AbortController()).get(place);
  place.ariaBusy = "true";
  try {
    place.replaceChildren(...parse(await ask(place.dataset.load, { signal })).body.childNodes);
    place.dataset.isLoaded = "";
  } catch (error) {
    if (signal.aborted) return;
    const notice = { className: "notice failed", textContent: sentence(error.message) };
    place.replaceChildren(Object.assign(document.createElement("p"), notice));
  }
  place.ariaBusy = "false";
  const target = document.getElementById(location.hash.slice(1));
  if (isFirst && place.contains(target)) target.scrollIntoView();
}

/** As `readable::duration` has it. @param {number} milliseconds */
function duration(milliseconds) {
  const seconds = Math.floor(milliseconds / 1000);
  const minutes = Math.floor(seconds / 60);
  if (minutes === 0) return `${seconds}s`;
  return minutes < 60 ? `${minutes}m ${seconds % 60}s` : `${Math.floor(minutes / 60)}h ${minutes % 60}m`;
}

/**
 * Listens on the document, since live regions come and go.
 * @param {string} type
 * @param {string} selector
 * @param {(element: any, event: Event) => unknown} handle
 */
function on(type, selector, handle) {
  const listener = (/** @type {Event} */ event) => {
    const element = event.target.closest?.(selector);
    if (element) handle(element, event);
  };
  document.addEventListener(type, listener, { capture: true });
}

on("click", "[data-copy]", async (button) => {
  await navigator.clipboard.writeText(button.previousElementSibling.textContent);
  button.textContent = "Copied";
  await pause(1500);
  button.textContent = "Copy";
});
on("click", "[data-opens]", (button) => {
  const dialog = document.getElementById(button.dataset.opens);
  tell(dialog);
  dialog.showModal();
});
on("click", "[data-closes]", (button) => button.closest("dialog").close());
on("click", "[data-reloads]", (button) => load(document.getElementById(button.dataset.reloads)));
on("toggle", "details[open]", (details) => details.querySelectorAll("[data-load]:not([data-is-loaded])").forEach(load));
on("input", "input[data-target-name]", (field) => {
  localStorage.setItem("target", field.value.trim());
  personalize(document);
});

// The answer may name a page to go to, or have news, with a secret that is shown only this once.
on("submit", "form[data-action]", async (form, event) => {
  event.preventDefault();
  const [button, body] = [event.submitter, Object.fromEntries(new FormData(form, event.submitter))];
  button.disabled = true;
  try {
    const { page = form.dataset.next, news, secret } = JSON.parse((await ask(form.dataset.action, { body })) || "{}");
    if (page) return location.assign(page);
    if (news) announce(news, secret);
    tell(form);
    form.reset();
    form.hidden = "once" in form.dataset;
    form.closest("dialog")?.close();
    await refresh();
  } catch (error) {
    tell(form, error);
  }
  button.disabled = false;
});

/** @param {string} words @param {string} [secret] */
function announce(words, secret) {
  const news = document.querySelector("#news");
  news.querySelector("p").textContent = words;
  news.querySelector("pre").textContent = secret ?? "";
  news.querySelector(".command").hidden = !secret;
  news.hidden = false;
  news.scrollIntoView({ block: "nearest" });
}

let typing = 0;
for (const type of ["input", "submit"]) {
  on(type, "form[data-instant]", (form, event) => {
    event.preventDefault();
    clearTimeout(typing);
    typing = setTimeout(() => {
      history.replaceState(null, "", `${location.pathname}?${queryOf(form)}`.replace(/\?$/, ""));
      refresh().catch(() => location.reload());
    }, 150);
  });
}

document.addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.matches("input, select, textarea")) {
    event.preventDefault();
    search.focus();
  }
});

// A finished run's page has no socket, but the run may be resumed or deleted while its tab is in the background.
document.addEventListener("visibilitychange", () => {
  if (!document.hidden && document.querySelector("[data-live]")) refresh().catch(() => {});
});

setInterval(() => {
  for (const lapse of document.querySelectorAll("[data-elapsed]")) {
    lapse.textContent = duration(Number(lapse.dataset.elapsed) + Date.now() - Number(lapse.dataset.seenAt));
  }
}, 1000);

personalize(document);
document.querySelectorAll("[data-load]").forEach(load);
// An upright graph's main line runs down its middle.
for (const drawing of document.querySelectorAll(".drawing")) {
  if (drawing.querySelector(".upright").checkVisibility()) drawing.scrollLeft = (drawing.scrollWidth - drawing.clientWidth) / 2;
}
const wrongOrigin = document.querySelector("[data-unless-at]");
if (wrongOrigin && wrongOrigin.dataset.unlessAt !== location.origin) {
  wrongOrigin.querySelector("span").textContent = location.origin;
  wrongOrigin.hidden = false;
}
const socket = document.body.dataset.socket;
if (socket) listen(() => socket, refresh, live.signal);
