// The default agent's form: it asks only for the fields that the chosen agent needs.

const form = document.querySelector("#agent");

function showFields() {
  const needed = form.elements.lane.selectedOptions[0].dataset.fields.split(" ");
  for (const label of form.querySelectorAll("[data-field]")) {
    label.hidden = label.control.disabled = !needed.includes(label.dataset.field);
  }
}

form.elements.lane.addEventListener("change", showFields);
showFields();
