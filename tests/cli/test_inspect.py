import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from click.testing import CliRunner
from distributed import Client, LocalCluster, SchedulerPlugin, WorkerPlugin
from factories import WAFER_CONTEXT, read_file_contents, read_results
from klarf_reader.klarf import Klarf

from simref import Inspector
from simref.cli import main
from simref.core.errors import DeviceError
from simref.offline import executors, tasks
from simref.offline.checkpoint import Checkpoint
from simref.simulator.sem import Simulator

# At this rate, the small test recipe raises no false alarm.
LOW_FALSE_ALARM_RATE = ("--false-alarm-rate", "0.0001")
LOOPBACK_ADDRESSES = {
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
    "worker_dashboard_address": "127.0.0.1:0",
}
CONTEXT_FLAGS = [f"--context={key}={value}" for key, value in WAFER_CONTEXT.items()]


def generate_pixels(index, defective=False):
    image = Simulator("lines", 0).generate_frame(index, (128, 128)).pixels
    if defective:
        image[30:54, 70:94] = 255
    return image


def read_verdicts():
    return [result["verdict"] for result in read_results(Path("out"))]


def read_results_without_timing(output_directory):
    return [result | {"time": None, "latency_ms": None} for result in read_results(Path(output_directory))]


@pytest.fixture(autouse=True)
def frame_directory(recipe_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("frames").mkdir()
    cv2.imwrite("frames/a.png", generate_pixels(0))
    cv2.imwrite("frames/b.png", generate_pixels(1, defective=True))


@pytest.fixture
def run_inspect(recipe_path):
    def run_command(*flags, expected_status=0, path="frames", output_directory="out", recipe=recipe_path):
        arguments = ["inspect", str(recipe), path, "--out", output_directory, *LOW_FALSE_ALARM_RATE, *flags]
        invocation = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert invocation.exit_code == expected_status, invocation.output
        return invocation.output

    return run_command


@pytest.fixture
def decoded_files(monkeypatch):
    """The set of the names of the files that were decoded."""
    names, read_frame = set(), tasks.read_frame
    monkeypatch.setattr(tasks, "read_frame", lambda path, page: names.add(path.name) or read_frame(path, page))
    return names


def test_inspect_results_match_the_python_api(run_inspect, recipe_path):
    output = run_inspect("--pixel-size-nm", "2")
    assert "1 clean, 1 defective" in output
    assert "inspecting" not in output and "\r" not in output  # the output is not a terminal, so it has no progress bar
    clean, defective = read_results(Path("out"))
    expected = Inspector(recipe_path, false_alarm_rate=0.0001).inspect(generate_pixels(1, defective=True))
    assert (clean["frame_id"], clean["mask"], defective["frame_id"]) == ("frames/a.png", None, "frames/b.png")
    assert (defective["score"], defective["detectors"]) == (expected.score, expected.detectors)
    assert np.array_equal(cv2.imread(f"out/{defective['mask']}", 0), expected.mask)
    assert defective["defects"][0]["width_nm"] == 2 * expected.defects[0].box[2]
    assert Path("out/report.html").read_text(encoding="utf-8").count('alt="Frame, reference and mask"') == 2
    assert not Path("out/checkpoint.sqlite").exists()
    assert "reference_image" not in clean
    assert cv2.absdiff(cv2.imread(f"out/{defective['reference_image']}", 0), expected.reference).mean() < 3


def test_inspect_gives_invalid_files_a_verdict_and_continues(run_inspect, caplog):
    Path(os.fsdecode(b"frames/0 \xff.png")).write_bytes(b"not an image")
    tifffile.imwrite(
        "frames/stack.tif", np.stack([generate_pixels(2), 0 * generate_pixels(2)]), photometric="minisblack"
    )
    run_inspect(expected_status=1)
    assert "the output is incomplete" in caplog.text
    assert {result["frame_id"]: result["verdict"] for result in read_results(Path("out"))} == {
        "frames/0 \\xff.png": "error",
        "frames/a.png": "clean",
        "frames/b.png": "defective",
        "frames/stack.tif": "clean",
        "frames/stack.tif#1": "uninspectable",
    }


@pytest.mark.parametrize(
    ("flags", "verdict"),
    [
        (("--ignore", "40,0,88,90"), "clean"),
        (("--care", "0,0,32,128"), "clean"),
        (("--care", "0,0,32,128", "--care", "64,0,64,64"), "defective"),
        (("--min-defect-px", "120"), "clean"),
    ],
)
def test_care_areas_and_min_defect_px_filter_defects(run_inspect, flags, verdict):
    run_inspect(*flags, path="frames/b.png")
    assert read_verdicts() == [verdict]


def test_bits_option_sets_the_full_scale(run_inspect):
    run_inspect(path="frames/b.png", output_directory="8")
    cv2.imwrite("frames/b.png", generate_pixels(1, defective=True) * np.uint16(8))
    run_inspect("--bits", "11", path="frames/b.png")
    assert read_results_without_timing("out")[0]["imaging"] == pytest.approx(
        read_results_without_timing("8")[0]["imaging"], rel=0.02
    )


def test_inspect_uses_captured_references_and_reports_a_missing_one_as_an_error(run_inspect):
    run_inspect(output_directory="simulated")
    Path("frames/captured").mkdir()
    shutil.copy("frames/b.png", "frames/captured")
    run_inspect("--references", "frames/captured", expected_status=1)
    unpaired, paired = read_results(Path("out"))
    assert "no captured reference" in unpaired["reason"]
    assert (
        paired["detectors"]["difference"] < read_results_without_timing("simulated")[1]["detectors"]["difference"] / 2
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--care", "1,2,3"), "is not X,Y,W,H"),
        (("--ignore", "1,2,0,4"), "is not X,Y,W,H"),
        (("--context", "die_x"), "is not KEY=VALUE"),
        (("--context", "die_x=left"), "die_x is 'left'"),
        (("--context", "centre_x_mm=3"), "resembles center_x_um"),
        (("--image-area", "0,0,128"), "is not X,Y,W,H"),
        (("--klarf", "out/results.jsonl"), "is a path that --out out uses"),
        (("--pixel-size-nm", "nan"), "is not a finite length"),
        (("--scheduler", "nonsense://"), "no Dask scheduler answers"),
    ],
)
def test_usage_error_writes_no_output(run_inspect, flags, message):
    assert message in run_inspect(*flags, expected_status=2)
    assert not Path("out").exists()


