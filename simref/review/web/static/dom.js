// Builds and patches elements. Text is always set as text, never parsed as HTML.

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Make `current` equal to `next`, keeping the nodes that need no change, and so the focus and loaded images. */
export function patchNode(current, next) {
  if (current.isEqualNode(next)) return;
  if (current.nodeName !== next.nodeName || current.nodeType !== Node.ELEMENT_NODE) {
    current.replaceWith(next);
    return;
  }
  for (const name of current.getAttributeNames()) if (!next.hasAttribute(name)) current.removeAttribute(name);
  for (const { name, value } of next.attributes) if (current.getAttribute(name) !== value) current.setAttribute(name, value);
  const [children, nextChildren] = [[...current.childNodes], [...next.childNodes]];
  nextChildren.forEach((child, index) => (children[index] ? patchNode(children[index], child) : current.append(child)));
  for (const child of children.slice(nextChildren.length)) child.remove();
}

export function formatCount(count, noun) {
  return `${count.toLocaleString("en")}${noun ? ` ${noun}${count === 1 ? "" : "s"}` : ""}`;
}

/** Call `handler` with the key's name for each key press that no field or dialogue needs. It returns true if it acted. */
export function listenForKeys(handler) {
  document.addEventListener("keydown", (event) => {
    const isTyping = event.target.matches("select, input:not([type=range], [type=checkbox])");
    if (event.defaultPrevented || event.altKey || isTyping || document.querySelector("dialog[open]")) return;
    const name = event.key.length === 1 ? event.key.toUpperCase() : event.key;
    if (handler(event.ctrlKey || event.metaKey ? `Control+${name}` : name, event)) event.preventDefault();
  });
}

/** Open a dialogue, and resolve to its form's fields, or to null if it is cancelled. */
export function showDialog(dialog) {
  dialog.returnValue = "";
  dialog.querySelector("[data-close]").onclick = () => dialog.close();
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue ? dialog.querySelector("form").elements : null), { once: true });
  });
}
