// What the scripts share: parsing the server's markup, and talking to the server.

const markup = globalThis.trustedTypes?.createPolicy("server", { createHTML: (/** @type {string} */ html) => html });
const clock = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const fullFormat = new Intl.DateTimeFormat(undefined, { dateStyle: "full", timeStyle: "long" });
const dayAndTime = { month: "short", day: "numeric", hour: "numeric", minute: "2-digit" };
const thisYear = new Intl.DateTimeFormat(undefined, dayAndTime);
const otherYear = new Intl.DateTimeFormat(undefined, { year: "numeric", ...dayAndTime });

/** Only for what the server's templates have rendered, and so escaped. @param {string} html */
export function parse(html) {
  const parsed = new DOMParser().parseFromString(markup?.createHTML(html) ?? html, "text/html");
  localize(parsed);
  return parsed;
}

/** Fills in what only the browser knows: the reader's time zone, and their name for this target. @param {Document} page */
export function localize(page) {
  for (const time of page.querySelectorAll("time")) {
    const date = new Date(time.dateTime);
    if ("clock" in time.dataset) {
      time.textContent = clock.format(date);
    } else {
      time.textContent = (date.getFullYear() === new Date().getFullYear() ? thisYear : otherYear).format(date);
      time.title = fullFormat.format(date);
    }
  }
  const name = localStorage.getItem("target") || "mine";
  const word = /^[\w.-]+$/.test(name) ? name : `'${name.replaceAll("'", "'\\''")}'`;
  for (const element of page.querySelectorAll("span[data-target-name]")) element.textContent = word;
  for (const field of page.querySelectorAll("input[data-target-name]")) field.setAttribute("value", name);
  for (const elapsed of page.querySelectorAll("[data-elapsed]")) elapsed.dataset.seenAt = String(Date.now());
}

/**
 * Makes `old` like `fresh` in place, so that focus, selection, scrolling and animations are kept.
 * @param {Element} old
 * @param {Element} fresh
 */
export function morph(old, fresh) {
  // A confirmation must not change while the user reads it, nor a form while they fill it in.
  if (old.matches("dialog[open], [data-keeps]")) return;
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  morphChildren(old, fresh);
}

/** @param {Element} old @param {Element} fresh */
export function morphChildren(old, fresh) {
  const kept = new Map([...old.children].filter((child) => child.id).map((child) => [child.id, child]));
  const wanted = new Set([...fresh.children].map((child) => child.id));
  for (const [id, child] of kept) if (!wanted.has(id)) child.remove();
  let next = old.firstChild;
  const dropNext = () => {
    const stale = next;
    next = next.nextSibling;
    stale.remove();
  };
  for (const child of [...fresh.childNodes]) {
    const match = child.id ? kept.get(child.id) : next?.nodeName === child.nodeName && !next.id ? next : undefined;
    // An element that is moved loses the focus, so nodes without an ID are removed from before it instead.
    while (match && next && next !== match && !next.id) dropNext();
    if (match === next) next = next.nextSibling;
    else old.insertBefore(match ?? child, next);
    if (match instanceof Element) morph(match, child);
    else if (match && match.nodeValue !== child.nodeValue) match.nodeValue = child.nodeValue;
  }
  while (next) dropNext();
}

/**
 * Returns the response's text. With a `body`, the request is by default a POST. An error status throws, with the server's message.
 * @param {string} url
 * @param {{ body?: unknown, method?: string, signal?: AbortSignal }} [options]
 */
export async function fetchText(url, { body, method = "POST", signal } = {}) {
  const post = { method, headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(url, { signal, ...(body === undefined ? {} : post) }).catch((error) => {
    throw signal?.aborted ? error : new Error("the server cannot be reached", { cause: error });
  });
  if (response.ok) return response.text();
  const problem = await response.json().catch(() => ({ message: `the server answered ${response.status}` }));
  throw Object.assign(new Error(problem.message), { status: response.status, details: problem.details });
}

/** Shows why something failed in the alert inside `element`, or hides the alert. @param {Element} element @param {Error} [error] */
export function showError(element, error) {
  const alert = element.querySelector("[role=alert]");
  alert.textContent = error ? sentence(error.message) : "";
  alert.hidden = !error;
}

/** @param {string} message */
export const sentence = (message) => `${message.charAt(0).toUpperCase()}${message.slice(1)}.`;

/** @param {number} milliseconds */
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** A form's fields that are not empty. @param {HTMLFormElement} form */
export const queryOf = (form) => new URLSearchParams([...new FormData(form)].filter(([, value]) => value !== ""));

/** How a field's text becomes a value, by its `data-type`. A blank field that has a type is left out. */
const conversions = {
  boolean: (/** @type {string} */ text) => text === "true",
  number: Number,
  optional: String,
  // Pasted text often has stray spaces and line ends, which are never part of a key.
  secret: (/** @type {string} */ text) => text.trim(),
};

/**
 * A form's fields as an object. A name such as `output/count` is a path, with each part percent-encoded.
 * @param {HTMLFormElement} form
 * @param {HTMLElement} submitter
 */
export function bodyOf(form, submitter) {
  const body = Object.create(null);
  for (const [name, text] of new FormData(form, submitter)) {
    const convert = conversions[[...form.elements].find((field) => field.name === name).dataset.type];
    if (convert && text.trim() === "") continue;
    const path = name.split("/").map(decodeURIComponent);
    const last = path.pop();
    const parent = path.reduce((object, part) => (object[part] ??= Object.create(null)), body);
    parent[last] = convert ? convert(text) : text;
  }
  return body;
}

const brokenSockets = new Set();

/**
 * Hands each of a socket's messages to `onMessage`, and only then asks for the next. After a disconnect it reconnects to
 * the path that `getPath` then returns. It ends when the server closes the socket normally, or when `signal` aborts.
 * @param {() => string} getPath
 * @param {(message: string) => unknown} onMessage
 * @param {AbortSignal} [signal]
 */
export async function listen(getPath, onMessage, signal) {
  const showBroken = (/** @type {boolean} */ isBroken) => {
    brokenSockets[isBroken ? "add" : "delete"](getPath);
    document.querySelector("#connection").textContent = brokenSockets.size > 0 ? "Reconnecting…" : "";
  };
  for (let failures = 0; !signal?.aborted; failures++) {
    const socket = new WebSocket(location.origin.replace("http", "ws") + getPath());
    // Closing a socket that has not opened yet would be reported as an error.
    const close = () => (socket.readyState === WebSocket.CONNECTING ? (socket.onopen = close) : socket.close());
    signal?.addEventListener("abort", close);
    socket.onmessage = async ({ data }) => {
      const began = performance.now();
      try {
        if (!signal?.aborted) await onMessage(data);
      } catch {
        return socket.close(4000);
      }
      failures = 0;
      showBroken(false);
      // A page that is slow to update is updated less often.
      await sleep(Math.max(200, 4 * (performance.now() - began)));
      if (socket.readyState === WebSocket.OPEN) socket.send("next");
    };
    const { code } = await new Promise((resolve) => (socket.onclose = resolve));
    signal?.removeEventListener("abort", close);
    if (code === 1000 || signal?.aborted) break;
    showBroken(true);
    // A browser does not tell why a socket was refused.
    if (failures > 0 && document.querySelector("[href='/ui/account']")) {
      await fetchText(location.href).catch((error) => error.status === 401 && location.reload());
    }
    await sleep(Math.min(250 * 2 ** failures, 5000));
  }
  showBroken(false);
}
