"""The journal's tables, and the records that are stored in them."""

import sqlite3
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from simref.core.context_keys import normalise_context
from simref.core.errors import SimrefError
from simref.core.wafer_context import IDENTIFIER_KEYS

FORMAT_VERSION = 1
FILE_NAME = "journal.sqlite"
DAMAGED_FILE_NAME = "journal-damaged-{}.sqlite"
MAX_WAFER_KEY_BYTES = 1024
RUN_COLUMNS = "settled, received, total, before_jump, shared"

# Only `results` and `runs` are required in format 1. Running this script migrates a journal that lacks other tables, in
# one transaction. A release that does not know a table ignores it, so an upgrade can be rolled back.
NEWEST_TABLE = "wafer_ends"
SCHEMA = f"""
BEGIN;
CREATE TABLE IF NOT EXISTS results (
    result_seq INTEGER PRIMARY KEY AUTOINCREMENT,
    time REAL NOT NULL,           -- Unix seconds
    run TEXT,                     -- [source, run] as JSON; NULL if the result belongs to no frame
    seq INTEGER,
    count INTEGER NOT NULL,       -- of frames, from seq on
    verdict TEXT NOT NULL,
    header TEXT NOT NULL,         -- JSON, as published
    pictures BLOB                 -- MessagePack
);
CREATE TABLE IF NOT EXISTS runs (
    run TEXT PRIMARY KEY,
    time REAL NOT NULL,           -- of its last message
    settled INTEGER NOT NULL,
    received INTEGER NOT NULL,
    total INTEGER,
    before_jump INTEGER,
    shared INTEGER NOT NULL,
    pruned INTEGER NOT NULL DEFAULT 0  -- results below this seq may have been deleted by retention
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS runs_by_time ON runs (time);
CREATE TABLE IF NOT EXISTS contexts (  -- the frames in [start, stop) were received for this wafer
    run TEXT NOT NULL,
    start INTEGER NOT NULL,
    wafer TEXT NOT NULL,          -- lot, wafer, step and device as JSON
    stop INTEGER NOT NULL,
    PRIMARY KEY (run, start, wafer)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS losses (    -- results that were published, but are not in `results`
    first_result_seq INTEGER PRIMARY KEY,
    last_result_seq INTEGER NOT NULL,
    first_time REAL NOT NULL,
    last_time REAL NOT NULL,
    run TEXT,
    start INTEGER NOT NULL,
    stop INTEGER NOT NULL,
    wafer TEXT,                   -- NULL if unknown
    cause TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS losses_by_run ON losses (run);
CREATE TABLE IF NOT EXISTS wafer_ends (  -- end-of-wafer messages
    result_seq INTEGER NOT NULL,  -- of the last result before the message
    run TEXT NOT NULL,
    wafer TEXT NOT NULL,
    PRIMARY KEY (result_seq, run, wafer)
) WITHOUT ROWID;
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
INSERT_LOSS = "INSERT OR REPLACE INTO losses VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"
VALID_RUN = "json_valid(run) AND json_array_length(run) = 2"
# SQLite has no checksums, so a damaged cell can hold a value of any type.
VALID_RESULT = (
    "typeof(time) = 'real' AND time BETWEEN 0 AND 1e11 AND typeof(count) = 'integer'"
    f" AND (run IS NULL OR (typeof(seq) = 'integer' AND {VALID_RUN}))"
)

LossCause = Literal["pruned", "unstored"]


class JournalRow(NamedTuple):
    result_seq: int
    time: float
    run_key: str | None
    seq: int | None
    frame_count: int
    verdict: str
    header: bytes
    thumbnails: bytes | None


class RunState(msgspec.Struct, array_like=True):
    """The progress of one run of one source. The fields are columns of the `runs` table."""

    settled: int = 0  # every seq below this has a verdict, unless the stream is shared
    received: int = 0  # every seq below this is known to have been sent
    total: int | None = None  # the frame count in the sender's `end` message
    before_jump: int | None = None  # `settled` before the last message, if its seq jumped implausibly far
    shared: bool = False


class RunRow(NamedTuple):
    time: float
    state: RunState
    pruned_seq: int = 0


class ContextSpan(NamedTuple):
    """The frames in [start, stop) of a run were received for one wafer."""

    run_key: str
    start: int
    wafer_key: str
    stop: int


class WaferEnd(NamedTuple):
    """An end-of-wafer message, which followed the result `result_seq`."""

    result_seq: int
    run_key: str
    wafer_key: str


class _HeaderContext(msgspec.Struct):
    context: dict[str, Any] | None = None


def read_row_context(row: JournalRow) -> dict[str, Any] | None:
    """Decode only the `context` of the row's header. Raises ValueError if the header is damaged."""
    return msgspec.json.decode(row.header, type=_HeaderContext).context


