// The profile editor. The graph's and the runtime plan's texts are the only state: the form edits the runtime
// plan's text, and the server checks both.

import { fetchText, morphChildren, parse, showError } from "./page.js";

/** @type {HTMLFormElement} */
const form = document.querySelector("#editor");
const review = document.querySelector("#review");
const [name, graph, runtime] = ["name", "graph", "runtime"].map((field) => form.querySelector(`[name=${field}]`));
const fields = () => review.querySelectorAll("[data-sets]");
const draft = () => ({ graph: graph.value, runtime: runtime.value, edition: form.elements.edition.value });

let checkRequest = new AbortController();
let debounceTimer = 0;
let isSaved = true;

function changed() {
  isSaved = false;
  review.ariaBusy = "true";
  checkRequest.abort();
  clearTimeout(debounceTimer);
  debounceTimer = setTimeout(() => check(), 250);
}

/** @param {boolean} fit Whether to give the plan a binding for each node of the graph, and no other. */
async function check(fit = false) {
  const { signal } = (checkRequest = new AbortController());
  try {
    const answer = JSON.parse(await fetchText("/ui/profiles/-/check", { body: { draft: draft(), fit }, signal }));
    for (const text of [graph, runtime]) if (text.value !== answer[text.name]) text.value = answer[text.name];
    morphChildren(review, parse(answer.review).body);
    for (const field of fields()) if (field !== document.activeElement) field.value = rendered(field);
    showError(form);
  } catch (error) {
    if (signal.aborted) return;
    showError(form, error);
  }
  review.ariaBusy = "false";
}

/** The value that the server gave a field, whatever has been typed in it. @param {HTMLInputElement | HTMLSelectElement} field */
function rendered(field) {
  return field.defaultValue ?? field.querySelector("[selected]").value;
}

/** @param {HTMLInputElement | HTMLSelectElement} field */
function bind(field) {
  const plan = JSON.parse(runtime.value);
  const binding = ((plan.nodes ??= {})[field.closest("[data-node]").dataset.node] ??= { kind: "agent", model: "" });
  if (field.dataset.sets === "lane") {
    const before = binding.lane ?? plan;
    const old = [...field.options].find((option) => option.value === `${before.harness} ${before.provider}`);
    // The old provider's key must not go to the new provider, whose own key needs no declaration.
    const [oldNames, newNames] = [old, field.selectedOptions[0]].map((lane) => lane?.dataset.variables.split(" ") ?? []);
    for (const [key, names] of Object.entries(binding.connections ?? {})) {
      const kept = names.filter((name) => !oldNames.includes(name) || newNames.includes(name));
      binding.connections[key] = kept.length > 0 ? kept : undefined;
    }
    const [harness, provider] = field.value.split(" ");
    binding.lane = harness === plan.harness && provider === plan.provider ? undefined : { harness, provider };
  } else if (field.dataset.sets === "model") {
    binding.model = field.value.trim();
  } else {
    binding.effort = field.value || undefined;
  }
  runtime.value = JSON.stringify(plan, null, 2);
}

form.addEventListener("input", async ({ target }) => {
  if (target === name || target.name === "scope") return;
  try {
    if (target.dataset.sets) bind(target);
    if (target.files?.[0]) {
      form.elements[target.dataset.fills].value = await target.files[0].text();
      target.value = "";
    }
    changed();
  } catch (error) {
    showError(form, error);
  }
});

// The form can be used before this script has loaded.
for (const field of fields()) if (field.value !== rendered(field)) field.dispatchEvent(new Event("input", { bubbles: true }));

review.addEventListener("click", ({ target }) => target.id === "fit" && check(true));

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  clearTimeout(debounceTimer);
  const focused = document.activeElement;
  form.inert = true;
  await check();
  const scoped = (form.elements.scope?.value ?? "") + name.value.trim();
  const revision = `/ui/profiles/${scoped}` === form.dataset.address ? form.dataset.revision : undefined;
  try {
    const { page } = JSON.parse(await fetchText("/ui/profiles/-/save", { body: { name: scoped, revision, draft: draft() } }));
    isSaved = true;
    location.assign(page);
  } catch (error) {
    form.inert = false;
    focused.focus();
    showError(form, error);
  }
});

addEventListener("beforeunload", (event) => isSaved || event.preventDefault());
// A page that the Back button restores would edit an outdated revision.
addEventListener("pageshow", (event) => event.persisted && location.reload());
