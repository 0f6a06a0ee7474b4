import json
import shutil

import pytest

from simref import Frame, Inspector
from simref.core.frame import FileImageArea
from simref.simulator.sem import Simulator
from simref.transport import wire


@pytest.fixture
def pixels():
    pixels = Simulator("lines", 0).generate_frame(0, (256, 256)).pixels.copy()
    pixels[200:216, 100:116] = 255
    return pixels


def test_inspector_measures_defects_with_both_sides_of_the_pixel(recipe_path, pixels):
    result = Inspector(recipe_path).inspect(Frame(pixels, pixel_size_nm=2.0, pixel_aspect_ratio=2.0))
    defect = result.defects[0]
    assert (result.pixel_size_nm, result.pixel_height_nm) == (2, 4)
    assert (defect.width_nm, defect.height_nm) == (2 * defect.box[2], 4 * defect.box[3])
    assert defect.area_nm2 == 8 * defect.area_px


def test_inspector_applies_the_recipes_image_area_unless_the_frame_has_an_explicit_one(recipe_path, pixels, tmp_path):
    path = shutil.copytree(recipe_path, tmp_path / "recipe") / "recipe.json"
    recipe_area = {"box": [0, 0, 256, 192], "frame_shapes": [[256, 256]]}
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"image_area": recipe_area}))
    inspector, box = Inspector(path.parent), (0, 0, 256, 256)
    assert inspector.inspect(pixels).inspected == (0, 0, 256, 192)
    assert inspector.inspect(Frame(pixels, image_area=box)).inspected == box

    fields = {"image_area": FileImageArea(*box), "image_area_from_file": True, "pixel_aspect_ratio": 2.0}
    message = wire.encode_frame_message(pixels, source="sem", run=1, seq=0, **fields)
    frame = wire.read_frame(wire.read_header(message, 1 << 20), message[2])
    assert frame.pixel_aspect_ratio == 2
    assert inspector.inspect(frame).inspected == (0, 0, 256, 192)
