"""The job that the calling code runs for, and where its handler is running."""

import asyncio
import logging
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor
from contextvars import ContextVar
from typing import Any

from coordinator.errors import NoCurrentJob
from coordinator.process.handler_processes import HandlerProcess
from coordinator.worker.execution.overruns import Overrun
from coordinator.worker.execution.thread_calls import ThreadCalls
from coordinator.worker.execution.threads import HandlerThread
from coordinator.worker.job.attempt import Attempt, log_fields
from coordinator.worker.job.outcomes import Outcome
from coordinator.worker.job.running import RunningJob

# Any other executor may pickle what it is given.
_THREAD_EXECUTORS = ("concurrent.futures.thread", "asgiref.current_thread_executor")

_watched: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()


class Execution:
    async_task: asyncio.Task[Any] | None = None  # what to cancel; None for a handler in a thread
    thread: HandlerThread | None = None
    process: HandlerProcess | None = None
    thread_calls: ThreadCalls | None = None
    overrun: Overrun | None = None
    forked = False  # this is a copy, in a process that the handler forked
    ended = False

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.job = RunningJob(attempt)

    def threads(self) -> set[int]:
        """Those that run the handler's code now."""
        threads = set(self.thread_calls.threads.copy()) if self.thread_calls else set()
        # While there is an async task, the handler's own thread only waits for that.
        return threads | {self.thread.id} if self.thread and not self.async_task else threads

    def cancel_async_task(self) -> None:
        if self.async_task:
            self.attempt.saw_stop = True
            self.async_task.cancel()

    async def finish(self, coro: Coroutine[Any, Any, Outcome]) -> Outcome:
        """Await the rest of the handler, in a task that a stop can cancel."""
        self.async_task = asyncio.current_task()
        if self.attempt.stopped:
            self.cancel_async_task()
        try:
            return await coro
        finally:
            self.async_task = None

    def give_notice(self, reason: Outcome) -> None:
        """Its grace begins. A coroutine that never looks at `stopping` would not learn of that."""
        attempt = self.attempt
        if self.process:
            attempt.saw_stop = True
            self.process.terminate(reason)
        elif attempt.runs_command or not attempt.watches_stop:
            self.cancel_async_task()

    def end(self) -> None:
        self.ended = True
        if self.thread_calls:
            self.thread_calls.end()


current: ContextVar[Execution] = ContextVar("coordinator_job")


def current_job() -> RunningJob:
    """The job whose handler or hook is calling. Raises `NoCurrentJob` anywhere else."""
    try:
        return current.get().job
    except LookupError:
        raise NoCurrentJob("current_job() was called outside a job's handler") from None


class JobLogFilter(logging.Filter):
    """Gives every record `job_id`, `job_task` and `job_attempt`: None outside a job."""

    def filter(self, record: logging.LogRecord) -> bool:
        execution = current.get(None)
        for name, value in log_fields(execution.attempt if execution else None).items():
            vars(record).setdefault(name, value)
        return True


def track_thread_calls(loop: asyncio.AbstractEventLoop) -> None:
    """Have the loop tell each job of its calls. Calls from outside a job pass unchanged."""
    submit = loop.run_in_executor

    def run_in_executor(executor: Executor | None, func: Callable[..., Any], *args: Any) -> Any:
        execution = current.get(None)
        in_thread = executor is None or type(executor).__module__ in _THREAD_EXECUTORS
        if execution is None or execution.ended or not in_thread:
            return submit(executor, func, *args)
        execution.thread_calls = execution.thread_calls or ThreadCalls()
        return execution.thread_calls.start(submit, executor, lambda: func(*args))

    if loop not in _watched:
        _watched.add(loop)
        loop.run_in_executor = run_in_executor  # type: ignore[method-assign, assignment]
