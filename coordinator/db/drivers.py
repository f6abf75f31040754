"""Runs a generator that does no I/O of its own, from a thread or from a coroutine.

It yields operations and waits, and is sent their results or has their errors thrown in.
"""

from collections.abc import Awaitable, Callable, Generator
from typing import Any, TypeVar

from coordinator.db.operations import Operation, Row
from coordinator.db.waiting import Wait

T = TypeVar("T")


def drive(plan: Generator[Operation | Wait, Any, T], run: Callable[[Operation], list[Row]]) -> T:
    try:
        step = next(plan)
        while True:
            try:
                result = step.flag.wait(step.timeout) if isinstance(step, Wait) else run(step)
            except BaseException as error:
                step = plan.throw(error)
            else:
                step = plan.send(result)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]


async def adrive(
    plan: Generator[Operation | Wait, Any, T], arun: Callable[[Operation], Awaitable[list[Row]]]
) -> T:
    try:
        step = next(plan)
        while True:
            try:
                result = await (
                    step.flag.await_set(step.timeout) if isinstance(step, Wait) else arun(step)
                )
            except GeneratorExit:
                plan.close()
                raise
            except BaseException as error:
                step = plan.throw(error)
            else:
                step = plan.send(result)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]
