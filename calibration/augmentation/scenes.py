"""Procedural clean images on which the base model is trained: device layers and the textures that SEMs show."""

from collections.abc import Callable

import cv2
import numpy as np

from simref.calibration.augmentation.relief import render_relief, sample_fractal_field, sample_smooth_field
from simref.calibration.augmentation.shapes import sample_log_uniform
from simref.calibration.data.layer_statistics import apply_gaussian_blur, measure_layer
from simref.simulator.sem import Process, Simulator

SIDE_PX = 352
SHAPE = (SIDE_PX, SIDE_PX)
FIRST_SEED = 1000  # above the simulator processes that tests and benchmarks use


def _draw_simulated_layer(rng: np.random.Generator) -> np.ndarray:
    """Draw the simulator's logic or contacts, at a random magnification and angle."""
    zoom = sample_log_uniform(rng, 0.6, 2.2)
    side = round(1.42 * SIDE_PX / zoom)
    simulator = Simulator("logic" if rng.random() < 0.6 else "contacts", int(rng.integers(FIRST_SEED, 2**31)))
    pixels = simulator.generate_frame(0, (side, side)).pixels / np.float32(255)
    angle = rng.uniform(0, 90) * (rng.random() < 0.2)
    transform: np.ndarray = cv2.getRotationMatrix2D((side / 2, side / 2), angle, zoom)
    transform[:, 2] += (SIDE_PX - side) / 2
    pixels = apply_gaussian_blur(pixels, sample_log_uniform(rng, 0.4, 2.2))
    return cv2.warpAffine(pixels, transform, SHAPE, flags=cv2.INTER_CUBIC)


