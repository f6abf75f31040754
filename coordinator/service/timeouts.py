"""Hangs up on a caller who stops sending its headers, or stops reading its answer.

uvicorn times only idle connections. A body that stalls is seen to by `bodies.read_body`.
"""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

SENDING_SECONDS = 20.0
READING_SECONDS = 60.0
MAX_HEADER_BYTES = 1 << 20


class TimedProtocol(HttpToolsProtocol):
    _sending: asyncio.TimerHandle | None = None
    _reading: asyncio.TimerHandle | None = None
    _header_bytes: int | None = None
    """So far. None outside a request's headers."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_header_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in filter(None, (self._sending, self._reading)):
            timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_BYTES:
                self.transport.abort()
        if self.cycle is None or self.cycle.response_complete:
            self._start_header_timer()

    def on_message_begin(self) -> None:
        self._header_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if self._sending:
            self._sending.cancel()
        self._sending = self._header_bytes = None
        super().on_headers_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_reader(None)

    def resume_writing(self) -> None:
        if self._reading:
            self._reading.cancel()
        super().resume_writing()

    def _start_header_timer(self) -> None:
        """Further bytes earn no more time."""
        self._sending = self._sending or self.loop.call_later(SENDING_SECONDS, self.transport.close)

    def _check_reader(self, unread_before: int | None) -> None:
        if (unread := self.transport.get_write_buffer_size()) == unread_before:
            self.transport.abort()
        else:
            self._reading = self.loop.call_later(READING_SECONDS, self._check_reader, unread)
