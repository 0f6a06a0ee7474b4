"""Matches a daemon's results to the frames that one `Sender` sent."""

import time
from collections import Counter
from collections.abc import Iterator

from simref.client.sender import Sender
from simref.client.subscriber import Subscriber
from simref.core.result import Result, Verdict


class VerdictTracker:
    """Yields one result for each registered frame, and ignores the results of other runs."""

    def __init__(self, sender: Sender, subscriber: Subscriber) -> None:
        self.pending_frame_ids: dict[int, str] = {}  # by `seq`
        self.verdict_counts: Counter[Verdict] = Counter()
        self._run_identity = (sender.source, sender.run)
        self._subscriber = subscriber

    def register_frame(self, seq: int, frame_id: str) -> None:
        self.pending_frame_ids[seq] = frame_id

    def collect_results(self, timeout: float) -> Iterator[Result]:
        """Yield results until no frame is pending, or until none of this run has arrived for `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while self.pending_frame_ids:
            try:
                result = self._subscriber.receive(max(0.0, deadline - time.monotonic()))
            except TimeoutError:
                return
            if (result.source, result.run) == self._run_identity:
                yield from self._split_by_frame(result)
                deadline = time.monotonic() + timeout
            elif timeout and time.monotonic() > deadline:  # other runs' results may never pause
                return

    def _split_by_frame(self, result: Result) -> Iterator[Result]:
        """A `missed` result stands for `count` frames, and has no `frame_id`."""
        if result.seq is None:
            return
        for seq in range(result.seq, result.seq + (result.count or 1)):
            if (frame_id := self.pending_frame_ids.pop(seq, None)) is not None:
                self.verdict_counts[result.verdict] += 1
                yield result.copy_with(seq=seq, frame_id=frame_id, count=None)
