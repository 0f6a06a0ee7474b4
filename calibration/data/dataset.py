"""A size-limited subset of the calibration frames, split into training and held-out samples."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from tqdm import tqdm

from simref.calibration.data.crop_previews import CropPreview, record_crop
from simref.calibration.data.overlap import OverlapGroup, find_overlap_groups
from simref.calibration.data.samples import CalibrationSample
from simref.calibration.data.sources import FrameEntry
from simref.core.care_areas import box_to_slices
from simref.core.errors import FrameError, SimrefError
from simref.core.frame import Box, Frame, RecipeImageArea, compute_pixel_digest
from simref.inspection.bit_depth import convert_channels, describe_channels
from simref.inspection.inspector import PIXEL_SIZE_TOLERANCE
from simref.inspection.registration import register_reference
from simref.io.databar import find_image_area
from simref.io.image_files import MAX_MASK_FRACTION
from simref.recipe.manifest import IntensityLevels

MAX_FRAMES = 400  # applies separately to the clean and to the labelled frames
MAX_PIXEL_VALUES = 64_000_000  # 256 MB as float32
MIN_SIDE_PX = 64
MIN_STRIP_PX = MIN_SIDE_PX // 2
MAX_TILE_SIDE_PX = 1024  # larger frames are tiled, so that one huge frame is split and sampled like many frames
HELD_OUT_FRACTION = 0.25
MIN_GROUPS_FOR_WHOLE_SPLIT = 8  # with fewer overlap groups, a strip of each is held out instead of whole groups


@dataclass(frozen=True, slots=True, eq=False)
class CalibrationDataset:
    train: list[CalibrationSample]
    held_out: list[CalibrationSample]
    frames_given: int
    frames_read: int
    frame_area_px: int  # the median
    bits: int
    pixel_size_nm: float | None
    overlapping_count: int = 0  # samples that overlap an earlier one
    frame_digests: tuple[str, ...] = ()  # of the pixels of each frame that was read
    image_area: RecipeImageArea | None = None  # if the user specified one
    crop_previews: list[CropPreview] = field(default_factory=list)
    pixel_aspect_ratio: float = 1.0

    @property
    def distinct_frame_count(self) -> int:
        return max(self.frames_read - self.overlapping_count, 1)

    @property
    def samples(self) -> list[CalibrationSample]:
        return self.held_out + self.train

    @property
    def channels(self) -> int:
        return self.train[0].pixels.shape[2]

    @property
    def has_captured_references(self) -> bool:
        return self.train[0].captured_reference is not None

    def get_unlabelled_pixels(self) -> list[np.ndarray]:
        """Return the pixels for the layer statistics: of the unlabelled samples, or of all if every one is labelled."""
        unlabelled_pixels = [sample.pixels for sample in self.samples if not sample.has_labels]
        return unlabelled_pixels or [sample.pixels for sample in self.samples]

    def split(self) -> CalibrationDataset:
        """Hold out part of `train`. Labels are scarce, so labelled samples are held out only if none is clean."""
        clean, labelled = (
            [sample for sample in self.train if (sample.mask is None) == is_clean] for is_clean in (True, False)
        )
        groups = find_overlap_groups(clean or labelled)
        train, held_out = _split_groups(groups)
        overlapping_count = len(clean or labelled) - len(groups)
        return replace(
            self, train=train + labelled if clean else train, held_out=held_out, overlapping_count=overlapping_count
        )


def load_dataset(
    entries: Sequence[FrameEntry],
    rng: np.random.Generator,
    bits: int | None = None,
    progress: bool = False,
    validate_frame: Callable[[Frame], Frame] = lambda frame: frame,
    image_area: Box | None = None,
) -> CalibrationDataset:
    """Read `entries` into a dataset with every sample in `train`.

    `validate_frame` returns the frame to use, which it may modify, or raises FrameError to reject it. `image_area`
    overrides every frame's own.
    """
    samples: list[CalibrationSample] = []
    areas_px: list[int] = []
    pixel_sizes_nm: dict[str, float] = {}
    pixel_heights_nm: dict[str, float] = {}
    frame_digests: list[str] = []
    crop_previews: list[CropPreview] = []
    for is_labelled in (False, True):
        candidates = [entry for entry in entries if (entry.mask is not None) == is_labelled]
        selected = [candidates[index] for index in rng.permutation(len(candidates))[:MAX_FRAMES]]
        remaining_values = MAX_PIXEL_VALUES
        for entry in tqdm(selected, "reading", unit=" frames", disable=not (progress and selected), leave=False):
            try:
                frame, mask = entry.read_frame_and_mask()
                frame = validate_frame(frame if image_area is None else replace(frame, image_area=image_area))
                frame_area = find_image_area(frame)
                frame_sample = _build_sample(entry.name, frame, frame_area, mask, bits)
                _validate_mask(frame_sample, entry)
            except FrameError as error:
                raise SimrefError(f"cannot calibrate on {entry.name}: {error}") from error
            areas_px.append(frame_sample.area_px)
            frame_digests.append(compute_pixel_digest(frame.pixels))
            record_crop(crop_previews, entry.name, frame.pixels, frame_area)
            if frame.pixel_size_nm and frame.pixel_height_nm:
                pixel_sizes_nm[entry.name], pixel_heights_nm[entry.name] = frame.pixel_size_nm, frame.pixel_height_nm
            for tile in _select_tiles(frame_sample, MAX_PIXEL_VALUES // len(selected), rng):
                samples.append(tile.map_images(np.copy))
                remaining_values -= tile.pixels.size
            if remaining_values <= 0:
                break
    if any(sample.pixels.shape[2] == 3 for sample in samples):
        samples = [sample.with_channel_count(3) for sample in samples]
    _validate_channels(samples)
    _validate_pixel_sizes(pixel_sizes_nm, "nm")
    _validate_pixel_sizes(pixel_heights_nm, "nm high")
    bit_depth = _infer_bit_depth(samples)
    pixel_size_nm = float(np.median(list(pixel_sizes_nm.values()))) if pixel_sizes_nm else None
    samples = [_to_float(sample, bit_depth) for sample in samples]
    frame_shapes = tuple(sorted({(preview.height, preview.width) for preview in crop_previews}))
    aspect_ratios = [pixel_heights_nm[name] / size_nm for name, size_nm in pixel_sizes_nm.items()]
    return CalibrationDataset(
        samples,
        [],
        len(entries),
        len(areas_px),
        int(np.median(areas_px)),
        bit_depth,
        pixel_size_nm,
        frame_digests=tuple(frame_digests),
        image_area=None if image_area is None else RecipeImageArea(image_area, frame_shapes),
        crop_previews=crop_previews,
        pixel_aspect_ratio=round(float(np.median(aspect_ratios or [1])), 6),
    )


def _validate_mask(sample: CalibrationSample, entry: FrameEntry) -> None:
    if sample.mask is not None and (marked_fraction := sample.mask.mean()) > MAX_MASK_FRACTION:
        raise FrameError(
            f"its mask {entry.mask} marks {marked_fraction:.1%} of the frame as defect, and the limit is "
            f"{MAX_MASK_FRACTION:.0%}; invert the mask so that its background is black, or omit the frame"
        )


def _build_sample(
    name: str, frame: Frame, image_area: Box, mask: np.ndarray | None, bits: int | None
) -> CalibrationSample:
    if min(image_area[2:]) < MIN_SIDE_PX:
        raise FrameError(
            f"it is {image_area[2]}×{image_area[3]} px, but calibration needs {MIN_SIDE_PX} or more on each side"
        )
    pixels = convert_channels(frame.pixels[box_to_slices(image_area)], 1)
    bits = (frame.bits or 8) if pixels.itemsize == 1 else bits or frame.bits
    sample = CalibrationSample(
        name, pixels, image_area[:2], bits, None if mask is None else mask[box_to_slices(image_area)]
    )
    if frame.reference is None:
        return sample
    # The dataset's bit depth is not known yet, so the reference is scaled to the frame's own integer range.
    bit_depth = bits or _find_min_bit_depth(sample)
    full_scale = np.float32(2**bit_depth - 1)
    levels = IntensityLevels(float(pixels.mean() / full_scale), 1.0, bit_depth)
    return replace(
        sample, captured_reference=register_reference(frame, image_area, pixels / full_scale, levels) * full_scale
    )


def _select_tiles(
    frame_sample: CalibrationSample, max_values: int, rng: np.random.Generator
) -> list[CalibrationSample]:
    """Select random tiles up to `max_values` pixel values, and at least one. Tiles with marked points come first."""
    tiles = _split_into_tiles(frame_sample)
    shuffled = [tiles[index] for index in rng.permutation(len(tiles))]
    tile_count = max(1, max_values // tiles[0].pixels.size)
    return sorted(shuffled, key=lambda tile: not tile.list_marked_points())[:tile_count]


def _split_into_tiles(sample: CalibrationSample) -> list[CalibrationSample]:
    rows, columns = (_split_evenly(side) for side in sample.pixels.shape[:2])
    return [sample.crop(row_slice, column_slice) for row_slice in rows for column_slice in columns]


def _split_evenly(length: int) -> list[slice]:
    tile_count = math.ceil(length / MAX_TILE_SIDE_PX)
    return [slice(length * index // tile_count, length * (index + 1) // tile_count) for index in range(tile_count)]


def _validate_channels(samples: list[CalibrationSample]) -> None:
    names_by_format = {describe_channels(sample.pixels.shape[2]): sample.name for sample in samples}
    if len(names_by_format) > 1:
        description = " and ".join(f"{name} is {channel_format}" for channel_format, name in names_by_format.items())
        raise SimrefError(f"{description}: make one recipe for each kind of frame")


def _validate_pixel_sizes(pixel_sizes_nm: dict[str, float], unit: str) -> None:
    if pixel_sizes_nm and max(pixel_sizes_nm.values()) > min(pixel_sizes_nm.values()) * (1 + PIXEL_SIZE_TOLERANCE):
        finest_name, *_, coarsest_name = sorted(pixel_sizes_nm, key=lambda name: pixel_sizes_nm[name])
        raise SimrefError(
            f"{finest_name} has {pixel_sizes_nm[finest_name]:g} {unit} pixels and "
            f"{coarsest_name} has {pixel_sizes_nm[coarsest_name]:g} {unit}: "
            "make one recipe for each magnification"
        )


def _infer_bit_depth(samples: list[CalibrationSample]) -> int:
    """Return the bit depth of the 16-bit frames. 14 is never inferred, since a dim 16-bit frame is more likely."""
    samples_16_bit = [sample for sample in samples if sample.pixels.itemsize == 2]
    if declared_bits := [sample.bits for sample in samples_16_bit if sample.bits]:
        return max(declared_bits)
    return max((_find_min_bit_depth(sample) for sample in samples_16_bit), default=16)


def _find_min_bit_depth(sample: CalibrationSample) -> int:
    return next(bit_depth for bit_depth in (8, 10, 12, 16) if sample.pixels.max() < 2**bit_depth)


def _to_float(sample: CalibrationSample, bit_depth: int) -> CalibrationSample:
    bits = sample.bits or bit_depth
    if sample.pixels.max() >= 2**bits:
        raise SimrefError(f"{sample.name} has a pixel of {sample.pixels.max()}, which does not fit in {bits} bits")
    return sample.map_images(lambda image: image if image.dtype == bool else image / np.float32(2**bits - 1))


def _split_groups(groups: list[OverlapGroup]) -> tuple[list[CalibrationSample], list[CalibrationSample]]:
    train: list[CalibrationSample] = []
    held_out: list[CalibrationSample] = []
    for index, group in enumerate(groups):
        if len(groups) >= MIN_GROUPS_FOR_WHOLE_SPLIT:
            # A fixed stride through a shuffled list avoids holding out all of a huge frame's tiles together.
            train_parts, held_out_parts = (
                (list(group.offsets), []) if index % round(1 / HELD_OUT_FRACTION) else ([], list(group.offsets))
            )
        else:
            axis = int(group.shape[1] >= group.shape[0])
            length = int(group.shape[axis])
            strip_px = max(round(length * HELD_OUT_FRACTION), MIN_STRIP_PX)
            bands = (
                ((strip_px, length), (0, strip_px))
                if index % 2
                else ((0, length - strip_px), (length - strip_px, length))
            )
            train_parts, held_out_parts = (group.crop(axis, *band, MIN_STRIP_PX) for band in bands)
        train += train_parts
        # Keep only the largest: overlapping samples of one location are not independent evidence.
        held_out += sorted(held_out_parts, key=lambda sample: sample.area_px)[-1:]
    return train, held_out
