"""What an async handler hands to threads: by `asyncio.to_thread`, `sync_to_async` and the like.

Such a call outlives the cancellation of whoever awaits it, and opens Django connections in a
thread that is not the job's. All of them pass through the loop's `run_in_executor`.
"""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

from coordinator.worker.execution import django_connections

_POLL_SECONDS = 0.01


class _ThreadJobs(threading.local):
    """The jobs that have used this thread."""

    jobs: frozenset["ThreadCalls"] = frozenset()

    def still_running(self) -> bool:
        self.jobs = frozenset(each for each in self.jobs if not each.ended)
        return bool(self.jobs)


_this_thread = _ThreadJobs()


class ThreadCalls:
    """One job's calls."""

    def __init__(self) -> None:
        self.ended = False
        self.threads: dict[int, threading.Event] = {}
        """The threads that run a call now. The event is set once nobody awaits that call."""
        self._executors: set[Executor] = set()

    def start(
        self, submit: Callable[..., Any], executor: Executor | None, call: Callable[[], Any]
    ) -> Any:
        abandoned = threading.Event()
        future = submit(executor, self._run, call, abandoned, executor is None)
        future.add_done_callback(lambda _: abandoned.set())
        if executor:
            self._executors.add(executor)
        return future

    async def wait_for_abandoned(self) -> None:
        """Calls that are still awaited belong to tasks which are meant to outlive the job."""
        while True:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(_POLL_SECONDS)
            if not any(abandoned.is_set() for abandoned in self.threads.copy().values()):
                return

    def end(self) -> None:
        self.ended = True
        if django_connections.in_use():
            for executor in self._executors:
                with contextlib.suppress(RuntimeError):  # it was shut down
                    executor.submit(_close_stale, before_job=False)

    def _run(self, call: Callable[[], Any], abandoned: threading.Event, any_thread: bool) -> Any:
        self.threads[threading.get_ident()] = abandoned
        try:
            if abandoned.is_set():
                return None
            if django_connections.in_use() and self not in _this_thread.jobs:
                _close_stale(before_job=True)
                _this_thread.jobs |= {self}
            return call()
        finally:
            # The next call may get another thread, so none can count on this one's connections.
            if any_thread and django_connections.in_use():
                django_connections.close_stale(before_job=False, own_thread=False)
            self.threads.pop(threading.get_ident(), None)


def _close_stale(*, before_job: bool) -> None:
    others_run = _this_thread.still_running()
    django_connections.close_stale(before_job=before_job, own_thread=False, others_run=others_run)
