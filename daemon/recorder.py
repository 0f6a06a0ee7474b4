"""Numbers results, commits them to the journal in groups, and publishes them after the commit."""

import logging
import time
from contextlib import ExitStack
from datetime import UTC, datetime

import msgspec
import zmq

from simref.core.result import Result
from simref.daemon.config import Config
from simref.daemon.message import QueuedMessage, ResultRecord
from simref.daemon.metrics import Metrics
from simref.daemon.overview_renderer import OverviewRenderer
from simref.daemon.sequence_tracker import Gap, SequenceTracker
from simref.daemon.throttled_log import ThrottledLog
from simref.daemon.work_queue import WorkQueue
from simref.inspection.fault_isolation import report_frame_failure
from simref.journal.schema import JournalRow, WaferEnd, make_wafer_key, parse_wafer_key
from simref.journal.writer import STORAGE_ERRORS, Journal
from simref.transport.connection_monitor import ConnectionMonitor
from simref.transport.keys import Keys
from simref.transport.wire import FrameHeader, FrameIdentity

log = logging.getLogger(__name__)

COMMIT_GROUP_SIZE = 512
SEND_HIGH_WATER_MARK = 10_000  # results that ZeroMQ buffers for each slow subscriber before it drops them
# Under load, results then share one flush to disk; a single result is committed at once.
MIN_COMMIT_INTERVAL_S = 0.01
COLLECT_TIMEOUT_S = 0.05  # bounds the delay until the journal records the receipt of a frame that is still queued
LINGER_MS = 2000

# Precomputed as int, because enum arithmetic costs more than the send.
_SEND_MORE_FLAGS, _SEND_LAST_FLAGS = int(zmq.SNDMORE | zmq.DONTWAIT), int(zmq.DONTWAIT)


