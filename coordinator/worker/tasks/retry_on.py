"""Which exceptions a task is tried again for."""

from collections.abc import Iterable

from coordinator import errors
from coordinator.client.exception_groups import leaves

Kinds = tuple[type[BaseException], ...]
RetryOn = type[BaseException] | Iterable[type[BaseException]] | None

# These ask for another attempt, or are the library's own trouble and none of the handler's.
_ALWAYS: Kinds = (
    *(errors.JobError, errors.Backpressure, errors.JobStopped, errors.ScopeChanged),
    *(errors.DatabaseUnavailable, errors.ResourceLocked, errors.LeaseLost, errors.ClientClosed),
)
_NEVER: Kinds = (
    *(errors.PermanentFailure, errors.BudgetExhausted),
    *(errors.InvalidResult, errors.InvalidStep, errors.TreeRefused),
)


def checked_retry_on(given: RetryOn) -> Kinds | None:
    if given is None:
        return None
    many = isinstance(given, Iterable) and not isinstance(given, str | type)
    kinds: tuple[object, ...] = tuple(given) if many else (given,)  # type: ignore[arg-type]
    found = []
    for kind in kinds:
        if not (isinstance(kind, type) and issubclass(kind, BaseException)):
            raise errors.InvalidArgument(f"retry_on takes exception classes, not {kind!r}")
        if issubclass(kind, _NEVER):
            raise errors.InvalidArgument(f"retry_on names {kind.__name__}, which is never retried")
        found.append(kind)
    return tuple(found)


def allows(kinds: Kinds, error: BaseException) -> bool:
    """In a group, every failure must be of those kinds."""
    if isinstance(error, kinds):
        return True
    every = leaves(error)
    # A cancellation or a suspension unwinds its neighbours, which is no failure of theirs.
    failures = [each for each in every if isinstance(each, Exception | SystemExit)] or every
    return all(isinstance(each, kinds + _ALWAYS) for each in failures)
