"""The worker's main loop: trade outcomes for jobs, as soon as the last trade is back."""

import asyncio
import contextlib
import logging
import math
import time
from typing import Any

from coordinator.client.core import Core
from coordinator.client.keeper import Held, Keeper
from coordinator.db.waiting import Flag
from coordinator.errors import (
    DatabaseError,
    DatabaseUnavailable,
    InvalidArgument,
    PermissionDenied,
    ResourceLocked,
)
from coordinator.worker.execution import Executor
from coordinator.worker.job import RunningJob, log_fields
from coordinator.worker.link import MAX_REPORTS, Link, Reply, fitting
from coordinator.worker.outcomes import LEASE_LOST, SHUT_DOWN, Outcome, failed_for_good, report

logger = logging.getLogger("coordinator.worker")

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
        self._link = link
        self._executor = executor
        self._concurrency = concurrency
        self._until_empty = until_empty
        # Asking for half at a time lets handlers run one half while the database fetches the other.
        self._most_wanted = min(max(concurrency // 2, _WORTH_SPLITTING), MAX_REPORTS)
        self._listener = link.listener(self._hear)
        self._loop = asyncio.get_running_loop()

        self._attempts: set[Attempt] = set()
        self._running: dict[Attempt, asyncio.Task[None] | None] = {}
        self._finished: list[Attempt] = []
        self._fenced: list[Attempt] = []  # refused while a fenced transaction is open
        self._batch_limit = MAX_REPORTS
        # A handler that has lost its lease may still run when the database grants its place again.
        self._in_use: set[object] = set()
        self._held_back: set[Attempt] = set()

        self._news = Flag()  # there is a reason to call now
        self._due = math.inf  # when to call without one
        self._draining = False
        self._paused = False
        self._give_up_at = math.inf

    @property
    def _keeper(self) -> Keeper:
        return self._core.keeper  # another one, if the program has closed its client meanwhile

    async def run(self) -> None:
        """Work until drained or, if asked, until no job is left. No handler outlives this."""
        # If connections are scarce, renewal needs one more than listening does.
        if not self._keeper.can_renew(self._news):
            await self._news.await_set(_DEAF_POLL_SECONDS)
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
            self._keeper.forget(self._news)

    def drain(self, grace: float) -> None:
        """Take no more jobs. If the database is away, wait as long as a lease could still hold."""
        self._draining = True
        self._give_up_at = min(self._give_up_at, time.monotonic() + grace + self._core.lease_ttl)
        self._news.set()

    def pause(self, paused: bool) -> None:
        """Take no jobs for now, or take them again."""
        self._paused = paused
        self._news.set()

    def stuck(self) -> tuple[int, int]:
        """How many handlers are stuck, and how many others run."""
        stuck = sum(bool(attempt.job and attempt.job._stuck) for attempt in self._running)
        return stuck, len(self._running) - len(self._held_back) - stuck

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
        taking = not (self._draining or self._paused) and self._keeper.can_renew(self._news)
        free = self._concurrency - len(self._running) if taking else 0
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
        return bool(self._finished) or (offer_used_up and taking and not self._draining)

    def _take_batch(self) -> list[Attempt]:
        waiting, self._fenced = self._finished + self._fenced, []
        count = fitting(attempt.report for attempt in waiting[: self._batch_limit])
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
        self._batch_limit = min(2 * self._batch_limit, MAX_REPORTS)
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
        discard = self._keeper.discard
        for attempt in batch:
            discard(attempt)

    def _start(self, reply: Reply) -> None:
        self._link.seen = reply.seen
        task_for, since, keeper = self._executor.task_for, reply.since, self._keeper
        attempts = []
        for grant in reply.jobs:
            attempt = Attempt(grant["id"], grant["token"], grant["lease_ttl"], since)
            attempt.job = RunningJob(task_for(grant["task"]), grant, attempt)
            attempts.append(attempt)
            keeper.add(attempt)
        self._attempts.update(attempts)
        if self._draining or self._paused:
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
        job = attempt.job
        assert job
        places = _places(job._grant)
        if not self._in_use.isdisjoint(places):
            await self._hold_back(attempt, job, places)
        if job._stopped and not self._in_use.isdisjoint(places):
            outcome = job._stopped
        else:
            self._in_use.update(places)
            outcome = await self._executor.run(job)
            self._in_use.difference_update(places)
        del self._running[attempt]
        self._finish(attempt, outcome)

    async def _hold_back(self, attempt: Attempt, job: RunningJob, places: list[object]) -> None:
        """Its lease is renewed meanwhile, which also keeps other workers off the slot."""
        logger.warning(
            "job %d waits for a handler that has lost its lease and still runs in its place",
            job.id,
            extra=log_fields(job),
        )
        self._keeper.renew_now()  # that handler may not have been told yet
        self._held_back.add(attempt)
        while not job._stopped and (self._paused or not self._in_use.isdisjoint(places)):
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(_RETRY_SECONDS)
        self._held_back.remove(attempt)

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


def _places(grant: dict[str, Any]) -> list[object]:
    """What no two handlers may share: the job itself, and each of its slots."""
    places = [grant["id"]]
    if slots := grant.get("slots"):
        places += [(grant["resource"], slot) for slot in slots]
    if also := grant.get("also"):
        places += [(resource, slot) for resource, slots in also.items() for slot in slots or ()]
    return places
