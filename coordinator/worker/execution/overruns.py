"""A handler past its time limit, its lease or its grace: interrupt it, then give up on it."""

import asyncio
import ctypes
import logging
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

from coordinator.db.postgres.connection import Connection
from coordinator.db.waiting import Flag
from coordinator.process.forced_exit import UNWIND_SECONDS
from coordinator.worker.job.attempt import Attempt, log_fields
from coordinator.worker.job.outcomes import Outcome

log = logging.getLogger("coordinator.worker")

# For a handler that looks at `job.stopping` now and then to see it, before it is interrupted.
_NOTICE_SECONDS = 1.0
_POLL_SECONDS = 0.02

# Where the library waits, it is ready for Ctrl-C, and so for this.
_WAITS = (Flag.wait.__code__, Connection.run.__code__)
_SHARED_PACKAGES = sys.stdlib_module_names | {"psycopg"}


class Interrupted(BaseException):
    """Raised in a handler's thread. It is no `Exception`, so that a retry loop lets it pass."""


class Overrun:
    """Lives on the worker's loop, until the handler ends."""

    def __init__(
        self,
        attempt: Attempt,
        threads: Callable[[], set[int]],
        on_stuck: Callable[[], None],
        *,
        had_grace: bool,
    ) -> None:
        """With `had_grace`, it gets no more time, and a coroutine too can be given up on."""
        self._had_grace = had_grace
        self.interrupted: set[int] = set()
        self._attempt = attempt
        self._threads = threads
        self._on_stuck = on_stuck
        self._began = time.monotonic()
        self._lease_lost = self._due = False
        self._watching = asyncio.create_task(self._watch())
        attempt.raise_if_overdue = self._raise_if_due

    def add(self, reason: Outcome) -> None:
        self._lease_lost |= reason.cause == "lease_expired"

    def close(self) -> None:
        self._attempt.raise_if_overdue = None
        self._watching.cancel()

    def _raise_if_due(self) -> None:
        """In a handler's thread, which may never be seen outside the library if it calls enough."""
        if self._due and (thread := threading.get_ident()) in self._uninterrupted():
            self._note_interruption(thread)
            raise Interrupted

    def _note_interruption(self, thread: int) -> None:
        self._attempt.saw_stop = True
        self.interrupted.add(thread)

    async def _watch(self) -> None:
        attempt = self._attempt
        if not self._had_grace:
            await self._leave_time()
        self._due = True
        patience = UNWIND_SECONDS if self._had_grace else max(attempt.stop_grace, _NOTICE_SECONDS)
        give_up_at = time.monotonic() + patience
        while True:
            for thread in self._uninterrupted():
                if _interrupt(thread, lambda thread: thread in self._uninterrupted()):
                    self._note_interruption(thread)
            is_late = not attempt.stuck and time.monotonic() >= give_up_at
            if is_late and (self._had_grace or self._threads()):
                self._give_up()
            await asyncio.sleep(_POLL_SECONDS)

    async def _leave_time(self) -> None:
        await asyncio.sleep(_NOTICE_SECONDS)
        # One that has seen it may be saving its work, which is safe while the slot is its own.
        while self._attempt.checked_stop and not self._lease_lost:
            if time.monotonic() >= self._began + self._attempt.stop_grace:
                break
            await asyncio.sleep(_POLL_SECONDS)

    def _uninterrupted(self) -> set[int]:
        return self._threads() - self.interrupted

    def _give_up(self) -> None:
        attempt = self._attempt
        assert attempt.stopped
        log.error(
            "job %d (%s) must stop (%s), but its %s does not, and keeps the slot until it ends:"
            " give the task process=True, so that it can be killed",
            *(attempt.job_id, attempt.grant["task"], attempt.stopped.error or "it is suspended"),
            "thread" if self._threads() else "coroutine",
            extra=log_fields(attempt),
        )
        attempt.stuck = True
        self._on_stuck()


def _interrupt(thread: int, is_due: Callable[[int], bool]) -> bool:
    """Raise `Interrupted` where the thread next runs Python, unless that is a bad place now."""
    frame = sys._current_frames().get(thread)
    if frame is None or not _is_safe(frame) or not is_due(thread):
        return False
    arguments = ctypes.c_ulong(thread), ctypes.py_object(Interrupted)
    unmoved = sys._current_frames().get(thread) is frame
    return unmoved and bool(ctypes.pythonapi.PyThreadState_SetAsyncExc(*arguments))


def _is_safe(top: FrameType) -> bool:
    """Not where the damage would outlast the job: a module half imported, a lock of `logging`
    held for ever, or the library's own state, which all jobs share."""
    packages = []
    frame: FrameType | None = top
    while frame:
        packages.append(str(frame.f_globals.get("__name__")).partition(".")[0])
        frame = frame.f_back
    writing = top.f_code.co_name in ("emit", "flush")  # where a `finally` guards the lock
    if "importlib" in packages or (packages[0] == "logging" and not writing):
        return False
    callers = (name for name in packages if name not in _SHARED_PACKAGES)
    return top.f_code in _WAITS or next(callers, "coordinator") != "coordinator"
