"""`step` and `astep`, as a running job offers them."""

import inspect
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, Unpack, cast, overload

from coordinator.client.core import until_emit
from coordinator.client.options import Duration, seconds
from coordinator.client.plans import Stream
from coordinator.errors import InvalidStep
from coordinator.worker.journal import Journal, Work, step_json
from coordinator.worker.outcomes import Outcome, failed_for_good, outcome_of
from coordinator.worker.receipts import Scope, SharedStep

if TYPE_CHECKING:
    from coordinator.worker.job import RunningJob

T = TypeVar("T")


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


class Steps:
    _journal: Journal | None = None

    def step(self, name: str, fn: Callable[[], T], **options: Unpack[StepOptions]) -> T:
        """Call `fn()` and store its result durably, or return what an earlier attempt stored.

        The result must be JSON, and comes back as JSON reads: a tuple as a list.
        """
        job, work = cast("RunningJob", self), Work()
        stream = _plan(job, name, fn, work, options)
        while job._core.drive(until_emit(stream)):
            try:
                work.value, work.error = fn(), None
                if inspect.iscoroutine(work.value):
                    work.value.close()
                    raise InvalidStep(f"step {name!r} is async: use `await job.astep(...)`")
            except BaseException as error:
                work.error = error
        return cast(T, work.value)

    @overload
    async def astep(
        self, name: str, fn: Callable[[], Awaitable[T]], **options: Unpack[StepOptions]
    ) -> T: ...
    @overload
    async def astep(self, name: str, fn: Callable[[], T], **options: Unpack[StepOptions]) -> T: ...
    async def astep(self, name: str, fn: Callable[[], Any], **options: Unpack[StepOptions]) -> Any:
        """`step` for async handlers. What `fn()` returns is awaited, if it can be."""
        job, work = cast("RunningJob", self), Work()
        stream = _plan(job, name, fn, work, options)
        while await job._core.adrive(until_emit(stream)):
            try:
                value = fn()
                work.value, work.error = await value if inspect.isawaitable(value) else value, None
            except GeneratorExit:
                stream.close()
                raise
            except BaseException as error:
                work.error = error
        return work.value

    def _end_step_waits(self) -> None:
        for flag in self._journal.waits.copy() if self._journal else ():
            flag.set()


def _plan(job: "RunningJob", name: str, fn: object, work: Work, given: StepOptions) -> Stream[None]:
    if not (isinstance(name, str) and 0 < len(name) <= 255 and name.isprintable()):
        raise InvalidStep(f"a step's name is 1 to 255 printable characters, not {name!r:.80}")
    if not callable(fn):
        raise InvalidStep(f"step {name!r} needs a function to call, not {type(fn).__name__}")
    journal: Journal = job._journal or vars(job).setdefault(
        "_journal", Journal(job._core, job.id, job.token, job.attempt)
    )
    if not given:
        return journal.run(job, name, work, None)
    if unknown := given.keys() - StepOptions.__optional_keys__:
        raise InvalidStep(f"step {name!r} has the unknown option {min(unknown)!r}")
    if given.get("key") is None:
        for option in ("scope", "force", "stale_after"):
            if given.get(option):
                raise InvalidStep(f"step {name!r}: {option} is for a shared step, so give a key")
        return journal.run(job, name, work, given.get("conn"))
    if given.get("conn") is not None:
        raise InvalidStep(f"step {name!r} cannot have both key and conn")
    stale_after = given.get("stale_after")
    return SharedStep(
        job,
        journal,
        name,
        step_json(given["key"], f"the key of step {name!r}"),
        given.get("scope"),
        bool(given.get("force")),
        None if stale_after is None else seconds("stale_after", stale_after),
        seconds("wait", given.get("wait", 60)),
    ).run(work)


@outcome_of.register
def _misused(error: InvalidStep) -> Outcome:
    return failed_for_good(str(error))  # another attempt would pay for the work and fail alike
