"""Measures what `simref send --watch` costs on a large directory whose files all have verdicts.

    python benchmarks/watched_directory.py [--files 100000] [--directory SHARE]

Give a directory on a network share to measure that share. The files are made in a temporary directory under it.
"""

import argparse
import resource
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from simref.client.change_detector import ChangeDetector
from simref.client.send_state import FILE_NAME, FrameKey, FrameRecord, SendState, open_send_state
from simref.io.directory_listing import DirectoryLister

FILES_PER_WAFER = 1000
CONTEXT = {
    **{"lot": "L1234567", "wafer": "W01", "step": "M1", "acquired_at": "2026-07-06T08:20:26+00:00"},
    **{"die_x": -12, "die_y": 7, "x_um": 1234.5, "y_um": 2345.6, "anchor_x_px": 512.0, "anchor_y_px": 384.0},
    **{"die_pitch_x_um": 5000.0, "die_pitch_y_um": 4000.0, "stage_x_um": 79420.5, "stage_y_um": 63281.3},
}


def create_files(root: Path, file_count: int) -> None:
    for index in range(file_count):
        directory = root / f"wafer{index // FILES_PER_WAFER:04}"
        if not index % FILES_PER_WAFER:
            directory.mkdir(parents=True)
        (directory / f"site{index:06}.tif").touch()


def record_verdicts(state: SendState, detector: ChangeDetector) -> None:
    detector.scan_if_due()
    versions = {path: candidate.version for path, candidate in detector.candidates.items() if candidate.version}
    for seq, (path, version) in enumerate(versions.items()):
        key = FrameKey("sem1", "0" * 32, seq)
        record = FrameRecord(key, f"{seq:024x}", "[null,5.0,5.0,null]", version.size, version.mtime_ns, CONTEXT)
        record.verdict = "clean"
        state.store_frame(path, 0, record)
    state.store_versions(versions)


def measure_detection_s(detector: ChangeDetector, path: Path) -> float:
    """Write `path` just after a scan, which is the worst time, and return how long the detector takes to see it."""
    path.write_bytes(b"changed")
    started_at = time.monotonic()
    while str(path) not in detector.candidates:
        time.sleep(0.01)
        detector.scan_if_due()
    return time.monotonic() - started_at


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--files", type=int, default=100_000)
    parser.add_argument("--directory", type=Path)
    arguments = parser.parse_args()
    with TemporaryDirectory(dir=arguments.directory) as root_name, TemporaryDirectory() as state_name:
        root, state_directory = Path(root_name).absolute(), Path(state_name)
        create_files(root, arguments.files)
        lister = DirectoryLister([root])
        with open_send_state(state_directory) as state:
            record_verdicts(state, ChangeDetector(lister, state, settle_s=0))
        print(f"state file: {(state_directory / FILE_NAME).stat().st_size / 1e6:.0f} MB")

        started_at = time.process_time()
        with open_send_state(state_directory) as state:
            detector = ChangeDetector(lister, state, settle_s=0)
            detector.scan_if_due()
            print(f"restart and first scan: {time.process_time() - started_at:.2f} s of CPU")
            started_at, wall_started_at = time.process_time(), time.monotonic()
            print(
                f"overwritten file seen after: {measure_detection_s(detector, root / 'wafer0000/site000000.tif'):.1f} s"
            )
            print(f"new file seen after: {measure_detection_s(detector, root / 'new.tif'):.1f} s")
            print(
                f"idle load: {(time.process_time() - started_at) / (time.monotonic() - wall_started_at):.0%} of a core"
            )
        print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")


if __name__ == "__main__":
    main()
