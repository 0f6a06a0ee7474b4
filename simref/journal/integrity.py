"""Checks a journal file for damage in the background, because writes reach only its newest pages."""

import logging
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

from simref.journal.schema import is_damage_error, open_read_only

log = logging.getLogger(__name__)

CHECK_INTERVAL_S = 86_400.0
PROGRESS_INSTRUCTIONS = 100_000  # SQLite instructions between two checks for a stop request


class IntegrityMonitor:
    """Checks `file` at once, and then every CHECK_INTERVAL_S. `damage` describes the first fault found."""

    def __init__(self, file: Path) -> None:
        self.damage: str | None = None
        self.first_check_done = threading.Event()
        self._file, self._stop_event = file, threading.Event()
        self._thread = threading.Thread(target=self._run_checks, name="integrity", daemon=True)
        self._thread.start()

    def _run_checks(self) -> None:
        while True:
            self.damage = self._find_damage()
            self.first_check_done.set()
            if self.damage or self._stop_event.wait(CHECK_INTERVAL_S):
                return

    def _find_damage(self) -> str | None:
        try:
            with closing(open_read_only(self._file)) as database:
                database.set_progress_handler(self._stop_event.is_set, PROGRESS_INSTRUCTIONS)
                (message,) = database.execute("PRAGMA quick_check(1)").fetchone()
        except sqlite3.Error as error:
            if is_damage_error(error):
                return str(error)
            if not self._stop_event.is_set():
                log.warning("cannot check %s for damage: %s", self._file, error)
            return None
        return None if message == "ok" else message.splitlines()[-1]

    def close(self) -> None:
        self._stop_event.set()
        self._thread.join()
