"""The caller's side of a call: what it is sent, and whether it is still there."""

import asyncio
from collections.abc import Callable
from urllib.parse import quote

from starlette.requests import Request
from starlette.types import Message, Send

from coordinator.service.bodies import until_disconnected
from coordinator.service.errors import ApiError
from coordinator.service.inference.apis import api_of, error_event, error_response
from coordinator.service.inference.upstream import RawHeaders

_WRITE_TIMEOUT = 60.0


class Refusal(ApiError):
    """A runtime's own error. It is held back, since another model may answer instead."""

    def __init__(self, status: int, why: str, headers: RawHeaders, body: bytes) -> None:
        super().__init__(status, "runtime_refused", why)
        self.raw_headers = [*headers, (b"content-length", b"%d" % len(body))]
        self.body = body


class Reply:
    def __init__(self, route: str, send: Send) -> None:
        self.request_id: int | None = None
        self.model: str | None = None
        self.started = False
        self.gone: str | None = None
        """Why the caller gets nothing more."""
        self.on_gone: Callable[[], None] | None = None
        self._route = route
        self._send = send
        self._streaming = False

    async def watch(self, request: Request) -> None:
        await until_disconnected(request)
        self._leave("the caller hung up")

    async def start(self, status: int, headers: RawHeaders, *, streaming: bool = False) -> None:
        self.started, self._streaming = True, streaming
        if self.request_id:
            headers.append((b"x-coordinator-request", b"%d" % self.request_id))
        if self.model:
            headers.append((b"x-coordinator-model", quote(self.model, safe="/:@+").encode()))
        if not self.gone:
            await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def write(self, data: bytes, *, last: bool = False) -> None:
        if self.gone:
            return
        message: Message = {"type": "http.response.body", "body": data, "more_body": not last}
        try:
            async with asyncio.timeout(_WRITE_TIMEOUT):
                await self._send(message)
        except TimeoutError:
            self._leave("the caller stopped reading")

    async def whole(self, status: int, headers: RawHeaders, body: bytes) -> None:
        await self.start(status, headers)
        await self.write(body, last=True)

    async def fail(self, error: ApiError) -> None:
        """Tells the caller in whatever way is still open."""
        if isinstance(error, Refusal):
            await self.whole(error.status, error.raw_headers, error.body)
        elif not self.started:
            response = error_response(api_of(self._route), error)
            await self.whole(response.status_code, response.raw_headers, bytes(response.body))
        elif self._streaming:
            await self.write(error_event(self._route, error), last=True)
        # Half a JSON document can only be cut off, which the server does when we return.

    def _leave(self, why: str) -> None:
        if not self.gone:
            self.gone = why
            if self.on_gone:
                self.on_gone()
