"""Running a test's jobs without waiting for time to pass. Its SQL is in helpers.sql."""

import asyncio
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from coordinator.api import BaseCoordinator
from coordinator.client.options import Duration, deadline_after, time_left
from coordinator.db.operations import Call, Read
from coordinator.db.transport import Pool
from coordinator.errors import ConfigurationError
from coordinator.testing.clock import Clock, checked_span
from coordinator.worker.loop.worker import Worker

HELPERS = Path(__file__).with_name("helpers.sql")

_POLL_SECONDS = 0.005
_SLOW_POLL_SECONDS = 0.04
_JOBS_EXPLAINED = 5


class Unfinished(AssertionError):
    """Jobs are left that nothing can run, or the run took longer than its `timeout`."""


class Runs:
    """Runs the tasks of `coordinators` in the installation that `pool` reaches."""

    _no_tasks = "no task to run: first `use` the coordinator that declares it"

    def __init__(self, pool: Pool, coordinators: Sequence[BaseCoordinator]) -> None:
        self.clock = Clock(pool)
        self._pool = pool
        self._coordinators = coordinators

    def run_until_empty(self, *, concurrency: int = 1, timeout: Duration = 60) -> None:
        """Run jobs until none is left, moving the clock over delays, backoffs, sleeps and rates.

        Raises `Unfinished`, with the reasons, if jobs are left that time will not help.
        """
        asyncio.run(self.arun_until_empty(concurrency=concurrency, timeout=timeout))

    def run_for(self, duration: Duration, *, concurrency: int = 1, timeout: Duration = 60) -> None:
        """Move the clock forward, stopping to run each job and schedule as it falls due."""
        asyncio.run(self.arun_for(duration, concurrency=concurrency, timeout=timeout))

    async def arun_until_empty(self, *, concurrency: int = 1, timeout: Duration = 60) -> None:
        """`run_until_empty`, with async handlers on the running loop."""
        await self._run(None, concurrency, deadline_after(timeout))

    async def arun_for(
        self, duration: Duration, *, concurrency: int = 1, timeout: Duration = 60
    ) -> None:
        """`run_for`, with async handlers on the running loop."""
        end = self.clock.now + checked_span(duration)
        await self._run(end, concurrency, deadline_after(timeout))

    async def _run(self, end: datetime | None, concurrency: int, deadline: float) -> None:
        workers = await self._workers(concurrency)
        running = [asyncio.create_task(worker.arun()) for worker in workers]
        moving = asyncio.create_task(self._move_clock(end, len(workers), running))
        try:
            if not (await asyncio.wait([moving], timeout=time_left(deadline)))[0]:
                raise Unfinished(await self._explain("the run took longer than its timeout"))
            await moving
        finally:
            moving.cancel()
            for worker in workers:
                worker.stop(0)
            await asyncio.wait([moving, *running])
        for task in running:
            task.result()

    async def _workers(self, concurrency: int) -> list[Worker]:
        rows = await self._pool.arun(Read("resources", columns=["name"]))
        resources = [row["name"] for row in rows]
        workers = [
            coordinator.worker(concurrency, resources=resources, handle_signals=False)
            for coordinator in self._coordinators
            if coordinator.tasks
        ]
        if not workers:
            raise ConfigurationError(self._no_tasks)
        return workers

    async def _move_clock(
        self, end: datetime | None, workers: int, running: list[asyncio.Task[None]]
    ) -> None:
        """Returns once the run is over, or a worker has failed or been stopped by a handler."""
        pause = _POLL_SECONDS
        while not (await asyncio.wait(running, timeout=pause))[0]:
            await self._pool.arun(Call("_test_fire_schedules"))
            [row] = await self._pool.arun(Call("_test_advance", {"workers": workers, "until": end}))
            if row["_test_advance"] == "stuck":
                raise Unfinished(await self._explain("jobs are left that nothing can run"))
            if row["_test_advance"] == "over":
                return
            is_running = row["_test_advance"] == "running"
            pause = min(2 * pause, _SLOW_POLL_SECONDS) if is_running else _POLL_SECONDS

    async def _explain(self, problem: str) -> str:
        rows = await self._pool.arun(Call("_test_jobs_left", {"shown": _JOBS_EXPLAINED}))
        lines = ["job {id} ({task}): {reason}".format_map(row) for row in rows]
        if rows and (more := rows[0]["total"] - len(rows)):
            lines.append(f"and {more:,} more")
        return "\n  ".join([problem, *lines])
