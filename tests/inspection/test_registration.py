import cv2
import numpy as np
import pytest

from simref.core.errors import FrameError
from simref.inspection.registration import align_reference, find_shift
from simref.io.discovery import find_images, pair_files
from simref.io.image_files import read_frame

SIDE_PX = 192


def capture_image(scene, dx=0.0, dy=0.0, shape=(SIDE_PX, SIDE_PX), seed=0, noise_std=0.01):
    """Sample `scene`, a function of x and y, at the offset (dx, dy), and add Gaussian noise."""
    y, x = np.mgrid[: shape[0], : shape[1]]
    return np.float32(scene(x + dx, y + dy) + np.random.default_rng(seed).normal(0, noise_std, shape))[..., None]


def render_texture(x, y, seed=0):
    waves = np.random.default_rng(seed).uniform(-1, 1, (40, 3)) * (0.5, 0.5, np.pi)
    return 0.45 + 0.02 * sum(np.sin(u * x + v * y + phase) for u, v, phase in waves)


def render_lattice(x, y):
    return 0.45 + 0.1 * (np.sin(x * np.pi / 10) + np.sin(y * np.pi / 10))


def render_lines(x, y):
    return 0.45 + 0.2 * np.sin(x * np.pi / 10)


def render_bare_wafer(x, y):
    return 0.45 + 0 * x


@pytest.mark.parametrize("shift", [(0.3, -0.6), (4.5, 2.25), (-30.2, 21.7)])
@pytest.mark.parametrize("shape", [(SIDE_PX, SIDE_PX), (170, 230)])
def test_find_shift_is_accurate_to_a_tenth_of_a_pixel_for_any_reference_size(shift, shape):
    reference = capture_image(render_texture, shape=shape, seed=1)
    assert find_shift(capture_image(render_texture, *shift), reference) == pytest.approx(shift, abs=0.1)


def test_align_reference_matches_intensities_and_is_nan_outside_the_overlap():
    frame = np.repeat(capture_image(render_texture, 5.3, -7.2), 3, axis=2) * np.float32([1.2, 1, 0.8]) - 0.05
    aligned = align_reference(frame, np.repeat(capture_image(render_texture, seed=1), 3, axis=2))
    assert (aligned.shape, aligned.dtype) == (frame.shape, np.float32)
    uncovered = np.ones(frame.shape, bool)
    uncovered[7:, :-5] = False
    np.testing.assert_array_equal(np.isnan(aligned), uncovered)
    assert np.abs(cv2.blur((aligned - frame)[7:, :-5], (5, 5))).mean() < 0.003


@pytest.mark.parametrize(("scene", "expected"), [(render_lattice, (3.4, -2.7)), (render_lines, (3.4, 0))])
@pytest.mark.parametrize("side", [SIDE_PX, SIDE_PX + 45])
def test_find_shift_returns_the_smallest_shift_on_a_periodic_pattern(scene, expected, side):
    shift = find_shift(capture_image(scene, 43.4, -22.7), capture_image(scene, shape=(side, side), seed=1))
    assert shift == pytest.approx(expected, abs=0.15)


@pytest.mark.parametrize("scene", [render_texture, render_lines, render_bare_wafer])
def test_align_reference_is_robust_to_a_large_defect(scene):
    clean = capture_image(scene, 2.5, noise_std=0) * 1.1
    frame = capture_image(scene, 2.5) * 1.1
    frame[40:150, 40:150] = 1
    assert np.nanmean(np.abs(align_reference(frame, capture_image(scene, seed=1)) - clean)) < 0.012


def test_find_shift_returns_zero_on_bare_wafer():
    assert find_shift(capture_image(render_bare_wafer), capture_image(render_bare_wafer, seed=1)) == (0, 0)
    flat = np.full((32, 32, 1), 0.5, np.float32)
    np.testing.assert_allclose(align_reference(flat, flat - 0.1), flat, atol=1e-6)


def test_find_shift_registers_a_pattern_below_the_noise_level():
    frame, reference = (
        capture_image(render_texture, 6, -3, noise_std=0.3),
        capture_image(render_texture, seed=1, noise_std=0.3),
    )
    assert find_shift(frame, reference) == pytest.approx((6, -3), abs=0.5)


def test_find_shift_uses_the_patterned_window_of_a_large_frame():
    frame, reference = np.full((2, 128, 2100, 1), 0.45, np.float32)
    frame[:, 1500:1700], reference[:, 1497:1697] = (
        capture_image(render_texture, shape=(128, 200), seed=n) for n in (0, 1)
    )
    assert find_shift(frame, reference) == pytest.approx((-3, 0), abs=0.1)


def test_align_reference_rejects_a_mismatched_reference():
    with pytest.raises(FrameError, match="does not match"):
        align_reference(capture_image(render_texture), capture_image(lambda x, y: render_texture(x, y, seed=5)))
    with pytest.raises(FrameError, match="3 channels"):
        align_reference(capture_image(render_texture), np.repeat(capture_image(render_texture), 3, axis=2))


@pytest.mark.parametrize(("dataset", "max_error_ratio"), [("sem_wafer", 0.4), ("pcb", 0.7)])
def test_align_reference_reduces_the_difference_on_real_pairs(shared_data, dataset, max_error_ratio):
    files = find_images(shared_data / dataset / "test")
    pairs = pair_files(files, shared_data / dataset / "test", shared_data / dataset / "reference")
    assert len(pairs) == len(files)
    error_before = error_after = 0.0
    for pair in pairs.items():
        frame, reference = (read_frame(path).pixels[..., None] / np.float32(255) for path in pair)
        error_before += np.abs(frame - reference).mean()
        error_after += np.nanmean(np.abs(frame - align_reference(frame, reference)))
    assert error_after < max_error_ratio * error_before
