"""Running one job to its outcome. Nothing here knows where jobs come from or outcomes go."""

import asyncio
import contextlib
import contextvars
import functools
import logging
import weakref
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from coordinator.client.permits import report_backpressure
from coordinator.errors import CoordinatorError
from coordinator.worker import django_connections, garbage, offloads
from coordinator.worker.children import Children
from coordinator.worker.handlers import call_async, call_plain, conclude, failed
from coordinator.worker.hooks import Hooks, call_hook
from coordinator.worker.job import RunningJob, log_fields, running
from coordinator.worker.loading import locate
from coordinator.worker.outcomes import Outcome, timed_out
from coordinator.worker.overruns import Overrun
from coordinator.worker.tasks import Task
from coordinator.worker.threads import HandlerThread, Threads

logger = logging.getLogger("coordinator.worker")

_OVERSTAY_SECONDS = 5  # after the grace


class Executor:
    """Runs jobs of the given tasks. Make it, use it and close it on one event loop."""

    def __init__(self, tasks: Iterable[Task[..., Any]], hooks: Hooks, processes: bool) -> None:
        self.tasks = {task.name: task for task in tasks}
        self.on_stuck: Callable[[RunningJob], None] = lambda job: None
        """Called when a job's thread has outlasted both its interruption and the grace."""
        self._hooks = hooks
        self._loop = asyncio.get_running_loop()
        self._threads = Threads()
        self._children = Children()
        self._collector = garbage.Collector()
        self._begun = self._ended = 0
        offloads.watch(self._loop)
        self._in_child = {
            task: locate(task)
            for task in self.tasks.values()
            if (processes if task._process is None else task._process)
        }
        for task in self.tasks.values():
            task._arguments  # noqa: B018 (an unusable annotation stops the worker, not each job)

    def task_for(self, name: str) -> Task[..., Any]:
        """The task of that name, or else its family's, as "shell:*" is for "shell:nightly"."""
        return self.tasks.get(name) or self.tasks[name[: name.find(":") + 1] + "*"]

    async def run(self, job: RunningJob) -> Outcome:
        """Run `job`. Await this in an asyncio task that serves this job alone. Never raises.

        `job._stop(reason)` asks the handler to end. This returns only once it has, however long
        that takes, so that the job's slot can safely go to another.
        """
        running.set(job)
        ended_before = self._ended
        self._begun += 1
        start = garbage.mark()
        location = self._in_child.get(job._task)
        thread = timer = None
        job._on_stop = self._on_stop
        try:
            if location or job._task._is_async:
                job._runner = asyncio.current_task(self._loop)
            else:
                thread = job._thread = self._threads.borrow()
                if django_connections.in_use():
                    await _close_stale_connections(thread, before_job=True)
            for hook in self._hooks.before_job:
                await call_hook(hook, job, thread=thread)
            if job._stopped is not None:
                outcome = job._stopped
            elif location:
                async with self._children.lend(location) as child:
                    timer = self._start_clock(job)
                    outcome = await child.run(location, job)
            elif thread:
                timer = self._start_clock(job)
                outcome = await thread.call(call_plain, job, self._finish_on_loop)
            else:
                timer = self._start_clock(job)
                outcome = await call_async(job)
        except BaseException as error:
            outcome = conclude(job, failed(job, error))
        job._on_stop = job._runner = job._thread = None
        if timer:
            timer.cancel()
        if overrun := job._overrun:
            job._overrun = None
            overrun.close()
        if outcome.state != "completed" or logger.isEnabledFor(logging.DEBUG):
            _log(job, outcome)
        if outcome._backpressure and outcome.cause != "backpressure":
            await _report_backpressure(job, *outcome._backpressure)
        if self._hooks.after_job:
            await self._after(job, outcome, thread)
        job._end()
        if thread:
            if django_connections.in_use():
                await _close_stale_connections(thread, before_job=False)
            if overrun and overrun.interrupted:
                thread.close()  # what libraries keep for each thread may be half made
            else:
                self._threads.give_back(thread)
        if outcome._failed and not location:
            ran_alone = self._begun == ended_before + 1
            fully = bool(job.slots or job.also) or ran_alone
            await self._collector.collect(start, fully=fully)
        self._ended += 1
        return outcome

    async def close(self) -> None:
        self._threads.close()
        await self._children.close()

    def _start_clock(self, job: RunningJob) -> asyncio.TimerHandle | None:
        if (options := job._grant.get("options")) and (limit := options.get("timeout")):
            return self._loop.call_later(limit, job._stop, timed_out(limit))
        return None

    async def _after(self, job: RunningJob, outcome: Outcome, thread: HandlerThread | None) -> None:
        for hook in reversed(self._hooks.after_job):
            try:
                await call_hook(hook, job, outcome, thread=thread)
            except BaseException as error:
                logger.exception("job %d: an after_job hook failed", job.id, extra=log_fields(job))
                garbage.release_frames(error)

    def _finish_on_loop(self, job: RunningJob, rest: Coroutine[Any, Any, Outcome]) -> Outcome:
        async def finish() -> Outcome:
            job._runner = asyncio.current_task()
            if job._stopped:
                _cancel_runner(job)
            try:
                return await rest
            finally:
                job._runner = None

        return asyncio.run_coroutine_threadsafe(finish(), self._loop).result()

    def _on_stop(self, job: RunningJob, reason: Outcome) -> None:
        # A timer keeps its context alive, and the handler's may hold its objects.
        self._loop.call_soon_threadsafe(self._stop, job, reason, context=contextvars.Context())

    def _stop(self, job: RunningJob, reason: Outcome) -> None:
        if not job._on_stop:
            return  # it has ended meanwhile
        is_limit = reason.cause in ("timeout", "lease_expired")
        if reason is job._stopped or is_limit:
            _cancel_runner(job)
        if is_limit:
            job._overrun = job._overrun or Overrun(job, self.on_stuck)
            job._overrun.add(reason)
        if reason is job._stopped:
            overstay = job._stop_grace + _OVERSTAY_SECONDS
            self._loop.call_later(overstay, _warn_of_overstay, weakref.ref(job), overstay)


def _cancel_runner(job: RunningJob) -> None:
    if job._runner:
        job._told = True
        job._runner.cancel()


async def _close_stale_connections(thread: HandlerThread, *, before_job: bool) -> None:
    await thread.call(functools.partial(django_connections.close_stale, before_job=before_job))


async def _report_backpressure(job: RunningJob, wait: str | None, resource: str | None) -> None:
    """The outcome says something else, and the rate must slow down all the same."""
    with contextlib.suppress(CoordinatorError, asyncio.CancelledError):
        await job._core.adrive(report_backpressure(job._as_holder(), wait, resource=resource))


def _warn_of_overstay(reference: "weakref.ref[RunningJob]", seconds: float) -> None:
    if (job := reference()) and job._on_stop and job._stopped and not job._stuck:
        logger.warning(
            "job %d (%s) was told to stop %d s ago (%s) and keeps its slot until its handler ends",
            *(job.id, job.task, seconds, job._stopped.error),
            extra=log_fields(job),
        )


def _log(job: RunningJob, outcome: Outcome) -> None:
    if outcome.state == "completed":
        level = logging.DEBUG
    elif outcome.state == "failed" or outcome.cause == "lease_expired":
        level = logging.WARNING
    else:
        level = logging.INFO
    logger.log(
        level,
        "job %d (%s), attempt %d, %s%s",
        *(job.id, job.task, job.attempt, outcome.state),
        f": {outcome.error}" if outcome.error else "",
        extra=log_fields(job),
    )
