"""A runner's main loop: register, take jobs, and exit when asked or no longer needed."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from typing import Any, TypeVar

from coordinator.db.waiting import Flag
from coordinator.process.signals import Signals, watching_stop_signals
from coordinator.runners.runner.job import ClaimedJob, Settings
from coordinator.runners.runner.registration import CleanExit, Registration

log = logging.getLogger("coordinator.runner")

T = TypeVar("T")


class Runner:
    def __init__(
        self,
        settings: Settings,
        registration: Registration,
        *,
        idle_timeout: float,
        max_jobs: float,
        grace: float,
    ) -> None:
        self._settings = settings
        self._registration = registration
        self._idle_timeout = idle_timeout
        self._jobs_left = 1 if registration.managed else max_jobs
        self._grace = grace
        self._stopped = Flag()
        self._job: ClaimedJob | None = None

    async def run(self) -> None:
        settings, hooks = self._settings, self._settings.app._setup.hooks
        with watching_stop_signals(self._stop_on_signals):
            await settings.new_executor().close()  # a task that cannot run fails here, and no job
            await hooks.start()
            settings.invocation.keep_present_children()
            try:
                await self._work()
            except CleanExit as reason:
                log.info("leaving: %s", reason)
            finally:
                self._registration.close()
                await hooks.shut_down()

    async def _work(self) -> None:
        await self._unless_stopped(self._registration.open_session())
        while self._jobs_left and not self._settings.stopping:
            claim = await self._unless_stopped(self._registration.claim(self._idle_timeout))
            if not (claim := claim or await self._registration.unanswered_claim()):
                stopping = self._settings.stopping
                raise CleanExit("it was asked to stop" if stopping else "no job came")
            self._job = ClaimedJob(self._settings, claim)
            await self._job.run()
            self._jobs_left -= 1

    async def _unless_stopped(self, work: Coroutine[Any, Any, T]) -> T | None:
        task, stopped = asyncio.create_task(work), asyncio.create_task(self._stopped.await_set())
        await asyncio.wait([task, stopped], return_when=asyncio.FIRST_COMPLETED)
        stopped.cancel()
        task.cancel()
        await asyncio.wait([task])
        return None if task.cancelled() else task.result()

    def _stop_on_signals(self, signals: Signals) -> None:
        """The first lets the job finish, and the second gives it back."""
        grace = self._grace
        while signals.get() is not None:
            self._settings.stop_by = min(self._settings.stop_by, time.monotonic() + grace)
            self._stopped.set()
            if self._job:
                self._job.renew_now()  # a provisioner also stops a runner whose job is cancelled
            grace = 0
