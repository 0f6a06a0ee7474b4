import csv
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from click.testing import CliRunner
from factories import read_results
from klarf_factory import Row, format_flat_klarf, format_nested_klarf
from klarf_reader.klarf import Klarf

from simref.cli import main
from simref.offline import tasks
from simref.simulator.sem import Simulator

ROWS = [
    Row(11, "a.tif", (1,), die_x=1),
    Row(12, "a.tif", (2, 3), die_x=2),
    Row(13, die_x=3),
    Row(14, "absent.tif", (1,), die_x=4),
    Row(15, "a.tif", (1, 4), die_x=5),
]
ROUTES = """
recipes = ["recipes/m1", "recipes/m2"]
false_alarm_rate = 0.0001
state = "only the daemon reads this"

[class_numbers]
defect = 40

[[routes]]
recipe = "m1"
step = "M1"

[[routes]]
recipe = "m2"
device = "D*"
step = ["M2", "M3"]

[[routes]]
recipe = "m1"
step = "M3"
"""


@pytest.fixture(autouse=True)
def lot_directory(tmp_path, monkeypatch):
    """The pages of a.tif are clean, clean, defective and blank."""
    monkeypatch.chdir(tmp_path)
    pages = [Simulator("lines", 0).generate_frame(index, (128, 128)).pixels for index in (0, 2, 1)]
    pages[2][52:76, 52:76] = 255
    Path("lot").mkdir()
    tifffile.imwrite("lot/a.tif", np.stack([*pages, 0 * pages[0]]), photometric="minisblack")
    Path("lot/scan.001").write_text(format_flat_klarf({"W1": ROWS}, separator="\n"))


@pytest.fixture
def routing_path(recipe_path):
    Path("etc/recipes").mkdir(parents=True)
    for name in "m1", "m2":
        Path("etc/recipes", name).symlink_to(recipe_path)
    Path("etc/simref.toml").write_text(ROUTES)
    return "etc/simref.toml"


def run_inspect(*arguments, expected_status):
    invocation = CliRunner().invoke(main, ["inspect", *map(str, arguments), "--out", "out"], catch_exceptions=False)
    assert invocation.exit_code == expected_status, invocation.output
    return invocation.output


def read_class_numbers(path):
    return {defect.id: defect.class_number for defect in Klarf.load_from_file(Path(path)).wafers[0].defects}


def test_inspect_classifies_each_candidate_and_resumes_with_selected_images(recipe_path, monkeypatch, caplog):
    arguments = recipe_path, "lot/scan.001", "--klarf=done/scan.klarf", "--false-alarm-rate=0.0001"
    output = run_inspect(*arguments, "--pixel-size-nm=10", expected_status=1)
    assert "5 candidates: 3 Not inspected, 1 Not visible, 1 Defect" in output
    assert read_class_numbers("done/scan.klarf") == {11: 253, 12: 252, 13: 255, 14: 255, 15: 255}
    assert Path("done/a.tif").read_bytes() == Path("lot/a.tif").read_bytes()
    assert "1 candidate(s) have no image" in caplog.text
    assert "3 of 5 candidates were not inspected" in Path("out/report.html").read_text(encoding="utf-8")
    with Path("out/defects.csv").open(encoding="utf-8-sig") as file:
        rows = {(row["frame_id"], row["wafer"], row["die_x"], row["klarf_defect_id"]) for row in csv.DictReader(file)}
    assert rows == {("lot/a.tif#2", "W1", "2", "12")}

    monkeypatch.setattr(tasks, "read_frame", None)  # every result must come from the checkpoint
    flags = "--pixel-size-nm=10", "--candidate-image=1", "--class-number=Not visible=1", "--class-number=brigde=2"
    run_inspect(*arguments, *flags, expected_status=1)
    assert read_class_numbers("done/scan.klarf") == {11: 1, 12: 1, 13: 255, 14: 255, 15: 1}
    assert "the class number of 'brigde' is unused" in caplog.text


def test_complete_review_of_version_1_8_is_routed_by_its_header(routing_path):
    Path("lot/scan.001").write_text(format_nested_klarf({"W1": ROWS[:2]}).replace('"M1"', '"M2"'))
    run_inspect(routing_path, "lot/scan.001", "--klarf=lot/done.klarf", expected_status=0)
    assert {
        (result["recipe"]["name"], result["settings"]["false_alarm_rate"]) for result in read_results(Path("out"))
    } == {("m2", 0.0001)}
    assert '"a.tif" "TIFF" 3 "Top"} 40 0.1250 ;' in Path("lot/done.klarf").read_text()
    assert not Path("out/checkpoint.sqlite").exists()


def test_inspect_routes_each_frame_and_lists_the_candidates_otherwise(routing_path):
    for step in "M1", "M2", "M3", "M4":
        cv2.imwrite(f"lot/{step}.png", tifffile.imread("lot/a.tif", key=0))
    Path("lot/a.tif").unlink()
    Path("steps.csv").write_text("file,Step ID\n" + "".join(f"M{n}.png,M{n}\n" for n in range(1, 5)))
    run_inspect(routing_path, "lot", "--manifest=steps.csv", "--context=device=D1", expected_status=1)
    first, second, ambiguous, unmatched = read_results(Path("out"))
    assert (first["recipe"]["name"], second["recipe"]["name"]) == ("m1", "m2")
    assert (ambiguous["verdict"], unmatched["verdict"]) == ("error", "error")
    assert "several routes match" in ambiguous["reason"] and '"m2" for device' in unmatched["reason"]

    Path("steps.csv").write_text("file,step\n" + "".join(f"M{n}.png,M2\n" for n in range(1, 5)))
    run_inspect(routing_path, "lot", "--manifest=steps.csv", "--context=device=D1", expected_status=0)
    assert [result["recipe"]["name"] for result in read_results(Path("out"))] == ["m2"] * 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("lot/scan.001", "lot/a.tif"), "must be the only PATH"),
        (("lot/scan.001", "--klarf=lot/scan.001"), "would replace the input"),
        (("lot/scan.001", "--klarf=lot/a.tif"), "would replace lot/a.tif"),
        (("lot/scan.001", "--klarf=done/a.tif"), "the name of one of its images"),
        (("lot/cut.klarf",), "KLARF lot/cut.klarf: line 3"),
        (("lot", "--candidate-image=1"), "needs a KLARF"),
        (("lot", "--klarf-version=1.8"), "need --klarf"),
        (("lot", "--klarf=a", "--class-number=bridge"), "is not NAME=NUMBER"),
    ],
)
def test_usage_error_writes_no_output(recipe_path, arguments, message):
    Path("lot/cut.klarf").write_bytes(Path("lot/scan.001").read_bytes()[:80])
    assert message in run_inspect(recipe_path, *arguments, expected_status=2)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("recipes = [", "neither a recipe directory nor"),
        (ROUTES.replace("device =", "devise ="), "unknown field `devise`"),
        (ROUTES[: ROUTES.index("[[")], "2 recipes, but no [[routes]]"),
        (ROUTES.replace(', "recipes/m2"', ""), 'a route has recipe = "m2"'),
    ],
    ids=["syntax", "key", "no routes", "unknown recipe"],
)
def test_invalid_routing_file_is_refused(routing_path, text, message):
    Path(routing_path).write_text(text)
    assert message in run_inspect(routing_path, "lot", expected_status=2)
    assert not Path("out").exists()
