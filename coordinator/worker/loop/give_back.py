"""A worker's last reports, made after it had to end its handlers: see `process.forced_exit`."""

import asyncio
import contextlib
from typing import Any

from coordinator.client.base import BaseClient
from coordinator.worker.job.outcomes import SHUT_DOWN, report
from coordinator.worker.loop.calls import WorkerCalls, how_many_fit

_TRIES_WHILE_FENCED = 50


def give_back(*arguments: Any) -> None:
    asyncio.run(_report(*arguments))


async def _report(
    client: dict[str, Any], registration: dict[str, Any], seen: int, reports: list[str]
) -> None:
    with contextlib.closing(WorkerCalls(BaseClient(**client)._core, registration)) as calls:
        calls.seen = seen
        while reports:
            batch = reports[: how_many_fit(reports)]
            # A handler's fenced transaction ends only once its server sees that we are gone.
            for _ in range(_TRIES_WHILE_FENCED):
                reply = await calls.exchange(batch, want=0)
                if all(refusal["status"] != "busy" for refusal in reply.refused):
                    break
                await asyncio.sleep(0.1)
            calls.seen = reply.seen
            del reports[: len(batch)]
            reports += [report(job["id"], job["token"], SHUT_DOWN) for job in reply.jobs]
        await calls.unregister()
