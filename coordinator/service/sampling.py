"""The duty that gives the dashboard's charts their points."""

import asyncio
import logging

from coordinator.errors import CoordinatorError
from coordinator.service.backend import Backend

log = logging.getLogger("coordinator")

_EVERY = 4.0  # the database keeps one sample for each 10 seconds, and none may be missed


async def record_load(backend: Backend) -> None:
    while True:
        try:
            await backend.value("record_load")
        except CoordinatorError as error:
            log.warning("the load was not recorded: %s", error)
        await asyncio.sleep(_EVERY)
