"""Running one job to its outcome. Nothing here knows where jobs come from or outcomes go."""

import asyncio
import contextlib
import functools
import logging
import time
import weakref
from collections.abc import Callable, Coroutine, Iterable
from contextvars import Context
from dataclasses import replace
from typing import Any

from coordinator.errors import CoordinatorError
from coordinator.process.exception_copies import Packed, unpack
from coordinator.process.handler_processes import HandlerProcesses
from coordinator.worker.execution import child_main, django_connections, garbage, printing, verdicts
from coordinator.worker.execution.current import Execution, current, track_thread_calls
from coordinator.worker.execution.handlers import call_async, call_plain, conclude, failed
from coordinator.worker.execution.loading import locate
from coordinator.worker.execution.overruns import Overrun
from coordinator.worker.execution.threads import HandlerThread, Threads
from coordinator.worker.job.attempt import Attempt, log_fields
from coordinator.worker.job.gangs import meet
from coordinator.worker.job.outcomes import Outcome, timed_out
from coordinator.worker.job.running import RunningJob
from coordinator.worker.tasks.setup import Hook, Hooks, await_fully
from coordinator.worker.tasks.task import Task, check_on_failure

log = logging.getLogger("coordinator.worker")

_WARN_SECONDS = 5  # after the grace, of a handler that still runs


