"""Logic written once for sync and async callers.

A plan is a generator that does no I/O. It yields actions and is sent their results, or has their
errors thrown in, KeyboardInterrupt and CancelledError among them:

    def pause(core: Core, resource: str) -> Plan[None]:
        yield Call("pause", {"resource": resource})

`methods.blocking(pause)` and `methods.awaitable(pause)` make a method of it.
"""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from coordinator.db.operations import Call, Operation, Row
from coordinator.db.waiting import Flag, Wait
from coordinator.records import Record

T = TypeVar("T")


@dataclass(slots=True)
class Emit(Generic[T]):
    """Hand one item to the caller of a stream."""

    item: T


Action = Operation | Wait
Plan = Generator[Action, Any, T]
Stream = Generator[Action | Emit[T], Any, None]


def one(operation: Operation) -> Plan[Row]:
    """The only row of an answer."""
    rows: list[Row] = yield operation
    return rows[0]


def records(operation: Operation) -> Plan[list[Record]]:
    return [Record(row) for row in (yield operation)]


def scalar(call: Call) -> Plan[Any]:
    """The value of a scalar function."""
    rows = yield call
    return rows[0][call.function]


def sleep(seconds: float) -> Wait:
    return Wait(Flag(), seconds)
