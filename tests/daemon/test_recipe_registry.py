import pytest
from fake_inspector import Inspector, make_frame, make_recipe
from msgspec.structs import replace

from simref.client import Sender
from simref.core.errors import SimrefError
from simref.daemon.config import Config
from simref.daemon.recipe_registry import RecipeRegistry
from simref.journal.reader import read_journals
from simref.routing.router import Route


def test_reload_opens_only_the_recipes_whose_files_location_or_settings_changed(tmp_path):
    link = tmp_path / "link"
    link.symlink_to(make_recipe(tmp_path / "v1", "linked"))
    config = Config(recipes=(str(make_recipe(tmp_path / "m1")), str(link)))
    registry = RecipeRegistry(config, Inspector)

    def list_reopened_recipes(config):
        previous = registry.served.inspectors
        assert registry.reload_recipes(config)
        return [name for name, inspector in registry.served.inspectors.items() if inspector is not previous[name]]

    make_recipe(tmp_path / "m1")
    assert list_reopened_recipes(replace(config, routes=(Route(recipe="m1"),))) == []
    make_recipe(tmp_path / "m1", sha256="b")
    assert list_reopened_recipes(config) == ["m1"]
    link.unlink()
    link.symlink_to(make_recipe(tmp_path / "v2", "linked"))
    assert list_reopened_recipes(config) == ["linked"]
    assert list_reopened_recipes(replace(config, false_alarm_rate=0.1)) == ["m1", "linked"]


def test_reload_with_a_bad_route_changes_nothing(recipe_directory):
    config = Config(recipes=(str(recipe_directory),))
    registry = RecipeRegistry(config, Inspector)
    served = registry.served
    with pytest.raises(SimrefError, match="m2"):
        registry.reload_recipes(replace(config, routes=(Route(recipe="m2"),), false_alarm_rate=0.1))
    assert registry.served is served


def test_daemon_routes_frames_that_name_no_recipe(start_daemon, recipe_directory, tmp_path):
    routes = [{"recipe": "m1", "step": "M1*"}, {"recipe": "m2", "device": "X", "pixel_size_nm": 5}]
    daemon = start_daemon(recipes=[recipe_directory, make_recipe(tmp_path / "m2", "m2")], routes=routes)
    with Sender(daemon.frames, timeout=60) as sender:
        sender.send(make_frame(), context={"step": "M1-ADI"})
        sender.send(make_frame(), context={"device": "X"}, pixel_size_nm=5)
        sender.send(make_frame(), context={"step": "M1"}, recipe="m2")
        sender.send(make_frame(), context={"device": "X"}, pixel_size_nm=9)
        sender.send(make_frame(), context={"device": "X", "step": "M1"}, pixel_size_nm=5)
    daemon.wait_until(lambda: daemon.get_metric("simref_frames_total") == 5, "the verdicts")
    *routed, unmatched, ambiguous = (result for result, _ in read_journals([daemon.state]))

    assert [result.recipe["name"] for result in routed] == ["m1", "m2", "m2"]
    for result, expected_reason in (unmatched, "no route"), (ambiguous, "several routes"):
        assert result.verdict == "error" and all(text in result.reason for text in (expected_reason, '"m1"', '"m2"'))
