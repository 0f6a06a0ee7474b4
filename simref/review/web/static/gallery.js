// The gallery: selection, keys and the preview.
import { fetchJson, showError } from "./api.js";
import { createElement, formatCount, getElement, listenForKeys } from "./dom.js";
import { connectPalette, createClassLabel, formatScore, hasPendingChanges, saveAction, showDefectDetails, waitForChanges } from "./judging.js";
import { VirtualGrid } from "./virtual_grid.js";

const LOAD_DELAY_MS = 40;
const MAX_IDS_PER_REQUEST = 500;
const VIEWER_NEIGHBOUR_COUNT = 1000;

const sizeSlider = getElement("tile-size");
const defects = new Map(); // by id
const grid = new VirtualGrid(getElement("gallery"), getElement("tiles"), { createItem: createTile, onScrolled: scheduleLoad });
let selection = new Set(); // of indices
let [focusIndex, anchorIndex, changeCount, loadTimer] = [0, 0, 0, null];
let [ids, isTruncated] = [[], false];

function createTile(index) {
  const image = createElement("img", { alt: `Defect ${ids[index]}`, draggable: false, decoding: "async" });
  const tile = createElement("div", { className: "tile", role: "option", id: `defect-${ids[index]}` }, image, createElement("footer"));
  tile.dataset.index = index;
  drawTile(tile, index);
  return tile;
}

function drawTile(tile, index) {
  tile.ariaSelected = selection.has(index);
  tile.classList.toggle("focused", index === focusIndex);
  const defect = defects.get(ids[index]);
  if (!defect || tile.defect === defect) return;
  tile.defect = defect;
  tile.firstChild.src ||= `/defects/${defect.id}/thumbnail`;
  tile.classList.toggle("is-reviewed", defect.reviewer !== null);
  tile.classList.toggle("is-nuisance", defect.is_nuisance);
  const isBySize = new URLSearchParams(location.search).get("sort") === "size";
  tile.lastChild.replaceChildren(createClassLabel(defect.class_name), createElement("small", {}, isBySize ? defect.size : formatScore(defect)));
}

function drawGallery() {
  for (const [index, tile] of grid.elements) drawTile(tile, index);
  const total = `${isTruncated ? "The first " : ""}${formatCount(ids.length, "detection")}`;
  getElement("gallery-count").textContent = ids.length ? `${total} · ${formatCount(selection.size)} selected` : total;
  const defect = defects.get(ids[focusIndex]);
  if (!defect) return;
  getElement("gallery").setAttribute("aria-activedescendant", `defect-${defect.id}`);
  getElement("preview").hidden = false;
  getElement("preview-title").textContent = `Defect ${defect.id}`;
  getElement("preview-link").href = `/defects/${defect.id}`;
  getElement("preview-similar").href = getSimilarUrl();
  showDefectDetails(defect, { withWafer: true });
}

function getSimilarUrl() {
  const parameters = new URLSearchParams(location.search);
  parameters.set("sort", "similarity");
  parameters.set("like", ids[focusIndex]);
  return `/defects?${parameters}`;
}

function storeDefects(changedDefects) {
  for (const defect of changedDefects) defects.set(defect.id, defect);
  drawGallery();
}

/** Loading is delayed, so that nothing is fetched for the rows that a fast scroll or a held key passes. */
function scheduleLoad() {
  loadTimer ??= setTimeout(() => {
    loadTimer = null;
    loadDefects((id) => !defects.has(id)).catch(showError);
    loadPreview();
  }, LOAD_DELAY_MS);
}

async function loadDefects(isNeeded) {
  const neededIds = [focusIndex, ...grid.elements.keys()].map((index) => ids[index]).filter((id) => id && isNeeded(id));
  if (!neededIds.length) return;
  const startChangeCount = changeCount;
  const loaded = await fetchJson(`/api/defects?id=${neededIds.slice(0, MAX_IDS_PER_REQUEST).join("&id=")}`);
  // A judgement that was saved meanwhile is newer than this response.
  storeDefects(loaded.filter((defect) => changeCount === startChangeCount || !defects.has(defect.id)));
}

function loadPreview() {
  if (!ids.length) return;
  history.replaceState(null, "", `#${ids[focusIndex]}`);
  for (const image of document.querySelectorAll("#preview img")) {
    const { layer } = image.dataset;
    const url = `/defects/${ids[focusIndex]}/image?layer=${layer}&size=256${layer === "mask" ? `&change=${changeCount}` : ""}`;
    if (image.getAttribute("src") !== url) image.src = url;
  }
}

