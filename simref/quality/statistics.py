"""Fast statistics of a patch of a frame: mean level, noise, and detail energy in each octave."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import chain, product
from typing import Any

import cv2
import numpy as np

PATCH_PX = 512
MAX_PATCHES_PER_AXIS = 3
STATISTICS_BLOCK_PX = 32
OCTAVE_COUNT = 4  # centred on periods of about 5, 11, 22 and 44 px
NOISE_GAIN = np.array([13.3, 1.89, 0.413, 0.1], np.float32)  # each octave's energy in white noise of variance 1
# The Laplacian applied twice. With one, a strong coarse pattern leaks into the fine octaves and masks their loss.
DETAIL_KERNEL = np.array(
    [[0, 0, 1, 0, 0], [0, 2, -8, 2, 0], [1, -8, 20, -8, 1], [0, 2, -8, 2, 0], [0, 0, 1, 0, 0]], np.float32
)
PADDING_PX = 2  # the radius of DETAIL_KERNEL and of the `cv2.pyrDown` kernel
# For each octave. Borders are excluded because reflection turns a gradient into a ridge, which counts as detail.
INTERIOR_SLICES = (np.s_[:, 2:-2, 2:-2],) * 2 + (np.s_[:, 1:-1, 1:-1], np.s_[:, :, :])
SECOND_DIFFERENCE_KERNEL = np.array([[1, -2, 1]], np.float32)
MIN_PATTERN_SNR = 8.0  # ratio of a block's energy to the noise energy, above which the block contains pattern
MIN_PATTERN_ENERGY = 1e-4  # absolute minimum, for noise-free images
FLAT_LEVEL_RANGE = 1e-4  # an image whose range of levels is below this is constant
CLIP_MARGIN = 0.01  # fraction of full scale; some instruments clip a few counts short of the limit
CLIP_SAMPLES_PER_AXIS = 5  # in each block


class PatchBatch:
    """Patches of one shape, measured together because call overhead exceeds the arithmetic on so few pixels.

    The first axis of each statistic is the patch index. Block statistics are computed lazily, as most frames are
    accepted on the patch means alone.
    """

    def __init__(self, patch_pixels: Sequence[np.ndarray], scale: float) -> None:
        """Each array of `patch_pixels` is (h, w, c), and lies in 0..1 when multiplied by `scale`."""
        self.shape = height, width = patch_pixels[0].shape[:2]
        self.block_grid_shape = _count_blocks(height), _count_blocks(width)
        # Full-resolution pixels stay unscaled, which saves a pass over them. Every derived value is scaled.
        self._padded_counts, count_factor = _build_padded_counts(patch_pixels)
        self._scale = np.float32(scale / count_factor)
        self._counts = self._padded_counts[:, PADDING_PX : PADDING_PX + height]
        self._pyramid, self._details, padded = [], [], self._padded_counts
        for octave in range(OCTAVE_COUNT):
            height, width = (height + 1) // 2, (width + 1) // 2
            downsampled = _apply_to_batch(cv2.pyrDown, padded)[:, PADDING_PX // 2 : PADDING_PX // 2 + height]
            padded, unpadded = _allocate_padded(len(padded), height, width, np.float32)
            unpadded[:] = downsampled
            _reflect_border_rows(padded, height)
            if not octave:
                padded *= self._scale
            self._pyramid.append(unpadded)
            details = _apply_to_batch(cv2.filter2D, padded, -1, DETAIL_KERNEL)
            self._details.append(details[:, PADDING_PX : PADDING_PX + height])
        self.mean_level = self._pyramid[-1].sum((1, 2), np.float64) / self._pyramid[-1][0].size
        self.noise_std = _estimate_noise_std(self._counts) * self._scale
        self.noise_energy = NOISE_GAIN * self.noise_std[:, None] ** 2

    def get_pyramid_level(self, level: int) -> np.ndarray:
        """Return the grey patches downsampled by 2 ** `level`, for 0 <= `level` <= OCTAVE_COUNT: (n, h, w) float32."""
        return self._pyramid[level - 1] if level else self._full_resolution

    @cached_property
    def _full_resolution(self) -> np.ndarray:
        return self._counts * self._scale

    @cached_property
    def block_levels(self) -> np.ndarray:
        return self._compute_block_means(self._pyramid[-1], STATISTICS_BLOCK_PX >> OCTAVE_COUNT)

    @cached_property
    def block_signal(self) -> np.ndarray:
        energy = []
        for octave, (detail, interior) in enumerate(zip(self._details, INTERIOR_SLICES, strict=True), 1):
            squared = np.zeros_like(detail)
            np.square(detail[interior], out=squared[interior])
            energy.append(self._compute_block_means(squared, STATISTICS_BLOCK_PX >> octave))
        return _subtract_noise(np.stack(energy, -1), self.noise_energy[:, None, None])

    @cached_property
    def mean_signal(self) -> np.ndarray:
        """(n, OCTAVE_COUNT): each whole patch's mean squared detail, minus the noise energy."""
        energy = [
            np.vecdot(detail[interior], detail[interior]).sum(1) / detail[0].size
            for detail, interior in zip(self._details, INTERIOR_SLICES, strict=True)
        ]
        return _subtract_noise(np.array(energy).T, self.noise_energy)

    @cached_property
    def block_clipped_fractions(self) -> np.ndarray:
        return np.stack(
            [self._compute_block_means(mask.astype(np.float32), CLIP_SAMPLES_PER_AXIS) for mask in self._clip_masks], 1
        )

    @cached_property
    def clipped_fractions(self) -> np.ndarray:
        """(2, n): the fractions of each patch's pixels that are clipped to black, and to white."""
        return self._clip_masks.sum((2, 3), np.int32) / self._clip_masks[0, 0].size

    @cached_property
    def _clip_masks(self) -> np.ndarray:
        """(2, n, rows, columns) bool: which sampled pixels are clipped to black, and which to white."""
        rows, columns = (
            np.arange(sample_count) * side // sample_count
            for side in self.shape
            for sample_count in [CLIP_SAMPLES_PER_AXIS * _count_blocks(side)]
        )
        flattened = self._padded_counts.reshape(len(self._padded_counts), -1)
        samples = flattened.take((PADDING_PX + rows[:, None]) * self.shape[1] + columns, 1) * self._scale
        return np.array([samples <= CLIP_MARGIN, samples >= 1 - CLIP_MARGIN])

    def _compute_block_means(self, images: np.ndarray, block_side: int) -> np.ndarray:
        row_count, column_count = self.block_grid_shape
        return _resize_batch(images[:, : row_count * block_side, : column_count * block_side], row_count, column_count)


