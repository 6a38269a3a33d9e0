// The log viewer. It holds an unbroken stretch of the log, which grows where the reader nears an edge of it and
// shrinks at the other. While the stretch reaches the end of a live log, a socket adds to it.

import { ask, listen, parse, pause, queryOf, sentence } from "./page.js";

const MAX_LINES = 1200;
/** In pixels from an edge. */
const NEAR = 1500;

const viewer = document.querySelector("[data-log]");
const [form, pane, state] = ["form", ".log", ".log-state"].map((selector) => viewer.querySelector(selector));

/** The pane has every matching line whose number is greater than `from` and at most `to`. */
const held = { from: 0, to: 0, hasLater: false, isLive: false };
let filter = queryOf(form);
/** Ends whatever is being fetched for the present stretch. */
let stretch = new AbortController();
/** @type {AbortController | undefined} */
let following;
let isFilling = true;
/** Whether the reader wants to stay at the end. */
let isPinned = true;

/** @typedef {typeof held & { lines: HTMLElement[] }} Batch */

/** @param {string} html @returns {Batch} */
function batchOf(html) {
  const { dataset, children } = parse(html).querySelector(".lines");
  const [hasLater, isLive] = ["hasLater" in dataset, "isLive" in dataset];
  return { from: Number(dataset.from), to: Number(dataset.to), hasLater, isLive, lines: [...children] };
}

/** Keeps trying while the server is away. @param {string} place @param {AbortSignal} signal */
async function fetchBatch(place, signal) {
  for (;;) {
    try {
      return batchOf(await ask(`${viewer.dataset.log}/lines?${filter}&${place}`, { signal }));
    } catch (error) {
      signal.throwIfAborted();
      state.textContent = sentence(error.message);
      if (error.status < 500) throw error;
      await pause(1000);
    }
  }
}

const numberOf = (/** @type {HTMLElement} */ line) => Number(line.dataset.number);
const roomBelow = () => pane.scrollHeight - pane.scrollTop - pane.clientHeight;

/** Changes the lines without moving those that are being read. @param {() => void} change */
function steadily(change) {
  const anchor = [...pane.children].find((line) => line.offsetTop >= pane.scrollTop);
  const offset = anchor?.offsetTop - pane.scrollTop;
  change();
  if (isPinned) pane.scrollTop = pane.scrollHeight;
  else if (anchor?.isConnected) pane.scrollTop = anchor.offsetTop - offset;
}

/** @param {Batch} batch */
function append({ from, to, hasLater, isLive, lines }) {
  steadily(() => {
    // A line that was still being printed comes again.
    while (pane.lastChild && numberOf(pane.lastChild) > from) pane.lastChild.remove();
    pane.append(...lines);
    Object.assign(held, { to, hasLater, isLive });
    while (pane.childElementCount > MAX_LINES) {
      held.from = numberOf(pane.firstChild.nextSibling) - 1;
      pane.firstChild.remove();
    }
  });
}

/** @param {Batch} batch */
function prepend({ from, lines }) {
  steadily(() => {
    pane.prepend(...lines);
    held.from = from;
    while (pane.childElementCount > MAX_LINES) {
      held.to = numberOf(pane.lastChild) - 1;
      pane.lastChild.remove();
      fallBehind();
    }
  });
}

/** @param {Batch} batch */
function replace(batch) {
  pane.replaceChildren();
  held.from = batch.from;
  append(batch);
}

function fallBehind() {
  held.hasLater = true;
  following?.abort();
  following = undefined;
}

/** @param {string} html */
function takeLatest(html) {
  const batch = batchOf(html);
  const joins = batch.from <= held.to;
  if (joins && (isPinned || pane.childElementCount + batch.lines.length <= MAX_LINES)) append(batch);
  else if (isPinned && !isFilling) replace(batch);
  else fallBehind();
  fill();
}

/** Fetches until neither edge is near, and follows the log if the stretch reaches its end. */
async function fill() {
  if (isFilling) return;
  const { signal } = stretch;
  isFilling = true;
  try {
    for (;;) {
      tellState();
      if (isPinned && held.hasLater) await catchUp(signal);
      else if (held.from > 0 && pane.scrollTop < NEAR) await extendUpward(signal);
      else if (held.hasLater && roomBelow() < NEAR) await extendDownward(signal);
      else break;
    }
  } catch {
    return;
  }
  isFilling = false;
  if (held.isLive && !held.hasLater && !following) {
    following = new AbortController();
    listen(() => `${viewer.dataset.log}/socket?${filter}&after=${held.to}`, takeLatest, following.signal);
  }
  tellState();
}

