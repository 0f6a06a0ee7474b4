"""Detects frames that are frozen, blank, saturated, defocused, or of another magnification or layer.

A defect affects a region of a frame, whereas an imaging fault affects all of it. Each check therefore uses the region
that is most similar to the calibration frames, and fails only if that region too exceeds the limits of normal drift.
A frozen scan is the exception: no defect causes one, so a band of it fails the frame.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import batched

import cv2
import msgspec
import numpy as np

from simref.core.care_areas import box_to_slices
from simref.core.frame import Box
from simref.core.grouping import map_in_groups
from simref.quality.flakes import crop_beside_flake
from simref.quality.frozen_scan import find_frozen_bands
from simref.quality.pitch import Pitch
from simref.quality.statistics import (
    CLIP_MARGIN,
    FLAT_LEVEL_RANGE,
    STATISTICS_BLOCK_PX,
    Patch,
    PatchBatch,
    compute_center_window,
    compute_edge_detail,
    compute_quantile,
    compute_softness,
    compute_window_means,
    list_patch_windows,
    sample_patches,
)

CENTER_CROP_PX = 192  # the side of a patch's centre crop, which is measured first
LEVEL_MARGIN = 0.1
MAX_DEFECT_CLIPPED_FRACTION = 0.45  # a defect may clip a third of the frame, and somewhat more of the sampled pixels
MIN_DETAIL_RATIO = 0.36  # of energy, which is 0.6 of amplitude
SOFTNESS_MARGIN = 0.4  # in octaves
MAX_SHARP_SOFTNESS = 1.0  # in octaves; a blur of 3 px exceeds it on any pattern with edges
SCALE_MARGIN = 0.1  # in octaves
MAX_MAGNIFIED_DETAIL_RATIO = 1.3  # relative to the minimum under drift; a normal frame's ratio is above 2
MIN_PATTERN_BLOCKS = 8
PATCH_BATCH_PX = 2**20  # a larger batch of centre crops would outgrow the CPU cache
MAX_SAMPLED_REGIONS = 4
RECIPE_REMEDY = "check that the recipe is for this layer"


class QualityResult(msgspec.Struct, frozen=True):
    """The outcome of the quality checks on one frame."""

    metrics: dict[str, float]  # brightness, noise and sharpness
    failure_reason: str | None  # why the frame is uninspectable, and the remedy


class WindowLimits(msgspec.Struct, frozen=True):
    """The extreme statistics of the calibration frames' square windows of one size."""

    cells: int  # the window's side, in blocks of STATISTICS_BLOCK_PX
    detail: tuple[float, ...]  # the minimum energy in each octave
    black: float  # the maximum fraction of pixels clipped to black
    white: float  # the maximum fraction of pixels clipped to white
    flat_levels: tuple[float, ...]  # the levels of constant windows, as in a binarised scan


