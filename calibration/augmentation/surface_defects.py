"""Synthetic defects that lie on the wafer, whatever its pattern: debris, craters, residue and stains."""

import cv2
import numpy as np

from simref.calibration.augmentation.defect_region import DefectChange, DefectRegion, build_region
from simref.calibration.augmentation.relief import render_relief, sample_fractal_field, sample_surface
from simref.calibration.augmentation.shapes import MARGIN_PX, draw_segment, sample_alpha_mask, sample_log_uniform
from simref.calibration.data.layer_statistics import LayerStatistics, apply_gaussian_blur

MAX_AMPLITUDE = 0.7  # of full scale, so that debris can saturate the detector on any layer


def make_shade(region: DefectRegion) -> np.ndarray:
    """Model a translucent defect, through which the pattern shows: a stain, a scratch or a buried particle."""
    return region.alpha_mask * region.sample_amplitude() * region.sample_colour_direction()


def make_particle(region: DefectRegion) -> np.ndarray:
    """Model opaque foreign material, smooth or textured."""
    height, width, _ = region.pattern.shape
    fill = region.pattern.mean((0, 1)) + region.sample_amplitude() * region.sample_colour_direction()
    if region.rng.random() < 0.5:
        grid_shape = [max(2, int(side / sample_log_uniform(region.rng, 1.5, 12))) for side in (height, width)]
        texture = cv2.resize(
            region.rng.standard_normal(grid_shape, np.float32), (width, height), interpolation=cv2.INTER_CUBIC
        )
        fill = fill + texture[..., None] * region.sample_amplitude() / 2
    return region.blend_with_noise(fill)


def make_debris(crop: np.ndarray, layer: LayerStatistics, rng: np.random.Generator) -> DefectChange:
    """Model an opaque particle, flake, agglomerate or fibre with relief, and perhaps a shadow or a glow."""
    size = _sample_size(crop, 5, rng)
    draw = (sample_alpha_mask, _draw_lump, _draw_lump, _draw_agglomerate, _draw_fibre)[rng.integers(5)]
    region = _build_random_region(crop, draw(size, rng), layer, rng)
    support = region.alpha_mask[..., 0] > 0.5
    amplitude = _sample_amplitude(layer, rng)
    if rng.random() < 0.5:  # within the layer's own range of levels, so that only shape and texture reveal it
        level = layer.dark_level + (layer.bright_level - layer.dark_level) * rng.uniform(0, 1.5)
    else:
        level = layer.mean + _sample_amplitude(layer, rng) * (1 if rng.random() < 0.65 else -1)
    change = region.blend_with_noise(
        level + amplitude * render_relief(sample_surface(support, rng), rng)[..., None], 0.9
    )
    if rng.random() < 0.5:
        offset = rng.normal(0, min(size / 6, 3), 2)
        translation = np.array([[1, 0, offset[0]], [0, 1, offset[1]]])
        halo = apply_gaussian_blur(
            cv2.warpAffine(region.alpha_mask, translation, support.shape[::-1]), rng.uniform(1, 3)
        )
        change = change + np.atleast_3d(halo) * (1 - region.alpha_mask) * min(amplitude, 0.3) * rng.uniform(-0.9, 0.5)
    return DefectChange(region.window, change, support)


def make_crater(crop: np.ndarray, layer: LayerStatistics, rng: np.random.Generator) -> DefectChange:
    """Model a pit or a chip, with a bright rim and a floor that is usually darker than the surface."""
    region = _build_random_region(crop, _draw_lump(_sample_size(crop, 8, rng), rng), layer, rng)
    support, amplitude = region.alpha_mask[..., 0] > 0.5, _sample_amplitude(layer, rng)
    relief = render_relief(-sample_surface(support, rng) * rng.uniform(0.1, 0.7), rng)[..., None]
    floor = region.pattern.mean((0, 1)) + amplitude * (rng.uniform(-1.2, 0.2) + rng.uniform(0.1, 0.8) * relief)
    edge = apply_gaussian_blur(region.alpha_mask, rng.uniform(0.7, 2))
    rim = (4 * edge * (1 - edge)) ** 2 * amplitude * rng.uniform(0, 1)
    return DefectChange(region.window, region.blend_with_noise(floor, 0.7) + rim, support)


