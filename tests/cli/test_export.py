import shutil
import subprocess
from contextlib import ExitStack, closing

import numpy as np
import pytest
import tifffile
from click.testing import CliRunner
from daemon_process import SIMREF
from factories import read_results
from journal_factory import make_transaction, prune_journal, read_verdicts, write_results
from klarf_reader.klarf import Klarf
from review_factory import START_TIME, append_to_journal, make_site, synchronise_service

from simref.cli import main
from simref.core.frame import Frame
from simref.io.image_files import read_frame, read_mask
from simref.journal.pixel_files import StoredFrame, encode_stored_frame, get_pixel_path
from simref.journal.pixel_store import PixelStore
from simref.journal.reader import read_journals
from simref.journal.writer import Journal
from simref.review.judging import Stroke, judge_defects, paint_miss, undo_action
from simref.review.service import ReviewService, ReviewSettings
from simref.review.store.classes import add_class
from simref.review.store.locations import get_default_database

BOXES = [(20, 30, 6, 4), (100, 100, 8, 8)]
AUTOMATIC_CLASSES = [[None, None], [None], [], [], [None, None]]
REVIEWED_CLASSES = [["bridge"], [], ["bridge"], ["bridge"], [None, None]]
# Runs a command in a private mount namespace, in which the directory $0 is read-only.
READ_ONLY_COMMAND = ("unshare", "-rm", "sh", "-c", 'mount --bind -o ro "$0" "$0" && exec "$@"')


def run_export(state_directory, output_directory, *arguments, prefix=()):
    command = [*prefix, *SIMREF, "export", state_directory, "--out", output_directory, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("arguments", "is_complete"), [((), False), (("--after", "0"), False), (("--after", "176"), True)]
)
def test_export_of_pruned_results_exits_with_1_and_logs_why(tmp_path, arguments, is_complete):
    state_directory = tmp_path / "state"
    write_results(state_directory, 1, *({"seq": seq} for seq in range(176)))
    write_results(state_directory, 3, *({"seq": seq} for seq in range(176, 300)))
    prune_journal(state_directory, 2**30, cutoff_time=2)
    process = run_export(state_directory, tmp_path / "out", *arguments)

    assert process.returncode == (0 if is_complete else 1)
    assert ("incomplete: 176 missed (deleted by retention" in process.stderr) != is_complete
    assert sum(record["count"] or 1 for record in read_results(tmp_path / "out")) == (124 if is_complete else 300)


@pytest.mark.parametrize("suffixes", [(), ("-wal",), ("-wal", "-shm")])
def test_export_reads_a_read_only_mount_including_its_write_ahead_log(tmp_path, suffixes):
    live_directory, state_directory = tmp_path / "live", tmp_path / "state"
    write_results(live_directory, 1, {"seq": 0})
    with closing(Journal(live_directory)) as journal:
        state_directory.mkdir()
        journal.commit(make_transaction(1, 2, {"seq": 1}))
        for suffix in "", *suffixes:
            shutil.copy(live_directory / f"journal.sqlite{suffix}", state_directory)
    prefix = (*READ_ONLY_COMMAND, state_directory)
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], check=False).returncode:
        pytest.skip("needs mount namespaces")
    process = run_export(state_directory, tmp_path / "out", prefix=prefix)

    assert process.returncode == 0, process.stderr
    assert [record["seq"] for record in read_results(tmp_path / "out")] == ([0, 1] if suffixes else [0])


def test_export_writes_each_daemons_own_pixels_and_logs_those_that_are_missing(tmp_path):
    for name, level in ("a", 10), ("b", 20):  # both journals have result_seq 1 and 2, at the same time
        write_results(tmp_path / name, 1, *({"run": name, "seq": seq, "verdict": "defective"} for seq in range(2)))
        [(result, _), _] = read_journals([tmp_path / name])
        stored = StoredFrame(Frame(np.full((32, 32), level, np.uint8)), None, None, "defective")
        PixelStore(tmp_path / name).write_file(1, encode_stored_frame(stored, result), 2**20)
    process = run_export(tmp_path / "a", tmp_path / "out", tmp_path / "b")

    assert process.returncode == 0 and "2 defective frame(s) have no pixels" in process.stderr
    assert [read_frame(path).pixels[0, 0] for path in sorted((tmp_path / "out").rglob("*.tif"))] == [10, 20]
    assert run_export(tmp_path / "a", tmp_path / "out", "--no-pixels").returncode == 0
    assert not list((tmp_path / "out").rglob("*.tif"))


def test_export_matches_context_by_its_aliases(tmp_path):
    write_results(tmp_path, 1, {"seq": 0, "context": {"Wafer ID": 7}}, {"seq": 1, "context": {"wafer": 8}})
    assert read_verdicts(tmp_path, context={"wafer": "7"}) == [("clean", 0, None)]
    assert read_verdicts(tmp_path, context={"wafer_id": "8"}) == [("clean", 1, None)]


