"""A received message, and the result record that a worker attaches to it."""

from collections.abc import Callable

import msgspec

from simref.core.result import Result
from simref.reporting.thumbnails import Thumbnails
from simref.transport.wire import FrameIdentity, MessagePart

# A small message pins ZeroMQ's whole 8 KiB read buffer; its Python objects and its result add to that.
OVERHEAD_BYTES = 16 * 1024

type ResultCallback = Callable[[Result], None]


class ResultRecord(msgspec.Struct):
    """A result with its encoded images, as the recorder journals and publishes it."""

    run_key: str | None
    result: Result  # without the mask and reference arrays, which the queue's byte limit does not count
    thumbnails: Thumbnails | None = None
    callbacks: tuple[ResultCallback, ...] = ()  # each is called once, after publication, and must not block


class QueuedMessage(msgspec.Struct):
    """One message in the work queue. The receiver sets the first group of fields, and a worker sets `record`."""

    identity: FrameIdentity  # a Header, unless the message was rejected
    run_key: str | None  # the run's key in the journal; None if the message identifies no frame and ends no run
    size_bytes: int  # estimated memory use, counted against the queue's limit
    received_at: float  # time.monotonic()
    payload: MessagePart = b""
    rejection_reason: str | None = None

    record: ResultRecord | None = None  # stays None for an end-of-run or end-of-wafer message
