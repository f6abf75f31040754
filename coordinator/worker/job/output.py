"""An attempt's output, on its way to the database. An attempt that prints nothing has none.

One thread sends that of all a client's attempts together, a few times a second.
"""

import base64
import codecs
import json
import logging
import os
import re
import threading
import time
import weakref
from collections import deque
from dataclasses import dataclass, field

from coordinator.client.core import Core
from coordinator.db.jsontext import Json
from coordinator.db.operations import Call
from coordinator.db.waiting import Flag
from coordinator.errors import CoordinatorError, DatabaseUnavailable, ResourceLocked

log = logging.getLogger("coordinator.worker")

STREAMS = ("stdout", "stderr")

_GATHER_SECONDS = 0.25
_CHUNK_CHARACTERS = 1 << 16
_CALL_BYTES = 2 << 20
_CALL_CHUNKS = 2000
_UNSENT_BYTES = 16 << 20  # of each stream: the database would keep no more either
_ORDERED_CHUNKS = 100  # with more waiting, the order between the streams gives way to fewer chunks
_SECRET = re.compile(rb"\bco_[a-z]{2,3}_([\w-]{40,})|\bpostgres(?:ql)?://[^\s/:@]*:([^\s/@]+)@")
_Decoder = codecs.getincrementaldecoder("utf-8")


@dataclass(slots=True)
class _Chunk:
    sequence: int
    stream: str
    start: int
    data: bytearray


@dataclass(slots=True)
class _Stream:
    written: int = 0
    unsent: int = 0
    chunks: deque[_Chunk] = field(default_factory=deque)
    # So that no chunk ends within a character. With this handler, any bytes come back as they were.
    decoder: codecs.IncrementalDecoder = field(default_factory=lambda: _Decoder("surrogateescape"))


class Output:
    """Safe from any thread."""

    def __init__(self, core: Core, id: int, token: int) -> None:
        self.lease = {"id": id, "token": token}
        self.exact = False
        """Nothing is dropped or masked here: the writer pauses while it `is_behind`."""
        self.cut: set[str] = set()
        """The streams of which something is not stored."""
        self.sent = Flag()
        """Set once it is closed, and nothing is left to send."""
        self.stored_at = 0.0
        """The `time.monotonic()` at which the last call came back."""
        self.closed = False
        self.abandoned = False
        """The attempt is over, so what is left is not worth waiting out an outage for."""
        self._core = core
        self._lock = threading.RLock()  # a finalizer or a signal's handler may print
        self._streams = {name: _Stream() for name in STREAMS}
        self._sequence = 0
        self._queued = False

    @property
    def is_behind(self) -> bool:
        return self._unsent > 2 * _CALL_BYTES

    @property
    def _unsent(self) -> int:
        return sum(stream.unsent for stream in self._streams.values())

    def write(self, name: str, data: bytes) -> None:
        with self._lock:
            if not self.closed:
                self._add(name, self._streams[name].decoder.decode(data))

    def close(self) -> None:
        """Send the rest now."""
        with self._lock:
            if self.closed:
                return
            for name, stream in self._streams.items():
                self._add(name, stream.decoder.decode(b"", final=True))
            self.closed = True
            if self._queued:
                _sender_of(self._core).hurry.set()
            else:
                self.sent.set()

    def _add(self, name: str, text: str) -> None:
        stream = self._streams[name]
        for offset in range(0, len(text), _CHUNK_CHARACTERS):
            data = text[offset : offset + _CHUNK_CHARACTERS].encode(errors="surrogateescape")
            last = stream.chunks[-1] if stream.chunks else None
            if (
                last
                and len(last.data) + len(data) <= _CHUNK_CHARACTERS
                and (last.sequence == self._sequence - 1 or len(stream.chunks) > _ORDERED_CHUNKS)
            ):
                last.data += data
            else:
                stream.chunks.append(_Chunk(self._sequence, name, stream.written, bytearray(data)))
                self._sequence += 1
            stream.written += len(data)
            stream.unsent += len(data)
            while stream.unsent > _UNSENT_BYTES and not self.exact:
                stream.unsent -= len(stream.chunks.popleft().data)
        if text and not self._queued:
            self._queued = True
            _sender_of(self._core).add(self)

    def take(self, room: int) -> list[_Chunk]:
        """The next chunks in order, up to about `room` bytes."""
        taken = []
        with self._lock:
            while room > 0 and (waiting := [s for s in self._streams.values() if s.chunks]):
                stream = min(waiting, key=lambda each: each.chunks[0].sequence)
                taken.append(chunk := stream.chunks.popleft())
                stream.unsent -= len(chunk.data)
                room -= len(chunk.data)
        return taken

    def note_sent(self) -> bool:
        """Call it when what was taken has been sent. Returns whether more waits."""
        with self._lock:
            self.stored_at = time.monotonic()
            self._queued = self._unsent > 0
            if self.closed and not self._queued:
                self.sent.set()
            return self._queued


