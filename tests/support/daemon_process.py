"""Runs `simref serve` as a child process on free loopback ports, for benchmarks and tests."""

import json
import random
import resource
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

from prometheus_client.parser import text_string_to_metric_families

TIMEOUT_S = 180
FULL_DISK_FILE_BYTES = 8192  # less than two pages of the write-ahead log
SIMREF = (sys.executable, "-m", "simref")

_allocated_ports: set[int] = set()


def find_free_port() -> int:
    """Return a port below the ephemeral range, where no outgoing connection can take it while its daemon restarts."""
    while True:
        port = random.SystemRandom().randrange(15_000, 32_000)
        with socket.socket() as probe_socket:
            try:
                probe_socket.bind(("127.0.0.1", port))
            except OSError:
                continue
        if port not in _allocated_ports:
            _allocated_ports.add(port)
            return port


def find_free_address() -> str:
    return f"tcp://127.0.0.1:{find_free_port()}"


def fetch_url(url: str) -> tuple[int, str]:
    """Return the HTTP status and the body. The status is 0 if the connection fails."""
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError as error:
        return 0, str(error)


def wait_until(condition: Callable[[], Any], description: str) -> Any:
    deadline = time.monotonic() + TIMEOUT_S
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"timed out after {TIMEOUT_S} s waiting for {description}")
        time.sleep(0.05)
    return value


def format_toml_value(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {format_toml_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(format_toml_value, value))}]"
    return json.dumps(value, default=str)


class Daemon:
    """A daemon with its configuration, journal and log in `directory`. `settings` are configuration file keys."""

    def __init__(self, directory: Path, command: Sequence[str] = SIMREF, **settings: Any) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.directory, self._command = directory, command
        self.settings = {
            "frames": f"pull+bind:{find_free_address()}",
            "results": find_free_address(),
            "metrics": f"127.0.0.1:{find_free_port()}",
            "state": str(directory / "state"),
        }
        self.configure(**settings)
        self.state = Path(self.settings["state"])
        self.results = self.settings["results"]
        self.frames_address = "tcp://" + self.settings["frames"].partition("tcp://")[2]
        self.frames = f"push+connect:{self.frames_address}"  # a sender's endpoint, unless `frames` was set

    def configure(self, **settings: Any) -> None:
        self.settings |= settings
        lines = [f"{key} = {format_toml_value(value)}\n" for key, value in self.settings.items()]
        (self.directory / "simref.toml").write_text("".join(lines))

    def start(self, wait: bool = True, **popen_options: Any) -> Self:
        with (self.directory / "log").open("ab") as log:
            command = [*self._command, "serve", "--config", str(self.directory / "simref.toml")]
            self.process = subprocess.Popen(command, stderr=log, **popen_options)
        if wait:
            self.wait_until(lambda: self.fetch("/readyz")[0] == 200, "the daemon to be ready")
        return self

    def wait_until(self, condition: Callable[[], Any], description: str) -> None:
        wait_until(lambda: self.process.poll() is not None or condition(), description)
        if self.process.poll() is not None:
            raise RuntimeError(f"the daemon exited with status {self.process.returncode}:\n{self.log}")

    @property
    def log(self) -> str:
        return (self.directory / "log").read_text()

    def fetch(self, path: str) -> tuple[int, str]:
        return fetch_url(f"http://{self.settings['metrics']}{path}")

    def get_metric(self, name: str, **labels: str) -> float:
        """Return the sum of the series with this `name` and these `labels`."""
        status, text = self.fetch("/metrics")
        samples = [
            sample for family in text_string_to_metric_families(text if status else "") for sample in family.samples
        ]
        return sum(
            sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items()
        )

    def reload(self) -> None:
        reload_count = self.get_metric("simref_reloads_total")
        self.process.send_signal(signal.SIGHUP)
        self.wait_until(lambda: self.get_metric("simref_reloads_total") > reload_count, "the reload")

    def set_disk_full(self, is_full: bool) -> None:
        """Make every write beyond FULL_DISK_FILE_BYTES of a file fail, until the next call or restart."""
        limit_bytes = FULL_DISK_FILE_BYTES if is_full else resource.RLIM_INFINITY
        resource.prlimit(self.process.pid, resource.RLIMIT_FSIZE, (limit_bytes, resource.RLIM_INFINITY))

    def stop(self) -> int:
        self.process.terminate()
        return self.process.wait(TIMEOUT_S)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.kill()
