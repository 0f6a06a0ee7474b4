// Zooming, panning and the scale bar, which the maps and the viewer share.

const DRAG_THRESHOLD_PX = 4;
const MAX_BAR_WIDTH_PX = 120;

/** The content point (x, y) is at the centre of an element, and one content unit is `scale` CSS pixels. */
export class Viewport {
  x = 0;
  y = 0;
  scale = 1;
  minScale = 0;
  maxScale = Infinity;

  constructor(onChange) {
    this.onChange = onChange;
  }

  fitBox([left, top, width, height], element) {
    const { width: screenWidth, height: screenHeight } = element.getBoundingClientRect();
    this.scale = Math.min(screenWidth / width, screenHeight / height, this.maxScale);
    [this.x, this.y] = [left + width / 2, top + height / 2];
    this.onChange();
  }

  getVisibleBox(element) {
    const { width, height } = element.getBoundingClientRect();
    return [this.x - width / 2 / this.scale, this.y - height / 2 / this.scale, width / this.scale, height / this.scale];
  }

  locatePointer(event, element) {
    const bounds = element.getBoundingClientRect();
    const [left, top] = this.getVisibleBox(element);
    return [left + (event.clientX - bounds.left) / this.scale, top + (event.clientY - bounds.top) / this.scale];
  }

  zoomAround(factor, [x, y] = [this.x, this.y]) {
    const scale = Math.min(Math.max(this.scale * factor, this.minScale), this.maxScale);
    [this.x, this.y] = [x + ((this.x - x) * this.scale) / scale, y + ((this.y - y) * this.scale) / scale];
    this.scale = scale;
    this.onChange();
  }

  /** `onClick` gets a press that did not move. `canPan` may reserve a press for something else. */
  attachTo(element, { onClick, canPan = () => true }) {
    let drag = null;
    element.addEventListener("wheel", (event) => {
      event.preventDefault();
      this.zoomAround(Math.exp(-event.deltaY * (event.deltaMode ? 0.06 : 0.002)), this.locatePointer(event, element));
    });
    element.addEventListener("pointerdown", (event) => {
      if (event.button === 2 || !canPan(event)) return;
      element.setPointerCapture(event.pointerId);
      drag = { start: event, x: this.x, y: this.y, hasMoved: false };
    });
    element.addEventListener("pointermove", (event) => {
      if (!drag) return;
      const [dx, dy] = [event.clientX - drag.start.clientX, event.clientY - drag.start.clientY];
      drag.hasMoved ||= Math.hypot(dx, dy) > DRAG_THRESHOLD_PX;
      if (!drag.hasMoved) return;
      [this.x, this.y] = [drag.x - dx / this.scale, drag.y - dy / this.scale];
      this.onChange();
    });
    element.addEventListener("pointerup", (event) => {
      if (drag && !drag.hasMoved) onClick(this.locatePointer(event, element));
      drag = null;
    });
    element.addEventListener("pointercancel", () => (drag = null));
  }
}

/** Give `bar` a round length. `unitNm` is the size of one content unit; without it, the length is in pixels. */
export function drawScaleBar(bar, scale, unitNm) {
  const longest = (MAX_BAR_WIDTH_PX / scale) * (unitNm || 1);
  const magnitude = 10 ** Math.floor(Math.log10(longest));
  const length = magnitude * ([5, 2].find((factor) => factor * magnitude <= longest) ?? 1);
  const [divisor, unit] = !unitNm ? [1, "px"] : length >= 1e6 ? [1e6, "mm"] : length >= 1e3 ? [1e3, "µm"] : [1, "nm"];
  bar.style.width = `${(length / (unitNm || 1)) * scale}px`;
  bar.textContent = `${Number((length / divisor).toPrecision(1))} ${unit}`;
}