class Recorder:
    def __init__(
        self,
        context: zmq.Context,
        config: Config,
        keys: Keys | None,
        journal: Journal,
        queue: WorkQueue,
        metrics: Metrics,
        overviews: OverviewRenderer,
    ) -> None:
        self._config, self._journal, self._queue, self._metrics = config, journal, queue, metrics
        self._tracker = SequenceTracker(journal, config.shared_stream)
        self._overviews, self._error_log = overviews, ThrottledLog(log)
        self._wafer_ends: list[WaferEnd] = []  # for the next transaction
        self._journal_failing = False
        endpoint = config.results_endpoint
        self._socket = context.socket(zmq.PUB if endpoint.pattern == "pub" else zmq.PUSH)
        self._socket.sndhwm = SEND_HIGH_WATER_MARK
        self._socket.maxmsgsize = 4096  # subscribers send only handshakes and subscriptions
        self._socket.linger = LINGER_MS
        with ExitStack() as stack:
            stack.enter_context(self._socket)
            stack.callback(ConnectionMonitor(self._socket, endpoint).stop, self._socket)  # it disconnects dead hosts
            endpoint.attach_socket(self._socket, keys)
            self.close = stack.pop_all().close

    def run(self) -> None:
        self._commit_and_publish([_make_missed_record(gap) for gap in self._tracker.recover_gaps()])
        while not self._queue.is_drained:
            messages, new_messages = self._queue.collect_finished(COMMIT_GROUP_SIZE, COLLECT_TIMEOUT_S)
            started_at = time.monotonic()
            self._record_receipts(new_messages)
            if messages or new_messages:
                self._commit_and_publish(self._collect_records(messages))
            elif self._journal_failing or self._overviews.has_completed:
                self.commit_pending()
            if messages:
                self._queue.release_messages(messages)
            if 0 < len(messages) < COMMIT_GROUP_SIZE:
                time.sleep(max(0.0, started_at + MIN_COMMIT_INTERVAL_S - time.monotonic()))

    def commit_pending(self) -> None:
        """Store what awaits a retry, and any completed overviews. Call it once more after `run` has returned."""
        self._commit_rows([], time.time())

    def _record_receipts(self, messages: list[QueuedMessage]) -> None:
        for message in messages:
            header = message.identity
            if message.run_key and header.seq is not None:
                self._tracker.record_received_frame(message.run_key, header.seq, header.context)
            elif message.run_key and isinstance(header, FrameHeader):
                self._tracker.record_sent_count(message.run_key, header.end or header.end_wafer or 0)

    def _collect_records(self, messages: list[QueuedMessage]) -> list[ResultRecord]:
        """Return the records of `messages`, each after a `missed` record for any gap in `seq` that it reveals."""
        records: list[ResultRecord] = []
        for message in messages:
            header, run_key, gap = message.identity, message.run_key, None
            if run_key and header.seq is not None:
                gap = self._tracker.record_frame(run_key, header.seq)
            elif run_key and isinstance(header, FrameHeader):
                if header.end_wafer is None:
                    gap = self._tracker.record_end(run_key, header.end or 0)
                else:
                    gap = self._tracker.record_wafer_end(run_key, header.end_wafer)
                    if wafer_key := make_wafer_key(header.context):
                        result_seq = self._journal.last_result_seq + len(records) + bool(gap)
                        self._wafer_ends.append(WaferEnd(result_seq, run_key, wafer_key))
            if gap:
                records.append(_make_missed_record(gap))
            if message.record:
                records.append(message.record)
        return records

    def _commit_and_publish(self, records: list[ResultRecord]) -> None:
        started_at, now = time.monotonic(), time.time()
        timestamp = datetime.fromtimestamp(now, UTC).isoformat(timespec="milliseconds")
        results, rows, masks = [], [], []
        for result_seq, record in enumerate(records, self._journal.last_result_seq + 1):
            try:
                result, row = self._make_journal_row(record, result_seq, now, timestamp)
            except TypeError as error:  # an inspector bug, such as a NumPy scalar in a field, must fail only its frame
                record = _make_unencodable_record(record, error)
                result, row = self._make_journal_row(record, result_seq, now, timestamp)
            results.append(result)
            rows.append(row)
            masks.append(record.thumbnails.mask if record.thumbnails else b"")
        journaled = self._commit_rows(rows, now)
        self._metrics.observe_results(results, journaled, time.monotonic() - started_at)
        for result, row, mask_png in zip(results, rows, masks, strict=True):
            header = row.header if journaled else result.copy_with(journaled=False).encode_header()
            try:
                self._socket.send(result.verdict.encode(), _SEND_MORE_FLAGS)
                self._socket.send(header, _SEND_MORE_FLAGS)
                self._socket.send(mask_png, _SEND_LAST_FLAGS)
            except zmq.Again:  # PUSH with a slow or disconnected reader; PUB drops silently instead
                continue
        for record, result in zip(records, results, strict=True):
            for callback in record.callbacks:
                callback(result)

    def _make_journal_row(
        self, record: ResultRecord, result_seq: int, now: float, timestamp: str
    ) -> tuple[Result, JournalRow]:
        """Return the result with the daemon's fields set, and its row."""
        result = record.result.copy_with(
            daemon=self._config.name, result_seq=result_seq, time=timestamp, journaled=True
        )
        header = result.encode_header()
        thumbnails = msgspec.msgpack.encode(record.thumbnails) if record.thumbnails else None
        return result, JournalRow(
            result_seq, now, record.run_key, result.seq, result.count or 1, result.verdict, header, thumbnails
        )

    def _commit_rows(self, rows: list[JournalRow], now: float) -> bool:
        """Store any results that await a retry, and then `rows`. Return whether all of them are stored."""
        transaction = self._tracker.take_changes(now)
        transaction.rows, transaction.wafer_ends, self._wafer_ends = rows, self._wafer_ends, []
        transaction.thumbnails = self._overviews.take_completed()
        try:
            self._journal.commit(transaction)
        except STORAGE_ERRORS as error:
            self._journal_failing = True
            message = "results are being published but NOT JOURNALED: %s; check the disk of the state directory %s"
            self._error_log.log_error(message, error, self._config.state)
            return False
        if self._journal_failing:
            dropped_count = self._journal.retry_buffer.dropped_count
            log.warning("journal writes resumed; %d results have exceeded retry_mb since start-up", dropped_count)
            self._journal_failing = False
        return True


def _make_missed_record(gap: Gap) -> ResultRecord:
    source, run = msgspec.json.decode(gap.run_key)
    result = Result(
        verdict="missed",
        source=source,
        run=run,
        seq=gap.seq,
        count=gap.frame_count,
        reason=gap.reason,
        context=parse_wafer_key(gap.wafer_key),
    )
    return ResultRecord(gap.run_key, result)


def _make_unencodable_record(record: ResultRecord, error: TypeError) -> ResultRecord:
    """Return an `error` record for the frame of a result that JSON cannot encode."""
    reason = report_frame_failure(error, f"frame {record.result.seq} of run {record.run_key}")
    fields = {name: getattr(record.result, name) for name in (*FrameIdentity.__struct_fields__, "latency_ms")}
    return ResultRecord(record.run_key, Result(verdict="error", reason=reason, **fields))
