"""Permits, reports and `map`, as the methods of leases and running jobs."""

from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, Concatenate, ParamSpec, TypeVar, Unpack

from coordinator.client.features import permits
from coordinator.client.features.parallel_map import MapOptions, map_in_tasks, map_in_threads
from coordinator.client.features.permits import Holder
from coordinator.client.methods import named_after
from coordinator.client.plans import Plan

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")


class HolderBase:
    def _as_holder(self) -> Holder:
        raise NotImplementedError


def _blocking(
    plan: Callable[Concatenate[Holder, P], Plan[T]],
) -> Callable[Concatenate[HolderBase, P], T]:
    def method(self: HolderBase, /, *args: P.args, **kwargs: P.kwargs) -> T:
        holder = self._as_holder()
        return holder.core.drive(plan(holder, *args, **kwargs))

    return named_after(plan, method)


def _awaitable(
    plan: Callable[Concatenate[Holder, P], Plan[T]],
) -> Callable[Concatenate[HolderBase, P], Coroutine[Any, Any, T]]:
    async def method(self: HolderBase, /, *args: P.args, **kwargs: P.kwargs) -> T:
        holder = self._as_holder()
        return await holder.core.adrive(plan(holder, *args, **kwargs))

    return named_after(plan, method)


async def _amap(
    self: HolderBase,
    function: Callable[[T], Awaitable[R]],
    items: Iterable[T],
    **options: Unpack[MapOptions],
) -> list[R]:
    """`map` for an async function, whose calls run as tasks."""
    return await map_in_tasks(self._as_holder(), function, items, **options)


class PermitMethods(HolderBase):
    take_permit = _blocking(permits.take_permit)
    report_success = _blocking(permits.report_success)
    report_backpressure = _blocking(permits.report_backpressure)

    def map(
        self, function: Callable[[T], R], items: Iterable[T], **options: Unpack[MapOptions]
    ) -> list[R]:
        """Call `function(item)` for each item, in threads, and return the results in order.

        Each call takes a permit and reports how it went; one that raises Backpressure is made
        again. As many run at once as `suggested_parallelism` says. One failure stops no other.
        """
        return map_in_threads(self._as_holder(), function, items, **options)


class AsyncPermitMethods(HolderBase):
    take_permit = _awaitable(permits.take_permit)
    report_success = _awaitable(permits.report_success)
    report_backpressure = _awaitable(permits.report_backpressure)
    map = _amap


class BothPermitMethods(PermitMethods):
    atake_permit = _awaitable(permits.take_permit)
    areport_success = _awaitable(permits.report_success)
    areport_backpressure = _awaitable(permits.report_backpressure)
    amap = _amap
