"""systemd's notification protocol, from sd_notify(3). Outside systemd it does nothing."""

import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)

TIMEOUT_EXTENSION_S = 60
MAX_LOAD_TIME_S = 2 * 3600  # longer than any engine build, but finite, so that a hung load times out


def notify_systemd(*assignments: str) -> None:
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
            notify_socket.settimeout(1)
            notify_socket.sendto("\n".join(assignments).encode(), "\0" + address[1:] if address[0] == "@" else address)
    except OSError as error:  # systemd is unavailable while it upgrades itself
        log.warning("cannot notify systemd at %s: %s", address, error)


def extend_timeout() -> None:
    notify_systemd(f"EXTEND_TIMEOUT_USEC={TIMEOUT_EXTENSION_S * 1_000_000}")


@contextmanager
def keep_extending_timeout() -> Iterator[None]:
    """Extend systemd's timeout periodically, so that a start or a reload does not time out during engine builds."""
    done_event, deadline = threading.Event(), time.monotonic() + MAX_LOAD_TIME_S

    def extend_periodically() -> None:
        extend_timeout()
        while not done_event.wait(TIMEOUT_EXTENSION_S / 6) and time.monotonic() < deadline:
            extend_timeout()

    threading.Thread(target=extend_periodically, name="extend-timeout", daemon=True).start()
    try:
        yield
    finally:
        done_event.set()
