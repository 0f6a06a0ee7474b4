import tomllib

import msgspec
import pytest

from simref.core.errors import FrameError, SimrefError
from simref.routing.router import Route, Router

PIXEL_SIZES_NM = {"m1": 4.0, "m1-fine": 1.0, "via": None, "spare": None}
ROUTES = """
[[routes]]
recipe = "m1"
device = "A*"
step = ["M1", "M1[ADI]"]

[[routes]]
recipe = "m1-fine"
step = "M1"
pixel_size_nm = 1.0

[[routes]]
recipe = "via"
step = 4200

[[routes]]
recipe = "via"
device = "A7"
step = ["M1", 4200]
"""


@pytest.fixture
def router():
    return Router(msgspec.convert(tomllib.loads(ROUTES)["routes"], list[Route]), PIXEL_SIZES_NM)


@pytest.mark.parametrize(
    ("context", "pixel_size_nm", "expected"),
    [
        ({"device": "A1", "step": "M1"}, 4.05, "m1"),
        ({"device": "A1", "step": "M1"}, 0.99, "m1-fine"),
        ({"device": "A1", "step": "M1"}, None, "m1"),
        ({"Device ID": "A1", "step_id": "M1[ADI]"}, 4.0, "m1"),
        ({"step": 4200}, 9.0, "via"),
        ({"device": "A7", "step": "4200"}, None, "via"),  # by both of its routes
    ],
)
def test_select_recipe_matches_device_step_and_pixel_size(router, context, pixel_size_nm, expected):
    assert router.select_recipe(context, pixel_size_nm) == expected


@pytest.mark.parametrize(
    ("context", "pixel_size_nm"),
    [({"device": "A1", "step": "M1"}, 4.2), ({"step": "M1"}, 4.0), ({"device": "a1", "step": "M1"}, 4.0), (None, None)],
)
def test_select_recipe_lists_every_route_if_none_matches(router, context, pixel_size_nm):
    with pytest.raises(FrameError, match=r"""no route matches.*"m1" for device 'A\*'.*"m1-fine".*"via" for step"""):
        router.select_recipe(context, pixel_size_nm)


def test_select_recipe_lists_only_the_matches_if_two_recipes_match(router):
    with pytest.raises(FrameError, match=r"""several routes.*device 'A7', step 'M1'.*"m1".*"via" """) as raised:
        router.select_recipe({"device": "A7", "step": "M1"}, 4.0)
    assert "m1-fine" not in str(raised.value)


def test_select_recipe_needs_no_route_only_for_a_single_recipe():
    assert Router([], {"m1": 4.0}).select_recipe(None, 9.0) == "m1"
    with pytest.raises(FrameError, match="one of: m1, m1-fine, via, spare"):
        Router([], PIXEL_SIZES_NM).select_recipe({"step": "M1"}, 4.0)


def test_router_refuses_a_route_to_an_unknown_recipe():
    with pytest.raises(SimrefError, match=r'recipe = "m2".*m1, m1-fine'):
        Router([Route(recipe="m2")], PIXEL_SIZES_NM)
