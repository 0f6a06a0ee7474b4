"""`fixtures/send-1` is a sender's state of format 1, as a kill left it, with its share. Never regenerate it."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from sender_harness import open_harness

from simref.client.send_state import FILE_NAME, open_send_state
from simref.io.context_sources import ContextSources
from simref.io.path_pattern import PathPattern

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures" / "send-1"
RECORDED_ROOT, MTIME_S = "/mnt/sem1", 1_767_225_600


@pytest.fixture
def harness(tmp_path):
    """w1 has ended. In w2, a.tif has a verdict, b.tif was in flight, and gone.tif was deleted after its verdict."""
    with open_harness(tmp_path) as harness:
        shutil.copytree(FIXTURE_DIRECTORY, tmp_path, dirs_exist_ok=True)
        for path in harness.root.glob("*/*"):
            os.utime(path, (MTIME_S, MTIME_S))
        with closing(sqlite3.connect(harness.state_directory / FILE_NAME)) as connection, connection:
            for table in "files", "frames":
                query = f"UPDATE {table} SET path = CAST(replace(CAST(path AS TEXT), ?, ?) AS BLOB)"
                connection.execute(query, (RECORDED_ROOT, str(harness.root)))
        harness.start(ContextSources({"step": "M2"}, path_pattern=PathPattern("{wafer}/*.tif")), end_marker="DONE")
        yield harness


def test_released_state_resumes_its_pending_frame_and_sends_nothing_twice(harness):
    (header,) = harness.run()

    assert (header.frame_id, header.seq, header.context) == ("w2/b.tif", 3, {"step": "M1", "wafer": "w2"})
    assert [(item.run, item.end) for item in harness.daemon.headers if item.end] == [(header.run, 4)]
    assert not harness.state.is_new and harness.list_ended_wafers() == []


def test_released_state_is_continued(harness):
    harness.run()
    harness.write_file("w2/c.tif")
    harness.write_file("w2/DONE", b"")

    assert [header.frame_id for header in harness.run()] == ["w2/c.tif"]
    assert set(harness.list_ended_wafers()) == {"w2"}


def test_opened_state_has_the_tables_of_a_new_one(harness, tmp_path):
    """A change to the tables needs a new format version, and a migration."""

    def describe_tables(directory):
        with closing(sqlite3.connect(directory / FILE_NAME)) as connection:
            return set(connection.execute("SELECT name, sql FROM sqlite_schema"))

    harness.exit_stack.close()
    with open_send_state(tmp_path / "new") as state:
        state.mark_initialised()

    assert describe_tables(harness.state_directory) == describe_tables(tmp_path / "new")
