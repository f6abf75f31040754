"""Calling a function for many items, each under a permit, as widely as the rates suggest."""

import asyncio
import contextvars
import inspect
import random
import time
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, TypedDict, TypeVar, Unpack

from coordinator.client.core import until_emit
from coordinator.client.exception_groups import only_backpressure
from coordinator.client.features import permits
from coordinator.client.features.budgets import Amounts
from coordinator.client.features.permits import Holder
from coordinator.client.options import Duration, deadline_after
from coordinator.client.plans import Emit, Plan, Stream, scalar
from coordinator.db.operations import Call
from coordinator.db.waiting import Flag, Wait
from coordinator.errors import InvalidArgument, JobStopped

T = TypeVar("T")
R = TypeVar("R")

_REFRESH_SECONDS = 1.0  # an adaptive rate rises no more often
_MAX_THREADS = 64  # the most that is ever suggested


class MapOptions(TypedDict, total=False):
    cost: Amounts | Callable[[Any], Amounts] | None
    """The estimate for each call, or a function of the item that gives it."""
    resource: str | None
    """The one whose rate the calls use. Default: all that are held."""
    patience: Duration | None
    """How long an item that meets Backpressure is tried again. Default: 10 minutes."""
    return_exceptions: bool
    """Put errors in the list, instead of raising the first once all calls have ended."""


@dataclass(slots=True)
class _Item:
    given: Any
    value: Any = None
    error: BaseException | None = None


class _ParallelMap:
    def __init__(self, holder: Holder, options: MapOptions) -> None:
        if unknown := options.keys() - MapOptions.__optional_keys__:
            raise InvalidArgument(f"map has no option {min(unknown)!r}")
        self._holder = replace(holder, check=self._check)
        self._check_holder = holder.check
        self._options = options
        self._in_flight: set[int] = set()
        self._ended = Flag()
        self._abandoned = False

    def run(self, items: Iterable[Any], start: Callable[[_Item], object]) -> Plan[list[Any]]:
        holder, started = self._holder, []
        key = {"resource": self._options.get("resource") or holder.resource}
        parallelism, stale_at = 0, 0.0
        try:
            for given in items:
                while True:
                    self._ended.clear()
                    holder.check()
                    if time.monotonic() >= stale_at:
                        asked = Call("suggested_parallelism", key | {"tenant": holder.tenant})
                        parallelism = yield from scalar(asked)
                        stale_at = time.monotonic() + _REFRESH_SECONDS
                    if len(self._in_flight) < parallelism:
                        break
                    yield Wait(self._ended, _REFRESH_SECONDS)
                started.append(item := _Item(given))
                self._in_flight.add(id(item))
                start(item)
            while self._in_flight:
                yield Wait(self._ended)
                self._ended.clear()
            holder.check()
        finally:
            self._abandoned = True
        try:
            if not self._options.get("return_exceptions"):
                for item in started:
                    if item.error is not None:
                        raise item.error
            return [item.value if item.error is None else item.error for item in started]
        finally:
            for item in started:  # a traceback holds its item, and the cycle would hold both
                item.error = None

    def tries(self, item: _Item) -> Stream[None]:
        """Emits whenever the function should be called, and finds the outcome in `item`."""
        holder, resource = self._holder, self._options.get("resource")
        deadline = deadline_after(self._options.get("patience", 600))
        try:
            cost = self._options.get("cost")
            cost = cost(item.given) if callable(cost) else cost
            while True:
                permit = yield from permits.take_permit(holder, cost, resource=resource)
                began, item.error = time.monotonic(), None
                yield Emit(None)
                if item.error is None:
                    latency = time.monotonic() - began
                    yield from permits.report_success(holder, latency, resource=resource)
                if (refusal := only_backpressure(item.error)) is None:
                    return
                answer = yield from holder.ask(
                    "report_backpressure",
                    retry_after=refusal.retry_after,
                    resource=refusal.resource or resource,
                    permitted_at=permit,
                )
                if time.monotonic() >= deadline:
                    return
                if answer["status"] == "no_rate":  # no permit will hold the next try back
                    wait = answer["details"].get("wait", random.uniform(0.5, 1))
                    yield from permits.sleep_until(holder, time.monotonic() + wait)
        except Exception as error:
            item.error = error
        finally:
            self._in_flight.discard(id(item))
            self._ended.set()

    def _check(self) -> None:
        self._check_holder()
        if self._abandoned:
            raise JobStopped("the map was abandoned")


def map_in_threads(
    holder: Holder, function: Callable[[T], R], items: Iterable[T], **options: Unpack[MapOptions]
) -> list[R]:
    if inspect.iscoroutinefunction(function):
        raise InvalidArgument("the function is async: use the async form of map")
    parallel = _ParallelMap(holder, options)

    def call(item: _Item) -> None:
        for _ in holder.core.iterate(parallel.tries(item)):
            try:
                item.value = function(item.given)
                if inspect.iscoroutine(item.value):
                    item.value.close()
                    raise InvalidArgument("the function is async: use the async form of map")
            except BaseException as error:
                item.error = error

    with ThreadPoolExecutor(_MAX_THREADS, "coordinator-map") as pool:
        return holder.core.drive(
            parallel.run(
                items, lambda item: pool.submit(contextvars.copy_context().run, call, item)
            )
        )


async def map_in_tasks(
    holder: Holder,
    function: Callable[[T], Awaitable[R]],
    items: Iterable[T],
    **options: Unpack[MapOptions],
) -> list[R]:
    parallel, tasks = _ParallelMap(holder, options), set[asyncio.Task[None]]()

    async def call(item: _Item) -> None:
        tries = parallel.tries(item)
        while await holder.core.adrive(until_emit(tries)):
            try:
                item.value = await function(item.given)
            except Exception as error:
                item.error = error
            except asyncio.CancelledError as error:
                item.error = error
                tries.close()
                raise

    def start(item: _Item) -> None:
        tasks.add(task := asyncio.create_task(call(item)))
        task.add_done_callback(tasks.discard)

    try:
        return await holder.core.adrive(parallel.run(items, start))
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
