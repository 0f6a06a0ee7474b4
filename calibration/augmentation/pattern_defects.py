"""Synthetic defects of the pattern itself: material that is extra, missing or displaced."""

import cv2
import numpy as np

from simref.calibration.augmentation.defect_region import DefectChange, DefectRegion, build_region
from simref.calibration.augmentation.shapes import draw_segment, sample_log_uniform
from simref.calibration.data.layer_statistics import LayerStatistics, apply_gaussian_blur


def make_material(region: DefectRegion) -> np.ndarray:
    """Model the layer's own line or space at a wrong position: a bridge, a break, a spur or a pinhole."""
    layer, rng = region.layer, region.rng
    values = region.pattern.reshape(-1, region.pattern.shape[2])
    dark_level, bright_level = np.quantile(values, (rng.uniform(0.02, 0.2), rng.uniform(0.8, 0.98)), axis=0)
    if (bright_level - dark_level).mean() < 0.5 * layer.contrast or rng.random() < 0.3:
        dark_level, bright_level = layer.dark_level, layer.bright_level
    is_dark = (region.pattern * region.alpha_mask).sum() / (region.alpha_mask.sum() * values.shape[1]) < (
        dark_level + bright_level
    ).mean() / 2
    change = region.blend_with_noise(bright_level if is_dark == (rng.random() < 0.8) else dark_level)
    if rng.random() < 0.35:
        # Edge brightening: more secondary electrons escape from a new edge.
        relative_change = np.abs(change).mean(2, keepdims=True) / max(float((bright_level - dark_level).mean()), 1e-4)
        edge = apply_gaussian_blur(relative_change.clip(0, 1).astype(np.float32), rng.uniform(0.8, 1.6))
        change = change + 4 * edge * (1 - edge) * layer.contrast * rng.uniform(0.1, 0.8)
    return change


def make_misplaced(region: DefectRegion) -> np.ndarray:
    """Copy defect-free pattern from another position in the crop."""
    height, width, _ = region.pattern.shape
    source = (
        region.crop.swapaxes(0, 1)
        if region.rng.random() < 0.3 and max(height, width) <= min(region.crop.shape[:2])
        else region.crop
    )
    top, left = (
        region.rng.integers(source_length - window_length + 1)
        for source_length, window_length in zip(source.shape, (height, width), strict=False)
    )
    return region.blend(source[top : top + height, left : left + width])


def make_swell(region: DefectRegion) -> np.ndarray:
    """Move edges locally, with their edge brightening: necking, a protrusion or a closing hole."""
    radius = int(sample_log_uniform(region.rng, 2, region.layer.pitch_px / 3 + 2))
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2)
    morphed = cv2.morphologyEx(region.pattern, cv2.MORPH_DILATE if region.rng.random() < 0.5 else cv2.MORPH_ERODE, disc)
    return region.blend(morphed.reshape(region.pattern.shape), 0.7)


def make_warp(region: DefectRegion) -> np.ndarray:
    """Model displaced or collapsed pattern."""
    rows, columns = region.window
    y, x = np.mgrid[rows, columns].astype(np.float32)
    displacement = sample_log_uniform(region.rng, 3, region.layer.pitch_px / 2 + 3) * np.exp(
        1j * region.rng.uniform(0, 2 * np.pi)
    )
    displacement_weight = apply_gaussian_blur(region.alpha_mask, 2.0)[..., 0]
    warped = cv2.remap(
        region.crop,
        x + displacement_weight * np.float32(displacement.real),
        y + displacement_weight * np.float32(displacement.imag),
        cv2.INTER_LINEAR,
        borderMode=cv2.BORDER_REPLICATE,
    )
    return warped.reshape(region.pattern.shape) - region.pattern


def make_blank(region: DefectRegion) -> np.ndarray:
    """Erase the pattern, as the paper's masking does, so that the generator must inpaint it."""
    return region.blend_with_noise(region.layer.mean * (region.rng.random() < 0.5), 1.0)


def _compute_bright_mask(crop: np.ndarray, layer: LayerStatistics, sigma: float) -> np.ndarray:
    """Return a mask of the pixels that are nearer to the layer's bright level than to its dark level."""
    return apply_gaussian_blur(crop.mean(2), sigma) >= float(layer.dark_level.mean() + layer.bright_level.mean()) / 2


