"""Reads each request's body, within a limit, before any route sees it.

A bad body is replaced by none, and `Allow` raises the error once it knows the caller: 404 and
401 come before any complaint about the body.
"""

import asyncio
import codecs
from collections.abc import Mapping

from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from coordinator.service import timeouts
from coordinator.service.errors import ApiError

MIB = 1 << 20
_MIN_BYTES_PER_SECOND = 10_000


class CheckedBodies:
    """A body must be JSON, of at most 1 MiB unless `limits` has a prefix of its path."""

    def __init__(self, app: ASGIApp, limits: Mapping[str, int]) -> None:
        self._app = app
        self._limits = sorted(limits.items(), reverse=True)  # the longest prefix first

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] in ("GET", "HEAD"):
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        limit = next((limit for prefix, limit in self._limits if path.startswith(prefix)), MIB)
        try:
            body = await read_body(request, limit)
            body = _checked_json(body, request.headers.get("content-type", ""))
        except ApiError as error:
            if error.status == 408:
                return await error.response()(scope, receive, send)
            body, request.state.body_error = b"", error
        except ClientDisconnect:
            return None
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, replay, send)


async def until_disconnected(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


async def read_body(request: Request, limit: int) -> bytes:
    too_large = ApiError(413, "body-too-large", details={"limit_bytes": limit})
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    clock = asyncio.get_running_loop().time
    began = clock()
    try:
        async with asyncio.timeout(timeouts.SENDING_SECONDS) as deadline:
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise too_large
                on_pace_until = min(clock(), began + len(body) / _MIN_BYTES_PER_SECOND)
                deadline.reschedule(on_pace_until + timeouts.SENDING_SECONDS)
    except TimeoutError:
        why = f"the body stalled after {len(body):,} bytes"
        raise ApiError(408, "body-timeout", why, headers={"Connection": "close"}) from None
    return bytes(body)


def _checked_json(body: bytes, content_type: str) -> bytes:
    if content_type.partition(";")[0].strip().lower() != "application/json":
        if body:
            raise ApiError(415, "invalid-media-type")
        return body
    if not body:
        raise ApiError(400, "empty-json-body")
    body = body.removeprefix(codecs.BOM_UTF8)
    try:
        from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, "invalid-json-body", details={"problem": str(error)}) from None
    return body
