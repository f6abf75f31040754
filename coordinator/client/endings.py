"""The error that stands for each way in which a request can end."""

from typing import Any

from coordinator import errors
from coordinator.db.operations import Row

_JOB_ERRORS: dict[str, type[errors.JobFailed]] = {
    "timeout": errors.JobTimedOut,
    "deadline": errors.JobExpired,
    "lease_expired": errors.JobInterrupted,
    "cancelled": errors.JobCancelled,
    "interrupted": errors.JobInterrupted,
}
_RESIDENCY_ERRORS: dict[str, type[errors.CoordinatorError]] = {
    "unknown_model": errors.UnknownModel,
    "unknown_host": errors.UnknownHost,
    "model_too_large": errors.ModelTooLarge,
    "runtime_unavailable": errors.RuntimeUnavailable,
    "model_load_failed": errors.ModelLoadFailed,
}


def job_error(row: Row) -> errors.CoordinatorError:
    if row["status"] == "unknown":
        return errors.UnknownRequest(
            f"there is no job {row['id']}: it is not committed, or its history is gone"
        )
    facts = _facts(row)
    kind = _JOB_ERRORS.get(facts["cause"]) or _JOB_ERRORS.get(facts["state"], errors.JobFailed)
    return kind(_story("job", facts), **facts)


def ticket_error(row: Row) -> errors.CoordinatorError:
    if row["status"] == "unknown":
        return errors.TicketLapsed(f"the database no longer knows ticket {row['id']}", id=row["id"])
    facts = _facts(row)
    if facts["cause"] == "deadline":
        return errors.QueueDeadlinePassed(
            f"ticket {row['id']} reached its queue_timeout",
            waited=row["details"].get("waited", 0.0),
        )
    if facts["cause"] in _RESIDENCY_ERRORS:
        return _RESIDENCY_ERRORS[facts["cause"]](facts["error"])
    if facts["cause"] in ("waiter_lapsed", "lease_expired"):
        return errors.TicketLapsed(_story("ticket", facts), **facts)
    kind = errors.RequestCancelled if facts["state"] == "cancelled" else errors.RequestEnded
    return kind(_story("ticket", facts), **facts)


def _facts(row: Row) -> dict[str, Any]:
    details = row["details"]
    return {"id": row["id"]} | {k: details.get(k) for k in ("state", "cause", "error", "result")}


def _story(kind: str, facts: dict[str, Any]) -> str:
    verb = {"failed": "failed", "completed": "has already completed"}.get(
        facts["state"], f"was {facts['state']}"
    )
    lines = (facts["error"] or "").strip().splitlines()
    # A traceback ends with what was raised.
    reason = lines[-1 if lines[0].startswith("Traceback") else 0] if lines else facts["cause"]
    return f"{kind} {facts['id']} {verb}" + (
        f": {reason}" if reason not in (None, facts["state"]) else ""
    )
