"""The job as its handler sees it."""

import asyncio
import contextlib
import logging
import math
import threading
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from coordinator.client.core import Core
from coordinator.client.keeper import Held
from coordinator.client.leases import add_usage
from coordinator.client.pacing import PacedEitherWay
from coordinator.client.permits import Holder
from coordinator.db.operations import Call
from coordinator.errors import InvalidArgument, JobStopped, NoCurrentJob
from coordinator.logs import printable
from coordinator.worker.authority import Authorised
from coordinator.worker.cron import Scheduled
from coordinator.worker.effects import Effects
from coordinator.worker.outcomes import CANCELLED, LEASE_LOST, Outcome
from coordinator.worker.steps import Steps
from coordinator.worker.supervision import STOP_GRACE
from coordinator.worker.tree import TreeMethods

if TYPE_CHECKING:
    from coordinator.worker.offloads import Offloads
    from coordinator.worker.overruns import Overrun
    from coordinator.worker.tasks import Task
    from coordinator.worker.threads import HandlerThread

running: ContextVar["RunningJob"] = ContextVar("coordinator_job")


def current_job() -> "RunningJob":
    """The job whose handler or hook is calling. Raises `NoCurrentJob` anywhere else."""
    try:
        return running.get()
    except LookupError:
        raise NoCurrentJob("current_job() was called outside a job's handler") from None


