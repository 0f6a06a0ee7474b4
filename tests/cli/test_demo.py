import shlex
import shutil

import pytest
from click.testing import CliRunner
from factories import read_results

from simref.cli import demo, main
from simref.simulator.sem import LAYERS


@pytest.fixture
def run_demo(recipe_path, tmp_path, monkeypatch):
    """Run the demo with calibration replaced by a copy of the suite's recipe, of the same layer and step count."""

    def copy_recipe(_clean, output_directory, **_settings):
        shutil.copytree(recipe_path, output_directory)

    monkeypatch.setattr("simref.calibration.pipeline.calibrate", copy_recipe)
    monkeypatch.setattr(demo, "CALIBRATION_FRAME_COUNT", 1)
    monkeypatch.setattr(demo, "EXAMPLE_COUNT_PER_CLASS", 1)
    return lambda *arguments: CliRunner().invoke(main, ["demo", "--out", str(tmp_path), *arguments])


def test_demo_classifies_a_wafer_with_a_repeater_and_prints_the_review_command(run_demo, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "EXAMPLE_COUNT_PER_CLASS", 5)
    invocation = run_demo("--frames", "26")
    assert invocation.exit_code == 0, invocation.output

    # These files are exported from the daemon's journal, independently of the printed summary.
    results = read_results(tmp_path)
    defective = [result for result in results if result["context"]["truth"] != "clean"]
    assert [result for result in results if result["verdict"] == "defective"] == defective
    correct_count = sum(result["defects"][0]["class"] == result["context"]["truth"] for result in defective)
    count = len(defective)
    assert f"Caught {count} of {count} defective frames, and passed {26 - count} of {26 - count}" in invocation.stdout
    assert f"Gave {correct_count} of those" in invocation.stdout and correct_count >= 6
    assert "Repeater in" in (tmp_path / "report.html").read_text(encoding="utf-8")
    program, *arguments = shlex.split(invocation.stdout.splitlines()[-1])
    assert shutil.which(program) and arguments == ["review", str(tmp_path / "state")]


def test_demo_replaces_the_output_of_an_earlier_run(run_demo, tmp_path):
    for frame_count in 4, 2:
        assert run_demo("--frames", str(frame_count)).exit_code == 0
        assert len(read_results(tmp_path)) == frame_count


def test_demo_reports_why_the_daemon_failed_to_start(run_demo, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    invocation = run_demo("--frames", "2", "--backend", "tensorrt")
    assert invocation.exit_code == 2
    assert "needs an NVIDIA GPU" in invocation.output


def test_demo_rejects_a_directory_that_it_did_not_write(run_demo, tmp_path):
    (tmp_path / "recipe").mkdir()
    assert run_demo().exit_code == 2
    assert [path.name for path in tmp_path.iterdir()] == ["recipe"]


def test_layer_option_lists_every_simulator_layer():
    assert tuple(demo.LAYERS.choices) == LAYERS
