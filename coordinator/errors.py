"""Every error that the library raises.

A class that sets `sqlstate` is raised for that SQLSTATE of the SQL functions.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

from coordinator.retry_after import RetryAfter, retry_after_text

_BY_SQLSTATE: dict[str, type["CoordinatorError"]] = {}


class CoordinatorError(Exception):
    """The base of every error that the library raises."""

    sqlstate: ClassVar[str | None] = None

    enqueued: Sequence[int] = ()
    """If `enqueue_many` raised this: the ids of the jobs that it had already enqueued."""

    def __init_subclass__(cls) -> None:
        if code := vars(cls).get("sqlstate"):
            _BY_SQLSTATE[code] = cls


class ConfigurationError(CoordinatorError):
    """A setting, such as the DSN, cannot be used."""


class SchemaError(CoordinatorError):
    """The database lacks the coordinator schema, or has one that is too old."""


class DatabaseUnavailable(CoordinatorError):
    """The database could not be reached, or written to, in the time allowed."""


class DatabaseError(CoordinatorError):
    """PostgreSQL refused a call for a reason that has no class of its own."""


class PermissionDenied(DatabaseError):
    """The database role lacks the right to make this call."""

    sqlstate = "42501"


class NotAuthorized(PermissionDenied):
    """The job lacks a capability, or the HTTP token does not reach this far."""

    sqlstate = "CO051"


class Unauthenticated(PermissionDenied):
    """The HTTP token is missing, unknown, expired or revoked."""


class InvalidArgument(CoordinatorError, ValueError):
    """An argument cannot be used. The call changed nothing."""

    sqlstate = "22023"


class TooLarge(InvalidArgument):
    """A name, argument or result is over its size limit."""

    sqlstate = "CO009"


class InvalidResult(InvalidArgument):
    """A result does not fit its annotation. `result` has it as JSON, as far as that can hold it."""

    def __init__(self, message: str, *, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class UnknownResource(CoordinatorError):
    """No resource has that name."""

    sqlstate = "CO001"


class LeaseLost(CoordinatorError):
    """The lease is no longer held, so its slots may belong to someone else."""

    sqlstate = "CO002"


class ResourceDraining(CoordinatorError):
    """The resource serves what waits, and takes no new requests."""

    sqlstate = "CO003"


class QueueFull(CoordinatorError):
    """The resource's queue is at its maximum depth."""

    sqlstate = "CO004"


class ResourceLocked(CoordinatorError):
    """Another transaction kept the resource locked. The call may be repeated."""

    sqlstate = "CO005"


class UnknownWorker(CoordinatorError):
    """The worker's registration has lapsed."""

    sqlstate = "CO006"


class CapacityMismatch(CoordinatorError):
    """The resource exists with another capacity, and the call may not resize it."""

    sqlstate = "CO007"


class UnknownRequest(CoordinatorError):
    """No ticket or job has that id."""

    sqlstate = "CO008"


class BudgetExhausted(CoordinatorError):
    """The budget has too little left. Nothing was charged."""

    sqlstate = "CO010"


class CursorExpired(CoordinatorError):
    """Retention has removed attempts that the feed had yet to give."""

    sqlstate = "CO040"


class CursorDiverged(CoordinatorError):
    """The cursor has read an attempt that this database lacks, as after a restore."""

    sqlstate = "CO041"


class UnknownBudget(CoordinatorError):
    """No budget has that name."""

    sqlstate = "CO011"


class ReservationConflict(InvalidArgument):
    """The reservation id was used before, with other amounts."""

    sqlstate = "CO012"


class KeyConflict(InvalidArgument):
    """The idempotency key is held by a request for another task."""

    sqlstate = "CO014"


class UnknownReservation(CoordinatorError):
    """The budget has no reservation with that id."""

    sqlstate = "CO013"


class UnknownModel(CoordinatorError):
    """No host serves a model of that name."""

    sqlstate = "CO060"


class ModelTooLarge(CoordinatorError):
    """The model, or the memory asked for, would not fit even if all that can be evicted were."""

    sqlstate = "CO061"


class RuntimeUnavailable(CoordinatorError):
    """No host can serve the model now: its runtime or its agent is down."""

    sqlstate = "CO062"


class ModelLoadFailed(RuntimeUnavailable):
    """The model's last load failed or timed out. It is tried again after a backoff."""

    sqlstate = "CO063"


class UnknownHost(CoordinatorError):
    """No agent has given that host a memory budget."""

    sqlstate = "CO064"


class HostInUse(CoordinatorError):
    """Another agent acts for the host, or leases still hold its memory."""

    sqlstate = "CO065"


