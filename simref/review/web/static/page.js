// What every page does.
import { refreshPeriodically } from "./refresh.js";
import "./reviewer.js";

for (const form of document.querySelectorAll("form[data-submit-on-change]")) {
  form.addEventListener("change", () => form.requestSubmit());
  // Empty fields are left out, so that the URL is fit to share.
  form.addEventListener("formdata", ({ formData }) => {
    for (const [name, value] of [...formData]) if (!value) formData.delete(name);
  });
}

for (const button of document.querySelectorAll("[data-needs-selection]")) {
  const updateButton = () => (button.disabled = !button.form.querySelector(":checked"));
  button.form.addEventListener("change", updateButton);
  window.addEventListener("pageshow", updateButton);
}

refreshPeriodically();
