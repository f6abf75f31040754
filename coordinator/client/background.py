"""The thread on which a client renews, listens and polls. Users' code never runs on it."""

import asyncio
import contextlib
import logging
import selectors
import threading
from collections.abc import Callable, Coroutine
from typing import Any

log = logging.getLogger("coordinator")

Work = Callable[[], Coroutine[Any, Any, object]]


class Background:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None
        self._stopped = False
        self._duties: dict[Work, None] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._errands: set[asyncio.Task[None]] = set()

    def keep_running(self, duty: Work) -> None:
        """Run `duty` until the client closes, unless it runs already."""
        if duty not in self._duties:
            with self._lock:
                if duty not in self._duties:
                    self._duties[duty] = None
                    self._submit(self._tasks, lambda: _forever(duty))

    def errand(self, work: Work) -> None:
        """Run `work` once. Closing the client gives it a moment to finish."""
        with self._lock:
            self._submit(self._errands, lambda: _logged(work))

    def stop(self, grace: float) -> None:
        with self._lock:
            loop, thread, was_stopped, self._stopped = self._loop, self._thread, self._stopped, True
        if loop and thread and not was_stopped:
            loop.call_soon_threadsafe(_start, self._tasks, lambda: self._wind_down(grace))
            if thread is not threading.current_thread():
                thread.join(grace + 1)

    def _submit(self, group: set[asyncio.Task[None]], work: Work) -> None:
        if self._stopped:
            return
        if self._loop is None:
            # Unlike epoll's, poll's state is not shared with a forked child.
            self._loop = asyncio.SelectorEventLoop(selectors.PollSelector())
            self._thread = threading.Thread(
                target=_run, args=[self._loop], name="coordinator", daemon=True
            )
            self._thread.start()
        self._loop.call_soon_threadsafe(_start, group, work)

    async def _wind_down(self, grace: float) -> None:
        if self._errands:
            await asyncio.wait(self._errands, timeout=grace)
        others = (self._tasks | self._errands) - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        asyncio.get_running_loop().stop()


def _run(loop: asyncio.AbstractEventLoop) -> None:
    with contextlib.closing(loop):
        loop.run_forever()


def _start(group: set[asyncio.Task[Any]], work: Work) -> None:
    task = asyncio.create_task(work())
    group.add(task)
    task.add_done_callback(group.discard)


async def _logged(work: Work) -> None:
    try:
        await work()
    except Exception as error:
        log.warning("a call made in the background failed: %s", error)


async def _forever(duty: Work) -> None:
    while True:
        try:
            await duty()
        except Exception:
            log.exception("a background duty failed, and starts again")
        await asyncio.sleep(1)
