"""The worker's main loop: exchange outcomes for jobs, as soon as the last call is back."""

import asyncio
import contextlib
import logging
import math
import time
from typing import Any

from coordinator.client.core import Core
from coordinator.client.renewal import HeldLease, Renewer
from coordinator.db.waiting import Flag
from coordinator.errors import (
    DatabaseError,
    DatabaseUnavailable,
    InvalidArgument,
    PermissionDenied,
    ResourceLocked,
)
from coordinator.worker.execution.executor import Executor
from coordinator.worker.job.attempt import Attempt, log_fields
from coordinator.worker.job.outcomes import LEASE_LOST, SHUT_DOWN, Outcome, failed_for_good, report
from coordinator.worker.loop.calls import MAX_REPORTS, Reply, WorkerCalls, how_many_fit

log = logging.getLogger("coordinator.worker")

# From this size on, a batch costs more than the call that carries it.
_WORTH_SPLITTING = 100
_LAUNCH_AT_ONCE = 50

_SAFETY_POLL_SECONDS = 5.0
_QUICK_POLL_SECONDS = 0.5  # while notifications do not arrive
_RETRY_SECONDS = 0.1


class JobLease(HeldLease):
    """A job's lease, kept from its grant until its outcome is stored."""

    __slots__ = ("attempt", "report")

    attempt: Attempt | None  # until the handler has ended
    report: str  # from then on

    def on_lost(self) -> None:
        if attempt := self.attempt:
            attempt.stop(LEASE_LOST)

    def on_stop(self) -> None:
        if (attempt := self.attempt) and self.stop_reason:
            attempt.ask_to_stop(self.stop_reason)


