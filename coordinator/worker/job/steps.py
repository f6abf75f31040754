"""A step: its options, and the calling of its function when the journal or a receipt asks."""

import inspect
from collections.abc import Callable
from typing import Any, TypedDict

from coordinator.client.core import until_emit
from coordinator.client.options import Duration, seconds
from coordinator.client.plans import Stream
from coordinator.errors import InvalidStep
from coordinator.worker.job.journal import Journal, Work, step_json
from coordinator.worker.job.receipts import Scope, SharedStep


class StepOptions(TypedDict, total=False):
    key: Any
    """Any JSON. Jobs of one tenant share the result of steps with the same name, key and scope."""
    scope: Scope
    """The name of the credential that the work uses, or a function that gives the present one."""
    force: bool
    """Do the work although another job has."""
    stale_after: Duration | None
    """Do the work again if the shared result is this old."""
    wait: Duration
    """How long to wait for a job that is doing the same work. Default: 60 s."""
    conn: Any
    """Record the step in this connection's open transaction. Not with `key`."""


def run(journal: Journal, name: str, fn: Callable[[], Any], options: StepOptions) -> Any:
    stream = _plan(journal, name, fn, work := Work(), options)
    while journal.attempt.core.drive(until_emit(stream)):
        try:
            work.value, work.error = fn(), None
            if inspect.iscoroutine(work.value):
                work.value.close()
                raise InvalidStep(f"step {name!r} is async: use `await job.astep(...)`")
        except BaseException as error:
            work.error = error
    return work.value


async def arun(journal: Journal, name: str, fn: Callable[[], Any], options: StepOptions) -> Any:
    stream = _plan(journal, name, fn, work := Work(), options)
    while await journal.attempt.core.adrive(until_emit(stream)):
        try:
            value = fn()
            work.value, work.error = await value if inspect.isawaitable(value) else value, None
        except GeneratorExit:
            stream.close()
            raise
        except BaseException as error:
            work.error = error
    return work.value


def _plan(journal: Journal, name: str, fn: object, work: Work, given: StepOptions) -> Stream[None]:
    if not (isinstance(name, str) and 0 < len(name) <= 255 and name.isprintable()):
        raise InvalidStep(f"a step's name is 1 to 255 printable characters, not {name!r:.80}")
    if not callable(fn):
        raise InvalidStep(f"step {name!r} needs a function to call, not {type(fn).__name__}")
    if not given:
        return journal.run(name, work, None)
    if unknown := given.keys() - StepOptions.__optional_keys__:
        raise InvalidStep(f"step {name!r} has the unknown option {min(unknown)!r}")
    if given.get("key") is None:
        for option in ("scope", "force", "stale_after"):
            if given.get(option):
                raise InvalidStep(f"step {name!r}: {option} is for a shared step, so give a key")
        return journal.run(name, work, given.get("conn"))
    if given.get("conn") is not None:
        raise InvalidStep(f"step {name!r} cannot have both key and conn")
    stale_after = given.get("stale_after")
    return SharedStep(
        journal,
        name,
        step_json(given["key"], f"the key of step {name!r}"),
        given.get("scope"),
        bool(given.get("force")),
        None if stale_after is None else seconds("stale_after", stale_after),
        seconds("wait", given.get("wait", 60)),
    ).run(work)