/** @param {AbortSignal} signal */
async function catchUp(signal) {
  const batch = await fetchBatch("", signal);
  isPinned = true;
  replace(batch);
}

/** @param {AbortSignal} signal */
async function extendUpward(signal) {
  const edge = held.from;
  const batch = await fetchBatch(`up_to=${edge}`, signal);
  // The socket may have pushed lines off the top meanwhile.
  if (edge === held.from) prepend(batch);
}

/** @param {AbortSignal} signal */
async function extendDownward(signal) {
  append(await fetchBatch(`after=${held.to}`, signal));
}

function tellState() {
  const isEmpty = pane.childElementCount === 0;
  if (isFilling) state.textContent = filter.size > 0 ? "Searching…" : "Loading…";
  else if (isEmpty) state.textContent = `No lines${filter.has("q") ? " match" : ""}${held.isLive ? " yet" : ""}`;
  else if (held.hasLater || (held.isLive && !isPinned)) state.textContent = "More follows. End jumps to the latest";
  else state.textContent = held.isLive ? "Following" : "The log ends here";
  pane.ariaBusy = String(isFilling);
}

/** Starts a new stretch: at the line with this number, or at the end. @param {number} [number] */
async function jump(number) {
  fallBehind();
  stretch.abort();
  const { signal } = (stretch = new AbortController());
  isFilling = true;
  tellState();
  try {
    const batch = await fetchBatch(number === undefined ? "" : `after=${Math.max(number - 1, 0)}`, signal);
    isPinned = number === undefined;
    replace(batch);
    if (!isPinned) pane.scrollTop = 0;
    if (number > 0) {
      const line = pane.firstChild;
      await extendUpward(signal);
      highlight(line);
      line?.scrollIntoView({ block: "center" });
    }
  } catch {
    return;
  }
  isFilling = false;
  fill();
}

/** @param {HTMLElement | null} line */
function highlight(line) {
  pane.querySelector(".chosen")?.classList.remove("chosen");
  line?.classList.add("chosen");
}

function takeFilter() {
  filter = queryOf(form);
  viewer.querySelector("[data-download]").search = filter.toString();
}

let typing = 0;
for (const type of ["input", "submit"]) {
  form.addEventListener(type, (event) => {
    event.preventDefault();
    clearTimeout(typing);
    typing = setTimeout(() => {
      takeFilter();
      history.replaceState(null, "", `${location.pathname}?${filter}`.replace(/\?$/, ""));
      jump();
    }, 200);
  });
}
viewer.querySelector("[data-goes=start]").addEventListener("click", () => jump(0));
viewer.querySelector("[data-goes=end]").addEventListener("click", () => jump());
pane.addEventListener("keydown", (event) => {
  if (event.key !== "Home" && event.key !== "End") return;
  event.preventDefault();
  jump(event.key === "Home" ? 0 : undefined);
});
pane.addEventListener("scroll", () => {
  isPinned = !held.hasLater && roomBelow() < 4;
  fill();
});
// Text cannot be selected while it moves.
pane.addEventListener("pointerdown", () => {
  const wasPinned = isPinned;
  isPinned = false;
  const release = ({ type }) => {
    released.abort();
    if (type === "pointerup" && wasPinned && getSelection().isCollapsed && pane.scrollTop === top) isPinned = true;
    steadily(() => {});
    fill();
  };
  const [released, top] = [new AbortController(), pane.scrollTop];
  for (const type of ["pointerup", "pointercancel"]) addEventListener(type, release, { signal: released.signal });
});
new ResizeObserver(() => steadily(() => {})).observe(pane);
// In a filtered log, the link leads to the line among all the others.
pane.addEventListener("click", (event) => {
  const link = event.target.closest("a");
  if (!link || filter.size > 0 || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  history.replaceState(null, "", link.href);
  highlight(link.parentElement);
});

takeFilter();
jump(Math.trunc(Number(new URLSearchParams(location.search).get("line"))) || undefined);
