"""The parts of a running review application, and its background threads."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from simref.recipe.manifest import Recipe
from simref.review.frame_images import retain_late_pixels
from simref.review.ingest.features import compute_missing_features, discard_stale_features
from simref.review.ingest.follower import Follower
from simref.review.ingest.retention import delete_expired_frames, forget_pruned_pixels
from simref.review.ingest.sources import open_source
from simref.review.ingest.wafer_analysis import analyse_changed_wafers
from simref.review.similarity import SimilarityIndex
from simref.review.store.database import ReviewDatabase
from simref.review.store.disk_space import measure_headroom
from simref.review.store.recipes import store_recipe
from simref.review.updates import UpdateRunner

log = logging.getLogger(__name__)

POLL_INTERVAL_S = 0.25
RETENTION_INTERVAL_S = 60.0
RETRY_INTERVAL_S = 5.0
DEFAULT_KEEP_DAYS, DEFAULT_DATABASE_MB = 90.0, 10_240
MIN_HEADROOM_FRACTION = 0.1  # of the size limit; below it, the oldest wafers are deleted
MIN_IDLE_S = 600.0  # a wafer that is still being inspected is not deleted for space


@dataclass(frozen=True, kw_only=True)
class ReviewSettings:
    sources: Sequence[Path]
    database_directory: Path
    recipes: Sequence[Path] = ()
    keep_days: float = DEFAULT_KEEP_DAYS
    database_mb: int = DEFAULT_DATABASE_MB


class ReviewService:
    def __init__(self, settings: ReviewSettings) -> None:
        sources = [open_source(path) for path in dict.fromkeys(path.resolve() for path in settings.sources)]
        recipes = [Recipe.load(path) for path in settings.recipes]
        self.settings, self._are_features_checked = settings, False
        self.task_errors: dict[str, str] = {}  # by task name, for the pages to show
        with ExitStack() as stack:
            self.database = stack.enter_context(closing(ReviewDatabase(settings.database_directory)))
            with self.database.begin_write() as connection:
                for recipe in recipes:
                    store_recipe(connection, recipe, recipe.name)
            self.follower = Follower(self.database, sources, settings.database_mb * 2**20)
            self.similarity = SimilarityIndex()
            self.updates = stack.enter_context(closing(UpdateRunner(self.database)))
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def analyse_wafers(self) -> bool:
        # While a backlog is imported, a wafer would be analysed again for each batch.
        if any(state.is_importing for state in self.follower.states):
            return False
        return analyse_changed_wafers(self.database)

    def compute_features(self) -> bool:
        if not self._are_features_checked:
            discard_stale_features(self.database)
            self._are_features_checked = True
        has_more = compute_missing_features(self.database)
        return self.similarity.load_new_vectors(self.database) or has_more

    def apply_retention(self) -> bool:
        max_age_s, max_bytes = self.settings.keep_days * 86_400, self.settings.database_mb * 2**20
        if measure_headroom(self.database, max_bytes) < min(MIN_HEADROOM_FRACTION * max_bytes, 2**30):
            max_age_s = min(max_age_s, MIN_IDLE_S)
        if delete_expired_frames(self.database, time.time() - max_age_s):
            return True
        retain_late_pixels(self.database)
        forget_pruned_pixels(self.database)
        return False

    @contextmanager
    def run_tasks(self) -> Iterator[None]:
        """Run the background tasks for the duration of the block."""
        stop_event = threading.Event()
        # Each has its name, its function, its interval when idle, and its idle time per second of work.
        tasks = [
            ("import", self.follower.poll_sources, POLL_INTERVAL_S, 0.0),
            ("analysis", self.analyse_wafers, POLL_INTERVAL_S, 3.0),
            ("similarity", self.compute_features, POLL_INTERVAL_S, 3.0),
            ("retention", self.apply_retention, RETENTION_INTERVAL_S, 3.0),
        ]
        threads = [threading.Thread(target=self._repeat_task, args=(stop_event, *task), name=task[0]) for task in tasks]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            stop_event.set()
            for thread in threads:
                thread.join()

    def _repeat_task(
        self, stop_event: threading.Event, name: str, run_task: Callable[[], bool], interval_s: float, idle_ratio: float
    ) -> None:
        delay_s = 0.0
        while not stop_event.wait(delay_s):
            start_time = time.thread_time()
            try:
                has_more = run_task()
                delay_s = max(idle_ratio * (time.thread_time() - start_time), 0 if has_more else interval_s)
                self.task_errors.pop(name, None)
            except Exception as error:  # a page that looks current but is not would be worse than any error
                if self.task_errors.get(name) != repr(error):
                    log.exception("the %s task failed, and will be retried", name)
                self.task_errors[name], delay_s = repr(error), RETRY_INTERVAL_S