class Patch:
    """A view of one patch of a `PatchBatch`. All levels are fractions of full scale."""

    def __init__(self, batch: PatchBatch, index: int) -> None:
        self.batch, self.index = batch, index
        self.side_px = min(batch.shape)
        self.noise_std: float = batch.noise_std.item(index)  # of the pixel-to-pixel noise
        self.noise_energy = batch.noise_energy[index]  # (OCTAVE_COUNT,): the mean squared detail due to that noise

    @classmethod
    def from_pixels(cls, pixels: np.ndarray, scale: float = 1.0) -> Patch:
        """Measure one (h, w) or (h, w, c) array, as a batch of one."""
        return cls(PatchBatch([np.atleast_3d(pixels)], scale), 0)

    @property
    def grey(self) -> np.ndarray:
        """(h, w) float32."""
        return self.batch.get_pyramid_level(0)[self.index]

    @property
    def levels(self) -> np.ndarray:
        """(rows, columns): the mean level of each block."""
        return self.batch.block_levels[self.index]

    @property
    def block_signal(self) -> np.ndarray:
        """(rows, columns, OCTAVE_COUNT): each block's mean squared detail, minus the noise energy."""
        return self.batch.block_signal[self.index]

    @property
    def block_clipped_fractions(self) -> np.ndarray:
        """(2, rows, columns): the fractions of each block's pixels that are clipped to black and to white."""
        return self.batch.block_clipped_fractions[self.index]

    def select_pattern_blocks(self) -> np.ndarray:
        """Return the signal of the blocks that contain more than noise and weak shading: (blocks, OCTAVE_COUNT)."""
        signal = self.block_signal.reshape(-1, OCTAVE_COUNT)
        mid_band_energy = signal[:, 1] + signal[:, 2]
        threshold = max(
            MIN_PATTERN_SNR * self.noise_energy[1:3].sum(),
            0.05 * compute_quantile(mid_band_energy, 0.75),
            MIN_PATTERN_ENERGY,
        )
        return signal[mid_band_energy > threshold]

    def is_flat(self) -> bool:
        return bool(self.noise_std < FLAT_LEVEL_RANGE and np.ptp(self.grey) < FLAT_LEVEL_RANGE)

    def has_dense_pattern(self, pattern_blocks: np.ndarray) -> bool:
        return self.side_px >= 6 * STATISTICS_BLOCK_PX and len(pattern_blocks) >= 0.6 * self.levels.size

    def compute_scale_range(self, tail_fraction: float) -> tuple[float, float]:
        """Return the lower and upper `tail_fraction` quantiles of the energy-weighted mean octave of 2×2 blocks."""
        window_energy = compute_window_means(self.block_signal, 2) + FLAT_LEVEL_RANGE**2
        mean_octaves = window_energy @ np.arange(OCTAVE_COUNT, dtype=np.float32) / window_energy.sum(axis=1)
        return compute_quantile(mean_octaves, tail_fraction), compute_quantile(mean_octaves, 1 - tail_fraction)


