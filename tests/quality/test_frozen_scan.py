from functools import cache

import cv2
import msgspec
import numpy as np
import pytest

from simref.calibration.fitting.quality_limits import fit_quality_limits
from simref.quality.checks import QualityLimits
from simref.simulator.sem import LAYERS, Simulator

# Released recipes do not store `repeats_lines`.
for_new_and_released_limits = pytest.mark.parametrize("is_released", [False, True])


@cache
def generate_pixels(layer="lines", index=1):
    return Simulator(layer).generate_frame(index, (256, 256)).pixels


def fit_limits(pixels, is_released):
    limits = fit_quality_limits([pixels[..., None] / np.float32(255)])
    fields = msgspec.to_builtins(limits)
    del fields["repeats_lines"], fields["edge_detail"]
    return msgspec.convert(fields, QualityLimits) if is_released else limits


def get_failure_reason(limits, pixels):
    scale = 1 / np.iinfo(pixels.dtype).max
    return limits.check_frames([(np.atleast_3d(pixels), scale)])[0].failure_reason or ""


def freeze_rows(pixels, start, count):
    frozen = pixels.copy()
    frozen[start : start + count] = pixels[start]
    return frozen


def compress_jpeg(pixels, quality):
    return cv2.imdecode(cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], cv2.IMREAD_UNCHANGED)


@for_new_and_released_limits
@pytest.mark.parametrize("layer", LAYERS)
def test_check_reports_band_of_identical_rows_or_columns_at_any_offset(layer, is_released):
    limits, pixels = fit_limits(generate_pixels(layer, 0), is_released), generate_pixels(layer)
    for start, count in (0, 256), (0, 16), (240, 16), (130, 126), *((start, 16) for start in range(40, 48)):
        rows_frozen, columns_frozen = freeze_rows(pixels, start, count), freeze_rows(pixels.T, start, count).T
        assert f"frozen: {count} consecutive rows" in get_failure_reason(limits, rows_frozen)
        assert f"frozen: {count} consecutive columns" in get_failure_reason(limits, columns_frozen)
    assert get_failure_reason(limits, freeze_rows(pixels, 40, 15)) == ""


@for_new_and_released_limits
def test_check_reports_frozen_band_in_any_frame_size_and_storage_format(is_released):
    limits, frozen = fit_limits(generate_pixels(), is_released), freeze_rows(generate_pixels(), 3, 32)
    large = freeze_rows(np.tile(generate_pixels(), (8, 8)), 2020, 20)  # outside every sampled patch
    variants = frozen[:32, :32], large, frozen * np.uint16(257), np.dstack([frozen] * 3)
    for pixels in *variants, compress_jpeg(frozen, 90), compress_jpeg(frozen, 60):
        assert "frozen" in get_failure_reason(limits, pixels)


def test_check_reports_frozen_band_when_noise_is_correlated():
    smoothed = cv2.GaussianBlur(generate_pixels(), (0, 0), 1.2)
    assert "frozen" in get_failure_reason(fit_limits(smoothed, False), freeze_rows(smoothed, 100, 20))


@for_new_and_released_limits
def test_check_does_not_report_clipped_regions_or_pixel_repetition_as_frozen(is_released):
    limits, pixels = fit_limits(generate_pixels(), is_released), generate_pixels()
    variants = [pixels[:64, :64].repeat(factor, 0).repeat(factor, 1) for factor in (2, 3, 8, 16, 20)]
    variants += [pixels.repeat(4, 0), compress_jpeg(pixels, 20)]
    is_first_half = np.arange(256) < 128
    variants += [
        np.where(mask, level, pixels) for level in (0, 255) for mask in (is_first_half, is_first_half[:, None])
    ]
    for variant in variants:
        assert "frozen" not in get_failure_reason(limits, variant)


@for_new_and_released_limits
def test_check_accepts_noise_free_and_binarised_layers(is_released):
    smooth_lines = np.tile(np.uint8(120 + 60 * np.sin(np.arange(256) * 2 * np.pi / 12.3)), (256, 1))
    binarised = np.where(smooth_lines > 120, np.uint8(255), np.uint8(0))
    with_empty_region = np.where(np.arange(256) < 128, binarised, 0)
    for pixels in smooth_lines, binarised, compress_jpeg(with_empty_region, 75):
        assert get_failure_reason(fit_limits(pixels, is_released), pixels) == ""
