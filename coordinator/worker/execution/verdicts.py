"""Learning whether an outcome is its job's last, and telling the log."""

import logging
import sys
import time
from dataclasses import replace

from coordinator.client.failures import job_error
from coordinator.db.jsontext import encode
from coordinator.db.operations import Call
from coordinator.errors import CoordinatorError
from coordinator.worker.job.attempt import Attempt, log_fields
from coordinator.worker.job.outcomes import Outcome

log = logging.getLogger("coordinator.worker")


async def judged(attempt: Attempt, outcome: Outcome, *, for_hooks: bool) -> Outcome:
    """The outcome as the database will store it, with `final` and the exception of a failure."""
    if outcome.state in ("completed", "cancelled") and not outcome._instructions:
        return replace(outcome, final=True)
    is_blameless = outcome.state == "suspended" or outcome.cause == "shutdown" or outcome._gives_way
    if is_blameless and not for_hooks:
        return outcome  # it cannot turn out to be a failure
    judged = await _ask(attempt, outcome)
    if judged.cause == "uncommitted" and judged.state == "failed":
        judged = replace(judged, error="the transaction that called complete() did not commit")
    by_a_limit = attempt.stopped is not None and judged.cause in ("timeout", "lease_expired")
    if by_a_limit or (_is_failure(judged) and judged.exception is None):
        details = {"state": judged.state, "cause": judged.cause, "error": judged.error}
        error = job_error({"id": attempt.job_id, "status": "terminal", "details": details})
        error.__cause__ = judged.exception  # which shows where the handler was
        return replace(judged, exception=error)
    return judged


async def _ask(attempt: Attempt, outcome: Outcome) -> Outcome:
    reported = {"state": outcome.state, "cause": outcome.cause, **(outcome._instructions or {})}
    patience = min(attempt.deadline - time.monotonic(), attempt.core.transport.retry_for)
    patience = 0 if attempt.stopped else max(patience, 0)  # a stop must not wait out an outage
    try:
        arguments = attempt.lease_args | {"outcome": encode(reported, "the outcome")}
        [row] = await attempt.core.arun(Call("judge_attempt", arguments, retry_for=patience))
    except CoordinatorError:
        # Attempts that did not count make this too high, so that no last failure goes untold.
        is_last = attempt.grant["attempt"] >= attempt.options.get("max_attempts", 3)
        return replace(outcome, final=outcome._is_final or (outcome.state == "failed" and is_last))
    if row["state"] is None:  # the job is someone else's by now
        return outcome
    return replace(outcome, state=row["state"], cause=row["cause"], final=row["final"])


def _is_failure(outcome: Outcome) -> bool:
    is_lost = outcome.state == "interrupted" and outcome.final and not outcome._gives_way
    return outcome.state == "failed" or is_lost


def is_alarming(attempt: Attempt, outcome: Outcome) -> bool:
    return outcome.final and _is_failure(outcome) and attempt.task._reports_failures


def report_failure(attempt: Attempt, outcome: Outcome) -> None:
    """Call it in the handler's context, where an error tracker has what the job told it."""
    fields = log_fields(attempt)
    log.error(
        "job %d (%s), attempt %d, failed for good: %s",
        *(attempt.job_id, attempt.grant["task"], attempt.grant["attempt"]),
        (outcome.error or "").partition("\n\n")[0],
        exc_info=outcome.exception,
        extra=fields,
    )
    # From its version 3, Sentry reads no log unless asked to. If it has, it drops this repeat.
    if sentry := sys.modules.get("sentry_sdk"):
        sentry.capture_exception(outcome.exception, extras=fields)


def log_outcome(attempt: Attempt, outcome: Outcome) -> None:
    if outcome.state == "completed":
        level = logging.WARNING if outcome.error else logging.DEBUG  # it raised after `complete`
    elif outcome.state == "failed" or outcome.cause in ("lease_expired", "not_understood"):
        level = logging.WARNING
    else:
        level = logging.INFO
    log.log(
        level,
        "job %d (%s), attempt %d, %s%s",
        *(attempt.job_id, attempt.grant["task"], attempt.grant["attempt"], outcome.state),
        f": {outcome.error}" if outcome.error else "",
        extra=log_fields(attempt),
    )
