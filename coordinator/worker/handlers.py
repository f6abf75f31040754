"""Calling a task's function, wherever it runs: on the loop, in a thread or in a child process."""

import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Coroutine
from dataclasses import replace
from inspect import isawaitable
from typing import TYPE_CHECKING, Any, NoReturn

from coordinator.client import tracing
from coordinator.errors import InvalidArgument
from coordinator.worker.effects import if_committed
from coordinator.worker.garbage import release_frames
from coordinator.worker.job import RunningJob, running
from coordinator.worker.outcomes import Outcome, failed_for_good, raised, returned

if TYPE_CHECKING:
    from opentelemetry.trace import Span

Finish = Callable[[RunningJob, Coroutine[Any, Any, Outcome]], Outcome]
"""Runs a coroutine on the event loop for a plain handler's thread, which waits meanwhile."""


def call_plain(job: RunningJob, finish: Finish) -> Outcome:
    if not tracing.is_on():
        return _call_plain(job, finish)
    with tracing.processing(job._grant) as span:
        return _noted(span, _call_plain(job, finish))


async def call_async(job: RunningJob) -> Outcome:
    if not tracing.is_on():
        return await _call_async(job)
    with tracing.processing(job._grant) as span:
        return _noted(span, await _call_async(job))


def _noted(span: "Span", outcome: Outcome) -> Outcome:
    span.set_attribute("coordinator.state", outcome.state)
    if outcome.state in ("failed", "interrupted"):
        tracing.mark_failed(span, outcome.cause or "error", outcome.error or "")
    return outcome


def _call_plain(job: RunningJob, finish: Finish) -> Outcome:
    task = job._task
    try:
        try:
            arguments = task._arguments.load(job._grant["args"], job._grant.get("notes"))
        except InvalidArgument as error:
            return failed_for_good(str(error))
        value = task.function(**arguments)
        if value is not None and isawaitable(value):  # as from an async function's decorator
            return finish(job, _call_async(job, value))
        outcome = returned(value)
    except BaseException as error:
        outcome = failed(job, error)
    return conclude(job, outcome)


async def _call_async(job: RunningJob, value: Any = None) -> Outcome:
    """Call the function, unless it has been called and gave `value`, and await what it gives."""
    task = job._task
    try:
        if value is None:
            try:
                arguments = task._arguments.load(job._grant["args"], job._grant.get("notes"))
            except InvalidArgument as error:
                return failed_for_good(str(error))
            value = task.function(**arguments)
        value = await value
        while value is not None and isawaitable(value):
            value = await value
        outcome = returned(value)
    except BaseException as error:
        outcome = failed(job, error)
    outcome = conclude(job, outcome)
    if job._offloads and outcome.state != "completed" and (job._stopped or job.slots or job.also):
        await job._offloads.wait_for_abandoned()
    return outcome


def failed(job: RunningJob, error: BaseException) -> Outcome:
    if job._forked:
        _exit_fork(error)
    outcome = raised(error)
    release_frames(error)
    suspended = job._stopped is not None and job._stopped.state == "suspended"
    if suspended and isinstance(error, BaseExceptionGroup) and outcome._is_final:
        job._stopped = outcome  # the replay would only meet it again
    return outcome


def conclude(job: RunningJob, outcome: Outcome) -> Outcome:
    """What to record, given how the handler ended and whether it had been told to stop."""
    if job._forked:
        _exit_fork(SystemExit())
    if (reason := job._stopped) is not None:
        # A handler that knew may have returned early, so its return proves nothing. One that
        # never knew did all of its work, which is worth keeping unless it broke its time limit.
        whole = outcome.state == "completed" and not job._told and reason.cause != "timeout"
        if not whole:
            outcome = replace(reason, _result=outcome._result, _backpressure=outcome._backpressure)
    if job._completes_itself and outcome.state == "completed":
        outcome = if_committed(outcome)
    return outcome if job._usage is None else replace(outcome, usage=job._usage)


def _exit_fork(error: BaseException) -> NoReturn:
    """The copy of a handler that called `os.fork` ends as a program does, and is no worker."""
    status = error.code if isinstance(error, SystemExit) else 1
    with contextlib.suppress(Exception):
        if not isinstance(error, SystemExit):
            traceback.print_exception(error)
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status if isinstance(status, int) else int(status is not None))


def _note_fork() -> None:
    if job := running.get(None):
        job._forked = True


os.register_at_fork(after_in_child=_note_fork)