class QueueTimeout(CoordinatorError):
    """No slot came in time, and the request was withdrawn. `waited` is in seconds."""

    def __init__(self, message: str, *, waited: float = 0.0) -> None:
        super().__init__(message)
        self.waited = waited


class QueueDeadlinePassed(QueueTimeout):
    """The database ended the request at its `queue_timeout`."""


class RequestEnded(CoordinatorError):
    """The request ended without giving this caller what it waited for."""

    def __init__(
        self,
        message: str,
        *,
        id: int | None = None,
        state: str | None = None,
        cause: str | None = None,
        error: str | None = None,
        result: Any = None,
    ) -> None:
        super().__init__(message)
        self.id = id
        self.state = state
        self.cause = cause
        self.error = error
        self.result = result


class RequestCancelled(RequestEnded):
    """The request was cancelled."""


class TicketLapsed(RequestEnded):
    """The ticket's owner did not poll it for longer than its lease time."""


class JobFailed(RequestEnded):
    """The job ended for good without completing."""


class JobCancelled(JobFailed, RequestCancelled):
    """The job was cancelled."""


class JobTimedOut(JobFailed):
    """The job's last attempt ran past its run-time limit."""


class JobInterrupted(JobFailed):
    """The worker of the job's last attempt died or lost its lease."""


class JobExpired(JobFailed):
    """The job reached its `queue_timeout` before it could start."""


class ResultTimeout(CoordinatorError, TimeoutError):
    """The job did not end in the time that the caller would wait. It goes on."""


class ClientClosed(CoordinatorError):
    """The client was closed while this call waited."""


class JobError(CoordinatorError):
    """For a handler to raise: fails the attempt with this message, and no traceback.

    The job is retried while attempts remain. `result` is stored with the failure.
    """

    def __init__(self, message: str, *, result: Any = None, cause: str = "error") -> None:
        super().__init__(message)
        self.result = result
        self.cause = cause


class PermanentFailure(JobError):
    """For a handler to raise: fails the job without retry."""


class Backpressure(CoordinatorError):
    """For a holder to raise: the provider refused a call, as with HTTP 429.

    The rate slows down, and a job runs again without having spent an attempt.
    """

    def __init__(self, retry_after: RetryAfter = None, *, resource: str | None = None) -> None:
        self.retry_after = retry_after_text(retry_after)
        self.resource = resource
        super().__init__(self.retry_after)

    def __str__(self) -> str:
        until = f", Retry-After: {self.retry_after}" if self.retry_after else ""
        return f"the provider refused the call{until}"


class JobStopped(CoordinatorError):
    """Raised inside a plain handler that asks whether it should go on, when it should not."""

    sqlstate = "CO023"


class NoCurrentJob(CoordinatorError, LookupError):
    """`current_job()` was called outside a job."""


class InvalidStep(InvalidArgument):
    """A step's name, result or options cannot be used. Uncaught, it fails the job without retry."""

    sqlstate = "CO030"


class AlreadyCompleted(CoordinatorError):
    """`complete` was called for a job whose completion is already written."""

    sqlstate = "CO031"


class AlreadyEnded(CoordinatorError):
    """The job has ended for good, and so cannot get a signal."""

    sqlstate = "CO033"


class Erased(RequestEnded):
    """The job's payloads were erased, or are past their retention: it has no result or output, and
    cannot be retried."""

    sqlstate = "CO034"


class SignalTimeout(PermanentFailure):
    """The signal did not come in time. Uncaught, it fails the job without retry."""

    def __init__(self, message: str) -> None:
        super().__init__(message, cause="signal_timeout")


class ReceiptBusy(JobError):
    """Another job was still doing a shared step's work when the wait for it ran out."""


class ReceiptFailed(PermanentFailure):
    """A shared step's work has failed for good under this key, in this job or another."""


class ScopeChanged(CoordinatorError):
    """The credential changed under a shared step. Raised by its function, it asks for a new try."""


class TreeRefused(InvalidArgument):
    """A spawn or a sleep cannot be granted. Uncaught, it fails the job without retry."""


class TreeCycle(TreeRefused):
    """The child's task is among its ancestors, or the child would wait for one of them."""

    sqlstate = "CO020"


class TreeTooDeep(TreeRefused):
    """The child would be deeper than its root's `max_tree_depth`."""

    sqlstate = "CO021"


class ReplayMismatch(TreeRefused):
    """A replay spawned something else under a key than the run before it did."""

    sqlstate = "CO022"


class UnknownSchedule(CoordinatorError):
    """No schedule has that name."""

    sqlstate = "CO032"
