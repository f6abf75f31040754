"""The worker's main loop: trade outcomes for jobs, as soon as the last trade is back."""

import asyncio
import logging
import math
import time
from typing import Any

from coordinator.client.core import Core
from coordinator.client.keeper import Held
from coordinator.db.waiting import Flag
from coordinator.errors import (
    DatabaseError,
    DatabaseUnavailable,
    InvalidArgument,
    PermissionDenied,
    ResourceLocked,
)
from coordinator.worker.execution import Executor
from coordinator.worker.job import RunningJob
from coordinator.worker.link import Link, Reply
from coordinator.worker.outcomes import LEASE_LOST, SHUT_DOWN, Outcome, failed_for_good, report

logger = logging.getLogger("coordinator.worker")

_MAX_BATCH = 5_000
_MAX_BATCH_CHARACTERS = 8 << 20
# From this size on, a batch costs more than the call that carries it.
_WORTH_SPLITTING = 100
_LAUNCH_AT_ONCE = 50

_SAFETY_POLL_SECONDS = 5.0
_DEAF_POLL_SECONDS = 0.5  # while notifications do not arrive
_RETRY_SECONDS = 0.1


class Attempt(Held):
    """A job's lease, kept from its grant until its outcome is stored."""

    __slots__ = ("job", "report")

    job: RunningJob | None  # until the handler has ended
    report: str  # from then on

    def on_lost(self) -> None:
        if job := self.job:
            job._stop(LEASE_LOST)

    def on_cancel(self) -> None:
        if job := self.job:
            job._cancel()


