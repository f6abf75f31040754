"""What a worker's host has: whether it is declared, and how many slots."""

import asyncio
import logging
import shlex
from collections.abc import Callable

from coordinator.errors import CoordinatorError
from coordinator.worker.loop.calls import WorkerCalls

log = logging.getLogger("coordinator")

_POLL_SECONDS = 60


class HostWatch:
    """Logs where the host is not declared, and tells `on_slots` how many it has in all."""

    def __init__(self, calls: WorkerCalls, on_slots: Callable[[int], None]) -> None:
        self._calls = calls
        self._on_slots = on_slots
        self._closed: set[str] = set()

    async def look(self) -> None:
        try:
            slots = await self._calls.slots_on_host()
        except CoordinatorError:
            return  # the main loop tells of that
        closed = {name for name, count in slots.items() if count is None}
        host = self._calls.registration["host"]
        for name in sorted(closed - self._closed):
            log.warning(
                "this worker gets no jobs of %s, which has slots on declared hosts only, until its"
                " host is declared: coordinator resource host %s",
                *(name, shlex.join([name, host])),
            )
        for name in sorted(self._closed - closed):
            log.info("host %s has slots of %s now", host, name)
        self._closed = closed
        self._on_slots(sum(filter(None, slots.values())))

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await self.look()
