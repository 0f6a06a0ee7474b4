"""Keeps the journal within `journal_mb` and `journal_days`, on a background thread."""

import logging

from simref.daemon.config import MB, Config
from simref.daemon.metrics import Metrics
from simref.daemon.throttled_log import ThrottledLog
from simref.journal.writer import STORAGE_ERRORS, Journal

log = logging.getLogger(__name__)

PRUNE_INTERVAL_S = 1.0


class JournalPruner:
    def __init__(self, config: Config, journal: Journal, metrics: Metrics) -> None:
        self._config, self._journal, self._metrics, self._error_log = config, journal, metrics, ThrottledLog(log)

    def run_step(self) -> bool:
        config = self._config
        try:
            has_more = self._journal.prune_oldest(int(config.journal_mb * MB), config.compute_cutoff_time())
            self._metrics.journal_bytes.set(self._journal.get_used_bytes())
        except STORAGE_ERRORS as error:
            message = "cannot delete old results: %s; check the disk of the state directory %s"
            self._error_log.log_error(message, error, config.state)
            return False
        return has_more