class Exchange:
    def __init__(
        self,
        core: Core,
        calls: WorkerCalls,
        executor: Executor,
        concurrency: int,
        until_empty: bool,
    ) -> None:
        self._core = core
        self._calls = calls
        self._executor = executor
        self._until_empty = until_empty
        self._listener = calls.listener(self._on_message)
        self._loop = asyncio.get_running_loop()

        self._leases: set[JobLease] = set()
        self._running: dict[JobLease, asyncio.Task[None] | None] = {}
        self._finished: list[JobLease] = []
        self._fenced: list[JobLease] = []  # refused while a fenced transaction is open
        self._batch_limit = MAX_REPORTS
        # A handler that has lost its lease may still run when the database grants its slot again.
        self._in_use: set[object] = set()
        self._delayed: set[JobLease] = set()

        self._wake = Flag()  # there is a reason to call now
        self._due = math.inf  # when to call without one
        self._draining = False
        self._paused = False
        self._give_up_at = math.inf
        self.resize(concurrency)

    @property
    def _renewer(self) -> Renewer:
        return self._core.renewer  # another one, if the program has closed its client meanwhile

    async def run(self) -> None:
        """Work until drained or, if asked, until no job is left. No handler outlives this."""
        # If connections are scarce, renewal needs one more than listening does.
        if not self._renewer.can_renew(self._wake):
            await self._wake.await_set(_QUICK_POLL_SECONDS)
        listening = asyncio.create_task(self._listener.run())
        try:
            await self._exchange_until_done()
        finally:
            listening.cancel()
            self.drain(0)
            self.stop_handlers()
            await asyncio.wait([listening])
            while self._running:
                self._wake.clear()
                await self._wake.await_set()
            for lease in self._leases:
                self._renewer.discard(lease)
            self._renewer.unwatch(self._wake)

    def drain(self, grace: float) -> None:
        """Take no more jobs. If the database is down, wait as long as a lease could still hold."""
        self._draining = True
        self._give_up_at = min(self._give_up_at, time.monotonic() + grace + self._core.lease_ttl)
        self._wake.set()

    def resize(self, concurrency: int) -> None:
        """It counts from the next call."""
        self._concurrency = concurrency
        # Asking for half at a time lets handlers run one half while the database fetches the other.
        self._max_wanted = min(max(concurrency // 2, _WORTH_SPLITTING), MAX_REPORTS)

    def pause(self, paused: bool) -> None:
        """Take no jobs for now, or take them again."""
        self._paused = paused
        self._wake.set()

    def stuck(self) -> tuple[int, int]:
        """How many handlers are stuck, and how many others run."""
        stuck = sum(bool(lease.attempt and lease.attempt.stuck) for lease in self._running)
        return stuck, len(self._running) - len(self._delayed) - stuck

    def stop_handlers(self) -> None:
        for lease in list(self._running):
            if lease.attempt:
                lease.attempt.stop(SHUT_DOWN)

    def last_reports(self) -> list[str]:
        """What to say of every lease if this process ends now. Safe from any thread."""
        return [
            report(lease.id, lease.token, attempt.stopped or SHUT_DOWN)
            if (attempt := lease.attempt)
            else lease.report
            for lease in list(self._leases)
        ]

    async def _exchange_until_done(self) -> None:
        in_outage = False
        while True:
            try:
                more = await self._exchange()
                if in_outage:
                    in_outage = False
                    log.info("the database answers again")
                if not (more or self._leases) and await self._done():
                    await self._calls.unregister()
                    return
            except PermissionDenied:
                raise
            except (DatabaseUnavailable, DatabaseError, ResourceLocked) as error:
                if self._draining and not self._leases:
                    return
                if not self._running and time.monotonic() > self._give_up_at:
                    raise
                if not in_outage:
                    in_outage = True
                    log.warning("%s; will keep trying", error)
                await asyncio.sleep(_QUICK_POLL_SECONDS)
            else:
                if not more:
                    await self._until_due()

    async def _done(self) -> bool:
        return self._draining or (self._until_empty and not await self._calls.unfinished())

    async def _exchange(self) -> bool:
        """Make one call. Returns whether another should follow at once."""
        self._wake.clear()
        batch = self._take_batch()
        taking = not (self._draining or self._paused) and self._renewer.can_renew(self._wake)
        free = self._concurrency - len(self._running) if taking else 0
        want = max(min(free, self._max_wanted), 0)
        reports = [lease.report for lease in batch]
        try:
            reply = await self._calls.exchange(reports, want, self._listener.attached)
        except BaseException as error:
            self._finished[:0] = batch
            if batch and isinstance(error, InvalidArgument):
                self._isolate(batch, error)
                return True
            raise
        self._end_reported(batch, reply.refused)
        granted = (
            reply.seen - self._calls.seen
        )  # with those that were stopped before they were sent
        self._start(reply)
        self._due = math.inf if reply.wake_in is None else time.monotonic() + reply.wake_in
        may_get_more = granted >= want and len(self._running) < self._concurrency
        return bool(self._finished) or (may_get_more and taking and not self._draining)

    def _take_batch(self) -> list[JobLease]:
        waiting, self._fenced = self._finished + self._fenced, []
        count = how_many_fit(lease.report for lease in waiting[: self._batch_limit])
        self._finished = waiting[count:]
        return waiting[:count]

    def _isolate(self, batch: list[JobLease], error: InvalidArgument) -> None:
        """Halve a refused batch until the outcome that the database cannot store is alone."""
        if len(batch) > 1:
            self._batch_limit = len(batch) // 2
            return
        (lease,) = batch
        failure = failed_for_good(f"the outcome cannot be stored: {ascii(str(error))[1:-1]}")
        replacement = report(lease.id, lease.token, failure)
        if replacement == lease.report:
            raise error  # so the outcome was not the cause
        log.error("job %d failed for good: %s", lease.id, failure.error, extra={"job_id": lease.id})
        lease.report = replacement

    def _end_reported(self, batch: list[JobLease], refused: list[dict[str, Any]]) -> None:
        self._batch_limit = min(2 * self._batch_limit, MAX_REPORTS)
        if refused:
            busy = {(each["id"], each["token"]) for each in refused if each["status"] == "busy"}
            self._fenced = [each for each in batch if (each.id, each.token) in busy]
            batch = [each for each in batch if (each.id, each.token) not in busy]
            for job_id in (each["id"] for each in refused if each["status"] != "busy"):
                log.warning(
                    "job %d: its lease was lost, so this attempt's outcome was refused",
                    job_id,
                    extra={"job_id": job_id},
                )
        self._leases.difference_update(batch)
        discard = self._renewer.discard
        for lease in batch:
            discard(lease)

    def _start(self, reply: Reply) -> None:
        self._calls.seen = reply.seen
        task_for, since, renewer = self._executor.task_for, reply.since, self._renewer
        leases = []
        for grant in reply.jobs:
            lease = JobLease(grant["id"], grant["token"], grant["lease_ttl"], since)
            lease.attempt = Attempt(task_for(grant["task"]), grant, lease)
            leases.append(lease)
            renewer.add(lease)
        self._leases.update(leases)
        if self._draining or self._paused:
            for lease in leases:
                self._finish(lease, SHUT_DOWN)
        else:
            self._running.update(dict.fromkeys(leases))
            self._launch(leases, 0)

    def _launch(self, leases: list[JobLease], start: int) -> None:
        """A few in each pass of the loop: the next call leaves sooner, and short jobs' objects
        are gone before the garbage collector looks at them."""
        end = start + _LAUNCH_AT_ONCE
        for lease in leases[start:end]:
            self._running[lease] = self._loop.create_task(self._run(lease))
        if end < len(leases):
            self._loop.call_soon(self._launch, leases, end)

    async def _run(self, lease: JobLease) -> None:
        attempt = lease.attempt
        assert attempt
        exclusive = _exclusive_to(attempt.grant)
        if not self._in_use.isdisjoint(exclusive):
            await self._delay(lease, attempt, exclusive)
        if attempt.stopped and not self._in_use.isdisjoint(exclusive):
            outcome = attempt.stopped
        else:
            self._in_use.update(exclusive)
            outcome = await self._executor.run(attempt)
            self._in_use.difference_update(exclusive)
        del self._running[lease]
        self._finish(lease, outcome)

    async def _delay(self, lease: JobLease, attempt: Attempt, exclusive: list[object]) -> None:
        """Its lease is renewed meanwhile, which also keeps other workers off the slot."""
        log.warning(
            "job %d waits for a handler that has lost its lease and still runs in its place",
            attempt.id,
            extra=log_fields(attempt),
        )
        self._renewer.renew_now()  # that handler may not have been told yet
        self._delayed.add(lease)
        while not attempt.stopped and (self._paused or not self._in_use.isdisjoint(exclusive)):
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(_RETRY_SECONDS)
        self._delayed.remove(lease)

    def _finish(self, lease: JobLease, outcome: Outcome) -> None:
        lease.report = report(lease.id, lease.token, outcome)
        lease.attempt = None
        self._finished.append(lease)
        if not self._wake.is_set:
            self._wake.set()

    async def _until_due(self) -> None:
        pause = min(_SAFETY_POLL_SECONDS, self._core.lease_ttl / 3)
        if not self._listener.listening:
            pause = min(pause, _QUICK_POLL_SECONDS)
        if self._fenced or (self._until_empty and not self._running):
            pause = min(pause, _RETRY_SECONDS)  # nothing announces the end of either wait
        await self._wake.await_set(min(pause, self._due - time.monotonic()))

    def _on_message(self, message: dict[str, Any]) -> None:
        if isinstance(message.get("cancel"), int):
            self._renewer.renew_now(message["cancel"])
        # A "wake_in" hint is rare, and the answer to a call repeats it.
        if "work" in message or "wake_in" in message:
            self._wake.set()


def _exclusive_to(grant: dict[str, Any]) -> list[object]:
    """What no two handlers may share: the job itself, and each of its slots."""
    exclusive = [grant["id"]]
    if slots := grant.get("slots"):
        exclusive += [(grant["resource"], slot) for slot in slots]
    if also := grant.get("also"):
        exclusive += [(resource, slot) for resource, slots in also.items() for slot in slots or ()]
    return exclusive
