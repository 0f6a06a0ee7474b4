import shutil

import fake_inspector
from click.testing import CliRunner
from factories import read_results
from fake_inspector import CLEAN, DEFECTIVE, DEVICE_FAULT, NEAR_THRESHOLD, WAIT, make_frame

from simref.cli import main
from simref.client import Sender
from simref.journal.pixel_files import read_stored_frame
from simref.journal.reader import read_journals
from simref.journal.shadow_log import read_differences


def send_frames(daemon, *instructions):
    """Return the effective results of all the frames so far."""
    frame_count = daemon.get_metric("simref_frames_total") + len(instructions)
    with Sender(daemon.frames, timeout=60) as sender:
        for instruction in instructions:
            sender.send(make_frame(instruction))
    daemon.wait_until(lambda: daemon.get_metric("simref_frames_total") == frame_count, "the verdicts")
    return [result for result, _ in read_journals([daemon.state])]


def make_candidate(directory, *swapped_instructions):
    (fake_inspector.make_recipe(directory, "m1-b", "b") / "swap").write_bytes(bytes(swapped_instructions))
    return directory


def test_differences_are_recorded_with_their_pixels_and_verdicts_do_not_change(start_daemon, tmp_path):
    candidate = make_candidate(tmp_path / "m1-b", CLEAN, DEFECTIVE)
    daemon = start_daemon(shadow=candidate, shadow_fraction=1, clean_sample_fraction=0)
    results = send_frames(daemon, CLEAN, NEAR_THRESHOLD, DEFECTIVE)
    daemon.wait_until(lambda: daemon.get_metric("simref_shadow_frames_total") == 3, "the comparisons")
    kinds = "verdict", "gained", "lost"
    assert [daemon.get_metric("simref_shadow_differences_total", kind=kind) for kind in kinds] == [2, 1, 1]
    assert daemon.stop() == 0

    assert [result.verdict for result in results] == ["clean", "clean", "defective"]
    assert {result.recipe["sha256"] for result in results} == {"a"}
    gained, lost = read_differences(daemon.state)
    assert (gained.result_seq, gained.candidate.sha256, len(gained.gained)) == (1, "b", 1)
    assert (lost.result_seq, lost.candidate.verdict, lost.lost) == (3, "clean", list(results[2].defects))
    assert [read_stored_frame(daemon.state, results[index]).reason for index in (0, 2)] == ["shadow", "defective"]
    arguments = ["export", str(daemon.state), "--out", str(tmp_path / "out"), "--shadow-differences"]
    assert CliRunner().invoke(main, arguments).exit_code == 0
    assert [record["seq"] for record in read_results(tmp_path / "out")] == [0, 2]


def test_candidate_that_is_absent_fails_or_hangs_does_not_affect_serving(start_daemon, tmp_path):
    candidate = tmp_path / "m1-b"
    daemon = start_daemon(shadow={"m1": candidate}, shadow_fraction=0)
    assert daemon.get_metric("simref_last_reload_successful") == 0 and "as the shadow candidate" in daemon.log

    make_candidate(candidate, DEFECTIVE, DEVICE_FAULT)
    daemon.reload()
    send_frames(daemon, DEFECTIVE, CLEAN)
    daemon.wait_until(lambda: daemon.get_metric("simref_shadow_frames_total", outcome="failed"), "the failure")
    assert daemon.get_metric("simref_shadow_frames_total") == daemon.get_metric("simref_last_reload_successful") == 1

    shutil.rmtree(candidate)
    make_candidate(candidate, DEFECTIVE, WAIT)
    daemon.reload()
    results = send_frames(daemon, DEFECTIVE, DEFECTIVE)
    assert [result.verdict for result in results] == ["defective", "clean", "defective", "defective"]
