"""The networks and the classifier are fakes, so that no case depends on an accident of training."""

from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from simref import Inspector
from simref.backends.base import TileOutputs
from simref.core.frame import CareAreas, Frame
from simref.simulator.sem import Simulator

SIDE_PX, ORIGIN_PX = 192, 16
PIXELS = Simulator("lines", 0).generate_frame(0, (SIDE_PX + ORIGIN_PX,) * 2).pixels.clip(1, 254)
AREA = (ORIGIN_PX, ORIGIN_PX, SIDE_PX, SIDE_PX)
NUISANCE_LEVEL, DEFECT_LEVEL = 255, 0


class FakeBackend:
    """A nuisance scores 5, and 3.5 within `spread_px`. A defect scores 1.5. Only a nuisance has a positive logit."""

    name, concurrency, batch_size = "fake", 1, 1

    def __init__(self, threshold, spread_px):
        self.threshold, self.spread_px, self.run_count = threshold, spread_px, 0

    def run(self, tiles):
        self.run_count += 1
        [tile] = tiles
        pixels = tile.pixels[::2, ::2, 0]
        distance_px = 2 * cv2.distanceTransform((pixels != NUISANCE_LEVEL).view(np.uint8), cv2.DIST_L2, 5).clip(
            0, SIDE_PX
        )
        conditions = [distance_px == 0, distance_px < self.spread_px, pixels == DEFECT_LEVEL]
        fused = self.threshold * np.select(conditions, [5, 3.5, 1.5], 0.3)
        cells = np.tile(fused.reshape(SIDE_PX // 16, 8, -1, 8).max((1, 3)), (4, 1, 1))
        detail = np.stack([fused, np.where(distance_px == 0, 8, -8)])
        reference = (tile.pixels * tile.scale).transpose(2, 0, 1)
        return [TileOutputs(*(array.astype(np.float32, order="C") for array in (cells, detail, reference)))]


def classify_by_score(planes, detections, masks, allow_nuisances):
    return tuple(tuple(each for each in detections if (each.score > 4) == is_nuisance) for is_nuisance in (False, True))


@pytest.fixture
def inspect_squares(recipe_path):
    """Return a function that inspects a frame with squares of 10 px, given as (x, y, level)."""
    inspector = Inspector(recipe_path, "openvino")
    inspector._classifier = SimpleNamespace(has_nuisance_classes=True, classify=classify_by_score)
    threshold = inspector.recipe.manifest.tails.fused.compute_threshold(SIDE_PX**2, inspector.false_alarm_rate)

    def inspect(squares, spread_px=16, **fields):
        pixels, inspector.backend = PIXELS.copy(), FakeBackend(threshold, spread_px)
        for x, y, level in squares:
            pixels[y : y + 10, x : x + 10] = level
        return inspector.inspect(Frame(pixels, image_area=AREA, **fields)), inspector.backend.run_count

    return inspect


@pytest.mark.parametrize("fields", [{}, {"care": CareAreas(ignore=((180, 180, 20, 20),))}], ids=["whole", "care areas"])
@pytest.mark.parametrize("gap_px", [6, 20, 36, 70])
def test_faint_defect_beside_a_nuisance_is_reported(inspect_squares, gap_px, fields):
    defect_x = 70 + gap_px
    result, _ = inspect_squares([(60, 100, NUISANCE_LEVEL), (defect_x, 100, DEFECT_LEVEL)], **fields)

    assert result.verdict == "defective"
    assert [(each.id, each.box) for each in result.defects] == [(1, (defect_x, 100, 10, 10))]
    assert [(each.id, each.box) for each in result.nuisances] == [(2, (60, 100, 10, 10))]
    assert result.score == result.defects[0].score and np.count_nonzero(result.mask) == 100


@pytest.mark.parametrize("spread_px", [0, 16, 30])
def test_response_around_a_lone_nuisance_leaves_the_frame_clean(inspect_squares, spread_px):
    result, _ = inspect_squares([(60, 100, NUISANCE_LEVEL)], spread_px)

    assert (result.verdict, result.defects, result.mask) == ("clean", (), None) and result.score < 1
    assert [(each.id, each.box) for each in result.nuisances] == [(1, (60, 100, 10, 10))]


def test_residue_of_an_inpainted_nuisance_is_not_listed(inspect_squares, monkeypatch):
    def inpaint_with_defect(pixels, *_):
        return np.where(pixels == NUISANCE_LEVEL, np.uint8(DEFECT_LEVEL), pixels)

    monkeypatch.setattr("simref.inspection.excluded_pixels.inpaint_pixels", inpaint_with_defect)
    result, _ = inspect_squares([(60, 100, NUISANCE_LEVEL)])

    assert (result.verdict, len(result.nuisances)) == ("clean", 1) and result.score < 1


@pytest.mark.parametrize(("levels", "expected_run_count"), [((), 1), ((DEFECT_LEVEL,), 1), ((NUISANCE_LEVEL,), 2)])
def test_only_a_frame_with_a_nuisance_runs_again(inspect_squares, levels, expected_run_count):
    assert inspect_squares([(60, 100, level) for level in levels])[1] == expected_run_count


def test_frame_with_very_many_defects_runs_once(inspect_squares, monkeypatch):
    monkeypatch.setattr("simref.inspection.nuisances.MAX_DEFECT_COUNT", 0)
    result, run_count = inspect_squares([(40, 100, NUISANCE_LEVEL), (160, 100, DEFECT_LEVEL)])

    assert (len(result.defects), len(result.nuisances), run_count) == (1, 1, 1)
