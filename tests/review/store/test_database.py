import sqlite3
from contextlib import closing

import pytest

from simref.core.errors import SimrefError
from simref.review.store.database import ReviewDatabase
from simref.review.store.schema import FILE_NAME


def test_second_process_is_refused_until_the_first_closes(tmp_path):
    with closing(ReviewDatabase(tmp_path)), pytest.raises(SimrefError, match="in use by another simref review"):
        ReviewDatabase(tmp_path)
    ReviewDatabase(tmp_path).close()


@pytest.mark.parametrize(
    ("statement", "message"),
    [("PRAGMA user_version = 2", "has format 2"), ("PRAGMA application_id = 0", "is not a review database")],
)
def test_database_of_another_kind_is_refused_and_left_unchanged(tmp_path, statement, message):
    ReviewDatabase(tmp_path).close()
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as connection:
        connection.execute(statement)
    contents = (tmp_path / FILE_NAME).read_bytes()

    with pytest.raises(SimrefError, match=message):
        ReviewDatabase(tmp_path)
    assert (tmp_path / FILE_NAME).read_bytes() == contents


def test_file_that_is_no_database_is_refused(tmp_path):
    (tmp_path / FILE_NAME).write_text("notes " * 100)

    with pytest.raises(SimrefError, match=r"cannot open .* not a database"):
        ReviewDatabase(tmp_path)


def test_failed_write_is_rolled_back_and_is_never_seen_by_a_reader(tmp_path):
    def count_runs():
        with database.begin_read() as reader:
            return reader.execute("SELECT count(*) FROM runs").fetchone()[0]

    with closing(ReviewDatabase(tmp_path)) as database:
        with pytest.raises(ZeroDivisionError), database.begin_write() as connection:
            connection.execute("INSERT INTO runs VALUES (1, 'r')")
            assert count_runs() == 0
            raise ZeroDivisionError
        assert count_runs() == 0
