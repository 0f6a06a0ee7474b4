"""Confines an exception in a batch to the frame that caused it."""

import logging
from collections.abc import Callable

from simref.core.errors import DeviceError, FrameError

log = logging.getLogger(__name__)


def run_with_fault_isolation[Item, Output](
    items: list[Item],
    run_batch: Callable[[list[Item]], list[Output]],
    make_error_output: Callable[[Item, str], Output],
    describe_item: Callable[[Item], str],
) -> list[Output]:
    """Return one output per item, in order.

    If `run_batch` raises, each item is retried alone, so `run_batch` must be safe to repeat. An item that fails alone
    gets `make_error_output(item, reason)`. `describe_item` names it in the log.

    DeviceError propagates without a retry, because no later result from the device can be trusted.
    """
    try:
        return run_batch(items)
    except DeviceError:
        raise
    except Exception as error:
        if len(items) == 1:
            return [make_error_output(items[0], report_frame_failure(error, describe_item(items[0])))]
    return [
        output
        for item in items
        for output in run_with_fault_isolation([item], run_batch, make_error_output, describe_item)
    ]


def report_frame_failure(error: Exception, frame_name: str) -> str:
    """Return the `reason` of an `error` result. Any exception but FrameError is a bug, so its traceback is logged."""
    if isinstance(error, FrameError):
        return str(error)
    log.error("inspection of %s failed", frame_name, exc_info=error)
    return f"inspection failed with {error!r}; the traceback is in the log of the process that inspected the frame"
