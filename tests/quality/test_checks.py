from functools import cache

import cv2
import msgspec
import numpy as np
import pytest

from simref.calibration.fitting.quality_limits import fit_quality_limits
from simref.core.errors import SimrefError
from simref.io.discovery import find_images
from simref.io.image_files import read_frame
from simref.quality import checks, statistics
from simref.quality.checks import QualityLimits
from simref.simulator.sem import LAYERS, Simulator

SIDE_PX, NOISE_STD = 384, 0.03
PATTERNED_LAYERS = (*LAYERS, "rough")
ALL_LAYERS = (*PATTERNED_LAYERS, "bare", "sparse")
REAL_DATASETS = (
    "sem_wafer",
    "sem_holes",
    "sem_lines",
    "toothbrush",
    "pcb",
    "miic_a",
    "nanotwice_a",
    "magnetic_tile",
    "carinthia_thumbnails",
)


def add_noise(image, sigma=NOISE_STD, seed=99):
    return image + sigma * np.random.default_rng(seed).standard_normal(image.shape, np.float32)


def apply_blur(image, sigma):
    return cv2.GaussianBlur(image, (0, 0), sigma)


def apply_zoom(image, factor):
    return cv2.resize(image, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)[:SIDE_PX, :SIDE_PX]


@cache
def generate_frame(layer, index):
    if layer in LAYERS:
        return Simulator(layer).generate_frame(index, (SIDE_PX, SIDE_PX)).pixels / np.float32(255)
    rng, image = np.random.default_rng(index), np.full((SIDE_PX, SIDE_PX), 0.4, np.float32)
    if layer == "rough":
        image += apply_blur(rng.standard_normal(image.shape, np.float32), 2.5)
    if layer == "sparse":
        for x, y in rng.integers(0, SIDE_PX - 100, (3, 2)):
            image[y : y + 10, x : x + 100] = 0.7
    return add_noise(apply_blur(image, 1), seed=index + 1000)


@cache
def fit_layer_limits(layer, frame_count=4):
    return fit_quality_limits(generate_frame(layer, index)[..., None] for index in range(frame_count))


def convert_to_uint8(image):
    return np.atleast_3d((image.clip(0, 1) * 255).round().astype(np.uint8))


def get_failure_reason(limits, image):
    return limits.check_frames([(convert_to_uint8(image), 1 / 255)])[0].failure_reason


def test_check_reports_brightness_and_noise_as_fractions_of_full_scale():
    image = add_noise(np.full((200, 300, 1), 0.4, np.float32))
    for dtype, full_scale in (np.uint8, 255), (np.uint16, 4095):
        metrics = (
            fit_layer_limits("bare")
            .check_frames([((image * full_scale).round().astype(dtype), 1 / full_scale)])[0]
            .metrics
        )
        assert set(metrics) == {"brightness", "noise", "sharpness"}
        assert metrics["brightness"] == pytest.approx(0.4, abs=0.005)
        assert metrics["noise"] == pytest.approx(NOISE_STD, rel=0.1)


def test_sharpness_decreases_with_defocus_and_is_invariant_to_gain():
    image = generate_frame("logic", 0)
    sharp, dim, defocused = (
        fit_layer_limits("logic").check_frames([(variant[..., None], 1)])[0].metrics["sharpness"]
        for variant in (image, image * 0.7, add_noise(apply_blur(image, 2)))
    )
    assert dim == pytest.approx(sharp, rel=0.01)
    assert defocused < 0.9 * sharp


@pytest.mark.parametrize("frame_count", [1, 4])
@pytest.mark.parametrize("layer", ALL_LAYERS)
def test_check_accepts_normal_drift_and_smaller_frames(layer, frame_count):
    image = generate_frame(layer, 10)
    defocused_and_noisy = add_noise(apply_blur(image, 0.7), 1.4 * NOISE_STD)
    for drifted in image, image * 1.2 + 0.1, apply_blur(image, 0.7) * 0.8 - 0.1, defocused_and_noisy * 0.8 + 0.1:
        for height, width in (SIDE_PX, SIDE_PX), (200, 256), (64, 300), (100, 100), (32, 32):
            assert get_failure_reason(fit_layer_limits(layer, frame_count), drifted[-height:, :width]) is None


