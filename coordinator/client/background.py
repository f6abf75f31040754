"""The thread on which a client renews, listens and polls. Users' code never runs on it."""

import asyncio
import contextlib
import logging
import selectors
import threading
from collections.abc import Callable, Coroutine
from typing import Any

from coordinator.db.waiting import start_thread

log = logging.getLogger("coordinator")

AsyncFunction = Callable[[], Coroutine[Any, Any, object]]


class Background:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None
        self._stopped = False
        self._repeating: set[AsyncFunction] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._one_offs: set[asyncio.Task[None]] = set()

    def keep_running(self, work: AsyncFunction) -> None:
        """Run `work` until the client closes, unless it runs already."""
        if work not in self._repeating:
            with self._lock:
                self._submit(self._tasks, lambda: self._repeat(work))

    def run_once(self, work: AsyncFunction) -> None:
        """Run `work` once. Closing the client gives it a moment to finish."""
        with self._lock:
            self._submit(self._one_offs, lambda: _logged(work))

    def stop(self, grace: float) -> None:
        with self._lock:
            loop, thread, was_stopped, self._stopped = self._loop, self._thread, self._stopped, True
        if loop and thread and not was_stopped:
            loop.call_soon_threadsafe(_start, self._tasks, lambda: self._shut_down(grace))
            if thread is not threading.current_thread():
                thread.join(grace + 1)

    def _submit(self, group: set[asyncio.Task[None]], work: AsyncFunction) -> None:
        if self._stopped:
            return
        if self._loop is None:
            # Ctrl-C may come at any line of this thread. So another builds the loop, which we
            # keep only once it runs.
            loop = start_thread(_new_loop).result()
            thread = threading.Thread(target=_run, args=[loop], name="coordinator", daemon=True)
            thread.start()
            self._thread, self._loop = thread, loop
        self._loop.call_soon_threadsafe(_start, group, work)

    async def _repeat(self, work: AsyncFunction) -> None:
        if work in self._repeating:
            return
        self._repeating.add(work)
        while True:
            try:
                await work()
            except Exception:
                log.exception("a background task failed, and starts again")
            await asyncio.sleep(1)

    async def _shut_down(self, grace: float) -> None:
        if self._one_offs:
            await asyncio.wait(self._one_offs, timeout=grace)
        others = (self._tasks | self._one_offs) - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        asyncio.get_running_loop().stop()


def _new_loop() -> asyncio.AbstractEventLoop:
    # Unlike epoll's, poll's state is not shared with a forked child.
    return asyncio.SelectorEventLoop(selectors.PollSelector())


def _run(loop: asyncio.AbstractEventLoop) -> None:
    with contextlib.closing(loop):
        loop.run_forever()


def _start(group: set[asyncio.Task[Any]], work: AsyncFunction) -> None:
    task = asyncio.create_task(work())
    group.add(task)
    task.add_done_callback(group.discard)


async def _logged(work: AsyncFunction) -> None:
    try:
        await work()
    except Exception as error:
        log.warning("a call made in the background failed: %s", error)
