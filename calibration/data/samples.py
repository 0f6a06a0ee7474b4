"""A sample is a calibration frame, or a crop of one, with its labels and its captured reference."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import cv2
import numpy as np

from simref.inspection.bit_depth import convert_channels

Point = tuple[int, int]  # x and y


@dataclass(frozen=True, slots=True, eq=False)
class CalibrationSample:
    name: str
    pixels: np.ndarray  # (h, w, c); float32 in 0..1 once it is in a dataset
    origin: Point = (0, 0)  # in frame pixels
    bits: int | None = None
    mask: np.ndarray | None = None  # (h, w) bool: the user's defect labels
    captured_reference: np.ndarray | None = None  # as `pixels`; registered, and NaN where it has no coverage
    nuisances: tuple[Point, ...] = ()  # clean points that an earlier recipe flagged, in frame pixels
    unlearned_points: tuple[Point, ...] = ()  # in frame pixels; an update repeats them to oversample them. Not stored.
    # (h, w) bool: detections of a nuisance class, which are trained on neither as defects nor as clean pattern
    ignore_mask: np.ndarray | None = None

    @property
    def area_px(self) -> int:
        return self.pixels.shape[0] * self.pixels.shape[1]

    @property
    def has_labels(self) -> bool:
        return self.mask is not None or self.ignore_mask is not None

    def map_images(self, transform: Callable[[np.ndarray], np.ndarray]) -> CalibrationSample:
        """Return a copy with `transform` applied to the pixels, the masks and the captured reference."""
        mask, ignore_mask, reference = (
            None if image is None else transform(image)
            for image in (self.mask, self.ignore_mask, self.captured_reference)
        )
        pixels = transform(self.pixels)
        return replace(self, pixels=pixels, mask=mask, ignore_mask=ignore_mask, captured_reference=reference)

    def with_channel_count(self, channel_count: int) -> CalibrationSample:
        return self.map_images(lambda image: convert_channels(image, channel_count) if image.ndim == 3 else image)

    def crop(self, rows: slice, columns: slice) -> CalibrationSample:
        origin = self.origin[0] + (columns.start or 0), self.origin[1] + (rows.start or 0)
        return replace(self.map_images(lambda image: image[rows, columns]), origin=origin)

    def list_marked_points(self) -> list[Point]:
        """Return the nuisances and the centroids of the labelled defects, in the sample's own pixels."""
        points = [(x - self.origin[0], y - self.origin[1]) for x, y in self.nuisances + self.unlearned_points]
        if self.mask is not None:
            centres = cv2.connectedComponentsWithStats(self.mask.astype(np.uint8))[3]
            points += [(x, y) for x, y in centres[1:].astype(int).tolist()]
        return points

    def dilate_labels(self, radius_px: int) -> np.ndarray:
        """Return what is not clean pattern, `mask` and `ignore_mask`, dilated by `radius_px`, as (h, w) bool."""
        masks = [mask for mask in (self.mask, self.ignore_mask) if mask is not None]
        if not masks:
            return np.zeros(self.pixels.shape[:2], bool)
        return cv2.dilate(np.any(masks, 0).astype(np.uint8), np.ones((2 * radius_px + 1,) * 2, np.uint8)).view(bool)