def make_residue(crop: np.ndarray, layer: LayerStatistics, rng: np.random.Generator) -> DefectChange:
    """Model a mottled, semi-transparent film, through which the pattern still shows."""
    region = _build_random_region(crop, sample_alpha_mask(_sample_size(crop, 12, rng), rng), layer, rng)
    mottle = sample_fractal_field(region.alpha_mask.shape, sample_log_uniform(rng, 2.5, 12), rng)[..., None]
    film = np.tanh(rng.uniform(0.5, 3) * (mottle + rng.uniform(-0.5, 1))).clip(rng.uniform(-0.5, 0))
    return DefectChange(
        region.window, region.alpha_mask * film * region.sample_amplitude() * region.sample_colour_direction()
    )


def make_stain(crop: np.ndarray, layer: LayerStatistics, rng: np.random.Generator) -> DefectChange:
    """Model a wide area whose brightness, contrast or focus differs, with a sharp or a diffuse border."""
    size = sample_log_uniform(rng, 20, 1.3 * len(crop))
    alpha_mask = np.pad(_draw_lump(size, rng), int(size / 6))
    alpha_mask = cv2.blur(alpha_mask, (int(sample_log_uniform(rng, 1, size / 3)),) * 2)
    region = _build_random_region(crop, alpha_mask, layer, rng)
    pattern, kind = region.pattern, rng.random()
    if kind < 0.5:
        changed = pattern * (1 + rng.uniform(0.3, 0.7) * region.sample_colour_direction())
    elif kind < 0.8:
        changed = pattern + (pattern - pattern.mean((0, 1))) * rng.choice((-0.65, 1.0)) * rng.uniform(0.8, 1.3)
        changed += region.sample_amplitude() * region.sample_colour_direction() / 2
    else:
        changed = apply_gaussian_blur(pattern, rng.uniform(2.5, 6))
    return DefectChange(region.window, (changed - pattern) * region.alpha_mask, region.alpha_mask[..., 0] > 0.4)


def _sample_size(crop: np.ndarray, min_px: int, rng: np.random.Generator) -> float:
    return sample_log_uniform(rng, min_px, 48) if rng.random() < 0.8 else rng.uniform(40, max(40, 1.1 * len(crop)))


def _sample_amplitude(layer: LayerStatistics, rng: np.random.Generator) -> float:
    low = max(0.3 * layer.contrast, 2.5 * layer.correlated_noise_std, 0.02)
    return sample_log_uniform(rng, low, MAX_AMPLITUDE)


def _build_random_region(
    crop: np.ndarray, alpha_mask: np.ndarray, layer: LayerStatistics, rng: np.random.Generator
) -> DefectRegion:
    return build_region(crop, alpha_mask, rng.uniform(0, crop.shape[:2]), layer, rng)


def _draw_lump(size: float, rng: np.random.Generator) -> np.ndarray:
    """Return the alpha mask of a compact shape with a smooth or a ragged outline."""
    side = int(size) + 2 * MARGIN_PX
    offsets = (np.arange(side, dtype=np.float32) - (side - 1) / 2) / (size / 2)
    rotated = (offsets + 1j * offsets[:, None]) * np.exp(1j * rng.uniform(0, np.pi))
    distance = np.hypot(rotated.real, rotated.imag / rng.uniform(0.45, 1))
    ripple = sample_fractal_field(distance.shape, size / rng.uniform(2, 6), rng) * rng.uniform(0, 0.25)
    return ((distance + ripple < 0.85) & (distance < 1.1)).astype(np.float32)


def _draw_agglomerate(size: float, rng: np.random.Generator) -> np.ndarray:
    """Return the alpha mask of a cluster of round grains."""
    side = int(size) + 2 * MARGIN_PX
    canvas, radius = np.zeros((side, side), np.uint8), max(size / rng.uniform(5, 14), 1.2)
    for _ in range(int(rng.integers(4, 40))):
        x, y = (side / 2 + rng.normal(0, size / 6, 2).clip(-size / 3, size / 3)).round().astype(int).tolist()
        cv2.circle(canvas, (x, y), round(radius * rng.uniform(0.5, 1.3)), 1, -1)
    return canvas.astype(np.float32)


def _draw_fibre(size: float, rng: np.random.Generator) -> np.ndarray:
    extent = min(1.5 * size + 6, 160) * np.exp(1j * rng.uniform(0, np.pi))
    return draw_segment(extent, sample_log_uniform(rng, 2, 2 + size / 5), rng)
