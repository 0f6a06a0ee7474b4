"""Streams small frames through the real daemon under all faults at once, and audits its journal.

    python benchmarks/faults.py RECIPE [--frames 100000] [--kills 20] [--reloads 20] [--full-disks 10]

Three senders overload a small queue, restart every few thousand frames, and corrupt 1% of their messages. The kills are
in the first half, so that the second half shows the memory use of one long-lived process. Reloads and full-disk
periods occur throughout.
"""

import argparse
import tempfile
from pathlib import Path

from fault_injection import run_fault_injection


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", type=Path, help="calibrated on the simulator's lines, with seed 0")
    for name, default in {"frames": 100_000, "kills": 20, "reloads": 20, "full-disks": 10, "side": 64}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        audit = run_fault_injection(
            arguments.recipe,
            Path(directory),
            arguments.frames,
            arguments.kills,
            arguments.reloads,
            arguments.full_disks,
            arguments.side,
        )
    print(f"{audit.verdicts.total():,} frames in {audit.run_count} runs, {audit.malformed_count:,} of them malformed")
    print(f"verdicts: {dict(audit.verdicts)}")
    print(f"published results that were checked against the journal: {audit.published_count:,}")
    print(f"full disk: {audit.retried_count:,} results stored by a retry, {audit.unstored_count:,} frames missed")
    print(f"frames with no verdict until their sender repeated its end: {audit.late_verdict_count}")
    print(f"peak queue usage: {audit.peak_queue_fraction:.0%}; resident MB over the second half: {audit.memory_mb}")
    print("\n".join(audit.problems) or "every frame has exactly one verdict")
    raise SystemExit(bool(audit.problems))


if __name__ == "__main__":
    main()
