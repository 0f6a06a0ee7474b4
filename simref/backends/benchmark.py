"""Measures the latency and throughput of a function that takes a list of frames and blocks until they are done."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

WARM_UP_CALLS = 3  # enough for a back end to compile or record a new shape


@dataclass(frozen=True, slots=True)
class BenchmarkResult:
    frames_per_s: float  # with full batches, summed over all threads
    median_ms: float  # latency of a single frame
    p99_ms: float
    sample_count: int  # number of latency measurements

    def __str__(self) -> str:
        return (
            f"{self.frames_per_s:,.1f} frames/s; single-frame latency {self.median_ms:.2f} ms at the median "
            f"and {self.p99_ms:.2f} ms at the 99th percentile of {self.sample_count} samples"
        )


def measure_speed[T](
    run: Callable[[list[T]], object], frame: T, batch_size: int, thread_count: int, seconds: float
) -> BenchmarkResult:
    """Measure single-frame latency for half of `seconds`, and batched throughput for the other half."""

    def time_calls(frame_count: int, min_calls: int, min_duration_s: float) -> list[float]:
        timestamps = [time.perf_counter()]
        while len(timestamps) <= min_calls or timestamps[-1] - timestamps[0] < min_duration_s:
            run([frame] * frame_count)
            timestamps.append(time.perf_counter())
        return np.diff(timestamps).tolist()

    time_calls(1, WARM_UP_CALLS, 0)
    latencies_ms = 1000 * np.array(time_calls(1, 1, seconds / 2))
    with ThreadPoolExecutor(thread_count) as pool:
        list(pool.map(lambda _: time_calls(batch_size, WARM_UP_CALLS, 0), range(thread_count)))
        start = time.perf_counter()
        call_count = sum(pool.map(lambda _: len(time_calls(batch_size, 1, seconds / 2)), range(thread_count)))
        elapsed_s = time.perf_counter() - start
    median, p99 = np.percentile(latencies_ms, [50, 99]).tolist()
    return BenchmarkResult(call_count * batch_size / elapsed_s, median, p99, len(latencies_ms))