def test_klarf_takes_context_from_options_and_the_manifest(run_inspect):
    Path("context.csv").write_text("File;Wafer;Die X\nb.png;07;-4\n")
    for _ in range(2):  # the second run must not treat the first run's masks and KLARF images as input frames
        run_inspect(*CONTEXT_FLAGS, "--manifest=context.csv", "--klarf=out/lot.klarf", "--pixel-size-nm=2", path=".")
        assert read_verdicts() == ["clean", "defective"]
    first, second = Klarf.load_from_file(Path("out/lot.klarf")).wafers
    assert (first.id, first.defects, second.id, second.defects[0].x_index) == ("W1", [], "07", -4)


def test_manifest_row_of_an_absent_file_is_an_error_only_under_an_inspected_directory(run_inspect):
    Path("frames/unmounted").mkdir()
    Path("context.csv").write_text("file,wafer\nframes/unmounted/c.png,W2\nframes/../other/d.png,W3\n")
    run_inspect(*CONTEXT_FLAGS, "--manifest=context.csv", "--klarf=lot.klarf", "--pixel-size-nm=2", expected_status=1)
    assert read_verdicts() == ["clean", "defective", "error"]
    _, absent_wafer = Klarf.load_from_file(Path("lot.klarf")).wafers
    assert (absent_wafer.id, [defect.class_number for defect in absent_wafer.defects]) == ("W2", [255])


def test_rerun_with_corrected_context_reuses_the_checkpoint(run_inspect, decoded_files):
    flags = "--klarf=lot.klarf", "--pixel-size-nm=2"
    assert "lacks die_x" in run_inspect(*flags, "--lot=A", expected_status=2)
    assert read_verdicts() == ["clean", "defective"]
    decoded_files.clear()
    run_inspect(*flags, *CONTEXT_FLAGS)
    assert not decoded_files
    assert Klarf.load_from_file(Path("lot.klarf")).lot_id == "L1"


def test_frames_without_context_give_status_1_and_do_not_block_the_klarf(run_inspect, decoded_files):
    Path("context.csv").write_text("File,Wafer ID,Anchor X,Acquired At\nb.png,07,64,2026-03-01T06:00:00Z\n")
    flags = [flag for flag in CONTEXT_FLAGS if "wafer" not in flag]
    flags += "--manifest=context.csv", "--klarf=lot.klarf", "--pixel-size-nm=10"
    assert "1 omitted from the KLARF" in run_inspect(*flags, expected_status=1)
    klarf = Klarf.load_from_file(Path("lot.klarf"))
    assert ([wafer.id for wafer in klarf.wafers], klarf.result_timestamp) == (["07"], "03-01-26 06:00:00")
    assert klarf.wafers[0].defects[0].x_rel == pytest.approx(100 + (82 - 64) * 0.01, abs=0.05)
    decoded_files.clear()
    run_inspect(*flags, "--wafer=08")
    assert not decoded_files


