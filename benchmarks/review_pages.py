"""Times each page of `simref review` on a database with a million results and 100,000 defects."""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from datetime import UTC, datetime
from itertools import batched, count
from pathlib import Path

import numpy as np
from msgspec.structs import replace

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "support"))

from browser import LAPTOP_VIEWPORT, launch_browser
from daemon_process import wait_until
from review_factory import ReviewProcess, append_to_journal, make_site
from wafer_factory import DIE_PITCH_UM, DIES

from simref.classification.similarity import SIMILARITY_LENGTH
from simref.reporting.thumbnails import render_thumbnails
from simref.review.ingest.importer import SourceEntry, import_entries
from simref.review.ingest.sources import BATCH_LENGTH
from simref.review.service import ReviewService, ReviewSettings

SITES_PER_DIE, WAFERS_PER_LOT = 10, 25
DEFECTIVE_FRACTION = 0.1
CLASS_NAMES = ("bridge", "open", "particle", "scratch")
REPEAT_COUNT = 5
PATHS = [
    "/",
    "/wafers",
    "/wafers/1",
    "/stack?lot=L0",
    "/stack?search=W&stack=die",  # without the wafers of `measure_browser`, which have another die grid
    "/patterns",
    "/defects",
    *(f"/api/defect-ids?sort={order}" for order in ("time", "score", "size", "class", "similarity&like=1")),
    "/api/defect-ids?lot=L0&status=unreviewed",
    "/defects/1",
    "/defects/1/thumbnail",
    "/frames",
    "/frames?lot=L0",
    "/frames?step=M1&verdict=defective",
    "/frames?verdict=uninspected",
    "/history",
    "/tune",
    "/improve",
]
SCROLL_SCRIPT = """async () => {
  const [gallery, intervals] = [document.getElementById("gallery"), []];
  for (let last = await new Promise(requestAnimationFrame); intervals.length < 300; ) {
    gallery.scrollTop += 40;
    const now = await new Promise(requestAnimationFrame);
    intervals.push(now - last);
    last = now;
  }
  return intervals;
}"""


def generate_entries(result_count: int) -> Iterator[SourceEntry]:
    rng, start_time = np.random.default_rng(0), time.time() - result_count / 10
    frame, defective = make_site(0, [(20, 30, 6, 4)], source="sem", run="history")
    clean, thumbnails = make_site(0, source="sem", run="history")[1], render_thumbnails(frame, defective)
    sites = ((wafer, die, site) for wafer in count() for die in DIES for site in range(SITES_PER_DIE))
    for seq, (wafer, die, site) in zip(range(result_count), sites, strict=False):
        context = {"lot": f"L{wafer // WAFERS_PER_LOT}", "wafer": f"W{wafer % WAFERS_PER_LOT}", "step": "M1"}
        context |= {"die_x": die[0], "die_y": die[1], "x_um": 500 + 1000 * site, "y_um": 500 + 1300 * site}
        context |= {"die_pitch_x_um": DIE_PITCH_UM[0], "die_pitch_y_um": DIE_PITCH_UM[1]}
        result, score, result_time = clean, min(0.6 + rng.exponential(0.07), 1.0), start_time + seq / 10
        if rng.random() < DEFECTIVE_FRACTION:
            x, y, score = rng.uniform(0, 300), rng.uniform(0, 200), 1 + rng.exponential()
            defect = replace(defective.defects[0], x=x, y=y, score=score, class_name=CLASS_NAMES[rng.integers(4)])
            result = defective.copy_with(defects=(defect,))
        timestamp = datetime.fromtimestamp(result_time, UTC).isoformat()
        result = result.copy_with(seq=seq, score=score, context=context, time=timestamp)
        yield SourceEntry(None, result_time, result, result.encode_header(), thumbnails if result.defects else None)


