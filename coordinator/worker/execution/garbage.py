"""Releasing a failed job's objects before its slot, since they may be a GPU's memory."""

import asyncio
import contextlib
import gc
import time
from typing import Any

from coordinator.db.waiting import Flag

Snapshot = list[dict[str, Any]]
snapshot = gc.get_stats
"""Taken when a job starts, for `generation_since`."""

_OLDEST = 2


def release_frames(error: BaseException | None) -> None:
    """Drop the locals of every frame that `error` and its causes passed through.

    Whoever still holds the exception, such as a future or a log record, then holds only that.
    """
    pending: list[BaseException | None] = [error]
    seen: set[int] = set()
    while pending:
        if (each := pending.pop()) is None or id(each) in seen:
            continue
        seen.add(id(each))
        pending += each.__cause__, each.__context__
        if isinstance(each, BaseExceptionGroup):
            pending += each.exceptions
        trace = each.__traceback__
        while trace:
            frame: Any = trace.tb_frame
            # The collector tracks a frame only once it has ended. Clearing any other would close
            # a coroutine that is still in use, such as one that serves all jobs.
            while frame and id(frame) not in seen and gc.is_tracked(frame):
                seen.add(id(frame))
                caller = frame.f_back
                frame.clear()
                frame.f_locals  # noqa: B018 (refreshes the copy that an error tracker has made)
                frame = caller
            trace = trace.tb_next


def generation_since(start: Snapshot) -> int:
    """The oldest generation that an object made since `start` can have reached."""
    ran = [
        generation
        for generation, (then, now) in enumerate(zip(start, snapshot(), strict=True))
        if now["collections"] > then["collections"]
    ]
    return min(max(ran, default=-1) + 1, _OLDEST)


class Collector:
    """Collects what failed jobs left in cycles of their own."""

    def __init__(self) -> None:
        self._next: Flag | None = None
        self._not_before = 0.0

    async def collect(self, start: Snapshot, *, fully: bool) -> None:
        """A full collection takes milliseconds, so jobs that fail together share one, and however
        many fail, collections take at most half of the time."""
        generation = generation_since(start)
        if generation < _OLDEST or not fully:
            gc.collect(min(generation, _OLDEST - 1))
            return
        if (done := self._next) is None:
            done = self._next = Flag()
            delay = self._not_before - time.monotonic()
            asyncio.get_running_loop().call_later(delay, self._collect_all, done)
        while not done.is_set:
            with contextlib.suppress(asyncio.CancelledError):
                await done.await_set()

    def _collect_all(self, done: Flag) -> None:
        began = time.monotonic()
        gc.collect()
        self._next, self._not_before = None, 2 * time.monotonic() - began
        done.set()
