"""Previews of the calibration frames' image areas, for the calibration report."""

from dataclasses import dataclass

import cv2
import numpy as np

from simref.core.care_areas import box_to_slices
from simref.core.frame import Box
from simref.reporting.thumbnails import encode_jpeg

MAX_PREVIEW_COUNT = 8
MAX_PREVIEW_SIDE_PX = 512
EXCLUDED_COLOUR = (255, 0, 0)
EXCLUDED_OPACITY = 0.4


@dataclass(slots=True, eq=False)
class CropPreview:
    """The calibration frames that have one size and one image area."""

    name: str  # of the first such frame
    width: int
    height: int
    image_area: Box
    jpeg: bytes | None  # that frame, with the excluded part tinted; None after `MAX_PREVIEW_COUNT` previews
    frame_count: int = 1

    @property
    def is_cropped(self) -> bool:
        return self.image_area != (0, 0, self.width, self.height)


def record_crop(previews: list[CropPreview], name: str, pixels: np.ndarray, image_area: Box) -> None:
    """Count the frame in the entry of `previews` that has its size and `image_area`, or else append an entry."""
    height, width = pixels.shape[:2]
    for preview in previews:
        if (preview.width, preview.height, preview.image_area) == (width, height, image_area):
            preview.frame_count += 1
            return
    jpeg = _render_preview(pixels, image_area) if len(previews) < MAX_PREVIEW_COUNT else None
    previews.append(CropPreview(name, width, height, image_area, jpeg))


def _render_preview(pixels: np.ndarray, image_area: Box) -> bytes:
    height, width = pixels.shape[:2]
    scale = min(1, MAX_PREVIEW_SIDE_PX / max(height, width))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    grey = cv2.resize(np.atleast_3d(pixels)[..., 0], size, interpolation=cv2.INTER_AREA)
    image = np.dstack([grey * (255 / max(int(grey.max()), 1))] * 3)
    x, y, area_width, area_height = (round(value * scale) for value in image_area)
    opacity = np.full((*grey.shape, 1), EXCLUDED_OPACITY)
    opacity[box_to_slices((x, y, area_width, area_height))] = 0
    return encode_jpeg((image * (1 - opacity) + opacity * EXCLUDED_COLOUR).round().astype(np.uint8))
