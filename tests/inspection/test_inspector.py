import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from simref import Frame, Inspector
from simref.backends.validation import TOLERANCE
from simref.core.errors import FrameError
from simref.core.frame import CareAreas
from simref.inspection.tiling import split_axis
from simref.simulator.sem import Simulator

SIMULATOR = Simulator("lines", 0)
SHAPE = (256, 256)


@pytest.fixture(scope="module")
def inspector(recipe_path):
    return Inspector(recipe_path, false_alarm_rate=0.001)


def make_particle_frame(x=128, y=100, shape=SHAPE):
    return cv2.circle(SIMULATOR.generate_frame(1, shape).pixels.copy(), (x, y), 7, 225, -1)


def test_inspector_captures_most_defects_and_passes_most_clean_frames(recipe_path):
    inspector = Inspector(recipe_path)
    samples = [SIMULATOR.generate_frame(index, SHAPE, defective=True) for index in range(40)]
    results = inspector.inspect_batch([sample.pixels for sample in samples])
    clean_results = inspector.inspect_batch([SIMULATOR.generate_frame(index, SHAPE).pixels for index in range(40)])

    mask_pairs = [
        (r.mask, s.mask) for r, s in zip(results, samples, strict=True) if r.defects and (r.mask & s.mask).any()
    ]
    assert len(mask_pairs) >= 32
    assert 0.5 < np.median([mask.sum() / true_mask.sum() for mask, true_mask in mask_pairs]) < 2
    assert sum(result.verdict == "clean" for result in clean_results) >= 37
    assert all((r.verdict == "defective") == (r.score > 1) == (r.mask is not None) for r in results + clean_results)


def test_openvino_scores_match_torch(recipe_path, inspector):
    frames = [SIMULATOR.generate_frame(index, (131, 200), defective=index % 2).pixels for index in range(12)]
    expected = Inspector(recipe_path, "torch", false_alarm_rate=0.001).inspect_batch(frames)
    for openvino_inspector in (inspector, Inspector(recipe_path, "openvino", "fp32", false_alarm_rate=0.001)):
        tolerance = TOLERANCE[openvino_inspector.backend.precision]
        scores = [result.score for result in openvino_inspector.inspect_batch(frames)]
        assert scores == pytest.approx([result.score for result in expected], rel=tolerance, abs=tolerance)


def test_result_is_independent_of_batch_thread_and_call_order(inspector):
    frames = [
        make_particle_frame(),
        SIMULATOR.generate_frame(2, (97, 311)).pixels,
        SIMULATOR.generate_frame(3, SHAPE, True).pixels,
    ] * 6  # more than one group of frames
    expected = [inspector.inspect(frame) for frame in frames]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(inspector.inspect, frames)) == expected
    assert inspector.inspect_batch(frames[::-1], keep_reference=True) == expected[::-1]


@pytest.mark.parametrize(
    "convert",
    [
        lambda grey: grey * np.uint16(257),
        lambda grey: grey.astype(np.uint16) << 4,
        lambda grey: Frame(grey.astype(np.uint16) << 6, bits=14),
        lambda grey: grey.astype(np.uint16),
        lambda grey: (grey * np.uint16(257)).astype(">u2"),
        lambda grey: np.dstack([grey] * 3),
        np.asfortranarray,
    ],
)
def test_defects_are_independent_of_the_storage_format(inspector, convert):
    expected, actual = inspector.inspect(make_particle_frame()), inspector.inspect(convert(make_particle_frame()))

    assert actual.verdict == expected.verdict == "defective"
    assert np.allclose([d.box for d in actual.defects], [d.box for d in expected.defects], atol=2)


def test_inspect_reports_seam_and_corner_defects_once_each(inspector):
    seam = split_axis(1301)[1].output_range.start
    pixels = cv2.circle(make_particle_frame(seam, 60, (151, 1301)), (1298, 148), 7, 225, -1)

    centroids = sorted((defect.x, defect.y) for defect in inspector.inspect(pixels).defects)

    assert np.allclose(centroids, [(seam, 60), (1296, 146)], atol=4)


@pytest.mark.parametrize("level", [20, 110, 255])
def test_inspect_detects_a_defect_covering_a_third_of_the_frame(inspector, level):
    pixels = cv2.circle(SIMULATOR.generate_frame(1, SHAPE).pixels.copy(), (120, 130), 83, level, -1)
    result = inspector.inspect(pixels)

    assert result.verdict == "defective"
    assert np.count_nonzero(result.mask) > pixels.size / 10