def test_results_and_report_record_the_settings(run_inspect):
    run_inspect("--min-defect-px=3")
    assert [result["settings"] for result in read_results(Path("out"))] == [
        {"false_alarm_rate": 0.0001, "min_defect_px": 3}
    ] * 2
    assert "false_alarm_rate 0.0001, min_defect_px 3: 2 frames" in Path("out/report.html").read_text(encoding="utf-8")


def test_image_area_option_sets_the_inspected_box(run_inspect):
    run_inspect("--image-area=0,64,128,64", path="frames/b.png")
    (result,) = read_results(Path("out"))
    assert (result["verdict"], result["inspected"]) == ("clean", [0, 64, 128, 64])
    run_inspect("--image-area=0,64,128,65", path="frames/b.png", expected_status=1)
    assert "is not inside shape" in read_results(Path("out"))[0]["reason"]


def test_frames_named_like_klarf_images_are_never_replaced_or_skipped(run_inspect, decoded_files):
    for name in "W07.tif", "W07-1.tif", "W07-2.tif":
        tifffile.imwrite(f"frames/{name}", generate_pixels(1, defective=True))
    flags = *CONTEXT_FLAGS, "--klarf=frames/W07", "--pixel-size-nm=2"
    original_files = read_file_contents(Path())
    assert "would replace frames/W07.tif" in run_inspect(*flags, expected_status=2)
    assert not decoded_files and read_file_contents(Path()) == original_files

    Path("frames/W07.tif").unlink()
    for _ in range(2):
        run_inspect(*flags)
        assert decoded_files == {"W07-1.tif", "W07-2.tif", "a.png", "b.png"}


def test_second_lot_is_refused_before_inspection_if_its_file_is_unrelated(run_inspect, decoded_files):
    Path("A1-2.klarf").write_text("another tool's file")
    Path("context.csv").write_text("file,lot\na.png,A1\nb.png,B2\n")
    flags = *CONTEXT_FLAGS, "--klarf=A1.klarf", "--pixel-size-nm=2"
    assert "would replace A1-2.klarf" in run_inspect(*flags, "--manifest=context.csv", expected_status=2)
    assert not decoded_files
    run_inspect(*flags)
    assert Path("A1-2.klarf").read_text() == "another tool's file"


def test_manifest_is_never_replaced_even_if_simref_wrote_it(run_inspect):
    run_inspect()
    original_files = read_file_contents(Path("out"))
    assert "would replace --manifest" in run_inspect("--manifest=frames/../out/defects.csv", expected_status=2)
    assert read_file_contents(Path("out")) == original_files


def test_unrelated_database_is_not_used_as_the_checkpoint(run_inspect):
    Path("out").mkdir()
    with closing(sqlite3.connect("out/checkpoint.sqlite")) as database:
        database.execute("CREATE TABLE measurements (value)")
    original_files = read_file_contents(Path("out"))
    assert "is not simref's checkpoint" in run_inspect(expected_status=2)
    assert read_file_contents(Path("out")) == original_files


def test_killed_run_resumes_and_matches_an_uninterrupted_run(run_inspect, recipe_path, decoded_files):
    with executors.open_local_executor(tasks.InspectionSettings(recipe_path)) as runner:
        for index in range(2 * runner.max_pending_batches * runner.backend_info.batch_size):
            cv2.imwrite(f"frames/c{index}.png", generate_pixels(index, defective=index % 2))
    file_count = len(list(Path("frames").iterdir())) + 1
    os.mkfifo("frames/z.png")
    command = [sys.executable, "-m", "simref", "inspect", recipe_path, "frames", "--out", "out", *LOW_FALSE_ALARM_RATE]
    with subprocess.Popen(command) as process, Path("frames/z.png").open("wb"):  # blocks until the run opens the FIFO
        process.kill()
    Path("frames/z.png").unlink()
    cv2.imwrite("frames/z.png", generate_pixels(9))
    assert not Path("out/results.jsonl").exists()

    run_inspect()
    assert 0 < len(decoded_files) < file_count
    run_inspect(output_directory="uninterrupted")
    assert read_results_without_timing("out") == read_results_without_timing("uninterrupted")


