"""How an attempt ended, made from whatever its handler returned or raised.

Nothing here may raise, and every outcome must be storable: one job's outcome travels in the same
call as many others'. To give an exception an outcome of its own, use `@outcome_of.register`.
"""

import functools
import json
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from coordinator.client.exception_groups import backpressure_in, leaves
from coordinator.db.jsontext import clean_text, encode
from coordinator.db.payloads import enclose
from coordinator.errors import (
    Backpressure,
    BudgetExhausted,
    CoordinatorError,
    InvalidArgument,
    InvalidResult,
    InvalidStep,
    JobError,
    JobStopped,
    PermanentFailure,
    TreeRefused,
)

# The kernel keeps the first 16,384 characters; a traceback's useful part is its end.
_SUMMARY_LENGTH = 4_000
_TRACEBACK_LENGTH = 12_000
_CAUSE_LENGTH = 255


@dataclass(frozen=True, slots=True)
class Outcome:
    """How one attempt ended."""

    state: Literal["completed", "failed", "cancelled", "interrupted", "suspended"]
    error: str | None = None
    cause: str | None = None
    usage: Mapping[str, float] | None = None
    _result: str | None = None  # JSON text
    _instructions: Mapping[str, Any] | None = None  # further keys for `exchange`, such as "retry"
    _backpressure: tuple[str | None, str | None] | None = None  # met beside what ended the attempt
    exception: BaseException | None = field(default=None, compare=False, kw_only=True)
    """What made the attempt fail, with its traceback."""
    final: bool = field(default=False, kw_only=True)
    """Whether the job ends with this attempt."""

    @property
    def _failed(self) -> bool:
        """Whether it ended early, other than to wait and run again."""
        return self.state not in ("completed", "suspended") and self.cause != "backpressure"

    @property
    def _gives_way(self) -> bool:
        """Whether it was stopped for another's sake, and so has its grace to save its work."""
        return self.state == "interrupted" and self.cause in ("preempted", "gang")

    @property
    def _is_final(self) -> bool:
        return (self._instructions or {}).get("retry") is False

    @property
    def result(self) -> Any:
        """The result as it will be stored."""
        return None if self._result is None else json.loads(self._result)


COMPLETED = Outcome("completed")
CANCELLED = Outcome("cancelled", "cancelled while it ran", "cancelled")
LEASE_LOST = Outcome("interrupted", "the worker could not renew the lease", "lease_expired")
PREEMPTED = Outcome("interrupted", "it was preempted by more urgent work", "preempted")
GANG_STOPPED = Outcome("interrupted", "another member of its gang failed or was lost", "gang")
SHUT_DOWN = Outcome(
    "interrupted", "the worker shut down", "shutdown", _instructions={"spend": False}
)


def timed_out(seconds: float) -> Outcome:
    return Outcome("failed", f"ran longer than its time limit of {seconds:g} s", "timeout")


def failed_for_good(error: str) -> Outcome:
    return Outcome("failed", _shortened(error), "error", _instructions={"retry": False})


def _shortened(error: str) -> str:
    return clean_text(error[: _SUMMARY_LENGTH + _TRACEBACK_LENGTH])


def returned(
    value: object, outcome: Outcome = COMPLETED, dump: Callable[[object, str], str] = encode
) -> Outcome:
    """`outcome` with `value` as its result, or a failure if that cannot be stored."""
    try:
        result = dump(value, "the result")
    except InvalidResult as error:
        return replace(_misfit(error), exception=error)
    except CoordinatorError as error:
        return replace(failed_for_good(str(error)), exception=error)
    except BaseException as error:  # encoding runs the value's own code
        failure = failed_for_good(f"the result cannot be stored: {describe(error)}")
        return replace(failure, exception=error)
    if result == "null":
        return outcome
    if outcome is COMPLETED:
        return Outcome("completed", None, None, None, result)
    return replace(outcome, _result=result)


def raised(error: BaseException) -> Outcome:
    try:
        outcome = outcome_of(error)
        report(0, 0, outcome)
    except BaseException:  # one of our own exceptions, with attributes that make no sense
        outcome = _unexpected(error)
    return replace(outcome, exception=error)