function moveFocus(index, { shiftKey = false, ctrlKey = false, metaKey = false } = {}) {
  focusIndex = Math.min(Math.max(index, 0), ids.length - 1);
  if (shiftKey) {
    const first = Math.min(anchorIndex, focusIndex);
    selection = new Set(Array.from({ length: Math.abs(anchorIndex - focusIndex) + 1 }, (_, offset) => first + offset));
  } else {
    anchorIndex = focusIndex;
    if (!(ctrlKey || metaKey)) selection = new Set([focusIndex]);
    else if (!selection.delete(focusIndex)) selection.add(focusIndex);
  }
  grid.scrollToItem(focusIndex);
  drawGallery();
}

function applyChange(changedDefects) {
  changeCount += 1;
  storeDefects(changedDefects);
  scheduleLoad();
}

function judgeSelection(className) {
  if (!selection.size) return;
  saveAction("/api/judge", { defect_ids: [...selection].map((index) => ids[index]), class_name: className }, applyChange);
  moveFocus([...selection].reduce((highest, index) => Math.max(highest, index)) + 1);
}

function rememberNeighbours() {
  const neighbours = ids.slice(Math.max(focusIndex - VIEWER_NEIGHBOUR_COUNT, 0), focusIndex + VIEWER_NEIGHBOUR_COUNT);
  sessionStorage.setItem("simref-gallery", JSON.stringify(neighbours));
}

const navigateTo = (url) => waitForChanges().then(() => location.assign(url));

function handleKey(key, event) {
  if (!ids.length || event.target.matches("input") || (key === "Enter" && event.target.matches("a, button"))) return false;
  const offsets = {
    ArrowLeft: -1, ArrowRight: 1, ArrowUp: -grid.columnCount, ArrowDown: grid.columnCount,
    PageUp: -grid.pageLength, PageDown: grid.pageLength, Home: -ids.length, End: ids.length,
  };
  if (key in offsets) moveFocus(focusIndex + offsets[key], event);
  else if (key === "Control+A") selection = new Set(ids.keys());
  else if (key === "Escape") moveFocus(focusIndex);
  else if (key === "Enter") navigateTo(`/defects/${ids[focusIndex]}`);
  else if (key === "S") navigateTo(getSimilarUrl());
  else return false;
  drawGallery();
  return true;
}

function connectControls() {
  const findTile = (event) => event.target.closest(".tile");
  getElement("tiles").addEventListener("click", (event) => findTile(event) && moveFocus(Number(findTile(event).dataset.index), event));
  getElement("tiles").addEventListener("dblclick", (event) => findTile(event) && navigateTo(`/defects/${ids[focusIndex]}`));
  for (const image of document.querySelectorAll("#preview img")) {
    for (const type of ["load", "error"]) image.addEventListener(type, () => image.parentElement.classList.toggle("absent", type === "error"));
  }
  sizeSlider.value = localStorage.getItem("simref-tile-size") ?? sizeSlider.value;
  sizeSlider.addEventListener("input", () => {
    localStorage.setItem("simref-tile-size", sizeSlider.value);
    grid.layOut(ids.length, Number(sizeSlider.value));
  });
  sizeSlider.addEventListener("pointerup", () => getElement("gallery").focus());
  window.addEventListener("resize", () => grid.layOut(ids.length, Number(sizeSlider.value)));
  window.addEventListener("pagehide", rememberNeighbours);
  // Shows what other reviewers have judged.
  document.addEventListener("refreshed", () => hasPendingChanges() || loadDefects(() => true).catch(() => {}));
  listenForKeys(handleKey);
  connectPalette({
    onChoose: judgeSelection,
    onUndone(changedDefects) {
      applyChange(changedDefects);
      const index = ids.indexOf(changedDefects[0].id);
      if (index >= 0) moveFocus(index);
    },
  });
}

connectControls();
try {
  ({ ids, is_truncated: isTruncated } = await fetchJson(`/api/defect-ids${location.search}`));
  [getElement("gallery").hidden, getElement("gallery-empty").hidden] = [!ids.length, ids.length > 0];
  const startIndex = Math.max(ids.indexOf(Number(location.hash.slice(1))), 0);
  grid.layOut(ids.length, Number(sizeSlider.value));
  getElement("gallery").focus();
  if (ids.length) moveFocus(startIndex);
  drawGallery();
} catch (error) {
  showError(error);
}