@pytest.mark.parametrize("layer", ALL_LAYERS)
def test_check_accepts_frame_with_gross_defect(layer):
    disc = cv2.circle(np.zeros((SIDE_PX, SIDE_PX), np.float32), (SIDE_PX // 2, SIDE_PX // 2), SIDE_PX // 3, 1, -1)
    band = np.float32(np.arange(SIDE_PX) < SIDE_PX / 3)
    for defect_mask in disc, apply_blur(disc, 4), band:
        for level in 0, 0.4, 1:
            assert (
                get_failure_reason(
                    fit_layer_limits(layer), generate_frame(layer, 10) * (1 - defect_mask) + level * defect_mask
                )
                is None
            )


@pytest.mark.parametrize("tile_count", [1, 4])
@pytest.mark.parametrize("layer", ALL_LAYERS)
def test_check_accepts_flake_over_half_the_frame(layer, tile_count):
    image = np.tile(generate_frame(layer, 10), (tile_count, tile_count))
    y, x = (np.float32(np.abs(axis / len(image) - 0.5)) for axis in np.ogrid[: len(image), : len(image)])
    for is_flake in np.arange(len(image)) < 0.6 * len(image), np.hypot(x, y) < 0.42, np.maximum(x, y) < 0.36:
        for level in 0, 1:
            assert get_failure_reason(fit_layer_limits(layer), np.where(is_flake, np.float32(level), image)) is None


def test_check_does_not_mistake_wrong_gain_or_defocus_for_a_flake():
    shading = np.linspace(0.75, 1.25, SIDE_PX, dtype=np.float32)
    limits = fit_quality_limits([(generate_frame("bare", 0) * shading)[..., None]])
    assert "saturated" in get_failure_reason(limits, generate_frame("bare", 10) * shading * 2.6)
    for layer in LAYERS:
        assert "lower the gain" in get_failure_reason(fit_layer_limits(layer), generate_frame(layer, 10) * 3)
        defocused = np.where(np.arange(SIDE_PX) < SIDE_PX / 2, 1, apply_blur(generate_frame(layer, 10), 4))
        assert get_failure_reason(fit_layer_limits(layer), defocused)


def test_check_accepts_coarse_shading_on_a_frame_with_fine_detail():
    def generate_texture(index):
        return 0.4 + apply_blur(generate_frame("bare", index) - 0.4, 1.5)

    stripes = 0.02 * np.sin(np.arange(SIDE_PX, dtype=np.float32) * 2 * np.pi / 22)
    pitted = cv2.circle(generate_texture(10) + stripes, (192, 192), 90, 0.1, -1)
    limits = fit_quality_limits([generate_texture(0)[..., None]])
    assert get_failure_reason(limits, pitted) is None
    assert "edges are softer" in get_failure_reason(msgspec.structs.replace(limits, edge_detail=None), pitted)


@pytest.mark.parametrize("layer", ALL_LAYERS)
def test_check_advises_checking_the_recipe_for_another_layer(layer):
    for other_layer in set(ALL_LAYERS) - {layer}:
        for contrast in 1, 0.3:
            image = 0.4 + (generate_frame(other_layer, 10) - 0.4) * contrast
            if reason := get_failure_reason(fit_layer_limits(layer), image):
                assert "check that the recipe is for this layer" in reason and "refocus" not in reason


@pytest.mark.parametrize("layer", ["lines", "contacts"])
def test_check_advises_refocusing_only_if_the_calibrated_pattern_is_soft(layer):
    image = generate_frame(layer, 10)
    assert get_failure_reason(fit_layer_limits(layer), add_noise(apply_blur(image, 4))).endswith("; refocus")
    assert "focus" not in get_failure_reason(fit_layer_limits(layer), 0.4 + (image - 0.4) * 0.2)


def test_check_distinguishes_collapsed_lines_from_magnification_change():
    def generate_lines(pitch_px):
        return add_noise(
            np.tile(0.4 + 0.2 * np.sin(np.arange(512, dtype=np.float32) * (2 * np.pi / pitch_px)), (512, 1))
        )

    limits, collapsed = fit_quality_limits([generate_lines(16)[..., None]]), generate_lines(16)
    collapsed[108:404, 108:404] = generate_lines(32)[108:404, 108:404]
    assert get_failure_reason(limits, collapsed) is None
    assert "its pitch is 32.0 px, and the calibration frames' is 16.0 px" in get_failure_reason(
        limits, generate_lines(32)
    )


def test_check_measures_fine_pitch_when_scale_is_numpy_scalar():
    def generate_lines(pitch_px):
        return add_noise(
            np.tile(0.4 + 0.2 * np.sin(np.arange(256, dtype=np.float32) * (2 * np.pi / pitch_px)), (256, 1))
        )

    limits, scale = fit_quality_limits([generate_lines(6)[..., None]]), 1 / np.int64(255)
    assert limits.check_frames([(convert_to_uint8(generate_lines(6)), scale)])[0].failure_reason is None
    assert (
        "its pitch is 4.0 px" in limits.check_frames([(convert_to_uint8(generate_lines(4)), scale)])[0].failure_reason
    )


def test_check_accepts_empty_frame_of_sparse_layout():
    assert get_failure_reason(fit_layer_limits("sparse"), generate_frame("bare", 10)) is None


def test_check_accepts_less_noise_than_in_calibration():
    assert get_failure_reason(fit_layer_limits("bare"), 0.4 + (generate_frame("bare", 10) - 0.4) / 2) is None


@pytest.mark.parametrize("layer", ALL_LAYERS)
def test_check_rejects_blank_and_saturated_frames(layer):
    image = generate_frame(layer, 10)
    for blank in image * 0, image * 0 + 0.4, add_noise(image * 0 + 0.02, 0.01):
        assert "blank" in get_failure_reason(fit_layer_limits(layer), blank)
    for saturated in image * 0 + 1, image * 5:
        assert "saturated" in get_failure_reason(fit_layer_limits(layer), saturated)


def test_check_reports_clipping_in_every_block_as_saturated():
    image = generate_frame("lines", 10)
    assert "saturated" in get_failure_reason(
        fit_layer_limits("lines"), np.where(image > np.quantile(image, 0.65), 1, image)
    )


def test_check_rejects_large_offset():
    assert "too bright" in get_failure_reason(fit_layer_limits("bare"), generate_frame("bare", 10) + 0.45)


@pytest.mark.parametrize("layer", PATTERNED_LAYERS)
def test_check_reports_noise_only_frame_of_patterned_layer_as_blank(layer):
    assert "blank" in get_failure_reason(fit_layer_limits(layer), generate_frame("bare", 10))


@pytest.mark.parametrize("layer", PATTERNED_LAYERS)
def test_check_rejects_defocus_with_or_without_noise(layer):
    defocused = apply_blur(generate_frame(layer, 10), 4)
    assert "out of focus" in get_failure_reason(fit_layer_limits(layer), defocused)
    assert "out of focus" in get_failure_reason(fit_layer_limits(layer), add_noise(defocused))


def test_check_rejects_defocus_when_calibration_includes_empty_frames():
    limits = fit_quality_limits([generate_frame("logic", 0)[..., None], generate_frame("bare", 0)[..., None]])
    assert "edges are softer" in get_failure_reason(limits, add_noise(apply_blur(generate_frame("logic", 10), 4)))


@pytest.mark.parametrize(
    ("layer", "factors"),
    [("lines", (0.5, 0.8, 1.25, 2)), ("contacts", (0.5, 0.8, 1.5, 2)), ("logic", (0.67, 1.5)), ("rough", (0.67, 2))],
)
def test_check_rejects_magnification_change(layer, factors):
    for factor in factors:
        assert "magnification" in get_failure_reason(
            fit_layer_limits(layer), apply_zoom(generate_frame(layer, 10), factor)
        )


def test_check_accepts_constant_frame_only_at_calibrated_flat_level():
    binarised = np.ones((256, 256, 1), np.float32)
    binarised[:, :20] = 0
    limits = fit_quality_limits([binarised])
    assert get_failure_reason(limits, binarised[:160, -160:]) is None
    assert "blank" in get_failure_reason(limits, binarised * 0)


def test_check_samples_large_frame_and_tolerates_minority_of_failed_patches():
    image = np.tile(generate_frame("rough", 10), (6, 6))
    assert len(statistics.sample_patches(image[..., None])) == 9
    image[: len(image) // 3] = 1
    assert get_failure_reason(fit_layer_limits("rough"), image) is None
    image[:] = 1
    assert "saturated" in get_failure_reason(fit_layer_limits("rough"), image)


@pytest.mark.parametrize("layer", ALL_LAYERS)
def test_center_crop_fast_path_matches_full_check(layer, monkeypatch):
    image = generate_frame(layer, 11)
    images = [add_noise(apply_blur(image, sigma), 0.01) for sigma in (0.5, 1, 1.5, 2, 3)]
    images += [apply_zoom(image, factor) for factor in (0.8, 1.1, 1.2, 1.5, 2, 3)]
    images += [image * gain for gain in (0.1, 0.3, 0.6, 1.5, 2, 3)]
    fast_path_reasons = [get_failure_reason(fit_layer_limits(layer), image) for image in images]

    monkeypatch.setattr(QualityLimits, "_are_within_strict_limits", lambda *_: [False])

    assert fast_path_reasons == [get_failure_reason(fit_layer_limits(layer), image) for image in images]
    assert any(fast_path_reasons) and not all(fast_path_reasons)


@pytest.mark.parametrize("layer", ALL_LAYERS)
def test_check_gives_same_results_batched_and_individually(layer, monkeypatch):
    monkeypatch.setattr(checks, "PATCH_BATCH_PX", 3 * 192**2)
    image = generate_frame(layer, 10)
    images = [
        image,
        image * 0,
        image * 5,
        generate_frame(layer, 11),
        apply_blur(image, 4),
        apply_zoom(image, 2),
        image * 0.9,
    ]
    images += [np.tile(image, (3, 3)), *(variant[:77, :131] for variant in images)]
    frames = [(convert_to_uint8(variant), 1 / 255) for variant in images]
    frames.insert(0, (np.dstack([frames[0][0]] * 3), 1 / 255))
    frames.insert(2, (frames[1][0] * np.uint16(16), 1 / 4095))

    for batched_result, frame in zip(fit_layer_limits(layer).check_frames(frames), frames, strict=True):
        [single_result] = fit_layer_limits(layer).check_frames([frame])
        assert batched_result.failure_reason == single_result.failure_reason
        assert batched_result.metrics == pytest.approx(single_result.metrics, abs=2e-5)


@pytest.mark.parametrize("shape", [(1, 1), (2, 5), (31, 32), (77, 130), (192, 192)])
def test_patch_batch_matches_per_image_opencv_pyramid_and_filter(shape):
    patches = np.random.default_rng(0).random((3, *shape), np.float32)
    batch = statistics.PatchBatch(list(patches[..., None]), 1.0)
    for index, image in enumerate(patches):
        for downsampled, detail in zip(batch._pyramid, batch._details, strict=True):
            image = cv2.pyrDown(image)
            np.testing.assert_allclose(downsampled[index], image, atol=1e-5)
            np.testing.assert_allclose(detail[index], cv2.filter2D(image, -1, statistics.DETAIL_KERNEL), atol=1e-4)


def test_fit_quality_limits_round_trips_through_json_for_any_frame_count_and_size():
    patches = (generate_frame("lines", 0)[: 8 + 3 * index, index : 40 + 2 * index, None] for index in range(60))
    for limits in (
        fit_quality_limits(patches),
        fit_layer_limits("lines"),
        fit_quality_limits([np.zeros((32, 32, 3), np.float32)]),
    ):
        assert msgspec.json.decode(msgspec.json.encode(limits), type=QualityLimits) == limits
    with pytest.raises(SimrefError, match="no frames"):
        fit_quality_limits([])


@pytest.mark.parametrize("dataset_name", REAL_DATASETS)
def test_check_accepts_every_real_test_frame(shared_data, dataset_name):
    def load_frames(split):
        return {
            path: np.atleast_3d(read_frame(path).pixels) / np.float32(255)
            for path in find_images(shared_data / dataset_name / split)
        }

    limits = fit_quality_limits(load_frames("train").values())
    assert {
        path: reason for path, image in load_frames("test").items() if (reason := get_failure_reason(limits, image))
    } == {}
