"""Handling signals for the length of a block."""

import contextlib
import signal
from collections.abc import Callable, Iterable, Iterator


@contextlib.contextmanager
def handling_signals(
    numbers: Iterable[int], handler: Callable[[int, object], None]
) -> Iterator[None]:
    """What our caller ignores, as nohup does SIGHUP, stays ignored, for child processes too."""
    handled = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, handler) for number in handled}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)
