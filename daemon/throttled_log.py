"""Logs an error that can recur with every frame at most once a minute."""

import logging
import time

LOG_INTERVAL_S = 60.0


class ThrottledLog:
    def __init__(self, log: logging.Logger) -> None:
        self._log, self._next_log_at = log, 0.0

    def log_error(self, message: str, *arguments: object) -> None:
        if time.monotonic() >= self._next_log_at:
            self._next_log_at = time.monotonic() + LOG_INTERVAL_S
            self._log.error(message, *arguments)
