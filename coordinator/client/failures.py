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
_GATE_ERRORS: dict[str, type[errors.CoordinatorError]] = {
    "budget_exhausted": errors.BudgetExhausted,
    "unpriced": errors.NotAuthorized,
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
    fields = _fields(row)
    if reason := row["details"].get("erased"):
        return errors.Erased(f"job {row['id']} has no result: {reason}", **fields)
    kind = _JOB_ERRORS.get(fields["cause"]) or _JOB_ERRORS.get(fields["state"], errors.JobFailed)
    return kind(_message("job", fields), **fields)


def ticket_error(row: Row) -> errors.CoordinatorError:
    if row["status"] == "unknown":
        return errors.TicketLapsed(f"the database no longer knows ticket {row['id']}", id=row["id"])
    fields = _fields(row)
    if fields["cause"] == "deadline":
        return errors.QueueDeadlinePassed(
            f"ticket {row['id']} reached its queue_timeout",
            waited=row["details"].get("waited", 0.0),
        )
    if fields["cause"] in _GATE_ERRORS:
        return _GATE_ERRORS[fields["cause"]](fields["error"])
    if fields["cause"] in ("waiter_lapsed", "lease_expired"):
        return errors.TicketLapsed(_message("ticket", fields), **fields)
    kind = errors.RequestCancelled if fields["state"] == "cancelled" else errors.RequestEnded
    return kind(_message("ticket", fields), **fields)


def _fields(row: Row) -> dict[str, Any]:
    details = row["details"]
    return {"id": row["id"]} | {k: details.get(k) for k in ("state", "cause", "error", "result")}


def _message(kind: str, fields: dict[str, Any]) -> str:
    verb = {"failed": "failed", "completed": "has already completed"}.get(
        fields["state"], f"was {fields['state']}"
    )
    lines = (fields["error"] or "").strip().splitlines()
    # A traceback ends with what was raised.
    reason = lines[-1 if lines[0].startswith("Traceback") else 0] if lines else fields["cause"]
    return f"{kind} {fields['id']} {verb}" + (
        f": {reason}" if reason not in (None, fields["state"]) else ""
    )
