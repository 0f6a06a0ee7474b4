"""Registers a captured reference to a frame's pixel grid, gain and offset."""

import math

import cv2
import numpy as np

from simref.core.care_areas import box_to_slices
from simref.core.errors import FrameError
from simref.core.frame import Box, Frame
from simref.inspection.bit_depth import convert_channels, infer_full_scale
from simref.io.databar import find_image_area
from simref.quality.statistics import Patch, compute_quantile, convert_to_grey
from simref.recipe.manifest import IntensityLevels

WINDOW_PX = 1024  # a larger frame is registered on one window of this size
MAX_SHIFT_FRACTION = 0.25  # of the window's side
SHADING_KERNEL_PX = 25  # intensity variation at larger scales is treated as shading and removed
MIN_CORRELATION = 0.4
MIN_SIGNIFICANCE = 40  # correlation × √(overlap area in px); unrelated noise reaches about 15
CANDIDATE_GAINS = np.geomspace(0.5, 2, 29, dtype=np.float32)


def register_reference(frame: Frame, area: Box, pixels: np.ndarray, levels: IntensityLevels) -> np.ndarray:
    """Crop and convert `frame.reference`, whatever its storage format, and align it with `align_reference`.

    `pixels` is the frame's `area`, scaled to 0..1.
    """
    assert frame.reference is not None
    reference = convert_channels(crop_reference(frame.reference, frame.pixels.shape, area), pixels.shape[2])
    return align_reference(pixels, reference / np.float32(infer_full_scale(reference, None, levels)))


def crop_reference(reference: np.ndarray, frame_shape: tuple[int, ...], area: Box) -> np.ndarray:
    """Return the image area of the captured `reference` of a frame whose own image area is `area`."""
    is_same_size = reference.shape[:2] == frame_shape[:2]
    return reference[box_to_slices(area if is_same_size else find_image_area(Frame(reference)))]


