import numpy as np
import pytest

from simref.core.frame import Frame
from simref.review.frame_images import FrameImages
from simref.review.rendering import BRIGHTER_COLOUR, DARKER_COLOUR, DEFECT_COLOUR, FrameRenderer, compute_crop_box

WHOLE_FRAME = (0, 0, 120, 100)


@pytest.mark.parametrize(("dtype", "gain", "channel_count"), [(np.uint8, 1, 1), (np.uint16, 16, 3), (np.uint8, 1, 5)])
def test_difference_shows_only_the_defects_and_their_sign(dtype, gain, channel_count):
    reference = np.tile(np.where(np.arange(120) % 12 < 6, 70, 140), (100, 1)).astype(np.uint8)
    pixels = reference.astype(dtype) * gain
    pixels[10:20, 10:20], pixels[60:70, 60:70] = 250 * gain, 0
    pixels, reference = (np.dstack([image] * channel_count).squeeze() for image in (pixels, reference))

    renderer = FrameRenderer(FrameImages(Frame(pixels), reference, None), WHOLE_FRAME)

    difference = renderer.render_layer("difference", WHOLE_FRAME, 2048)
    assert (tuple(difference[15, 15]), tuple(difference[65, 65])) == (BRIGHTER_COLOUR, DARKER_COLOUR)
    assert difference[80:].max() < 40
    frame, simulated = (renderer.render_layer(layer, (0, 80, 120, 20), 2048) for layer in ("frame", "reference"))
    assert np.abs(frame.astype(int) - simulated).max() <= 2


def test_one_pixel_defect_survives_downscaling_of_the_mask():
    renderer = FrameRenderer(FrameImages(Frame(np.zeros((100, 120), np.uint8)), None, None), None)

    image = renderer.render_layer("mask", WHOLE_FRAME, 12, [((55, 35, 1, 1), np.ones((1, 1), bool), DEFECT_COLOUR)])

    assert np.argwhere(image.any(axis=2)).tolist() == [[3, 5]]
    assert renderer.render_layer("reference", WHOLE_FRAME, 12) is None


def test_crop_stays_inside_the_frame():
    assert compute_crop_box((115, 0, 5, 5), (64, 120)) == (24, 0, 96, 64)