def build_database(directory: Path, result_count: int) -> None:
    """Import simulated results as the application would. The similarity vectors are random."""
    append_to_journal(directory / "state")
    settings = ReviewSettings(sources=[directory / "state"], database_directory=directory / "building")
    with closing(ReviewService(settings)) as service:
        import_s, rng = 0.0, np.random.default_rng(0)
        for entries in batched(generate_entries(result_count), BATCH_LENGTH, strict=False):
            start_time = time.process_time()
            with service.database.begin_write() as connection:
                import_entries(connection, 1, entries, {1})
            import_s += time.process_time() - start_time
        print(f"Imported {result_count / import_s:,.0f} results per second of CPU time")
        with service.database.begin_write() as connection:
            connection.create_function("draw_vector", 0, lambda: rng.random(SIMILARITY_LENGTH).astype("<f2").tobytes())
            connection.execute("INSERT INTO features SELECT id, id, draw_vector() FROM defects")
        service.follower.poll_sources()
        while service.analyse_wafers():
            pass
    settings.database_directory.rename(directory / "database")


def measure_pages(app: ReviewProcess) -> None:
    def read_cpu_time() -> float:
        fields = Path(f"/proc/{app.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    print("| Path | First, ms | Median, ms | CPU, ms |\n|---|---|---|---|")
    for path in PATHS:
        durations_ms, cpu_start = [], read_cpu_time()
        for _ in range(REPEAT_COUNT):
            start_time = time.perf_counter()
            if (status := app.send_request(path).status) != 200:
                raise RuntimeError(f"{path} answered with status {status}")
            durations_ms.append(1000 * (time.perf_counter() - start_time))
        cpu_ms = 1000 * (read_cpu_time() - cpu_start) / REPEAT_COUNT
        print(f"| `{path}` | {durations_ms[0]:.0f} | {statistics.median(durations_ms):.0f} | {cpu_ms:.0f} |")


def measure_browser(app: ReviewProcess, state_directory: Path) -> None:
    with launch_browser() as browser:
        page = browser.new_page(viewport=LAPTOP_VIEWPORT)
        page.goto(app.printed_url)
        delays_s = []
        for _ in range(REPEAT_COUNT):
            name = str(time.time_ns())
            site = make_site(0, [(20, 30, 6, 4)], {"lot": "live", "wafer": name}, run=name)
            append_to_journal(state_directory, site, start_time=time.time(), interval_s=0)
            start_time = time.perf_counter()
            page.wait_for_function("(name) => document.body.textContent.includes(name)", arg=name)
            delays_s.append(time.perf_counter() - start_time)
        print(f"\nA new result is on the live page after at most {max(delays_s):.1f} s")
        page.goto(f"{app.origin}/defects?sort=score")
        page.wait_for_selector(".tile img[src]")
        median_ms, high_ms = np.percentile(page.evaluate(SCROLL_SCRIPT), (50, 95))
        print(f"Scrolling the gallery: {median_ms:.1f} ms a frame, and {high_ms:.1f} ms at the 95th percentile")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="where the database is built, once; it needs 1.2 GB")
    parser.add_argument("--results", type=int, default=1_000_000)
    parser.add_argument("--no-browser", action="store_true", help="skip the measurements that need Chromium")
    arguments = parser.parse_args()
    if not (arguments.directory / "database").exists():
        build_database(arguments.directory, arguments.results)
    with closing(ReviewProcess(arguments.directory / "database", arguments.directory / "state")) as app:
        defect_ids = app.send_request("/api/defect-ids").json["ids"]
        last_query = f"/api/defect-ids?wafer=1&sort=similarity&like={max(defect_ids)}"
        wait_until(lambda: app.send_request(last_query).status == 200, "the similarity index")
        for ids in batched(sorted(defect_ids)[:2000], 50, strict=False):
            app.send_request("/api/judge", {"reviewer": "benchmark", "defect_ids": ids, "class_name": None})
        wait_until(lambda: "analysis is running" not in app.send_request("/wafers/1").text, "the analysis")
        print(f"{len(defect_ids):,} defects\n")
        measure_pages(app)
        if not arguments.no_browser:
            measure_browser(app, arguments.directory / "state")


if __name__ == "__main__":
    main()
