import os
import shutil
import socket
import ssl
import subprocess
import urllib.request
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner
from daemon_process import SIMREF, TIMEOUT_S, find_free_port
from review_factory import ReviewProcess

from simref.cli import main
from simref.journal.writer import Journal

UNIT_PATH = Path(__file__).parents[2] / "systemd" / "simref-review.service"


@pytest.fixture
def state(tmp_path):
    Journal(tmp_path / "state").close()
    return tmp_path / "state"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--listen", "0.0.0.0:8555"], "pass --tls-cert and --tls-key, or --proxy-url"),
        (["--listen", "8555"], "is not HOST:PORT"),
        (["--proxy-url", "http://review.test"], "must be like https://"),
        (["--tls-cert", __file__], "go together"),
        (["--tls-cert", __file__, "--tls-key", __file__, "--listen", "127.0.0.1:0"], "pair of PEM files"),
        (["--host-name", "*"], "must be one name"),
        (["--recipe", str(Path(__file__).parent)], "is not a complete recipe"),
    ],
)
def test_review_refuses_invalid_or_unsafe_options(state, tmp_path, arguments, message):
    outcome = CliRunner().invoke(main, ["review", str(state), "--database", str(tmp_path / "db"), *arguments])

    assert outcome.exit_code == 2 and message in outcome.output


def test_review_names_the_option_when_its_port_is_taken(state, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        outcome = CliRunner().invoke(main, ["review", str(state), "--database", str(tmp_path), "--listen", address])

    assert outcome.exit_code == 2 and "set another with --listen" in outcome.output


def test_default_database_is_private_and_is_kept_when_a_source_is_added(state, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    Journal(tmp_path / "other").close()
    for sources in [state], [tmp_path / "other", state]:
        command = [*SIMREF, "review", *sources, "--listen", "127.0.0.1:0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            url = process.stdout.readline()
            process.terminate()
        assert process.returncode == 0 and url.startswith("http://127.0.0.1:")

    [directory] = (tmp_path / "data" / "simref" / "review").iterdir()
    assert (directory.stat().st_mode & 0o777, (directory / "token").stat().st_mode & 0o777) == (0o700, 0o600)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_review_serves_https(state, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    options = "-x509 -newkey ed25519 -nodes -subj /CN=review -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", "req", *options.split(), "-out", certificate, "-keyout", key], check=True)
    handler = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=certificate))
    cookies = urllib.request.HTTPCookieProcessor()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), handler, cookies)

    with (
        closing(ReviewProcess(tmp_path / "db", state, "--tls-cert", certificate, "--tls-key", key)) as app,
        opener.open(app.printed_url, timeout=TIMEOUT_S) as response,
    ):
        assert response.url == f"https://127.0.0.1:{app.port}/" and [item.secure for item in cookies.cookiejar] == [
            True
        ]


def test_review_runs_at_a_lower_priority(state, tmp_path):
    with closing(ReviewProcess(tmp_path / "db", state)) as app:
        assert os.getpriority(os.PRIO_PROCESS, app.process.pid) == min(os.nice(0) + 10, 19)


def test_review_behind_a_proxy_accepts_its_host_and_origin(state, tmp_path):
    port = find_free_port()
    options = "--proxy-url", "https://review.test", "--listen", f"127.0.0.1:{port}"
    with closing(ReviewProcess(tmp_path / "db", state, *options)) as app:
        app.port = port
        headers = {"Authorization": f"Bearer {app.token}", "Host": "review.test", "Origin": "https://review.test"}

        assert app.printed_url.startswith("https://review.test/?token=")
        assert app.send_request("/api/classes", {"name": "pit"}, headers).status == 200


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_unit_is_valid(tmp_path):
    unit_path = tmp_path / UNIT_PATH.name
    unit_path.write_text(UNIT_PATH.read_text().replace("/opt/simref/bin/simref", SIMREF[0]))

    process = subprocess.run(["systemd-analyze", "verify", "--recursive-errors=no", unit_path], capture_output=True)

    assert process.returncode == 0, process.stderr
