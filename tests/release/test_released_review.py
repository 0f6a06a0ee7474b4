"""`fixtures/review-1` is a review database of format 1, with the journal that it followed. Never regenerate it."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from review_factory import append_to_journal, make_site, query_database, synchronise_service

from simref.io.image_files import read_frame, read_mask
from simref.review.judging import undo_action
from simref.review.labels import write_labels
from simref.review.reviewed_results import read_reviewed_results
from simref.review.service import ReviewService, ReviewSettings
from simref.review.store.database import ReviewDatabase
from simref.review.store.schema import FILE_NAME

BOX = (20, 30, 6, 4)
DEFECTS = "SELECT id, class_name FROM defects WHERE is_current ORDER BY id"


@pytest.fixture
def service(tmp_path):
    """Dies 0 to 3 have a defect, and die 4 a painted miss. The journal's pixels have been pruned."""
    shutil.copytree(Path(__file__).parent / "fixtures" / "review-1", tmp_path, dirs_exist_ok=True)
    settings = ReviewSettings(sources=[tmp_path / "state"], database_directory=tmp_path / "database")
    with closing(ReviewService(settings)) as review_service:
        synchronise_service(review_service)
        yield review_service


def test_released_database_keeps_its_judgements_and_imports_nothing_twice(service):
    assert query_database(service, "SELECT count(*), sum(is_current) FROM frames") == [(6, 6)]
    assert query_database(service, DEFECTS) == [
        (1, "nuisance"),
        (2, "brücke"),
        (3, "unknown"),
        (4, "unknown"),
        (5, "brücke"),
    ]
    actions = query_database(service, "SELECT reviewer, kind, undone_by FROM actions")
    assert actions == [
        ("reviewer1", "classify", None),
        ("reviewer2", "classify", None),
        ("reviewer1", "paint", None),
        ("reviewer1", "accept", "reviewer2"),
    ]
    with service.database.begin_read() as connection:
        verdicts = [result.verdict for result, _ in read_reviewed_results(connection, 1)]
    assert verdicts == ["clean", *["defective"] * 4, "missed"]


def test_released_database_gives_its_labels(service, tmp_path):
    with service.database.begin_read() as connection:
        write_labels(connection, "m1", tmp_path / "labels")

    assert [read_mask(path).sum() for path in sorted((tmp_path / "labels" / "masks").iterdir())] == [0, 24, 29]
    pixels = read_frame(tmp_path / "labels" / "images" / "frame-000000001.tif").pixels
    assert np.array_equal(pixels, make_site(0, [BOX])[0].pixels)


def test_released_database_is_continued(service, tmp_path):
    append_to_journal(tmp_path / "state", make_site(3, seq=10))  # it supersedes the inspection of die 3
    synchronise_service(service)
    undo_action(service.database, "reviewer1", 1)

    assert query_database(service, DEFECTS) == [(1, "unknown"), (2, "brücke"), (3, "unknown"), (5, "brücke")]
    assert query_database(service, "SELECT inspected_count, defect_count FROM wafers WHERE id = 1") == [(5, 4)]


def test_opened_database_has_the_tables_of_a_new_one(service, tmp_path):
    """A change to the tables needs a new format version, and a migration."""

    def describe_tables(directory):
        with closing(sqlite3.connect(directory / FILE_NAME)) as connection:
            query = (
                "SELECT item.name, field.name, field.type"
                " FROM sqlite_schema AS item LEFT JOIN pragma_table_info(item.name) AS field"
            )
            return set(connection.execute(query))

    ReviewDatabase(tmp_path / "new").close()

    assert describe_tables(tmp_path / "database") == describe_tables(tmp_path / "new")
