from pathlib import Path

import pytest

RELEASED_DIRECTORY = Path(__file__).resolve().parents[3] / "shared" / "released"


@pytest.fixture(scope="session", params=["0aee2e6"])
def release_directory(request):
    """The recipe, journal, frames and results that a released commit wrote."""
    directory = RELEASED_DIRECTORY / request.param
    if not directory.is_dir():
        pytest.skip(f"the files of release {request.param} are not beside the checkout")
    return directory
