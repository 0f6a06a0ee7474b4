"""Writes comparison.json, and an HTML report with close-ups of what changed."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from simref.core.care_areas import box_to_slices
from simref.core.frame import Box, Frame
from simref.evaluation.comparison import Change, ComparisonCase, ScoredFrame, score_frame
from simref.evaluation.comparison_summary import ComparisonSummary
from simref.evaluation.output_files import COMPARISON_FILES
from simref.inspection.inspector import Inspector
from simref.reporting.thumbnails import BOX_COLOUR, GUTTER_PX, MASK_COLOUR, encode_jpeg

MAX_CLOSE_UPS = 24  # in each section
MAX_TABLE_ROWS = 1000
MIN_WINDOW_PX, PANEL_PX = 96, 192
MIN_TINTED_SCORE, MAX_TINT = 0.6, 0.45  # the tint starts at this score, and reaches its maximum at the threshold
TINT_COLOUR = (255, 150, 0)


class Section(NamedTuple):
    title: str
    note: str
    changes: Sequence[Change]  # the most important first


def write_comparison(
    directory: Path, summary: ComparisonSummary, old: Inspector, new: Inspector, cases: Sequence[ComparisonCase]
) -> None:
    sections = [section for section in _list_sections(summary) if section.changes]
    shown_changes = [change for section in sections for change in section.changes[:MAX_CLOSE_UPS]]
    COMPARISON_FILES.write_files(
        directory,
        summary,
        comparison=summary,
        sections=sections,
        close_ups=_render_close_ups(shown_changes, old, new, cases),
        max_close_ups=MAX_CLOSE_UPS,
        defect_rows=sorted(summary.defects, key=lambda defect: defect.margin_change or 0)[:MAX_TABLE_ROWS],
        max_table_rows=MAX_TABLE_ROWS,
    )


def _list_sections(summary: ComparisonSummary) -> list[Section]:
    def select_changes(changes: Sequence[Change], change_name: str) -> list[Change]:
        selected = [each for each in changes if each.change == change_name]
        return sorted(selected, key=lambda each: -max(each.old_score or 0, each.new_score or 0))

    weakened = [defect for defect in summary.defects if defect.change == "found" and (defect.margin_change or 0) < 0]
    weakened.sort(key=lambda defect: defect.new_score or 0)
    defects, false_alarms = summary.defects, summary.false_alarms
    return [
        Section("Defects lost", "Only the old recipe finds these.", select_changes(defects, "lost")),
        Section("False alarms gained", "Only the new recipe flags these.", select_changes(false_alarms, "gained")),
        Section("Defects gained", "Only the new recipe finds these.", select_changes(defects, "gained")),
        Section("False alarms lost", "Only the old recipe flags these.", select_changes(false_alarms, "lost")),
        Section("Defects still missed", "Neither recipe finds these.", select_changes(defects, "missed")),
        Section("False alarms kept", "Both recipes flag these.", select_changes(false_alarms, "kept")),
        Section("Reduced margins", "Both recipes find these. Those nearest the threshold come first.", weakened),
    ]


def _render_close_ups(
    changes: Sequence[Change], old: Inspector, new: Inspector, cases: Sequence[ComparisonCase]
) -> dict[Change, bytes]:
    """Inspect the frames of `changes` again: which ones to show is known only after all pixels are released."""
    changes_by_frame = defaultdict(list)
    for change in changes:
        changes_by_frame[change.frame_id].append(change)
    close_ups = {}
    for case in cases:
        if case.frame_id in changes_by_frame:
            frame, truth_mask = case.read_frame_and_mask()
            scored_frames = score_frame(old, frame), score_frame(new, frame)
            for change in changes_by_frame[case.frame_id]:
                close_ups[change] = _render_close_up(frame, truth_mask, scored_frames, change.box)
    return close_ups


def _render_close_up(
    frame: Frame, truth_mask: np.ndarray | None, scored_frames: Sequence[ScoredFrame], box: Box | None
) -> bytes:
    """Return a JPEG of three panels: the frame with its labels, then each recipe's scores and mask."""
    height, width = frame.pixels.shape[:2]
    window = _compute_window(box or (0, 0, width, height), (width, height))
    scale = PANEL_PX / max(window[2:])
    panel_size = max(round(window[2] * scale), 1), max(round(window[3] * scale), 1)

    def crop_to_panel(image: np.ndarray) -> np.ndarray:
        crop = image[box_to_slices(window)].astype(np.float32)
        return cv2.resize(crop, panel_size, interpolation=cv2.INTER_LINEAR if scale > 1 else cv2.INTER_AREA)

    pixels = np.atleast_3d(frame.pixels)
    background = crop_to_panel(pixels if pixels.shape[2] == 3 else pixels[..., 0])
    background = np.atleast_3d(255 * (background - background.min()) / max(np.ptp(background), 1))

    def draw_panel(tint: np.ndarray, mask: np.ndarray | None, outline_colour: tuple[int, int, int]) -> np.ndarray:
        panel = (background + np.atleast_3d(tint) * (np.array(TINT_COLOUR) - background)).astype(np.uint8)
        if mask is not None:
            # The outline is drawn outside the mask, so that it does not hide a small defect.
            padded_mask = cv2.dilate((crop_to_panel(mask) > 0).view(np.uint8), np.ones((5, 5), np.uint8))
            contours = cv2.findContours(padded_mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
            cv2.drawContours(panel, contours, -1, outline_colour, 2)
        return np.pad(panel, ((0, 0), (GUTTER_PX // 2, GUTTER_PX // 2), (0, 0)), constant_values=255)

    panels = [draw_panel(np.zeros(1), truth_mask, BOX_COLOUR)]
    for result, fused in scored_frames:
        tint = np.interp(crop_to_panel(fused), (MIN_TINTED_SCORE, 1), (0, MAX_TINT))
        panels.append(draw_panel(tint, result.mask, MASK_COLOUR))
    return encode_jpeg(np.hstack(panels), quality=80)


def _compute_window(box: Box, frame_size: tuple[int, int]) -> Box:
    """Return a square around `box`, shifted and clipped to lie inside the frame."""
    size = np.minimum(max(2 * max(box[2:]), MIN_WINDOW_PX), frame_size)
    x, y = np.clip(box[:2] + (box[2:] - size) // 2, 0, frame_size - size).tolist()
    return x, y, int(size[0]), int(size[1])
