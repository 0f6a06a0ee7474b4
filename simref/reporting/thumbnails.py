"""Renders the images that are stored with a result: the mask, an overview, and a close-up of each defect."""

import math
from collections.abc import Iterator, Sequence
from itertools import count

import cv2
import imagecodecs
import msgspec
import numpy as np

from simref.core import care_areas
from simref.core.frame import Box, Frame
from simref.core.result import Defect, Result

CLOSE_UP_PX = 96  # a multiple of JPEG's 16 px block, so that no block spans two close-ups in the atlas
PANEL_PX = 384
GUTTER_PX = 4
JPEG_MAX_SIDE_PX = 65_500
MASK_COLOUR = (255, 64, 48)
BOX_COLOUR = (255, 214, 0)
NUISANCE_BOX_COLOUR = (110, 190, 255)

DisplayRange = tuple[float, float]  # the pixel values that are displayed as black and as white


class Thumbnails(msgspec.Struct, frozen=True, omit_defaults=True):
    """The encoded images of one result. All but the mask are contrast-stretched and lossy, for display only."""

    mask: bytes = b""  # PNG of the frame's size; empty unless the verdict is defective
    overview: bytes = b""  # JPEG of the inspected box in three panels: frame, reference and mask
    atlas: bytes = b""  # JPEG that contains the neighbourhood of every defect
    windows: tuple[Box, ...] = ()  # the box in `atlas` of each of `Result.defects`, and then of `Result.nuisances`
    defect_ids: tuple[int, ...] = ()  # of `windows`; empty if they are 1, 2 and so on
    reference: bytes = b""  # JPEG of `Result.reference`, at native scale and contrast; only `inspect` sets it

    def decode_close_ups(self) -> Iterator[np.ndarray]:
        """Yield a square greyscale or RGB image for each of `windows`."""
        if self.windows:
            atlas = imagecodecs.jpeg8_decode(self.atlas)
            for window in self.windows:
                yield _extract_close_up(atlas, window)

    def find_windows(self, result: Result) -> list[Box | None]:
        """Return the window of each defect and then each nuisance, even if a review has moved or added some."""
        windows_by_id = dict(zip(self.defect_ids or count(1), self.windows, strict=False))
        return [windows_by_id.get(defect_id) for defect_id in list_defect_ids(result)]


def encode_mask(mask: np.ndarray) -> bytes:
    # Run-length encoding suits a binary mask, and per-row filter selection would dominate the encoding time.
    png = imagecodecs.PNG
    return bytes(imagecodecs.png_encode(mask, level=1, strategy=png.STRATEGY.RLE, filter=png.FILTER.NONE))


def encode_jpeg(image: np.ndarray, quality: int = 90) -> bytes:
    return bytes(imagecodecs.jpeg8_encode(np.ascontiguousarray(image), level=quality))


def encode_reference(result: Result) -> bytes:
    """Return the reference of a frame that has detections as a JPEG, and no bytes for any other frame."""
    if result.reference is None or not (result.defects or result.nuisances):
        return b""
    reference = _select_display_channels(result.reference)
    return encode_jpeg(reference) if max(reference.shape) <= JPEG_MAX_SIDE_PX else b""


def render_thumbnails(frame: Frame, result: Result, *, include_clean: bool = False) -> Thumbnails | None:
    """Render a frame that has detections. For any other, return None, or an overview if `include_clean`."""
    thumbnails = render_close_ups(frame, result)
    if thumbnails is None and not include_clean:
        return None
    return msgspec.structs.replace(thumbnails or Thumbnails(), overview=render_overview(frame, result))


def render_overview(frame: Frame, result: Result) -> bytes:
    pixels, area, display_range = _prepare_display(frame, result)
    return encode_jpeg(_compose_panels(pixels, result, area, display_range), quality=80)


def render_close_ups(frame: Frame, result: Result) -> Thumbnails | None:
    """Return the thumbnails without the overview, or None if the frame has no detections."""
    if result.mask is None and not result.nuisances:
        return None
    pixels, area, display_range = _prepare_display(frame, result)
    frame_windows = _compute_defect_windows((*result.defects, *result.nuisances), area)
    atlas, windows = _build_atlas(_crop_image(pixels, area), frame_windows)
    defect_ids = list_defect_ids(result)
    return Thumbnails(
        mask=b"" if result.mask is None else encode_mask(result.mask),
        atlas=encode_jpeg(_stretch_contrast(atlas, display_range)),
        windows=windows,
        defect_ids=() if defect_ids == tuple(range(1, len(windows) + 1)) else defect_ids,
    )


def list_defect_ids(result: Result) -> tuple[int, ...]:
    """Return the ID of each defect and then each nuisance. One that has none is numbered by its position."""
    return tuple(defect.id or number for number, defect in enumerate((*result.defects, *result.nuisances), 1))


def _prepare_display(frame: Frame, result: Result) -> tuple[np.ndarray, Box, DisplayRange]:
    pixels = _select_display_channels(frame.pixels)
    area = result.inspected or (0, 0, pixels.shape[1], pixels.shape[0])
    return pixels, area, _compute_display_range(_crop_image(pixels, area))


def _select_display_channels(pixels: np.ndarray) -> np.ndarray:
    return pixels if pixels.ndim == 2 or pixels.shape[2] == 3 else pixels[..., 0]


def _crop_image(image: np.ndarray, box: Box) -> np.ndarray:
    return image[care_areas.box_to_slices(box)]