@functools.singledispatch
def outcome_of(error: BaseException) -> Outcome:
    """The outcome of a handler that raised `error`."""
    return _unexpected(error)


@outcome_of.register
def _reported(error: JobError) -> Outcome:
    failure = Outcome(
        "failed",
        _shortened(str(error)),
        error.cause and error.cause[:_CAUSE_LENGTH],
        _instructions={"retry": False} if isinstance(error, PermanentFailure) else None,
    )
    return returned(error.result, failure)


@outcome_of.register
def _misused(error: InvalidStep | TreeRefused) -> Outcome:
    # Another attempt would pay for the work and fail alike.
    refused = error.__cause__.result if isinstance(error.__cause__, InvalidResult) else None
    return returned(refused, failed_for_good(str(error)))


@outcome_of.register
def _misfit(error: InvalidResult) -> Outcome:
    return returned(error.result, failed_for_good(str(error)))


class NotUnderstood(InvalidArgument):
    """A job's arguments do not fit this worker's version of its task."""


@outcome_of.register
def _not_understood(error: NotUnderstood) -> Outcome:
    """The database has it wait for a newer worker: see sql/kernel/reruns.sql."""
    return Outcome("interrupted", _shortened(str(error)), "not_understood")


@outcome_of.register
def _backpressure(error: Backpressure) -> Outcome:
    facts = {"retry_after": error.retry_after, "resource": error.resource}
    return returned(facts, Outcome("interrupted", str(error), "backpressure"))


@outcome_of.register
def _exhausted(error: BudgetExhausted) -> Outcome:
    return replace(failed_for_good(str(error)), cause="budget")


@outcome_of.register(BaseExceptionGroup)
def _grouped(group: BaseExceptionGroup[BaseException]) -> Outcome:
    """What no retry can mend decides, then any other failure, and backpressure only by itself."""
    every, refusal = leaves(group), backpressure_in(group)
    # A cancellation or a suspension unwinds its neighbours, which is no failure of theirs.
    failures = [
        each
        for each in every
        if isinstance(each, Exception | SystemExit)
        and not isinstance(each, Backpressure | JobStopped)
    ]
    if not failures:
        decisive = refusal or every[0]
    else:
        ours = (each for each in failures if isinstance(each, CoordinatorError))
        decisive = next((each for each in ours if raised(each)._is_final), failures[0])
    outcome = raised(decisive)
    if outcome.state == "failed" and (len(every) > 1 or not isinstance(decisive, CoordinatorError)):
        summary = (outcome.error or "").partition("\n\nTraceback")[0][:_SUMMARY_LENGTH]
        outcome = replace(outcome, error=clean_text(f"{summary}\n\n{_traceback(group)}".rstrip()))
    if refusal and len(every) > 1:
        outcome = replace(outcome, _backpressure=(refusal.retry_after, refusal.resource))
    return outcome


def _unexpected(error: BaseException) -> Outcome:
    return Outcome("failed", describe(error), "error")


def describe(error: BaseException) -> str:
    """The exception's type and message, then its traceback."""
    summary = type(error).__name__
    try:
        if message := str(error):
            summary = f"{summary}: {message[:_SUMMARY_LENGTH]}"
    except BaseException:
        summary = f"{summary}: <its str() failed>"
    return clean_text(f"{summary}\n\n{_traceback(error)}".rstrip())


def _traceback(error: BaseException) -> str:
    try:
        return "".join(traceback.format_exception(error))[-_TRACEBACK_LENGTH:]
    except BaseException:
        return ""


def report(job_id: int, token: int, outcome: Outcome) -> str:
    """One element of `exchange`'s `finished`, as JSON text."""
    if outcome is COMPLETED:
        return f'{{"id":{job_id},"token":{token}}}'
    text = f'{{"id":{job_id},"token":{token}'
    if outcome.state != "completed" or outcome.usage or outcome._instructions:
        fields = {
            "state": outcome.state,
            "error": outcome.error,
            "cause": outcome.cause,
            "usage": outcome.usage,
            **(outcome._instructions or {}),
        }
        text += "," + json.dumps({k: v for k, v in fields.items() if v is not None})[1:-1]
    if outcome._result is not None:
        text += f',"result":{enclose(outcome._result)}'
    return text + "}"
