"""Takes requests under /inference, and hands each to the part that answers it.

It is plain ASGI in front of the routers. It streams, answers in its callers' error formats, reads
a large body only once it knows the caller, and adds as little as it can to the first byte.
"""

import asyncio
import functools
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from coordinator import AsyncCoordinator, CoordinatorError
from coordinator.service.backend import Backend
from coordinator.service.bodies import read_body
from coordinator.service.errors import ApiError
from coordinator.service.inference import apis, catalog, control
from coordinator.service.inference.attempt import Aborted, Attempt
from coordinator.service.inference.fallbacks import call_with_fallbacks
from coordinator.service.inference.model_call import ModelCall, without_blocking
from coordinator.service.inference.reply import Reply
from coordinator.service.inference.shared import Shared

PREFIX = "/inference"
_UNAUTHENTICATED_BODY_LIMIT = 64 * 1024
_RECONNECT_TIMEOUT = 5.0


class InferenceGateway:
    def __init__(self, app: ASGIApp, backend: Backend, dsn: str | None, schema: str | None) -> None:
        self._app = app
        coordinator = AsyncCoordinator(
            dsn, schema=schema, reconnect_timeout=_RECONNECT_TIMEOUT, max_connections=4
        )
        self._shared = Shared(backend, coordinator)
        self._calls: set[asyncio.Task[Any]] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, functools.partial(self._close_on_shutdown, send))
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        if scope["type"] == "http" and path.startswith(f"{PREFIX}/"):
            return await self._answer(Request(scope, receive), path.removeprefix(PREFIX), send)
        if scope["type"] == "http" and path in apis.INFERENCE_ROUTES:
            return await Reply(path, send).fail(_unknown_route(scope["method"], path))
        return await self._app(scope, receive, send)

    async def _close_on_shutdown(self, send: Send, message: Message) -> None:
        if message["type"] == "lifespan.shutdown.complete":
            if self._calls:  # the server has just cancelled them, and they record what they used
                await asyncio.wait(self._calls, timeout=_RECONNECT_TIMEOUT)
            await self._shared.session.close()
            await self._shared.coordinator.close()
        await send(message)

    async def _answer(self, request: Request, route: str, send: Send) -> None:
        shared, reply, secret = self._shared, Reply(route, send), _secret_in(request.headers)
        try:
            if request.method == "POST" and route in apis.INFERENCE_ROUTES:
                call = await self._read_call(request, route, secret)
                await self._serve(request, call, secret, reply)
            elif catalog.handles(request.method, route):
                response = await catalog.answer(
                    request, route, shared, await shared.authenticate(secret)
                )
                await response(request.scope, request.receive, send)
            else:
                raise _unknown_route(request.method, f"{PREFIX}{route}")
        except ClientDisconnect:
            pass
        except Aborted as aborted:
            if aborted.error:
                await reply.fail(aborted.error)
        except (ApiError, CoordinatorError) as error:
            await reply.fail(apis.api_error_for(error))

    async def _read_call(self, request: Request, route: str, secret: str) -> ModelCall:
        """A small body is read at once: asking for its ticket checks the token too."""
        length = request.headers.get("content-length")
        if length is None or int(length) > _UNAUTHENTICATED_BODY_LIMIT:
            await self._shared.authenticate(secret)
        try:
            body = await read_body(request, apis.BODY_LIMIT)
            return await without_blocking(body, ModelCall.read, route, body)
        except CoordinatorError:
            await self._shared.authenticate(secret)  # a bad token is reported first
            raise

    async def _serve(self, request: Request, call: ModelCall, secret: str, reply: Reply) -> None:
        shared = self._shared

        async def attempt(model: str, **options: Any) -> None:
            await Attempt(shared, call, secret, request.headers, reply).run(model, **options)

        task = asyncio.current_task()
        assert task
        self._calls.add(task)
        watcher = asyncio.create_task(reply.watch(request))
        try:
            if not call.verb:
                return await call_with_fallbacks(attempt, call.model, shared.backend, reply)
            if call.verb == "load":
                await attempt(call.model, patient=True)
            else:
                await control.unload(shared.backend, await shared.authenticate(secret), call.model)
            response = control.answer(call.route, call.model, call.verb)
            await reply.whole(response.status_code, response.raw_headers, bytes(response.body))
        finally:
            watcher.cancel()
            self._calls.discard(task)


def _unknown_route(method: str, path: str) -> ApiError:
    asked = f"{method} {path}"[:200]
    hint = (
        f"the base URL ends in {PREFIX}/v1, or for the clients of Ollama and Anthropic in {PREFIX}"
    )
    return ApiError(404, "unknown_route", f"{asked} is no inference route; {hint}")


def _secret_in(headers: Headers) -> str:
    scheme, _, secret = headers.get("authorization", "").partition(" ")
    return (scheme.lower() == "bearer" and secret.strip()) or headers.get("x-api-key", "").strip()
