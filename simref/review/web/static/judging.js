// The class palette, its keys, and the undo stack, which the gallery and the viewer share.
import { postJson, showError, showToast } from "./api.js";
import { createElement, formatCount, getElement, listenForKeys, showDialog } from "./dom.js";
import { getReviewer } from "./reviewer.js";

const UNDO_STORAGE_KEY = "simref-undo";
const MAX_UNDO_COUNT = 500;

// Changes are sent one at a time, so that quick key presses are stored in the order that they were made.
let queue = Promise.resolve();
let pendingCount = 0;

export const hasPendingChanges = () => pendingCount > 0;
export const waitForChanges = () => queue;

function enqueueChange(sendChange) {
  pendingCount += 1;
  queue = queue
    .then(async () => sendChange(await getReviewer()))
    .catch((error) => showError(new Error(`Not saved: ${error.message}`)))
    .finally(() => (pendingCount -= 1));
  return queue;
}

const readUndoStack = () => JSON.parse(sessionStorage.getItem(UNDO_STORAGE_KEY) ?? "[]");
const writeUndoStack = (stack) => sessionStorage.setItem(UNDO_STORAGE_KEY, JSON.stringify(stack.slice(-MAX_UNDO_COUNT)));

export function describeClass(name) {
  const button = [...document.querySelectorAll("[data-class]")].find((candidate) => candidate.dataset.class === name);
  return { label: button?.dataset.label ?? name, colour: button?.dataset.colour ?? "colour-unknown" };
}

export function createClassLabel(name) {
  const { label, colour } = describeClass(name);
  return createElement("span", { className: `class-label ${colour}` }, label);
}

export const formatScore = (defect) => defect.score?.toFixed(2) ?? "painted";

export function showDefectDetails(defect, { withWafer }) {
  const confidence = defect.confidence === null ? "" : `, ${Math.round(100 * defect.confidence)}%`;
  const rows = [
    ["Size", `${defect.size} · score ${formatScore(defect)}`],
    ["Recipe", defect.score === null ? "missed it" : describeClass(defect.automatic_class).label + confidence],
    ["Reviewed", defect.reviewer && `${defect.reviewer}, ${defect.judged_at}`],
    ["Wafer", withWafer && createElement("a", { href: `/wafers/${defect.wafer_id}` }, defect.wafer)],
    ["Die", defect.die && [defect.die, defect.position].filter(Boolean).join(" at ")],
    ["Pattern", defect.pattern],
  ].filter(([, value]) => value);
  getElement("defect-details").replaceChildren(...rows.flatMap(([name, value]) => [createElement("dt", {}, name), createElement("dd", {}, value)]));
}

/** Send a judgement or a painting. `onSaved` gets the changed defects. */
export function saveAction(url, body, onSaved) {
  return enqueueChange(async (reviewer) => {
    const outcome = await postJson(url, { ...body, reviewer });
    writeUndoStack([...readUndoStack(), outcome.action_id]);
    onSaved(outcome.defects);
    const notes = [];
    if (outcome.overruled_reviewers.length) notes.push(` This replaces the judgement of ${outcome.overruled_reviewers.join(", ")}.`);
    if (outcome.frames_without_pixels) notes.push(` No pixels are stored for ${formatCount(outcome.frames_without_pixels, "frame")}, so the recipe cannot learn from them.`);
    const change = body.class_name === null ? "accepted" : `saved as ${describeClass(body.class_name).label}`;
    showToast(`${formatCount(outcome.defects.length, "defect")} ${change}.${notes.join("")}`, notes.length ? "warn" : "");
  });
}

export function undoAction(actionId, onUndone) {
  return enqueueChange(async (reviewer) => {
    actionId ??= readUndoStack().at(-1);
    if (actionId === undefined) return showToast("There is nothing to undo in this tab.");
    const { defects } = await postJson("/api/undo", { reviewer, action_id: actionId });
    writeUndoStack(readUndoStack().filter((other) => other !== actionId));
    await onUndone(defects);
    showToast(`Undone for ${formatCount(defects.length, "defect")}.`);
  });
}

async function addClass() {
  const fields = await showDialog(getElement("class-dialog"));
  if (!fields) return;
  await postJson("/api/classes", { name: fields.className.value, is_nuisance: fields.nuisance.checked });
  await waitForChanges();
  location.reload();
}

/** `onChoose` gets a class name, or null to accept each defect's class. */
export function connectPalette({ onChoose, onUndone }) {
  const buttons = [...document.querySelectorAll("#palette [data-key]")];
  for (const button of buttons) {
    button.addEventListener("click", () => ("undo" in button.dataset ? undoAction(null, onUndone) : onChoose(button.dataset.class ?? null)));
    button.addEventListener("mousedown", (event) => event.preventDefault()); // with the focus, it would take Enter
  }
  getElement("add-class")?.addEventListener("click", () => addClass().catch(showError));
  listenForKeys((key, event) => {
    const button = buttons.find((candidate) => candidate.dataset.key === (key === "Control+Z" ? "U" : key));
    if (!event.repeat) button?.click();
    return Boolean(button);
  });
}

window.addEventListener("beforeunload", (event) => hasPendingChanges() && event.preventDefault());
