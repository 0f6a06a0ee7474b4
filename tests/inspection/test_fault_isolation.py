import pytest

from simref.core.errors import DeviceError, FrameError
from simref.inspection.fault_isolation import run_with_fault_isolation


def run_items(items, errors, batches):
    """Upper-case `items`. An item that is a key of `errors` fails its batch. Each batch is appended to `batches`."""

    def run_batch(batch):
        batches.append("".join(batch))
        for item in batch:
            if item in errors:
                raise errors[item]
        return [item.upper() for item in batch]

    return run_with_fault_isolation(list(items), run_batch, lambda item, reason: (item, reason), "frame {}".format)


def test_successful_batch_runs_once():
    batches = []
    assert run_items("abc", {}, batches) == ["A", "B", "C"]
    assert batches == ["abc"]


def test_frame_error_fails_only_its_item_and_is_not_logged(caplog):
    batches = []
    assert run_items("abc", {"b": FrameError("truncated")}, batches) == ["A", ("b", "truncated"), "C"]
    assert batches == ["abc", "a", "b", "c"]
    assert not caplog.records


def test_unexpected_exception_becomes_a_reason_and_is_logged_once_with_its_traceback(caplog):
    error = ZeroDivisionError("a bug")
    output, (item, reason) = run_items("ab", {"b": error}, [])
    assert (output, item) == ("A", "b") and repr(error) in reason
    (record,) = caplog.records
    assert "frame b" in record.getMessage() and record.exc_info[1] is error


def test_single_item_is_not_retried():
    batches = []
    assert run_items("a", {"a": FrameError("truncated")}, batches) == [("a", "truncated")]
    assert batches == ["a"]


@pytest.mark.parametrize(
    ("other_errors", "expected_batches"), [({}, ["abc"]), ({"a": FrameError("truncated")}, ["abc", "a", "b"])]
)
def test_device_error_propagates_and_stops_retries(other_errors, expected_batches):
    batches = []
    with pytest.raises(DeviceError):
        run_items("abc", {"b": DeviceError("device lost")} | other_errors, batches)
    assert batches == expected_batches