class _Sender:
    """Its thread lasts for as long as there is something to send."""

    def __init__(self) -> None:
        self.hurry = threading.Event()
        self._lock = threading.RLock()
        self._waiting: deque[Output] = deque()
        self._running = False

    def add(self, output: Output) -> None:
        with self._lock:
            self._waiting.append(output)
            if not self._running:
                self._running = True
                threading.Thread(target=self._run, name="coordinator-output", daemon=True).start()

    def _run(self) -> None:
        while True:
            self.hurry.wait(_GATHER_SECONDS)
            self.hurry.clear()
            with self._lock:
                if not self._waiting:
                    self._running = False
                    return
            left = len(self._waiting)
            while left > 0:
                left -= self._send_some(left)

    def _send_some(self, count: int) -> int:
        """One call, for the first few of that many outputs. Returns for how many."""
        outputs: list[Output] = []
        chunks: list[dict[str, object]] = []
        room = _CALL_BYTES
        while len(outputs) < count and room > 0 and len(chunks) < _CALL_CHUNKS:
            outputs.append(output := self._waiting.popleft())
            for chunk in output.take(room):
                room -= len(chunk.data)
                data = chunk.data if output.exact else _SECRET.sub(_masked, chunk.data)
                place = {"sequence": chunk.sequence, "stream": chunk.stream, "start": chunk.start}
                chunks.append(output.lease | place | {"data": base64.b64encode(data).decode()})
        _store(outputs, chunks)
        for output in outputs:
            if output.note_sent():
                self._waiting.append(output)
                if output.closed or output.exact:  # a flood that may be dropped gets no haste
                    self.hurry.set()
        return len(outputs)


def _store(outputs: list[Output], chunks: list[dict[str, object]]) -> None:
    call = Call("append_output", {"chunks": Json(json.dumps(chunks))})
    while True:
        try:
            rows = outputs[0]._core.client_state.calls.run(call)
        except CoordinatorError as error:
            is_outage = isinstance(error, DatabaseUnavailable | ResourceLocked)
            if is_outage and not all(output.abandoned for output in outputs):
                time.sleep(_GATHER_SECONDS)
                continue
            ids = ", ".join(str(output.lease["id"]) for output in outputs[:10])
            log.warning("some output of job %s is not stored: %s", ids, error)
            rows = chunks
        break
    by_lease = {(output.lease["id"], output.lease["token"]): output for output in outputs}
    for row in rows:
        by_lease[row["id"], row["token"]].cut.add(row["stream"])


def _masked(found: re.Match[bytes]) -> bytes:
    """Of the same length, since chunks are placed by counting bytes."""
    start, end = (index - found.start() for index in found.span(found.lastindex or 0))
    return found[0][:start] + b"*" * (end - start) + found[0][end:]


_senders: "weakref.WeakKeyDictionary[Core, _Sender]" = weakref.WeakKeyDictionary()


def _sender_of(core: Core) -> _Sender:
    return _senders.get(core) or _senders.setdefault(core, _Sender())


os.register_at_fork(after_in_child=_senders.clear)
