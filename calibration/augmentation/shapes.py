"""Random shapes for synthetic defects. Each is a square float32 alpha mask: 1 inside the shape, which is centred."""

import cv2
import numpy as np

MARGIN_PX = 6  # padding for a blurred edge and its edge brightening
_FRACTIONAL_BITS = 4  # OpenCV draws in fixed point, at 1/16 px


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(max(low, high)))))


def sample_alpha_mask(size_px: float, rng: np.random.Generator) -> np.ndarray:
    """Draw a random shape whose longest extent is `size_px`. A thin stroke is longer, to have a similar area."""
    draw_shape = (_draw_blob, _draw_blob, _draw_blob, _draw_bar, _draw_bar, _draw_stroke, _draw_stroke, _draw_cluster)[
        rng.integers(8)
    ]
    if draw_shape is _draw_stroke:
        size_px = min(2 * size_px + 4, max(size_px, 128))
    side = int(size_px) + 2 * MARGIN_PX
    canvas = np.zeros((side, side), np.uint8)
    draw_shape(canvas, size_px, rng)
    return canvas / np.float32(255)


def draw_segment(extent: complex, width: float, rng: np.random.Generator) -> np.ndarray:
    """Draw a segment from −extent/2 to extent/2, as x + iy. It may curve, and narrow or widen in the middle."""
    canvas = np.zeros((int(abs(extent) + 2 * width) + 2 * MARGIN_PX,) * 2, np.uint8)
    longitudinal, is_irregular = np.linspace(-0.5, 0.5, 9), rng.random() < 0.6
    centreline = abs(extent) * (longitudinal + 1j * is_irregular * rng.normal(0, 0.4) * (longitudinal**2 - 0.25))
    edge_offsets = (
        1j
        * width
        / 2
        * np.exp(is_irregular * (rng.normal(0.2, 0.3) * (8 * longitudinal**2 - 1) + rng.normal(0, 0.12, (2, 9))))
    )
    _fill_polygon(
        canvas,
        np.concatenate([centreline + edge_offsets[0], (centreline - edge_offsets[1])[::-1]]),
        float(np.angle(extent)),
    )
    return canvas / np.float32(255)


def _to_canvas_coordinates(points: np.ndarray, canvas: np.ndarray, angle: float) -> np.ndarray:
    """Rotate complex `points` about 0, and convert them to fixed-point coordinates around the centre of `canvas`."""
    rotated = points * np.exp(1j * angle) + (1 + 1j) * (len(canvas) - 1) / 2
    return np.round(np.stack([rotated.real, rotated.imag], 1) * 2**_FRACTIONAL_BITS).astype(np.int32)


def _fill_polygon(canvas: np.ndarray, points: np.ndarray, angle: float) -> None:
    cv2.fillPoly(canvas, [_to_canvas_coordinates(points, canvas, angle)], 255, cv2.LINE_AA, _FRACTIONAL_BITS)


def _draw_blob(canvas: np.ndarray, size_px: float, rng: np.random.Generator) -> None:
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    harmonics = np.arange(2, 9)[:, None]
    radial_noise = (rng.normal(size=(7, 1)) / harmonics * np.cos(harmonics * angles + rng.uniform(0, 7, (7, 1)))).sum(0)
    radius = np.exp(radial_noise * rng.uniform(0, 0.6))
    radius *= size_px / 2 / radius.max()
    _fill_polygon(canvas, radius * (np.cos(angles) + 1j * rng.uniform(0.4, 1) * np.sin(angles)), rng.uniform(0, np.pi))


def _draw_bar(canvas: np.ndarray, size_px: float, rng: np.random.Generator) -> None:
    corners = np.array([-1, 1, 1, -1]) + 1j * rng.uniform(0.15, 0.9) * np.array([-1, -1, 1, 1])
    # Layouts are mostly axis-aligned, and so are their bridges and breaks.
    angle = rng.integers(2) * np.pi / 2 if rng.random() < 0.7 else rng.uniform(0, np.pi)
    _fill_polygon(canvas, corners * size_px / 2, angle)


def _draw_stroke(canvas: np.ndarray, size_px: float, rng: np.random.Generator) -> None:
    longitudinal = np.linspace(-0.5, 0.5, 9)
    lateral = rng.normal(0, 0.3) * (longitudinal**2 - 0.1) + rng.normal(0, 0.05, 9) * (rng.random() < 0.3)
    points = _to_canvas_coordinates((longitudinal + 1j * lateral) * size_px, canvas, rng.uniform(0, np.pi))
    cv2.polylines(
        canvas,
        [points],
        False,
        255,
        int(sample_log_uniform(rng, 1, min(4, size_px / 4))),
        cv2.LINE_AA,
        _FRACTIONAL_BITS,
    )


def _draw_cluster(canvas: np.ndarray, size_px: float, rng: np.random.Generator) -> None:
    """Draw irregular patches whose density falls with the distance from the centre."""
    grid_size = int(rng.integers(4, 12))
    noise_field = cv2.resize(
        rng.standard_normal((grid_size, grid_size), np.float32), canvas.shape, interpolation=cv2.INTER_CUBIC
    )
    squared_offsets = np.square((np.arange(len(canvas)) - (len(canvas) - 1) / 2) / (size_px / 2))
    squared_distance = squared_offsets + squared_offsets[:, None]
    canvas[(noise_field + rng.uniform(0.3, 1.5) > 1.5 * squared_distance) & (squared_distance < 1)] = 255
