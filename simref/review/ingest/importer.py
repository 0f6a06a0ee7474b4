"""Adds results to the review database."""

import sqlite3
import time
from collections.abc import Collection, Iterable
from datetime import date
from functools import cache
from typing import Any, NamedTuple

import msgspec

from simref.analysis.sites import build_site
from simref.core.result import Result
from simref.core.wafer_context import WaferKey, WaferLocation, find_wafer_location, parse_die_index, parse_wafer_key
from simref.journal.schema import make_run_key
from simref.reporting.thumbnails import Thumbnails
from simref.reporting.wafer_sites import CANDIDATE_KEY, parse_time
from simref.review.ingest.hashing import compute_result_digest
from simref.review.ingest.supersession import locate_site, resolve_frame, retire_defects
from simref.review.store.classes import register_class
from simref.review.store.defect_rows import insert_defect
from simref.review.store.geometry import WaferGeometry
from simref.review.store.recipes import add_recipe_name

MAX_FRAME_COUNT = 10**12  # a corrupt `seq` can make a gap of any size, and sums must fit in 64 bits
MAX_INTEGER = 2**63 - 1
MAX_NAME_LENGTH = 200
NO_SITE = dict.fromkeys(("site_key", "site_x_um", "site_y_um"))
MAX_PIXEL_SIZE_NM = 1e9  # a sender may state any size, and areas must stay finite


class SourceEntry(NamedTuple):
    source_index: int | None  # the result_seq or the line number
    time: float
    result: Result
    header: bytes
    thumbnails: Thumbnails | None = None
    has_pixels: bool = False

    def estimate_bytes(self) -> int:
        """Return roughly how much the database grows by when the entry is imported."""
        images = self.thumbnails or Thumbnails()
        return 2 * len(self.header) + len(images.mask) + len(images.atlas)


def import_entries(
    connection: sqlite3.Connection, source_id: int, entries: Iterable[SourceEntry], followed_ids: Collection[int]
) -> None:
    """Add `entries` in the caller's transaction. `followed_ids` are the sources that are being followed."""
    importer = _Importer(connection, source_id, followed_ids)
    for entry in entries:
        importer.add_entry(entry)
    importer.store_wafer_extents()


