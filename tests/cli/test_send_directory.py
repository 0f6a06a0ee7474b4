"""Tests `simref send --watch` as a process, from an instrument's files to the daemon's KLARFs."""

import signal
import subprocess
import sys
from contextlib import ExitStack, closing

import cv2
import fake_inspector
import imagecodecs
import pytest
from daemon_process import SIMREF, TIMEOUT_S, Daemon, find_free_address, wait_until
from factories import read_file_contents
from instrument_files import encode_fei_tiff, encode_zeiss_tiff
from klarf_reader.klarf import Klarf
from samba_share import SambaShare, can_mount_share

from simref.simulator.sem import Simulator

ORIGIN_UM, PITCH_UM, PIXEL_SIZE_UM = (60_000, 70_000), (5000, 4000), 0.01
SITE_UM, PARTICLE_PX, FRAME_SIDE_PX = (1200, 300), (178, 68), 256
DIES = [(-1, 2), (0, -3), (1, 0), (2, 1)]
DEFECTIVE_DIES = {"W01": [(-1, 2), (1, 0)], "W02": [(0, -3), (1, 0), (2, 1)]}

# Importing one of these fails, as it does on Windows.
PORTABLE_LAUNCHER = """
import sys
sys.modules.update(dict.fromkeys("fcntl termios resource pwd grp syslog pty tty simref.daemon".split()))
import signal
del signal.SIGHUP
from simref.transport import tcp_status
tcp_status.IS_SUPPORTED = False
from simref.cli import main
main()
"""


@pytest.fixture
def start_sender(tmp_path):
    with ExitStack() as exit_stack:

        def start_process(*arguments, command=SIMREF):
            log = exit_stack.enter_context((tmp_path / "sender.log").open("ab"))
            arguments = (
                "send",
                tmp_path / "share",
                "--watch",
                "--state",
                tmp_path / "sender",
                "--settle",
                0.1,
                *arguments,
            )
            process = exit_stack.enter_context(
                subprocess.Popen([*command, *map(str, arguments)], stdout=log, stderr=log)
            )
            exit_stack.callback(process.kill)
            return process

        (tmp_path / "share").mkdir()
        yield start_process


def encode_site(wafer, die):
    index = DIES.index(die) + len(DIES) * list(DEFECTIVE_DIES).index(wafer)
    pixels = Simulator("lines", 0).generate_frame(index, (FRAME_SIDE_PX, FRAME_SIDE_PX)).pixels.copy()
    if die in DEFECTIVE_DIES[wafer]:
        cv2.circle(pixels, PARTICLE_PX, 9, 250, -1)
    stage_um = [ORIGIN_UM[axis] + die[axis] * PITCH_UM[axis] + SITE_UM[axis] for axis in range(2)]
    return (encode_zeiss_tiff if wafer == "W01" else encode_fei_tiff)(pixels, stage_um, 1000 * PIXEL_SIZE_UM)


@pytest.mark.timeout(900)
def test_two_slowly_written_wafers_give_two_klarfs_although_sender_and_daemon_are_killed(
    tmp_path, recipe_path, start_sender
):
    share, klarf_directory, written_files = tmp_path / "share", tmp_path / "klarf", {}
    klarf_directory.mkdir()
    daemon = Daemon(
        tmp_path / "daemon",
        recipes=[recipe_path],
        backend="openvino",
        precision="fp32",
        frames=find_free_address(),
        klarf_directory=klarf_directory,
    )
    arguments = [
        *("--to", daemon.frames_address, "--results", daemon.results, "--end-marker", "DONE"),
        *("--step", "M1", "--path-pattern", "{lot}/{wafer}/*.tif", "--incomplete-timeout", 3 * TIMEOUT_S),
        *("--wafer-origin", "{},{}".format(*ORIGIN_UM), "--die-pitch", "{},{}".format(*PITCH_UM)),
    ]

    def write_part(wafer, index, fraction=1.0):
        name, data = f"L7/{wafer}/site{index}.tif", encode_site(wafer, DIES[index])
        (share / name).parent.mkdir(parents=True, exist_ok=True)
        with (share / name).open("ab") as stream:
            stream.write(data[stream.tell() : round(fraction * len(data))])
        written_files[name] = data

    def wait_for_verdict(wafer, index):
        query = f"SELECT 1 FROM results WHERE CAST(header AS TEXT) LIKE '%{wafer}/site{index}.tif%'"
        daemon.wait_until(lambda: fake_inspector.query_journal(daemon.state, query), f"site {index} of {wafer}")

    def write_marker(wafer):
        written_files[f"L7/{wafer}/DONE"] = b""
        (share / "L7" / wafer / "DONE").touch()

    with daemon:
        sender = start_sender(*arguments)
        # Each verdict shows that the sender has also read, and left, the part of a file that was written before.
        write_part("W01", 0, 0.3)
        write_part("W01", 1)
        wait_for_verdict("W01", 1)
        write_part("W01", 0, 0.9)
        write_part("W01", 2)
        wait_for_verdict("W01", 2)
        sender.kill()
        sender.wait()
        write_part("W01", 0)
        write_part("W01", 3)
        write_marker("W01")
        sender = start_sender(*arguments)

        write_part("W02", 0, 0.999)  # all of the pixels, but not the metadata
        write_part("W02", 1)
        wait_for_verdict("W02", 1)
        daemon.process.send_signal(signal.SIGSTOP)
        write_part("W02", 2)
        wait_until(lambda: b"W02/site2.tif" in (tmp_path / "sender/send.sqlite-wal").read_bytes(), "a frame in flight")
        daemon.kill()
        write_part("W02", 0)
        write_part("W02", 3)
        write_marker("W02")
        daemon.start()
        daemon.wait_until(lambda: len(list(klarf_directory.glob("*.klarf"))) >= 2, "two KLARFs")
        sender.terminate()
        assert sender.wait(TIMEOUT_S) == 0 and daemon.stop() == 0

    paths = sorted(klarf_directory.glob("*.klarf"))
    assert len(paths) == 2 and not any("incomplete" in path.name for path in paths)
    expected_x_um = SITE_UM[0] + (PARTICLE_PX[0] + 0.5 - FRAME_SIDE_PX / 2) * PIXEL_SIZE_UM
    expected_y_um = SITE_UM[1] - (PARTICLE_PX[1] + 0.5 - FRAME_SIDE_PX / 2) * PIXEL_SIZE_UM
    for path, (wafer_id, dies) in zip(paths, DEFECTIVE_DIES.items(), strict=True):
        klarf = Klarf.load_from_file(path)
        (wafer,) = klarf.wafers
        defects = list(wafer.defects)
        assert (klarf.lot_id, klarf.step_id, wafer.id) == ("L7", "M1", wafer_id)
        assert sorted((defect.x_index, defect.y_index) for defect in defects) == dies
        for defect in defects:
            assert (defect.x_rel, defect.y_rel) == pytest.approx((expected_x_um, expected_y_um), abs=8 * PIXEL_SIZE_UM)
        assert sorted(zip(klarf.sample_plan_test.x, klarf.sample_plan_test.y, strict=True)) == DIES
    assert fake_inspector.query_journal(daemon.state, "SELECT 1 FROM results WHERE verdict = 'error'") == []
    assert read_file_contents(share) == written_files


