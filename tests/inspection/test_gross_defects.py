"""Defects that anyone would see are never called clean, in a frame of any size."""

import cv2
import numpy as np
import pytest

from simref import Inspector
from simref.simulator.sem import Simulator

LINES = Simulator("lines", 0)
PITCH_PX = round(LINES.process.pitch)


@pytest.fixture(scope="module")
def inspector(recipe_path):
    return Inspector(recipe_path)


def level_columns(pixels, level, start, stop):
    """Replace the pattern of some columns with one level, and keep the noise."""
    alpha = np.zeros((1, pixels.shape[1]), np.float32)
    alpha[:, start:stop] = 1
    return pixels + cv2.GaussianBlur(alpha, (0, 0), 1.5) * (level - cv2.GaussianBlur(pixels, (0, 0), 1))


def paint_defect(kind, pixels):
    side = len(pixels)
    half, (y, x) = side // 2, np.ogrid[:side, :side]
    distance, noise = np.hypot(x - half, y - half), np.random.default_rng(0).standard_normal(pixels.shape)
    relief = cv2.GaussianBlur(noise, (0, 0), 3) * 400
    return {
        "missing line": lambda: level_columns(pixels, LINES.process.outside_level, half, half + PITCH_PX),
        "merged lines": lambda: level_columns(pixels, LINES.process.inside_level, half, half + PITCH_PX),
        "half unetched": lambda: level_columns(pixels, LINES.process.inside_level, 0, half),
        "half without lines": lambda: level_columns(pixels, LINES.process.outside_level, 0, half),
        "stain": lambda: pixels * (1 - 0.5 * np.exp(-(distance**2) / (2 * 50**2))),
        "saturated particle": lambda: np.where(distance < 10, 255, pixels),
        "boulder": lambda: np.where(distance < 90, 150 + relief + 7 * noise, pixels),
        "crater": lambda: np.where(distance < 70, 45 + 7 * noise, np.where(distance < 74, 220, pixels)),
        "flake over half": lambda: np.where(x < half, 255, pixels),
        "quarter defocused": lambda: np.where(
            (x < half) & (y < half), cv2.GaussianBlur(pixels, (0, 0), 4) + 7 * noise, pixels
        ),
    }[kind]()


@pytest.mark.parametrize("side", [256, 1400])
@pytest.mark.parametrize(
    "kind",
    [
        "missing line",
        "merged lines",
        "half unetched",
        "half without lines",
        "stain",
        "saturated particle",
        "boulder",
        "crater",
        "flake over half",
        "quarter defocused",
    ],
)
def test_gross_defect_is_defective_and_its_mask_is_on_it(inspector, kind, side):
    clean = LINES.generate_frame(1, (side, side)).pixels.astype(np.float32)
    pixels = paint_defect(kind, clean).clip(0, 255).round().astype(np.uint8)

    result = inspector.inspect(pixels)

    assert result.verdict == "defective", result.reason
    is_near_change = cv2.dilate((np.abs(pixels - clean) > 5).view(np.uint8), np.ones((33, 33), np.uint8)).view(bool)
    assert np.count_nonzero(result.mask[is_near_change]) > 0.9 * np.count_nonzero(result.mask)


@pytest.mark.parametrize("side", [256, 1400])
def test_unmodified_frame_is_clean(inspector, side):
    assert inspector.inspect(LINES.generate_frame(1, (side, side)).pixels).verdict == "clean"


def test_large_defect_outscores_a_speck_of_the_same_contrast(inspector):
    clean = LINES.generate_frame(1, (256, 256)).pixels
    speck, particle = (inspector.inspect(cv2.circle(clean.copy(), (128, 128), radius, 230, -1)) for radius in (3, 30))

    assert particle.score > 1.5 * speck.score > 1.5


def test_saturated_flake_does_not_change_the_inferred_bit_depth(inspector):
    pixels = LINES.generate_frame(1, (256, 256)).pixels.astype(np.uint16) * 16
    pixels[:, :150] = 4095

    assert inspector.inspect(pixels).verdict == "defective"


def test_frame_with_many_defects_lists_one_that_would_be_too_faint_alone(inspector):
    clean = LINES.generate_frame(1).pixels

    def add_spot(contrast):
        return cv2.add(clean, cv2.circle(np.zeros_like(clean), (256, 450), 3, contrast, -1))

    contrast = next(contrast for contrast in range(60, 0, -1) if inspector.inspect(add_spot(contrast)).score < 0.97)
    pixels = add_spot(contrast)
    for index in range(30):
        cv2.circle(pixels, (40 + 85 * (index % 6), 30 + 60 * (index // 6)), 4, 250, -1)
    defects = inspector.inspect(pixels).defects

    [faint_defect] = [defect for defect in defects if abs(defect.x - 256) < 8 and abs(defect.y - 450) < 8]
    assert faint_defect.score < 1 < defects[29].score
