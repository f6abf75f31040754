"""SIGTERM and SIGINT: drain on the first, stop at once on the second, and end in any case."""

import asyncio
import concurrent.futures
import contextlib
import json
import logging
import os
import queue
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from coordinator.db.waiting import waking_for_signals

if TYPE_CHECKING:
    from coordinator.worker.lifecycle import Worker

logger = logging.getLogger("coordinator.worker")

# How long handlers have to unwind once they are told to stop, and then the shutdown hooks.
_UNWIND_SECONDS = 3.0
_HURRIED_UNWIND_SECONDS = 1.0
_HOOK_SECONDS = 1.0

_BOOT = "import sys; sys.path[:] = sys.argv[1:]; import coordinator.worker.handback as h; h.main()"

_displaced: dict[int, Any] = {}  # the signal handlers from before the worker's
_watchers: list[queue.SimpleQueue[int | None]] = []  # one for each worker on the main thread


@contextlib.contextmanager
def stopping_on_signals(worker: "Worker") -> Iterator[None]:
    # A signal handler may interrupt anything, so it only queues. A thread does the rest, because
    # a handler may be blocking the event loop.
    signals: queue.SimpleQueue[int | None] = queue.SimpleQueue()
    threading.Thread(
        target=_watch, args=(worker, signals), name="coordinator-signals", daemon=True
    ).start()
    for number in (signal.SIGTERM, signal.SIGINT):
        if number not in _displaced:
            _displaced[number] = signal.signal(number, _on_signal)
    _watchers.append(signals)
    try:
        with waking_for_signals():
            yield
    finally:
        _watchers[:] = [other for other in _watchers if other is not signals]
        signals.put(None)
        if not _watchers:
            _restore_handlers()


def _on_signal(number: int, _: object) -> None:
    for signals in _watchers:
        signals.put(number)


def _restore_handlers() -> None:
    _watchers.clear()
    while _displaced:
        number, handler = _displaced.popitem()
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


# A process that a handler forks, as `multiprocessing` does, must still die of SIGTERM.
os.register_at_fork(after_in_child=_restore_handlers)


def _watch(worker: "Worker", signals: queue.SimpleQueue[int | None]) -> None:
    if (number := signals.get()) is None:
        return
    worker.stop()
    logger.info("received %s; another stops running jobs at once", signal.Signals(number).name)
    deadline = time.monotonic() + worker._grace + _UNWIND_SECONDS
    with contextlib.suppress(queue.Empty):
        while signals.get(timeout=_until(deadline)) is not None:
            worker.stop(0)
            deadline = min(deadline, time.monotonic() + _HURRIED_UNWIND_SECONDS)
        return
    _end_process(worker)


def _until(deadline: float) -> float:
    return min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX)


def _end_process(worker: "Worker") -> NoReturn:
    """Stop handlers that cannot be stopped, and only then give their jobs back.

    Giving a job back first would let its successor start beside it. Just exiting would cost it an
    attempt and idle its slot for a lease time. `exec` ends every thread at once, and leaves a
    process, still the one that a supervisor waits for, to report.
    """
    try:
        logger.warning("the worker did not stop in time: ending its process")
        link, exchange = worker._link, worker._exchange
        if link and exchange and worker._loop:
            hooks = asyncio.run_coroutine_threadsafe(worker._run_shutdown_hooks(), worker._loop)
            concurrent.futures.wait([hooks], _HOOK_SECONDS)
            core = worker._coordinator._core
            will = {
                "dsn": core.transport.dsn,
                "token": core.transport.token,
                "schema": core.transport.schema,
                "registration": link.registration,
                "seen": link.seen,
                "reports": exchange.last_reports(),
            }
            with tempfile.TemporaryFile("w+") as file:  # nameless, since the DSN may be secret
                json.dump(will, file)
                file.seek(0)
                os.dup2(file.fileno(), 0)
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            os.execv(sys.executable, [sys.executable, "-c", _BOOT, *map(str, sys.path)])
    except Exception:
        logger.exception("the jobs could not be given back, and will be recovered")
    os._exit(1)
