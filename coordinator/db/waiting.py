"""Ways to wait that serve threads and event loops alike."""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")

# A signal that lands just before a wait, or on another thread, does not interrupt it. Python runs
# the handler only when the main thread wakes, and interrupts a job's thread only when that
# wakes. So no thread sleeps longer than this.
_SIGNAL_CHECK_SECONDS = 1.0


class Flag:
    """An event that any thread can set, and any thread or coroutine can wait for."""

    __slots__ = ("_wakers", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self._wakers: list[Callable[[], None]] = []

    def set(self) -> None:
        # A waiter registers and then looks, so with this order none is missed.
        self.is_set = True
        for wake in self._wakers.copy():
            with contextlib.suppress(RuntimeError):  # woken twice, or its loop has closed
                wake()

    def clear(self) -> None:
        self.is_set = False

    def wait(self, timeout: float | None = None) -> bool:
        lock = threading.Lock()
        lock.acquire()
        left = math.inf if timeout is None else max(timeout, 0)
        longest = _SIGNAL_CHECK_SECONDS
        self._wakers.append(wake := lock.release)
        try:
            while not (self.is_set or lock.acquire(timeout=min(left, longest)) or left <= longest):
                left -= longest
        finally:
            self._wakers.remove(wake)
        return self.is_set

    async def await_set(self, timeout: float | None = None) -> bool:
        loop, thread = asyncio.get_running_loop(), threading.get_ident()
        woken: asyncio.Future[bool] = loop.create_future()

        def wake() -> None:
            if threading.get_ident() == thread:
                resolve(woken, True)
            else:
                loop.call_soon_threadsafe(resolve, woken, True)

        timer = None if timeout is None else loop.call_later(timeout, resolve, woken, False)
        self._wakers.append(wake)
        try:
            if not self.is_set:
                await woken
        finally:
            self._wakers.remove(wake)
            if timer:
                timer.cancel()
        return self.is_set


@dataclass(slots=True)
class Wait:
    """A step of a plan: wait until the flag is set or the time is up. Gives whether it is set."""

    flag: Flag
    timeout: float | None = None


class Alarm:
    """`wait` returns once, at the earliest of the monotonic times that it was set to."""

    def __init__(self) -> None:
        self._when = math.inf
        self._lock = threading.Lock()
        self._moved = Flag()

    def set(self, when: float) -> None:
        """Costs one comparison unless it brings the alarm forward."""
        if when < self._when:
            with self._lock:
                self._when = min(when, self._when)
            self._moved.set()

    async def wait(self) -> None:
        while True:
            self._moved.clear()
            with self._lock:
                remaining = self._when - time.monotonic()
                if remaining <= 0:
                    self._when = math.inf
                    return
            await self._moved.await_set(None if remaining == math.inf else remaining)


@contextlib.contextmanager
def waking_for_signals() -> Iterator[None]:
    """Keep the running loop's sleeps short, for handlers that `signal.signal` installed."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def wake() -> None:
        nonlocal timer
        timer = loop.call_later(_SIGNAL_CHECK_SECONDS, wake)

    timer = loop.call_later(_SIGNAL_CHECK_SECONDS, wake)
    try:
        yield
    finally:
        timer.cancel()


def resolve(future: asyncio.Future[T], value: T) -> None:
    if not future.done():
        future.set_result(value)


def start_thread(function: Callable[[], T]) -> Future[T]:
    """Not an executor's, which may be full or shut down, and which Python waits for as it exits."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="coordinator-call", daemon=True).start()
    return outcome


def abandon(outcome: Future[T], discard: Callable[[T], None]) -> None:
    """Its result, if one ever comes, goes to `discard`."""
    outcome.add_done_callback(lambda done: None if done.exception() else discard(done.result()))


async def in_own_thread(function: Callable[[], T], discard: Callable[[T], None]) -> T:
    """Like `asyncio.to_thread`. If the caller is cancelled, the result goes to `discard`."""
    outcome, finished = start_thread(function), Flag()
    outcome.add_done_callback(lambda _: finished.set())
    try:
        await finished.await_set()
    except asyncio.CancelledError:
        abandon(outcome, discard)
        raise
    return outcome.result()
