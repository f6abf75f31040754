"""Calling a task's function, wherever it runs: on the loop, in a thread or in a child process."""

import contextlib
import os
import traceback
from collections.abc import Callable, Coroutine
from dataclasses import replace
from inspect import isawaitable
from typing import TYPE_CHECKING, Any, NoReturn

from coordinator.client.features import tracing
from coordinator.errors import InvalidArgument, PermanentFailure
from coordinator.process.output import flush_output
from coordinator.worker.execution.current import Execution, current
from coordinator.worker.execution.garbage import release_frames
from coordinator.worker.job.attempt import Attempt
from coordinator.worker.job.outcomes import COMPLETED, NotUnderstood, Outcome, raised, returned
from coordinator.worker.tasks import retry_on

if TYPE_CHECKING:
    from opentelemetry.trace import Span

Finish = Callable[[Execution, Coroutine[Any, Any, Outcome]], Outcome]
"""Runs a coroutine on the event loop for a plain handler's thread, which waits meanwhile."""


def call_plain(execution: Execution, finish: Finish) -> Outcome:
    if not tracing.is_on():
        return _call_plain(execution, finish)
    with tracing.processing(execution.attempt.grant) as span:
        return _traced(span, _call_plain(execution, finish))


async def call_async(execution: Execution) -> Outcome:
    if not tracing.is_on():
        return await _call_async(execution)
    with tracing.processing(execution.attempt.grant) as span:
        return _traced(span, await _call_async(execution))


def _traced(span: "Span", outcome: Outcome) -> Outcome:
    span.set_attribute("coordinator.state", outcome.state)
    if outcome.state in ("failed", "interrupted"):
        tracing.mark_failed(span, outcome.cause or "error", outcome.error or "")
    return outcome


def _call_plain(execution: Execution, finish: Finish) -> Outcome:
    try:
        value = _call(execution.attempt)
        if value is not None and isawaitable(value):  # as from an async function's decorator
            return finish(execution, _call_async(execution, value))
        outcome = _returned(execution.attempt, value)
    except BaseException as error:
        outcome = failed(execution, error)
    return conclude(execution, outcome)


async def _call_async(execution: Execution, value: Any = None) -> Outcome:
    """Call the function, unless it has been called and gave `value`, and await what it gives."""
    attempt = execution.attempt
    try:
        value = await (_call(attempt) if value is None else value)
        while value is not None and isawaitable(value):
            value = await value
        outcome = _returned(execution.attempt, value)
    except BaseException as error:
        outcome = failed(execution, error)
    outcome = conclude(execution, outcome)
    calls = execution.thread_calls
    if calls and outcome.state != "completed" and (attempt.stopped or attempt.holds_slots):
        await calls.wait_for_abandoned()
    return outcome


def _call(attempt: Attempt) -> Any:
    task, grant = attempt.task, attempt.grant
    try:
        arguments = task._arguments.load(grant["args"], grant.get("notes"))
    except InvalidArgument as error:
        raise NotUnderstood(str(error)) from None
    return task.function(**arguments)


def _returned(attempt: Attempt, value: object) -> Outcome:
    if attempt.completes_itself or (value is None and attempt.task._result.is_plain):
        return COMPLETED
    return returned(value, dump=attempt.task._result.dump)


def failed(execution: Execution, error: BaseException) -> Outcome:
    if execution.forked:
        _exit_fork(error)
    attempt, outcome = execution.attempt, raised(error)
    kinds = attempt.task._retry_on
    if kinds is not None and outcome.state == "failed" and not retry_on.allows(kinds, error):
        outcome = replace(outcome, _instructions={"retry": False})
    suspended = attempt.stopped is not None and attempt.stopped.state == "suspended"
    if suspended and isinstance(error, BaseExceptionGroup) and outcome._is_final:
        attempt.stopped = replace(outcome, exception=None)  # the replay would only meet it again
    return outcome


def conclude(execution: Execution, outcome: Outcome) -> Outcome:
    """What to record, given how the handler ended and whether it had been told to stop."""
    if execution.forked:
        _exit_fork(SystemExit())
    attempt = execution.attempt
    if (reason := attempt.stopped) is not None:
        # A handler that knew may have returned early, so its return proves nothing. One that
        # never knew did all of its work, which is worth keeping unless it broke its time limit.
        keep = outcome.state == "completed" and not attempt.saw_stop and reason.cause != "timeout"
        if not keep:
            outcome = _stopped(reason, outcome)
    if attempt.completes_itself and outcome.state == "completed":
        # The database makes this a failure, unless it has the handler's own completion.
        outcome = replace(outcome, _result=None, _instructions={"cause": "uncommitted"})
    return outcome if attempt.usage is None else replace(outcome, usage=attempt.usage)


def _stopped(reason: Outcome, outcome: Outcome) -> Outcome:
    error = outcome.exception
    if reason.state == "failed" and isinstance(error, PermanentFailure):
        reason = replace(reason, _instructions=outcome._instructions)
    if reason.state != "failed" and reason.cause != "lease_expired":
        release_frames(error)
        error = None  # it only unwound the handler
    return replace(
        reason,
        usage=outcome.usage,
        exception=error,
        _result=outcome._result,
        _backpressure=outcome._backpressure,
    )


def _exit_fork(error: BaseException) -> NoReturn:
    """The copy of a handler that called `os.fork` ends as a program does, and is no worker."""
    status = error.code if isinstance(error, SystemExit) else 1
    with contextlib.suppress(Exception):
        if not isinstance(error, SystemExit):
            traceback.print_exception(error)
    flush_output()
    os._exit(status if isinstance(status, int) else int(status is not None))


def _note_fork() -> None:
    if execution := current.get(None):
        execution.forked = True


os.register_at_fork(after_in_child=_note_fork)