def _convert_to_rgb(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(image, cv2.COLOR_GRAY2RGB) if image.ndim == 2 else image


def _subsample_image(image: np.ndarray) -> np.ndarray:
    # The strides are odd, because an even stride aliases with common pitches and samples only lines or only spaces.
    return image[:: image.shape[0] // 64 | 1, :: image.shape[1] // 64 | 1]


def _compute_display_range(image: np.ndarray) -> DisplayRange:
    samples = _subsample_image(image)
    low, high = float(samples.min()), float(samples.max())
    margin = max(0.1 * (high - low), 1.0)  # a defect's intensity is often outside the pattern's range
    return max(low - margin, 0.0), min(high + margin, np.iinfo(image.dtype).max)


def _stretch_contrast(image: np.ndarray, display_range: DisplayRange) -> np.ndarray:
    black, white = display_range
    gain = 255 / (white - black)
    return cv2.addWeighted(image, gain, image, 0, -gain * black, dtype=cv2.CV_8U)


def _downscale_image(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize to `size` (width, height), averaging about 4 × 4 samples a pixel so that large frames cost no more."""
    stride = max(min(image.shape[1] // size[0], image.shape[0] // size[1]) // 4, 1)
    return cv2.resize(image[::stride, ::stride], size, interpolation=cv2.INTER_AREA)


def _compose_panels(pixels: np.ndarray, result: Result, area: Box, display_range: DisplayRange) -> np.ndarray:
    left, top, width, height = area
    downscale_factor = math.ceil(max(width, height) / PANEL_PX)
    panel_size = max(width // downscale_factor, 1), max(height // downscale_factor, 1)
    scaled_frame = _downscale_image(_crop_image(pixels, area), panel_size)
    frame_panel = _convert_to_rgb(_stretch_contrast(scaled_frame, display_range))

    reference_panel = np.full_like(frame_panel, 255)
    if result.reference is not None:
        scaled_reference = _downscale_image(_select_display_channels(result.reference), panel_size)
        # Both panels share one display range: stretching a low-contrast reference separately would amplify it until
        # it no longer resembled the frame.
        mean_ratio = (cv2.mean(scaled_reference)[0] + 1e-3) / (cv2.mean(scaled_frame)[0] + 1e-3)
        reference_range = display_range[0] * mean_ratio, display_range[1] * mean_ratio
        reference_panel = _convert_to_rgb(_stretch_contrast(scaled_reference, reference_range))

    mask_panel = frame_panel // 2
    if result.mask is not None:
        is_masked = _downscale_image(_crop_image(result.mask, area), panel_size) > 0
        mask_panel.reshape(-1, 3)[np.flatnonzero(is_masked)] = MASK_COLOUR
    # Each detection gets a bounding box, because it may be smaller than one overview pixel.
    for detections, colour in (result.nuisances, NUISANCE_BOX_COLOUR), (result.defects, BOX_COLOUR):
        if detections:
            x, y, w, h = (np.array([defect.box for defect in detections]) - (left, top, 0, 0)).T
            corners = np.stack([x, y, x + w, y, x + w, y + h, x, y + h], axis=1).reshape(-1, 4, 2)
            corners = corners * (panel_size[0] / width, panel_size[1] / height) + [(-3, -3), (3, -3), (3, 3), (-3, 3)]
            cv2.polylines(mask_panel, list(corners.astype(np.int32)), isClosed=True, color=colour)

    gutter = np.full((panel_size[1], GUTTER_PX, 3), 255, np.uint8)
    return cv2.hconcat([frame_panel, gutter, reference_panel, gutter, mask_panel])


def _compute_defect_windows(defects: Sequence[Defect], area: Box) -> list[Box]:
    """Return a square window around each defect, shifted to lie inside `area`, and relative to its origin."""
    boxes = np.array([defect.box for defect in defects]).reshape(-1, 4)
    sides = np.maximum(boxes[:, 2:].max(axis=1, keepdims=True) * 3 // 2, CLOSE_UP_PX)
    sizes = np.minimum(sides, area[2:])
    origins = np.clip(boxes[:, :2] - area[:2] + (boxes[:, 2:] - sizes) // 2, 0, area[2:] - sizes)
    return [(x, y, w, h) for x, y, w, h in np.hstack([origins, sizes]).tolist()]


def _extract_close_up(image: np.ndarray, window: Box) -> np.ndarray:
    """Return `window` zero-padded to a square of CLOSE_UP_PX: at native scale if it fits, and downscaled otherwise."""
    crop = _crop_image(image, window)
    if (factor := max(window[2:]) / CLOSE_UP_PX) > 1:
        crop = _downscale_image(crop, (max(round(window[2] / factor), 1), max(round(window[3] / factor), 1)))
    close_up = np.zeros((CLOSE_UP_PX, CLOSE_UP_PX, *image.shape[2:]), image.dtype)
    close_up[: crop.shape[0], : crop.shape[1]] = crop
    return close_up


def _build_atlas(image: np.ndarray, windows: list[Box]) -> tuple[np.ndarray, tuple[Box, ...]]:
    """Pack the `windows` of `image` into one image. Return it, and each window's box in it."""
    height, width = image.shape[:2]
    if len(windows) * CLOSE_UP_PX**2 >= height * width and max(height, width) <= JPEG_MAX_SIDE_PX:
        return image, tuple(windows)  # with this many defects, the frame is smaller than a grid of close-ups
    column_count = math.isqrt(len(windows)) or 1
    row_count = math.ceil(len(windows) / column_count) or 1
    atlas = np.zeros((row_count * CLOSE_UP_PX, column_count * CLOSE_UP_PX, *image.shape[2:]), image.dtype)
    cells = tuple(
        (index % column_count * CLOSE_UP_PX, index // column_count * CLOSE_UP_PX, CLOSE_UP_PX, CLOSE_UP_PX)
        for index in range(len(windows))
    )
    for cell, window in zip(cells, windows, strict=True):
        _crop_image(atlas, cell)[:] = _extract_close_up(image, window)
    return atlas, cells
