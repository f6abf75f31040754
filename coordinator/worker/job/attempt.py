"""One attempt of a job: what was granted, and whether its handler should stop."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any

from coordinator.client.renewal import HeldLease, StopReason
from coordinator.db.waiting import Flag
from coordinator.errors import JobStopped
from coordinator.logs import printable
from coordinator.process.output import LOG
from coordinator.process.supervision import STOP_GRACE
from coordinator.worker.job.outcomes import (
    CANCELLED,
    GANG_STOPPED,
    LEASE_LOST,
    PREEMPTED,
    Outcome,
    timed_out,
)
from coordinator.worker.job.output import Output
from coordinator.worker.tasks.task import Task


class Attempt:
    # Defaults live on the class, because a worker makes tens of thousands of these a second.
    stopped: Outcome | None = None  # why the handler was told to stop; the first reason stays
    saw_stop = False  # whether the handler has learnt of it
    checked_stop = False  # whether it learnt by asking, and so may be saving its work
    watches_stop = False  # whether it has ever asked, and so can be expected to ask again
    runs_command = False  # which gets the grace itself, and is then killed
    grace_ends = -math.inf  # on the monotonic clock, once it must give way
    stuck = False  # its thread was interrupted, and outlasted the grace
    cancel_requested = False
    completes_itself = False  # in a transaction of the handler's own
    usage: dict[str, float] | None = None
    on_stop: Callable[[Outcome], None] | None = None  # set while the handler runs
    raise_if_overdue: Callable[[], None] | None = None  # set once it is past a limit
    output: Output | None = None  # once it has printed
    drain_streams: Callable[[], None] | None = None  # set if all of this process's output is its
    _causes: tuple[str | None, ...] = ()

    def __init__(
        self, task: Task[..., Any], grant: dict[str, Any], lease: HeldLease | None
    ) -> None:
        self.task = task
        self.core = task._setup.core
        self.grant = grant  # an element of `exchange`'s jobs
        self.id: int = grant["id"]
        self.token: int = grant["token"]
        self.waits: set[Flag] = set()  # each is set if the handler should stop
        self._lease = lease  # None where someone else keeps it, as in a handler's own process

    @property
    def options(self) -> dict[str, Any]:
        return self.grant.get("options") or {}

    @property
    def job_id(self) -> int:
        """What users know it by. A member of a gang holds its lease under an `id` of its own."""
        return int(self.options["gang"]["id"]) if "gang" in self.options else self.id

    @property
    def lease_args(self) -> dict[str, Any]:
        """The arguments by which a SQL function knows this attempt."""
        return {"id": self.id, "token": self.token}

    @property
    def holds_slots(self) -> bool:
        return bool(self.grant.get("slots") or self.grant.get("also"))

    @property
    def deadline(self) -> float:
        """The `time.monotonic()` up to which the lease is surely held."""
        return math.inf if self._lease is None else self._lease.deadline

    @property
    def stop_grace(self) -> float:
        return float(self.options.get("stop_grace", STOP_GRACE))

    def open_output(self) -> Output:
        if self.output is None:  # two threads may come here at once
            vars(self).setdefault("output", Output(self.core, self.id, self.token))
        assert self.output
        return self.output

    def print(self, stream: str, data: bytes) -> None:
        self.open_output().write("stderr" if stream == LOG else stream, data)

    def answer_check(self, must_stop: bool) -> bool:
        """Answer a handler's question, and remember if it now knows that it must stop."""
        if must_stop:
            self.saw_stop = self.checked_stop = True
        return must_stop

    def lost(self) -> bool:
        if lost := self._lease is not None and self._lease.lost:
            self.stop(LEASE_LOST)
        return self.answer_check(lost)

    def stopping(self) -> bool:
        return self.lost() or self.answer_check(self.stopped is not None)

    def raise_if_stopping(self) -> None:
        if self.stopping():
            assert self.stopped
            raise JobStopped(
                f"job {self.job_id} must stop: {self.stopped.error or 'it is suspended'}"
            )

    def ask_to_stop(self, reason: StopReason) -> None:
        """Pass on what the database says."""
        if reason == "timeout":
            self.stop(timed_out(self.options["timeout"]))
        elif reason == "cancelled":
            self.stop(CANCELLED)
            self.cancel_requested = True
        else:
            self.stop(GANG_STOPPED if reason == "gang" else PREEMPTED)

    def stop(self, reason: Outcome) -> None:
        """Tell the handler to stop. Safe from any thread."""
        if reason._gives_way and self.grace_ends == -math.inf:
            self.grace_ends = time.monotonic() + self.stop_grace
        self.stopped = self.stopped or reason
        for flag in self.waits.copy():
            flag.set()
        # A time limit or a lost lease binds a handler that has ignored an earlier reason, too.
        if reason.cause not in self._causes and (on_stop := self.on_stop):
            self._causes += (reason.cause,)
            with contextlib.suppress(RuntimeError):  # the loop was closed under the worker
                on_stop(reason)


def log_fields(attempt: Attempt | None) -> dict[str, object]:
    if attempt is None:
        return {"job_id": None, "job_task": None, "job_attempt": None}
    task, number = printable(attempt.grant["task"]), attempt.grant["attempt"]
    return {"job_id": attempt.job_id, "job_task": task, "job_attempt": number}
