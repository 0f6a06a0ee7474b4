// Starts and cancels an update of the recipe.
import { postJson, showError } from "./api.js";
import { getElement } from "./dom.js";
import { getReviewer } from "./reviewer.js";

async function startUpdate({ dataset, elements }) {
  const { update_id: updateId } = await postJson("/api/updates", {
    reviewer: await getReviewer(),
    recipe_id: Number(dataset.recipe),
    retrain: elements.retrain.checked,
    learn_classes: elements.learnClasses.checked,
  });
  location.assign(`/updates/${updateId}`);
}

getElement("update-form")?.addEventListener("submit", (event) => {
  event.preventDefault();
  startUpdate(event.target).catch(showError);
});
document.addEventListener("click", ({ target }) => {
  if (target.dataset.cancelUpdate) postJson("/api/updates/cancel", { update_id: Number(target.dataset.cancelUpdate) }).catch(showError);
});
