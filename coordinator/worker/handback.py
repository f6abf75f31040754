"""What a worker's process turns into when it had to end its handlers by force: see `signals`."""

import asyncio
import contextlib
import json
import sys
from typing import Any

from coordinator.client.base import BaseClient
from coordinator.errors import CoordinatorError
from coordinator.worker.link import Link

_BATCH = 100  # outcomes of up to 1 MiB each
_TRIES_WHILE_FENCED = 50


async def _hand_back(will: dict[str, Any]) -> None:
    core = BaseClient(will["dsn"], token=will["token"], schema=will["schema"])._core
    with contextlib.closing(Link(core, will["registration"])) as link:
        link.seen = will["seen"]
        for start in range(0, len(will["reports"]), _BATCH):
            # A handler's fenced transaction ends only once its server notices that we are gone.
            for _ in range(_TRIES_WHILE_FENCED):
                reply = await link.exchange(will["reports"][start : start + _BATCH], want=0)
                if all(refusal["status"] != "busy" for refusal in reply.refused):
                    break
                await asyncio.sleep(0.1)
        await link.unregister()


def main() -> None:
    try:
        asyncio.run(_hand_back(json.load(sys.stdin)))
    except CoordinatorError as error:
        sys.exit(f"coordinator: the jobs could not be given back, and will be recovered: {error}")