def make_missing_feature(crop: np.ndarray, layer: LayerStatistics, rng: np.random.Generator) -> DefectChange | None:
    """Remove one whole small feature, such as a contact that never opened.

    Returns None if the crop has few such features, since an isolated one could be absent by design.
    """
    bright_mask = _compute_bright_mask(crop, layer, 1.5)
    feature_mask = ~bright_mask if (~bright_mask).mean() < rng.uniform(0.4, 0.6) else bright_mask
    _, labels, stats, _ = cv2.connectedComponentsWithStats(feature_mask.view(np.uint8))
    small_labels = np.flatnonzero((stats[1:, 2:4].max(1) < min(crop.shape[:2]) / 2.5) & (stats[1:, 4] > 8)) + 1
    if len(small_labels) < 5:
        return None
    label = rng.choice(small_labels)
    x, y, width, height, _ = stats[label]
    radius_px = rng.uniform(2, 3 + layer.pitch_px / 4)  # may include the feature's edge brightening
    margin = int(radius_px) + 6
    window = np.s_[max(y - margin, 0) : y + height + margin, max(x - margin, 0) : x + width + margin]
    distance = cv2.distanceTransform((labels[window] != label).view(np.uint8), cv2.DIST_L2, 3)
    surround_mask = (distance > radius_px) & ~feature_mask[window]
    if not surround_mask.any():
        return None
    alpha_mask = ((radius_px + 1 - distance) / max(2, radius_px * rng.uniform(0, 0.7))).clip(0, 1)[..., None]
    alpha_mask *= np.isin(labels[window], (0, int(label)))[..., None]
    background_level = np.quantile(crop[window][surround_mask], rng.uniform(0.2, 0.6), axis=0)
    return DefectChange(
        window, DefectRegion(crop, window, alpha_mask, layer, rng).blend_with_noise(background_level, 0.5)
    )


def make_span(crop: np.ndarray, layer: LayerStatistics, rng: np.random.Generator) -> DefectChange | None:
    """Connect two edges: a short across a space, or an open across a line. Random shapes rarely do so."""
    bright_mask = _compute_bright_mask(crop, layer, 1.0)
    distances = np.arange(int(layer.pitch_px))
    starts = rng.integers(0, crop.shape[1::-1], (6, 2)) @ np.array([1, 1j])
    rays = (
        np.exp(2j * np.pi * np.arange(16) / 16).reshape(2, 8, 1, 1) * distances + starts[:, None]
    )  # in opposite pairs
    ray_values = cv2.remap(
        bright_mask.view(np.uint8),
        rays.astype(np.complex64).view(np.float32).reshape(-1, len(distances), 2),
        None,
        cv2.INTER_NEAREST,
        borderMode=cv2.BORDER_REPLICATE,
    ).reshape(rays.shape)
    edge_distances = (ray_values != ray_values[..., :1]).argmax(3)  # 0 where a ray meets no edge
    if not edge_distances.all(0).any():
        return None
    # Prefer the narrowest gaps, with random jitter.
    lengths = (
        np.where(edge_distances.all(0), edge_distances.sum(0), np.inf)
        * rng.uniform(1, 1.3, (8, 1))
        * rng.uniform(1, 4, 6)
    )
    direction_index, start_index = np.unravel_index(lengths.argmin(), lengths.shape)
    first_end, second_end = (
        rays[
            end, direction_index, start_index, min(edge_distances[end, direction_index, start_index] + 2, distances[-1])
        ]
        for end in (0, 1)
    )
    alpha_mask = draw_segment(first_end - second_end, sample_log_uniform(rng, 2, max(3, layer.pitch_px / 5)), rng)
    region = build_region(
        crop, alpha_mask, np.array([(first_end + second_end).imag, (first_end + second_end).real]) / 2, layer, rng
    )
    level = layer.dark_level if ray_values[0, 0, start_index, 0] else layer.bright_level
    return DefectChange(region.window, region.blend_with_noise(level))


def make_line_fault(crop: np.ndarray, layer: LayerStatistics, rng: np.random.Generator) -> DefectChange | None:
    """Remove or merge the pattern along a whole line, or over a half plane.

    Returns None unless the layer is periodic, since any other layout may have such a band by design.
    """
    if not layer.is_periodic:
        return None
    # The band runs along the lines, if there are any.
    variances = [float(crop.mean(axis).var()) + 1e-9 for axis in (1, 0)]
    axis = int(rng.random() < variances[1] / sum(variances))
    length = crop.shape[axis]
    start = int(rng.integers(length - 3))
    stop = start + int(max(3, layer.pitch_px * rng.uniform(0.4, 1.6)))
    if rng.random() < 0.3:
        start, stop = (0, stop) if rng.random() < 0.5 else (start, length)
    band = np.zeros((*crop.shape[:2], 1), np.float32)
    band.swapaxes(0, axis)[start:stop] = 1
    window = np.s_[0 : crop.shape[0], 0 : crop.shape[1]]
    region = DefectRegion(crop, window, apply_gaussian_blur(band, rng.uniform(0.6, 2.5)), layer, rng)
    level = np.quantile(crop[::3, ::3], rng.choice((0.15, 0.75)) + rng.uniform(-0.13, 0.13), axis=(0, 1))
    support = band[..., 0] > 0 if stop - start > 2 * layer.pitch_px else None
    return DefectChange(window, region.blend_with_noise(level, 0.7), support)
