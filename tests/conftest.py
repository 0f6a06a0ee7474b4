import os
from pathlib import Path

import pytest

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the evaluation data is not beside the checkout")
    return SHARED_DATA


def build_lines_recipe(tmp_path_factory, name, **settings):
    """Calibrate a small recipe for the simulator's lines layer.

    If SIMREF_TEST_RECIPES names a directory, the recipe is cached there between runs.
    """
    path = Path(os.environ.get("SIMREF_TEST_RECIPES") or tmp_path_factory.mktemp("recipes"), name)
    if not path.exists():
        from simref.calibration.pipeline import calibrate
        from simref.simulator.sem import Simulator

        frames = [Simulator("lines", 0).generate_frame(10_000 + index, (256, 256)).pixels for index in range(48)]
        calibrate(frames, path, steps=200, **settings)
    return path


@pytest.fixture(scope="session")
def recipe_path(tmp_path_factory):
    return build_lines_recipe(tmp_path_factory, "lines")


@pytest.fixture(scope="session")
def vae_recipe_path(tmp_path_factory):
    return build_lines_recipe(tmp_path_factory, "lines-vae", generator="vae")
