"""Holds the transactions that the journal could not store, within a memory limit."""

from collections import deque
from collections.abc import Callable
from itertools import islice

import msgspec

from simref.journal.reserve import MAX_SUMMARY_BYTES
from simref.journal.schema import ContextSpan, Loss, RunRow, RunState, Transaction, WaferEnd

ENTRY_OVERHEAD_BYTES = 512  # the Python objects of a row, a run or a span
MAX_RETRY_GROUP_SIZE = 64  # transactions that are retried in one commit


class _Summary:
    """Transactions with their rows reduced to losses. Whatever exceeds MAX_SUMMARY_BYTES is omitted."""

    def __init__(self) -> None:
        self._runs: dict[str, RunRow] = {}
        self._spans: dict[tuple[str, int, str], ContextSpan] = {}
        self._losses: list[Loss] = []
        self._wafer_ends: list[WaferEnd] = []
        self._latest_losses: dict[str | None, Loss] = {}
        self._free_bytes = MAX_SUMMARY_BYTES

    def _allocate_bytes(self, entry: object) -> bool:
        self._free_bytes -= len(msgspec.msgpack.encode(entry)) + 32  # an entry's integers can grow later
        return self._free_bytes >= 0

    def add_transaction(self, transaction: Transaction) -> None:
        for loss in (
            *map(msgspec.structs.replace, transaction.losses),
            *(Loss.from_row(row, "unstored") for row in transaction.rows),
        ):
            if self._free_bytes < 0:  # a loss that is extended now would hide the result_seq of the omitted ones
                break
            latest, run = self._latest_losses.get(loss.run_key), transaction.runs.get(loss.run_key or "")
            if not (latest and latest.merge_loss(loss, bool(run and run.state.shared))) and self._allocate_bytes(loss):
                self._losses.append(loss)
                self._latest_losses[loss.run_key] = loss
        for run_key, run in transaction.runs.items():
            if run_key in self._runs or (self._free_bytes >= 0 and self._allocate_bytes((run_key, run))):
                self._runs[run_key] = run
        for span in transaction.spans:
            if span[:3] in self._spans:  # a frame that is sent again starts a shorter span
                self._spans[span[:3]] = max(span, self._spans[span[:3]])
            elif self._free_bytes >= 0 and self._allocate_bytes(span):
                self._spans[span[:3]] = span
        for wafer_end in transaction.wafer_ends:
            if self._free_bytes >= 0 and self._allocate_bytes(wafer_end):
                self._wafer_ends.append(wafer_end)

    def to_transaction(self) -> Transaction:
        spans = list(self._spans.values())
        return Transaction(runs=self._runs, spans=spans, losses=self._losses, wafer_ends=self._wafer_ends)


class RetryBuffer:
    """A queue of transactions. Beyond `limit_bytes`, the oldest are dropped, and only their losses are kept."""

    def __init__(self, limit_bytes: int) -> None:
        self.result_count = self.dropped_count = 0
        self._limit_bytes, self._used_bytes = limit_bytes, 0
        self._transactions: deque[Transaction] = deque()
        self._dropped, self._summary = _Summary(), _Summary()
        self.is_empty = True

    def add_transaction(self, transaction: Transaction) -> None:
        self.is_empty = False
        self._summary.add_transaction(transaction)
        self._transactions.append(transaction)
        self._used_bytes += _estimate_bytes(transaction)
        self.result_count += len(transaction.rows)
        while self._used_bytes > self._limit_bytes:
            oldest = self._pop_oldest()
            self._dropped.add_transaction(oldest)
            self.dropped_count += len(oldest.rows)

    def _pop_oldest(self) -> Transaction:
        transaction = self._transactions.popleft()
        self._used_bytes -= _estimate_bytes(transaction)
        self.result_count -= len(transaction.rows)
        return transaction

    def retry_transactions(self, store: Callable[..., None]) -> None:
        """Pass the transactions to `store`, oldest first. If it raises, those that were not stored are kept."""
        group_size = 1  # small at first, so that a retry on a disk that is still full is cheap
        try:
            while not self.is_empty:
                group = list(islice(self._transactions, group_size))
                store(self._dropped.to_transaction(), *group)
                self._dropped = _Summary()
                for _ in group:
                    self._pop_oldest()
                self.is_empty = not self._transactions
                group_size = min(2 * group_size, MAX_RETRY_GROUP_SIZE)
        finally:
            if group_size > 1:
                self._summary = _Summary()
                for transaction in self._transactions:
                    self._summary.add_transaction(transaction)

    def get_summary(self) -> Transaction:
        """Return the transaction to store instead of the buffer's contents if the process ends."""
        return self._summary.to_transaction()

    def get_run_state(self, run_key: str) -> RunState | None:
        run = self.get_summary().runs.get(run_key) if not self.is_empty else None
        return msgspec.structs.replace(run.state) if run else None


def _estimate_bytes(transaction: Transaction) -> int:
    row_bytes = sum(len(row.header) + len(row.thumbnails or b"") for row in transaction.rows)
    entry_count = 1 + sum(map(len, msgspec.structs.astuple(transaction)))
    return row_bytes + ENTRY_OVERHEAD_BYTES * entry_count
