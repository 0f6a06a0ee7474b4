"""Runs `simref update` on the judgements, in a process of its own, one at a time."""

import os
import sqlite3
import subprocess
import sys
import threading
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from simref.core.errors import SimrefError
from simref.review.judging import validate_reviewer
from simref.review.labels import CLASSES_FILE_NAME, summarise_labels, write_labels
from simref.review.store.database import ReviewDatabase, fetch_row
from simref.review.store.disk_space import require_file_space
from simref.review.store.recipes import get_recipe

NICENESS = 19  # so that training does not slow a daemon on the same host
MAX_LOG_BYTES = 32_768
_SELECT_UPDATES = "SELECT updates.*, name, sha256, path FROM updates JOIN recipes ON recipes.id = recipe_id"


class UpdateRequest(msgspec.Struct, frozen=True):
    reviewer: str
    recipe_id: int
    retrain: bool = True
    learn_classes: bool = True


class Update(NamedTuple):
    row: sqlite3.Row
    directory: Path

    @property
    def recipe_path(self) -> Path:
        return self.directory / f"{Path(os.fsdecode(self.row['path'])).name}-r{self.row['id']}"

    @property
    def report_path(self) -> Path:
        return self.recipe_path / "comparison" / "report.html"

    @property
    def log_path(self) -> Path:
        return self.directory / "update.log"

    def read_log(self) -> list[str]:
        data = self.log_path.read_bytes()[-MAX_LOG_BYTES:] if self.log_path.exists() else b""
        return data.decode(errors="replace").splitlines()

    def read_comparison(self) -> dict[str, Any] | None:
        path = self.report_path.with_name("comparison.json")
        return msgspec.json.decode(path.read_bytes()) if path.exists() else None


def can_calibrate() -> bool:
    return find_spec("torch") is not None


class UpdateRunner:
    """Any thread may call it."""

    def __init__(self, database: ReviewDatabase) -> None:
        self._database = database
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._running_id, self._is_cancelled = 0, False
        # An update that was running when an earlier process was killed may have finished without it.
        with database.begin_write() as connection:
            for row in connection.execute(f"{_SELECT_UPDATES} WHERE state = 'running'").fetchall():
                state = "finished" if self._build_update(row).recipe_path.exists() else "cancelled"
                connection.execute("UPDATE updates SET state = ? WHERE id = ?", (state, row["id"]))

    def close(self) -> None:
        self.cancel_update(self._running_id)
        if self._thread:
            self._thread.join()

    def get_update(self, connection: sqlite3.Connection, update_id: int) -> Update:
        return self._build_update(fetch_row(connection, "update", f"{_SELECT_UPDATES} WHERE updates.id = ?", update_id))

    def list_updates(self, connection: sqlite3.Connection, limit: int) -> list[Update]:
        rows = connection.execute(f"{_SELECT_UPDATES} ORDER BY updates.id DESC LIMIT ?", (limit,))
        return [self._build_update(row) for row in rows]

    def _build_update(self, row: sqlite3.Row) -> Update:
        return Update(row, self._database.directory / "updates" / str(row["id"]))

    def start_update(self, request: UpdateRequest) -> int:
        """Return the id of the new update."""
        reviewer = validate_reviewer(request.reviewer)
        with self._database.begin_read() as connection:
            _validate_request(connection, request)
        with self._lock:
            if self._running_id:
                raise SimrefError(f"update {self._running_id} is still running; wait for it, or cancel it")
            with self._database.begin_write() as connection:
                query = "INSERT INTO updates VALUES (NULL, ?, ?, ?, NULL, 'running')"
                update_id = connection.execute(query, (request.recipe_id, reviewer, time.time())).lastrowid or 0
                update = self.get_update(connection, update_id)
                update.directory.mkdir(parents=True, exist_ok=True)
            self._running_id, self._is_cancelled = update_id, False
            self._thread = threading.Thread(target=self._run_update, args=(update, request), name="update")
            self._thread.start()
        return update_id

    def cancel_update(self, update_id: int) -> None:
        with self._lock:
            if update_id == self._running_id:
                self._is_cancelled = True
                if self._process:
                    self._process.terminate()

    def _run_update(self, update: Update, request: UpdateRequest) -> None:
        try:
            self._run_process(update, request)
        except (SimrefError, OSError) as error:
            update.log_path.write_text(f"Error: {error}\n")
        finally:
            with self._lock:
                # `update` creates the recipe atomically, and exits with 1 if it did not learn every label.
                state = "finished" if update.recipe_path.exists() else "cancelled" if self._is_cancelled else "failed"
                self._running_id, self._process = 0, None
                with self._database.begin_write() as connection:
                    query = "UPDATE updates SET state = ?, finished_at = ? WHERE id = ?"
                    connection.execute(query, (state, time.time(), update.row["id"]))

    def _run_process(self, update: Update, request: UpdateRequest) -> None:
        label_directory = update.directory / "labels"
        with self._database.begin_read() as connection:
            write_labels(connection, update.row["name"], label_directory)
        recipe_files = Path(os.fsdecode(update.row["path"])).rglob("*")
        require_file_space(update.directory, sum(path.stat().st_size for path in recipe_files))
        command = [sys.executable, "-P", "-m", "simref", "update", update.row["path"], "-o", update.recipe_path]
        command += ["--labels", label_directory] if request.retrain else []
        command += ["--classes", label_directory / CLASSES_FILE_NAME] if request.learn_classes else []
        with self._lock, update.log_path.open("wb") as log_file:
            if self._is_cancelled:
                return
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log_file, stderr=log_file)
            self._process = process
            os.setpriority(os.PRIO_PROCESS, process.pid, max(NICENESS, os.getpriority(os.PRIO_PROCESS, 0)))
        process.wait()


def _validate_request(connection: sqlite3.Connection, request: UpdateRequest) -> None:
    recipe = get_recipe(connection, request.recipe_id)
    if not can_calibrate():
        raise SimrefError('this host cannot train; run pip install ".[calibrate]", or download the labels')
    if recipe["path"] is None:
        raise SimrefError(f"the directory of recipe {recipe['name']!r} is unknown; pass --recipe to simref review")
    if not (request.retrain or request.learn_classes):
        raise SimrefError("nothing is selected to learn; select detection, classes or both")
    summary = summarise_labels(connection, recipe["name"])
    if not summary.frame_count or (request.learn_classes and not summary.class_counts):
        raise SimrefError(f"recipe {recipe['name']!r} has no judgements of that kind on frames with stored pixels")
