"""Catching SIGTERM and SIGINT for this process alone.

A process that a handler forks, as `multiprocessing` does, must still die of them.
"""

import os
import signal
import threading
from collections.abc import Callable
from typing import Any

_STOPS = (signal.SIGTERM, signal.SIGINT)

_caught: dict[int, tuple[Any, Any]] = {}  # our handler, and the one that it displaced
_forking = threading.local()


def catch_stop_signals(handler: Callable[[int, Any], object]) -> None:
    for number in _STOPS:
        if number not in _caught:
            _caught[number] = handler, signal.signal(number, handler)


def release_stop_signals() -> None:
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
    release_stop_signals()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
