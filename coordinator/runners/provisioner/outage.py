"""Keeps the log quiet while something stays down."""

import logging
import time

from coordinator.errors import CoordinatorError

log = logging.getLogger("coordinator.provisioner")

_STEADY_SECONDS = 5.0


class Outage:
    """One line for each kind of error, and one when all has worked again for a while."""

    def __init__(self, purpose: str) -> None:
        self.failing: set[str] = set()
        """The callers whose last try failed."""
        self._purpose = purpose
        self._logged: set[type[CoordinatorError]] = set()
        self._began_at = self._failed_at = 0.0

    def failed(self, caller: str, error: CoordinatorError) -> None:
        self.failing.add(caller)
        self._failed_at = time.monotonic()
        if not self._logged:
            self._began_at = self._failed_at
        level = logging.DEBUG if type(error) in self._logged else logging.WARNING
        log.log(level, "cannot %s, and will keep trying: %s", self._purpose, error)
        self._logged.add(type(error))

    def worked(self, caller: str) -> None:
        self.failing.discard(caller)
        steady = not self.failing and time.monotonic() - self._failed_at > _STEADY_SECONDS
        if self._logged and steady:
            self._logged.clear()
            log.info("can %s again, after %.0f s", self._purpose, self._failed_at - self._began_at)
