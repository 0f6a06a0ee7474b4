import platform
import subprocess
import sys

import pytest

# Four long-lived threads each allocate and free 24 MiB, in sequence. The script prints the minor page fault count.
SCRIPT = """
import resource
from concurrent.futures import ThreadPoolExecutor
from simref.cli.allocator import tune_allocator

tune_allocator()
threads = [ThreadPoolExecutor(1) for _ in range(4)]
initial_fault_count = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
for thread in threads * 3:
    thread.submit(lambda: len([b"x" * size for size in [3 << 20] * 8])).result()
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - initial_fault_count)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_tune_allocator_lets_threads_reuse_freed_memory_without_page_faults():
    fault_count = int(subprocess.check_output([sys.executable, "-c", SCRIPT]))
    assert fault_count < 2 * (24 << 20) // 4096
