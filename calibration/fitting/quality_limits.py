"""Fits the limits of the image quality checks to the calibration frames."""

import math
from collections.abc import Iterable

import cv2
import numpy as np

from simref.core.errors import SimrefError
from simref.quality.checks import MIN_PATTERN_BLOCKS, QualityLimits, WindowLimits
from simref.quality.frozen_scan import find_frozen_bands
from simref.quality.pitch import Pitch
from simref.quality.statistics import (
    FLAT_LEVEL_RANGE,
    STATISTICS_BLOCK_PX,
    Patch,
    compute_edge_detail,
    compute_quantile,
    compute_softness,
    compute_window_means,
    convert_to_grey,
    sample_patches,
)

# Normal drift, as (gain, offset, blur_sigma_px, noise_factor). The limits cover the frames under each setting.
DRIFT_SETTINGS = ((0.8, -0.1, 1.0, 1.0), (0.8, -0.1, 0.0, 1.5), (1.2, 0.1, 0.0, 1.5))
MAX_FITTED_PATCHES = 48
MAX_FITTED_PIXELS = 2**24  # each pixel is stored under every drift setting, in about 27 bytes
WINDOW_SIDES_BLOCKS = (1, 2, 4, 8)
MAX_FROZEN_FRACTION = 0.1  # of the patches; above it, identical lines are a property of the layer


def fit_quality_limits(frames: Iterable[np.ndarray]) -> QualityLimits:
    """Fit the limits to clean `frames`: (h, w, c) float32 in 0..1, of any sizes."""
    rng = np.random.default_rng(0)
    patches = [Patch.from_pixels(grey) for grey in _sample_grey_patches(frames, rng)]
    augmented_patches = patches + [_apply_drift(patch, *drift, rng) for patch in patches for drift in DRIFT_SETTINGS]
    levels = np.concatenate([patch.levels.ravel() for patch in augmented_patches])
    max_side_blocks = max(patch.side_px for patch in patches) // (2 * STATISTICS_BLOCK_PX)
    return QualityLimits(
        levels=(compute_quantile(levels, 0.001), compute_quantile(levels, 0.999)),
        windows=tuple(
            _fit_window_limits(patches, augmented_patches, side_blocks)
            for side_blocks in WINDOW_SIDES_BLOCKS
            if side_blocks <= max(1, max_side_blocks)
        ),
        softness=_fit_max_softness(augmented_patches),
        scale=_fit_scale_range(patches, augmented_patches),
        pitch=Pitch.fit(patches),
        edge_detail=_fit_edge_detail(patches),
        repeats_lines=_has_repeated_lines(patches),
    )


def _sample_grey_patches(frames: Iterable[np.ndarray], rng: np.random.Generator) -> list[np.ndarray]:
    """Return a uniform sample of the patches of `frames`. Reservoir sampling needs one pass and bounded memory."""
    reservoir: list[np.ndarray] = []
    for index, view in enumerate(view for frame in frames for view in sample_patches(frame)):
        if index < MAX_FITTED_PATCHES:
            reservoir.append(convert_to_grey(view, 1.0))
        elif (slot := int(rng.integers(index + 1))) < MAX_FITTED_PATCHES:
            reservoir[slot] = convert_to_grey(view, 1.0)
    if not reservoir:
        raise SimrefError("there are no frames to fit the quality limits to; provide at least one clean frame")
    return reservoir[:: math.ceil(sum(grey.size for grey in reservoir) / MAX_FITTED_PIXELS)]


def _apply_drift(
    patch: Patch, gain: float, offset: float, blur_sigma_px: float, noise_factor: float, rng: np.random.Generator
) -> Patch:
    grey = patch.grey
    if blur_sigma_px:
        grey = cv2.GaussianBlur(grey, (0, 0), blur_sigma_px)
    if noise_factor > 1:
        grey = grey + rng.standard_normal(grey.shape, np.float32) * (patch.noise_std * math.sqrt(noise_factor**2 - 1))
    return Patch.from_pixels(np.clip(grey * gain + offset, 0, 1))


def _fit_window_limits(patches: list[Patch], augmented_patches: list[Patch], side_blocks: int) -> WindowLimits:
    signal = np.concatenate([compute_window_means(patch.block_signal, side_blocks) for patch in augmented_patches])
    flat_levels = []
    for patch in patches:
        is_flat = compute_window_means(patch.block_signal, side_blocks)[:, 0] < FLAT_LEVEL_RANGE**2
        flat_levels.append(compute_window_means(patch.levels, side_blocks)[is_flat])
    black_fractions, white_fractions = np.concatenate(
        [
            compute_window_means(np.dstack(tuple(patch.block_clipped_fractions)), side_blocks)
            for patch in augmented_patches
        ]
    ).T
    return WindowLimits(
        cells=side_blocks,
        detail=tuple(compute_quantile(octave_energy, 0.002) for octave_energy in signal.T),
        black=compute_quantile(black_fractions, 0.998),
        white=compute_quantile(white_fractions, 0.998),
        flat_levels=tuple(round(float(level), 1) for level in np.unique(np.concatenate(flat_levels).round(1))),
    )


def _fit_max_softness(augmented_patches: list[Patch]) -> float | None:
    pattern_blocks = [patch.select_pattern_blocks() for patch in augmented_patches]
    return max(
        (compute_softness(blocks, 0.3) for blocks in pattern_blocks if len(blocks) >= MIN_PATTERN_BLOCKS), default=None
    )


def _fit_edge_detail(patches: list[Patch]) -> float | None:
    pattern_blocks = [patch.select_pattern_blocks() for patch in patches]
    details = [compute_edge_detail(blocks) for blocks in pattern_blocks if len(blocks) >= MIN_PATTERN_BLOCKS]
    return compute_quantile(np.array(details), 0.5) if details else None


def _has_repeated_lines(patches: list[Patch]) -> bool:
    """Return whether `patches` have identical lines, or are noise-free, so that other frames of the layer may."""
    frozen_count = sum(any(find_frozen_bands([patch.grey[..., None]], require_noise=False)) for patch in patches)
    noise_std = compute_quantile(np.array([patch.noise_std for patch in patches]), 0.5)
    return noise_std < FLAT_LEVEL_RANGE or frozen_count > MAX_FROZEN_FRACTION * len(patches)


def _fit_scale_range(patches: list[Patch], augmented_patches: list[Patch]) -> tuple[float, float] | None:
    if not all(patch.has_dense_pattern(patch.select_pattern_blocks()) for patch in patches):
        return None
    # A few patches underestimate the layout's variation, so wider quantiles within each patch compensate.
    tail_fraction = 0.25 if len(patches) >= 4 else 0.05
    ranges = [patch.compute_scale_range(tail_fraction) for patch in augmented_patches]
    return min(low for low, _ in ranges), max(high for _, high in ranges)
