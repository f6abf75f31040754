"""Which models a call goes to when its own cannot answer, and which error it gets if none can."""

from collections.abc import Awaitable, Callable
from typing import Literal, NamedTuple

from coordinator import errors
from coordinator.db.operations import Call, Row
from coordinator.service.backend import Backend
from coordinator.service.errors import ApiError
from coordinator.service.inference.relay import NeverDelivered
from coordinator.service.inference.reply import Reply

# Down: nothing is there to call. Held: it will take calls again soon.
# Unfit: it cannot take this call at all.
Verdict = Literal["failed", "down", "held", "no room", "unfit"]

_UNAVAILABLE = errors.ModelTooLarge, errors.ResourceDraining, errors.QueueFull, errors.QueueTimeout
_NO_SUCH_ROUTE = (404, 405, 501)


class _Miss(NamedTuple):
    verdict: Verdict
    model: str
    options: dict[str, str]
    error: Exception
    labels: tuple[int | None, str | None]
    """The request and the model to name in the answer's headers."""


async def call_with_fallbacks(
    attempt: Callable[..., Awaitable[None]], model: str, backend: Backend, reply: Reply
) -> None:
    """The database is asked for fallbacks only once the model itself has failed."""

    async def miss_of(name: str, **options: str) -> _Miss | None:
        try:
            await attempt(name, **options)
        except (ApiError, errors.CoordinatorError) as error:
            verdict = _verdict(error, is_fallback=bool(options))
            if reply.started or reply.gone or not verdict:
                raise
            return _Miss(verdict, name, options, error, (reply.request_id, reply.model))
        return None

    if not (first := await miss_of(model)):
        return None
    copies = await _describe(backend, model)
    fallbacks = (copies[0]["fallbacks"] or []) if copies else []
    # Another host may have the model, or the agent may bring it back.
    if isinstance(first.error, NeverDelivered) and (len(copies) > 1 or not fallbacks):
        first = await miss_of(model)
        if not first:
            return None
    if fallbacks and not copies[0]["placement"]:  # a name that only stands for others
        first = first._replace(verdict="unfit")

    misses = [first]
    for name in fallbacks:
        if not (miss := await miss_of(name, fallback_for=copies[0]["model"])):
            return None
        misses.append(miss)

    tried = [miss for miss in misses if miss.verdict != "unfit"]
    held = next((each for each in tried if each.verdict == "held"), None)
    if held and all(each.verdict != "failed" for each in tried):
        return await attempt(held.model, patient=True, **held.options)
    # What went wrong with the earliest choice tells most, and that one is held tells least.
    telling = next((each for each in tried if each.verdict != "held"), None)
    telling = telling or (first if copies and copies[0]["placement"] else misses[-1])
    reply.request_id, reply.model = telling.labels
    raise telling.error


def _verdict(error: Exception, *, is_fallback: bool) -> Verdict | None:
    """None if no other model would do better, as when the call itself is at fault."""
    if isinstance(error, errors.RuntimeUnavailable) and "is held" in str(error):
        return "held"
    if isinstance(error, errors.RuntimeUnavailable):
        return "down"
    if isinstance(error, errors.BudgetExhausted):
        return "no room"
    if isinstance(error, _UNAVAILABLE):
        return "failed"
    if isinstance(error, errors.UnknownModel):
        return "unfit"
    if isinstance(error, errors.InvalidArgument | errors.NotAuthorized):
        return "unfit" if is_fallback else None
    if not isinstance(error, ApiError) or error.code == "unauthorized":
        return None
    if error.code == "runtime_unavailable":
        return "down"
    if is_fallback and (error.status in _NO_SUCH_ROUTE or error.code == "model_not_served"):
        return "unfit"
    return None if 400 <= error.status < 500 and error.status != 429 else "failed"


async def _describe(backend: Backend, model: str) -> list[Row]:
    try:
        return await backend.run(Call("describe_model", {"model": model}))
    except errors.CoordinatorError:
        return []
