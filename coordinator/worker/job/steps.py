"""A step: its options, and the calling of its function when the journal or a receipt asks."""

import functools
import inspect
from collections.abc import Awaitable, Callable
from datetime import date
from decimal import Decimal
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypedDict, TypeVar, Unpack, overload
from uuid import UUID

from coordinator.client.core import until_emit
from coordinator.client.options import Duration, seconds
from coordinator.client.plans import Stream
from coordinator.errors import InvalidResult, InvalidStep
from coordinator.worker.job.journal import Journal, Work, step_json
from coordinator.worker.job.receipts import Scope, SharedStep
from coordinator.worker.job.signals import within_step

if TYPE_CHECKING:
    from coordinator.worker.tasks.result_types import ResultType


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


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


class _Model(Protocol):
    @property
    def model_fields_set(self) -> set[str]: ...


T = TypeVar("T")
# What JSON gives back as it is. A subclass, such as a StrEnum, comes back as its base.
Plain = TypeVar("Plain", bool, int, float, str, None, list[int], list[str], dict[str, str])
# What needs an annotation, and so comes back as it is or is refused.
Rich = TypeVar("Rich", bound=_Dataclass | _Model | date | Decimal | UUID)


class StepMethods:
    @property
    def _journal(self) -> Journal:
        raise NotImplementedError

    @overload
    def step(
        self, name: str, fn: Callable[[], Any], *, returns: type[T], **options: Unpack[StepOptions]
    ) -> T: ...
    @overload
    def step(self, name: str, fn: Callable[[], Plain], **options: Unpack[StepOptions]) -> Plain: ...
    @overload
    def step(self, name: str, fn: Callable[[], Rich], **options: Unpack[StepOptions]) -> Rich: ...
    @overload
    def step(
        self,
        name: str,
        fn: Callable[[], Any],
        *,
        returns: Any = None,
        **options: Unpack[StepOptions],
    ) -> Any: ...
    def step(
        self,
        name: str,
        fn: Callable[[], Any],
        *,
        returns: Any = None,
        **options: Unpack[StepOptions],
    ) -> Any:
        """Call `fn()` and store its result durably, or return what an earlier attempt stored.

        The result has the type `returns`, or else that of `fn`'s annotation. With neither it must
        be JSON, and comes back as JSON reads: a tuple as a list.
        """
        kind = _result_type(name, fn, returns)
        stream = _plan(self._journal, name, fn, work := Work(kind.dump), options)
        while self._journal.attempt.core.drive(until_emit(stream)):
            try:
                with within_step(name):
                    work.value, work.error = fn(), None
                if inspect.iscoroutine(work.value):
                    work.value.close()
                    raise InvalidStep(f"step {name!r} is async: use `await job.astep(...)`")
            except BaseException as error:
                work.error = error
        return _read(name, kind, work.value)

    @overload
    async def astep(
        self, name: str, fn: Callable[[], Any], *, returns: type[T], **options: Unpack[StepOptions]
    ) -> T: ...
    @overload
    async def astep(
        self, name: str, fn: Callable[[], Awaitable[Plain] | Plain], **options: Unpack[StepOptions]
    ) -> Plain: ...
    @overload
    async def astep(
        self, name: str, fn: Callable[[], Awaitable[Rich] | Rich], **options: Unpack[StepOptions]
    ) -> Rich: ...
    @overload
    async def astep(
        self,
        name: str,
        fn: Callable[[], Any],
        *,
        returns: Any = None,
        **options: Unpack[StepOptions],
    ) -> Any: ...
    async def astep(
        self,
        name: str,
        fn: Callable[[], Any],
        *,
        returns: Any = None,
        **options: Unpack[StepOptions],
    ) -> Any:
        """`step` for async handlers. What `fn()` returns is awaited, if it can be."""
        kind = _result_type(name, fn, returns)
        stream = _plan(self._journal, name, fn, work := Work(kind.dump), options)
        while await self._journal.attempt.core.adrive(until_emit(stream)):
            try:
                with within_step(name):
                    value = fn()
                    work.value = await value if inspect.isawaitable(value) else value
                work.error = None
            except GeneratorExit:
                stream.close()
                raise
            except BaseException as error:
                work.error = error
        return _read(name, kind, work.value)


def _result_type(name: str, fn: Callable[[], Any], returns: Any) -> "ResultType":
    from coordinator.worker.tasks import result_types  # pydantic is slow to import

    if returns is None:
        is_lambda = getattr(fn, "__name__", None) == "<lambda>"
        return _of_lambdas() if is_lambda else result_types.returned_by(fn)
    try:
        return result_types.result_type(returns)
    except Exception as error:
        reason = str(error).partition(". ")[0]
        raise InvalidStep(f"step {name!r}: returns cannot be checked: {reason}") from None


@functools.cache
def _of_lambdas() -> "ResultType":
    from coordinator.worker.tasks.result_types import ResultType

    return ResultType(hint="a lambda has no annotation, so name its type with returns=")


def _read(name: str, kind: "ResultType", stored: Any) -> Any:
    """From what was stored, the first time too, so that a replay can differ in nothing."""
    try:
        return kind.load(stored, f"the stored result of step {name!r}")
    except InvalidResult as error:
        raise InvalidStep(str(error)) from None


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
