"""An exception group, such as a `TaskGroup` raises, is judged by what is in it."""

import math

from coordinator.errors import Backpressure

_MAX_WAITS = 20  # so that their list is short enough to be read


def leaves(error: BaseException) -> list[BaseException]:
    """The exceptions in a group and in its groups, in order. Any other is its own leaf."""
    found, pending = [], [error]
    while pending:
        if isinstance(each := pending.pop(), BaseExceptionGroup):
            pending += reversed(each.exceptions)
        else:
            found.append(each)
    return found


def backpressure_in(error: BaseException | None) -> Backpressure | None:
    """The refusal that `error` is or holds. Several become one, with the longest of their waits."""
    refusals = [each for each in leaves(error) if isinstance(each, Backpressure)] if error else []
    if len(refusals) < 2:
        return next(iter(refusals), None)
    resource = refusals[0].resource
    waits = {each.retry_after or "" for each in refusals if each.resource == resource} - {""}
    return Backpressure(sorted(waits, key=_seconds)[-_MAX_WAITS:], resource=resource)


def only_backpressure(error: BaseException | None) -> Backpressure | None:
    """`backpressure_in`, unless something else went wrong as well."""
    if error and all(isinstance(each, Backpressure) for each in leaves(error)):
        return backpressure_in(error)
    return None


def _seconds(wait: str) -> float:
    try:
        return float(wait)
    except ValueError:
        return math.inf  # a date, say, which the database compares with the rest
