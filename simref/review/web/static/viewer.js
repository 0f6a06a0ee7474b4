// The viewer: its toolbar, the list of the frame's defects, and judging or painting them.
import { showToast } from "./api.js";
import { createElement, getElement, listenForKeys } from "./dom.js";
import { connectPalette, createClassLabel, formatScore, saveAction, showDefectDetails, waitForChanges } from "./judging.js";
import { Panels } from "./panels.js";
import { refreshRegions } from "./refresh.js";

const PICK_MARGIN_PX = 10;
const ZOOM_STEP = 1.5;

const frame = JSON.parse(getElement("frame-data").textContent);
const defects = new Map(frame.defects.map((defect) => [defect.id, defect]));
const panels = frame.shape && new Panels(frame, selectAtPosition);
let selectedId = defects.has(frame.defectId) ? frame.defectId : frame.defects[0]?.id;

function drawDefects() {
  getElement("defect-section").hidden = !defects.size;
  getElement("defect-list").replaceChildren(
    ...[...defects.values()].map((defect) => {
      const summary = createElement("small", {}, `${defect.reviewer ? "✓ " : ""}${defect.size} · ${formatScore(defect)}`);
      const onclick = () => selectDefect(defect.id, { shouldZoom: true });
      return createElement("button", { onclick, ariaCurrent: defect.id === selectedId }, createClassLabel(defect.class_name), summary);
    }),
  );
  if (defects.has(selectedId)) showDefectDetails(defects.get(selectedId), { withWafer: false });
  if (!panels) return;
  panels.boxes = [...defects.values()].map(({ id, box, is_nuisance }) => ({ box, isSelected: id === selectedId, isNuisance: is_nuisance }));
  panels.draw();
}

function selectDefect(id, { shouldZoom }) {
  selectedId = id;
  history.replaceState(null, "", defects.has(id) ? `/defects/${id}` : `/frames/${frame.id}`);
  drawDefects();
  if (shouldZoom) panels?.showBox(defects.get(id).box);
}

function selectAtPosition([x, y]) {
  const margin = PICK_MARGIN_PX / panels.viewport.scale;
  const [smallest] = [...defects.values()]
    .filter(({ box: [left, top, width, height] }) => x > left - margin && x < left + width + margin && y > top - margin && y < top + height + margin)
    .sort((first, second) => first.box[2] * first.box[3] - second.box[2] * second.box[3]);
  if (smallest) selectDefect(smallest.id, { shouldZoom: false });
}

function applyChange(changedDefects) {
  for (const defect of changedDefects.filter(({ frame_id }) => frame_id === frame.id)) {
    if (defect.score === null && defect.reviewer === null) defects.delete(defect.id); // a painting was undone
    else defects.set((selectedId = defect.id), defect);
  }
  selectDefect(defects.has(selectedId) ? selectedId : [...defects.keys()][0], { shouldZoom: false });
  panels?.layers.mask.reload();
  refreshRegions().catch(() => {});
}

function setPainting(isPainting) {
  getElement("paint").ariaPressed = isPainting;
  getElement("paint-bar").hidden = !isPainting;
  getElement("panels").classList.toggle("painting", isPainting);
  Object.assign(panels, { brushRadius: isPainting ? Number(getElement("brush").value) : null, strokes: [] });
  panels.draw();
}

function chooseClass(className) {
  if (panels?.strokes.length) {
    saveAction("/api/paint", { frame_id: frame.id, strokes: panels.strokes, class_name: className ?? "unknown" }, (changedDefects) => {
      setPainting(false);
      applyChange(changedDefects);
    });
  } else if (defects.has(selectedId) && !panels?.brushRadius) {
    saveAction("/api/judge", { defect_ids: [selectedId], class_name: className }, applyChange);
  } else {
    showToast("Paint over the missed defect first.");
  }
}

function connectToolbar() {
  const connectToggle = (id, setState) => {
    getElement(id).addEventListener("click", ({ currentTarget }) => {
      currentTarget.ariaPressed = currentTarget.ariaPressed !== "true";
      setState(currentTarget.ariaPressed === "true");
      panels.draw();
    });
  };
  connectToggle("blink", (isOn) => panels.setBlinking(isOn));
  connectToggle("outlines", (isOn) => (panels.showsBoxes = isOn));
  connectToggle("paint", setPainting);
  getElement("fit").addEventListener("click", () => panels.showFrame());
  getElement("cancel-paint").addEventListener("click", () => setPainting(false));
  getElement("brush").addEventListener("input", ({ target }) => (panels.brushRadius = Number(target.value)));
}

/** The arrows follow the order of the gallery from which the defect was opened. */
function connectNeighbours() {
  const galleryIds = JSON.parse(sessionStorage.getItem("simref-gallery") ?? "[]");
  const index = galleryIds.indexOf(frame.defectId);
  for (const [id, offset] of index < 0 ? [] : [["previous", -1], ["next", 1]]) {
    const neighbourId = galleryIds[index + offset];
    const onclick = () => waitForChanges().then(() => location.replace(`/defects/${neighbourId}`));
    Object.assign(getElement(id), { hidden: false, disabled: !neighbourId, onclick });
  }
}

listenForKeys((key, event) => {
  const zoomFactor = { "+": ZOOM_STEP, "=": ZOOM_STEP, "-": 1 / ZOOM_STEP }[key];
  if (zoomFactor) panels?.viewport.zoomAround(zoomFactor);
  if (key.startsWith("Arrow") && event.target.matches("input")) return false;
  const button = [...document.querySelectorAll("[data-shortcut]")].find((candidate) => candidate.dataset.shortcut === key);
  button?.click();
  return Boolean(button || zoomFactor);
});
connectPalette({ onChoose: chooseClass, onUndone: applyChange });
connectNeighbours();
drawDefects();
if (panels) {
  connectToolbar();
  if (defects.has(frame.defectId)) panels.showBox(defects.get(frame.defectId).box);
  else panels.showFrame();
}
