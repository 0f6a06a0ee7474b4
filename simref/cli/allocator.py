"""Tunes glibc's malloc for a process whose threads exchange frames. The Python API does not change malloc settings."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8  # from malloc.h


def tune_allocator() -> None:
    """Use one malloc arena, and raise the mmap and trim thresholds. Must be called before any thread starts.

    By default, glibc gives each thread its own arena, whose free memory other threads cannot reuse. It also returns a
    batch's temporary arrays and a drained queue to the kernel, so that later frames incur page faults again.
    """
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in (M_ARENA_MAX, 1), (M_MMAP_THRESHOLD, 4 << 20), (M_TRIM_THRESHOLD, 256 << 20):
            ctypes.CDLL(None).mallopt(parameter, value)