def test_checkpoint_is_invalidated_by_changed_pixels_sidecar_options_or_recipe(run_inspect, recipe_path, decoded_files):
    def find_decoded_files(*flags):
        decoded_files.clear()
        run_inspect(*flags, expected_status=1, recipe="recipe")
        return decoded_files - {"broken.png"}

    shutil.copytree(recipe_path, "recipe")
    Path("frames/broken.png").touch()  # an error verdict prevents the checkpoint's deletion
    assert find_decoded_files() == {"a.png", "b.png"}
    assert find_decoded_files() == set()
    assert decoded_files == {"broken.png"}

    original_stat = Path("frames/a.png").stat()
    shutil.copy("frames/b.png", "frames/a.png")
    os.utime("frames/a.png", ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert find_decoded_files() == {"a.png"}
    assert read_verdicts() == ["defective", "defective", "error"]

    for pixel_size_nm in 2, 3:
        Path("frames/a-png.hdr").write_text(f"[MAIN]\nPixelSizeX={pixel_size_nm}e-9\n")
        assert find_decoded_files() == {"a.png"}
        assert read_results(Path("out"))[0]["pixel_size_nm"] == pixel_size_nm

    assert find_decoded_files("--min-defect-px=2") == {"a.png", "b.png"}
    with Path("recipe/recipe.json").open("a") as manifest:
        manifest.write("\n")
    assert find_decoded_files() == {"a.png", "b.png"}


def test_concurrent_runs_cannot_share_an_output_directory(run_inspect):
    Path("out").mkdir()
    Checkpoint(Path("out/checkpoint.sqlite"), None).close()
    with closing(Checkpoint(Path("out/checkpoint.sqlite"), None)):
        assert "another run is writing to out" in run_inspect(expected_status=2)


def test_exception_fails_one_frame_but_device_error_stops_the_run(run_inspect, monkeypatch):
    inspect_batch, exception = Inspector.inspect_batch, ZeroDivisionError("unexpected exception")

    def inspect_batch_or_raise(self, frames, keep_reference):
        if any(frame.pixels[40, 80] == 255 for frame in frames):
            raise exception
        return inspect_batch(self, frames, keep_reference)

    monkeypatch.setattr(Inspector, "inspect_batch", inspect_batch_or_raise)
    run_inspect(expected_status=1)
    assert read_verdicts() == ["clean", "error"]
    exception = DeviceError("the GPU is unavailable")
    assert "the GPU is unavailable" in run_inspect(expected_status=1, output_directory="second")
    assert not Path("second/results.jsonl").exists()


def test_cluster_results_match_local_results_after_a_worker_crash(run_inspect, tmp_path):
    class CrashOncePlugin(WorkerPlugin):
        def transition(self, key, start, finish, **_):
            if finish == "executing" and "run_on_worker" in key and (tmp_path / "crash_flag").exists():
                (tmp_path / "crash_flag").unlink()
                os._exit(1)

    for index in range(16):
        cv2.imwrite(f"frames/c{index}.png", generate_pixels(index, defective=index % 2))
    run_inspect(output_directory="local")
    with LocalCluster(n_workers=2, threads_per_worker=2, **LOOPBACK_ADDRESSES) as cluster, Client(cluster) as client:
        run_inspect("--scheduler", cluster.scheduler_address, output_directory="cluster")
        assert list(client.run(lambda: executors._load_inspector.cache_info().misses).values()) == [1, 1]

        workers = set(client.nthreads())
        (tmp_path / "crash_flag").touch()
        client.register_plugin(CrashOncePlugin())
        run_inspect("--scheduler", cluster.scheduler_address, output_directory="after_crash")
        assert workers - set(client.nthreads())

        cluster.scheduler.allowed_failures = 0
        (tmp_path / "crash_flag").touch()
        run_inspect("--scheduler", cluster.scheduler_address, expected_status=1)
        assert any("died" in (result["reason"] or "") for result in read_results_without_timing("out"))
        run_inspect("--scheduler", cluster.scheduler_address)
    assert (
        read_results_without_timing("cluster")
        == read_results_without_timing("after_crash")
        == read_results_without_timing("out")
        == read_results_without_timing("local")
    )
    masks = [result["mask"] for result in read_results_without_timing("local") if result["mask"]]
    assert [Path("after_crash", mask).read_bytes() for mask in masks] == [
        Path("local", mask).read_bytes() for mask in masks
    ]


def test_scheduler_disconnect_stops_the_run_with_resume_instructions(run_inspect):
    class DisconnectPlugin(SchedulerPlugin):
        def update_graph(self, scheduler, *, keys, **_):
            if any("run_on_worker" in key for key in keys):
                for comm in scheduler.client_comms.values():
                    comm.abort()

    with LocalCluster(n_workers=1, processes=False, protocol="tcp", **LOOPBACK_ADDRESSES) as cluster:
        cluster.scheduler.add_plugin(DisconnectPlugin())
        assert "Run the same command again to resume" in run_inspect(
            "--scheduler", cluster.scheduler_address, expected_status=1
        )
