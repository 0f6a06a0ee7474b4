import numpy as np
import pytest
import tifffile
from PIL import Image

from simref.io.image_files import read_frame

PIXELS = np.zeros((110, 128), np.uint8)
HITACHI = "[SemImageFile]\r\nImageName=frame.tif\r\nDataSize=128x110\r\nPixelSize=4.96\r\n"
JEOL = "$CM_FORMAT JEOL/EO\r\n$CM_FULL_SIZE 128 96\r\n$$SM_MICRON_BAR 80\r\n$$SM_MICRON_MARKER 1µm\r\n"
TESCAN = "[MAIN]\r\nImageStripSize=20\r\nPixelSizeX=2.5e-9\r\nPixelSizeY=2.5e-9\r\n"
SIDECAR_CASES = {
    "hitachi": ("frame.txt", HITACHI.encode(), 4.96, None),
    "hitachi in utf-16": ("frame.TXT", HITACHI.encode("utf-16"), 4.96, None),
    "hitachi with a decimal comma": ("frame.txt", HITACHI.replace("4.96", "4,96").encode(), 4.96, None),
    "hitachi for another size": ("frame.txt", HITACHI.replace("128x110", "256x220").encode(), None, None),
    "jeol": ("frame.txt", JEOL.encode(), 12.5, (0, 0, 128, 96)),
    "jeol in latin-1": ("frame.txt", JEOL.encode("latin-1"), 12.5, (0, 0, 128, 96)),
    "jeol without added rows": ("frame.txt", JEOL.replace("96", "110").replace("1µm", "100nm").encode(), 1.25, None),
    "jeol for another size": ("frame.txt", JEOL.replace("128 96", "256 96").encode(), None, None),
    "tescan": ("frame-png.hdr", TESCAN.encode(), 2.5, (0, 0, 128, 90)),
    "unrelated notes": ("frame.txt", b"PixelSize=7\n\xff", None, None),
}


@pytest.mark.parametrize("name", SIDECAR_CASES)
def test_read_frame_reads_pixel_size_and_image_area_from_sidecar(tmp_path, name):
    file_name, content, expected_size_nm, expected_area = SIDECAR_CASES[name]
    Image.fromarray(PIXELS).save(tmp_path / "frame.png")
    (tmp_path / file_name).write_bytes(content)
    frame = read_frame(tmp_path / "frame.png")
    assert (frame.pixel_size_nm, frame.image_area) == (expected_size_nm, expected_area)


def test_read_frame_prefers_tags_to_sidecar(tmp_path):
    tifffile.imwrite(tmp_path / "frame.tif", PIXELS, imagej=True, resolution=(200, 200), metadata={"unit": "um"})
    (tmp_path / "frame.txt").write_bytes(JEOL.encode())
    frame = read_frame(tmp_path / "frame.tif")
    assert (frame.pixel_size_nm, frame.image_area) == (5.0, (0, 0, 128, 96))
