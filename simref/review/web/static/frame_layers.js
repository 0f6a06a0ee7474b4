// Loads a frame's layers. A large frame comes downscaled, with the part in view at full detail.
import { showError } from "./api.js";

const MAX_SIDE_PX = 2048;

export class FrameLayer {
  whole = null; // these two are {image, box}
  detail = null;
  version = 0;

  constructor(frameId, name, [height, width], onLoad) {
    Object.assign(this, { frameId, name, width, height, onLoad });
    this.loadPart("whole", [0, 0, width, height]);
  }

  async loadPart(part, box) {
    const image = new Image();
    const url = `/frames/${this.frameId}/image?layer=${this.name}&box=${box.join("&box=")}&version=${this.version}`;
    if (this[`${part}Url`] === url) return;
    image.src = this[`${part}Url`] = url;
    const isLoaded = await image.decode().then(() => true, () => false);
    if (this[`${part}Url`] !== url) return;
    if (!isLoaded) return showError(new Error(`the ${this.name} image could not be loaded; reload the page`));
    this[part] = { image, box };
    this.onLoad();
  }

  reload() {
    this.version += 1;
    this.detail = null;
    this.loadPart("whole", [0, 0, this.width, this.height]);
  }

  loadDetail([left, top, width, height]) {
    if (Math.max(this.width, this.height) <= MAX_SIDE_PX) return;
    const [x, y] = [left, top].map((value) => Math.max(Math.floor(value), 0));
    const box = [x, y, Math.min(Math.ceil(left + width), this.width) - x, Math.min(Math.ceil(top + height), this.height) - y];
    if (box[2] > 0 && box[3] > 0) this.loadPart("detail", box);
  }

  draw(context) {
    for (const part of [this.whole, this.detail]) if (part) context.drawImage(part.image, ...part.box);
  }
}
