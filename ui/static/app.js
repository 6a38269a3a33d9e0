// What every page does: stay up to date, load its slow parts, and act on its buttons.

import { bodyOf, fetchText, listen, localize, morph, parse, queryOf, sentence, showError, sleep } from "./page.js";

const live = new AbortController();
let latestRefresh = 0;

/** Fetches the page again, and updates each [data-live] element. */
async function refresh() {
  const thisRefresh = ++latestRefresh;
  const html = await fetchText(location.href).catch((error) => {
    if (error.status === 401 || error.status === 404) location.reload();
    throw error;
  });
  if (thisRefresh !== latestRefresh) return;
  const fresh = parse(html);
  document.title = fresh.title;
  for (const region of document.querySelectorAll("[data-live]")) morph(region, fresh.getElementById(region.id));
  for (const container of document.querySelectorAll("[data-keeps] > [data-load]")) if (!loads.has(container)) load(container);
  if (document.body.dataset.socket && !fresh.body.dataset.socket) {
    delete document.body.dataset.socket;
    live.abort();
    document.querySelectorAll("[data-loads-at-end]").forEach(load);
  }
}

/** @type {WeakMap<HTMLElement, AbortController>} */
const loads = new WeakMap();

/** @param {HTMLElement} container */
async function load(container) {
  const isFirst = !loads.has(container);
  loads.get(container)?.abort();
  const { signal } = loads.set(container, new AbortController()).get(container);
  container.ariaBusy = "true";
  try {
    container.replaceChildren(...parse(await fetchText(container.dataset.load, { signal })).body.childNodes);
    container.dataset.isLoaded = "";
  } catch (error) {
    if (signal.aborted) return;
    const notice = { className: "notice failed", textContent: sentence(error.message) };
    container.replaceChildren(Object.assign(document.createElement("p"), notice));
  }
  container.ariaBusy = "false";
  const target = document.getElementById(location.hash.slice(1));
  if (isFirst && container.contains(target)) target.scrollIntoView();
}

/** Formats like `readable::duration` on the server. @param {number} milliseconds */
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
  await sleep(1500);
  button.textContent = "Copy";
});
on("click", "[data-opens]", (button) => {
  const dialog = document.getElementById(button.dataset.opens);
  showError(dialog);
  dialog.showModal();
});
on("click", "[data-closes]", (button) => button.closest("dialog").close());
on("click", "[data-reloads]", (button) => load(document.getElementById(button.dataset.reloads)));
on("toggle", "details[open]", (details) => details.querySelectorAll("[data-load]:not([data-is-loaded])").forEach(load));
on("input", "input[data-target-name]", (field) => {
  localStorage.setItem("target", field.value.trim());
  localize(document);
});

// The response may name a page or a run to go to, or have a notice, perhaps with a secret that is shown only once.
on("submit", "form[data-action]", async (form, event) => {
  event.preventDefault();
  const button = event.submitter;
  const body = bodyOf(form, button);
  button.disabled = true;
  try {
    const text = await fetchText(form.dataset.action, { body, method: form.dataset.method });
    const { page = form.dataset.next, id, news, secret } = JSON.parse(text || "{}");
    form.dispatchEvent(new Event("accepted"));
    if ("opensRun" in form.dataset) return location.assign(`/ui/runs/${id}`);
    if (page) return location.assign(page);
    if (news) showNotice(news, secret);
    showError(form);
    form.reset();
    form.hidden = "once" in form.dataset;
    form.closest("dialog")?.close();
    await refresh();
  } catch (error) {
    showError(form, error);
    form.dispatchEvent(new CustomEvent("refused", { detail: error }));
  }
  button.disabled = false;
});

/** @param {string} text @param {string} [secret] */
function showNotice(text, secret) {
  const news = document.querySelector("#news");
  news.querySelector("p").textContent = text;
  news.querySelector("pre").textContent = secret ?? "";
  news.querySelector(".command").hidden = !secret;
  news.hidden = false;
  news.scrollIntoView({ block: "nearest" });
}

let debounceTimer = 0;
for (const type of ["input", "submit"]) {
  on(type, "form[data-instant]", (form, event) => {
    event.preventDefault();
    clearTimeout(debounceTimer);
    debounceTimer = setTimeout(() => {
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
  for (const elapsed of document.querySelectorAll("[data-elapsed]")) {
    elapsed.textContent = duration(Number(elapsed.dataset.elapsed) + Date.now() - Number(elapsed.dataset.seenAt));
  }
}, 1000);

localize(document);
document.querySelectorAll("[data-load]").forEach(load);
// A vertical graph's main line runs down its middle.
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
