// The form for a new run: it remembers the last choices, and asks for a token when a refusal calls for one.

const REMEMBERED = ["repository", "workflow", "delivery"];
const ISSUE_ON_A_FORGE = /^\S+\/(issues|pulls?|merge_requests|work_items)\/\d+\S*$/;

const form = document.querySelector("#new-run");
const { task, repository, workflow, delivery, token, "token/host": host, "token/kind": kind } = form.elements;

function showWorkflow() {
  const chosen = workflow.selectedOptions[0];
  const isProfile = chosen.parentElement !== workflow;
  document.querySelector("#description").textContent = chosen.dataset.description;
  document.querySelector("#default-agent").hidden = delivery.disabled = isProfile;
}

function showUser() {
  const label = document.querySelector("#user");
  const { user } = kind.selectedOptions[0].dataset;
  label.querySelector("span").textContent = user ?? "";
  label.hidden = label.control.disabled = !user;
}

for (const name of REMEMBERED) {
  const field = form.elements[name];
  const last = localStorage.getItem(`new-run/${name}`);
  // A profile may have been deleted since.
  const isOffered = !field.options || [...field.options].some((option) => option.value === last);
  if (last !== null && isOffered) field.value = last;
}
showWorkflow();
workflow.addEventListener("change", showWorkflow);
kind.addEventListener("change", showUser);

// The last run's repository must not take the place of a pasted issue's own.
const lastRepository = repository.value;
let hasTypedRepository = false;
repository.addEventListener("input", () => (hasTypedRepository = true));
task.addEventListener("input", () => {
  if (!hasTypedRepository) repository.value = ISSUE_ON_A_FORGE.test(task.value.trim()) ? "" : lastRepository;
});

form.addEventListener("accepted", () => {
  for (const name of REMEMBERED) {
    const { value } = form.elements[name];
    if (value || name !== "repository") localStorage.setItem(`new-run/${name}`, value);
  }
});

form.addEventListener("refused", ({ detail: error }) => {
  const needed = error.details?.host;
  // A token that was typed for one host must not be stored for another.
  if (needed !== host.value) form.elements["token/value"].value = "";
  token.hidden = token.disabled = !needed;
  if (needed && needed !== host.value) {
    host.value = needed;
    kind.value = [...kind.options].find((option) => new RegExp(option.dataset.host).test(needed)).value;
    showUser();
  }
  (needed ? token : form.querySelector("[role=alert]")).scrollIntoView({ block: "nearest" });
});
