import numpy as np
import pytest

from simref.inspection import inpainting
from simref.inspection.inpainting import inpaint_pixels


def make_lattice(dtype=np.uint8, channels=1):
    period = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=(13, 17, channels), dtype=dtype)
    return np.tile(period, (16, 12, 1))


def make_mask(pixels, window):
    mask = np.zeros(pixels.shape[:2], bool)
    mask[window] = True
    return mask


@pytest.mark.parametrize(("dtype", "channels"), [(np.uint8, 1), (np.uint16, 3)])
@pytest.mark.parametrize("window", [np.s_[70:111, 50:150], np.s_[:30, :70], np.s_[130:], np.s_[:, :64], np.s_[9, 9]])
def test_inpaint_pixels_restores_a_periodic_pattern_exactly(dtype, channels, window):
    expected = make_lattice(dtype, channels)
    mask, pixels = make_mask(expected, window), expected.copy()
    pixels[mask] = 0

    np.testing.assert_array_equal(inpaint_pixels(pixels, mask, ~mask, np.zeros_like(mask), 32), expected)
    assert not pixels[mask].any()


@pytest.mark.parametrize("max_matched_blocks", [0, 256])
@pytest.mark.parametrize("source_window", [np.s_[:100], np.s_[100:105], np.s_[50:52, 50:52]])
def test_inpaint_pixels_ignores_the_target_pixels_and_keeps_the_others(monkeypatch, source_window, max_matched_blocks):
    monkeypatch.setattr(inpainting, "MAX_MATCHED_BLOCKS", max_matched_blocks)
    pixels = make_lattice()
    is_source = make_mask(pixels, source_window)

    dark, bright = (
        inpaint_pixels(
            np.where(is_source[..., None], pixels, level), ~is_source, is_source, np.zeros_like(is_source), 32
        )
        for level in (0, 255)
    )

    np.testing.assert_array_equal(dark, bright)
    np.testing.assert_array_equal(dark[is_source], pixels[is_source])


def test_inpaint_pixels_does_not_copy_suspect_pixels():
    pixels = np.full((128, 128, 1), 100, np.uint8)
    is_target, is_suspect = make_mask(pixels, np.s_[64:96, 64:96]), make_mask(pixels, np.s_[16:30, 16:30])
    pixels[is_suspect] = 255

    assert (inpaint_pixels(pixels, is_target, ~is_target, is_suspect, 32)[is_target] == 100).all()
