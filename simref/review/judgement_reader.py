"""Applies the judgements in review databases to results that were read from a journal."""

import dataclasses
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from msgspec.structs import replace

from simref.core.care_areas import box_to_slices
from simref.core.errors import SimrefError
from simref.core.frame import Frame
from simref.core.result import Result
from simref.reporting.thumbnails import Thumbnails, render_thumbnails
from simref.review.defect_masks import compose_reviewed_mask
from simref.review.frame_images import FrameImages, read_frame_images
from simref.review.ingest.hashing import compute_result_digest
from simref.review.rendering import lacks_close_ups
from simref.review.reviewed_results import apply_judgements
from simref.review.store.database import open_read_only
from simref.review.store.frames import get_frame

_JUDGED_FRAMES = """
    SELECT digest, json_extract(CAST(header AS TEXT), '$.time'), max(actions.time), frames.id
    FROM defects CROSS JOIN frames ON frames.id = defects.frame_id CROSS JOIN records ON records.frame_id = frames.id
    CROSS JOIN judgements ON judgements.id = judgement_id CROSS JOIN actions ON actions.id = action_id
    WHERE judgement_id IS NOT NULL GROUP BY defects.frame_id
"""


class JudgementReader:
    """The databases may be in use. If several have judged a frame, the one with the latest judgement applies."""

    def __init__(self, database_directories: Sequence[Path]) -> None:
        self.judged_count = 0  # of the results that `apply_judgements` has changed
        rows: list[tuple] = []
        for directory in database_directories:
            with _read_snapshot(directory) as connection:
                rows += [(*row, directory) for row in connection.execute(_JUDGED_FRAMES)]
        self._frames: dict[tuple[int, str | None], tuple[Path, int]] = {
            (digest, time): (directory, frame_id)
            for digest, time, _, frame_id, directory in sorted(rows, key=lambda row: row[2])
        }
        self._times = {time for _, time in self._frames}  # so that few results need their digest

    def apply_judgements(
        self, result: Result, thumbnails: Thumbnails | None
    ) -> tuple[Result, Thumbnails | None, Frame | None]:
        """Return the result and its thumbnails as reviewed, and the pixels that its judgements rest on."""
        key = (compute_result_digest(result), result.time) if result.time in self._times else None
        if key is None or key not in self._frames:
            return result, thumbnails, None
        directory, frame_id = self._frames[key]
        self.judged_count += 1
        with _read_snapshot(directory) as connection:
            images = read_frame_images(connection, get_frame(connection, frame_id))
            result = apply_judgements(connection, frame_id, result)
            if images is None:  # the stored mask and overview may show a nuisance as a defect
                return result, thumbnails and replace(thumbnails, mask=b"", overview=b""), None
            mask = compose_reviewed_mask(connection, frame_id, images.mask, images.frame.pixels.shape)
        thumbnails = _render_reviewed_thumbnails(result, thumbnails, images._replace(mask=mask))
        return result, thumbnails, None if images.is_preview else images.frame


def _render_reviewed_thumbnails(result: Result, stored: Thumbnails | None, images: FrameImages) -> Thumbnails | None:
    reference = images.reference
    if reference is not None and result.inspected:
        reference = reference[box_to_slices(result.inspected)]
    result = dataclasses.replace(result, mask=images.mask if result.defects else None, reference=reference)
    rendered = render_thumbnails(images.frame, result)
    if stored and rendered and not lacks_close_ups(result, stored):  # they are sharper than those of a preview
        return replace(stored, mask=rendered.mask, overview=rendered.overview)
    return rendered


@contextmanager
def _read_snapshot(directory: Path) -> Iterator[sqlite3.Connection]:
    """A snapshot is brief, because the application's write-ahead log grows while one is open."""
    try:
        with closing(open_read_only(directory)) as connection:
            yield connection
    except (sqlite3.Error, SimrefError) as error:
        raise SimrefError(
            f"cannot read the judgements in {directory}: {error}; pass --no-judgements to export without them"
        ) from error
