// The viewer's panels, which show one frame's layers under one zoom.
import { getElement } from "./dom.js";
import { FrameLayer } from "./frame_layers.js";
import { Viewport, drawScaleBar } from "./viewport.js";

const BLINK_INTERVAL_MS = 400;
const DETAIL_DELAY_MS = 150;
const MAX_SCALE = 40;
const MIN_DEFECT_VIEW_PX = 110;
const BOX_MARGIN_PX = 7;

export class Panels {
  boxes = []; // each is {box, isSelected, isNuisance}
  strokes = [];
  showsBoxes = true;
  brushRadius = null; // set while a miss is being painted

  constructor(frame, onClick) {
    this.frame = frame;
    this.figures = [...getElement("panels").children];
    this.viewport = new Viewport(() => this.draw());
    this.viewport.maxScale = MAX_SCALE;
    this.viewport.minScale = 100 / Math.max(...frame.shape);
    const names = this.figures.map((figure) => figure.dataset.layer);
    this.layers = Object.fromEntries(names.map((name) => [name, new FrameLayer(frame.id, name, frame.shape, () => this.draw())]));
    for (const figure of this.figures) {
      this.viewport.attachTo(figure, { onClick, canPan: (event) => !this.brushRadius || event.button === 1 || event.shiftKey });
      figure.addEventListener("dblclick", () => this.brushRadius || figure.classList.toggle("enlarged"));
      figure.addEventListener("pointerdown", (event) => this.startStroke(event, figure));
      figure.addEventListener("pointermove", (event) => this.trackPointer(event, figure));
      new ResizeObserver(() => this.draw()).observe(figure);
    }
  }

  get visibleFigure() {
    return this.figures.find((figure) => figure.clientWidth);
  }

  showFrame() {
    this.viewport.fitBox([0, 0, this.frame.shape[1], this.frame.shape[0]], this.visibleFigure);
  }

  showBox([left, top, width, height]) {
    const side = Math.max(MIN_DEFECT_VIEW_PX, 2 * width, 2 * height);
    const viewport = this.viewport;
    viewport.fitBox([left + (width - side) / 2, top + (height - side) / 2, side, side], this.visibleFigure);
    // A defect at the frame's edge is shown off centre, so that most of the view is still inside the frame.
    const [, , viewWidth, viewHeight] = viewport.getVisibleBox(this.visibleFigure);
    const clampCentre = (centre, view, size) => (view > size ? size / 2 : Math.min(Math.max(centre, view / 3), size - view / 3));
    viewport.x = clampCentre(viewport.x, viewWidth, this.frame.shape[1]);
    viewport.y = clampCentre(viewport.y, viewHeight, this.frame.shape[0]);
    this.draw();
  }

  /** While it is on, the frame's panel alternates with the reference. */
  setBlinking(isBlinking) {
    const showLayer = (name) => {
      this.figures[0].dataset.layer = name;
      this.figures[0].querySelector("figcaption").textContent = name === "frame" ? "Frame" : "Reference";
      this.draw();
    };
    clearInterval(this.blinkTimer);
    showLayer(isBlinking ? "reference" : "frame");
    if (!isBlinking) return;
    this.blinkTimer = setInterval(() => showLayer(this.figures[0].dataset.layer === "frame" ? "reference" : "frame"), BLINK_INTERVAL_MS);
  }

  startStroke(event, figure) {
    this.stroke = null;
    if (!this.brushRadius || event.button !== 0 || event.shiftKey) return;
    figure.setPointerCapture(event.pointerId);
    this.strokes.push((this.stroke = { radius: this.brushRadius, points: [] }));
    this.trackPointer(event, figure);
  }

  trackPointer(event, figure) {
    const [x, y] = this.viewport.locatePointer(event, figure);
    getElement("pointer-position").textContent = `x ${Math.floor(x)}, y ${Math.floor(y)} px · ${Math.round(100 * this.viewport.scale)}%`;
    if (!(event.buttons && this.stroke)) return;
    this.stroke.points.push([x, y].map((value) => Math.round(10 * value) / 10));
    this.draw();
  }

  draw() {
    for (const figure of this.figures) if (figure.clientWidth) this.drawFigure(figure);
    const visibleBox = this.viewport.getVisibleBox(this.visibleFigure);
    clearTimeout(this.detailTimer);
    this.detailTimer = setTimeout(() => Object.values(this.layers).forEach((layer) => layer.loadDetail(visibleBox)), DETAIL_DELAY_MS);
  }

  drawFigure(figure) {
    const canvas = figure.querySelector("canvas");
    [canvas.width, canvas.height] = [figure.clientWidth * devicePixelRatio, figure.clientHeight * devicePixelRatio];
    const [context, { scale }] = [canvas.getContext("2d"), this.viewport];
    const [left, top] = this.viewport.getVisibleBox(figure);
    context.scale(scale * devicePixelRatio, scale * devicePixelRatio);
    context.translate(-left, -top);
    context.imageSmoothingEnabled = scale < 4; // beyond that, the pixels themselves are of interest
    this.layers[figure.dataset.layer].draw(context);

    const margin = BOX_MARGIN_PX / scale;
    for (const { box: [x, y, width, height], isSelected, isNuisance } of this.showsBoxes ? this.boxes : []) {
      context.strokeStyle = isSelected ? "#ffd60a" : isNuisance ? "#94a0b3" : "#ff7b72";
      context.lineWidth = (isSelected ? 1.5 : 1) / scale;
      context.strokeRect(x - margin, y - margin, width + 2 * margin, height + 2 * margin);
    }
    Object.assign(context, { strokeStyle: "#3cdc8c99", lineCap: "round", lineJoin: "round" });
    for (const { radius, points } of this.strokes) {
      context.lineWidth = 2 * radius;
      context.stroke(new Path2D(`M${points.join("L")}h0.01`));
    }
    drawScaleBar(figure.querySelector(".scale-bar"), scale, this.frame.pixelSizeNm);
  }
}
