"""Deletes old wafers from the review database. A wafer with a judgement is never deleted."""

import os
from pathlib import Path

from simref.journal.pixel_files import list_stored_result_seqs
from simref.review.store.database import JSON_LIST, ReviewDatabase, encode_list

FRAMES_PER_TRANSACTION = 2000


def delete_expired_frames(database: ReviewDatabase, cutoff_time: float) -> bool:
    """Delete part of the oldest wafer that was last added to before `cutoff_time`. Return whether there was one."""
    with database.begin_write() as connection:
        wafer = connection.execute(
            "SELECT id FROM wafers WHERE imported_at < ? AND NOT reviewed_count AND id NOT IN"
            " (SELECT wafer_id FROM judgements CROSS JOIN defects ON defects.id = defect_id)"
            " ORDER BY imported_at, id LIMIT 1",
            (cutoff_time,),
        ).fetchone()
        if wafer is None:
            return False
        query = "SELECT id FROM frames WHERE wafer_id = ? LIMIT ?"
        frame_ids = [row[0] for row in connection.execute(query, (wafer["id"], FRAMES_PER_TRANSACTION))]
        for statement in (
            "DELETE FROM features WHERE defect_id IN (SELECT id FROM defects WHERE frame_id IN {})",
            "UPDATE defects SET is_current = 0 WHERE frame_id IN {}",
            "DELETE FROM defects WHERE frame_id IN {}",
            "DELETE FROM records WHERE frame_id IN {}",
            "DELETE FROM retained_frames WHERE frame_id IN {}",
            "UPDATE frames SET is_current = 0 WHERE id IN {}",  # so that the triggers subtract them
            "DELETE FROM frames WHERE id IN {}",
        ):
            connection.execute(statement.format(JSON_LIST), (encode_list(frame_ids),))
        if len(frame_ids) < FRAMES_PER_TRANSACTION:
            for table in "wafer_runs", "class_counts", "die_counts", "patterns":
                connection.execute(f"DELETE FROM {table} WHERE wafer_id = ?", (wafer["id"],))
            connection.execute("DELETE FROM wafers WHERE id = ?", (wafer["id"],))
    return True


def forget_pruned_pixels(database: ReviewDatabase) -> None:
    """Clear `has_pixels` where a daemon has pruned the pixels, which it does oldest first."""
    with database.begin_read() as connection:
        sources = connection.execute("SELECT id, path FROM sources WHERE kind = 'journal'").fetchall()
    for source_id, path in sources:
        if first_seq := next(list_stored_result_seqs(Path(os.fsdecode(path))), None):
            with database.begin_write() as connection:
                connection.execute(
                    "UPDATE frames INDEXED BY frames_with_pixels SET has_pixels = 0 WHERE has_pixels AND source_id = ?"
                    " AND source_index < ? AND id NOT IN (SELECT frame_id FROM retained_frames)",
                    (source_id, first_seq),
                )
