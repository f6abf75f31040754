"""The loop that fires schedules and does the housekeeping, in every client and server."""

import asyncio
import logging
import random
from collections.abc import Callable

from coordinator.db.operations import Call
from coordinator.db.transport import Pool
from coordinator.db.waiting import Flag
from coordinator.errors import CoordinatorError

log = logging.getLogger("coordinator")


def _note(what: str, error: CoordinatorError) -> None:
    log.debug("%s failed: %s", what, error)


async def maintain(
    pool: Pool,
    timeout: float,
    schedules_changed: Flag,
    failed: Callable[[str, CoordinatorError], None] = _note,
) -> None:
    """There is no leader: every live process tries, and the database lets one through."""
    while True:
        schedules_changed.clear()
        schedule_in = None
        try:
            [due] = await pool.arun(Call("maintain", retry_for=0, timeout=timeout))
            details = due["details"] or {}
            schedule_in = details.get("schedule_in")
            if details.get("prune_history"):
                await pool.arun(Call("prune_history", retry_for=0, timeout=timeout))
            wake_in = 60.0 if due["wake_in"] is None else due["wake_in"]
        except CoordinatorError as error:
            failed("maintenance", error)
            wake_in = 5.0
        pause = min(max(wake_in, 0.25), 60.0) * random.uniform(1, 1.1)
        if schedule_in is not None:
            pause = min(pause, schedule_in)
        if await schedules_changed.await_set(pause):
            await asyncio.sleep(0.2)  # changes come in bursts
