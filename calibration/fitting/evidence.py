"""Runs calibration samples through the graphs, for their scores or their block evidence."""

from collections.abc import Sequence
from copy import copy

import numpy as np
import torch
from torch import Tensor, nn

from simref.backends.base import Backend
from simref.calibration.data.samples import CalibrationSample
from simref.core.care_areas import downsample_mask
from simref.inspection.tiling import TiledFrame, run_tiled_inference
from simref.networks.fusion import BLOCK_PX, compute_block_evidence
from simref.networks.graphs import Networks
from simref.recipe.graph_spec import SCORE_STRIDE_PX

LABEL_RADIUS_PX = 32  # the distance around a labelled defect within which scores are elevated


class _EvidenceOutput(nn.Module):
    def forward(self, evidence: Tensor, distance: Tensor) -> tuple[Tensor, Tensor]:
        return compute_block_evidence(evidence, distance), evidence + 0  # an ONNX output cannot be an input too


def bypass_fusion(networks: Networks) -> Networks:
    """Return networks that share the weights of `networks`, and whose `cells` tensor is the block evidence.

    Their graphs can run only samples that fit in one tile, as all calibration samples do.
    """
    bypassed = copy(networks)
    bypassed._modules = networks._modules | {"fusion": _EvidenceOutput()}
    return bypassed


def run_inference(
    backend: Backend, samples: Sequence[CalibrationSample], download_threshold: float = np.inf
) -> list[TiledFrame]:
    """Run `samples` through `backend`, with the same tiling as inspection."""
    tiled_frames = [TiledFrame(sample.pixels, 1.0, download_threshold, sample.captured_reference) for sample in samples]
    run_tiled_inference(tiled_frames, backend)
    return tiled_frames


def compute_clean_scores(backend: Backend, sample: CalibrationSample) -> np.ndarray:
    """Return the fused map of `cells`, set to 0 within `LABEL_RADIUS_PX` of the labels."""
    is_labelled = downsample_mask(sample.dilate_labels(LABEL_RADIUS_PX), SCORE_STRIDE_PX)
    return run_inference(backend, [sample])[0].cells[-1] * ~is_labelled


def compute_clean_evidence(backend: Backend, samples: Sequence[CalibrationSample]) -> list[Tensor]:
    """Return each sample's (1, 6, h, w) block evidence, with its median within `LABEL_RADIUS_PX` of its labels.

    `backend` must run the graphs of `bypass_fusion`.
    """
    evidence = []
    for sample, tiled_frame in zip(samples, run_inference(backend, samples), strict=True):
        blocks = tiled_frame.cells
        if sample.has_labels:
            is_labelled = downsample_mask(sample.dilate_labels(LABEL_RADIUS_PX), BLOCK_PX)
            blocks = np.where(is_labelled, np.median(blocks, (1, 2), keepdims=True), blocks)
        evidence.append(torch.from_numpy(blocks)[None])
    return evidence
