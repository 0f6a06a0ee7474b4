import io

import numpy as np
import pytest
import tifffile
from PIL import Image

from simref.core.frame import Frame
from simref.io.databar import find_image_area
from simref.io.image_files import decode_frame, read_frame

PIXELS = np.zeros((110, 128), np.uint8)
PHENOM_XML = '<FeiImage><databarHeight>10</databarHeight><pixelWidth unit="um">0.016</pixelWidth></FeiImage>'


def build_tag_options(tag_code, text):
    data = text if isinstance(text, bytes) else text.encode("latin-1")
    return {"extratags": [(tag_code, "B" if isinstance(text, bytes) else "s", len(data), data, True)]}


def build_fei_options(pixel_size_m="2.5e-009", width=128, row_count=100):
    return build_tag_options(
        34682, f"[Scan]\r\nPixelWidth={pixel_size_m}\r\n[Image]\r\nResolutionX={width}\r\nResolutionY={row_count}\r\n"
    )


ZEISS_TAG_TEXT = "0\r\nAP_PIXEL_SIZE\r\nPixel Size = 500.0 pm\r\n"
TESCAN_HEADER = b"\xff\xd9\x00\x02ImageStripSize=20\r\nPixelSizeX=2.0000e-9\r\nPixelSizeY=4.0000e-9\r\n\x00\x00"
TAG_CASES = {
    "fei": (build_fei_options(), 2.5, (0, 0, 128, 100)),
    "fei without a bar": (build_fei_options(row_count=110), 2.5, (0, 0, 128, 110)),
    "fei with empty fields": (build_fei_options(pixel_size_m="", row_count=""), None, None),
    "fei resized after acquisition": (build_fei_options(width=256, row_count=200), None, None),
    "zeiss": (
        build_tag_options(34118, ZEISS_TAG_TEXT + "AP_IMAGE_PIXEL_SIZE\r\nImage Pixel Size = 0.003 µm\r\n"),
        3.0,
        None,
    ),
    "zeiss for a width of 1024": (build_tag_options(34118, ZEISS_TAG_TEXT), 4.0, None),
    "phenom": (build_tag_options(34683, PHENOM_XML), 16.0, (0, 0, 128, 100)),
    "hitachi": (build_tag_options(40092, "SampleName=\r\nPixelSize=0.827\r\n".encode("utf-16-le")), 0.827, None),
    "imagej": ({"imagej": True, "resolution": (200, 200), "metadata": {"unit": "um"}}, 5.0, None),
    **{
        f"imagej in {unit}": ({"imagej": True, "resolution": (200, 200), "metadata": {"unit": unit}}, size_nm, None)
        for unit, size_nm in [("microns", 5.0), ("\\u00B5m", 5.0), ("Micrometres", 5.0), ("nm", 0.005), ("pixel", None)]
    },
    "ome": ({"ome": True, "metadata": {"PhysicalSizeX": 5.0, "PhysicalSizeXUnit": "nm"}}, 5.0, None),
    "ome in its default unit": ({"ome": True, "metadata": {"PhysicalSizeX": 0.005}}, 5.0, None),
    "tescan": (build_tag_options(50431, TESCAN_HEADER), 2.0, (0, 0, 128, 90)),
    "dots per inch": ({"resolution": (300, 300), "resolutionunit": "inch"}, None, None),
}


@pytest.mark.parametrize("name", TAG_CASES)
def test_decode_frame_reads_pixel_size_and_image_area_from_tags(name):
    options, expected_size_nm, expected_area = TAG_CASES[name]
    stream = io.BytesIO()
    tifffile.imwrite(stream, PIXELS, **options)
    frame = decode_frame(stream.getvalue())
    assert (frame.pixel_size_nm, frame.image_area) == (expected_size_nm, expected_area)


def test_read_frame_uses_first_page_tags_for_later_pages(tmp_path):
    tifffile.imwrite(tmp_path / "stack.tif", np.stack([PIXELS] * 2), **build_fei_options())
    assert read_frame(tmp_path / "stack.tif", 1).pixel_size_nm == 2.5


def test_decode_frame_reads_phenom_metadata_from_jpeg_segment():
    stream = io.BytesIO()
    Image.fromarray(PIXELS).save(stream, "jpeg", comment=PHENOM_XML)
    frame = decode_frame(stream.getvalue())
    assert (frame.pixel_size_nm, frame.image_area) == (16.0, (0, 0, 128, 100))


@pytest.mark.parametrize(
    ("name", "row_count", "expected_size_nm"),
    [
        ("zeiss_holes_clean.tif", 699, 0.9009),
        ("zeiss_holes_missing.tif", 699, 0.9009),
        ("zeiss_colour_palette.tif", 350, 11.65),
        ("lines_untagged_bar.tif", 896, 0.827009),
        ("phenom_bar.jpg", 2048, 15.9673),
        ("fei_16bit.tif", 442, 3372.4),
        ("fei_no_bar.tif", 1024, 385.417),
    ],
)
def test_real_vendor_files_are_grey_and_exclude_bar_with_or_without_metadata(
    shared_data, name, row_count, expected_size_nm
):
    frame = read_frame(shared_data / "vendor" / name)
    _, width = frame.pixels.shape
    assert frame.pixel_size_nm == pytest.approx(expected_size_nm)
    assert find_image_area(frame) == find_image_area(Frame(frame.pixels)) == (0, 0, width, row_count)


@pytest.mark.parametrize(
    "options",
    [
        build_tag_options(34682, "[Scan]\r\nPixelWidth=2e-009\r\nPixelHeight=4e-009\r\n"),
        build_tag_options(34683, '<pixelHeight unit="nm">4</pixelHeight><pixelWidth unit="nm">2</pixelWidth>'),
        build_tag_options(50431, TESCAN_HEADER),
        {"imagej": True, "resolution": (500, 250), "metadata": {"unit": "um"}},
        {"ome": True, "metadata": {"PhysicalSizeX": 0.002, "PhysicalSizeY": 4, "PhysicalSizeYUnit": "nm"}},
    ],
    ids=["fei", "phenom", "tescan", "imagej", "ome"],
)
def test_read_frame_reads_both_sides_of_non_square_pixels(tmp_path, options):
    tifffile.imwrite(tmp_path / "frame.tif", PIXELS, **options)
    frame = read_frame(tmp_path / "frame.tif")
    assert (frame.pixel_size_nm, frame.pixel_height_nm) == (2.0, 4.0)


def test_read_frame_uses_pixel_size_of_each_ome_image(tmp_path):
    with tifffile.TiffWriter(tmp_path / "sites.tif", ome=True) as writer:
        for size_um in 0.002, 0.008:
            writer.write(PIXELS, metadata={"PhysicalSizeX": size_um})
    assert [read_frame(tmp_path / "sites.tif", page).pixel_size_nm for page in (0, 1)] == [2.0, 8.0]


def test_read_frame_does_not_crop_first_page_bar_from_page_without_it(tmp_path):
    with tifffile.TiffWriter(tmp_path / "pages.tif") as writer:
        writer.write(PIXELS, **build_tag_options(50431, TESCAN_HEADER))
        writer.write(PIXELS[:90])
    assert read_frame(tmp_path / "pages.tif", 1).image_area == (0, 0, 128, 90)
