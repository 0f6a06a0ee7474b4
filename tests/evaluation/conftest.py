import cv2
import numpy as np
import pytest

from simref.simulator.sem import Simulator

SHAPE = (128, 128)


@pytest.fixture
def dataset(tmp_path):
    """Six frames: two clean, two with a labelled blot, one false alarm (a blot labelled clean) and one miss."""
    simulator, mask = Simulator("lines", 0), np.zeros(SHAPE, np.uint8)
    mask[50:74, 50:74] = 255
    for index, (name, has_blot, label) in enumerate(
        [
            ("good/0", False, None),
            ("good/1", False, None),
            ("good/alarm", True, None),
            ("blot/0", True, "blot/0_mask"),
            ("<b>lot/0", True, "<b>lot/0"),
            ("blot/miss", False, "blot/miss_mask"),
        ]
    ):
        pixels = simulator.generate_frame(index, SHAPE).pixels
        images = {f"test/{name}": np.maximum(pixels, mask) if has_blot else pixels}
        for path, image in (images | ({f"ground_truth/{label}": mask} if label else {})).items():
            (tmp_path / "set" / path).parent.mkdir(parents=True, exist_ok=True)
            cv2.imwrite(f"{tmp_path}/set/{path}.png", image)
    return tmp_path / "set"
