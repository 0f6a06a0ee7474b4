"""Times the review of a large KLARF without its inspection: reading, classifying every row, and writing.

    python benchmarks/klarf.py WORK [--defects 1000000]

Each row of the table is measured in a new process, so that its peak memory is its own.
"""

import argparse
import random
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from runs import print_table

from simref.core.result import Result
from simref.reporting.klarf_format.files import read_document, write_document
from simref.reporting.klarf_format.to_nested import convert_to_nested
from simref.reporting.klarf_options import KlarfOptions, KlarfVersion
from simref.reporting.klarf_records import DEFECT_RECORD_COLUMNS
from simref.reporting.klarf_review import KlarfReview

WAFER_COUNT = 25
IMAGE_INTERVAL = 10  # every tenth defect has two images


def write_inputs(flat_path: Path, nested_path: Path, defect_count: int) -> None:
    generator = random.Random(0)
    with flat_path.open("w") as file:
        file.write('FileVersion 1 2;\nLotID "L1";\nStepID "M1";\nDiePitch 26000 33000;\n')
        for wafer in range(1, WAFER_COUNT + 1):
            file.write(f'WaferID "{wafer}";\nTiffFileName {wafer}.tif;\n')
            file.write(f"DefectRecordSpec 17 {DEFECT_RECORD_COLUMNS};\nDefectList")
            for index in range(defect_count // WAFER_COUNT):
                page = 2 * index // IMAGE_INTERVAL + 1
                images = "0 0" if index % IMAGE_INTERVAL else f"2 2\n{page} 0\n{page + 1} 0"
                position = f"{generator.uniform(0, 26000):.3f} {generator.uniform(0, 33000):.3f}"
                die = f"{generator.randint(-5, 5)} {generator.randint(-4, 4)}"
                file.write(f"\n {index + 1} {position} {die} 0.120 0.080 0.009600 0.144 0 1 0 0 0 0 {images}")
            file.write(";\n")
        file.write("EndOfFile;\n")
    write_document(nested_path, convert_to_nested(read_document(flat_path)))


def measure_review(input_path: Path, version: KlarfVersion) -> list[str]:
    started_at = time.perf_counter()
    review = KlarfReview(input_path, input_path.with_name("reviewed.klarf"), KlarfOptions(version))
    read_at = time.perf_counter()
    clean_result = Result(verdict="clean")
    review.apply_results([clean_result] * len(candidate.images) for candidate in review.candidates)
    review.write_klarf()
    return [
        f"{input_path.stem} to {version}",
        f"{len(review.candidates):,}",
        f"{input_path.stat().st_size / 2**20:.0f}",
        f"{read_at - started_at:.1f}",
        f"{time.perf_counter() - read_at:.1f}",
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:,.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work_directory", metavar="WORK", type=Path)
    parser.add_argument("--defects", type=int, default=1_000_000)
    arguments = parser.parse_args()
    arguments.work_directory.mkdir(parents=True, exist_ok=True)
    paths = [arguments.work_directory / name for name in ("1.2.klarf", "1.8.klarf")]
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        pool.submit(write_inputs, *paths, arguments.defects).result()
        rows = [pool.submit(measure_review, path, version).result() for path in paths for version in ("1.2", "1.8")]
    print_table(["Versions", "Defects", "MiB", "Read (s)", "Classify and write (s)", "Peak memory (MiB)"], rows)


if __name__ == "__main__":
    main()
