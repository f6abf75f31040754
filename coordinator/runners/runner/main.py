"""A runner's life: join, take jobs, and leave when asked or no longer needed."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Coroutine
from typing import Any, TypeVar

from coordinator.db.waiting import waking_for_signals
from coordinator.runners.runner.attempt import Attempt, Terms
from coordinator.runners.runner.membership import Dismissed, Membership
from coordinator.worker.forks import catch_stop_signals

log = logging.getLogger("coordinator.runner")

T = TypeVar("T")


class Runner:
    def __init__(
        self,
        terms: Terms,
        membership: Membership,
        *,
        idle_timeout: float,
        max_jobs: float,
        grace: float,
    ) -> None:
        self._terms = terms
        self._membership = membership
        self._idle_timeout = idle_timeout
        self._jobs_left = 1 if membership.managed else max_jobs
        self._grace = grace
        self._waiting: asyncio.Task[Any] | None = None
        self._attempt: Attempt | None = None

    async def run(self) -> None:
        # Not the loop's own handlers, which an async task that blocks would hold up.
        catch_stop_signals(self._stop)
        await self._terms.new_executor().close()  # a task that cannot run fails here, and no job
        hooks = self._terms.host._hooks
        await hooks.start()
        self._terms.restart.spare_present_children()
        try:
            with waking_for_signals():
                await self._work()
        except Dismissed as reason:
            log.info("leaving: %s", reason)
        finally:
            self._membership.close()
            await hooks.shut_down()

    async def _work(self) -> None:
        await self._unless_stopped(self._membership.join())
        while self._jobs_left and not self._stopping:
            claim = await self._unless_stopped(self._membership.claim(self._idle_timeout))
            if not (claim := claim or await self._membership.unanswered_claim()):
                raise Dismissed("it was asked to stop" if self._stopping else "no job came")
            self._attempt = Attempt(self._terms, claim)
            await self._attempt.run()
            self._jobs_left -= 1

    @property
    def _stopping(self) -> bool:
        return self._terms.stop_by < math.inf

    async def _unless_stopped(self, work: Coroutine[Any, Any, T]) -> T | None:
        self._waiting = task = asyncio.create_task(work)
        if self._stopping:
            task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            return await task
        return None

    def _stop(self, *_: object) -> None:
        """The first signal lets the job finish, and the second gives it back."""
        grace = 0 if self._stopping else self._grace
        self._terms.stop_by = min(self._terms.stop_by, time.monotonic() + grace)
        if self._waiting and not self._waiting.done():
            self._waiting.get_loop().call_soon_threadsafe(self._waiting.cancel)
        if self._attempt:
            self._attempt.ask_for_news()  # a provisioner also stops a runner whose job is cancelled