def list_patch_windows(shape: tuple[int, ...]) -> list[tuple[slice, slice]]:
    """Return windows of one size: the whole of a small frame, or a bounded grid of squares of a large one."""
    return list(product(_compute_patch_slices(shape[0]), _compute_patch_slices(shape[1])))


def sample_patches(pixels: np.ndarray) -> list[np.ndarray]:
    return [pixels[window] for window in list_patch_windows(pixels.shape)]


def compute_center_window(shape: tuple[int, ...], side_px: int) -> tuple[slice, slice]:
    """Return a centred window whose height and width are at most `side_px`."""
    top, left = max(0, shape[0] - side_px) // 2, max(0, shape[1] - side_px) // 2
    return slice(top, top + side_px), slice(left, left + side_px)


def crop_center(pixels: np.ndarray, side_px: int) -> np.ndarray:
    return pixels[compute_center_window(pixels.shape, side_px)]


def convert_to_grey(pixels: np.ndarray, scale: float) -> np.ndarray:
    """Return the channel mean times `scale`: (..., c) -> (...) float32. `pixels * scale` lies in 0..1."""
    grey = np.empty(pixels.shape[:-1], np.float32)
    _sum_channels(pixels, grey)
    grey *= np.float32(scale / pixels.shape[-1])
    return grey


def _sum_channels(pixels: np.ndarray, output: np.ndarray) -> None:
    output[:] = pixels[..., 0]
    for channel in range(1, pixels.shape[-1]):
        output += pixels[..., channel]


def compute_quantile(values: np.ndarray, quantile: float) -> float:
    """Return the nearest-rank quantile. On a few hundred values, `np.quantile` takes ten times as long."""
    sorted_values = values.flatten()
    sorted_values.sort()
    return sorted_values.item(round(quantile * (values.size - 1)))


def compute_window_means(blocks: np.ndarray, side_blocks: int) -> np.ndarray:
    """Return the mean of each sliding window of `side_blocks` × `side_blocks` blocks: (windows, channels)."""
    means = cv2.blur(blocks, (side_blocks, side_blocks), anchor=(0, 0))[: max(1, len(blocks) - side_blocks + 1)]
    means = means[:, : max(1, blocks.shape[1] - side_blocks + 1)]
    return means.reshape(len(means) * means.shape[1], -1)


def compute_softness(pattern_blocks: np.ndarray, quantile: float) -> float:
    """Return a quantile, over blocks, of the log2 amplitude ratio of the third octave to the finest two."""
    coarse_energy = pattern_blocks[:, 2] + FLAT_LEVEL_RANGE**2
    fine_energy = pattern_blocks[:, 0] + pattern_blocks[:, 1] + FLAT_LEVEL_RANGE**2
    return 0.5 * math.log2(compute_quantile(coarse_energy / fine_energy, quantile))


def compute_edge_detail(pattern_blocks: np.ndarray) -> float:
    """Return the energy of the finest two octaves in the blocks where it is highest."""
    return compute_quantile(pattern_blocks[:, 0] + pattern_blocks[:, 1], 0.9)


