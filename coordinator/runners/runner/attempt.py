"""One claimed job, from reading it to its stored outcome."""

import asyncio
import contextlib
import logging
import math
import os
import threading
import time
from dataclasses import dataclass
from typing import Any

from coordinator.errors import DatabaseUnavailable, InvalidArgument
from coordinator.runners.runner.forced_end import end_process
from coordinator.runners.runner.lease import GONE, JobLink, RunnerLease
from coordinator.runners.runner.membership import Claim
from coordinator.runners.runner.output import Output
from coordinator.worker.execution import Executor
from coordinator.worker.forced_end import Restart
from coordinator.worker.job import RunningJob
from coordinator.worker.mixins import TaskHost
from coordinator.worker.outcomes import LEASE_LOST, SHUT_DOWN, Outcome, failed_for_good
from coordinator.worker.supervision import last_grace_ends

log = logging.getLogger("coordinator.runner")

_WATCH_SECONDS = 0.05
_UNWIND_SECONDS = 3.0


@dataclass
class Terms:
    """What all of a runner's attempts share."""

    url: str
    host: TaskHost
    processes: bool
    single_use: bool
    endless: bool
    """Whether it counts no jobs, and so can start afresh if a handler forces it to end."""
    restart: Restart
    stop_by: float = math.inf
    """The `time.monotonic()` at which a job that still runs is stopped and given back."""

    def new_executor(self) -> Executor:
        return Executor(self.host.tasks.values(), self.host._hooks, self.processes)


class Attempt:
    def __init__(self, terms: Terms, claim: Claim) -> None:
        self._terms = terms
        self._link = JobLink(terms.url, claim)
        self._lease: RunnerLease | None = None
        self._job: RunningJob | None = None

    async def run(self) -> None:
        """Nothing else needs the loop meanwhile, so the calls around the handler may block it."""
        with contextlib.closing(self._link.session):
            try:
                grant = self._link.read()
                with contextlib.closing(RunnerLease(self._link, grant)) as self._lease:
                    self._lease.keep(self._pass_on_news)
                    outcome = await self._execute(grant, self._lease)
                    self._link.finish(outcome)
            except GONE:
                log.warning("the job's lease was lost, so this attempt has no outcome")
            except DatabaseUnavailable as error:
                log.warning("the job is left to be recovered: %s", error)
            else:
                log.info("job %d (%s): %s", grant["id"], grant["task"], outcome.state)

    def ask_for_news(self) -> None:
        if self._lease:
            self._lease.renew_now()

    async def _execute(self, grant: dict[str, Any], lease: RunnerLease) -> Outcome:
        terms = self._terms
        if terms.stop_by < math.inf:
            return SHUT_DOWN
        executor = terms.new_executor()  # for each job, since its children hold the job's token
        try:
            task = executor.task_for(grant["task"])
        except KeyError:
            return Outcome("failed", _unknown_task(grant["task"]), "error")
        if task._declaration.keys() - grant["options"].keys():
            try:
                self._link.declare(task._declaration)
            except InvalidArgument as error:
                return failed_for_good(f"task {task.name!r} is declared wrongly: {error}")
        grant |= {"options": task._declaration | grant["options"], "service": terms.url}
        os.environ["COORDINATOR_API_TOKEN"] = self._link.attempt_token()
        log.info("job %d (%s): attempt %d starts", grant["id"], grant["task"], grant["attempt"])
        ended = threading.Event()
        with contextlib.closing(Output(self._link)) as output:
            self._job = job = RunningJob(task, grant, lease)
            self._pass_on_news()
            watcher = threading.Thread(target=self._watch, args=[job, output, ended], daemon=True)
            watcher.start()
            try:
                return await asyncio.create_task(executor.run(job))
            finally:
                ended.set()
                watcher.join()
                await executor.close()
                terms.host._core.close()
                del os.environ["COORDINATOR_API_TOKEN"]

    def _pass_on_news(self) -> None:
        if self._job and self._lease:
            if self._lease.lost:
                self._job._stop(LEASE_LOST)
            elif self._lease.cancel_requested:
                self._job._cancel()

    def _watch(self, job: RunningJob, output: Output, ended: threading.Event) -> None:
        """In a thread, since a heartbeat may hang and an async handler may block the loop."""
        force_at = math.inf
        while not ended.wait(_WATCH_SECONDS):
            now, terms = time.monotonic(), self._terms
            self._pass_on_news()
            if now >= terms.stop_by:
                job._stop(SHUT_DOWN)
            if job._stopped and (terms.single_use or terms.stop_by < math.inf or job._stuck):
                force_at = min(force_at, now + _UNWIND_SECONDS)
                force_at = max(force_at, last_grace_ends() + _UNWIND_SECONDS)
                if now >= force_at:
                    output.restore()
                    log.warning("the handler did not stop in time: ending the process")
                    again = terms.endless and terms.stop_by == math.inf
                    end_process(self._link, job._stopped, terms.restart, again=again)


def _unknown_task(name: str) -> str:
    if name.partition(":")[0] == "shell":
        return "this runner was started without --shell, and runs no shell commands"
    return f"this runner has no task {name!r}"
