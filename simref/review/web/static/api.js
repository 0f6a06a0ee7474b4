// Talks to the server, and reports the outcome to the user.
import { createElement, getElement } from "./dom.js";

const TOAST_DURATION_MS = 5000;
let toastTimer;

/** An error stays until it is dismissed, because it may mean that a judgement was not stored. */
export function showToast(message, tone = "") {
  const toast = getElement("toast");
  if (!toast.hidden && toast.classList.contains("bad") && tone !== "bad") return;
  const hideToast = () => (toast.hidden = true);
  toast.className = `toast ${tone}`;
  toast.replaceChildren(message, ...(tone === "bad" ? [createElement("button", { onclick: hideToast }, "Dismiss")] : []));
  toast.hidden = false;
  clearTimeout(toastTimer);
  if (tone !== "bad") toastTimer = setTimeout(hideToast, TOAST_DURATION_MS);
}

export function showError(error) {
  showToast(error.message[0].toUpperCase() + error.message.slice(1), "bad");
}

export async function fetchJson(url, options) {
  const response = await fetch(url, options).catch(() => {
    throw new Error("the review server is not answering");
  });
  const body = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(body.error ?? `the server answered with status ${response.status}`);
  return body;
}

export function postJson(url, body) {
  return fetchJson(url, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) });
}

export async function fetchDocument(url) {
  const response = await fetch(url, { signal: AbortSignal.timeout(15_000) });
  if (!response.ok) throw new Error(`the server answered with status ${response.status}`);
  return new DOMParser().parseFromString(await response.text(), "text/html");
}
