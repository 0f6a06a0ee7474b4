import numpy as np
import pytest
import torch

from simref.calibration.fitting.fusion_fit import CleanMaps, fit_fusion
from simref.networks.fusion import BLOCK_PX, Fusion, compute_block_evidence

SIDE = 32  # in blocks
AREA_PX = (SIDE * BLOCK_PX) ** 2


def sample_blocks(rng, side=SIDE, drift=0.0):
    """Return the block evidence of a clean frame: the detectors' peaks, then their means."""
    difference, logit, log_distance = rng.standard_normal((3, side, side), np.float32)
    difference, logit = 0.1 + 0.01 * difference, -6 + 1.5 * logit
    peaks = [2 * difference, logit, 0.1 * log_distance]
    means = [difference + drift, np.logaddexp(0, logit - 1), 0.1 * log_distance]
    return torch.from_numpy(np.stack(peaks + means))[None]


def add_response(blocks, detector_index, amount, side=1):
    blocks = blocks.clone()
    blocks[0, [detector_index, 3 + detector_index], 10 : 10 + side, 10 : 10 + side] += amount
    return blocks


def fit_layer(change_drifted=lambda drifted: None):
    """Return a fusion and its tails, for a layer on whose synthetic defects only the segmenter responds."""
    rng = np.random.default_rng(0)
    frames = [sample_blocks(rng) for _ in range(200)]
    clean = CleanMaps(frames[:50], frames[50:], (50 * AREA_PX, 150 * AREA_PX), 1)
    drifted = [[sample_blocks(rng, drift=0.02) for _ in range(7)] for _ in range(3)]
    change_drifted(drifted)
    defects = [(add_response(frame, 1, 20), np.ones((SIDE, SIDE), bool)) for frame in frames[:40]]
    fusion = Fusion((1, 3, 7, 13))
    return fusion, [fit.tail for fit in fit_fusion(fusion, clean, drifted, defects, AREA_PX, 1.0)]


@pytest.fixture(scope="module")
def fitted():
    return fit_layer()


def compute_scores(fitted, blocks, rate=0.01):
    fusion, tails = fitted
    area_px = blocks[0, 0].numel() * BLOCK_PX**2
    thresholds = torch.tensor([tail.compute_threshold(area_px, rate) for tail in tails])
    return fusion.score_blocks(blocks)[0] / thresholds[:, None, None]


@pytest.mark.parametrize("side", [SIDE // 2, SIDE, 3 * SIDE])
def test_false_alarm_rate_holds_at_any_frame_size(fitted, side):
    rng = np.random.default_rng(1)
    scores = [compute_scores(fitted, sample_blocks(rng, side), 0.05)[-1].max() for _ in range(200)]

    assert 0 < np.mean(np.greater(scores, 1)) <= 0.1


@pytest.mark.parametrize(("detector_index", "amount"), [(0, 0.15), (1, 14), (2, 1.0)])
def test_one_confident_detector_decides_whatever_its_joint_weight(fitted, detector_index, amount):
    blocks = add_response(sample_blocks(np.random.default_rng(2)), detector_index, amount)
    *detector_scores, fused_score = compute_scores(fitted, blocks)[:, 10, 10].tolist()

    assert fitted[0].joint_weight.flatten().argmax() == 1
    assert [score > 1 for score in detector_scores] == [index == detector_index for index in range(3)]
    assert fused_score > max(1, detector_scores[detector_index] / 1.45)


def test_weak_response_is_detected_only_if_it_is_extensive(fitted):
    clean = sample_blocks(np.random.default_rng(3))
    speck, area = (compute_scores(fitted, add_response(clean, 2, 0.15, side))[-1].max() for side in (1, 12))

    assert speck < 1 < area


def test_strong_response_does_not_raise_the_scores_around_it(fitted):
    scores = compute_scores(fitted, add_response(sample_blocks(np.random.default_rng(4)), 1, 30, side=3))[-1]

    assert (scores > 1).nonzero().tolist() == [[y, x] for y in (10, 11, 12) for x in (10, 11, 12)]


def test_drift_in_the_mean_evidence_of_a_whole_frame_is_not_detected(fitted):
    assert compute_scores(fitted, sample_blocks(np.random.default_rng(5), drift=0.02))[-1].max() < 1


@pytest.mark.parametrize(("drift_count", "is_detected"), [(1, False), (3, True)])
def test_response_that_only_drift_causes_is_passed_but_one_under_every_drift_is_not(drift_count, is_detected):
    def add_responses(drifted):
        for views in drifted[:drift_count]:
            views[0] = add_response(views[0], 0, 0.25)

    blocks = add_response(sample_blocks(np.random.default_rng(2)), 0, 0.15)

    assert (compute_scores(fit_layer(add_responses), blocks)[-1].max() > 1) == is_detected


def test_block_evidence_has_peaks_then_means_and_covers_partial_blocks():
    evidence = torch.zeros(1, 2, 9, 5)
    evidence[0, :, 8, 4] = torch.tensor([0.5, 20.0])

    blocks = compute_block_evidence(evidence, torch.full((1, 1, 3, 2), 0.99))

    assert blocks[0, :, 2, 1].tolist() == pytest.approx([0.5, 20, 0, 0.5, 20, 0], abs=1e-5)
    assert blocks[0, :, 0, 0].tolist() == pytest.approx([0, 0, 0, 0, np.log(2), 0], abs=1e-5)
