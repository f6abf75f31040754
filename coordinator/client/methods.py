"""Turn plans into the methods of the sync and async clients."""

import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, Concatenate, ParamSpec, TypeVar

from coordinator.client.core import Core
from coordinator.client.plans import Plan, Stream

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")


class HasCore:
    """The base of everything whose methods are plans."""

    _core: Core


def blocking(plan: Callable[Concatenate[Core, P], Plan[T]]) -> Callable[Concatenate[HasCore, P], T]:
    def method(self: HasCore, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._core.drive(plan(self._core, *args, **kwargs))

    return named_after(plan, method)


def awaitable(
    plan: Callable[Concatenate[Core, P], Plan[T]],
) -> Callable[Concatenate[HasCore, P], Coroutine[Any, Any, T]]:
    async def method(self: HasCore, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._core.adrive(plan(self._core, *args, **kwargs))

    return named_after(plan, method)


def iterating(
    stream: Callable[Concatenate[Core, P], Stream[T]],
) -> Callable[Concatenate[HasCore, P], Iterator[T]]:
    def method(self: HasCore, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        return self._core.iterate(stream(self._core, *args, **kwargs))

    return named_after(stream, method)


def aiterating(
    stream: Callable[Concatenate[Core, P], Stream[T]],
) -> Callable[Concatenate[HasCore, P], AsyncIterator[T]]:
    def method(self: HasCore, /, *args: P.args, **kwargs: P.kwargs) -> AsyncIterator[T]:
        return self._core.aiterate(stream(self._core, *args, **kwargs))

    return named_after(stream, method)


def returning(
    handle: Callable[[Core, T], R], plan: Callable[Concatenate[Core, P], Plan[T]]
) -> Callable[Concatenate[Core, P], Plan[R]]:
    """The same plan, with its result wrapped in a handle of the sync or the async kind."""

    def wrapped(core: Core, /, *args: P.args, **kwargs: P.kwargs) -> Plan[R]:
        return handle(core, (yield from plan(core, *args, **kwargs)))

    return named_after(plan, wrapped)


def named_after(plan: Callable[..., Any], method: T) -> T:
    functools.update_wrapper(method, plan, assigned=("__name__", "__qualname__", "__doc__"))  # type: ignore[arg-type]
    return method
