"""One admitted call: to the runtime, back to the caller, and how it ended."""

import asyncio
import contextlib
import os
import re

import aiohttp  # on httpx the gateway needs 1.2 times the CPU for a call, and 1.8 for a chunk
from starlette.datastructures import Headers
from starlette.types import Message, Send

from coordinator import AsyncCoordinator, AsyncLease, CoordinatorError
from coordinator.db.operations import Call
from coordinator.retry_after import retry_after_text
from coordinator.service.errors import ApiError
from coordinator.service.inference.apis import api_of, error_event, error_response
from coordinator.service.inference.model_call import ModelCall
from coordinator.service.inference.scanner import AnswerScanner

# A list of what may pass, so that no credential does, whatever header it came in.
_PASSED_ON = ("accept", "user-agent", "traceparent", "tracestate", "x-request-id")
_NOT_PASSED_BACK = {
    *(b"connection", b"keep-alive", b"transfer-encoding", b"trailer", b"upgrade"),
    *(b"date", b"server", b"set-cookie", b"location"),
}
_WRITE_TIMEOUT = 60.0


def runtime_session() -> aiohttp.ClientSession:
    """It reads no proxy from the environment and keeps no cookies, which callers would share."""
    return aiohttp.ClientSession(
        # Admission limits connections. llama-server closes an idle one after 5 s.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        # An answer that is not streamed sends nothing until it is complete.
        timeout=aiohttp.ClientTimeout(sock_connect=5, sock_read=900),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
    )


class NeverDelivered(ApiError):
    """The runtime did not get the call, so it is safe to send again."""


class Reply:
    """The answer to the caller, who is told of an error in whatever way is still open."""

    def __init__(self, route: str, send: Send) -> None:
        self.scanner: AnswerScanner | None = None
        self.request_id: int | None = None
        self._api, self._route = api_of(route), route
        self._send = send

    async def start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        if self.request_id:
            headers.append((b"x-coordinator-request", b"%d" % self.request_id))
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def write(self, data: bytes, *, last: bool = False) -> None:
        message: Message = {"type": "http.response.body", "body": data, "more_body": not last}
        async with asyncio.timeout(_WRITE_TIMEOUT):
            await self._send(message)

    async def fail(self, error: ApiError) -> None:
        if not self.scanner:
            response = error_response(self._api, error)
            await self.start(response.status_code, response.raw_headers)
            await self.write(bytes(response.body), last=True)
        elif self.scanner.streaming:
            await self.write(error_event(self._route, error), last=True)
        # Half a JSON document can only be cut off, which the server does when we return.


class Relay:
    def __init__(
        self, coordinator: AsyncCoordinator, lease: AsyncLease, call: ModelCall, reply: Reply
    ) -> None:
        assert lease.placement
        self.failure: str | None = None
        """Set if the runtime's own error was passed on."""
        self._coordinator = coordinator
        self._lease = lease
        self._placement = lease.placement
        self._call = call
        self._reply = reply

    async def run(self, session: aiohttp.ClientSession, from_caller: Headers) -> None:
        """Passes on all but the end of the answer. Raises ApiError if the runtime breaks off."""
        placement = self._placement
        if not (url := placement.get("url")):
            raise ApiError(400, "model_not_served", f"model {placement.model!r} has no url")
        headers = {name: from_caller[name] for name in _PASSED_ON if name in from_caller}
        headers |= {"content-type": "application/json", "accept-encoding": "identity"}
        variable = "COORDINATOR_UPSTREAM_KEY_" + re.sub("[^A-Z0-9]", "_", placement.runtime.upper())
        if key := os.environ.get(variable):
            headers["authorization"] = f"Bearer {key}"
        try:
            async with session.post(
                url + self._call.route,
                data=self._call.body_for(placement),
                headers=headers,
                allow_redirects=False,
            ) as answer:
                await self._pass_back(answer)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            message = await self._report_failure("does not answer", error)
            raise NeverDelivered(503, "runtime_unavailable", message) from None
        except aiohttp.ClientError as error:
            if not self.is_answered:
                message = await self._report_failure("broke off", error)
                raise ApiError(502, "runtime_failed", message) from None

    @property
    def is_answered(self) -> bool:
        """The caller has all that the runtime had to say, and may hang up."""
        scanner = self._reply.scanner
        return scanner is not None and (scanner.saw_last_event or scanner.error is not None)

    async def _pass_back(self, answer: aiohttp.ClientResponse) -> None:
        if answer.status >= 300:
            self.failure = f"the runtime answered {answer.status}"
        if answer.status in (429, 503):
            await self._report_backpressure(retry_after_text(answer.headers))
        elif answer.status == 500:
            await self._report_failure("failed", self.failure)

        scanner = AnswerScanner(
            answer.headers.get("content-type", ""),
            drop_usage=self._call.adds_usage(self._placement),
        )
        dropped = _NOT_PASSED_BACK | {b"content-length"} if scanner.streaming else _NOT_PASSED_BACK
        headers = [(name.lower(), value) for name, value in answer.raw_headers]
        self._reply.scanner = scanner
        await self._reply.start(answer.status, [each for each in headers if each[0] not in dropped])
        async for chunk in answer.content.iter_any():
            data = scanner.feed(chunk)
            await self._report_stream_error(scanner)
            if data:
                await self._reply.write(data)
        scanner.end()
        await self._report_stream_error(scanner)
        if scanner.streaming and not (scanner.complete or self.failure):
            raise aiohttp.ClientPayloadError("the stream ended early")

    async def _report_backpressure(self, retry_after: str | None) -> None:
        arguments = {"id": self._lease.id, "token": self._lease.token, "retry_after": retry_after}
        with contextlib.suppress(CoordinatorError):
            await self._coordinator._core.arun(Call("report_inference_backpressure", arguments))

    async def _report_stream_error(self, scanner: AnswerScanner) -> None:
        if scanner.error and not self.failure:
            self.failure = scanner.error
            await self._report_failure("broke off", scanner.error)

    async def _report_failure(self, what: str, error: object) -> str:
        """Keep further calls off the runtime until its agent has checked it. Returns a message."""
        with contextlib.suppress(CoordinatorError):
            await self._coordinator.report_runtime_failure(self._lease, str(error)[:1000] or None)
        placement = self._placement
        return f"the runtime of model {placement.model!r} on host {placement.host!r} {what}"
