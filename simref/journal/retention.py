"""Deletes a journal's oldest results, and records which frames they belonged to."""

import sqlite3
from typing import NamedTuple

import msgspec

from simref.journal.schema import INSERT_LOSS, VALID_RESULT, JournalRow, Loss

PRUNE_BATCH_ROWS = 2000  # rows deleted in one transaction, for which a commit of results may have to wait
MAX_LOSS_ROWS = 100_000
JOURNAL_BYTES_PER_LOSS_ROW = 2048  # a row takes about 200 bytes, so losses take at most a tenth of a small journal


def get_used_bytes(database: sqlite3.Connection) -> int:
    query = "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count,"
    return database.execute(f"{query} pragma_page_size").fetchone()[0]


class PruningPlan(NamedTuple):
    """One batch of expired results."""

    losses_by_run: dict[str | None, list[Loss]]  # the losses that replace the results
    shared_runs: set[str]
    cutoff_time: float  # of the runs to delete
    is_oversized: bool  # no results remain, so other rows must be deleted
    max_loss_count: int


def plan_pruning(database: sqlite3.Connection, max_bytes: int, cutoff_time: float) -> PruningPlan:
    """Select one batch of the rows older than `cutoff_time` or in excess of `max_bytes`, oldest first."""
    excess_bytes = get_used_bytes(database) - max_bytes
    cursor = database.execute(
        "SELECT result_seq, time, run, seq, count, verdict, CAST(header AS BLOB), NULL, coalesce(length(pictures), 0)"
        f" FROM results WHERE {VALID_RESULT} ORDER BY result_seq LIMIT {PRUNE_BATCH_ROWS}"
    )
    losses_by_run: dict[str | None, list[Loss]] = {}
    shared_runs: set[str] = set()
    for *columns, thumbnail_bytes in cursor:
        row = JournalRow(*columns)
        if row.time >= cutoff_time and excess_bytes <= 0:
            break
        if row.run_key not in losses_by_run:
            shared_runs.update(*database.execute("SELECT run FROM runs WHERE run = ? AND shared", (row.run_key,)))
        losses, loss = losses_by_run.setdefault(row.run_key, []), Loss.from_row(row, "pruned")
        if not (losses and losses[-1].merge_loss(loss, row.run_key in shared_runs)):
            losses.append(loss)
        excess_bytes, cutoff_time = excess_bytes - len(row.header) - thumbnail_bytes, max(cutoff_time, row.time)
    cursor.close()
    max_loss_count = min(MAX_LOSS_ROWS, max_bytes // JOURNAL_BYTES_PER_LOSS_ROW)
    return PruningPlan(losses_by_run, shared_runs, cutoff_time, not losses_by_run and excess_bytes > 0, max_loss_count)


def delete_expired_rows(database: sqlite3.Connection, plan: PruningPlan) -> bool:
    """Apply `plan` in one transaction. Return True if more rows may need deleting."""
    _, _, cutoff_time, is_oversized, max_loss_count = plan
    with database:
        if plan.losses_by_run:
            _replace_with_losses(database, plan)
            _delete_oldest_losses(database, max_loss_count)
        expired_runs = database.execute(
            f"SELECT run FROM runs WHERE time < ? ORDER BY time LIMIT {PRUNE_BATCH_ROWS}",
            (float("inf") if is_oversized else cutoff_time,),
        ).fetchall()
        for table in "runs", "contexts":
            database.executemany(f"DELETE FROM {table} WHERE run = ?", expired_runs)
        if is_oversized and not expired_runs:
            _delete_oldest_losses(database, max_loss_count // 32)
            database.execute("DELETE FROM wafer_ends")
    return bool(plan.losses_by_run or expired_runs)


def _replace_with_losses(database: sqlite3.Connection, plan: PruningPlan) -> None:
    for run_key, losses in plan.losses_by_run.items():
        query = "SELECT * FROM losses WHERE run IS ? AND cause = 'pruned' ORDER BY first_result_seq DESC LIMIT 1"
        for columns in database.execute(query, (run_key,)).fetchall():
            previous = Loss(*columns)
            is_merged = previous.merge_loss(losses[0], run_key in plan.shared_runs)
            losses = [previous, *(losses[1:] if is_merged else losses)]
        database.executemany(INSERT_LOSS, map(msgspec.structs.astuple, losses))
        parameters = run_key, max(loss.stop for loss in losses)
        database.execute("UPDATE runs SET pruned = max(pruned, ?2) WHERE run = ?1", parameters)
        database.execute(
            "DELETE FROM contexts WHERE run = ?1 AND start < ?2 AND stop <= ?2", (run_key, losses[-1].stop)
        )
    last_result_seq = max(losses[-1].last_result_seq for losses in plan.losses_by_run.values())
    for table in "results", "wafer_ends":
        database.execute(f"DELETE FROM {table} WHERE result_seq <= ?", (last_result_seq,))


def _delete_oldest_losses(database: sqlite3.Connection, max_count: int) -> None:
    """Readers still report the results of a deleted loss, by their result_seq alone."""
    (loss_count,) = database.execute("SELECT count(*) FROM losses").fetchone()
    if loss_count > max_count:
        query = "DELETE FROM losses WHERE rowid IN (SELECT rowid FROM losses ORDER BY last_result_seq LIMIT ?)"
        database.execute(query, (loss_count - max_count * 9 // 10,))  # with a margin, so that the sort is infrequent