class QualityLimits(msgspec.Struct, frozen=True):
    """The range of the calibration frames' statistics under normal drift. A field that is None sets no limit."""

    levels: tuple[float, float]  # the minimum and maximum mean level of a block
    windows: tuple[WindowLimits, ...]
    softness: float | None  # the maximum softness of the pattern's edges
    scale: tuple[float, float] | None  # the minimum and maximum feature scale, in octaves
    pitch: Pitch | None
    edge_detail: float | None = None  # the median over patches of `compute_edge_detail`, without drift
    repeats_lines: bool | None = None  # whether identical rows or columns are normal; None if it was not measured

    def check_frames(
        self, frames: Sequence[tuple[np.ndarray, float]], regions: Sequence[Sequence[Box]] | None = None
    ) -> list[QualityResult]:
        """Check each ((h, w, c) pixels, scale), where `pixels * scale` lies in 0..1. A large frame is sampled.

        `regions` has each frame's disjoint boxes to check, largest first. A frame with no boxes is checked whole.
        """
        layouts = [
            (pixels.shape, pixels.dtype, scale, tuple(boxes))
            for (pixels, scale), boxes in zip(frames, regions or [()] * len(frames), strict=True)
        ]
        return map_in_groups(
            lambda layout, group: self._check_uniform_frames(group, *layout[2:]),
            layouts,
            [pixels for pixels, _ in frames],
        )

    def _check_uniform_frames(
        self, frames: list[np.ndarray], scale: float, boxes: tuple[Box, ...]
    ) -> list[QualityResult]:
        """Check `frames` of one shape and dtype together. Only those that fail a strict test are examined singly."""
        regions = [[pixels[box_to_slices(box)] for pixels in frames] for box in boxes] or [frames]
        sampled_regions = [
            region for region in regions[:MAX_SAMPLED_REGIONS] if 4 * region[0].size >= regions[0][0].size
        ]
        measurements = [self._measure_centers(region, scale) for region in sampled_regions]
        statistics = np.concatenate([statistics for statistics, _ in measurements])
        is_normal = np.concatenate([is_normal for _, is_normal in measurements]).all(axis=0)
        reasons = self._check_scans(regions)
        for index in np.flatnonzero(~is_normal):
            reasons[index] = reasons[index] or _combine_reasons(
                [region[index].size for region in sampled_regions],
                (
                    self._check_region(region[index], scale, is_view_normal[:, index])
                    for region, (_, is_view_normal) in zip(sampled_regions, measurements, strict=True)
                ),
            )
        return list(map(QualityResult, _compute_metrics(statistics.mean(axis=0)), reasons, strict=True))

    def _measure_centers(self, regions: list[np.ndarray], scale: float) -> tuple[np.ndarray, np.ndarray]:
        """Measure the centre crop of each sampled view of `regions`, which have one shape.

        Return (views, regions, 2 + OCTAVE_COUNT) mean level, noise and detail energies, and (views, regions) whether
        the crop is within the strict limits.
        """
        windows = list_patch_windows(regions[0].shape)
        crop_px = max(CENTER_CROP_PX, self.pitch.min_patch_side_px if self.pitch else 0)
        view_shape = regions[0][windows[0]].shape[:2]
        center = compute_center_window(view_shape, crop_px)
        crops = [region[window][center] for window in windows for region in regions]
        limits = self._select_window_limits(min(view_shape))
        statistics, is_normal = [], []
        for group in batched(crops, math.ceil(PATCH_BATCH_PX / crops[0].size), strict=False):
            batch = PatchBatch(group, scale)
            statistics.append(np.column_stack([batch.mean_level, batch.noise_std, batch.mean_signal]))
            # The strict test only saves measuring the rest of a view, so it does not apply to a crop that is the view.
            is_cropped = batch.shape != view_shape
            is_normal.append(self._are_within_strict_limits(batch, limits) if is_cropped else [False] * len(group))
        shape = len(windows), len(regions)
        return np.concatenate(statistics).reshape(*shape, -1), np.concatenate(is_normal).reshape(shape)

    def _check_scans(self, regions: list[list[np.ndarray]]) -> list[str | None]:
        """`regions` has one list for each box, with that box's pixels in every frame."""
        reasons: list[str | None] = [None] * len(regions[0])
        # Where `repeats_lines` was not measured, constant blocks in calibration identify a noise-free layer.
        if self.repeats_lines or (self.repeats_lines is None and self.windows[0].flat_levels):
            return reasons
        for region in regions:
            for index, band in enumerate(find_frozen_bands(region, require_noise=self.repeats_lines is None)):
                if band and not reasons[index]:
                    line_count, axis_name = band
                    reasons[index] = (
                        f"the scan is frozen: {line_count} consecutive {axis_name} are identical; "
                        "check the scan generator and the frame grabber, and acquire the frame again"
                    )
        return reasons

    def _check_region(self, pixels: np.ndarray, scale: float, is_view_normal: np.ndarray) -> str | None:
        reason = self._check_views(pixels, scale, is_view_normal)
        return None if reason is None or self._is_normal_beside_flake(pixels, scale) else reason

    def _check_views(self, pixels: np.ndarray, scale: float, is_view_normal: np.ndarray) -> str | None:
        reasons = (
            None if is_normal else self._check_view(view, scale)
            for view, is_normal in zip(sample_patches(pixels), is_view_normal, strict=True)
        )
        return _combine_reasons([1] * len(is_view_normal), reasons)

    def _is_normal_beside_flake(self, pixels: np.ndarray, scale: float) -> bool:
        limits = self._select_window_limits(min(pixels.shape[:2]))
        remainder = crop_beside_flake(pixels, scale, self._accepted_levels, (limits.black, limits.white))
        if remainder is None:
            return False
        statistics, is_view_normal = self._measure_centers([remainder], scale)
        # No margin applies: under a wrong gain, shading leaves a region whose level is just within the margin.
        has_normal_level = self.levels[0] <= float(statistics[..., 0].mean()) <= self.levels[1]
        return has_normal_level and self._check_views(remainder, scale, is_view_normal[:, 0]) is None

    @property
    def _accepted_levels(self) -> tuple[float, float]:
        return self.levels[0] - min(LEVEL_MARGIN, self.levels[0] / 2), self.levels[1] + LEVEL_MARGIN

    def _check_view(self, view: np.ndarray, scale: float) -> str | None:
        """Return the failure reason, or None if `view` passes."""
        patch, limits = Patch.from_pixels(view, scale), self._select_window_limits(min(view.shape[:2]))
        return self._check_exposure(patch, limits) or self._check_focus_and_magnification(patch, limits)

    def _select_window_limits(self, side_px: int) -> WindowLimits:
        # Windows span at most half of `side_px`. A sparse layout occasionally gives a frame with no pattern; every
        # calibration frame may have pattern, but some of their half-size windows will have none.
        candidates = [limits for limits in self.windows if 2 * limits.cells * STATISTICS_BLOCK_PX <= side_px]
        return candidates[-1] if candidates else self.windows[0]

    def _are_within_strict_limits(self, batch: PatchBatch, limits: WindowLimits) -> np.ndarray:
        """Return whether each patch meets the limits with no margins, so that the rest of its view can be skipped."""
        black_fractions, white_fractions = batch.clipped_fractions
        detail_ratios = _compute_detail_ratios(_apply_noise_floor(batch.mean_signal, batch.noise_energy), limits)
        is_normal = (self.levels[0] <= batch.mean_level) & (batch.mean_level <= self.levels[1])
        is_normal &= (black_fractions <= limits.black) & (white_fractions <= limits.white)
        is_normal &= detail_ratios.min(axis=1) >= 1
        if self.pitch:  # a flat patch has no pitch
            return is_normal & self.pitch.match_centers(batch)
        for index in np.flatnonzero(is_normal).tolist():
            is_normal[index] = self._has_normal_texture(Patch(batch, index))
        return is_normal

    def _has_normal_texture(self, patch: Patch) -> bool:
        if patch.is_flat():
            return False
        if self.softness is not None:
            pattern_blocks = patch.select_pattern_blocks()
            if len(pattern_blocks) < MIN_PATTERN_BLOCKS or compute_softness(pattern_blocks, 0.3) > self.softness:
                return False
        if self.scale is None:
            return True
        low_scale, high_scale = patch.compute_scale_range(0.25)
        return self.scale[0] <= low_scale and high_scale <= self.scale[1]

    def _check_exposure(self, patch: Patch, limits: WindowLimits) -> str | None:
        levels = np.sort(patch.levels, axis=None)
        lower_quartile, median, upper_quartile = (levels.item(quartile * len(levels) // 4) for quartile in (1, 2, 3))
        if patch.is_flat():
            if any(abs(median - level) <= 0.2 * level + LEVEL_MARGIN + 0.01 for level in limits.flat_levels):
                return None
            state = "saturated" if median >= 1 - CLIP_MARGIN else "blank"
            return (
                f"the frame is {state}: it is constant at {median:.0%} of full scale; check the beam and the detector"
            )
        black, white = patch.block_clipped_fractions
        if _exceeds_clipping_limit(white, limits.white):
            return (
                f"the frame is saturated: {white.mean():.0%} of it is at full scale; "
                f"lower the gain or the offset, or {RECIPE_REMEDY}"
            )
        if _exceeds_clipping_limit(black, limits.black):
            return (
                f"the frame is blank or too dark: {black.mean():.0%} of it is black; "
                f"check the beam and the offset, or {RECIPE_REMEDY}"
            )
        if lower_quartile > self._accepted_levels[1]:
            return (
                f"the frame is too bright, at {median:.0%} of full scale; "
                f"restore the calibrated gain and offset, or {RECIPE_REMEDY}"
            )
        if upper_quartile < self._accepted_levels[0]:
            return (
                f"the frame is blank or too dark, at {median:.0%} of full scale; "
                f"check the beam, gain and bit depth, or {RECIPE_REMEDY}"
            )
        return None

    def _check_focus_and_magnification(self, patch: Patch, limits: WindowLimits) -> str | None:
        if patch.side_px < 2 * STATISTICS_BLOCK_PX or patch.is_flat():
            return None
        scale_remedy = f"{RECIPE_REMEDY} and this magnification"
        pitch_matches, measured_pitch_px = self.pitch.compare_patch(patch) if self.pitch else (False, None)
        if self.pitch and measured_pitch_px:
            return (
                f"the frame has another magnification or layer: its pitch is {measured_pitch_px:.1f} px, "
                f"and the calibration frames' is {self.pitch.px:.1f} px; {scale_remedy}"
            )

        window_energy = compute_window_means(_apply_noise_floor(patch.block_signal, patch.noise_energy), limits.cells)
        detail_ratios = _compute_detail_ratios(window_energy.max(axis=0), limits)
        if pitch_matches and min(detail_ratios) >= 1:
            return None
        pattern_blocks = patch.select_pattern_blocks()
        if min(detail_ratios) < MIN_DETAIL_RATIO and not len(pattern_blocks):
            return (
                "the frame is blank, out of focus or of another layer: it has none of the calibration frames' detail; "
                f"{RECIPE_REMEDY}, then check the beam"
            )
        if min(detail_ratios) < MIN_DETAIL_RATIO:
            return self._diagnose_detail_loss(patch, "it has much less detail than the calibration frames")

        # If the layout has empty regions, low detail is normal, and only soft edges indicate defocus. They must
        # cover more blocks than one contour can cross, because a single soft shape is a defect.
        is_widespread = len(pattern_blocks) >= max(0.4 * patch.levels.size, 5 * math.sqrt(patch.levels.size))
        if (
            is_widespread
            and self.softness is not None
            and compute_softness(pattern_blocks, 0.1) > self.softness + SOFTNESS_MARGIN
            # Coarse shading also raises the softness, but only defocus removes fine detail.
            and (self.edge_detail is None or compute_edge_detail(pattern_blocks) < self.edge_detail)
        ):
            return self._diagnose_detail_loss(patch, "all its edges are softer than the calibration frames'")

        if pitch_matches or self.scale is None or not patch.has_dense_pattern(pattern_blocks):
            return None
        low_scale, high_scale = patch.compute_scale_range(0.25)
        if high_scale < self.scale[0] - SCALE_MARGIN:
            return f"the frame has another magnification or layer: its features are too small; {scale_remedy}"
        # A gross defect adds coarse detail over a wide area, but only magnification also removes the fine detail.
        if low_scale > self.scale[1] + SCALE_MARGIN and detail_ratios[1] < MAX_MAGNIFIED_DETAIL_RATIO:
            return (
                "the frame has another magnification or layer, or is out of focus: its features are too large; "
                f"{scale_remedy}"
            )
        return None

    def _diagnose_detail_loss(self, patch: Patch, finding: str) -> str:
        """Return the failure reason. It advises refocusing only if the frame shows the calibrated pattern."""
        pattern_blocks = patch.select_pattern_blocks()
        max_sharp_softness = MAX_SHARP_SOFTNESS
        if self.softness is not None:
            max_sharp_softness = min(max_sharp_softness, self.softness + SOFTNESS_MARGIN / 2)
        if compute_softness(pattern_blocks, 0.3) <= max_sharp_softness:
            return (
                f"the frame has another layer, magnification or contrast: it is sharp, but {finding}; {RECIPE_REMEDY}"
            )
        if self.pitch and self.pitch.is_dominant(patch):
            return f"the frame is out of focus: {finding}; refocus"
        return (
            f"the frame is out of focus, or has another layer or magnification: {finding}; "
            f"{RECIPE_REMEDY}, then check the focus"
        )


def _combine_reasons(weights: list[int], reasons: Iterable[str | None]) -> str | None:
    """Return None as soon as the parts that pass have a third of the total weight, or else the first failure reason."""
    first_reason, remaining_weight = None, sum(weights) / 3
    for weight, reason in zip(weights, reasons, strict=True):
        if reason is None and (remaining_weight := remaining_weight - weight) <= 0:
            return None
        first_reason = first_reason or reason
    return first_reason


def _compute_metrics(statistics: np.ndarray) -> list[dict[str, float]]:
    """Brightness and noise are fractions of full scale. Sharpness is the amplitude ratio of octaves 0-1 to 0-3."""
    energy = statistics[:, 2:]
    sharpness = np.sqrt(energy[:, :2].sum(axis=1) / (energy.sum(axis=1) + FLAT_LEVEL_RANGE**2))
    rows = np.column_stack([statistics[:, :2], sharpness]).round(5).tolist()
    return [{"brightness": brightness, "noise": noise, "sharpness": sharpness} for brightness, noise, sharpness in rows]


def _apply_noise_floor(signal: np.ndarray, noise_energy: np.ndarray) -> np.ndarray:
    # The floor is higher than in calibration, so that a frame with less noise than the calibration frames passes.
    return np.maximum(signal, noise_energy / 2)


def _compute_detail_ratios(octave_energy: np.ndarray, limits: WindowLimits) -> np.ndarray:
    """Return the energy of each octave, on the last axis, divided by its minimum in calibration."""
    return (octave_energy + FLAT_LEVEL_RANGE**2) / np.add(limits.detail, FLAT_LEVEL_RANGE**2)


def _exceeds_clipping_limit(block_fractions: np.ndarray, limit: float) -> bool:
    """Return whether more is clipped than a defect explains: much of the frame, or part of nearly every block."""
    mean_fraction = cv2.mean(block_fractions)[0]
    if mean_fraction <= limit:
        return False
    return mean_fraction > limit + MAX_DEFECT_CLIPPED_FRACTION * (1 - limit) or (
        block_fractions.size >= 36 and compute_quantile(block_fractions, 0.2) > limit + 0.15
    )
