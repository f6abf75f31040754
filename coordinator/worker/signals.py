"""SIGTERM and SIGINT: drain on the first, stop at once on the second, and end in any case."""

import contextlib
import logging
import os
import queue
import signal
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from coordinator.db.waiting import waking_for_signals
from coordinator.worker.forced_end import end_process
from coordinator.worker.forks import catch_stop_signals, release_stop_signals
from coordinator.worker.supervision import last_grace_ends

if TYPE_CHECKING:
    from coordinator.worker.lifecycle import Worker

logger = logging.getLogger("coordinator.worker")

# How long handlers have to unwind once they are told to stop, and then the shutdown hooks.
_UNWIND_SECONDS = 3.0
_HURRIED_UNWIND_SECONDS = 1.0
_HOOK_SECONDS = 1.0

_watchers: list[queue.SimpleQueue[int | None]] = []  # one for each worker on the main thread


@contextlib.contextmanager
def stopping_on_signals(worker: "Worker") -> Iterator[None]:
    # A signal handler may interrupt anything, so it only queues. A thread does the rest, because
    # a handler may be blocking the event loop.
    signals: queue.SimpleQueue[int | None] = queue.SimpleQueue()
    threading.Thread(
        target=_watch, args=(worker, signals), name="coordinator-signals", daemon=True
    ).start()
    catch_stop_signals(_on_signal)
    _watchers.append(signals)
    try:
        with waking_for_signals():
            yield
    finally:
        _watchers[:] = [other for other in _watchers if other is not signals]
        signals.put(None)
        if not _watchers:
            release_stop_signals()


def _on_signal(number: int, _: object) -> None:
    for signals in _watchers:
        signals.put(number)


os.register_at_fork(after_in_child=_watchers.clear)


def _watch(worker: "Worker", signals: queue.SimpleQueue[int | None]) -> None:
    if (number := signals.get()) is None:
        return
    worker.stop()
    logger.info("received %s; another stops running jobs at once", signal.Signals(number).name)
    deadline = time.monotonic() + worker._grace + _UNWIND_SECONDS
    # A command that was stopped has a grace of its own, in which to save its work.
    while left := _until(max(deadline, last_grace_ends() + _UNWIND_SECONDS)):
        with contextlib.suppress(queue.Empty):
            if signals.get(timeout=left) is None:
                return
            worker.stop(0)
            deadline = min(deadline, time.monotonic() + _HURRIED_UNWIND_SECONDS)
    logger.warning("the worker did not stop in time: ending its process")
    end_process(worker, _HOOK_SECONDS)


def _until(deadline: float) -> float:
    return min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX)
