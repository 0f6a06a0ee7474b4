"""Keeps MIN_FREE_BYTES free on the database's disk, which a daemon's journal may share."""

import shutil
from pathlib import Path

from simref.core.errors import SimrefError
from simref.review.store.database import ReviewDatabase

MIN_FREE_BYTES = 256 * 2**20


def measure_headroom(database: ReviewDatabase, max_bytes: int) -> int:
    """Return how many more bytes may be stored, within `max_bytes` and MIN_FREE_BYTES."""
    file_bytes, reusable_bytes = _measure_pages(database)
    return min(max_bytes - file_bytes, _measure_spare_bytes(database.directory)) + reusable_bytes


def require_database_space(database: ReviewDatabase, byte_count: int) -> None:
    """Call this before a transaction. Its `byte_count` bytes go to the write-ahead log, and then to the file."""
    require_file_space(database.directory, 2 * byte_count - _measure_pages(database)[1])


def require_file_space(directory: Path, byte_count: int) -> None:
    if byte_count > (spare_bytes := _measure_spare_bytes(directory)):
        raise SimrefError(
            f"the review database's disk is full: {MIN_FREE_BYTES // 2**20} MB must stay free for a daemon;"
            f" free {(byte_count - spare_bytes) // 2**20 + 1:,} MB or more, or move --database"
        )


def _measure_spare_bytes(directory: Path) -> int:
    return shutil.disk_usage(directory).free - MIN_FREE_BYTES


def _measure_pages(database: ReviewDatabase) -> tuple[int, int]:
    """Return the size of the file, and that of its free pages."""
    with database.begin_read() as connection:
        page_bytes, page_count, free_page_count = (
            connection.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_size", "page_count", "freelist_count")
        )
    return page_count * page_bytes, free_page_count * page_bytes
