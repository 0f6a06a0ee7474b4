"""Writes evaluation.json, and an HTML report with curves and thumbnails of the worst misses and false alarms."""

import io
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from simref.core.result import Defect
from simref.evaluation.matching import SCORERS
from simref.evaluation.metrics import PRO_MAX_FALSE_POSITIVE_RATE
from simref.evaluation.output_files import EVALUATION_FILES
from simref.evaluation.runner import Evaluation, FrameEvaluation
from simref.inspection.inspector import Inspector
from simref.io.image_files import read_mask
from simref.offline.tasks import InspectionSettings, read_task_frame
from simref.reporting.report import build_frame_card
from simref.reporting.thumbnails import render_thumbnails

MAX_FRAME_CARDS = 12  # for misses, and again for false alarms
MAX_UNINSPECTED_ROWS = 100
COLOURS = {"difference": "#e69f00", "segmenter": "#56b4e9", "patchcore": "#009e73", "fused": "#1c2330"}


def write_evaluation(
    output_directory: Path, evaluation: Evaluation, inspector: Inspector, settings: InspectionSettings
) -> None:
    summary = {
        "recipe": {"name": inspector.recipe.name, "sha256": inspector.recipe.sha256},
        "backend": inspector.backend.name,
        "precision": inspector.backend.precision,
        "false_alarm_rate": inspector.false_alarm_rate,
        "captured_references": settings.references is not None,
        "counts": evaluation.compute_counts(),
        "figures": evaluation.metrics,
        "classification": evaluation.classification,
        "frames": [_build_frame_record(evaluated) for evaluated in evaluation.frames],
        "calibration_frames": evaluation.calibration_frame_ids,
    }
    inspected = [evaluated for evaluated in evaluation.frames if evaluated.result.score is not None]
    inspected.sort(key=lambda evaluated: evaluated.result.score or 0)
    misses = [
        evaluated
        for evaluated in inspected
        if evaluated.labelled_frame.defective
        and (evaluated.result.verdict == "clean" or _list_missed_defects(evaluated))
    ]
    false_alarms = [
        evaluated
        for evaluated in reversed(inspected)
        if not evaluated.labelled_frame.defective and evaluated.result.verdict == "defective"
    ]
    uninspected = [evaluated.result for evaluated in evaluation.frames if evaluated.result.score is None]
    EVALUATION_FILES.write_files(
        output_directory,
        summary,
        **summary,
        curves=_plot_curves(evaluation),
        miss_count=len(misses),
        misses=[_build_card(evaluated, inspector, settings) for evaluated in misses[:MAX_FRAME_CARDS]],
        false_alarm_count=len(false_alarms),
        false_alarms=[_build_card(evaluated, inspector, settings) for evaluated in false_alarms[:MAX_FRAME_CARDS]],
        uninspected=uninspected[:MAX_UNINSPECTED_ROWS],
    )


def _list_missed_defects(evaluated: FrameEvaluation) -> tuple[Defect, ...]:
    return tuple(label.defect for label in evaluated.labels if "fused" not in label.found_by)


def _build_frame_record(evaluated: FrameEvaluation) -> dict[str, Any]:
    return {
        "frame_id": evaluated.result.frame_id,
        "kind": evaluated.labelled_frame.kind,
        "verdict": evaluated.result.verdict,
        "reason": evaluated.result.reason,
        "scores": {scorer: evaluated.get_score(scorer) for scorer in SCORERS},
        "defects": len(evaluated.labels),
        "missed": [defect.box for defect in _list_missed_defects(evaluated)],
    }


def _build_card(evaluated: FrameEvaluation, inspector: Inspector, settings: InspectionSettings) -> dict[str, Any]:
    """Build a frame's card by inspecting it again: the worst frames are known only after all pixels are released."""
    frame = read_task_frame(evaluated.labelled_frame.task, settings)
    result = replace(inspector.inspect(frame, keep_reference=True), frame_id=evaluated.result.frame_id)
    if evaluated.labelled_frame.defective and (mask_path := evaluated.labelled_frame.mask_path):
        mask = read_mask(mask_path) * np.uint8(255)
        result = replace(result, mask=mask, defects=_list_missed_defects(evaluated), nuisances=())
    thumbnails = render_thumbnails(frame, result, include_clean=True)
    assert thumbnails is not None
    return build_frame_card(result, thumbnails)


def _plot_curves(evaluation: Evaluation) -> bytes:
    """Return a PNG of the ROC curves, the PRO curves and the capture rate by defect size."""
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    roc_axes, pro_axes, size_axes = figure.subplots(1, 3)
    roc_axes.set(title="Frames (ROC)", xlabel="false-alarm rate; dots mark the threshold", ylabel="capture rate")
    pro_axes.set(
        title="Pixels (PRO)", xlabel="fraction of background flagged", ylabel="mean fraction of a defect flagged"
    )
    size_axes.set(title="Capture by size", xlabel="longer side, px", ylabel="fraction of defects found")
    pro_axes.set_xlim(-0.005, PRO_MAX_FALSE_POSITIVE_RATE)
    for scorer, metrics in evaluation.metrics.items():
        style: dict[str, Any] = {"color": COLOURS[scorer], "linewidth": 2.2 if scorer == "fused" else 1.3}
        if (roc := evaluation.roc[scorer]) and metrics.filter_rate is not None and metrics.capture_rate is not None:
            roc_axes.plot(*roc, **style)
            roc_axes.plot(1 - metrics.filter_rate, metrics.capture_rate, "o", **style)
        if pro := evaluation.pro[scorer]:
            pro_axes.plot(*pro, **style)
        size_classes = [size for size in metrics.capture_by_size if size.defects]
        capture_rates = [size.found / size.defects for size in size_classes]
        size_axes.plot([size.name for size in size_classes], capture_rates, "o-", label=scorer, **style)
    for axes in roc_axes, pro_axes, size_axes:
        axes.set_ylim(-0.03, 1.03)
        axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()
