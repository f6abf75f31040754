"""Copies what a handler prints and logs to its job's output. Each still goes where it went.

The streams and loggers stay the objects that they were, since handlers of logging and progress
bars hold on to them. A handler on the root logger would switch off `basicConfig`.
"""

import asyncio
import contextlib
import copy
import functools
import io
import logging
import math
import re
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from coordinator.logs import printable_lines
from coordinator.process.handler_processes import log_pipe
from coordinator.process.output import LOG, Sink, finish_short_writes, flush_output, write_whole
from coordinator.worker.execution.current import current
from coordinator.worker.job.attempt import Attempt
from coordinator.worker.job.outcomes import Outcome
from coordinator.worker.job.output import STREAMS

_FORMATTER = logging.Formatter(
    "%(asctime)s %(levelname)s %(name)s: %(message)s", "%Y-%m-%d %H:%M:%S"
)
_BEFORE_TRACEBACK = re.compile(r"\n\n(?=Traceback \(|  \+ Exception Group)")
_SEND_SECONDS = 5.0
_STOPPED_SEND_SECONDS = 2.0


class _Logging(threading.local):
    printed = False  # the record that is being handled has reached a stream
    muted = False


_logging = _Logging()


def watch_printing() -> None:
    """Call it before jobs run. What is not for a job passes unchanged, so it is never undone."""
    finish_short_writes()
    for name in STREAMS:
        stream = getattr(sys, name)
        if isinstance(stream, io.TextIOWrapper) and "watched" not in vars(stream.buffer):
            stream.reconfigure(write_through=True)  # so text gets there in its job's context
            stream.buffer.__dict__.update(write=_copying(name, stream.buffer.write), watched=True)
    _watch_records()


def _copying(name: str, write: Callable[[Any], int]) -> Callable[[Any], int]:
    def copy_and_write(data: Any) -> int:
        count = write(data)
        if (attempt := _current_attempt()) and not _logging.muted:
            _logging.printed = True
            if not attempt.drain_streams:
                attempt.print(name, bytes(data)[:count])
        return count

    return copy_and_write


@functools.cache
def _watch_records() -> None:
    call_handlers = logging.Logger.callHandlers

    def call_handlers_and_copy(logger: logging.Logger, record: logging.LogRecord) -> None:
        if not (attempt := _current_attempt()):
            return call_handlers(logger, record)
        was_muted = _logging.muted
        # The worker's own log is about the job, and no part of its output.
        _logging.muted = muted = was_muted or record.name.partition(".")[0] == "coordinator"
        _logging.printed = False
        try:
            call_handlers(logger, record)
        finally:
            _logging.muted = was_muted
        if not (muted or _logging.printed):
            with contextlib.suppress(Exception):  # logging does not raise a bad format either
                text = _FORMATTER.format(copy.copy(record))
                attempt.print(LOG, f"{printable_lines(text)}\n".encode())
        return None

    logging.Logger.callHandlers = call_handlers_and_copy  # type: ignore[method-assign, assignment]


def _current_attempt() -> Attempt | None:
    execution = current.get(None)
    return None if execution is None or execution.ended or execution.forked else execution.attempt


def sink_for_child(attempt: Attempt) -> Sink:
    """For the pipes of a handler's own process."""

    def sink(name: str, data: bytes) -> None:
        if name == LOG or not attempt.drain_streams:  # or it comes again, through our own streams
            attempt.print(name, data)

    return sink


def print_through_worker(attempt: Attempt) -> None:
    """In a handler's own process, whose streams the worker reads."""
    attempt.drain_streams = flush_output
    vars(attempt)["print"] = lambda _, data: write_whole(log_pipe(), data)


async def finish_output(attempt: Attempt, outcome: Outcome) -> None:
    """A failure comes last, as the interpreter prints the exception that ends a program."""
    if attempt.drain_streams:
        attempt.drain_streams()
    if outcome.state == "failed" and outcome.error and attempt.task._prints_failures:
        text = _BEFORE_TRACEBACK.split(outcome.error, maxsplit=1)[-1]
        attempt.print("stderr", f"{text}\n".encode())
    await send_rest(attempt)


async def send_rest(attempt: Attempt, patience: float = _SEND_SECONDS) -> None:
    """Before the outcome is reported, so that whoever sees a job end finds all of its output.

    `patience` is for each call, since the end of a long output comes last and matters most.
    """
    if not (output := attempt.output) or output.closed:
        return
    output.close()
    closed_at, give_up_at = time.monotonic(), math.inf
    while not output.sent.is_set and (now := time.monotonic()) < min(
        max(closed_at, output.stored_at) + patience, give_up_at, attempt.deadline
    ):
        if attempt.stopped:  # a stop must not wait out an outage
            give_up_at = min(give_up_at, now + _STOPPED_SEND_SECONDS)
        with contextlib.suppress(asyncio.CancelledError):
            await output.sent.await_set(0.25)
    output.abandoned = True
