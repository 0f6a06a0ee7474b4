"""Renders a frame's layers for display: frame, reference, difference and mask."""

from collections.abc import Iterable
from typing import Literal

import cv2
import msgspec
import numpy as np

from simref.core.care_areas import box_to_slices
from simref.core.frame import Box
from simref.core.result import Result
from simref.reporting.thumbnails import Thumbnails, render_thumbnails
from simref.review.frame_images import FrameImages

Layer = Literal["frame", "reference", "difference", "mask"]
Colour = tuple[int, int, int]

MIN_CROP_PX = 96
DIFFERENCE_BLUR_PX = 1.2
DIFFERENCE_RANGE = 9.0  # the difference that is shown at full colour, in standard deviations of its noise
BRIGHTER_COLOUR, DARKER_COLOUR = (255, 176, 46), (64, 170, 255)
DEFECT_COLOUR, NUISANCE_COLOUR, PAINTED_COLOUR = (255, 72, 72), (140, 150, 168), (60, 220, 140)
MASK_BACKGROUND_GAIN = 0.45


def _build_difference_palette() -> np.ndarray:
    strengths = np.linspace(-1, 1, 256)[:, None]
    colours = np.where(strengths > 0, BRIGHTER_COLOUR, DARKER_COLOUR)
    return (14 + (colours - 14) * np.abs(strengths) ** 1.5).astype(np.uint8)


_DIFFERENCE_PALETTE = _build_difference_palette()


def compute_crop_box(box: Box, shape: tuple[int, ...]) -> Box:
    """Return a square around `box`, moved and clipped to lie within a frame of `shape`."""
    side = max(MIN_CROP_PX, 2 * max(box[2:]))
    width, height = min(side, shape[1]), min(side, shape[0])
    left = min(max(box[0] + (box[2] - width) // 2, 0), shape[1] - width)
    return left, min(max(box[1] + (box[3] - height) // 2, 0), shape[0] - height), width, height


def lacks_close_ups(result: Result, thumbnails: Thumbnails | None) -> bool:
    return None in (thumbnails or Thumbnails()).find_windows(result)


def render_close_ups(images: FrameImages, result: Result) -> Thumbnails | None:
    """Return the thumbnails of `result` that the gallery and a KLARF need."""
    mask = np.zeros(images.frame.pixels.shape[:2], np.uint8) if images.mask is None else images.mask
    thumbnails = render_thumbnails(images.frame, result.copy_with(mask=mask))
    return thumbnails and msgspec.structs.replace(thumbnails, overview=b"")


class FrameRenderer:
    """The contrast is set from the whole inspected box, so that every crop of a frame matches the others."""

    def __init__(self, images: FrameImages, inspected: Box | None) -> None:
        pixels = images.frame.pixels
        self._pixels = pixels if pixels.ndim == 2 or pixels.shape[2] == 3 else pixels[..., 0]
        self._reference = images.reference
        if self._reference is not None and self._reference.ndim != self._pixels.ndim:
            planar = np.atleast_3d(self._reference)[..., 0]
            self._reference = planar if self._pixels.ndim == 2 else np.dstack([planar] * 3)
        self._area = inspected or (0, 0, pixels.shape[1], pixels.shape[0])
        samples = self._sample_area(self._pixels)
        low, high = np.percentile(samples, (0.05, 99.95))
        margin = max(0.1 * (high - low), 1.0)
        self._black, self._white = max(low - margin, 0), min(high + margin, np.iinfo(pixels.dtype).max)
        self._reference_gain = 1.0
        if self._reference is not None:
            self._reference_gain = (samples.mean() + 1e-3) / (self._sample_area(self._reference).mean() + 1e-3)

    def _sample_area(self, image: np.ndarray) -> np.ndarray:
        # The strides are odd, because an even stride aliases with common pitches.
        return image[box_to_slices(self._area)][:: self._area[3] // 200 | 1, :: self._area[2] // 200 | 1]

    def render_layer(
        self, layer: Layer, box: Box, max_side_px: int, overlays: Iterable[tuple[Box, np.ndarray, Colour]] = ()
    ) -> np.ndarray | None:
        """Return `box` of the layer as uint8, or None if it needs a reference and there is none.

        `overlays` are the box, the bool mask and the colour of each defect on the mask layer.
        """
        scale = min(max_side_px / max(box[2:]), 1)
        size = max(round(box[2] * scale), 1), max(round(box[3] * scale), 1)
        if layer == "frame":
            return self._stretch_contrast(_resize_crop(self._pixels, box, size), 1)
        if layer == "mask":
            return self._render_mask(box, size, overlays)
        if self._reference is None:
            return None
        if layer == "reference":
            return self._stretch_contrast(_resize_crop(self._reference, box, size), self._reference_gain)
        return self._render_difference(self._reference, box, size)

    def _stretch_contrast(self, image: np.ndarray, gain: float) -> np.ndarray:
        slope = 255 / (self._white - self._black)
        return cv2.addWeighted(image, gain * slope, image, 0, -slope * self._black, dtype=cv2.CV_8U)

    def _compute_difference(self, reference: np.ndarray, box: Box, size: tuple[int, int]) -> np.ndarray:
        frame_crop, reference_crop = (_resize_crop(image, box, size) for image in (self._pixels, reference))
        difference = frame_crop.astype(np.float32) - reference_crop * np.float32(self._reference_gain)
        return cv2.GaussianBlur(np.atleast_3d(difference).mean(axis=2), (0, 0), DIFFERENCE_BLUR_PX)

    def _render_difference(self, reference: np.ndarray, box: Box, size: tuple[int, int]) -> np.ndarray:
        noise_box = (*self._area[:2], min(self._area[2], 512), min(self._area[3], 512))
        noise_std = 1.48 * np.median(np.abs(self._compute_difference(reference, noise_box, noise_box[2:])))
        full_scale = max(DIFFERENCE_RANGE * noise_std, 0.05 * (self._white - self._black))
        is_inspected = np.zeros(self._pixels.shape[:2], np.uint8)
        is_inspected[box_to_slices(self._area)] = 1
        strengths = self._compute_difference(reference, box, size) / full_scale * _resize_crop(is_inspected, box, size)
        return _DIFFERENCE_PALETTE[(127.5 + 127.5 * strengths.clip(-1, 1)).astype(np.uint8)]

    def _render_mask(
        self, box: Box, size: tuple[int, int], overlays: Iterable[tuple[Box, np.ndarray, Colour]]
    ) -> np.ndarray:
        background = self._stretch_contrast(_resize_crop(self._pixels, box, size), 1) * MASK_BACKGROUND_GAIN
        image = np.broadcast_to(np.atleast_3d(background), (size[1], size[0], 3)).astype(np.uint8)
        for defect_box, mask, colour in overlays:
            rows, columns = np.nonzero(mask)
            rows, columns = rows + defect_box[1] - box[1], columns + defect_box[0] - box[0]
            is_inside = (rows >= 0) & (rows < box[3]) & (columns >= 0) & (columns < box[2])
            image[rows[is_inside] * size[1] // box[3], columns[is_inside] * size[0] // box[2]] = colour
        return image


def _resize_crop(image: np.ndarray, box: Box, size: tuple[int, int]) -> np.ndarray:
    return cv2.resize(image[box_to_slices(box)], size, interpolation=cv2.INTER_AREA)
