import cv2
import numpy as np
import pytest

from simref.calibration.data.dataset import load_dataset
from simref.calibration.data.sources import list_entries
from simref.simulator.sem import LAYERS, Simulator

SIDE_PX = 160
WAFER = cv2.GaussianBlur(np.random.default_rng(0).normal(128, 150, (1200, 1200)), (0, 0), 2)


def capture_frames(corners):
    noise = np.random.default_rng(1).normal(0, 4, (len(corners), SIDE_PX, SIDE_PX))
    crops = [WAFER[y : y + SIDE_PX, x : x + SIDE_PX] for y, x in corners]
    return list((crops + noise).clip(0, 255).astype(np.uint8))


def load_split_dataset(frames):
    return load_dataset(list_entries(frames), np.random.default_rng(0)).split()


def compute_coverage(samples, corners):
    covered = np.zeros(WAFER.shape, bool)
    for sample in samples:
        top, left = np.add(corners[int(sample.name.split()[1])], sample.origin[::-1])
        covered[top : top + len(sample.pixels), left : left + sample.pixels.shape[1]] = True
    return covered


@pytest.mark.parametrize(
    ("corners", "expected_distinct_count"),
    [
        ([(y, x) for y in range(0, 200, 50) for x in range(0, 250, 50)], 1),
        ([(y + step, x) for y in (0, 400, 800) for x in (0, 400, 800) for step in (0, 7)], 9),
    ],
)
def test_split_never_puts_one_wafer_area_in_both_train_and_held_out(corners, expected_distinct_count):
    dataset = load_split_dataset(capture_frames(corners))

    train_mask, held_out_mask = (compute_coverage(samples, corners) for samples in (dataset.train, dataset.held_out))
    assert dataset.distinct_frame_count == expected_distinct_count
    assert 0 < held_out_mask.sum() < train_mask.sum() and not (train_mask & held_out_mask).any()


def test_split_counts_duplicate_frames_once():
    assert load_split_dataset(capture_frames([(0, 0)]) * 10).distinct_frame_count == 1


def test_split_does_not_group_frames_of_a_revisited_site():
    corners = np.random.default_rng(2).integers(12, size=(12, 2)).tolist()
    dataset = load_split_dataset(capture_frames(corners))

    assert (dataset.distinct_frame_count, len(dataset.train), len(dataset.held_out)) == (12, 9, 3)


@pytest.mark.parametrize("layer", LAYERS)
def test_split_finds_no_overlap_between_different_sites_of_one_layout(layer):
    assert (
        load_split_dataset([Simulator(layer, 0).generate_frame(index).pixels for index in range(8)]).overlapping_count
        == 0
    )