class _Importer:
    """Caches row ids, so it must not outlive its transaction."""

    def __init__(self, connection: sqlite3.Connection, source_id: int, followed_ids: Collection[int]) -> None:
        self._connection, self._source_id, self._followed_ids = connection, source_id, followed_ids
        self._get_row_id = cache(self._find_or_insert_row)
        self._get_recipe_id = cache(lambda name, sha256: add_recipe_name(connection, name, sha256))
        self._register_class = cache(lambda *values: register_class(connection, *values))
        self._times: dict[int, list[float]] = {}
        self._seqs: dict[tuple[int, int], list[int]] = {}
        self._locations: dict[int, WaferLocation] = {}

    def _find_or_insert_row(self, table: str, **values: Any) -> int:
        condition = " AND ".join(f"{column} = :{column}" for column in values)
        if row := self._connection.execute(f"SELECT id FROM {table} WHERE {condition}", values).fetchone():
            return row[0]
        return self._insert_row(table, values)

    def _insert_row(self, table: str, values: dict[str, Any]) -> int:
        query = f"INSERT INTO {table} ({', '.join(values)}) VALUES (?{', ?' * (len(values) - 1)})"
        return self._connection.execute(query, tuple(values.values())).lastrowid or 0

    def add_entry(self, entry: SourceEntry) -> None:
        connection, result = self._connection, entry.result
        if not all(0 < (size or 1) < MAX_PIXEL_SIZE_NM for size in (result.pixel_size_nm, result.pixel_height_nm)):
            result = result.copy_with(pixel_size_nm=None, pixel_height_nm=None)
            entry = entry._replace(result=result)
        digest = compute_result_digest(result)
        query = "SELECT * FROM frames WHERE time = ? AND digest = ?"
        if (existing := connection.execute(query, (entry.time, digest)).fetchone()) and not (
            existing["source_id"] == self._source_id and existing["source_index"] != entry.source_index
        ):
            self._adopt_frame(dict(existing), entry)
            return
        location = find_wafer_location(result.context)
        frame = self._build_frame(entry, digest, location)
        later_rows = resolve_frame(connection, frame)
        frame["id"] = self._insert_row("frames", frame)
        # The overview is twenty times the size of the rest, and is read from the journal when it is needed.
        thumbnails = entry.thumbnails and msgspec.msgpack.encode(
            msgspec.structs.replace(entry.thumbnails, overview=b"")
        )
        connection.execute("INSERT INTO records VALUES (?, ?, ?)", (frame["id"], entry.header, thumbnails))
        for defects, is_nuisance in (result.defects, False), (result.nuisances, True):
            for defect in defects:
                insert_defect(
                    connection, frame | {"is_current": True}, result, location, defect, is_nuisance=is_nuisance
                )
                if defect.class_name:
                    self._register_class(defect.class_name, is_nuisance, defect.class_number)
        for later in later_rows:
            retire_defects(connection, frame, later)

        self._times.setdefault(frame["wafer_id"], []).append(entry.time)
        if frame["run_id"] is not None:
            self._seqs.setdefault((frame["wafer_id"], frame["run_id"]), []).extend((frame["seq"], frame["last_seq"]))
        if location:
            self._locations.setdefault(frame["wafer_id"], location)

    def _adopt_frame(self, frame: dict[str, Any], entry: SourceEntry) -> None:
        """The result was imported before its directory was moved or rewritten. It keeps its URL and judgements."""
        if frame["source_id"] in self._followed_ids:
            return
        self._connection.execute(
            "UPDATE frames SET source_id = ?, source_index = ?, has_pixels = has_pixels OR ? WHERE id = ?",
            (self._source_id, entry.source_index, entry.has_pixels, frame["id"]),
        )
        self._connection.execute("UPDATE records SET header = ? WHERE frame_id = ?", (entry.header, frame["id"]))
        if not frame["is_current"] and frame["frame_count"]:
            frame["source_id"] = self._source_id
            later_rows = resolve_frame(self._connection, frame)
            self._connection.execute("UPDATE frames SET is_current = :is_current WHERE id = :id", frame)
            query = "UPDATE defects SET is_current = score IS NOT NULL OR judgement_id IS NOT NULL WHERE frame_id = ?"
            self._connection.execute(query, (frame["id"],))
            for later in later_rows:
                retire_defects(self._connection, frame, later)

    def _build_frame(self, entry: SourceEntry, digest: int, location: WaferLocation | None) -> dict[str, Any]:
        result, frame_count = entry.result, min(max(entry.result.count or 1, 1), MAX_FRAME_COUNT)
        lot, name, step = (text[:MAX_NAME_LENGTH] for text in self._get_wafer_key(result, location))
        day = "" if name else date.fromtimestamp(entry.time).isoformat()
        run_id = seq = last_seq = None
        if result.source is not None and result.run is not None and result.seq is not None:
            run_id = self._get_row_id("runs", key=make_run_key(result.source, result.run))
            seq, last_seq = min(result.seq, MAX_INTEGER), min(result.seq + frame_count - 1, MAX_INTEGER)
        area_px = result.inspected[2] * result.inspected[3] if result.is_inspected and result.inspected else 0
        pixel_area_um2 = (result.pixel_size_nm or 0) * (result.pixel_height_nm or result.pixel_size_nm or 0) / 1e6
        die = (location or parse_die_index(result.context)) if frame_count == 1 else None
        site = location and build_site(result, location)
        site_box = (*site.origin_um, *site.size_um) if site else (None,) * 4
        # Several images of an inspector's candidate are views of it, of which none supersedes another.
        is_one_site = frame_count == 1 and CANDIDATE_KEY not in (result.context or ())
        return dict(
            zip(("left_um", "bottom_um", "width_um", "height_um"), site_box, strict=True),
            source_id=self._source_id,
            source_index=entry.source_index,
            digest=digest,
            time=entry.time,
            wafer_id=self._get_row_id("wafers", lot=lot, name=name, step=step, day=day),
            setup_id=self._get_setup_id(result, area_px),
            run_id=run_id,
            seq=seq,
            last_seq=last_seq,
            frame_count=frame_count,
            verdict=result.verdict,
            is_inspected=result.is_inspected,
            score=result.score,
            acquired_at=parse_time(result.acquired_at),
            **(locate_site(location) if location and is_one_site else NO_SITE),
            die_x=die and die.die_x,
            die_y=die and die.die_y,
            area_um2=area_px * pixel_area_um2,
            has_pixels=entry.has_pixels,
        )

    @staticmethod
    def _get_wafer_key(result: Result, location: WaferLocation | None) -> WaferKey:
        return WaferKey(location.lot, location.wafer, location.step) if location else parse_wafer_key(result.context)

    def _get_setup_id(self, result: Result, area_px: int) -> int | None:
        if not result.recipe:
            return None
        recipe_id = self._get_recipe_id(result.recipe.get("name", ""), result.recipe.get("sha256", ""))
        rate = float((result.settings or {}).get("false_alarm_rate", 0))
        return self._get_row_id("setups", recipe_id=recipe_id, false_alarm_rate=rate, area_px=area_px)

    def store_wafer_extents(self) -> None:
        connection = self._connection
        connection.executemany(
            "UPDATE wafers SET first_time = min(first_time, ?), last_time = max(last_time, ?), imported_at = ?"
            " WHERE id = ?",
            [(min(times), max(times), time.time(), wafer_id) for wafer_id, times in self._times.items()],
        )
        connection.executemany(
            "INSERT INTO wafer_runs VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET"
            " first_seq = min(first_seq, excluded.first_seq), last_seq = max(last_seq, excluded.last_seq)",
            [(*key, min(seqs), max(seqs)) for key, seqs in self._seqs.items()],
        )
        connection.executemany(
            "UPDATE wafers SET geometry = ? WHERE id = ? AND geometry IS NULL",
            [
                (msgspec.json.encode(WaferGeometry.from_location(location)).decode(), wafer_id)
                for wafer_id, location in self._locations.items()
            ],
        )
