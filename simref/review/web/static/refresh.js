// Keeps the page's `data-live` regions current.
import { fetchDocument } from "./api.js";
import { getElement, patchNode } from "./dom.js";

const STATUS_INTERVAL_MS = 3000;

export async function refreshRegions(url = location.href) {
  const page = await fetchDocument(url);
  for (const region of page.querySelectorAll("[data-live]")) {
    const current = document.querySelector(`[data-live="${region.dataset.live}"]`);
    if (current) patchNode(current, region);
  }
  document.dispatchEvent(new Event("refreshed"));
}

export async function refreshPeriodically() {
  const pageIntervalMs = 1000 * document.querySelector("main").dataset.refreshSeconds;
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, pageIntervalMs || STATUS_INTERVAL_MS));
    if (document.hidden) continue;
    const isCurrent = await refreshRegions(pageIntervalMs ? location.href : "/status").then(() => true, () => false);
    getElement("offline-banner").hidden = isCurrent;
  }
}
