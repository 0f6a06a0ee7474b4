from concurrent.futures import ThreadPoolExecutor

import fake_inspector
import imagecodecs
import pytest
import tifffile
import zmq
from click.testing import CliRunner
from daemon_process import Daemon, find_free_address

from simref.cli import main
from simref.core.result import Result
from simref.transport import wire


def run_send(*arguments):
    return CliRunner().invoke(main, ["send", *map(str, arguments)], catch_exceptions=False)


def write_frames(directory, **instructions):
    directory.mkdir()
    for name, instruction in instructions.items():
        (directory / f"{name}.png").write_bytes(imagecodecs.png_encode(fake_inspector.make_frame(instruction)))


def get_verdict_columns(invocation):
    return [line.split()[1:3] for line in invocation.stdout.splitlines()[:-1]]


def test_send_with_results_reports_each_verdict_and_fails_unless_all_are_inspected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_frames(tmp_path / "in", a=fake_inspector.CLEAN, b=fake_inspector.DEFECTIVE)
    with Daemon(tmp_path, fake_inspector.COMMAND, recipes=[fake_inspector.make_recipe(tmp_path / "m1")]) as daemon:
        command = ["in", "--to", daemon.frames]
        inspected = run_send(*command, "--results", daemon.results)
        misspelt = run_send(*command, "--results", daemon.results, "--recipe", "typo")
        unreachable = run_send(*command, "--results", find_free_address(), "--timeout", 0.1)
        unchecked = run_send(*command, "--recipe", "typo")

    assert inspected.exit_code == 0 and inspected.stdout.endswith(": 1 clean, 1 defective\n")
    assert get_verdict_columns(inspected) == [["clean", "in/a.png"], ["defective", "in/b.png"]]
    assert misspelt.exit_code == 1 and "typo" in misspelt.stdout and misspelt.stdout.endswith(": 2 error\n")
    assert unreachable.exit_code == 1 and "nothing was sent" in unreachable.output
    assert unchecked.exit_code == 0 and "verdicts not checked" in unchecked.stdout


@pytest.fixture
def fake_daemon():
    """Yield a PULL socket for frames, a PUSH socket for results, and the options that point `send` at them."""
    context = zmq.Context()
    context.rcvtimeo = context.sndtimeo = 20_000
    frames, results = context.socket(zmq.PULL), context.socket(zmq.PUSH)
    frames.bind(frames_address := find_free_address())
    results.bind(results_address := find_free_address())
    yield frames, results, ["--to", f"push+connect:{frames_address}", "--results", f"pull+connect:{results_address}"]
    context.destroy(linger=0)


def test_send_with_results_names_missed_and_unanswered_frames_and_ignores_other_runs(
    tmp_path, monkeypatch, fake_daemon
):
    monkeypatch.chdir(tmp_path)
    write_frames(tmp_path / "in", **dict.fromkeys("abcd", fake_inspector.CLEAN))
    frames, results, endpoint_options = fake_daemon

    def publish_results():
        header = [wire.read_header(frames.recv_multipart(), 2**20) for _ in range(4)][-1]
        for fields in (
            {"run": header.run, "verdict": "missed", "seq": 0, "count": 2},
            {"run": header.run, "verdict": "clean", "seq": 2},
            {"run": "other", "verdict": "clean", "seq": 3},
        ):
            results.send_multipart([b"", Result(source=header.source, result_seq=1, **fields).encode_header(), b""])

    with ThreadPoolExecutor() as executor:
        published = executor.submit(publish_results)
        invocation = run_send("in", *endpoint_options, "--timeout", 2)
    published.result()

    assert invocation.exit_code == 1
    assert get_verdict_columns(invocation)[:3] == [
        ["missed", "in/a.png"],
        ["missed", "in/b.png"],
        ["clean", "in/c.png"],
    ]
    assert invocation.stdout.splitlines()[3].split() == ["-", "no", "verdict", "in/d.png"]
    assert invocation.stdout.endswith(": 2 missed, 1 clean, 1 without a verdict\n")


def test_send_applies_the_image_area_and_continues_after_a_page_that_it_exceeds(tmp_path, fake_daemon, caplog):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        for side in 32, 64:
            writer.write(fake_inspector.make_frame(side=side))
    frames, _, endpoint_options = fake_daemon
    invocation = run_send(tmp_path / "a.tif", *endpoint_options[:2], "--image-area", "2,4,60,40")

    header = wire.read_header(frames.recv_multipart(), 2**20)
    assert (header.frame_id, header.image_area) == (f"{tmp_path}/a.tif#1", (2, 4, 60, 40))
    assert invocation.exit_code == 1 and "a.tif: image_area [2, 4, 60, 40] is not inside" in caplog.text


