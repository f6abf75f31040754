"""Running one job to its outcome. Nothing here knows where jobs come from or outcomes go."""

import asyncio
import logging
from collections.abc import Iterable
from typing import Any

from coordinator.worker.children import Children, locate
from coordinator.worker.handlers import call_async, call_plain, conclude
from coordinator.worker.hooks import Hooks, call_hook
from coordinator.worker.job import RunningJob, log_fields, running
from coordinator.worker.outcomes import Outcome, raised, timed_out
from coordinator.worker.tasks import Task
from coordinator.worker.threads import HandlerThread, Threads

logger = logging.getLogger("coordinator.worker")

_OVERSTAY_WARNING_SECONDS = 10


class Executor:
    """Runs jobs of the given tasks. Make it, use it and close it on one event loop."""

    def __init__(self, tasks: Iterable[Task[..., Any]], hooks: Hooks, processes: bool) -> None:
        self.tasks = {task.name: task for task in tasks}
        self._hooks = hooks
        self._loop = asyncio.get_running_loop()
        self._threads = Threads()
        self._children = Children()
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
        location = self._in_child.get(job._task)
        thread = timer = None
        job._interrupt = self._interrupt
        try:
            if location or job._task._is_async:
                job._runner = asyncio.current_task(self._loop)
            else:
                thread = self._threads.borrow()
            for hook in self._hooks.before_job:
                await call_hook(hook, job, thread=thread)
            if job._stopped is not None:
                outcome = job._stopped
            elif location:
                async with self._children.lend(location) as child:
                    timer = self._start_clock(job)
                    outcome = await child.run(location, job)
            else:
                timer = self._start_clock(job)
                outcome = await (thread.call(call_plain, job) if thread else call_async(job))
        except BaseException as error:
            outcome = conclude(job, raised(error))
        job._interrupt = job._runner = None
        if timer:
            timer.cancel()
        if outcome.state != "completed" or logger.isEnabledFor(logging.DEBUG):
            _log(job, outcome)
        if self._hooks.after_job:
            await self._after(job, outcome, thread)
        if thread:
            self._threads.give_back(thread)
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
            except BaseException:
                logger.exception("job %d: an after_job hook failed", job.id, extra=log_fields(job))

    def _interrupt(self, job: RunningJob) -> None:
        self._loop.call_soon_threadsafe(self._cancel_runner, job)

    def _cancel_runner(self, job: RunningJob) -> None:
        if job._runner:
            job._told = True
            job._runner.cancel()
        if job._interrupt:
            self._loop.call_later(_OVERSTAY_WARNING_SECONDS, _warn_of_overstay, job)


def _warn_of_overstay(job: RunningJob) -> None:
    if job._interrupt and job._stopped:
        logger.warning(
            "job %d (%s) was told to stop %d s ago (%s) and keeps its slot until its handler ends",
            *(job.id, job.task, _OVERSTAY_WARNING_SECONDS, job._stopped.error),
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