class Exchange:
    def __init__(
        self, core: Core, link: Link, executor: Executor, concurrency: int, until_empty: bool
    ) -> None:
        self._core = core
        self._keeper = core.keeper
        self._link = link
        self._executor = executor
        self._concurrency = concurrency
        self._until_empty = until_empty
        # Asking for half at a time lets handlers run one half while the database fetches the other.
        self._most_wanted = min(max(concurrency // 2, _WORTH_SPLITTING), _MAX_BATCH)
        self._listener = link.listener(self._hear)
        self._loop = asyncio.get_running_loop()

        self._attempts: set[Attempt] = set()
        self._running: dict[Attempt, asyncio.Task[None] | None] = {}
        self._finished: list[Attempt] = []
        self._fenced: list[Attempt] = []  # refused while a fenced transaction is open
        self._batch_limit = _MAX_BATCH

        self._news = Flag()  # there is a reason to call now
        self._due = math.inf  # when to call without one
        self._draining = False
        self._give_up_at = math.inf

    async def run(self) -> None:
        """Work until drained or, if asked, until no job is left. No handler outlives this."""
        listening = asyncio.create_task(self._listener.run())
        try:
            await self._trade_until_done()
        finally:
            listening.cancel()
            self.drain(0)
            self.stop_handlers()
            await asyncio.wait([listening])
            while self._running:
                self._news.clear()
                await self._news.await_set()
            for attempt in self._attempts:
                self._keeper.discard(attempt)

    def drain(self, grace: float) -> None:
        """Take no more jobs. If the database is away, wait as long as a lease could still hold."""
        self._draining = True
        self._give_up_at = min(self._give_up_at, time.monotonic() + grace + self._core.lease_ttl)
        self._news.set()

    def stop_handlers(self) -> None:
        for attempt in list(self._running):
            if attempt.job:
                attempt.job._stop(SHUT_DOWN)

    def last_reports(self) -> list[str]:
        """What to say of every lease if this process ends now. Safe from any thread."""
        return [
            report(attempt.id, attempt.token, job._stopped or SHUT_DOWN)
            if (job := attempt.job)
            else attempt.report
            for attempt in list(self._attempts)
        ]

    async def _trade_until_done(self) -> None:
        away = False
        while True:
            try:
                more = await self._trade()
                if away:
                    away = False
                    logger.info("the database answers again")
                if not (more or self._attempts) and await self._done():
                    await self._link.unregister()
                    return
            except PermissionDenied:
                raise
            except (DatabaseUnavailable, DatabaseError, ResourceLocked) as error:
                if self._draining and not self._attempts:
                    return
                if not self._running and time.monotonic() > self._give_up_at:
                    raise
                if not away:
                    away = True
                    logger.warning("%s; trying on", error)
                await asyncio.sleep(_DEAF_POLL_SECONDS)
            else:
                if not more:
                    await self._until_due()

    async def _done(self) -> bool:
        return self._draining or (self._until_empty and not await self._link.unfinished())

    async def _trade(self) -> bool:
        """Make one call. Returns whether another should follow at once."""
        self._news.clear()
        batch = self._take_batch()
        free = 0 if self._draining else self._concurrency - len(self._running)
        want = max(min(free, self._most_wanted), 0)
        reports = [attempt.report for attempt in batch]
        try:
            reply = await self._link.exchange(reports, want, self._listener.attached)
        except BaseException as error:
            self._finished[:0] = batch
            if batch and isinstance(error, InvalidArgument):
                self._isolate(batch, error)
                return True
            raise
        self._settle(batch, reply.refused)
        self._start(reply)
        self._due = math.inf if reply.wake_in is None else time.monotonic() + reply.wake_in
        offer_used_up = len(reply.jobs) >= want and len(self._running) < self._concurrency
        return bool(self._finished) or (offer_used_up and not self._draining)

    def _take_batch(self) -> list[Attempt]:
        waiting, self._fenced = self._finished + self._fenced, []
        count = size = 0
        for attempt in waiting[: self._batch_limit]:
            count += 1
            size += len(attempt.report)
            if size > _MAX_BATCH_CHARACTERS:
                break
        self._finished = waiting[count:]
        return waiting[:count]

    def _isolate(self, batch: list[Attempt], error: InvalidArgument) -> None:
        """Halve a refused batch until the outcome that the database cannot store is alone."""
        if len(batch) > 1:
            self._batch_limit = len(batch) // 2
            return
        (attempt,) = batch
        failure = failed_for_good(f"the outcome cannot be stored: {ascii(str(error))[1:-1]}")
        replacement = report(attempt.id, attempt.token, failure)
        if replacement == attempt.report:
            raise error  # so the outcome was not the cause
        logger.warning("job %d failed: %s", attempt.id, failure.error, extra={"job_id": attempt.id})
        attempt.report = replacement

    def _settle(self, batch: list[Attempt], refused: list[dict[str, Any]]) -> None:
        self._batch_limit = min(2 * self._batch_limit, _MAX_BATCH)
        if refused:
            busy = {(each["id"], each["token"]) for each in refused if each["status"] == "busy"}
            self._fenced = [each for each in batch if (each.id, each.token) in busy]
            batch = [each for each in batch if (each.id, each.token) not in busy]
            for job_id in (each["id"] for each in refused if each["status"] != "busy"):
                logger.warning(
                    "job %d: its lease was lost, so this attempt's outcome was refused",
                    job_id,
                    extra={"job_id": job_id},
                )
        self._attempts.difference_update(batch)
        for attempt in batch:
            self._keeper.discard(attempt)

    def _start(self, reply: Reply) -> None:
        self._link.seen = reply.seen
        task_for, since = self._executor.task_for, reply.since
        attempts = []
        for grant in reply.jobs:
            attempt = Attempt(grant["id"], grant["token"], grant["lease_ttl"], since)
            attempt.job = RunningJob(task_for(grant["task"]), grant, attempt)
            attempts.append(attempt)
            self._keeper.add(attempt)
        self._attempts.update(attempts)
        if self._draining:
            for attempt in attempts:
                self._finish(attempt, SHUT_DOWN)
        else:
            self._running.update(dict.fromkeys(attempts))
            self._launch(attempts, 0)

    def _launch(self, attempts: list[Attempt], start: int) -> None:
        """A few in each turn of the loop: the next call leaves sooner, and short jobs' objects
        are gone before the garbage collector looks at them."""
        end = start + _LAUNCH_AT_ONCE
        for attempt in attempts[start:end]:
            self._running[attempt] = self._loop.create_task(self._run(attempt))
        if end < len(attempts):
            self._loop.call_soon(self._launch, attempts, end)

    async def _run(self, attempt: Attempt) -> None:
        assert attempt.job
        outcome = await self._executor.run(attempt.job)
        del self._running[attempt]
        self._finish(attempt, outcome)

    def _finish(self, attempt: Attempt, outcome: Outcome) -> None:
        attempt.report = report(attempt.id, attempt.token, outcome)
        attempt.job = None
        self._finished.append(attempt)
        if not self._news.is_set:
            self._news.set()

    async def _until_due(self) -> None:
        pause = min(_SAFETY_POLL_SECONDS, self._core.lease_ttl / 3)
        if not self._listener.listening:
            pause = min(pause, _DEAF_POLL_SECONDS)
        if self._fenced or (self._until_empty and not self._running):
            pause = min(pause, _RETRY_SECONDS)  # nothing announces the end of either wait
        await self._news.await_set(min(pause, self._due - time.monotonic()))

    def _hear(self, message: dict[str, Any]) -> None:
        if isinstance(message.get("cancel"), int):
            self._keeper.renew_now(message["cancel"])
        # A "wake_in" hint is rare, and the answer to a call repeats it.
        if "work" in message or "wake_in" in message:
            self._news.set()
