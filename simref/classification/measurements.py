"""Measures each defect's size, shape, contrast and texture, which the embedding network does not preserve."""

from functools import cache

import cv2
import numpy as np

from simref.classification.patches import MIN_CONTRAST, PATCH_SIDE_PX, Patches

EPSILON = 1e-6
SOBEL = (-1.0, 0.0, 1.0), (1.0, 2.0, 1.0)
_Y, _X = (np.mgrid[:PATCH_SIDE_PX, :PATCH_SIDE_PX].astype(np.float32) - (PATCH_SIDE_PX - 1) / 2).reshape(2, -1)
_MOMENT_BASIS = np.stack([np.ones_like(_X), _X, _Y, _X * _X, _Y * _Y, _X * _Y], axis=1)


def measure_patches(patches: Patches) -> np.ndarray:
    """Return (n, measurement count). Each is a logarithm or a ratio, so their scales are similar."""
    frame, reference, mask = (np.ascontiguousarray(patches.planes[:, channel]) for channel in range(3))
    soft_mask, smooth_frame = _blur_patches(mask, 7), _blur_patches(frame, 3)
    body, core, outside = _Region(mask), _Region(mask * np.square(np.square(soft_mask))), _Region(1 - mask)
    ring = _Region(soft_mask * (1 - mask))
    difference = smooth_frame - _blur_patches(reference, 3)
    difference -= outside.compute_mean(difference)[:, None, None]
    magnitude = np.sqrt(body.compute_mean(difference**2)) + MIN_CONTRAST
    background_level = outside.compute_mean(reference)
    contrast = outside.compute_std(smooth_frame) + magnitude / 2
    detail = np.abs(frame - smooth_frame)
    gradient_x, gradient_y = (np.abs(_filter_patches(smooth_frame, *kernels)) for kernels in (SOBEL, SOBEL[::-1]))
    area_px, length_px, width_px, angle = patches.geometry.T
    anisotropy = 1 - width_px / length_px
    columns = [
        *np.log([area_px, length_px, width_px, length_px / width_px, area_px / (length_px * width_px)]),
        anisotropy * np.cos(2 * angle),
        np.log(magnitude),
        np.log(body.compute_std(smooth_frame) / magnitude + 0.05),
        np.log(body.compute_std(reference) / contrast + 0.05),
        np.log(outside.compute_std(reference) / magnitude + 0.05),
        np.log(outside.compute_std(difference) / magnitude + 0.05),
        body.compute_std(difference) / magnitude,
        body.compute_mean(np.abs(difference)) / magnitude,
        *(region.compute_mean(difference) / magnitude for region in (body, core, ring)),
        *((region.compute_mean(frame) - background_level) / contrast for region in (body, core, ring)),
        *((region.compute_mean(reference) - background_level) / contrast for region in (core, ring)),
        np.log(core.compute_mean(frame) + 0.05),
        np.log(background_level + 0.05),
        _compute_log_ratio(core.compute_mean(detail), outside.compute_mean(detail)),
        *(_compute_log_ratio(body.compute_mean(plane), 8 * magnitude) for plane in (gradient_x, gradient_y)),
        _compute_log_ratio(core.compute_mean(gradient_x + gradient_y), body.compute_mean(gradient_x + gradient_y)),
        *_measure_moments(difference * soft_mask / magnitude[:, None, None], mask),
        # Shading and shadow, in the frame's own directions: they tell a pit from a particle.
        *_measure_dipole(difference / magnitude[:, None, None], body, angle),
        *_measure_dipole(
            difference / magnitude[:, None, None], _Region(_blur_patches(soft_mask, 13) * (1 - mask)), angle
        ),
        *(np.maximum(sign * difference * mask, 0).max((1, 2)) / magnitude for sign in (1, -1)),
        *np.tanh(patches.colour.T / magnitude),
    ]
    return np.stack(columns, axis=1).astype(np.float32)


class _Region:
    """A weighted region of each patch."""

    def __init__(self, weights: np.ndarray) -> None:
        self._weights = weights.reshape(len(weights), -1)
        self._total = self._weights.sum(1) + EPSILON

    def compute_mean(self, planes: np.ndarray) -> np.ndarray:
        return np.einsum("np,np->n", self._weights, planes.reshape(len(planes), -1)) / self._total

    def compute_std(self, planes: np.ndarray) -> np.ndarray:
        return np.sqrt(self.compute_mean(np.square(planes - self.compute_mean(planes)[:, None, None])))


def _compute_log_ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.log((numerator + MIN_CONTRAST) / (denominator + MIN_CONTRAST))


@cache
def _build_filter_matrix(kernel: tuple[float, ...]) -> np.ndarray:
    """Return the matrix that filters a patch's columns. One batched product is faster than a call per patch."""
    return cv2.filter2D(np.eye(PATCH_SIDE_PX, dtype=np.float32), -1, np.array(kernel, np.float32))


def _filter_patches(planes: np.ndarray, kernel_x: tuple[float, ...], kernel_y: tuple[float, ...]) -> np.ndarray:
    filtered_rows = planes.reshape(-1, PATCH_SIDE_PX) @ _build_filter_matrix(kernel_x).T
    return _build_filter_matrix(kernel_y) @ filtered_rows.reshape(planes.shape)


def _blur_patches(planes: np.ndarray, kernel_size: int) -> np.ndarray:
    kernel = tuple(cv2.getGaussianKernel(kernel_size, 0).ravel().tolist())
    return _filter_patches(planes, kernel, kernel)


def _measure_moments(difference: np.ndarray, mask: np.ndarray) -> list[np.ndarray]:
    """Return the elongation and extent of the energy of `difference`, and its dipole along each axis."""
    difference = difference.reshape(len(difference), -1)
    moments = np.square(np.square(difference)) @ _MOMENT_BASIS
    _, x, y, xx, yy, xy = (moments / (moments[:, :1] + EPSILON)).T
    variance_x, variance_y, covariance = xx - x * x + 0.1, yy - y * y + 0.1, xy - x * y
    mean_variance, anisotropy = (variance_x + variance_y) / 2, np.hypot((variance_x - variance_y) / 2, covariance)
    mask_area = mask.sum((1, 2)) + 1
    dipoles = np.abs(difference @ _MOMENT_BASIS[:, 1:3]).T / mask_area**1.5
    return [
        np.log((mean_variance + anisotropy) / (mean_variance - anisotropy)),
        np.log(mean_variance / mask_area),
        *np.log(dipoles + 0.02),
    ]


def _measure_dipole(planes: np.ndarray, region: _Region, angle: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the slope of `planes` across `region`, along the frame's x and y. The patches are rotated by `angle`."""
    centred = planes - region.compute_mean(planes)[:, None, None]
    along, across = (
        region.compute_mean(centred * axis) / (region.compute_std(np.broadcast_to(axis, planes.shape)) + 0.5)
        for axis in (_X.reshape(planes.shape[1:]), _Y.reshape(planes.shape[1:]))
    )
    return along * np.cos(angle) - across * np.sin(angle), along * np.sin(angle) + across * np.cos(angle)
