// The sensitivity slider. The counts of every step are in the page, and only the frames are fetched.
import { fetchDocument, showError } from "./api.js";
import { formatCount, getElement } from "./dom.js";

const LOAD_DELAY_MS = 120;
const THUMB_WIDTH_PX = 16;

const slider = getElement("sensitivity");
const bars = [...getElement("step-chart").children];
let loadTimer;

async function loadChangedFrames(bar) {
  history.replaceState(null, "", `/tune?recipe=${slider.dataset.recipe}&value=${bar.dataset.value}`);
  const fragment = await fetchDocument(`/recipes/${slider.dataset.recipe}/changes?value=${bar.dataset.value}`);
  if (bar === bars[slider.value]) getElement("changed-frames").replaceChildren(...fragment.body.children);
}

function showStep() {
  const bar = bars[slider.value];
  const step = JSON.parse(bar.dataset.step);
  for (const other of bars) other.classList.toggle("chosen", other === bar);
  slider.ariaValueText = bar.dataset.value;
  for (const element of document.querySelectorAll("[data-field]")) {
    const [{ field }, { tone }] = [element.dataset, element.parentElement.dataset];
    element.textContent = field === "value" ? bar.dataset.value : formatCount(step[field]);
    if (tone) element.parentElement.classList.toggle(tone, step[field] > 0);
  }
  clearTimeout(loadTimer);
  loadTimer = setTimeout(() => loadChangedFrames(bar).catch(showError), LOAD_DELAY_MS);
}

slider.style.width = `calc(${100 - 100 / bars.length}% + ${THUMB_WIDTH_PX}px)`; // puts the thumb under its bar
slider.addEventListener("input", showStep);
bars.forEach((bar, index) => {
  bar.addEventListener("click", () => {
    slider.value = index;
    showStep();
  });
});
showStep();
