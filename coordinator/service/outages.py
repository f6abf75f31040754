"""An outage of the database takes two lines of the log, however many calls fail meanwhile."""

import logging
import time

from coordinator.errors import CoordinatorError, DatabaseUnavailable, SchemaError

log = logging.getLogger("coordinator")

_CALM = 3.0  # seconds without a failure, so that a database that comes and goes is one outage


class OutageLog:
    def __init__(self) -> None:
        self._failures = 0
        self._last_failure_at = 0.0

    def failed(self, what: str, error: CoordinatorError) -> None:
        if not isinstance(error, DatabaseUnavailable | SchemaError):
            log.warning("%s failed: %s", what, error)
            return
        if not self._failures:
            log.warning("calls to the database fail: %s", error)
        self._failures += 1
        self._last_failure_at = time.monotonic()

    def succeeded(self) -> None:
        if self._failures and time.monotonic() >= self._last_failure_at + _CALM:
            log.warning("calls to the database work again, after %d failed", self._failures)
            self._failures = 0


outages = OutageLog()
"""One for the process, as its log is."""
