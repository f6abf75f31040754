"""What this process and its children print during a job, copied to the service as it comes."""

import codecs
import contextlib
import fcntl
import logging
import os
import select
import sys
import threading
from collections import deque

from coordinator.errors import CoordinatorError
from coordinator.process.output import flush_output
from coordinator.runners.runner.lease import JobCalls

log = logging.getLogger("coordinator.runner")

_STREAMS = {1: "stdout", 2: "stderr"}
_READ_BYTES = 1 << 16
_CHUNK_CHARACTERS = 1 << 16  # two of them fit in a body, at six bytes of JSON each
_KEPT_BYTES = 17 << 20  # a little over what the service keeps, so that it marks the cut
_GATHER_SECONDS = 0.25
_PIPE_BYTES = 1 << 20


class OutputCapture:
    """Takes over descriptors 1 and 2 until it is closed. All still reaches where they led."""

    def __init__(self, calls: JobCalls) -> None:
        self._calls = calls
        self._pieces: deque[tuple[str, str]] = deque()
        self._room = _KEPT_BYTES
        self._ended = threading.Event()
        self._wake, self._waker = os.pipe()
        flush_output()
        self._originals = {number: os.dup(number) for number in _STREAMS}
        self._readers = {_redirect(number): number for number in _STREAMS}
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {number: decoder("replace") for number in _STREAMS}
        self._copier = threading.Thread(target=self._copy, daemon=True)
        self._sender = threading.Thread(target=self._send, daemon=True)
        self._copier.start()
        self._sender.start()

    def close(self) -> None:
        """Returns once all has been sent, or cannot be."""
        flush_output()
        self.restore()
        os.close(self._waker)
        self._copier.join()
        self._ended.set()
        self._sender.join()
        for descriptor in (self._wake, *self._readers, *self._originals.values()):
            os.close(descriptor)

    def restore(self) -> None:
        for number, original in self._originals.items():
            os.dup2(original, number)

    def _copy(self) -> None:
        sources = [self._wake, *self._readers]
        while self._wake not in (ready := select.select(sources, [], [])[0]):
            for reader in ready:
                if not self._read(reader, _READ_BYTES):
                    sources.remove(reader)
        # Once each: something that the job left running may never stop writing.
        for reader, number in self._readers.items():
            with contextlib.suppress(BlockingIOError):
                self._read(reader, _PIPE_BYTES)
            if rest := self._decoders[number].decode(b"", final=True):
                self._pieces.append((_STREAMS[number], rest))

    def _read(self, reader: int, size: int) -> bool:
        number, data = self._readers[reader], os.read(reader, size)
        with (
            contextlib.suppress(OSError),
            open(self._originals[number], "wb", closefd=False) as echo,
        ):
            echo.write(data)
        if self._room > 0:
            self._room -= len(data)
            text = self._decoders[number].decode(data)
            for start in range(0, len(text), _CHUNK_CHARACTERS):
                self._pieces.append((_STREAMS[number], text[start : start + _CHUNK_CHARACTERS]))
        return bool(data)

    def _send(self) -> None:
        sequence, last = 0, False
        while not last:
            last = self._ended.wait(_GATHER_SECONDS)
            while self._pieces:
                for stream, text in self._gathered().items():
                    chunk = {"sequence": sequence, "stream": stream, "text": text}
                    sequence += 1
                    try:
                        if self._calls.post("output", chunk, retry_for=60)["truncated"]:
                            return
                    except CoordinatorError as error:
                        log.warning("the rest of the job's output is not stored: %s", error)
                        return

    def _gathered(self) -> dict[str, str]:
        """One chunk for each stream, so that a job which alternates them makes few requests."""
        parts: dict[str, list[str]] = {}
        size = 0
        while self._pieces and size < _CHUNK_CHARACTERS:
            stream, text = self._pieces.popleft()
            parts.setdefault(stream, []).append(text)
            size += len(text)
        return {stream: "".join(texts) for stream, texts in parts.items()}


def _redirect(number: int) -> int:
    """Make that descriptor a pipe, and give its other end."""
    reader, writer = os.pipe()
    if sys.platform == "linux":
        # Room for what native code prints while it holds the GIL, when nothing here can read.
        with contextlib.suppress(OSError):
            fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    os.set_blocking(reader, False)
    os.dup2(writer, number)
    os.close(writer)
    return reader
