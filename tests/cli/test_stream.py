"""Tests `keygen`, `send`, `watch` and `export` against a running daemon."""

import json
import subprocess

import fake_inspector
import imagecodecs
import numpy as np
import tifffile
from click.testing import CliRunner
from daemon_process import SIMREF, Daemon, find_free_address

from simref.cli import main


def run_cli(*arguments):
    return CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)


def test_send_watch_and_export_work_with_an_encrypted_daemon(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [run_cli("keygen", name).exit_code for name in ("daemon", "client", "client")] == [0, 0, 2]
    assert (tmp_path / "client.key_secret").stat().st_mode & 0o077 == 0
    key_options = ["--key", "client.key_secret", "--server-key", "daemon.key"]
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.png").write_bytes(b"not an image")
    (tmp_path / "in/b\x1b[2J.png").write_bytes(
        imagecodecs.png_encode(fake_inspector.make_frame(fake_inspector.DEFECTIVE))
    )
    tifffile.imwrite("in/c.tif", np.stack([fake_inspector.make_frame()] * 2), photometric="minisblack")
    settings = {"secret_key": "daemon.key_secret", "client_keys": ["client.key"], "frames": find_free_address()}

    with Daemon(
        tmp_path, fake_inspector.COMMAND, recipes=[fake_inspector.make_recipe(tmp_path / "m1")], **settings
    ) as daemon:
        command = [*SIMREF, "watch", daemon.results, "--count", "3", *key_options]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as watch:
            try:
                assert "INFO connected\n" in iter(watch.stderr.readline, "")
                sent = run_cli("send", "in", "--to", daemon.frames_address, "--context", "lot=007", *key_options)
                lines = watch.communicate(timeout=60)[0].splitlines()
            finally:
                watch.kill()
        exported = run_cli("export", daemon.state, "--out", "out", "--context", "lot=007", "--since", "2020-01-01")

    assert sent.exit_code == 1 and "sent 3 frame(s)" in sent.output
    assert [line.split()[:3] for line in lines] == [
        ["1", "defective", r"in/b\x1b[2J.png"],
        ["2", "clean", "in/c.tif"],
        ["3", "clean", "in/c.tif#1"],
    ]
    assert exported.exit_code == 0 and "2 clean, 1 defective" in exported.output
    first_result = json.loads((tmp_path / "out/results.jsonl").read_text().splitlines()[0])
    assert np.count_nonzero(imagecodecs.imread(tmp_path / "out" / first_result["mask"])) == 24


def test_send_reports_a_timeout_and_rejects_a_non_loopback_endpoint(tmp_path):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(fake_inspector.make_frame()))
    without_daemon = run_cli("send", tmp_path, "--to", find_free_address(), "--timeout", 0.1)
    assert without_daemon.exit_code == 1 and "no daemon accepted a frame" in without_daemon.output

    non_loopback = run_cli("send", tmp_path, "--to", find_free_address().replace("127.0.0.1", "*"), "--timeout", 0.1)
    assert non_loopback.exit_code == 2 and "needs CURVE" in non_loopback.output


def test_watch_reports_an_invalid_key_file(tmp_path):
    run_cli("keygen", tmp_path / "a")
    (tmp_path / "malformed.key").write_text('public-key = "short"')
    for key, cause in ("a.key", "no secret key"), ("malformed.key", "not a CURVE key"):
        invocation = run_cli("watch", find_free_address(), "--key", tmp_path / key, "--server-key", tmp_path / "a.key")
        assert invocation.exit_code == 2 and cause in invocation.output
