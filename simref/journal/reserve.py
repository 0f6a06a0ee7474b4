"""State in preallocated files. They are overwritten in place, which succeeds on a full disk."""

import fcntl
import logging
import os
import zlib
from contextlib import suppress
from pathlib import Path

import msgspec

from simref.core.errors import SimrefError
from simref.journal.schema import Transaction

log = logging.getLogger(__name__)

LOCK_FILE_NAME = "lock"  # holds the last result_seq
SUMMARY_FILE_NAME = "unstored"  # holds a Transaction without rows, which describes what the journal could not store
MAX_SUMMARY_BYTES = 256 * 1024
_SUMMARY_FILE_BYTES = MAX_SUMMARY_BYTES + 4096  # zlib can expand its input slightly


class Reserve:
    """Locks a state directory, and writes its preallocated files."""

    def __init__(self, state_directory: Path) -> None:
        self._lock_descriptor = os.open(state_directory / LOCK_FILE_NAME, os.O_RDWR | os.O_CREAT, 0o644)
        try:
            fcntl.flock(self._lock_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock_descriptor)
            raise SimrefError(f"another daemon is using {state_directory}; give each its own --state") from None
        summary_file = state_directory / SUMMARY_FILE_NAME
        self._summary_descriptor = os.open(summary_file, os.O_RDWR | os.O_CREAT, 0o644)
        try:
            os.posix_fallocate(self._summary_descriptor, 0, _SUMMARY_FILE_BYTES)
        except OSError as error:
            log.warning("cannot allocate %d bytes for %s: %s", _SUMMARY_FILE_BYTES, summary_file, error.strerror)

    def save_result_seq(self, result_seq: int) -> None:
        """Record `result_seq`, so that it is never reused, and so that readers detect missing results up to it."""
        with suppress(OSError):
            os.pwrite(self._lock_descriptor, result_seq.to_bytes(8), 0)

    def save_summary(self, summary: Transaction) -> None:
        with suppress(OSError):  # readers then report the results by their result_seq alone
            os.pwrite(self._summary_descriptor, zlib.compress(msgspec.msgpack.encode(summary), 1), 0)
            os.fdatasync(self._summary_descriptor)
            os.fdatasync(self._lock_descriptor)

    def close(self) -> None:
        os.close(self._summary_descriptor)
        os.close(self._lock_descriptor)


def read_result_seq(state_directory: Path) -> int:
    try:
        return int.from_bytes((state_directory / LOCK_FILE_NAME).read_bytes()[:8])
    except FileNotFoundError:
        return 0


def read_summary(state_directory: Path) -> Transaction:
    """Return the saved summary, or an empty one if there is none or its checksum is wrong."""
    try:
        encoded = zlib.decompress((state_directory / SUMMARY_FILE_NAME).read_bytes())
        return msgspec.msgpack.decode(encoded, type=Transaction)
    except FileNotFoundError, zlib.error, msgspec.DecodeError:
        return Transaction()
