import pytest

from simref.backends.batching import MAX_SEARCH_BYTES, BatchLimit, compute_batch_limits, compute_search_bytes
from simref.core.errors import BackendError


def test_search_bytes_is_patch_count_times_bank_size_times_four():
    assert compute_search_bytes(BatchLimit(512, 1), 2048) == 32 << 20


def test_batch_limits_shrink_as_the_bank_grows():
    assert [[limit.batch_size for limit in compute_batch_limits(size)] for size in (512, 8192, 10485)] == [
        [16, 2],
        [8, 1],
        [6, 1],
    ]
    assert max(compute_search_bytes(limit, 10_000) for limit in compute_batch_limits(10_000)) <= MAX_SEARCH_BYTES


def test_batch_limits_reject_a_bank_that_exceeds_the_memory_budget():
    with pytest.raises(BackendError, match=r"100,000 entries takes 1,562 MiB.*openvino"):
        compute_batch_limits(100_000)