def _draw_tracks(rng: np.random.Generator) -> np.ndarray:
    """Draw tracks, pads and vias that follow no grid, as on a metal layer or in the periphery."""
    canvas, width = np.zeros((2 * SIDE_PX,) * 2, np.uint8), round(2 * sample_log_uniform(rng, 5, 30))
    stride, heading_count, rounded = round(width * rng.uniform(1.8, 3)), rng.choice((4, 4, 8)), rng.random() < 0.5
    for _ in range(int((len(canvas) / stride) ** 2 * sample_log_uniform(rng, 0.02, 0.2)) + 2):
        headings = np.exp(2j * np.pi * rng.integers(heading_count, size=3) / heading_count)
        steps = np.stack([headings.real, headings.imag], 1).round() * rng.integers(0, 7, (3, 1))
        points = (rng.integers(len(canvas) // stride + 1, size=2) + steps.cumsum(0)).astype(np.int32) * stride
        cv2.polylines(canvas, [points], False, 1, width)
        (x, y), pad = points[0].tolist(), round(0.35 * stride)
        if rounded:
            cv2.circle(canvas, (x, y), pad, 1, -1)
        else:
            cv2.rectangle(canvas, (x - pad, y - pad), (x + pad, y + pad), 1, -1)
    inside, outside = (cv2.distanceTransform(side, cv2.DIST_L2, 5) for side in (canvas, 1 - canvas))
    depth = cv2.resize(apply_gaussian_blur(inside - outside, 1.5), SHAPE, interpolation=cv2.INTER_AREA) / 2
    process = Process.sample_random("logic", rng.random() < 0.5, rng)
    grains = sample_fractal_field(SHAPE, sample_log_uniform(rng, 2, 20), rng)
    signal = process.render_signal(depth + grains * rng.uniform(0, 0.6), sample_log_uniform(rng, 0.6, 2))
    return (signal + grains * (depth > 0) * sample_log_uniform(rng, 0.5, 12)) / 255


def _draw_grating(rng: np.random.Generator) -> np.ndarray:
    """Draw parallel lines with a random profile and rough edges."""
    pitch_px, angle = sample_log_uniform(rng, 10, 90), rng.integers(2) * np.pi / 2 + rng.normal(0, 0.01)
    y, x = np.indices(SHAPE, np.float32)
    roughness = sample_fractal_field(SHAPE, sample_log_uniform(rng, 5, 30), rng) * rng.uniform(0, 0.04)
    phase = ((x * np.cos(angle) + y * np.sin(angle)) / pitch_px + roughness) % 1
    levels = rng.uniform(0.2, 0.8, int(rng.integers(2, 6)))
    profile = np.repeat(levels, rng.integers(1, 8, len(levels)))
    image = profile[(phase * len(profile)).astype(int) % len(profile)].astype(np.float32)
    return apply_gaussian_blur(image, sample_log_uniform(rng, 0.6, pitch_px / 8))


def _draw_bare_surface(rng: np.random.Generator) -> np.ndarray:
    """Draw unpatterned material, from polished to rough or brushed."""
    stretch = int(rng.choice((1, 1, 4, 30)))
    field = sample_fractal_field((SIDE_PX // stretch, SIDE_PX), sample_log_uniform(rng, 2, 30), rng)
    field = cv2.resize(field, SHAPE, interpolation=cv2.INTER_CUBIC)
    field = field + sample_fractal_field(SHAPE, sample_log_uniform(rng, 2, 40), rng) * rng.uniform(0, 0.6)
    shading = 1 + sample_smooth_field(SHAPE, 250, rng) * sample_log_uniform(rng, 0.005, 0.2)
    return (rng.uniform(0.3, 0.6) + field * sample_log_uniform(rng, 0.004, 0.1)) * shading


def _draw_rough_surface(rng: np.random.Generator) -> np.ndarray:
    """Draw hills, grains, pores or terraces, shaded by their relief."""
    length_px = sample_log_uniform(rng, 5, 60)
    field = sample_fractal_field(SHAPE, length_px, rng)
    height = (field, np.abs(field), -np.abs(field), np.tanh(6 * field) / 3, np.floor(1.5 * field) / 3)[rng.integers(5)]
    relief = render_relief(height * length_px * rng.uniform(0.1, 0.6), rng) + height * rng.uniform(0, 0.4)
    return rng.uniform(0.35, 0.55) + (relief - relief.mean()) / relief.std() * rng.uniform(0.04, 0.2)


def _draw_pile(rng: np.random.Generator) -> np.ndarray:
    """Draw rods, beads or flakes that occlude each other, and are darker the deeper they lie."""
    side, size = 2 * SIDE_PX, 2 * sample_log_uniform(rng, 3, 40)
    image, height = np.zeros((side, side), np.uint8), np.zeros((side, side), np.uint8)
    shape_weights, variation = rng.dirichlet([0.3, 0.15, 0.15]), rng.uniform(0.1, 0.7)
    length = size * sample_log_uniform(rng, 4, 100)
    mean_area = shape_weights @ (min(length, side) * size / 2, 3 * size**2, 3 * size**2)
    count = int(np.clip(side**2 / mean_area * sample_log_uniform(rng, 0.3, 4), 8, 1500))
    depth_gain, heading, disorder = rng.uniform(0, 1), rng.uniform(0, np.pi), rng.choice((0.1, 4, 4))
    for index, kind in enumerate(rng.choice(3, count, p=shape_weights)):
        centre, radius = complex(*rng.uniform(-20, side + 20, 2)), size * np.exp(rng.normal(0, variation))
        if kind == 0:
            along = np.linspace(-0.5, 0.5, 7)
            points = length * (along + 1j * rng.normal(0, 0.15) * along**2)
        else:
            angles = np.linspace(0, 2 * np.pi, 18) if kind == 1 else np.sort(rng.uniform(0, 2 * np.pi, 6))
            points = radius * (np.cos(angles) + 1j * rng.uniform(0.6, 1) * np.sin(angles))
        points = centre + points * np.exp(1j * rng.normal(heading, disorder))
        vertices = [np.stack([points.real, points.imag], 1).astype(np.int32)]
        level = depth_gain * (index / count) ** 2 + (1 - depth_gain) * rng.uniform(0.2, 1)
        for canvas, value in (image, 20 + 200 * level), (height, 255 * index / count):
            if kind == 0:
                cv2.polylines(canvas, vertices, False, value, max(2, round(radius / 2)))
            else:
                cv2.fillPoly(canvas, vertices, value)
    albedo, surface = (
        cv2.resize(each / np.float32(255), SHAPE, interpolation=cv2.INTER_AREA) for each in (image, height)
    )
    surface = apply_gaussian_blur(surface * rng.uniform(3, 30), rng.uniform(0.5, 2))
    surface += sample_fractal_field(SHAPE, sample_log_uniform(rng, 3, 15), rng) * sample_log_uniform(rng, 0.02, 1)
    return apply_gaussian_blur(albedo, rng.uniform(0.4, 1.2)) + render_relief(surface, rng) * rng.uniform(0, 0.3)


SceneDrawer = Callable[[np.random.Generator], np.ndarray]
LAYOUT_DRAWERS: dict[SceneDrawer, float] = {_draw_simulated_layer: 0.62, _draw_tracks: 0.24, _draw_grating: 0.14}
TEXTURE_DRAWERS: dict[SceneDrawer, float] = {_draw_bare_surface: 0.35, _draw_rough_surface: 0.2, _draw_pile: 0.45}


def sample_scene(texture_fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Return a noisy (SIDE_PX, SIDE_PX, 1) float32 image in 0..1: a texture with probability `texture_fraction`."""
    drawers = TEXTURE_DRAWERS if rng.random() < texture_fraction else LAYOUT_DRAWERS
    image = list(drawers)[rng.choice(len(drawers), p=list(drawers.values()))](rng).astype(np.float32)
    if drawers is LAYOUT_DRAWERS and rng.random() < 0.1:  # a binarised scan
        layer = measure_layer([image[..., None]])
        speckled = apply_gaussian_blur(image, 1.0) + rng.normal(0, 0.06 * layer.contrast, image.shape)
        return ((speckled > (layer.dark_level + layer.bright_level) / 2) ^ (rng.random() < 0.5)).astype(np.float32)[
            ..., None
        ]
    noise = apply_gaussian_blur(rng.standard_normal(image.shape, np.float32), sample_log_uniform(rng, 0.2, 0.8))
    return (image + noise / noise.std() * sample_log_uniform(rng, 0.004, 0.06)).clip(0, 1)[..., None]
