// The log viewer. It holds a contiguous range of the log, which grows at the edge that the reader nears and shrinks at
// the other. While the range reaches the end of a live log, a socket appends to it.

import { fetchText, listen, parse, queryOf, sentence, sleep } from "./page.js";

const MAX_LINES = 1200;
/** More lines are fetched when the reader is this close to an edge. */
const PRELOAD_PIXELS = 1500;

const viewer = document.querySelector("[data-log]");
const [form, pane, state] = ["form", ".log", ".log-state"].map((selector) => viewer.querySelector(selector));

/** The pane has every matching line whose number is greater than `from` and at most `to`. */
const range = { from: 0, to: 0, hasLater: false, isLive: false };
let filter = queryOf(form);
/** Aborts the requests for the current range. */
let requests = new AbortController();
/** @type {AbortController | undefined} */
let following;
let isFilling = true;
/** Whether the reader wants to stay at the end. */
let isPinned = true;

/** @typedef {typeof held & { lines: HTMLElement[] }} Batch */

/** @param {string} html @returns {Batch} */
function batchOf(html) {
  const { dataset, children } = parse(html).querySelector(".lines");
  const hasLater = "hasLater" in dataset;
  const isLive = "isLive" in dataset;
  return { from: Number(dataset.from), to: Number(dataset.to), hasLater, isLive, lines: [...children] };
}

/** Retries while the server is unreachable. @param {string} bounds @param {AbortSignal} signal */
async function fetchBatch(bounds, signal) {
  for (;;) {
    try {
      return batchOf(await fetchText(`${viewer.dataset.log}/lines?${filter}&${bounds}`, { signal }));
    } catch (error) {
      signal.throwIfAborted();
      state.textContent = sentence(error.message);
      if (error.status < 500) throw error;
      await sleep(1000);
    }
  }
}

const numberOf = (/** @type {HTMLElement} */ line) => Number(line.dataset.number);
const pixelsBelow = () => pane.scrollHeight - pane.scrollTop - pane.clientHeight;

/** Changes the lines without moving those that are being read. @param {() => void} change */
function keepingScroll(change) {
  const anchor = [...pane.children].find((line) => line.offsetTop >= pane.scrollTop);
  const offset = anchor?.offsetTop - pane.scrollTop;
  change();
  if (isPinned) pane.scrollTop = pane.scrollHeight;
  else if (anchor?.isConnected) pane.scrollTop = anchor.offsetTop - offset;
}

/** @param {Batch} batch */
function append({ from, to, hasLater, isLive, lines }) {
  keepingScroll(() => {
    // A line that was still being printed comes again.
    while (pane.lastChild && numberOf(pane.lastChild) > from) pane.lastChild.remove();
    pane.append(...lines);
    Object.assign(range, { to, hasLater, isLive });
    while (pane.childElementCount > MAX_LINES) {
      range.from = numberOf(pane.firstChild.nextSibling) - 1;
      pane.firstChild.remove();
    }
  });
}

/** @param {Batch} batch */
function prepend({ from, lines }) {
  keepingScroll(() => {
    pane.prepend(...lines);
    range.from = from;
    while (pane.childElementCount > MAX_LINES) {
      range.to = numberOf(pane.lastChild) - 1;
      pane.lastChild.remove();
      fallBehind();
    }
  });
}

/** @param {Batch} batch */
function replace(batch) {
  pane.replaceChildren();
  range.from = batch.from;
  append(batch);
}

function fallBehind() {
  range.hasLater = true;
  following?.abort();
  following = undefined;
}

/** @param {string} html */
function onLatest(html) {
  const batch = batchOf(html);
  const joins = batch.from <= range.to;
  if (joins && (isPinned || pane.childElementCount + batch.lines.length <= MAX_LINES)) append(batch);
  else if (isPinned && !isFilling) replace(batch);
  else fallBehind();
  fill();
}

/** Fetches until neither edge is near, and follows the log if the range reaches its end. */
async function fill() {
  if (isFilling) return;
  const { signal } = requests;
  isFilling = true;
  try {
    for (;;) {
      showState();
      if (isPinned && range.hasLater) await catchUp(signal);
      else if (range.from > 0 && pane.scrollTop < PRELOAD_PIXELS) await extendUpward(signal);
      else if (range.hasLater && pixelsBelow() < PRELOAD_PIXELS) await extendDownward(signal);
      else break;
    }
  } catch {
    return;
  }
  isFilling = false;
  if (range.isLive && !range.hasLater && !following) {
    following = new AbortController();
    listen(() => `${viewer.dataset.log}/socket?${filter}&after=${range.to}`, onLatest, following.signal);
  }
  showState();
}

/** @param {AbortSignal} signal */
async function catchUp(signal) {
  const batch = await fetchBatch("", signal);
  isPinned = true;
  replace(batch);
}

/** @param {AbortSignal} signal */
async function extendUpward(signal) {
  const edge = range.from;
  const batch = await fetchBatch(`up_to=${edge}`, signal);
  // The socket may have pushed lines off the top meanwhile.
  if (edge === range.from) prepend(batch);
}

/** @param {AbortSignal} signal */
async function extendDownward(signal) {
  append(await fetchBatch(`after=${range.to}`, signal));
}

function showState() {
  const isEmpty = pane.childElementCount === 0;
  if (isFilling) state.textContent = filter.size > 0 ? "Searching…" : "Loading…";
  else if (isEmpty) state.textContent = `No lines${filter.has("q") ? " match" : ""}${range.isLive ? " yet" : ""}`;
  else if (range.hasLater || (range.isLive && !isPinned)) state.textContent = "More follows. End jumps to the latest";
  else state.textContent = range.isLive ? "Following" : "The log ends here";
  pane.ariaBusy = String(isFilling);
}

/** Starts a new range: at the line with this number, or at the end. @param {number} [number] */
async function jump(number) {
  fallBehind();
  requests.abort();
  const { signal } = (requests = new AbortController());
  isFilling = true;
  showState();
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

function readFilter() {
  filter = queryOf(form);
  viewer.querySelector("[data-download]").search = filter.toString();
}

let debounceTimer = 0;
for (const type of ["input", "submit"]) {
  form.addEventListener(type, (event) => {
    event.preventDefault();
    clearTimeout(debounceTimer);
    debounceTimer = setTimeout(() => {
      readFilter();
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
  isPinned = !range.hasLater && pixelsBelow() < 4;
  fill();
});
// Text cannot be selected while it moves.
pane.addEventListener("pointerdown", () => {
  const wasPinned = isPinned;
  isPinned = false;
  const release = ({ type }) => {
    released.abort();
    if (type === "pointerup" && wasPinned && getSelection().isCollapsed && pane.scrollTop === top) isPinned = true;
    keepingScroll(() => {});
    fill();
  };
  const released = new AbortController();
  const top = pane.scrollTop;
  for (const type of ["pointerup", "pointercancel"]) addEventListener(type, release, { signal: released.signal });
});
new ResizeObserver(() => keepingScroll(() => {})).observe(pane);
// In a filtered log, the link leads to the line among all the others.
pane.addEventListener("click", (event) => {
  const link = event.target.closest("a");
  if (!link || filter.size > 0 || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  history.replaceState(null, "", link.href);
  highlight(link.parentElement);
});

readFilter();
jump(Math.trunc(Number(new URLSearchParams(location.search).get("line"))) || undefined);
