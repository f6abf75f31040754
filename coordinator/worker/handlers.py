"""Calling a task's function, wherever it runs: on the loop, in a thread or in a child process."""

from dataclasses import replace
from typing import TYPE_CHECKING

from coordinator.client import tracing
from coordinator.errors import InvalidArgument
from coordinator.worker.effects import if_committed
from coordinator.worker.job import RunningJob
from coordinator.worker.outcomes import Outcome, failed_for_good, raised, returned

if TYPE_CHECKING:
    from opentelemetry.trace import Span


def call_plain(job: RunningJob) -> Outcome:
    if not tracing.is_on():
        return _call_plain(job)
    with tracing.processing(job._grant) as span:
        return _noted(span, _call_plain(job))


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


def _call_plain(job: RunningJob) -> Outcome:
    task = job._task
    try:
        try:
            arguments = task._arguments.load(job._grant["args"])
        except InvalidArgument as error:
            return failed_for_good(str(error))
        outcome = returned(task.function(**arguments))
    except BaseException as error:
        outcome = raised(error)
    return conclude(job, outcome)


async def _call_async(job: RunningJob) -> Outcome:
    task = job._task
    try:
        try:
            arguments = task._arguments.load(job._grant["args"])
        except InvalidArgument as error:
            return failed_for_good(str(error))
        outcome = returned(await task.function(**arguments))
    except BaseException as error:
        outcome = raised(error)
    return conclude(job, outcome)


def conclude(job: RunningJob, outcome: Outcome) -> Outcome:
    """What to record, given how the handler ended and whether it had been told to stop."""
    if (reason := job._stopped) is not None:
        # A handler that knew may have returned early, so its return proves nothing. One that
        # never knew did all of its work, which is worth keeping unless it broke its time limit.
        whole = outcome.state == "completed" and not job._told and reason.cause != "timeout"
        if not whole:
            outcome = replace(reason, _result=outcome._result)
    if job._completes_itself and outcome.state == "completed":
        outcome = if_committed(outcome)
    return outcome if job._usage is None else replace(outcome, usage=job._usage)
