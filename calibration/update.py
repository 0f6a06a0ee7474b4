"""Updates a recipe from review results, and compares the new recipe with the old one."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import msgspec
import torch

from simref.calibration.classes.learning import copy_recipe, open_with_classes, write_classifier
from simref.calibration.data.dataset import CalibrationDataset
from simref.calibration.data.sources import Source, list_entries
from simref.calibration.data.stored_frames import load_frames
from simref.calibration.fine_tuning import FineTuner
from simref.calibration.qualification import (
    compare_synthetic_capture,
    describe_unlearned,
    find_unlearned,
    is_trainable,
    list_given_cases,
    list_stored_cases,
)
from simref.core.atomic_directory import create_atomic_directory
from simref.core.errors import SimrefError
from simref.evaluation.comparison import Change, FrameComparison, compare_frames
from simref.evaluation.comparison_report import write_comparison
from simref.evaluation.comparison_summary import ComparisonSummary, summarise_comparison
from simref.evaluation.output_files import COMPARISON_FILES
from simref.inspection.inspector import Inspector
from simref.recipe.manifest import FORMAT_VERSION, Recipe

log = logging.getLogger(__name__)

DEFAULT_STEPS = 500
DEFAULT_MAX_ROUNDS = 3
COMPARISON_DIRECTORY = "comparison"  # inside the new recipe


def update(
    recipe: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    clean: Sequence[Source] = (),
    labels: str | os.PathLike[str] | None = None,
    classes: str | os.PathLike[str] | None = None,
    references: str | os.PathLike[str] | None = None,
    steps: int = DEFAULT_STEPS,
    max_rounds: int = DEFAULT_MAX_ROUNDS,
    seed: int = 0,
    progress: bool = False,
) -> Recipe:
    """Fine-tune `recipe` on its stored frames and the new ones. The directory `output` must be new or empty.

    Rounds of `steps` are repeated, up to `max_rounds`, until the new frames are learned. `classes` alone leaves
    detection unchanged. A recipe of an earlier format needs no input: the result has the current format.

    The recipe is written even if it is worse than the old one or has not learned everything: see `read_comparison`.
    """
    if min(steps, max_rounds) < 1:
        raise SimrefError(f"steps is {steps} and max_rounds is {max_rounds}, but each must be at least 1")
    old = Inspector(recipe, "openvino")
    entries = list_entries(clean, labels, references) if len(clean) > 0 or labels is not None else []
    if not entries and classes is None and old.recipe.manifest.format == FORMAT_VERSION:
        raise SimrefError("the update has no input frames: pass --clean, --labels or --classes")
    needs_training = bool(entries) or classes is None
    with create_atomic_directory(Path(output)) as directory, torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        stored = load_frames(old.recipe)
        if needs_training:
            with open_with_classes(old, classes, references, directory) as reclassified:
                fine_tuner = FineTuner(old, reclassified, stored, entries, seed, progress)
            stored = fine_tuner.stored
        remaining: list[Change] = []
        for round_number in range(1, max_rounds + 1):
            if needs_training:
                emphasis = f", with {len(remaining)} of the examples not learned yet" if remaining else ""
                log.info("round %d of at most %d: training for %d steps%s", round_number, max_rounds, steps, emphasis)
                fine_tuner.train_round(directory, steps, remaining)
            else:
                copy_recipe(old.recipe, directory)
            class_summary = write_classifier(directory, old.recipe, classes, references)
            # The finished recipe is tested, so that quantisation, post-processing and nuisance classes all count.
            new = Inspector(directory, "openvino")
            given_frames = compare_frames(old, new, list_given_cases(entries), progress)
            unlearned = find_unlearned(given_frames, new.false_alarm_rate)
            if not (remaining := list(filter(is_trainable, unlearned))):
                break
        descriptions = list(map(describe_unlearned, unlearned))
        if class_summary is not None:
            log.info("the recipe has these classes:\n%s", class_summary.describe())
            descriptions += class_summary.unlearned
        _write_comparison(old, new, given_frames, stored, descriptions, progress)
    return Recipe.load(output)


def read_comparison(recipe: Recipe) -> ComparisonSummary:
    """Return the comparison that `update` wrote with `recipe`. Check its `unlearned` and its `may_replace`."""
    path = COMPARISON_FILES.get_summary_path(recipe.path / COMPARISON_DIRECTORY)
    return msgspec.json.decode(path.read_bytes(), type=ComparisonSummary)


def _write_comparison(
    old: Inspector,
    new: Inspector,
    given_frames: list[FrameComparison],
    stored: CalibrationDataset,
    unlearned: Sequence[str],
    progress: bool,
) -> None:
    log.info("comparing the recipes")
    stored_frames = compare_frames(old, new, list_stored_cases(stored), progress)
    # A stored sample can be a narrow strip that fails the quality checks, which says nothing about the new recipe.
    frames = given_frames + [frame for frame in stored_frames if frame.is_inspected]
    summary = summarise_comparison(old, new, frames, compare_synthetic_capture(old, new, stored), unlearned)
    write_comparison(new.recipe.path / COMPARISON_DIRECTORY, summary, old, new, [frame.case for frame in frames])
    if unlearned:
        log.warning("the update did not learn %d of its examples, such as %s", len(unlearned), unlearned[0])
    if not summary.may_replace:
        log.warning("the new recipe may not replace the old one: %s", "; ".join(summary.reasons))
