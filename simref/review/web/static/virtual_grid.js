// A scrolling grid that has elements only for the items in view, so that its length does not matter.

const CAPTION_HEIGHT_PX = 20;
const OVERSCAN_ROWS = 2;

export class VirtualGrid {
  elements = new Map(); // by index
  length = 0;

  /** `createItem` returns the element for an index. `onScrolled` is called after each change of `elements`. */
  constructor(scroller, content, { createItem, onScrolled }) {
    Object.assign(this, { scroller, content, createItem, onScrolled });
    scroller.addEventListener("scroll", () => this.renderItems());
  }

  /** Lay out `length` items, each at least `minWidth` wide. */
  layOut(length, minWidth) {
    const topIndex = this.length && Math.round(this.scroller.scrollTop / this.itemHeight) * this.columnCount;
    this.length = length;
    this.columnCount = Math.max(Math.floor(this.content.clientWidth / minWidth), 1);
    this.itemWidth = Math.floor(this.content.clientWidth / this.columnCount);
    this.itemHeight = this.itemWidth + CAPTION_HEIGHT_PX;
    this.content.style.setProperty("--tile-width", `${this.itemWidth}px`);
    this.content.style.setProperty("--tile-height", `${this.itemHeight}px`);
    this.content.style.height = `${Math.ceil(length / this.columnCount) * this.itemHeight}px`;
    this.content.replaceChildren();
    this.elements.clear();
    this.scroller.scrollTop = this.getTop(topIndex);
    this.renderItems();
  }

  get pageLength() {
    return Math.max(Math.floor(this.scroller.clientHeight / this.itemHeight), 1) * this.columnCount;
  }

  getTop(index) {
    return Math.floor(index / this.columnCount) * this.itemHeight;
  }

  scrollToItem(index) {
    const { scrollTop, clientHeight } = this.scroller;
    const top = this.getTop(index);
    this.scroller.scrollTop = Math.min(Math.max(scrollTop, top + this.itemHeight + CAPTION_HEIGHT_PX - clientHeight), top);
    this.renderItems();
  }

  renderItems() {
    const { scrollTop, clientHeight } = this.scroller;
    const start = Math.max(Math.floor(scrollTop / this.itemHeight) - OVERSCAN_ROWS, 0) * this.columnCount;
    const stop = Math.min((Math.ceil((scrollTop + clientHeight) / this.itemHeight) + OVERSCAN_ROWS) * this.columnCount, this.length);
    for (const [index, element] of this.elements) {
      if (index >= start && index < stop) continue;
      element.querySelector("img").removeAttribute("src"); // cancels its download
      element.remove();
      this.elements.delete(index);
    }
    for (let index = start; index < stop; index += 1) {
      if (this.elements.has(index)) continue;
      const element = this.createItem(index);
      element.style.translate = `${(index % this.columnCount) * this.itemWidth}px ${this.getTop(index)}px`;
      this.elements.set(index, element);
      this.content.append(element);
    }
    this.onScrolled();
  }
}