@pytest.mark.skipif(not can_mount_share(), reason="needs root, FUSE, Samba and rclone")
def test_share_with_cached_attributes_that_goes_away_twice_gives_one_complete_klarf(tmp_path, start_sender):
    recipes, klarf_directory = [fake_inspector.make_recipe(tmp_path / "m1")], tmp_path / "klarf"
    daemon = Daemon(tmp_path / "daemon", fake_inspector.COMMAND, recipes=recipes, klarf_directory=klarf_directory)

    def write_part(die_x, fraction=1.0):
        stage_um = ORIGIN_UM[0] + die_x * PITCH_UM[0] + SITE_UM[0], ORIGIN_UM[1] + SITE_UM[1]
        data = encode_fei_tiff(fake_inspector.make_frame(fake_inspector.DEFECTIVE), stage_um)
        with (share.server_directory / f"{die_x}.tif").open("ab") as stream:
            stream.write(data[stream.tell() : round(fraction * len(data))])

    def wait_for_log(text, count=1):
        daemon.wait_until(lambda: (tmp_path / "sender.log").read_text().count(text) >= count, f"{text!r} in the log")

    with closing(SambaShare(tmp_path / "samba", tmp_path / "share")) as share, daemon:
        share.start_server()
        share.mount_share()
        sender = start_sender(
            *("--to", daemon.frames, "--results", daemon.results, "--end-marker", "DONE"),
            *("--lot", "L7", "--wafer", "W01", "--step", "M1", "--incomplete-timeout", 3 * TIMEOUT_S),
            *("--wafer-origin", "{},{}".format(*ORIGIN_UM), "--die-pitch", "{},{}".format(*PITCH_UM)),
        )
        # Each verdict shows that the sender has also seen the part of file 0 that was written before.
        for die_x, fraction in (1, 0.4), (2, 0.97):
            write_part(0, fraction)
            write_part(die_x)
            wait_for_log(f"{die_x}.tif")
        share.kill_server()
        wait_for_log("cannot be listed")
        write_part(0)
        write_part(3, 0.5)
        share.start_server()
        wait_for_log("0.tif")
        share.unmount_share()
        write_part(3)
        write_part(4)
        (share.server_directory / "DONE").touch()
        share.mount_share()
        daemon.wait_until(lambda: list(klarf_directory.glob("*.klarf")), "the KLARF")
        sender.terminate()
        assert sender.wait(TIMEOUT_S) == 0 and daemon.stop() == 0

    [path] = klarf_directory.glob("*.klarf")
    [wafer] = Klarf.load_from_file(path).wafers
    assert "incomplete" not in path.name and sorted(defect.x_index for defect in wafer.defects) == [0, 1, 2, 3, 4]
    assert fake_inspector.query_journal(daemon.state, "SELECT verdict FROM results") == [("defective",)] * 5


def test_watch_needs_no_posix_module_and_logs_plain_lines(tmp_path, start_sender):
    with Daemon(tmp_path, fake_inspector.COMMAND, recipes=[fake_inspector.make_recipe(tmp_path / "m1")]) as daemon:
        (tmp_path / "share/a.png").write_bytes(imagecodecs.png_encode(fake_inspector.make_frame()))
        command = [sys.executable, "-c", PORTABLE_LAUNCHER]
        sender, log = (
            start_sender("--to", daemon.frames, "--results", daemon.results, command=command),
            tmp_path / "sender.log",
        )
        wait_until(lambda: sender.poll() is not None or b"clean" in log.read_bytes(), "the verdict")
        sender.terminate()
        assert sender.wait(TIMEOUT_S) == 0, log.read_text()
    assert all(line.isprintable() for line in log.read_bytes().decode().split("\n"))
