import cv2
import numpy as np
import pytest

from simref.classification.features import get_default_extractor
from simref.classification.outlines import outline_point
from simref.classification.patches import DefectView, FramePlanes
from simref.classification.similarity import SIMILARITY_LENGTH, compute_similarity_vector
from simref.simulator.sem import DEFECT_KINDS, Simulator


def simulate_defect(index, kind):
    """Return the frame, the same frame without its defect, the mask and the box."""
    frame = Simulator("lines").generate_frame(index, (128, 128), defective=True, kind=kind)
    reference = cv2.GaussianBlur(Simulator("lines").generate_frame(index, (128, 128)).pixels, (0, 0), 1)
    return frame.pixels, reference, frame.mask, cv2.boundingRect(frame.mask)


def compute_features(pixels, scale, reference, box, origin=(0, 0)):
    view = DefectView(
        FramePlanes(np.atleast_3d(pixels), scale, np.atleast_3d(reference), origin),
        box,
        np.full(box[:1:-1], 255, np.uint8),
    )
    return get_default_extractor().compute_features([view])[0]


def test_features_are_independent_of_bit_depth_and_origin():
    pixels, reference, _, (x, y, width, height) = simulate_defect(0, "particle")
    expected = compute_features(pixels, 1 / 255, reference, (x, y, width, height))
    actual = compute_features(pixels * np.uint16(257), 1 / 65535, reference, (x + 9, y + 5, width, height), (9, 5))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("box", [(0, 0, 1, 1), (1999, 31, 1, 1), (0, 0, 2000, 32), (0, 31, 2000, 1), (5, 0, 2, 32)])
@pytest.mark.parametrize("level", [0, 255])
def test_features_are_finite_for_extreme_boxes_on_a_constant_frame(box, level):
    pixels = np.full((32, 2000), level, np.uint8)
    assert np.isfinite(compute_features(pixels, 1 / 255, pixels, box)).all()


def test_features_distinguish_colours_of_equal_brightness():
    reference = np.full((64, 64, 3), 100, np.uint8)
    red, blue = reference.copy(), reference.copy()
    red[28:36, 28:36, 0] = blue[28:36, 28:36, 2] = 190
    first, second = (compute_features(pixels, 1 / 255, reference, (28, 28, 8, 8)) for pixels in (red, blue))
    assert np.array_equal(first[:-2], second[:-2]) and np.abs(first[-2:] - second[-2:]).min() > 0.5


def test_outline_point_finds_the_nearby_difference():
    pixels, reference = np.full((2, 80, 80, 1), 100, np.uint8)
    pixels[30:40, 20:26], pixels[10:20, 40:46] = 60, 200
    assert outline_point(FramePlanes(pixels, 1 / 255, reference, (100, 0)), 125, 33).box == (120, 30, 6, 10)


def test_similarity_vectors_put_defects_of_one_kind_together():
    kinds = np.array(DEFECT_KINDS["lines"] * 8)
    vectors = np.array([compute_similarity_vector(*simulate_defect(*item)) for item in enumerate(kinds.tolist())])
    nearest_indices = (vectors @ vectors.T - 2 * np.eye(len(kinds))).argmax(1)
    assert (kinds[nearest_indices] == kinds).mean() > 0.8


def test_similarity_vector_needs_no_reference_or_mask():
    pixels, reference, mask, box = simulate_defect(1, "particle")
    vector = compute_similarity_vector(pixels, None, None, box)
    assert vector.shape == (SIMILARITY_LENGTH,) and np.linalg.norm(vector) == pytest.approx(1)
    converted = np.dstack([pixels * np.uint16(16)] * 3)
    assert (
        compute_similarity_vector(converted, reference, mask, box)
        @ compute_similarity_vector(pixels, reference, mask, box)
        > 0.95
    )
