"""Handles on a running job's children, and the plans that wait for them."""

from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import closing
from typing import Any, Generic, Literal, overload

from typing_extensions import TypeVar

from coordinator.client.core import until_emit
from coordinator.client.failures import job_error
from coordinator.client.plans import Emit, Plan, Stream, one
from coordinator.client.results import Reader
from coordinator.db.operations import Row
from coordinator.db.payloads import restore_payload
from coordinator.errors import CoordinatorError, Erased, InvalidArgument, InvalidResult, JobFailed
from coordinator.worker.job.outcomes import Outcome, describe, failed_for_good, outcome_of
from coordinator.worker.job.tree import Tree

R = TypeVar("R", default=Any)


class _Spawned:
    __slots__ = ("_count", "_parent", "_read", "key")

    def __init__(self, parent: Tree, key: str, count: int, read: Reader | None) -> None:
        self._read = read
        self._parent = parent
        self._count = count
        self.key = key

    def wait(self) -> None:
        """Suspend the parent until all under this key have ended for good, however they do."""
        self._parent.attempt.core.drive(_wait(self._parent, [self]))

    async def await_end(self) -> None:
        """`wait` for async handlers."""
        await self._parent.attempt.core.adrive(_wait(self._parent, [self]))


class Child(_Spawned, Generic[R]):
    """A job that `spawn` made. It has an `id` and a `key`."""

    __slots__ = ("id",)

    def __init__(self, parent: Tree, key: str, id: int, read: Reader | None) -> None:
        super().__init__(parent, key, 1, read)
        self.id = id

    def __repr__(self) -> str:
        return f"<child {self.id} ({self.key!r})>"

    def result(self) -> R:
        """Suspend the parent until the child has ended. Raises JobFailed unless it completed."""
        value: R = self._parent.attempt.core.drive(gather(self._parent, [self], False))[0]
        return value

    async def aresult(self) -> R:
        """`result` for async handlers."""
        value: R = (await self._parent.attempt.core.adrive(gather(self._parent, [self], False)))[0]
        return value


class Children(_Spawned, Generic[R]):
    """The jobs that `fan_out` made. It holds their `key` and their number, and nothing of each."""

    __slots__ = ()

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"<{self._count:,} children ({self.key!r})>"

    @overload
    def results(self, *, return_exceptions: Literal[False] = False) -> Iterator[R]: ...
    @overload
    def results(self, *, return_exceptions: bool) -> Iterator[R | CoordinatorError]: ...
    def results(self, *, return_exceptions: bool = False) -> Iterator[Any]:
        """Suspend the parent until all have ended, then read their results in order, in pages.

        A failure is raised when it is reached, or with `return_exceptions` takes its place.
        """
        self.wait()
        return self._parent.attempt.core.iterate(_results(self, return_exceptions))

    @overload
    def aresults(self, *, return_exceptions: Literal[False] = False) -> AsyncIterator[R]: ...
    @overload
    def aresults(self, *, return_exceptions: bool) -> AsyncIterator[R | CoordinatorError]: ...
    async def aresults(self, *, return_exceptions: bool = False) -> AsyncIterator[Any]:
        """`results` for async handlers, to use with `async for`."""
        await self.await_end()
        async for result in self._parent.attempt.core.aiterate(_results(self, return_exceptions)):
            yield result


def gather(
    parent: Tree, children: Iterable[Child | Children], return_exceptions: bool
) -> Plan[list[Any]]:
    children = list(children)
    yield from _wait(parent, children)
    gathered = []
    for spawned in children:
        results = []
        with closing(_results(spawned, return_exceptions)) as stream:
            while emitted := (yield from until_emit(stream)):
                results.append(emitted.item)
        gathered.append(results[0] if isinstance(spawned, Child) else results)
    return gathered


def _wait(parent: Tree, children: Iterable[_Spawned]) -> Plan[None]:
    keys = []
    for spawned in children:
        if not isinstance(spawned, _Spawned) or spawned._parent is not parent:
            raise InvalidArgument(
                f"a job can wait only for what its own spawn or fan_out returned, not {spawned!r}"
            )
        keys.append(spawned.key)
    parent.suspend_unless_ready((yield from one(parent.call("await_children", keys=keys))))


def _results(spawned: _Spawned, return_exceptions: bool) -> Stream[Any]:
    parent, index = spawned._parent, 0
    while index < spawned._count:
        for row in (yield parent.call("child_outcomes", key=spawned.key, first_index=index)):
            if row["state"] is None:  # somebody has retried it since the wait
                yield from _wait(parent, [spawned])
                break
            index += 1
            row.update(restore_payload(row["details"], "result"))
            if row["state"] == "completed":
                yield Emit(_value(spawned._read, row, return_exceptions))
            elif return_exceptions:
                yield Emit(_failure(row))
            else:
                raise _failure(row)


def _value(read: Reader | None, row: Row, return_exceptions: bool) -> Any:
    try:
        return read(row["child"], row["result"]) if read else row["result"]
    except InvalidResult as error:
        if return_exceptions:
            return error
        raise


def _failure(row: Row) -> CoordinatorError:
    details = {"erased": row["error"]} if row["state"] == "erased" else row
    error = job_error({"id": row["child"], "status": row["state"], "details": details})
    vars(error)["_of_child"] = True
    return error


@outcome_of.register
def _child_failed(error: JobFailed | Erased) -> Outcome:
    """A replay would meet the same failure, so a parent that lets it pass is not tried again."""
    if vars(error).get("_of_child"):
        return failed_for_good(f"child {error}")
    return Outcome("failed", describe(error), "error")