@pytest.mark.parametrize("level", [0, 255])
def test_inspect_reports_a_flake_over_half_the_frame_as_a_defect(inspector, level):
    pixels = SIMULATOR.generate_frame(1, SHAPE).pixels.copy()
    pixels[:, :128] = level
    result = inspector.inspect(pixels)

    assert (result.verdict, result.reason) == ("defective", None)


@pytest.mark.parametrize("layer", ["contacts", "logic"])
def test_inspect_advises_checking_the_recipe_for_another_layer(inspector, layer):
    result = inspector.inspect(Simulator(layer).generate_frame(1, SHAPE).pixels)

    assert result.verdict != "clean"
    assert result.reason.endswith("check that the recipe is for this layer")


@pytest.mark.parametrize(
    ("degrade", "expected_reason"),
    [
        (np.zeros_like, "blank"),
        (lambda pixels: np.full_like(pixels, 255), "saturated"),
        (lambda pixels: cv2.GaussianBlur(pixels, (0, 0), 4), "focus"),
        (lambda pixels: cv2.resize(pixels, None, fx=1.5, fy=1.5), "magnification"),
        (lambda pixels: np.tile(pixels[:1], (256, 1)), "frozen"),
        (lambda pixels: pixels[:20], "each side must be at least 32 px"),
        (lambda pixels: Frame(pixels, care=CareAreas(inspect=((900, 0, 9, 9),))), "care areas"),
    ],
)
def test_inspect_reports_invalid_frames_as_uninspectable(inspector, degrade, expected_reason):
    result = inspector.inspect(degrade(SIMULATOR.generate_frame(1, SHAPE).pixels))

    assert (result.verdict, result.score) == ("uninspectable", None)
    assert expected_reason in result.reason


def test_inspect_batch_isolates_incompatible_frames(inspector):
    colour_frame = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    with pytest.raises(FrameError, match=r"3-channel.*grey"):
        inspector.inspect(colour_frame)
    results = inspector.inspect_batch([colour_frame, make_particle_frame(), np.zeros(SHAPE)])
    assert [result.verdict for result in results] == ["error", "defective", "error"]


def test_care_areas_and_min_defect_px_determine_the_verdict(recipe_path, inspector):
    def inspect_with_care_areas(**care):
        return inspector.inspect(Frame(make_particle_frame(), care=CareAreas(**care)))

    assert inspect_with_care_areas(ignore=((90, 60, 80, 80),)).verdict == "clean"
    assert inspect_with_care_areas(inspect=((-5, 0, 55, 999),)).inspected == (0, 0, 50, 256)
    half_covered = inspect_with_care_areas(inspect=((129, 0, 99, 256),))
    assert half_covered.verdict == "defective" and not half_covered.mask[:, :129].any()
    assert Inspector(recipe_path, min_defect_px=60).inspect(make_particle_frame()).verdict == "clean"


def test_inspector_applies_the_recipe_pixel_size_and_care_areas(recipe_path, tmp_path):
    manifest_path = shutil.copytree(recipe_path, tmp_path / "m1") / "recipe.json"
    overrides = {"pixel_size_nm": 2.0, "care": {"ignore": [[0, 0, 64, 256]]}}
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | overrides))
    inspector = Inspector(manifest_path.parent)

    result = inspector.inspect(make_particle_frame())
    assert (result.defects[0].width_nm, result.inspected) == (2 * result.defects[0].box[2], (64, 0, 192, 256))
    assert "pixel size is 3 nm" in inspector.inspect(Frame(make_particle_frame(), pixel_size_nm=3.0)).reason


def test_captured_reference_replaces_the_simulated_reference(inspector):
    clean_frame = SIMULATOR.generate_frame(1, SHAPE).pixels
    assert inspector.inspect(Frame(make_particle_frame(), reference=clean_frame)).verdict == "defective"
    assert (
        inspector.inspect(Frame(clean_frame, reference=make_particle_frame()), keep_reference=True).reference[100, 128]
        > 200
    )
    assert inspector.inspect(clean_frame, keep_reference=True).reference[100, 128] < 200
