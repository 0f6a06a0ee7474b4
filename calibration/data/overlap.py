"""Finds calibration frames that show the same wafer area, so that held-out pattern does not leak into training."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from simref.calibration.data.samples import CalibrationSample
from simref.quality.pitch import SAMPLE_POSITIONS
from simref.quality.statistics import convert_to_grey

MAX_OVERFIT_AREA_PX = 1_500_000  # six frames of 512²; with more, the networks do about as well on held-out pattern
MAX_GROUPS = 24  # bounds the pairwise comparison
TEMPLATE_SIDE_PX = 64
BORDER_PX = 8  # where the filters use reflected padding
PEAK_RADIUS_PX = 8
# The maximum ratio of the best match's (1 − correlation) to the second best's. Another period of the pattern, or
# another die, has different edge roughness.
MAX_MISMATCH_RATIO = 0.2
MIN_CORRELATION = 0.8  # over the whole overlap
MIN_VISITS = 4
STAGE_ERROR_FRACTION = 0.3  # of a frame's side, between visits to one site


@dataclass(frozen=True, slots=True, eq=False)
class OverlapGroup:
    """A wafer area, and the samples that show parts of it."""

    offsets: dict[CalibrationSample, np.ndarray]  # each sample's top-left (row, column) in the area

    @classmethod
    def from_offsets(cls, offsets: dict[CalibrationSample, np.ndarray]) -> OverlapGroup:
        origin = np.min(list(offsets.values()), axis=0)
        return cls({sample: offset - origin for sample, offset in offsets.items()})

    @property
    def shape(self) -> np.ndarray:
        return np.max([offset + sample.pixels.shape[:2] for sample, offset in self.offsets.items()], axis=0)

    @property
    def is_revisited(self) -> bool:
        """Whether the tool images this site repeatedly. Inspection will too, so training should cover all of it."""
        is_within_stage_error = np.max(list(self.offsets.values())) < STAGE_ERROR_FRACTION * self.shape.min()
        return bool(is_within_stage_error) and len({sample.pixels.tobytes() for sample in self.offsets}) >= MIN_VISITS

    def crop(self, axis: int, start: int, stop: int, min_length_px: int) -> list[CalibrationSample]:
        """Crop each sample to the band from `start` to `stop` on `axis`. Parts under `min_length_px` are dropped."""
        parts = []
        for sample, offset in self.offsets.items():
            span = slice(max(start - int(offset[axis]), 0), max(stop - int(offset[axis]), 0))
            parts.append(sample.crop(slice(None), span) if axis else sample.crop(span, slice(None)))
        return [part for part in parts if part.pixels.shape[axis] >= min_length_px]


def find_overlap_groups(samples: Sequence[CalibrationSample]) -> list[OverlapGroup]:
    """Group the samples that overlap.

    Each sample forms its own group if the total area is too large to overfit, or if most samples are of revisited
    sites.
    """
    groups = _merge_overlapping_samples(samples)
    if groups is None or 2 * sum(len(group.offsets) for group in groups if group.is_revisited) > len(samples):
        return [OverlapGroup({sample: np.zeros(2, int)}) for sample in samples]
    return groups


def _merge_overlapping_samples(samples: Sequence[CalibrationSample]) -> list[OverlapGroup] | None:
    """Return the groups, or None if they exceed `MAX_GROUPS` or `MAX_OVERFIT_AREA_PX`."""
    groups: list[OverlapGroup] = []
    textures: dict[CalibrationSample, np.ndarray] = {}
    for sample in samples:
        textures[sample] = _extract_texture(sample)
        merged_offsets, disjoint_groups = {sample: np.zeros(2, int)}, []
        for group in groups:
            for other, other_offset in group.offsets.items():
                if (offset := _find_offset(textures[sample], textures[other])) is not None:
                    merged_offsets |= {
                        member: member_offset - other_offset - offset for member, member_offset in group.offsets.items()
                    }
                    break
            else:
                disjoint_groups.append(group)
        groups = [*disjoint_groups, OverlapGroup.from_offsets(merged_offsets)]
        if len(groups) > MAX_GROUPS or sum(group.shape.prod() for group in groups) > MAX_OVERFIT_AREA_PX:
            return None
    return groups


def _extract_texture(sample: CalibrationSample) -> np.ndarray:
    grey = convert_to_grey(sample.pixels, 1.0)
    texture = cv2.GaussianBlur(grey, (0, 0), 1.0) - cv2.blur(grey, (2 * BORDER_PX - 1,) * 2)
    return texture[BORDER_PX:-BORDER_PX, BORDER_PX:-BORDER_PX]


def _find_offset(texture: np.ndarray, other_texture: np.ndarray) -> np.ndarray | None:
    """Return the (row, column) of the first pixel of `texture` in `other_texture`, or None if they do not overlap."""
    # Too small to contain a second-best match.
    if min(*texture.shape, *other_texture.shape) < 1.5 * TEMPLATE_SIDE_PX:
        return None
    for relative_position in SAMPLE_POSITIONS:
        corner = ((np.array(texture.shape) - TEMPLATE_SIDE_PX) * relative_position).astype(int)
        template = texture[corner[0] : corner[0] + TEMPLATE_SIDE_PX, corner[1] : corner[1] + TEMPLATE_SIDE_PX]
        scores = cv2.matchTemplate(other_texture, template, cv2.TM_CCOEFF_NORMED)
        _, best_score, _, (x, y) = cv2.minMaxLoc(scores)
        rows, columns = (slice(max(centre - PEAK_RADIUS_PX, 0), centre + PEAK_RADIUS_PX + 1) for centre in (y, x))
        scores[rows, columns] = -1
        is_unique_match = max(1 - best_score, 1e-3) < MAX_MISMATCH_RATIO * (1 - scores.max())
        offset = (y, x) - corner
        if is_unique_match and _is_overlap_correlated(texture, other_texture, offset):
            return offset
    return None


def _is_overlap_correlated(texture: np.ndarray, other_texture: np.ndarray, offset: np.ndarray) -> bool:
    """Check the whole overlap, because the template alone may match a shape that the layout repeats elsewhere."""
    (top, left), (bottom, right) = np.maximum(offset, 0), np.minimum(offset + texture.shape, other_texture.shape)
    overlap = texture[top - offset[0] : bottom - offset[0], left - offset[1] : right - offset[1]]
    correlation = cv2.matchTemplate(other_texture[top:bottom, left:right], overlap, cv2.TM_CCOEFF_NORMED).item()
    return correlation > MIN_CORRELATION
