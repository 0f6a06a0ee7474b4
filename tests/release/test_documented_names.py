"""Every Python name that released or current docs show can be imported."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
# The parameters are those that the released docs pass, by position or by keyword.
RELEASED_NAMES = {
    "simref.Frame": ["pixels", "bits", "pixel_size_nm", "image_area", "care", "reference"],
    "simref.Inspector": ["recipe_path"],
    "simref.Inspector.inspect": ["self", "frame"],
    "simref.Inspector.inspect_batch": ["self", "frames"],
    "simref.SimrefError": [],
    "simref.calibration.pipeline.calibrate": ["clean", "output"],
    "simref.calibration.pretrain.main": [],
    "simref.calibration.update.update": ["recipe", "output", "clean", "labels"],
    "simref.client.Keys.load": ["secret_file", "server_file"],
    "simref.client.Sender": ["endpoint", "source", "keys"],
    "simref.client.Sender.send": ["self", "image", "frame_id", "context"],
    "simref.client.Subscriber": ["endpoint"],
    "simref.client.Subscriber.receive": ["self", "timeout"],
    "simref.client.Subscriber.wait_connected": ["self"],
}


def find_documented_names():
    pages = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/*.md")]
    text = "\n".join(page.read_text() for page in pages)
    names = set(re.findall(r"(?<![\w/.-])simref(?:\.\w+)+", text))
    for module, members in re.findall(r"^from (simref\S*) import (.+)$", text, re.MULTILINE):
        names.update(f"{module}.{member}" for member in members.split(", "))
    return sorted(name for name in names if not name.endswith((".toml", ".yml", ".sysusers", ".conf")))


@pytest.mark.parametrize(("name", "parameters"), RELEASED_NAMES.items())
def test_released_name_resolves_and_keeps_its_parameters(name, parameters):
    member = pkgutil.resolve_name(name)
    assert callable(member)
    if parameters:
        assert [key for key in inspect.signature(member).parameters if key in parameters] == parameters


def test_names_in_the_current_docs_resolve():
    names = find_documented_names()
    assert "simref.client.Sender" in names
    for name in names:
        pkgutil.resolve_name(name)
