import io
import json
import os
import struct
import zlib

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from simref.core.errors import FrameError
from simref.io.discovery import find_images
from simref.io.image_files import count_pages, decode_frame, read_frame, read_frames, read_mask

GREY = np.random.default_rng(0).integers(0, 256, (48, 64), np.uint8)
RGB = np.dstack([GREY] * 3)
RGBA = np.dstack([RGB, np.full_like(GREY, 255)])
REVERSED_RAMP = np.repeat(np.arange(255, -1, -1, dtype=np.uint8), 3).reshape(256, 3)


def encode_tiff(pixels, **options):
    stream = io.BytesIO()
    tifffile.imwrite(stream, pixels, **options)
    return stream.getvalue()


def encode_with_pillow(pixels, image_format, palette=None, **options):
    image, stream = Image.fromarray(pixels), io.BytesIO()
    if palette is not None:
        image.putpalette(np.asarray(palette, np.uint8).tobytes())
    image.save(stream, image_format, **options)
    return stream.getvalue()


def write_file(directory, data, name="frame.tif"):
    path = directory / name
    path.write_bytes(data)
    return path


def write_multipage_tiff(path, *pages):
    with tifffile.TiffWriter(path) as writer:
        for pixels, options in pages:
            writer.write(pixels, metadata=None, **options)
    return path


