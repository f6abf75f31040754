"""The program of a handler's own process: run the jobs that the worker sends, one at a time."""

import asyncio
import contextvars
import gc
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any

from coordinator.process.exception_copies import Packed, pack
from coordinator.process.handler_processes import serve
from coordinator.worker.execution import django_connections, garbage, printing
from coordinator.worker.execution.current import Execution, current, track_thread_calls
from coordinator.worker.execution.handlers import call_async, call_plain
from coordinator.worker.execution.loading import Location, load
from coordinator.worker.job.attempt import Attempt
from coordinator.worker.job.outcomes import Outcome, describe
from coordinator.worker.tasks.setup import await_fully
from coordinator.worker.tasks.task import Task


class _Server:
    def __init__(self) -> None:
        self._tasks: dict[Location, Task[..., Any]] = {}
        self._asyncio = asyncio.Runner()  # one loop for all jobs, so that async clients can be kept
        self._execution: Execution | None = None
        self._notice: Outcome | None = None  # no job follows the one that gets it

    def load(self, location: Location) -> str | None:
        """Import a task. Returns what went wrong, if anything."""
        try:
            task = load(location)
            task._arguments, task._result  # noqa: B018 (built before the job's time starts to count)
            if not self._tasks:
                track_thread_calls(self._asyncio.get_loop())
                for hook in task._setup.hooks.child_startup:
                    # Called outside the loop, as a plain handler is: Django insists on that.
                    self._asyncio.run(await_fully(hook()))
        except BaseException as error:
            return describe(error)
        self._tasks[location] = task
        return None

    def run(self, location: Location, grant: dict[str, Any]) -> tuple[Outcome, Packed | None]:
        start = garbage.snapshot()
        self._execution = execution = Execution(Attempt(self._tasks[location], grant, None))
        if self._notice:
            return self._notice, None
        if url := grant.get("service"):  # the worker is a runner
            self._tasks[location]._setup.use_service(url)
        if django_connections.in_use():
            django_connections.close_stale(before_job=True)
        outcome = contextvars.copy_context().run(self._call, execution)
        execution.end()
        self._execution = None
        packed = None if outcome.exception is None else pack(outcome.exception)
        garbage.release_frames(outcome.exception)
        outcome = replace(outcome, exception=None)
        if django_connections.in_use():
            django_connections.close_stale(before_job=False)
        if outcome._failed and not self._notice:
            gc.collect(garbage.generation_since(start))
        return outcome, packed

    def give_way(self, reason: Outcome) -> None:
        """From another thread. The worker kills this process when the grace is over."""
        self._notice = reason
        if execution := self._execution:
            execution.attempt.stop(reason)
            if task := execution.async_task:
                task.get_loop().call_soon_threadsafe(execution.give_notice, reason)

    def _call(self, execution: Execution) -> Outcome:
        current.set(execution)
        printing.print_through_worker(execution.attempt)
        if execution.attempt.task._is_async:
            return self._finish(execution, call_async(execution))
        return call_plain(execution, self._finish)

    def _finish(self, execution: Execution, coro: Coroutine[Any, Any, Outcome]) -> Outcome:
        return self._asyncio.run(execution.finish(coro), context=contextvars.copy_context())


def main() -> None:
    printing.watch_printing()
    server = _Server()
    serve(server.load, server.run, server.give_way)
