"""Streams small frames through the real daemon under all faults at once, and audits its journal.

The faults are queue overload, sender restarts, malformed messages, reloads, full-disk periods and SIGKILLs. The kills
are in the first half, so that the second half shows the memory use of one long-lived process.
"""

import json
import random
import signal
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import zmq
from daemon_process import TIMEOUT_S, Daemon
from fake_inspector import query_journal

from simref.journal.reader import read_journals
from simref.journal.schema import make_run_key
from simref.simulator.sem import Simulator
from simref.transport import wire

SOURCES = ("sem-1", "sem-2", "sem-3")
QUEUE_MB = 2
RETRY_MB = 0.1  # less than a full-disk period produces, so that some results are dropped
MALFORMED_FRACTION = 0.01


@dataclass(frozen=True, slots=True)
class AuditResult:
    problems: list[str]
    verdicts: Counter[str]  # frame counts
    run_count: int
    malformed_count: int
    published_count: int  # results that a subscriber received, and that were compared with the journal
    retried_count: int  # results that were published during a full-disk period, and stored later
    unstored_count: int  # frames whose results were dropped, and that count as missed
    late_verdict_count: int  # frames with no verdict until `end` messages were repeated
    peak_queue_fraction: float  # as a fraction of `queue_mb`
    memory_mb: list[int]  # resident memory of the last daemon process, at regular intervals


class _Senders:
    def __init__(self, context: zmq.Context, address: str, frames: Sequence[np.ndarray], run_length: int) -> None:
        self.frame_counts: dict[tuple[str, int], int] = {}
        self.malformed: set[tuple[str, int]] = set()
        self._context, self._address, self._frames, self._run_length = context, address, frames, run_length
        self._sockets: dict[str, zmq.Socket] = {}
        self._current_runs: dict[str, int] = {}
        self._random = random.Random(0)
        for source in SOURCES:
            self._restart_source(source)

    def _restart_source(self, source: str) -> None:
        if source in self._sockets:
            self._send_end(source, self._current_runs[source])
            self._sockets[source].close(linger=TIMEOUT_S * 1000)
        socket = self._sockets[source] = self._context.socket(zmq.PUSH)
        socket.sndhwm, socket.sndbuf, socket.sndtimeo = 8, 65_536, TIMEOUT_S * 1000
        socket.connect(self._address)
        self._current_runs[source] = len(self.frame_counts)
        self.frame_counts[source, self._current_runs[source]] = 0

    def _send_end(self, source: str, run: int) -> None:
        self._sockets[source].send_multipart(wire.encode_end_message(source, run, self.frame_counts[source, run]))

    def send_frame(self) -> None:
        source = self._random.choice(SOURCES)
        run = self._current_runs[source]
        seq = self.frame_counts[source, run]
        parts = wire.encode_frame_message(self._random.choice(self._frames), source=source, run=run, seq=seq)
        if self._random.random() < MALFORMED_FRACTION:
            self.malformed.add((make_run_key(source, run), seq))
            parts = self._corrupt_message(*map(bytes, parts))
        self._sockets[source].send_multipart(parts)
        self.frame_counts[source, run] += 1
        if self._random.random() < 1 / self._run_length:
            self._restart_source(source)

    def _corrupt_message(self, topic: bytes, header: bytes, pixels: bytes) -> list[wire.MessagePart]:
        changes = ({"v": 2}, {"dtype": "float32"}, {"recipe": "../other"}, {"encoding": "file"}, {"shape": [2**40] * 2})
        altered = [[topic, json.dumps(json.loads(header) | change).encode(), pixels] for change in changes]
        return self._random.choice(
            [[topic], [topic, header], [topic, header[:-9], pixels], [topic, header, pixels[:-1]], *altered]
        )

    def send_end_messages(self, include_earlier_runs: bool) -> None:
        for source, run in self.frame_counts if include_earlier_runs else self._current_runs.items():
            self._send_end(source, run)


