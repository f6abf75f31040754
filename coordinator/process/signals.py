"""Catching SIGTERM and SIGINT for this process alone.

A process that a handler forks, as `multiprocessing` does, must still die of them.
"""

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any

from coordinator.db.waiting import waking_for_signals

Signals = SimpleQueue[int | None]

_STOPS = (signal.SIGTERM, signal.SIGINT)

_caught: dict[int, tuple[Any, Any]] = {}  # our handler, and the one that it displaced
_watchers: list[Signals] = []  # several workers may share the main thread
_forking = threading.local()
_received_at = [-math.inf]


@contextlib.contextmanager
def watching_stop_signals(watch: Callable[[Signals], None]) -> Iterator[None]:
    """Run `watch` in a thread. Its queue gets each signal's number, and None at the end.

    A signal handler may interrupt code that holds a lock, so it only queues. And it cannot leave
    the rest to the event loop, which a job may be blocking.
    """
    signals = Signals()
    threading.Thread(target=watch, args=[signals], name="coordinator-signals", daemon=True).start()
    _watchers.append(signals)
    catch_stop_signals(_tell_watchers)
    try:
        with waking_for_signals():
            yield
    finally:
        _watchers[:] = [other for other in _watchers if other is not signals]
        signals.put(None)
        if not _watchers:
            _release_stop_signals()


def last_stop_signal_at() -> float:
    """The `time.monotonic()` of the latest that came while they were watched for."""
    return _received_at[0]


def _tell_watchers(number: int, _: object) -> None:
    _received_at[0] = time.monotonic()
    for signals in _watchers:
        signals.put(number)


def catch_stop_signals(handler: Callable[[int, Any], object]) -> None:
    for number in _STOPS:
        if number not in _caught:
            _caught[number] = handler, signal.signal(number, handler)


def _release_stop_signals() -> None:
    while _caught:
        number, (ours, displaced) = _caught.popitem()
        if signal.getsignal(number) is ours:
            signal.signal(number, signal.SIG_DFL if displaced is None else displaced)


def _before_fork() -> None:
    """Python forgets a signal that reaches a child before `_in_child` has run."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS) if _caught else None


def _after_fork() -> None:
    if (mask := getattr(_forking, "mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _in_child() -> None:
    _watchers.clear()
    _release_stop_signals()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
