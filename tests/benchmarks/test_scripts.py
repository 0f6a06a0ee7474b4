import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARK_DIRECTORY = Path(__file__).parents[2] / "benchmarks"


@pytest.mark.parametrize(
    "name",
    [
        "accuracy",
        "faults",
        "interfaces",
        "paper",
        "review",
        "robustness",
        "speed",
        "stream",
        "targets",
        "unseen_family",
    ],
)
def test_benchmark_imports_everything_that_it_needs(name):
    process = subprocess.run(
        [sys.executable, BENCHMARK_DIRECTORY / f"{name}.py", "--help"], capture_output=True, text=True
    )

    assert process.returncode == 0 and "usage:" in process.stdout, process.stderr
