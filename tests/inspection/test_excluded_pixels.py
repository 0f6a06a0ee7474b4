import cv2
import numpy as np
import pytest

from simref import Frame, Inspector
from simref.core.care_areas import box_to_slices
from simref.core.frame import CareAreas
from simref.inspection.excluded_pixels import select_quality_regions
from simref.inspection.tiling import split_axis
from simref.simulator.sem import Simulator

CAPTION_KINDS = ("text", "label", "outside care box")


@pytest.fixture(scope="module")
def inspector(recipe_path):
    return Inspector(recipe_path, false_alarm_rate=0.001)


def generate_pixels(index=2, shape=(256, 256)):
    return Simulator("lines", 0).generate_frame(index, shape).pixels.copy()


def draw_caption(pixels, kind, x=47):
    """Draw a caption, and return its exact box and the care areas that exclude it with no margin."""
    text_mask = cv2.putText(np.zeros_like(pixels), "Lot 42", (x + 9, 183), cv2.FONT_HERSHEY_SIMPLEX, 0.7, 255, 2)
    box = cv2.boundingRect(text_mask) if kind == "text" else (x, 155, 120, 44)
    if kind != "text":
        pixels[box_to_slices(box)] = 0
    pixels[text_mask > 0] = 255
    if kind == "outside care box":
        return box, CareAreas(inspect=((0, 0, pixels.shape[1], box[1]),))
    return box, CareAreas(ignore=(box,))


@pytest.mark.parametrize("kind", CAPTION_KINDS)
def test_excluded_caption_is_not_reported(inspector, kind):
    for index in range(4):
        pixels = generate_pixels(index)
        _, care = draw_caption(pixels, kind)
        original_pixels = pixels.copy()

        result, maps = inspector.inspect_with_maps(Frame(pixels, care=care))

        assert result.verdict == "clean" and maps["fused"].max() <= 1
        assert inspector.inspect(Frame(pixels, care=care)) == result
        np.testing.assert_array_equal(pixels, original_pixels)


@pytest.mark.parametrize("centre_distance_px", [16, 0], ids=["10 px outside", "straddling"])
@pytest.mark.parametrize("kind", CAPTION_KINDS)
def test_defect_beside_excluded_caption_is_reported(inspector, kind, centre_distance_px):
    pixels = generate_pixels()
    box, care = draw_caption(pixels, kind)
    x, y = box[0] + 40, box[1] - centre_distance_px

    result = inspector.inspect(Frame(cv2.circle(pixels, (x, y), 6, 225, -1), care=care))

    assert result.mask[y - 3, x] and np.hypot(result.defects[0].x - x, result.defects[0].y - y) < 6
    # The inpainting seam beside a straddling defect can be listed too, but nothing along the rest of the caption.
    assert all(np.hypot(defect.x - x, defect.y - y) < 32 for defect in result.defects)
    assert len(result.defects) == 1 or centre_distance_px == 0
    assert not result.mask[box_to_slices(box)].any()


def test_caption_across_a_tile_seam_is_not_reported(inspector):
    pixels = generate_pixels(shape=(220, 1301))
    _, care = draw_caption(pixels, "label", split_axis(1301)[1].output_range.start - 60)

    result = inspector.inspect(Frame(cv2.circle(pixels, (1250, 60), 7, 225, -1), care=care))

    assert np.allclose([(defect.x, defect.y) for defect in result.defects], [(1250, 60)], atol=4)


def test_excluded_caption_is_not_reported_with_a_captured_reference(inspector):
    pixels = generate_pixels()
    _, care = draw_caption(pixels, "label")
    assert inspector.inspect(Frame(pixels, care=care, reference=generate_pixels())).verdict == "clean"


def test_inference_runs_once_unless_a_detection_is_near_excluded_pixels(inspector, monkeypatch):
    tile_counts, run = [], inspector.backend.run
    monkeypatch.setattr(inspector.backend, "run", lambda tiles: tile_counts.append(len(tiles)) or run(tiles))
    care = CareAreas(ignore=[[0, 220, 60, 36]])

    assert inspector.inspect(Frame(generate_pixels(), care=care)).verdict == "clean"
    assert inspector.inspect(Frame(cv2.circle(generate_pixels(), (220, 30), 7, 225, -1), care=care)).defects
    assert tile_counts == [1, 1]


@pytest.mark.parametrize("level", [0, 255])
def test_quality_checks_do_not_reject_a_frame_for_its_excluded_pixels(inspector, level):
    pixels = np.full((256, 512), level, np.uint8)
    pixels[:, :70] = generate_pixels()[:, :70]
    for care in CareAreas(inspect=((0, 0, 70, 256),)), CareAreas(ignore=((70, 0, 999, 256),)):
        assert inspector.inspect(Frame(pixels, care=care)).verdict == "clean"


def test_quality_checks_ignore_an_excluded_frozen_band(inspector):
    pixels = generate_pixels()
    pixels[220:] = pixels[220]
    assert inspector.inspect(Frame(pixels, care=CareAreas(ignore=((0, 220, 256, 36),)))).verdict == "clean"
    assert "frozen" in inspector.inspect(Frame(pixels, care=CareAreas(ignore=((0, 0, 40, 40),)))).reason


def test_quality_checks_do_not_accept_a_frame_for_its_excluded_pixels(inspector):
    pixels = generate_pixels()
    pixels[:, :128] = cv2.GaussianBlur(pixels, (0, 0), 4)[:, :128]
    assert "out of focus" in inspector.inspect(Frame(pixels, care=CareAreas(ignore=((128, 0, 128, 256),)))).reason


@pytest.mark.parametrize(
    ("care", "expected"),
    [
        (CareAreas(), ()),
        (CareAreas(ignore=((110, 120, 50, 80),)), ((0, 0, 100, 300), (150, 0, 250, 300))),
        (CareAreas(inspect=((60, 70, 64, 100),)), ((50, 50, 64, 100),)),
        (CareAreas(inspect=((60, 70, 20, 20),), ignore=((10, 220, 400, 100),)), ((0, 0, 400, 200),)),
        (CareAreas(ignore=((0, 60, 999, 999),)), ((0, 0, 400, 40),)),
        (CareAreas(ignore=((0, 0, 999, 999),)), ()),
    ],
)
def test_select_quality_regions_returns_the_largest_boxes_of_inspected_pixels(care, expected):
    assert sorted(select_quality_regions((10, 20, 400, 300), care)) == list(expected)
