"""Reads each request's body, within a limit, before any route sees it.

A faulty body is replaced by none, and `Allow` raises the fault once it knows the caller: 404 and
401 come before any complaint about the body.
"""

import asyncio
import codecs
from collections.abc import Mapping
from typing import NamedTuple

from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from coordinator.service import stalls
from coordinator.service.errors import ApiError

MIB = 1 << 20
_SLOWEST = 10_000  # bytes a second


class BodyRule(NamedTuple):
    limit: int = MIB
    json_only: bool = True


class CheckedBodies:
    def __init__(self, app: ASGIApp, rules: Mapping[str, BodyRule]) -> None:
        self._app = app
        self._rules = sorted(rules.items(), reverse=True)  # the longest prefix first

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] in ("GET", "HEAD"):
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        rule = next((rule for prefix, rule in self._rules if path.startswith(prefix)), BodyRule())
        try:
            body = await read_body(request, rule.limit)
            if rule.json_only:
                body = _checked_json(body, request.headers.get("content-type", ""))
        except ApiError as fault:
            if fault.status == 408:
                return await fault.response()(scope, receive, send)
            body, request.state.body_fault = b"", fault
        except ClientDisconnect:
            return None
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, replay, send)


async def read_body(request: Request, limit: int) -> bytes:
    too_large = ApiError(413, "body-too-large", details={"limit_bytes": limit})
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    clock = asyncio.get_running_loop().time
    began = clock()
    try:
        async with asyncio.timeout(stalls.SENDING_SECONDS) as patience:
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise too_large
                earned = min(clock(), began + len(body) / _SLOWEST)
                patience.reschedule(earned + stalls.SENDING_SECONDS)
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