class Loss(msgspec.Struct, array_like=True):
    """The results for the frames in [start, stop) of a run and wafer, which the journal does not hold."""

    first_result_seq: int
    last_result_seq: int
    first_time: float
    last_time: float
    run_key: str | None
    start: int
    stop: int
    wafer_key: str | None
    cause: LossCause

    @classmethod
    def from_row(cls, row: JournalRow, cause: LossCause) -> Loss:
        try:
            context = read_row_context(row)
            wafer_key = None if context is None and row.verdict == "missed" else make_wafer_key(context)
        except ValueError:  # a damaged header
            wafer_key = None
        start = row.seq or 0
        stop = start + row.frame_count
        return cls(row.result_seq, row.result_seq, row.time, row.time, row.run_key, start, stop, wafer_key, cause)

    def merge_loss(self, later: Loss, is_shared: bool) -> bool:
        """Extend this loss by `later`, of the same run, and return True if it is contiguous and of the same wafer."""
        if later.wafer_key != self.wafer_key:
            return False
        if self.run_key is None:  # such results belong to no frame, so only their number matters
            self.stop += later.stop - later.start
        elif later.start == self.stop or (is_shared and later.start > self.stop):
            self.stop = later.stop
        else:
            return False
        self.last_result_seq, self.last_time = later.last_result_seq, later.last_time
        return True


class Transaction(msgspec.Struct):
    """Changes that are stored together, so that a crash cannot lose or repeat a verdict."""

    rows: list[JournalRow] = []
    runs: dict[str, RunRow] = {}
    spans: list[ContextSpan] = []
    losses: list[Loss] = []
    wafer_ends: list[WaferEnd] = []
    thumbnails: dict[int, bytes] = {}  # by result_seq; each replaces those of a row that was committed earlier

    def __bool__(self) -> bool:
        return any(msgspec.structs.astuple(self))


def make_run_key(source: str, run: str | int) -> str:
    return msgspec.json.encode((source, run)).decode()


def make_wafer_key(context: dict[str, Any] | None) -> str | None:
    """Return the identifiers in `context` as JSON, or None if they exceed MAX_WAFER_KEY_BYTES."""
    if not context:
        return "{}"
    context = normalise_context(context)
    encoded = msgspec.json.encode({key: context[key] for key in IDENTIFIER_KEYS if key in context})
    return encoded.decode() if len(encoded) <= MAX_WAFER_KEY_BYTES else None


def parse_wafer_key(wafer_key: str | None) -> dict[str, Any] | None:
    """Return the `context` of a `missed` result: None unless an identifier is known."""
    return (msgspec.json.decode(wafer_key) or None) if wafer_key else None


def check_format(database: sqlite3.Connection, file: Path) -> None:
    """Raise SimrefError unless the database is empty or has FORMAT_VERSION."""
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version != FORMAT_VERSION and database.execute("SELECT 1 FROM sqlite_master").fetchone():
        raise SimrefError(
            f"{file} has journal format {version}, but this simref reads format {FORMAT_VERSION};"
            " use the release that wrote it, or another state directory"
        )


def open_read_only(file: Path) -> sqlite3.Connection:
    """Open another connection to a journal that this process has open for writing."""
    database = sqlite3.connect(f"{file.absolute().as_uri()}?mode=ro", uri=True)
    database.text_factory = decode_text
    return database


def decode_text(data: bytes) -> str:
    """A `text_factory` with which a damaged value does not fail the whole query."""
    return data.decode(errors="replace")


def is_damage_error(error: sqlite3.Error) -> bool:
    """Return whether `error` is caused by the file's contents or by a disk block that cannot be read."""
    code = getattr(error, "sqlite_errorcode", 0)
    read_errors = sqlite3.SQLITE_IOERR_READ, sqlite3.SQLITE_IOERR_CORRUPTFS
    if any(text in str(error) for text in ("no such table", "no such column", "no column named")):  # a damaged schema
        return True
    return code & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB) or code in read_errors


def list_damaged_files(state_directory: Path) -> list[Path]:
    """Return the files that were replaced because of damage, oldest first."""
    return sorted(state_directory.glob(DAMAGED_FILE_NAME.format("*")))