class Executor:
    """Runs jobs of the given tasks. Make it, use it and close it on one event loop."""

    def __init__(
        self,
        tasks: Iterable[Task[..., Any]],
        hooks: Hooks,
        processes: bool,
        address: str | None = None,
    ) -> None:
        self.tasks = {task.name: task for task in tasks}
        self.by_any_name = {name: task for task in self.tasks.values() for name in task._names}
        self.on_stuck: Callable[[], None] = lambda: None
        """Called when a job's thread has outlasted both its interruption and the grace."""
        self._hooks = hooks
        self._address = address
        self._loop = asyncio.get_running_loop()
        self._threads = Threads()
        self._processes = HandlerProcesses(child_main.__name__)
        self._collector = garbage.Collector()
        self._begun = self._ended = 0
        track_thread_calls(self._loop)
        printing.watch_printing()
        self._locations = {  # of the tasks that run in processes of their own
            task: locate(task)
            for task in self.tasks.values()
            if (processes if task._process is None else task._process)
        }
        for task in self.tasks.values():
            task._arguments  # noqa: B018 (an unusable annotation stops the worker, not each job)
            # A name, or an annotation, may have come before what it stands for was declared.
            named = task._options.get("on_failure")
            handler = self.by_any_name.get(named) if isinstance(named, str) else named
            if isinstance(handler, Task):
                check_on_failure(handler)

    def task_for(self, name: str) -> Task[..., Any]:
        """The task of that name, or else its family's, as "shell:*" is for "shell:nightly"."""
        return self.by_any_name.get(name) or self.by_any_name[name[: name.find(":") + 1] + "*"]

    async def run(self, attempt: Attempt) -> Outcome:
        """Await this in an asyncio task that serves this attempt alone. Never raises.

        `attempt.stop(reason)` asks the handler to end. This returns only once it has, however long
        that takes, so that the job's slot can safely go to another.
        """
        current.set(execution := Execution(attempt))
        ended_before = self._ended
        self._begun += 1
        start = garbage.snapshot()
        location = self._locations.get(attempt.task)
        thread = timer = None
        attempt.on_stop = functools.partial(self._on_stop, execution)
        try:
            options = attempt.options
            if "lasts" in options:  # others count on its end, so its time runs from here
                timer = self._start_timeout(attempt)
            if "gang" in options:
                await meet(attempt, self._address)
            if location or attempt.task._is_async:
                execution.async_task = asyncio.current_task(self._loop)
            else:
                thread = execution.thread = self._threads.borrow()
                if django_connections.in_use():
                    await _close_stale_connections(thread, before_job=True)
            for hook in self._hooks.before_job:
                await _call_hook(thread, hook, execution.job)
            if attempt.stopped is not None:
                outcome = attempt.stopped
            elif location:
                sink = printing.sink_for_child(attempt)
                async with self._processes.lend(location, sink) as execution.process:
                    timer = timer or self._start_timeout(attempt)
                    outcome = _from_child(*await execution.process.run(location, attempt.grant))
                if attempt.stopped and attempt.stopped._gives_way:
                    outcome = conclude(execution, outcome)  # SIGTERM may be all that it saw
            elif thread:
                timer = timer or self._start_timeout(attempt)
                outcome = await thread.call(call_plain, execution, self._finish_on_loop)
            else:
                timer = timer or self._start_timeout(attempt)
                outcome = await call_async(execution)
        except BaseException as error:
            outcome = conclude(execution, failed(execution, error))
        attempt.on_stop = execution.async_task = execution.thread = execution.process = None
        if timer:
            timer.cancel()
        if overrun := execution.overrun:
            execution.overrun = None
            overrun.close()
        if outcome._backpressure and outcome.cause != "backpressure":
            await _report_backpressure(execution.job, *outcome._backpressure)
        if outcome.state != "completed" or outcome._instructions or self._hooks.after_job:
            await self._tell(execution, outcome, thread)
        elif log.isEnabledFor(logging.DEBUG):
            verdicts.log_outcome(attempt, outcome)
        if outcome.exception is not None:
            garbage.release_frames(outcome.exception)
            outcome = replace(outcome, exception=None)
        execution.end()
        if attempt.output or attempt.drain_streams or outcome.state == "failed":
            await printing.finish_output(attempt, outcome)
        if thread:
            if django_connections.in_use():
                await _close_stale_connections(thread, before_job=False)
            if overrun and overrun.interrupted:
                thread.close()  # what libraries keep for each thread may be half made
            else:
                self._threads.put_back(thread)
        if outcome._failed and not (location or attempt.runs_command):
            ran_alone = self._begun == ended_before + 1
            await self._collector.collect(start, fully=attempt.holds_slots or ran_alone)
        self._ended += 1
        return outcome

    async def close(self) -> None:
        self._threads.close()
        await self._processes.close()

    def _start_timeout(self, attempt: Attempt) -> asyncio.TimerHandle | None:
        if limit := attempt.options.get("timeout"):
            return self._loop.call_later(limit, attempt.stop, timed_out(limit))
        return None

    async def _tell(
        self, execution: Execution, outcome: Outcome, thread: HandlerThread | None
    ) -> None:
        """Tell the log and the hooks how the attempt has ended."""
        attempt, job = execution.attempt, execution.job
        outcome = await verdicts.judged(attempt, outcome, for_hooks=bool(self._hooks.after_job))
        if verdicts.is_alarming(attempt, outcome):
            with contextlib.suppress(BaseException):  # rendering it runs the exception's own code
                await _call_hook(thread, verdicts.report_failure, attempt, outcome)
        else:
            verdicts.log_outcome(attempt, outcome)
        for hook in reversed(self._hooks.after_job):
            try:
                await _call_hook(thread, hook, job, outcome)
            except BaseException as error:
                log.exception("job %d: an after_job hook failed", job.id, extra=log_fields(attempt))
                garbage.release_frames(error)

    def _finish_on_loop(self, execution: Execution, coro: Coroutine[Any, Any, Outcome]) -> Outcome:
        return asyncio.run_coroutine_threadsafe(execution.finish(coro), self._loop).result()

    def _on_stop(self, execution: Execution, reason: Outcome) -> None:
        # A timer keeps its context alive, and the handler's may hold its objects.
        self._loop.call_soon_threadsafe(self._stop, execution, reason, context=Context())

    def _stop(self, execution: Execution, reason: Outcome) -> None:
        if not (attempt := execution.attempt).on_stop:
            return  # it has ended meanwhile
        is_limit = reason.cause in ("timeout", "lease_expired")
        if reason._gives_way:
            if reason is attempt.stopped:
                execution.give_notice(reason)
            left = attempt.grace_ends - time.monotonic()
            self._loop.call_later(left, self._end_grace, weakref.ref(execution))
        elif reason is attempt.stopped or is_limit:
            execution.cancel_async_task()
        if is_limit:
            self._overrun(execution, had_grace=False).add(reason)
        if reason is attempt.stopped:
            seconds = attempt.stop_grace + _WARN_SECONDS
            self._loop.call_later(seconds, _warn_if_running, weakref.ref(attempt), seconds)

    def _end_grace(self, reference: weakref.ref[Execution]) -> None:
        execution = reference()
        if execution and execution.attempt.on_stop and not execution.attempt.runs_command:
            execution.cancel_async_task()
            if not execution.process:  # which that kills
                self._overrun(execution, had_grace=True)

    def _overrun(self, execution: Execution, *, had_grace: bool) -> Overrun:
        execution.overrun = execution.overrun or Overrun(
            execution.attempt, execution.threads, self.on_stuck, had_grace=had_grace
        )
        return execution.overrun


def _from_child(outcome: Outcome, packed: Packed | None) -> Outcome:
    return replace(outcome, exception=unpack(packed)) if packed else outcome


async def _call_hook(thread: HandlerThread | None, hook: Hook, *args: Any) -> None:
    await (thread.call_hook(hook, *args) if thread else await_fully(hook(*args)))


async def _close_stale_connections(thread: HandlerThread, *, before_job: bool) -> None:
    await thread.call(functools.partial(django_connections.close_stale, before_job=before_job))


async def _report_backpressure(job: RunningJob, wait: str | None, resource: str | None) -> None:
    """The outcome says something else, and the rate must slow down all the same."""
    with contextlib.suppress(CoordinatorError, asyncio.CancelledError):
        await job.areport_backpressure(wait, resource=resource)


def _warn_if_running(reference: weakref.ref[Attempt], seconds: float) -> None:
    if (attempt := reference()) and attempt.on_stop and attempt.stopped and not attempt.stuck:
        log.warning(
            "job %d (%s) was told to stop %d s ago (%s) and keeps its slot until its handler ends",
            *(attempt.job_id, attempt.grant["task"], seconds, attempt.stopped.error),
            extra=log_fields(attempt),
        )
