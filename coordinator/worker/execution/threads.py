"""Threads for plain handlers. A job borrows one, so that its hooks and handler share it."""

import asyncio
import contextlib
import contextvars
import inspect
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar, cast

from coordinator.worker.tasks.setup import Hook, await_fully

T = TypeVar("T")


class HandlerThread:
    def __init__(self) -> None:
        self.context = contextvars.Context()
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        thread = threading.Thread(target=self._serve, name="coordinator-handler", daemon=True)
        thread.start()
        self.id = cast(int, thread.ident)

    def _serve(self) -> None:
        while call := self._calls.get():
            call()
            del call  # an idle thread must not keep its last job's arguments alive

    async def call(self, function: Callable[..., T], *args: Any) -> T:
        """Run `function` in this thread. Cancelling does not end the wait: the thread goes on."""
        loop = asyncio.get_running_loop()
        done = asyncio.Event()
        values: list[T] = []
        errors: list[BaseException] = []

        def run() -> None:
            try:
                values.append(self.context.run(function, *args))
            except BaseException as error:
                errors.append(error)
            with contextlib.suppress(RuntimeError):  # the loop was closed under the worker
                loop.call_soon_threadsafe(done.set)

        self._calls.put(run)
        while not done.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await done.wait()
        if errors:
            raise errors.pop()
        return values[0]

    async def call_hook(self, hook: Hook, *args: Any) -> None:
        """What an async hook returns is awaited on the loop, with this thread's context."""
        if inspect.isawaitable(value := await self.call(hook, *args)):
            await asyncio.create_task(await_fully(value), context=self.context)

    def close(self) -> None:
        self.context = contextvars.Context()
        self._calls.put(None)


class Threads:
    """As many threads as plain handlers ever ran at once."""

    def __init__(self) -> None:
        self._idle: list[HandlerThread] = []

    def borrow(self) -> HandlerThread:
        thread = self._idle.pop() if self._idle else HandlerThread()
        thread.context = contextvars.copy_context()
        return thread

    def put_back(self, thread: HandlerThread) -> None:
        thread.context = contextvars.Context()
        self._idle.append(thread)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()