@pytest.fixture
def judge_journal(tmp_path, monkeypatch):
    """Return a function that reviews a new journal, and leaves the application's database open."""
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))

    def judge(state_directory, database_directory=None, other_sources=()):
        frame, result = make_site(3, BOXES[:1])
        filtered = result.copy_with(verdict="clean", defects=(), nuisances=result.defects, mask=None)
        sites = make_site(0, BOXES), make_site(1, BOXES[:1]), make_site(2), (frame, filtered), make_site(4, BOXES)
        append_to_journal(state_directory, *sites)
        sources = [*other_sources, state_directory]
        settings = ReviewSettings(
            sources=sources, database_directory=database_directory or get_default_database(sources)
        )
        service = stack.enter_context(closing(ReviewService(settings)))
        synchronise_service(service)
        with service.database.begin_write() as connection:
            add_class(connection, "bridge", False)
        judge_defects(service.database, "reviewer1", [1, 3], "nuisance")
        judge_defects(service.database, "reviewer1", [2, 4], "bridge")
        paint_miss(service.database, "reviewer1", 3, [Stroke(3, [(200.5, 50.5)])], "bridge")
        undo_action(
            service.database, "reviewer1", judge_defects(service.database, "reviewer1", [5], "nuisance").action_id
        )

    with ExitStack() as stack:
        yield judge


def export_classes(state_directory, output_directory, *arguments):
    outcome = CliRunner().invoke(main, ["export", *map(str, (state_directory, "--out", output_directory, *arguments))])
    assert outcome.exit_code == 0, outcome.output
    return [[defect["class"] for defect in record["defects"]] for record in read_results(output_directory)]


@pytest.mark.parametrize("are_pixels_pruned", [False, True])
def test_export_has_the_reviewed_classes_masks_and_close_ups(tmp_path, judge_journal, are_pixels_pruned):
    state_directory, output_directory = tmp_path / "state", tmp_path / "out"
    judge_journal(state_directory)
    for result_seq in range(1, 6) if are_pixels_pruned else ():
        get_pixel_path(state_directory, result_seq).unlink()

    for _ in range(2):  # the second export must recognise the first as unedited
        assert export_classes(state_directory, output_directory, "--klarf", tmp_path / "a.klarf") == REVIEWED_CLASSES

    records = read_results(output_directory)
    assert [record["verdict"] for record in records] == ["defective", "clean", *["defective"] * 3]
    assert [record["mask"] and read_mask(output_directory / record["mask"]).sum() for record in records] == [
        sum(defect["area_px"] for defect in record["defects"]) or None for record in records
    ]
    assert read_mask(output_directory / records[0]["mask"])[100:108, 100:108].all()
    assert all(record["frame_image"] for record in records[:4])
    assert (output_directory / "defects.csv").read_text().count("bridge") == 3
    assert (output_directory / "report.html").read_text().count("bridge") >= 3
    [wafer] = Klarf.load_from_file(str(tmp_path / "a.klarf")).wafers
    assert sorted(defect.test_id for defect in wafer.defects) == [1] * 5 + [3] * 2
    assert len(tifffile.imread(tmp_path / "a.klarf.tif", key=slice(None))) == 7
    assert export_classes(state_directory, output_directory, "--no-judgements") == AUTOMATIC_CLASSES


def test_export_finds_the_database_of_the_service_and_of_a_second_source(tmp_path, judge_journal):
    Journal(tmp_path / "first").close()
    judge_journal(tmp_path / "simref" / "0", tmp_path / "simref-review")
    judge_journal(tmp_path / "second", other_sources=[tmp_path / "first"])
    judge_journal(tmp_path / "custom", tmp_path / "database")

    assert export_classes(tmp_path / "simref" / "0", tmp_path / "out") == REVIEWED_CLASSES
    assert export_classes(tmp_path / "second", tmp_path / "out") == REVIEWED_CLASSES
    assert get_default_database([tmp_path / "second"]) == get_default_database([tmp_path / "first"])
    assert export_classes(tmp_path / "custom", tmp_path / "out") == AUTOMATIC_CLASSES
    option = "--review-database", tmp_path / "database"
    assert export_classes(tmp_path / "custom", tmp_path / "out", *option) == REVIEWED_CLASSES


def test_judgements_do_not_apply_to_a_new_journal_in_the_same_directory(tmp_path, judge_journal):
    judge_journal(tmp_path / "state")
    shutil.rmtree(tmp_path / "state")
    append_to_journal(tmp_path / "state", make_site(0, BOXES), start_time=START_TIME + 100)

    assert export_classes(tmp_path / "state", tmp_path / "out") == [[None, None]]


def test_export_refuses_a_damaged_review_database_and_names_the_remedy(tmp_path):
    write_results(tmp_path / "simref" / "0", 1, {"seq": 0})
    (tmp_path / "simref-review").mkdir()
    (tmp_path / "simref-review" / "review.sqlite").write_text("notes " * 100)

    outcome = CliRunner().invoke(main, ["export", str(tmp_path / "simref" / "0"), "--out", str(tmp_path / "out")])

    assert outcome.exit_code == 2 and "pass --no-judgements" in outcome.output
