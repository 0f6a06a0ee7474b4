"""Synthetic defects, which train the networks when there are no labels.

A synthetic defect changes the denoised pattern and keeps the frame's own noise, so that it leaves no boundary artefact
that the networks could detect instead.
"""

from collections.abc import Callable

import cv2
import numpy as np

from simref.calibration.augmentation.defect_region import (
    MIN_SNR,
    DefectChange,
    DefectRegion,
    compute_min_amplitude,
    sample_region,
)
from simref.calibration.augmentation.pattern_defects import (
    make_blank,
    make_line_fault,
    make_material,
    make_misplaced,
    make_missing_feature,
    make_span,
    make_swell,
    make_warp,
)
from simref.calibration.augmentation.surface_defects import (
    make_crater,
    make_debris,
    make_particle,
    make_residue,
    make_shade,
    make_stain,
)
from simref.calibration.data.layer_statistics import LayerStatistics, apply_gaussian_blur

DefectFactory = Callable[[np.ndarray, LayerStatistics, np.random.Generator], DefectChange | None]


def _wrap_with_random_region(make_change: Callable[[DefectRegion], np.ndarray]) -> DefectFactory:
    def make_defect(crop: np.ndarray, layer: LayerStatistics, rng: np.random.Generator) -> DefectChange:
        region = sample_region(crop, layer, rng)
        return DefectChange(region.window, make_change(region))

    return make_defect


FAMILIES: dict[str, tuple[float, DefectFactory]] = {
    "shade": (0.24, _wrap_with_random_region(make_shade)),
    "particle": (0.12, _wrap_with_random_region(make_particle)),
    "material": (0.32, _wrap_with_random_region(make_material)),
    "misplaced": (0.07, _wrap_with_random_region(make_misplaced)),
    "swell": (0.08, _wrap_with_random_region(make_swell)),
    "warp": (0.04, _wrap_with_random_region(make_warp)),
    "blank": (0.03, _wrap_with_random_region(make_blank)),
    "vanish": (0.10, make_missing_feature),
    "span": (0.15, make_span),
    "line": (0.025, make_line_fault),
    "debris": (0.22, make_debris),
    "crater": (0.05, make_crater),
    "residue": (0.03, make_residue),
    "stain": (0.04, make_stain),
}
GREY_LEVEL_FAMILIES = {"debris", "crater", "residue", "stain"}  # a binarised scan shows no relief or shading


def add_synthetic_defect(
    frame: np.ndarray, pattern: np.ndarray, layer: LayerStatistics, rng: np.random.Generator
) -> tuple[tuple[slice, slice], np.ndarray] | None:
    """Add one visible defect to `frame` in place. `pattern` is the denoised copy of `frame`.

    Returns the defect's window and its mask within that window, or None if no attempt gave a visible defect.
    """
    families = [family for name, family in FAMILIES.items() if not (layer.is_binary and name in GREY_LEVEL_FAMILIES)]
    weights, factories = zip(*families, strict=True)
    for _ in range(8):
        make_defect = factories[rng.choice(len(factories), p=np.divide(weights, sum(weights)))]
        if not (defect := make_defect(pattern, layer, rng)):
            continue
        window, change = defect.window, defect.difference
        changed = (frame[window] + change).clip(0, 1).astype(np.float32)
        if layer.is_binary:
            changed = np.where(
                changed > (layer.dark_level + layer.bright_level) / 2, layer.bright_level, layer.dark_level
            )
        if (mask := _compute_visible_mask(changed - frame[window], layer)) is None:
            continue
        if rng.random() < 0.85 and _is_edge_roughness(pattern[window], changed - frame[window], layer):
            continue
        if defect.support is not None:
            mask |= defect.support
        if not layer.is_binary and rng.random() < 0.25:
            # Real material has its own noise, which may be weaker or stronger than the frame's.
            soft_mask = apply_gaussian_blur(mask.astype(np.float32), 0.7)[..., None]
            new_noise = rng.standard_normal(changed.shape, np.float32) * layer.noise_std * rng.uniform(0.3, 1.3)
            changed = (changed + soft_mask * (pattern[window] - frame[window] + new_noise)).clip(0, 1)
        frame[window] = changed
        return window, mask
    return None


def _is_edge_roughness(pattern: np.ndarray, change: np.ndarray, layer: LayerStatistics) -> bool:
    """Return whether an edge displacement of 1 or 2 px explains `change`.

    The caller rejects most such changes but not all, because one can still break a thin line.
    """
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (5, 5) if layer.pitch_px >= 20 else (3, 3))
    before, after = apply_gaussian_blur(pattern, 0.8), apply_gaussian_blur(pattern + change, 0.8)
    low, high = (morphology(before, disc).reshape(before.shape) for morphology in (cv2.erode, cv2.dilate))
    return bool(np.abs(after - after.clip(low, high)).max() < 0.5 * compute_min_amplitude(layer))


def _compute_visible_mask(change: np.ndarray, layer: LayerStatistics) -> np.ndarray | None:
    """Return the mask of `change`, or None if it is indistinguishable from noise and edge roughness."""
    magnitude = np.sqrt(np.square(apply_gaussian_blur(change, 0.8)).mean(2))
    peak = float(magnitude.max())
    if (
        peak < compute_min_amplitude(layer)
        or np.sqrt(np.square(magnitude).sum()) < MIN_SNR * layer.correlated_noise_std
    ):
        return None
    mask = magnitude > 0.35 * peak
    return mask if mask.sum() >= (16 if layer.is_binary else 5) else None
