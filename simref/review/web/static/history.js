// The undo buttons of the history page.
import { undoAction } from "./judging.js";
import { refreshRegions } from "./refresh.js";

document.addEventListener("click", ({ target }) => {
  if (target.dataset.undoAction) undoAction(Number(target.dataset.undoAction), () => refreshRegions());
});