LOSSLESS_GREY_ENCODINGS = {
    "tiff": encode_tiff(GREY),
    "lzw": encode_tiff(GREY, compression="lzw", rowsperstrip=8),
    "tiled bigtiff": encode_tiff(GREY, tile=(16, 16), compression="zlib", bigtiff=True),
    "min-is-white": encode_tiff(255 - GREY, photometric="miniswhite"),
    "palette tiff": encode_tiff(255 - GREY, colormap=REVERSED_RAMP.T.astype(np.uint16) * 257),
    "8-bit palette tiff": encode_tiff(255 - GREY, colormap=REVERSED_RAMP.T.astype(np.uint16)),
    "rgb tiff": encode_tiff(RGB),
    "planar tiff": encode_tiff(RGB.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"),
    "rgba tiff": encode_tiff(RGBA, photometric="rgb", extrasamples=["unassalpha"]),
    "png": encode_with_pillow(GREY, "png"),
    "palette png": encode_with_pillow(255 - GREY, "png", REVERSED_RAMP),
    "grey and alpha png": encode_with_pillow(RGBA[..., 2:], "png"),
    "rgba png": encode_with_pillow(RGBA, "png"),
    "bmp": encode_with_pillow(GREY, "bmp"),
    "palette bmp": encode_with_pillow(255 - GREY, "bmp", REVERSED_RAMP),
    "rgb bmp": encode_with_pillow(RGB, "bmp"),
}
JPEG = encode_with_pillow(GREY, "jpeg", quality=100)


@pytest.mark.parametrize("name", LOSSLESS_GREY_ENCODINGS)
def test_lossless_grey_encodings_decode_to_same_pixels(name, tmp_path):
    for frame in (
        decode_frame(LOSSLESS_GREY_ENCODINGS[name]),
        read_frame(write_file(tmp_path, LOSSLESS_GREY_ENCODINGS[name])),
    ):
        np.testing.assert_array_equal(frame.pixels, GREY, strict=True)


def test_decode_frame_reads_jpeg():
    assert np.abs(decode_frame(JPEG).pixels.astype(int) - GREY).max() <= 2


def test_decode_frame_preserves_low_bits_of_uint16_pixels():
    pixels_uint16 = GREY.astype(np.uint16) * 16 + 3
    colour = np.dstack([pixels_uint16] * 3)
    for data in (
        encode_tiff(pixels_uint16),
        encode_tiff(pixels_uint16, byteorder=">"),
        encode_with_pillow(pixels_uint16, "png"),
        imagecodecs.png_encode(colour),
    ):
        frame = decode_frame(bytes(data))
        np.testing.assert_array_equal(frame.pixels, pixels_uint16, strict=True)
        assert frame.bits is None


@pytest.mark.parametrize(("max_sample_value", "expected_bits"), [(4095, 12), (1023, None), (4080, None)])
def test_decode_frame_sets_bits_only_from_plausible_max_sample_value(max_sample_value, expected_bits):
    assert (
        decode_frame(encode_tiff(GREY.astype(np.uint16) * 16, extratags=[(281, "H", 1, max_sample_value)])).bits
        == expected_bits
    )


def test_decode_frame_sets_bits_of_packed_12_bit_tiff():
    pixels_uint16 = GREY.astype(np.uint16) * 16
    frame = decode_frame(encode_tiff(pixels_uint16, bitspersample=12))
    assert frame.bits == 12
    np.testing.assert_array_equal(frame.pixels, pixels_uint16)


def test_decode_frame_scales_1_bit_pixels_to_uint8():
    binary_pixels = GREY > 127
    files = [encode_with_pillow(binary_pixels, image_format) for image_format in ("png", "bmp")]
    files += [
        encode_with_pillow(binary_pixels, "tiff", compression="group4"),
        encode_tiff(~binary_pixels, photometric="miniswhite"),
    ]
    for data in files:
        np.testing.assert_array_equal(decode_frame(data).pixels, binary_pixels * np.uint8(255), strict=True)


def test_decode_frame_keeps_rgb_for_mostly_black_colour_frame():
    colour = np.zeros_like(RGB)
    colour[:4, :4] = (200, 100, 50)
    for data in encode_tiff(colour), encode_with_pillow(colour, "png"), encode_with_pillow(colour, "bmp"):
        np.testing.assert_array_equal(decode_frame(data).pixels, colour)


def test_decode_frame_returns_grey_despite_coloured_annotation():
    annotated = RGB.copy()
    annotated[5, :20] = (0, 255, 0)
    np.testing.assert_array_equal(decode_frame(encode_with_pillow(annotated, "png")).pixels[6:], GREY[6:], strict=True)


def test_decode_frame_returns_grey_despite_coloured_data_bar():
    image = np.repeat(np.random.default_rng(0).integers(60, 160, (288, 400, 1), np.uint8), 3, axis=2)
    image[256:] = (0, 0, 120)
    cv2.putText(image, "EHT = 5.00 kV  WD 3.9 mm", (8, 278), cv2.FONT_HERSHEY_SIMPLEX, 0.6, (255, 255, 0))
    np.testing.assert_array_equal(
        decode_frame(encode_with_pillow(image, "png")).pixels[:256], image[:256, :, 0], strict=True
    )


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [
        (b"", "is empty"),
        (b"lot,wafer\n", "must be a TIFF, PNG, JPEG or BMP"),
        (encode_tiff(GREY.astype(np.float32)), "float32"),
        (encode_tiff(GREY.astype(np.int16)), "int16"),
        (encode_tiff(RGBA, photometric="separated"), "SEPARATED"),
        (encode_tiff(np.stack([GREY] * 2)), "it has 2 pages"),
        (encode_with_pillow(np.dstack([RGB, GREY // 128 * 255]), "png"), "transparent"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_decode_frame_rejects_unsupported_data_with_cause(data, expected_message):
    with pytest.raises(FrameError, match=expected_message):
        decode_frame(data)


def test_decode_frame_rejects_oversized_image_from_header():
    png = bytearray(LOSSLESS_GREY_ENCODINGS["png"])
    png[16:24] = struct.pack(">II", 60_000, 60_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    jpeg = bytearray(JPEG)
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 60_000, 60_000)
    bmp = bytearray(LOSSLESS_GREY_ENCODINGS["bmp"])
    struct.pack_into("<ii", bmp, 18, 60_000, 60_000)
    stream = io.BytesIO(LOSSLESS_GREY_ENCODINGS["tiff"])
    with tifffile.TiffFile(stream) as file:
        for name in "ImageWidth", "ImageLength":
            file.pages[0].tags[name].overwrite(60_000)
    for data in png, jpeg, bmp, stream.getvalue():
        with pytest.raises(FrameError, match="over the limit"):
            decode_frame(bytes(data))


@pytest.mark.parametrize("data", [*LOSSLESS_GREY_ENCODINGS.values(), JPEG], ids=[*LOSSLESS_GREY_ENCODINGS, "jpeg"])
def test_decode_frame_rejects_truncated_file(data):
    for fraction in 0.002, 0.05, 0.5, 0.98:
        with pytest.raises(FrameError):
            decode_frame(data[: int(fraction * len(data))])


def test_decode_frame_raises_only_frame_error_on_corrupt_bytes():
    rng, rejected_count = np.random.default_rng(1), 0
    for data in [*LOSSLESS_GREY_ENCODINGS.values(), JPEG] * 12:
        corrupted = np.frombuffer(data, np.uint8).copy()
        corrupted[rng.integers(0, 200, 3)] = rng.integers(0, 256, 3)
        try:
            assert decode_frame(corrupted.tobytes()).pixels.size
        except FrameError:
            rejected_count += 1
    assert rejected_count > 50


def test_read_frame_errors_include_file_name(tmp_path):
    for path in tmp_path / "missing.png", write_file(tmp_path, JPEG[:900], "truncated.jpg"):
        with pytest.raises(FrameError, match=path.name):
            read_frame(path)


def test_read_frames_yields_pages_and_skips_thumbnails(tmp_path):
    flagged, unflagged = (GREY[::2, ::2], {"subfiletype": 1}), (GREY[::4, ::4], {})
    path = write_multipage_tiff(tmp_path / "stack.tif", flagged, (GREY, {}), unflagged, (GREY[:32, :32], {}))
    (first_id, first), (second_id, second) = read_frames(path)
    assert (count_pages(path), first_id, second_id) == (2, str(path), f"{path}#1")
    assert (first.pixels.shape, second.pixels.shape) == ((48, 64), (32, 32))
    with pytest.raises(FrameError, match="no page 2"):
        read_frame(path, 2)


def test_read_frame_reads_intact_pages_of_truncated_tiff_and_rejects_missing_page(tmp_path):
    path = write_multipage_tiff(tmp_path / "stack.tif", *[(GREY, {})] * 4)
    assert count_pages(path) == 4
    with tifffile.TiffFile(path) as file:
        truncation_offset = file.pages[2].offset
    os.truncate(path, truncation_offset)
    assert count_pages(path) == 3
    np.testing.assert_array_equal(read_frame(path, 1).pixels, GREY)
    with pytest.raises(FrameError, match="truncated"):
        read_frame(path, 2)


def test_frame_id_of_non_utf8_file_name_is_json_serialisable(tmp_path):
    write_file(tmp_path, JPEG, os.fsdecode(b"5\xb5m.jpg"))
    [(name, _)] = read_frames(*find_images([tmp_path]))
    assert json.dumps(name, ensure_ascii=False).encode().endswith(b'5\\\\xb5m.jpg"')


LABEL = np.pad(np.ones((16, 24), np.uint8), 32)
MASK_ENCODINGS = {
    "0/1": encode_with_pillow(LABEL, "png"),
    "0/255": encode_with_pillow(LABEL * 255, "png"),
    "16-bit": encode_tiff(LABEL.astype(np.uint16)),
    "1-bit": encode_with_pillow(LABEL > 0, "png"),
    "palette": encode_with_pillow(LABEL, "png", [(0, 0, 0), (128, 0, 0)]),
    "palette without black": encode_with_pillow(LABEL, "png", [(68, 1, 84), (253, 231, 37)]),
    "palette with black second": encode_with_pillow(1 - LABEL, "png", [(255, 255, 255), (0, 0, 0)]),
    "rgb": encode_with_pillow(np.dstack([0 * LABEL, 0 * LABEL, LABEL]), "png"),
    "opaque rgba": encode_with_pillow(np.dstack([LABEL * 255] * 3 + [LABEL * 0 + 255]), "png"),
    "black on transparent": encode_with_pillow(np.dstack([LABEL * 0] * 3 + [LABEL * 128]), "png"),
    "imagej tiff": encode_tiff(LABEL * 255, photometric="miniswhite", description="ImageJ=1.54f", metadata=None),
    "imagej png": encode_with_pillow(LABEL * 255, "png", REVERSED_RAMP),
    "imagej bmp": encode_with_pillow(LABEL * 255, "bmp", REVERSED_RAMP),
    "white on black in a reversed palette": encode_with_pillow(255 - LABEL * 255, "png", REVERSED_RAMP),
    "min-is-white bool": encode_tiff(LABEL > 0, photometric="miniswhite"),
    "white on black in min-is-white": encode_tiff(LABEL == 0, photometric="miniswhite"),
    "jpeg": encode_with_pillow(LABEL * 255, "jpeg"),
}


@pytest.mark.parametrize("name", MASK_ENCODINGS)
def test_read_mask_returns_same_mask_for_every_encoding(name, tmp_path):
    np.testing.assert_array_equal(read_mask(write_file(tmp_path, MASK_ENCODINGS[name])), LABEL > 0, strict=True)


def test_read_mask_rejects_mask_without_background(tmp_path):
    with pytest.raises(FrameError, match="background"):
        read_mask(write_file(tmp_path, encode_with_pillow(LABEL + 100, "png")))


@pytest.mark.parametrize("name", ["imagej tiff", "imagej png"])
def test_read_mask_keeps_imagej_mask_of_large_defect_or_of_none(tmp_path, name):
    for row_count in 0, 32:
        stored = np.zeros((48, 64), np.uint8)
        stored[:row_count] = 255
        data = (
            encode_with_pillow(stored, "png", REVERSED_RAMP)
            if name == "imagej png"
            else encode_tiff(stored, photometric="miniswhite", description="ImageJ=1.54f", metadata=None)
        )
        np.testing.assert_array_equal(read_mask(write_file(tmp_path, data, f"{row_count}.tif")), stored > 0)


@pytest.mark.parametrize("options", [{"imagej": True}, {"imagej": True, "byteorder": ">"}, {}])
def test_read_frames_reads_stack_with_one_directory_up_to_its_truncation(tmp_path, options):
    stack, path = np.random.default_rng(0).integers(0, 65536, (5, 48, 64), np.uint16), tmp_path / "stack.tif"
    tifffile.imwrite(path, stack, truncate=True, **options)
    np.testing.assert_array_equal([frame.pixels for _, frame in read_frames(path)], stack, strict=True)

    os.truncate(path, path.stat().st_size - stack[0].nbytes - 1)
    assert count_pages(path) == 4
    np.testing.assert_array_equal(read_frame(path, 2).pixels, stack[2])
    with pytest.raises(FrameError, match="truncated"):
        read_frame(path, 3)


def acquire_lines(seed):
    pattern = np.where(np.arange(192) % 24 < 12, 60, 160)
    return np.random.default_rng(seed).normal(pattern, 6, (160, 192)).round().astype(np.uint8)


def annotate_image(image):
    annotated = image.copy()
    cv2.putText(annotated, "250 nm", (100, 150), (255, 255, 255), cv2.FontFace("sans"), 20, 600)
    return annotated


RAW = acquire_lines(0)
ANNOTATED_COPIES = {
    "rgb of 16-bit": (annotate_image(np.dstack([RAW] * 3)), RAW.astype(np.uint16) * 257),
    "gamma of 12-bit": (annotate_image((255 * (RAW / 255) ** 0.7).astype(np.uint8)), RAW.astype(np.uint16) * 16),
    "appended bar": (np.pad(RAW, ((0, 30), (0, 0))), RAW),
    "same format": (annotate_image(RAW), RAW),
}


@pytest.mark.parametrize("name", ANNOTATED_COPIES)
@pytest.mark.parametrize("order", [1, -1], ids=["copy first", "raw first"])
def test_read_frames_skips_annotated_copy_of_raw_page(tmp_path, name, order):
    path = write_multipage_tiff(tmp_path / "pages.tif", *[(page, {}) for page in ANNOTATED_COPIES[name][::order]])
    [(frame_id, frame)] = read_frames(path)
    assert frame_id == str(path)
    np.testing.assert_array_equal(frame.pixels, ANNOTATED_COPIES[name][1], strict=True)


@pytest.mark.parametrize(
    "first_page",
    [np.dstack([acquire_lines(1)] * 3), cv2.circle(RAW.copy(), (50, 50), 9, 255, -1), RAW],
    ids=["another acquisition", "same noise with a defect", "identical"],
)
def test_count_pages_keeps_page_that_is_not_an_annotated_copy(tmp_path, first_page):
    assert count_pages(write_multipage_tiff(tmp_path / "pages.tif", (first_page, {}), (RAW, {}))) == 2


def test_decode_frame_excludes_coloured_caption():
    image = np.dstack([np.tile(RAW, (2, 3))] * 3)
    cv2.putText(image, "5.0kV 8.1mm x20.0k SE(U)", (8, 310), (0, 255, 0), cv2.FontFace("sans"), 22, 600)
    frame = decode_frame(encode_with_pillow(image, "png"))
    assert frame.pixels.ndim == 2
    assert 288 <= frame.image_area[3] <= 293