def receive_headers(frames, count):
    return [wire.read_header(frames.recv_multipart(), 2**20) for _ in range(count)]


def test_send_reads_context_reports_an_unreadable_file_and_ends_each_wafer(tmp_path, fake_daemon):
    for wafer in "w1", "w2":
        write_frames(tmp_path / wafer, a=fake_inspector.CLEAN)
    (tmp_path / "w2/b.png").write_bytes(b"")
    frames, _, endpoint_options = fake_daemon
    invocation = run_send(tmp_path, *endpoint_options[:2], "--lot", "A", "--path-pattern", "{wafer}/*", "--end-wafer")

    *headers, end = receive_headers(frames, 6)
    assert [(header.seq, header.end_wafer, header.context["wafer"]) for header in headers] == [
        *[(0, None, "w1"), (1, None, "w2"), (2, None, "w2")],
        *[(None, 3, "w1"), (None, 3, "w2")],
    ]
    assert invocation.exit_code == 1 and "is empty" in headers[2].read_error and end.end == 3


def test_send_without_paths_ends_the_named_wafer(fake_daemon):
    frames, _, endpoint_options = fake_daemon
    invocation = run_send(*endpoint_options[:2], "--end-wafer", "--lot", "A", "--wafer", "07")
    (header,) = receive_headers(frames, 1)
    assert invocation.exit_code == 0 and (header.end_wafer, header.context) == (0, {"lot": "A", "wafer": "07"})


def test_send_with_state_sends_only_what_is_new_since_the_first_start(tmp_path, fake_daemon):
    write_frames(tmp_path / "in", a=fake_inspector.CLEAN)
    frames, _, endpoint_options = fake_daemon
    command = [tmp_path / "in", *endpoint_options[:2], "--state", tmp_path / "state", "--settle", 0, "--skip-existing"]
    assert run_send(*command).stdout == "sent 0 frame(s): no file is new\n"
    write_frames(tmp_path / "in/later", b=fake_inspector.CLEAN)
    invocation = run_send(*command, "--wafer", "07", "--end-wafer")

    frame, end_wafer, end = receive_headers(frames, 3)
    assert (frame.frame_id, end_wafer.end_wafer, end.end) == (f"{tmp_path}/in/later/b.png", 1, 1)
    assert invocation.exit_code == 0 and run_send(*command).stdout == "sent 0 frame(s): no file is new\n"


@pytest.mark.parametrize("state_options", [[], ["--state", "state", "--settle", 0]])
def test_send_reports_a_manifest_row_whose_file_is_absent(tmp_path, monkeypatch, fake_daemon, state_options):
    monkeypatch.chdir(tmp_path)
    write_frames(tmp_path / "in", a=fake_inspector.CLEAN)
    (tmp_path / "rows.csv").write_text("file,wafer\nin/a.png,w1\nin/w2/b.png,w2\nother/c.png,w3\n")
    frames, _, endpoint_options = fake_daemon
    invocation = run_send("in", *endpoint_options[:2], "--manifest", "rows.csv", *state_options)

    *headers, end = receive_headers(frames, 3)
    assert end.end == 2 and invocation.exit_code == 1
    assert {header.context["wafer"]: bool(header.read_error) for header in headers} == {"w1": False, "w2": True}


def test_send_skips_existing_files_after_a_start_that_failed(tmp_path, fake_daemon):
    write_frames(tmp_path / "in", a=fake_inspector.CLEAN)
    (manifest := tmp_path / "rows.csv").write_text("name,wafer\n")
    command = [tmp_path / "in", *fake_daemon[2][:2], "--manifest", manifest, "--state", tmp_path / "state"]
    assert run_send(*command, "--skip-existing").exit_code == 2
    manifest.write_text("file,wafer\nin/a.png,w1\nin/deleted.png,w1\n")
    for _ in range(2):
        assert run_send(*command, "--skip-existing", "--settle", 0).stdout == "sent 0 frame(s): no file is new\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Missing argument"),
        (["--end-wafer", "--lot", "A"], "needs --wafer"),
        ([".", "--watch", "--end-wafer"], "use --end-marker"),
        ([".", "--end-marker", "DONE"], "needs --watch"),
        ([".", "--settle", "0"], "need --watch or --state"),
        ([".", "--wafer-origin", "1,2"], "needs --die-pitch"),
        ([".", "--stage-axes", "-x+y"], "need --wafer-origin"),
        ([".", "--die-pitch", "5mm,4mm"], "is not X,Y in µm"),
    ],
)
def test_send_rejects_inconsistent_options(arguments, cause):
    invocation = run_send("--to", find_free_address(), *arguments)
    assert invocation.exit_code == 2 and cause in invocation.output
