"""A process's own output, and pipes that carry it to somewhere else as well."""

import contextlib
import fcntl
import functools
import io
import os
import select
import sys
import threading
from collections.abc import Callable
from typing import BinaryIO

LOG = "log"
"""Beside stdout and stderr: log records that are for the job's output, and not for the terminal."""

Sink = Callable[[str, bytes], None]

_DESCRIPTORS = {"stdout": 1, "stderr": 2}
_PIPE_BYTES = 1 << 20


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # a handler may have closed or replaced it
            stream.flush()


def finish_short_writes() -> None:
    """Under PYTHONUNBUFFERED, Python drops the rest of a write to a pipe that a signal has cut."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(raw := getattr(stream, "buffer", None), io.FileIO):
            vars(raw).setdefault("write", functools.partial(write_whole, raw))


def write_whole(raw: BinaryIO, data: bytes) -> int:
    rest = whole = memoryview(data).cast("B")
    while rest:
        rest = rest[os.write(raw.fileno(), rest) :]
    return len(whole)


class Tee:
    """What comes into `writers` goes to `sink`, and on to where our own streams lead now."""

    def __init__(self, *names: str, room: int | None = None) -> None:
        self.sink: Sink | None = None
        self.writers: dict[str, int] = {}
        """The caller passes them on, and closes them."""
        self._names: dict[int, str] = {}
        self.originals = {name: os.dup(_DESCRIPTORS[name]) for name in names if name != LOG}
        for name in names:
            reader, self.writers[name] = os.pipe()
            if room and sys.platform == "linux":
                with contextlib.suppress(OSError):
                    fcntl.fcntl(reader, fcntl.F_SETPIPE_SZ, room)
            os.set_blocking(reader, False)
            self._names[reader] = name
        self._wake, self._waker = os.pipe()
        self._reading = threading.Lock()
        self._closed = False
        self._copier = threading.Thread(target=self._copy, name="coordinator-tee", daemon=True)
        self._copier.start()

    def drain(self) -> None:
        """Pass on what has been written so far. One read each: a writer may never stop."""
        for reader in () if self._closed else self._names:
            self._read(reader)

    def close(self) -> None:
        os.write(self._waker, b"\0")  # a fork may hold a copy, so closing it is no signal
        self._copier.join()
        self.drain()
        self._closed = True
        for descriptor in (self._wake, self._waker, *self._names, *self.originals.values()):
            os.close(descriptor)

    def _copy(self) -> None:
        sources = select.poll()
        for descriptor in (self._wake, *self._names):
            sources.register(descriptor, select.POLLIN)
        while self._wake not in (ready := dict(sources.poll())):
            for reader in ready:
                if not self._read(reader):
                    sources.unregister(reader)

    def _read(self, reader: int) -> bool:
        """Returns whether more may come."""
        with self._reading:
            try:
                data = os.read(reader, _PIPE_BYTES)
            except BlockingIOError:
                return True
            name = self._names[reader]
            if data and (sink := self.sink):
                sink(name, data)
            if name != LOG:
                with (
                    contextlib.suppress(OSError),
                    open(self.originals[name], "wb", closefd=False) as echo,
                ):
                    echo.write(data)
            return bool(data)
