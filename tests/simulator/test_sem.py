import json

import cv2
import numpy as np
import pytest

from simref.core.errors import SimrefError
from simref.simulator.dataset import write_dataset
from simref.simulator.sem import DEFECT_KINDS, LAYERS, Simulator

SHAPE = (128, 160)


@pytest.mark.parametrize("layer", LAYERS)
def test_generate_frame_depends_only_on_its_arguments(layer):
    simulator = Simulator(layer, 3)
    other_site = simulator.generate_frame(8, SHAPE, defective=True)
    actual = simulator.generate_frame(7, SHAPE, defective=True)
    expected = Simulator(layer, 3).generate_frame(7, SHAPE, defective=True)
    assert np.array_equal(actual.pixels, expected.pixels)
    assert not np.array_equal(actual.pixels, other_site.pixels)
    assert (actual.pixels.shape, actual.pixels.dtype) == (SHAPE, np.uint8)


@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("layer", LAYERS)
def test_generate_frame_masks_a_visible_defect_and_changes_no_other_pixels(layer, seed):
    simulator, kinds = Simulator(layer, seed), set()
    for index in range(30):
        clean, defective = (
            simulator.generate_frame(index, SHAPE),
            simulator.generate_frame(index, SHAPE, defective=True),
        )
        change = np.abs(defective.pixels.astype(float) - clean.pixels) / simulator.process.noise_std
        assert clean.kind is None and not clean.mask.any()
        assert 2.5 < np.median(change[defective.mask > 0]) < 11.5
        assert change[cv2.dilate(defective.mask, np.ones((41, 41))) == 0].max() < 1
        kinds.add(defective.kind)
    assert kinds == set(DEFECT_KINDS[layer])


def test_generate_reference_returns_the_same_layout_with_a_small_shift():
    simulator = Simulator("logic")
    frame = simulator.generate_frame(0, SHAPE).pixels[5:-5, 5:-5]

    def compute_correlation(index):
        return cv2.matchTemplate(simulator.generate_reference(index, SHAPE), frame, cv2.TM_CCOEFF_NORMED).max()

    assert compute_correlation(1) < 0.7 < 0.9 < compute_correlation(0) < 0.99


def test_simulator_inverts_the_polarity_for_odd_seeds():
    processes = [Simulator("lines", seed).process for seed in range(4)]
    assert [process.inside_level > process.outside_level for process in processes] == [True, False, True, False]


def test_write_dataset_writes_a_box_a_mask_and_a_reference_for_each_defect(tmp_path):
    write_dataset(tmp_path, "contacts", train=1, good=2, defective=3, shape=SHAPE, labelled=1)
    ground_truth = json.loads((tmp_path / "truth.json").read_text())
    assert ground_truth.keys() == {path.stem for path in tmp_path.glob("test/*/*")}
    frames = [*tmp_path.glob("t*/*/*.png"), *tmp_path.glob("labelled/images/*")]
    assert sorted(path.name for path in frames) == sorted(path.name for path in tmp_path.glob("reference/*"))
    assert [path.name for path in tmp_path.glob("labelled/masks/*")] == ["t0001.png"]
    assert [len(list((tmp_path / split).iterdir())) for split in ("train/good", "test/good", "test/defect")] == [
        1,
        2,
        3,
    ]
    for path in tmp_path.glob("test/defect/*"):
        mask = cv2.imread(str(tmp_path / f"ground_truth/defect/{path.stem}_mask.png"), cv2.IMREAD_GRAYSCALE)
        assert ground_truth[path.stem]["defects"][0]["box"] == list(cv2.boundingRect(mask))


def test_simulator_rejects_an_unknown_layer_and_lists_the_valid_ones():
    with pytest.raises(SimrefError, match="lines, contacts, logic"):
        Simulator("vias")
