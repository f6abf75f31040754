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
from coordinator.process.forced_exit import UNWIND_SECONDS, Invocation, exit_deadline, force_exit
from coordinator.runners.runner.lease import (
    LEASE_ENDED,
    JobCalls,
    RunnerLease,
    give_back,
    result_body,
)
from coordinator.runners.runner.output import OutputCapture
from coordinator.runners.runner.registration import Claim
from coordinator.worker.app import App
from coordinator.worker.execution.executor import Executor
from coordinator.worker.job.attempt import Attempt
from coordinator.worker.job.outcomes import LEASE_LOST, SHUT_DOWN, Outcome, failed_for_good

log = logging.getLogger("coordinator.runner")

_WATCH_SECONDS = 0.05


@dataclass
class Settings:
    """What all of a runner's jobs share."""

    url: str
    app: App
    processes: bool
    single_use: bool
    may_restart: bool
    """Whether it has no limit of jobs, and so can start afresh if a handler forces it to end."""
    invocation: Invocation
    stop_by: float = math.inf
    """The `time.monotonic()` at which a job that still runs is stopped and given back."""

    @property
    def stopping(self) -> bool:
        return self.stop_by < math.inf

    def new_executor(self) -> Executor:
        return Executor(self.app.tasks.values(), self.app._setup.hooks, self.processes)


class ClaimedJob:
    def __init__(self, settings: Settings, claim: Claim) -> None:
        self._settings = settings
        self._calls = JobCalls(settings.url, claim)
        self._lease: RunnerLease | None = None
        self._attempt: Attempt | None = None

    async def run(self) -> None:
        """Nothing else needs the loop meanwhile, so the calls around the handler may block it."""
        with contextlib.closing(self._calls.session):
            try:
                grant = self._calls.read()
                with contextlib.closing(RunnerLease(self._calls, grant)) as self._lease:
                    self._lease.start_renewing(self._stop_if_lost_or_asked)
                    outcome = await self._execute(grant, self._lease)
                    self._calls.finish(outcome)
            except LEASE_ENDED:
                log.warning("the job's lease was lost, so this attempt has no outcome")
            except DatabaseUnavailable as error:
                log.warning("the job is left to be recovered: %s", error)
            else:
                log.info("job %d (%s): %s", grant["id"], grant["task"], outcome.state)

    def renew_now(self) -> None:
        if self._lease:
            self._lease.renew_now()

    async def _execute(self, grant: dict[str, Any], lease: RunnerLease) -> Outcome:
        settings = self._settings
        if settings.stopping:
            return SHUT_DOWN
        executor = settings.new_executor()  # for each job, since its children hold the job's token
        try:
            task = executor.task_for(grant["task"])
        except KeyError:
            return Outcome("failed", _unknown_task(grant["task"]), "error")
        limit_is_open = "usual_timeout" in grant["options"] and "timeout" in task._declaration
        if limit_is_open or task._declaration.keys() - grant["options"].keys():
            try:
                self._calls.declare(task._declaration)
            except InvalidArgument as error:
                return failed_for_good(f"task {task.name!r} is declared wrongly: {error}")
        if limit_is_open:
            grant["options"] = self._calls.read()["options"]
        grant |= {"options": task._declaration | grant["options"], "service": settings.url}
        os.environ["COORDINATOR_API_TOKEN"] = self._calls.attempt_token()
        log.info("job %d (%s): attempt %d starts", grant["id"], grant["task"], grant["attempt"])
        ended = threading.Event()
        attempt = Attempt(task, grant, lease)
        with contextlib.closing(OutputCapture(attempt)) as output:
            self._attempt = attempt
            self._stop_if_lost_or_asked()
            watcher = threading.Thread(
                target=self._watch, args=[attempt, output, ended], daemon=True
            )
            watcher.start()
            try:
                return await asyncio.create_task(executor.run(attempt))
            finally:
                ended.set()
                watcher.join()
                await executor.close()
                settings.app._core.close()
                del os.environ["COORDINATOR_API_TOKEN"]

    def _stop_if_lost_or_asked(self) -> None:
        if self._attempt and self._lease:
            if self._lease.lost:
                self._attempt.stop(LEASE_LOST)
            elif self._lease.stop_reason:
                self._attempt.ask_to_stop(self._lease.stop_reason)

    def _watch(self, attempt: Attempt, output: OutputCapture, ended: threading.Event) -> None:
        """In a thread, since a heartbeat may hang and an async handler may block the loop."""
        force_at = math.inf
        while not ended.wait(_WATCH_SECONDS):
            now, settings = time.monotonic(), self._settings
            self._stop_if_lost_or_asked()
            if now >= settings.stop_by:
                attempt.stop(SHUT_DOWN)
            if attempt.stopped and (settings.single_use or settings.stopping or attempt.stuck):
                force_at = exit_deadline(
                    min(force_at, max(now, attempt.grace_ends) + UNWIND_SECONDS)
                )
                if now >= force_at:
                    output.restore()
                    log.warning("the handler did not stop in time: ending the process")
                    lease = [self._calls.claim.job_id, self._calls.session.token]
                    last = [settings.url, *lease, result_body(attempt.stopped)]
                    restart = settings.may_restart and not settings.stopping
                    force_exit(give_back, last, settings.invocation, restart=restart)


def _unknown_task(name: str) -> str:
    if name.partition(":")[0] == "shell":
        return "this runner was started without --shell, and runs no shell commands"
    return f"this runner has no task {name!r}"