def _compute_patch_slices(length_px: int) -> list[slice]:
    patch_count = min(length_px // PATCH_PX, MAX_PATCHES_PER_AXIS)
    if patch_count <= 1:
        return [slice(0, length_px)]
    starts = [(2 * index + 1) * length_px // (2 * patch_count) - PATCH_PX // 2 for index in range(patch_count)]
    return [slice(start, start + PATCH_PX) for start in starts]


def _allocate_padded(image_count: int, height: int, width: int, dtype: type) -> tuple[np.ndarray, np.ndarray]:
    """Return (n, rows, w) images with border rows above and below, and a view without those. `rows` is even."""
    padded: np.ndarray = np.empty((image_count, height + height % 2 + 2 * PADDING_PX, width), dtype)
    return padded, padded[:, PADDING_PX : PADDING_PX + height]


def _reflect_border_rows(padded: np.ndarray, height: int) -> None:
    """Fill the border rows as OpenCV would, so that a batch can be filtered as one concatenated image."""
    for row in chain(range(-PADDING_PX, 0), range(height, padded.shape[1] - PADDING_PX)):
        padded[:, PADDING_PX + row] = padded[:, PADDING_PX + cv2.borderInterpolate(row, height, cv2.BORDER_REFLECT_101)]


def _build_padded_counts(patch_pixels: Sequence[np.ndarray]) -> tuple[np.ndarray, int]:
    """Return the patches' grey levels with border rows, and the factor by which they are multiplied."""
    height, width, channel_count = patch_pixels[0].shape
    # The weights of `cv2.pyrDown` sum to 256, so it downsamples these integers exactly, and faster than floats.
    is_grey_uint8 = channel_count == 1 and patch_pixels[0].dtype == np.uint8
    padded, unpadded = _allocate_padded(len(patch_pixels), height, width, np.uint16 if is_grey_uint8 else np.float32)
    for counts, pixels in zip(unpadded, patch_pixels, strict=True):
        _sum_channels(pixels, counts)
    _reflect_border_rows(padded, height)
    if is_grey_uint8:
        padded <<= 8
    return padded, 256 if is_grey_uint8 else channel_count


def _count_blocks(length_px: int) -> int:
    return max(1, length_px // STATISTICS_BLOCK_PX)


def _apply_to_batch(operation: Callable[..., np.ndarray], images: np.ndarray, *args: Any, **kwargs: Any) -> np.ndarray:
    """Apply an OpenCV `operation` to (n, h, w) `images` in one call, by concatenating them vertically."""
    concatenated = operation(images.reshape(-1, images.shape[2]), *args, **kwargs)
    return concatenated.reshape(len(images), -1, concatenated.shape[1])


def _resize_batch(images: np.ndarray, height: int, width: int) -> np.ndarray:
    """Downsample each of (n, h, w) `images` to (`height`, `width`) by area averaging."""
    return _apply_to_batch(cv2.resize, images, (width, len(images) * height), interpolation=cv2.INTER_AREA)


def _subtract_noise(energy: np.ndarray, noise_energy: np.ndarray) -> np.ndarray:
    # The lower bound represents the error of the noise estimate.
    return np.maximum(energy - noise_energy, noise_energy / 4)


def _estimate_noise_std(images: np.ndarray) -> np.ndarray:
    # Second differences along both axes cancel straight edges, and the median over short runs ignores corners.
    image_count, height, width = images.shape
    if min(height, width) < 3:
        return np.zeros(image_count, np.float32)
    row_step = max(3, height // 16)
    above, middle, below = (images[:, row : height - 2 + row : row_step].astype(np.float32) for row in range(3))
    vertical_difference = above + below - 2 * middle
    run_count = _count_blocks(width - 2)
    residual = _apply_to_batch(cv2.filter2D, vertical_difference, -1, SECOND_DIFFERENCE_KERNEL)[..., 1:-1]
    magnitude = np.abs(residual[..., : run_count * STATISTICS_BLOCK_PX])
    run_means = np.sort(_resize_batch(magnitude, magnitude.shape[1], run_count).reshape(image_count, -1))
    median = run_means[:, round((run_means.shape[1] - 1) / 2)]
    return median * (math.sqrt(math.pi / 2) / 6)  # 6 is the L2 norm of the 3×3 kernel
