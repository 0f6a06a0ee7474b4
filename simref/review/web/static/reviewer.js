// The name that judgements carry. The browser remembers it.
import { getElement, showDialog } from "./dom.js";

const STORAGE_KEY = "simref-reviewer";
const button = getElement("reviewer-button");

async function askForName() {
  const dialog = getElement("reviewer-dialog");
  dialog.querySelector("input").value = localStorage.getItem(STORAGE_KEY) ?? "";
  const fields = await showDialog(dialog);
  if (fields) localStorage.setItem(STORAGE_KEY, (button.textContent = fields.reviewer.value.trim()));
}

export async function getReviewer() {
  if (!localStorage.getItem(STORAGE_KEY)) await askForName();
  const name = localStorage.getItem(STORAGE_KEY);
  if (!name) throw new Error("a name is required");
  return name;
}

button.textContent = localStorage.getItem(STORAGE_KEY) ?? button.textContent;
button.addEventListener("click", askForName);
