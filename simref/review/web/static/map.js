// Makes a wafer map zoomable, and its defects and dies clickable.
import { createElement, formatCount, getElement } from "./dom.js";
import { Viewport, drawScaleBar } from "./viewport.js";

const PICK_RADIUS_PX = 7;
const MAX_SCALE = 50_000; // CSS pixels per millimetre
const MIN_FITTED_SIDE_MM = 0.005;

const frame = getElement("map-frame");
const [tooltip, scaleBar] = [frame.querySelector(".tooltip"), frame.querySelector(".scale-bar")];
const viewport = new Viewport(drawMap);
let map, wholeBox, points, dies, highlightedPattern;

function drawMap() {
  if (!map) return;
  map.setAttribute("viewBox", viewport.getVisibleBox(frame).join(" "));
  scaleBar.hidden = map.dataset.toScale === "0";
  drawScaleBar(scaleBar, viewport.scale, 1e6);
  map.classList.toggle("highlighting", Boolean(highlightedPattern));
  for (const layer of map.querySelectorAll(".points")) layer.classList.toggle("highlighted", layer.dataset.pattern === highlightedPattern);
}

function fitMap() {
  viewport.fitBox(wholeBox, frame);
  [viewport.minScale, viewport.maxScale] = [viewport.scale, MAX_SCALE];
}

function fitDefects() {
  if (!points.length) return;
  const [[left, right], [top, bottom]] = ["x", "y"].map((axis) => [Math.min, Math.max].map((pick) => pick(...points.map((point) => point[axis]))));
  const side = 1.25 * Math.max(right - left, bottom - top, MIN_FITTED_SIDE_MM);
  if (side < Math.max(...wholeBox.slice(2))) viewport.fitBox([(left + right - side) / 2, (top + bottom - side) / 2, side, side], frame);
  else fitMap();
}

function readMap() {
  map = getElement("map");
  if (!map) return;
  dies = JSON.parse(getElement("map-dies").textContent);
  points = [...map.querySelectorAll(".points")].flatMap((layer) => {
    const ids = layer.dataset.ids.split(" ");
    const positions = layer.getAttribute("d").matchAll(/M(\S+) (\S+?)h/g);
    return Array.from(positions, ([, x, y], index) => ({ x: +x, y: +y, id: ids[index], label: layer.dataset.label }));
  });
  if (wholeBox) return drawMap();
  wholeBox = map.getAttribute("viewBox").split(" ").map(Number);
  frame.querySelector(".map-buttons").hidden = false;
  fitMap();
  // If one site of each die is imaged, all the defects would otherwise be one dot.
  if (map.dataset.stacking === "die") fitDefects();
}

/** Return the link and the tooltip's contents of the defect, or else the die, at a position. */
function findTarget([x, y]) {
  if (!map) return null;
  const measureDistance = (point) => Math.hypot(point.x - x, point.y - y);
  const nearby = points.filter((point) => measureDistance(point) < PICK_RADIUS_PX / viewport.scale);
  if (nearby.length) {
    const { id, label } = nearby.reduce((best, point) => (measureDistance(point) < measureDistance(best) ? point : best));
    const text = nearby.length > 1 ? `${label}\n${formatCount(nearby.length, "defect")} here` : label;
    return { url: `/defects/${id}`, image: `/defects/${id}/thumbnail`, text };
  }
  const [width, height] = dies.size;
  const cell = dies.cells.find(([, left, top]) => x >= left && x < left + width && y >= top && y < top + height);
  if (!cell) return null;
  const [[dieX, dieY], , , , defectCount, inspectedCount, uninspectedCount] = cell;
  const gaps = uninspectedCount ? `\n${formatCount(uninspectedCount, "frame")} not inspected` : "";
  return {
    url: `${defectCount ? map.dataset.gallery : map.dataset.frames}&die_x=${dieX}&die_y=${dieY}`,
    text: `Die (${dieX}, ${dieY})\n${formatCount(defectCount, "defect")} in ${formatCount(inspectedCount, "frame")}${gaps}`,
  };
}

frame.addEventListener("pointermove", (event) => {
  const target = event.buttons || event.target.matches("button") ? null : findTarget(viewport.locatePointer(event, frame));
  frame.style.cursor = target ? "pointer" : "";
  tooltip.hidden = !target;
  if (!target) return;
  if (tooltip.dataset.url !== target.url) {
    tooltip.dataset.url = target.url;
    tooltip.replaceChildren(...(target.image ? [createElement("img", { src: target.image, alt: "" })] : []), target.text);
  }
  tooltip.style.left = `${event.clientX + 14}px`;
  tooltip.style.top = `${Math.min(event.clientY + 14, innerHeight - tooltip.offsetHeight - 8)}px`;
});
frame.addEventListener("pointerleave", () => (tooltip.hidden = true));
getElement("fit-map").addEventListener("click", fitMap);
getElement("fit-defects").addEventListener("click", fitDefects);
viewport.attachTo(frame, {
  canPan: (event) => !event.target.matches("button"),
  onClick(position) {
    const target = findTarget(position);
    if (target) location.assign(target.url);
  },
});
document.addEventListener("pointerover", (event) => {
  const pattern = event.target.closest("[data-highlight]")?.dataset.highlight;
  if (pattern === highlightedPattern) return;
  highlightedPattern = pattern;
  drawMap();
});
document.addEventListener("refreshed", readMap);
window.addEventListener("resize", () => map && fitMap());
readMap();