def run_fault_injection(
    recipe: Path,
    directory: Path,
    frame_count: int,
    kill_count: int,
    reload_count: int,
    full_disk_count: int,
    side_px: int = 64,
) -> AuditResult:
    """Send `frame_count` frames of `side_px` × `side_px`, and audit the journal that is left in `directory`."""
    simulator = Simulator("lines", 0)
    images = [simulator.generate_frame(index, (side_px, side_px), index % 16 == 0).pixels for index in range(64)]
    rng = random.Random(1)
    kill_indices = {round((index + rng.uniform(0.5, 1)) * frame_count / 2 / kill_count) for index in range(kill_count)}
    reload_indices = {round((index + 0.5) * frame_count / reload_count) for index in range(reload_count)}
    # Each period lasts a quarter of its interval. The first kill is inside one more period.
    full_disk_interval = frame_count // max(1, full_disk_count)
    full_disk_starts = {index * full_disk_interval + full_disk_interval // 2 for index in range(full_disk_count)}
    full_disk_stops = {start + full_disk_interval // 4 for start in full_disk_starts}
    if kill_indices and full_disk_count:
        full_disk_starts.add(max(0, min(kill_indices) - full_disk_interval // 4))
    memory_mb, peak_queue_fraction, published, stop_event = [], 0.0, [], threading.Event()

    with (
        zmq.Context() as context,
        Daemon(directory, recipes=[recipe.absolute()], queue_mb=QUEUE_MB, retry_mb=RETRY_MB) as daemon,
    ):
        context.linger = 0
        subscriber_thread = threading.Thread(
            target=_collect_headers, args=(daemon.results, published, stop_event), daemon=True
        )
        subscriber_thread.start()
        senders = _Senders(context, daemon.frames_address, images, run_length=max(1, frame_count // 40))
        for frame_index in range(frame_count):
            senders.send_frame()
            if frame_index in full_disk_starts or frame_index in full_disk_stops:
                daemon.set_disk_full(frame_index in full_disk_starts)
            if frame_index in reload_indices:
                daemon.configure(false_alarm_rate=rng.uniform(0.001, 0.002))  # or the recipe would not be reopened
                daemon.process.send_signal(signal.SIGHUP)
            if frame_index in kill_indices:
                daemon.kill()
                daemon.start()
            if frame_index > frame_count // 2 and frame_index % (frame_count // 20) == frame_count // 20 - 1:
                memory_mb.append(round(daemon.get_metric("process_resident_memory_bytes") / 2**20))
                peak_queue_fraction = max(
                    peak_queue_fraction, daemon.get_metric("simref_queue_bytes") / (QUEUE_MB * 2**20)
                )

        def drain_queue(include_earlier_runs: bool) -> None:
            senders.send_end_messages(include_earlier_runs)
            time.sleep(1)
            daemon.wait_until(lambda: _is_idle(daemon), "the queue to empty")

        # A kill can lose a run's `end` message and its last frames while they are still in the socket buffers.
        drain_queue(include_earlier_runs=False)
        late_verdict_count = frame_count - _count_exported_frames(daemon.state).total()
        drain_queue(include_earlier_runs=True)
        exit_status = daemon.stop()
        stop_event.set()
        subscriber_thread.join()
        context.destroy()

    rows = _read_journal_rows(daemon.state)
    problems = [f"the daemon's exit status was {exit_status}"] if exit_status else []
    losses = query_journal(daemon.state, "SELECT run, start, stop, first_result_seq, last_result_seq FROM losses")
    problems += _find_problems(rows, losses, senders, published)
    verdicts = _count_exported_frames(daemon.state)
    if verdicts.total() != frame_count:
        problems.append(f"the export has {verdicts.total()} frames, but {frame_count} were sent")
    unjournaled_seqs = {header["result_seq"] for header in map(json.loads, published) if not header["journaled"]}
    return AuditResult(
        problems,
        verdicts,
        len(senders.frame_counts),
        len(senders.malformed),
        len(published),
        len(unjournaled_seqs & {row[4] for row in rows}),
        sum(stop - start for key, start, stop, *_ in losses if key),
        late_verdict_count,
        peak_queue_fraction,
        memory_mb,
    )


def _is_idle(daemon: Daemon) -> bool:
    return daemon.get_metric("simref_last_frame_age_seconds") > 1 and not daemon.get_metric("simref_queue_frames")


def _collect_headers(address: str, headers: list[bytes], stop_event: threading.Event) -> None:
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.subscribe(b"")
        socket.connect(address)
        while not stop_event.is_set():
            while socket.poll(100):
                headers.append(socket.recv_multipart()[1])


def _count_exported_frames(state_directory: Path) -> Counter[str]:
    verdicts: Counter[str] = Counter()
    for result, _ in read_journals([state_directory]):
        verdicts[result.verdict] += (result.count or 1) if result.seq is not None and result.run is not None else 0
    return verdicts


def _read_journal_rows(state_directory: Path) -> list[tuple]:
    """Read the table directly: `simref export` would hide a duplicate verdict, and fill in a missing one."""
    return query_journal(state_directory, "SELECT run, seq, count, verdict, result_seq, header FROM results")


def _find_problems(rows: list[tuple], losses: list[tuple], senders: _Senders, published: list[bytes]) -> list[str]:
    problems = []
    seqs_by_run: dict[str, list[int]] = defaultdict(list)
    for key, seq, count, verdict, _, _ in rows:
        if key:
            seqs_by_run[key] += range(seq, seq + count)
            if verdict != "missed" and (verdict == "error") != ((key, seq) in senders.malformed):
                problems.append(f"frame {seq} of {key} has the wrong verdict, {verdict}")
    lost_result_seqs: set[int] = set()
    for key, start, stop, first_result_seq, last_result_seq in losses:
        lost_result_seqs.update(range(first_result_seq, last_result_seq + 1))
        if key:  # a kill during a retry can leave a loss whose first results were stored
            stored_seqs = {
                seq
                for row in rows
                if row[0] == key and first_result_seq <= row[4] <= last_result_seq
                for seq in range(row[1], row[1] + row[2])
            }
            seqs_by_run[key] += set(range(start, stop)) - stored_seqs
    for (source, run), count in senders.frame_counts.items():
        if sorted(seqs_by_run.pop(make_run_key(source, run), [])) != list(range(count)):
            problems.append(f"the {count} frames of run {run} of {source} do not have one verdict each")
    problems += [f"run {key} is in the journal, but was never sent" for key in seqs_by_run]
    stored_headers = {row[4]: json.loads(row[5]) for row in rows}
    known_result_seqs = stored_headers.keys() | lost_result_seqs
    if len(known_result_seqs) != max(known_result_seqs):
        problems.append("result_seq has gaps that no loss accounts for")
    for header in map(json.loads, published):
        result_seq = header["result_seq"]
        is_recorded_loss = (
            not header["journaled"] and result_seq in lost_result_seqs and result_seq not in stored_headers
        )
        if not is_recorded_loss and stored_headers.get(result_seq) != header | {"journaled": True}:
            problems.append(f"published result {result_seq} is not in the journal")
    return problems
