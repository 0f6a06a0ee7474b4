"""Reads the effective results of one wafer's frames, without scanning the rest of the journal."""

import hashlib
from collections.abc import Iterator, Sequence

import msgspec

from simref.analysis.sites import build_site
from simref.core.result import Result
from simref.core.wafer_context import find_wafer_location
from simref.daemon.wafer_state import PendingWafer, Publication, WaferState
from simref.daemon.wafer_tracker import read_row_wafer
from simref.journal.schema import JournalRow
from simref.journal.tail import JournalEntry, JournalTail, decode_row
from simref.reporting.site_rules import SiteVisit, are_all_revisited

MISSING_REASON = "the journal has no result for this frame"


class WaferResults:
    """A frame's effective result is its latest inspection or else its latest failure. `digest` identifies them."""

    def __init__(self, tail: JournalTail, state: WaferState, wafer: PendingWafer) -> None:
        self._tail, self._key = tail, wafer.key
        self._ranges = state.list_result_ranges(wafer.wafer_id)
        effective: dict[tuple[str | None, int | None], tuple[int, bool, bytes]] = {}
        unreadable_count = sum(result_count for *_, result_count in self._ranges)
        for row in self._read_rows():
            if row.verdict != "missed" and read_row_wafer(row) == wafer.key and (entry := decode_row(row)):
                unreadable_count -= 1
                result, frame = entry[0], (row.run_key, row.seq)
                if result.is_inspected or frame not in effective or not effective[frame][1]:
                    effective[frame] = row.result_seq, result.is_inspected, _compute_result_digest(result)
        gaps = state.list_gaps(wafer.wafer_id)
        self.missing_count = wafer.lost_count + max(unreadable_count, 0) + sum(stop - start for _, start, stop in gaps)
        self.frame_count = len(effective)
        self._result_seqs = {result_seq for result_seq, *_ in effective.values()}
        digests = sorted(digest for *_, digest in effective.values())
        self.digest = hashlib.sha256(msgspec.msgpack.encode((digests, self.missing_count))).hexdigest()

    def _read_rows(self) -> Iterator[JournalRow]:
        after = 0
        for first_result_seq, last_result_seq, _ in self._ranges:
            for row in self._tail.read_rows(max(after, first_result_seq - 1)):
                if row.result_seq > last_result_seq:
                    break
                yield row
            after = max(after, last_result_seq)

    def find_repeated_inspection(self, publications: Sequence[Publication]) -> Publication | None:
        """Return the first of `publications` after which every earlier site was imaged again, as a monitor wafer's is.

        The later results are then an inspection of their own, in which an earlier verdict must not hide a failure.
        """
        visits: dict[int, SiteVisit] = {}
        for publication in publications:
            earlier_seqs = {result_seq for result_seq in self._result_seqs if result_seq <= publication.result_seq}
            later_seqs = self._result_seqs - earlier_seqs
            if earlier_seqs and len(later_seqs) >= len(earlier_seqs) + self.missing_count:
                visits = visits or self._read_visits()
                earlier, later = ([visits[seq] for seq in seqs & visits.keys()] for seqs in (earlier_seqs, later_seqs))
                if earlier and are_all_revisited(earlier, later):
                    return publication
        return None

    def _read_visits(self) -> dict[int, SiteVisit]:
        visits = {}
        for result, _ in self.read_entries():
            if result.result_seq and (location := find_wafer_location(result.context)):
                site, recipe_name = build_site(result, location), (result.recipe or {}).get("name", "")
                size_um = site.size_um if site else None
                visits[result.result_seq] = SiteVisit(location.anchor_um, size_um, result.is_inspected, recipe_name)
        return visits

    def read_entries(self) -> Iterator[JournalEntry]:
        """Yield the effective results, and then one `missed` result for all the frames that have none."""
        yield from filter(None, (decode_row(row) for row in self._read_rows() if row.result_seq in self._result_seqs))
        if self.missing_count:
            context = self._key._asdict()
            yield Result(verdict="missed", count=self.missing_count, context=context, reason=MISSING_REASON), None


def _compute_result_digest(result: Result) -> bytes:
    """A frame that is sent again with its seq, as after a crash, has the same digest unless its outcome differs."""
    detections = [(defect.box, defect.class_name) for defect in (*result.defects, *result.nuisances)]
    fields = result.source, result.run, result.seq, result.context, result.verdict, result.recipe, detections
    return hashlib.blake2b(msgspec.json.encode(fields, order="sorted"), digest_size=16).digest()