def align_reference(frame: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return `reference` translated onto `frame` and matched to its intensities, with NaN outside the overlap.

    Both are (h, w, c) float32 in 0..1, and their sizes may differ. If the shift is ambiguous, as on lines, lattices and
    bare wafer, the smallest one is chosen. Raises FrameError if the images show different patterns.
    """
    if frame.shape[2] != reference.shape[2]:
        raise FrameError(
            f"the captured reference has {reference.shape[2]} channels, but the frame has {frame.shape[2]}"
        )
    shift = find_shift(frame, reference)
    translated = np.atleast_3d(_translate_image(reference, shift, frame.shape))
    rows, columns = _compute_overlap(frame.shape, reference.shape, shift)
    aligned = np.full(frame.shape, np.nan, np.float32)
    for channel in range(frame.shape[2]):
        overlap = np.s_[rows, columns, channel]
        gain, offset = _fit_gain_and_offset(frame[overlap], translated[overlap])
        aligned[overlap] = np.clip(translated[overlap] * gain + offset, 0, 1)
    return aligned


def find_shift(frame: np.ndarray, reference: np.ndarray) -> tuple[float, float]:
    """Return (dx, dy) such that the frame's pixel (x, y) corresponds to the reference's (x + dx, y + dy)."""
    top, left = _find_highest_contrast_window(reference[: frame.shape[0], : frame.shape[1]])
    grey_windows = [
        convert_to_grey(image[top : top + WINDOW_PX, left : left + WINDOW_PX], 1.0) for image in (frame, reference)
    ]
    fixed, moving = (_apply_band_pass(grey) for grey in grey_windows)
    shift = _find_integer_shift(fixed, moving)

    overlap = _compute_overlap(fixed.shape, moving.shape, shift)
    fixed_overlap, moving_overlap = fixed[overlap], _translate_image(moving, shift, fixed.shape)[overlap]
    correlation = float(
        np.vdot(fixed_overlap, moving_overlap) / (np.linalg.norm(fixed_overlap) * np.linalg.norm(moving_overlap) + 1e-6)
    )
    if correlation >= MIN_CORRELATION:
        return _refine_shift(fixed, moving, shift)
    if all(_is_patterned(grey) for grey in grey_windows):
        raise FrameError(
            f"the captured reference does not match the frame: peak correlation {correlation:.2f} is below the "
            f"minimum of {MIN_CORRELATION}; check that it shows the same site at the same magnification"
        )
    # Under heavy noise, a pattern's correlation is low but still significant. On bare wafer the shift is undefined.
    return (
        _refine_shift(fixed, moving, shift)
        if correlation * math.sqrt(fixed_overlap.size) >= MIN_SIGNIFICANCE
        else (0.0, 0.0)
    )


def _find_highest_contrast_window(image: np.ndarray) -> tuple[int, int]:
    tops, lefts = (range(0, max(1, side - WINDOW_PX + 1), WINDOW_PX) for side in image.shape[:2])
    corners = [(top, left) for top in tops for left in lefts]
    return max(
        corners,
        key=lambda corner: image[corner[0] : corner[0] + WINDOW_PX : 7, corner[1] : corner[1] + WINDOW_PX : 7].std(),
    )


def _apply_band_pass(grey: np.ndarray) -> np.ndarray:
    """Remove noise and shading, and clip the result so that a bright defect cannot dominate the pattern."""
    filtered = cv2.GaussianBlur(grey, (0, 0), 1.0) - cv2.blur(grey, (SHADING_KERNEL_PX,) * 2)
    limit = max(3 * compute_quantile(np.abs(filtered[::5, ::5]), 0.7), 0.05)
    return np.clip(filtered, -limit, limit)


def _is_patterned(grey: np.ndarray) -> bool:
    patch = Patch.from_pixels(grey)
    return len(patch.select_pattern_blocks()) >= max(8, 0.6 * patch.levels.size)


def _find_integer_shift(fixed: np.ndarray, moving: np.ndarray) -> tuple[float, float]:
    max_shift = int(MAX_SHIFT_FRACTION * min(*fixed.shape, *moving.shape))
    pad_y, pad_x = (
        max_shift + max(0, fixed_size - moving_size)
        for fixed_size, moving_size in zip(fixed.shape, moving.shape, strict=True)
    )
    scores = cv2.matchTemplate(np.pad(moving, ((pad_y, pad_y), (pad_x, pad_x))), fixed, cv2.TM_CCORR)
    dy, dx = np.arange(scores.shape[0]) - pad_y, np.arange(scores.shape[1]) - pad_x
    weights = np.outer(
        _compute_shift_weights(dy, len(fixed), len(moving)), _compute_shift_weights(dx, fixed.shape[1], moving.shape[1])
    )
    scores = np.maximum(scores, 1e-6) * weights
    row, column = np.unravel_index(scores.argmax(), scores.shape)
    return float(dx[column]), float(dy[row])


def _compute_shift_weights(shifts: np.ndarray, fixed_size: int, moving_size: int) -> np.ndarray:
    """Return weights along one axis that normalise by the overlap and favour the smallest of equally good shifts."""
    overlap = np.minimum(fixed_size, moving_size - shifts) - np.maximum(0, -shifts)
    return np.maximum(1 - 1.2 * np.abs(shifts) / max(fixed_size, moving_size), 0) / np.maximum(
        overlap, min(fixed_size, moving_size) / 2
    )


def _refine_shift(fixed: np.ndarray, moving: np.ndarray, initial_shift: tuple[float, float]) -> tuple[float, float]:
    """Refine `initial_shift` by Lucas-Kanade iterations, damped to keep the unconstrained shift along lines."""
    rows, columns = _compute_overlap(fixed.shape, moving.shape, initial_shift)
    # The filters use reflection padding, so the two images do not match near their borders.
    margin = min(SHADING_KERNEL_PX // 2, (rows.stop - rows.start) // 8, (columns.stop - columns.start) // 8)
    interior = np.s_[rows.start + margin : rows.stop - margin, columns.start + margin : columns.stop - margin]
    weights = _compute_similarity_weights(fixed, _translate_image(moving, initial_shift, fixed.shape))[interior].ravel()
    fixed_values, fixed_gradients = fixed[interior].ravel() * weights, _compute_gradients(fixed, interior) * weights
    shift = np.array(initial_shift)
    for _ in range(8):
        translated = _translate_image(moving, (shift[0], shift[1]), fixed.shape)
        moving_values = translated[interior].ravel() * weights
        gain = np.linalg.norm(fixed_values) / (np.linalg.norm(moving_values) + 1e-6)
        moving_gradients = gain * _compute_gradients(translated, interior) * weights
        # Multiplying the gradients of different images cancels their noise, which would otherwise shorten every step.
        hessian = fixed_gradients @ moving_gradients.T
        if np.trace(hessian) <= 1e-6:
            break
        damped_hessian = hessian + 0.03 * np.trace(hessian) * np.eye(2)
        step = np.linalg.lstsq(
            damped_hessian, (fixed_gradients + moving_gradients) @ (fixed_values - gain * moving_values) / 2
        )[0]
        shift = np.clip(shift + step, np.subtract(initial_shift, 1), np.add(initial_shift, 1))
        if np.abs(step).max() < 0.02:
            break
    return float(shift[0]), float(shift[1])


def _compute_similarity_weights(fixed: np.ndarray, translated: np.ndarray) -> np.ndarray:
    """Return per-pixel weights in 0..1 that are low in and around a defect, whose edges would bias the shift."""
    cross_energy, total_energy = (
        cv2.blur(product, (SHADING_KERNEL_PX,) * 2) for product in (2 * fixed * translated, fixed**2 + translated**2)
    )
    similarity = np.clip(cross_energy / (total_energy + 1e-6), 0, 1)
    return (similarity / (similarity.max() + 1e-6)) ** 4


def _compute_gradients(image: np.ndarray, interior: tuple[slice, slice]) -> np.ndarray:
    """Return the x and y gradients within `interior`, with shape (2, pixel count)."""
    return np.stack([cv2.Sobel(image, cv2.CV_32F, dx, 1 - dx, ksize=1, scale=0.5)[interior].ravel() for dx in (1, 0)])


def _translate_image(image: np.ndarray, shift: tuple[float, float], shape: tuple[int, ...]) -> np.ndarray:
    matrix = np.array([[1, 0, shift[0]], [0, 1, shift[1]]], np.float64)
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, matrix, (shape[1], shape[0]), flags=flags, borderMode=cv2.BORDER_REPLICATE)


def _compute_overlap(
    frame_shape: tuple[int, ...], reference_shape: tuple[int, ...], shift: tuple[float, float]
) -> tuple[slice, slice]:
    """Return the rows and columns of the frame whose pixel centres fall within the shifted reference."""
    dx, dy = round(shift[0]), round(shift[1])
    return slice(max(0, -dy), min(frame_shape[0], reference_shape[0] - dy)), slice(
        max(0, -dx), min(frame_shape[1], reference_shape[1] - dx)
    )


def _fit_gain_and_offset(frame: np.ndarray, reference: np.ndarray) -> tuple[float, float]:
    """Estimate the gain and offset from inlier pixels, so that the fit does not cancel a defect."""
    stride = max(1, math.isqrt(frame.size // 4096)) | 1
    frame_values, reference_values = (
        cv2.blur(np.ascontiguousarray(image), (3, 3))[::stride, ::stride].ravel() for image in (frame, reference)
    )
    residuals = frame_values - CANDIDATE_GAINS[:, None] * reference_values
    residuals = np.abs(residuals - np.median(residuals, axis=1, keepdims=True))
    tolerance = max(3 * float(np.median(residuals, axis=1).min()), 0.01)
    # Without this scaling, noise on a flat reference would always favour the lowest gain.
    scaled_residuals = residuals / np.sqrt((1 + CANDIDATE_GAINS[:, None] ** 2) / 2)
    costs = np.minimum(scaled_residuals, tolerance).mean(axis=1) / tolerance
    best_index = int((costs + 0.01 * np.abs(np.log(CANDIDATE_GAINS))).argmin())
    inliers = residuals[best_index] <= tolerance
    frame_values, reference_values = frame_values[inliers], reference_values[inliers]
    # Noise biases a regression slope towards 0, but not the ratio of standard deviations. The tolerance term keeps the
    # gain near 1 where there is no pattern.
    gain = math.sqrt((frame_values.var() + tolerance**2 / 4) / (reference_values.var() + tolerance**2 / 4))
    return gain, float(frame_values.mean() - gain * reference_values.mean())
