from dataclasses import replace

import cv2
import imagecodecs
import msgspec
import numpy as np
import pytest
from factories import make_inspected_frame

from simref.core.frame import Frame
from simref.reporting.thumbnails import (
    BOX_COLOUR,
    CLOSE_UP_PX,
    GUTTER_PX,
    PANEL_PX,
    Thumbnails,
    encode_mask,
    render_thumbnails,
)


def find_bright_box(image):
    return cv2.boundingRect((image > 190).astype(np.uint8))


def decode_panels(thumbnails):
    overview = imagecodecs.jpeg8_decode(thumbnails.overview).astype(int)
    width = (overview.shape[1] - 2 * GUTTER_PX) // 3
    return [overview[:, start : start + width] for start in range(0, overview.shape[1], width + GUTTER_PX)]


def test_encode_mask_writes_a_lossless_8_bit_png():
    mask = (np.random.default_rng(0).random((33, 71)) > 0.5) * np.uint8(255)
    decoded = cv2.imdecode(np.frombuffer(encode_mask(mask), np.uint8), cv2.IMREAD_UNCHANGED)
    assert decoded.dtype == np.uint8
    assert np.array_equal(decoded, mask)


def test_clean_frame_is_rendered_only_on_request():
    frame, result = make_inspected_frame()
    assert render_thumbnails(frame, result) is None
    thumbnails = render_thumbnails(frame, result, include_clean=True)
    assert thumbnails.overview
    assert not thumbnails.mask
    assert list(thumbnails.decode_close_ups()) == []


def test_close_ups_are_centred_and_ordered_after_a_msgpack_round_trip():
    thumbnails = render_thumbnails(*make_inspected_frame([(60, 60, 10, 20), (200, 100, 30, 8)]))
    first, second = msgspec.msgpack.decode(msgspec.msgpack.encode(thumbnails), type=Thumbnails).decode_close_ups()
    assert find_bright_box(first) == (43, 38, 10, 20)
    assert find_bright_box(second) == (33, 44, 30, 8)


def test_close_up_at_the_border_excludes_the_data_bar():
    frame, result = make_inspected_frame([(290, 140, 10, 10)], inspected=(0, 0, 300, 150), reference=None)
    frame.pixels[150:] = 255
    (close_up,) = render_thumbnails(frame, result).decode_close_ups()
    assert find_bright_box(close_up) == (86, 86, 10, 10)


def test_close_up_of_a_large_defect_is_downscaled():
    frame, result = make_inspected_frame([(200, 200, 200, 100)], shape=(600, 600))
    (close_up,) = render_thumbnails(frame, result).decode_close_ups()

    assert find_bright_box(close_up) == pytest.approx((16, 32, 64, 32), abs=1)


def test_atlas_is_no_larger_than_the_frame():
    boxes = [(x, y, 4, 4) for x in range(0, 512, 16) for y in range(0, 512, 16)]
    thumbnails = render_thumbnails(*make_inspected_frame(boxes, shape=(512, 512)))
    assert imagecodecs.jpeg8_decode(thumbnails.atlas).shape == (512, 512)
    assert [image.shape for image in thumbnails.decode_close_ups()] == [(CLOSE_UP_PX, CLOSE_UP_PX)] * 1024


def test_overview_marks_a_defect_smaller_than_one_pixel():
    thumbnails = render_thumbnails(*make_inspected_frame([(2400, 800, 2, 2)], shape=(3072, 3072)))
    mask_panel = decode_panels(thumbnails)[2]
    assert mask_panel.shape == (PANEL_PX, PANEL_PX, 3)
    rows, columns = np.nonzero(np.abs(mask_panel - BOX_COLOUR).sum(axis=2) < 220)
    assert (columns.mean(), rows.mean()) == pytest.approx((300, 100), abs=2)


def test_12_bit_frame_and_8_bit_reference_have_the_same_display_range():
    _, result = make_inspected_frame([(0, 0, 2, 2)])
    reference = np.tile(np.linspace(40, 200, 300).astype(np.uint8), (200, 1))
    frame, simulated, _ = decode_panels(
        render_thumbnails(Frame(reference * np.uint16(16)), replace(result, reference=reference))
    )
    assert np.ptp(frame) > 180
    assert np.abs(frame - simulated).mean() < 2


@pytest.mark.parametrize("channels", [1, 2, 3, 8])
@pytest.mark.parametrize("shape", [(32, 32), (32, 3001)])
def test_render_thumbnails_accepts_any_shape_and_channel_count(shape, channels):
    frame, result = make_inspected_frame([(5, 5, 8, 8)], shape=shape)
    pixels, reference = (np.dstack([image] * channels) for image in (frame.pixels, result.reference))
    (close_up,) = render_thumbnails(Frame(pixels), replace(result, reference=reference)).decode_close_ups()
    assert close_up[9, 9].min() > close_up[25, 25].max()
