"""Fits the fusion to a layer, from block evidence on clean pattern and on synthetic defects. It needs no labels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from simref.calibration.fitting.tails import ScoreMaps, TailFit, fit_pooled
from simref.core.result import DETECTORS
from simref.networks.fusion import BLOCK_PX, DETECTOR_COUNT, Fusion, reduce_to_cells

REFERENCE_RATE = 0.01  # the false-alarm rate at which each stage is scaled to 1
SCORE_TAIL_SCALE = 1 / 14  # the slope that every channel's tail is given at its threshold
EXPONENT_RANGE = (0.35, 1.5)
# A logit is a log-odds, so on clean pattern its tail scale is about 1 for any layer: 0.6 to 1.2 where there were enough
# frames to measure it. A few frames show only the peaks near 0, whose spread training compresses.
LOGIT_SCALE = 0.8
SPECK_AREA_PX = 32  # no pooled threshold may flag this area of pixels whose logits are all below their own threshold
DRIFT_MARGIN = 1.5  # each pooled threshold is at least this multiple of the median frame's peak under any drift
SOLO_MARGIN = 1.3  # times its own threshold, a detector decides alone; the three then add few false alarms
DIFFERENCE_INDEX, SEGMENTER_INDEX = DETECTORS.index("difference"), DETECTORS.index("segmenter")


@dataclass(frozen=True, slots=True, eq=False)
class CleanMaps:
    """Maps of clean pattern, each (1, C, h, w) at the stride of blocks. Each part has every view of its samples."""

    held_out: list[Tensor]
    train: list[Tensor]
    areas_px: tuple[int, int]  # of one view of each part
    view_count: int

    def transform(self, function: Callable[[Tensor], Tensor]) -> CleanMaps:
        return replace(self, held_out=list(map(function, self.held_out)), train=list(map(function, self.train)))

    def fit_tails(self, prior_scales: Sequence[float]) -> list[TailFit]:
        """Fit the tail of each channel, given its typical scale, or 0 where that is unknown."""
        parts = [[reduce_to_cells(maps)[0].numpy() for maps in part] for part in (self.held_out, self.train)]
        return [
            fit_pooled(
                *(
                    ScoreMaps([cells[channel] for cells in part], area_px, self.view_count, prior_scale)
                    for part, area_px in zip(parts, self.areas_px, strict=True)
                )
            )
            for channel, prior_scale in enumerate(prior_scales)
        ]


@torch.no_grad()
def fit_fusion(
    fusion: Fusion,
    clean: CleanMaps,
    drifted: Sequence[Sequence[Tensor]],
    defects: Sequence[tuple[Tensor, np.ndarray]],
    area_px: int,
    difference_trust: float,
) -> list[TailFit]:
    """Set the buffers of `fusion`, and return the tails of its `cells` tensor, in channel order.

    `clean` holds block evidence, and `drifted` that of the same samples under each of some drifts. `defects` holds that
    of each synthetic defect, with the mask of its blocks. `area_px` is the typical frame's area. A `difference_trust`
    below 1 reduces the weights of the difference detector.
    """
    blocks = torch.cat([maps[0].flatten(1) for maps in clean.held_out], 1)
    fusion.baseline.view(-1).copy_(blocks.median(1).values)
    pooled = clean.transform(fusion.pool_evidence)
    _fit_channel_scales(fusion, pooled, drifted, area_px)

    scores = pooled.transform(fusion.score_detectors)
    detector_fits = [_raise_threshold(fit, area_px) for fit in scores.fit_tails([SCORE_TAIL_SCALE] * DETECTOR_COUNT)]
    thresholds = _compute_thresholds(detector_fits, area_px)
    # Under drift, one detector may err where the others do not, as when the generator fills in an empty region.
    thresholds = thresholds.maximum(_compute_drift_peaks(fusion, drifted, thresholds) / SOLO_MARGIN)
    defect_scores = torch.stack(
        [fusion.score_detectors(fusion.pool_evidence(maps))[0][:, mask].amax(1) for maps, mask in defects]
    )
    trust = torch.ones(DETECTOR_COUNT)
    trust[DIFFERENCE_INDEX] = difference_trust
    fusion.solo_weight.view(-1).copy_(trust / (SOLO_MARGIN * thresholds))
    fusion.joint_weight.view(-1).copy_(trust * _compute_relative_weights(defect_scores > thresholds) / thresholds)
    fusion.joint_weight /= _compute_thresholds(
        scores.transform(fusion.score_jointly).fit_tails([SCORE_TAIL_SCALE]), area_px
    )
    return detector_fits + scores.transform(fusion.fuse).fit_tails([SCORE_TAIL_SCALE])


def _fit_channel_scales(fusion: Fusion, pooled: CleanMaps, drifted: Sequence[Sequence[Tensor]], area_px: int) -> None:
    prior_scales = [LOGIT_SCALE * (channel == SEGMENTER_INDEX) for channel in range(fusion.unit.numel())]
    fits = pooled.fit_tails(prior_scales)
    thresholds = _compute_thresholds(fits, area_px)
    tail_scales = torch.tensor([fit.tail.scale for fit in fits])
    fusion.exponent.view(-1).copy_((SCORE_TAIL_SCALE * thresholds / tail_scales).clamp(*EXPONENT_RANGE))
    # A few frames show no confident speck, so their pooled thresholds would flag the first one that the pixel
    # threshold, with its prior, rightly passes.
    speck_evidence = F.softplus(thresholds[SEGMENTER_INDEX] + fusion.baseline[0, SEGMENTER_INDEX, 0, 0]) * SPECK_AREA_PX
    window_areas_px = (BLOCK_PX * torch.tensor(fusion.window_sizes)) ** 2
    thresholds.view(-1, DETECTOR_COUNT)[1:, SEGMENTER_INDEX].clamp_(min=speck_evidence / window_areas_px)
    # Drift shifts a whole frame's evidence slightly, which pooling would make significant.
    for views in drifted:
        peaks = torch.stack([fusion.pool_evidence(maps)[0].amax((1, 2)) for maps in views]).median(0).values
        thresholds[DETECTOR_COUNT:].clamp_(min=DRIFT_MARGIN * peaks[DETECTOR_COUNT:])
    fusion.unit.view(-1).copy_(thresholds)


def _compute_drift_peaks(fusion: Fusion, drifted: Sequence[Sequence[Tensor]], thresholds: Tensor) -> Tensor:
    """Return each detector's highest score under drift, on the samples that it passes under most drifts."""
    peaks = torch.stack(
        [
            torch.stack([fusion.score_detectors(fusion.pool_evidence(maps))[0].amax((1, 2)) for maps in views])
            for views in drifted
        ]
    )
    return (peaks * (peaks.median(0).values <= thresholds)).amax((0, 1))


def _raise_threshold(fit: TailFit, area_px: int) -> TailFit:
    """Shift a tail whose threshold is below 1, which would undo the lower bounds on the channels' thresholds."""
    shortfall = max(1 - fit.tail.compute_threshold(area_px, REFERENCE_RATE), 0)
    return replace(fit, tail=msgspec.structs.replace(fit.tail, start=fit.tail.start + shortfall))


def _compute_thresholds(fits: Sequence[TailFit], area_px: int) -> Tensor:
    return torch.tensor([max(fit.tail.compute_threshold(area_px, REFERENCE_RATE), 1e-3) for fit in fits])


def _compute_relative_weights(is_detected: Tensor) -> Tensor:
    """(defects, detectors) bool -> each detector's weight: the root of its odds of detection, relative to the best."""
    odds = (is_detected.sum(0) + 1) / ((~is_detected).sum(0) + 1)
    return (odds / odds.max()).sqrt()