class RunningJob(Steps, Effects, Authorised, TreeMethods, Scheduled, PacedEitherWay):
    """One attempt of a job, while it runs."""

    # Defaults live on the class, because a worker makes tens of thousands of these a second.
    _stopped: Outcome | None = None  # why the handler was told to stop; the first reason stays
    _told = False  # whether the handler has learnt of it
    _asked = False  # whether it learnt by asking, and so may be winding up
    _on_stop: Callable[["RunningJob", Outcome], None] | None = None  # set while the handler runs
    _runner: asyncio.Task[Any] | None = None  # what to cancel; None for a handler in a thread
    _thread: "HandlerThread | None" = None
    _offloads: "Offloads | None" = None
    _overrun: "Overrun | None" = None
    _stuck = False  # its thread was interrupted, and outlasted the grace
    _forked = False  # this is a copy, in a process that the handler forked
    _ended = False
    _cancel_requested = False
    _usage: dict[str, float] | None = None

    def __init__(self, task: "Task[..., Any]", grant: dict[str, Any], lease: Held | None) -> None:
        self._task = task
        self._grant = grant  # an element of `exchange`'s jobs
        self._lease = lease  # None where someone else keeps it, as in a child process

    def __repr__(self) -> str:
        return f"<job {self.id} ({self.task}), attempt {self.attempt}>"

    @property
    def id(self) -> int:
        return int(self._grant["id"])

    @property
    def task(self) -> str:
        return str(self._grant["task"])

    @property
    def args(self) -> Mapping[str, Any]:
        """The arguments as they are stored, before validation."""
        return self._grant["args"] or {}

    @property
    def attempt(self) -> int:
        """1 for the first."""
        return int(self._grant["attempt"])

    @property
    def token(self) -> int:
        """The fencing token: higher than that of any earlier lease on the resource."""
        return int(self._grant["token"])

    @property
    def resource(self) -> str:
        return str(self._grant["resource"])

    @property
    def tenant(self) -> str | None:
        return self._grant.get("tenant")

    @property
    def slots(self) -> tuple[int, ...]:
        """The slot numbers held; none on an unlimited resource."""
        return tuple(self._grant.get("slots") or ())

    @property
    def slot(self) -> int | None:
        """The lowest of `slots`."""
        return min(self.slots, default=None)

    @property
    def also(self) -> Mapping[str, tuple[int, ...]]:
        """The slots held on further resources."""
        also = self._grant.get("also") or {}
        return {resource: tuple(slots or ()) for resource, slots in also.items()}

    @property
    def stopping(self) -> bool:
        """Whether the handler should give up: cancelled, out of time, lease lost, or shutdown."""
        return self.lost or self._tell(self._stopped is not None)

    @property
    def cancel_requested(self) -> bool:
        return self._tell(self._cancel_requested)

    @property
    def lost(self) -> bool:
        """Whether the lease may have gone to someone else."""
        if lost := self._lease is not None and self._lease.lost:
            self._stop(LEASE_LOST)
        return self._tell(lost)

    def raise_if_stopping(self) -> None:
        """Raise `JobStopped` if the handler should give up."""
        if self.stopping:
            assert self._stopped
            raise JobStopped(f"job {self.id} must stop: {self._stopped.error or 'it is suspended'}")

    def sleep(self, seconds: float) -> None:
        """`time.sleep` for plain handlers, cut short by `JobStopped` if the job must stop."""
        alarm = vars(self).setdefault("_alarm", threading.Event())
        self.raise_if_stopping()
        alarm.wait(seconds)
        self.raise_if_stopping()

    def record_usage(
        self, *, input_tokens: int | None = None, output_tokens: int | None = None, **units: float
    ) -> None:
        """Add to the usage that is stored with this attempt."""
        amounts = {"input_tokens": input_tokens, "output_tokens": output_tokens, **units}
        add_usage(vars(self).setdefault("_usage", {}), amounts)

    def assert_fence(self, conn: Any) -> None:
        """Raise `LeaseLost` unless the lease is held; keep it until `conn`'s transaction ends."""
        self._core.run(self._fence(conn))

    async def aassert_fence(self, conn: Any) -> None:
        """`assert_fence` on an async connection."""
        await self._core.arun(self._fence(conn))

    def _as_holder(self) -> Holder:
        place = self.id, self.token, self.resource, self.tenant
        return Holder(self._core, *place, self.raise_if_stopping)

    def _fence(self, conn: Any) -> Call:
        if conn is None:
            raise InvalidArgument("assert_fence needs the connection of your own transaction")
        return Call("assert_fence", {"id": self.id, "token": self.token}, conn=conn)

    @property
    def _core(self) -> Core:
        return self._task._host._core

    @property
    def _deadline(self) -> float:
        """The `time.monotonic()` up to which the lease is surely held."""
        return math.inf if self._lease is None else self._lease.deadline

    @property
    def _stop_grace(self) -> float:
        return float(self._option("stop_grace", STOP_GRACE))

    def _tell(self, news: bool) -> bool:
        if news:
            self._told = self._asked = True
        return news

    def _cancel(self) -> None:
        self._stop(CANCELLED)
        self._cancel_requested = True

    def _stop(self, reason: Outcome) -> None:
        """Tell the handler to stop. Safe from any thread."""
        self._stopped = self._stopped or reason
        if alarm := vars(self).get("_alarm"):
            alarm.set()
        self._end_step_waits()
        # A time limit or a lost lease binds a handler that has ignored an earlier reason, too.
        reasons = vars(self).setdefault("_reasons", set())
        if reason.cause not in reasons and (on_stop := self._on_stop):
            reasons.add(reason.cause)
            with contextlib.suppress(RuntimeError):  # the loop was closed under the worker
                on_stop(self, reason)

    def _end(self) -> None:
        self._ended = True
        if self._offloads:
            self._offloads.end()


class JobLogFilter(logging.Filter):
    """Gives every record `job_id`, `job_task` and `job_attempt`: None outside a job."""

    def filter(self, record: logging.LogRecord) -> bool:
        for name, value in log_fields(running.get(None)).items():
            vars(record).setdefault(name, value)
        return True


def log_fields(job: RunningJob | None) -> dict[str, object]:
    if job is None:
        return {"job_id": None, "job_task": None, "job_attempt": None}
    return {"job_id": job.id, "job_task": printable(job.task), "job_attempt": job.attempt}
