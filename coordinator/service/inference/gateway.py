"""Takes calls under /inference, and sees each from admission to release.

It is plain ASGI in front of the routers. It streams, answers in its callers' error formats, reads
a large body only once it knows the caller, and adds as little as it can to the first byte.
"""

import asyncio
import contextlib
import functools
import logging
import math
from collections.abc import AsyncIterator, Callable

import aiohttp
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from coordinator import AsyncCoordinator, AsyncLease, AsyncTicket, CoordinatorError, NotAuthorized
from coordinator.client import tickets
from coordinator.client.leases import EndState
from coordinator.client.options import options_json
from coordinator.service.auth import authenticate, hash_of
from coordinator.service.backend import Backend
from coordinator.service.bodies import read_body, until_disconnected
from coordinator.service.errors import ApiError
from coordinator.service.inference import apis
from coordinator.service.inference.model_call import ModelCall
from coordinator.service.inference.relay import NeverDelivered, Relay, Reply, runtime_session

log = logging.getLogger("coordinator")

PREFIX = "/inference"
_UNAUTHENTICATED_BODY_LIMIT = 64 * 1024
_LEASE_TTL = 30
_RECONNECT_TIMEOUT = 5.0


class _Aborted(Exception):
    """A call was broken off. With a status and a code, its caller is still there to be told."""

    def __init__(self, state: EndState, why: str, status: int = 0, code: str = "") -> None:
        super().__init__(why)
        self.state = state
        self.error = ApiError(status, code, why) if status else None


class InferenceGateway:
    def __init__(self, app: ASGIApp, backend: Backend, dsn: str | None, schema: str | None) -> None:
        self._app = app
        self._backend = backend
        # Connects at the first call. It renews all leases and waits for all tickets at once.
        self._coordinator = AsyncCoordinator(
            dsn, schema=schema, reconnect_timeout=_RECONNECT_TIMEOUT, max_connections=4
        )

    @functools.cached_property
    def _session(self) -> aiohttp.ClientSession:
        return runtime_session()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, functools.partial(self._close_on_shutdown, send))
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        if scope["type"] == "http" and path.startswith(f"{PREFIX}/"):
            return await self._answer(Request(scope, receive), path.removeprefix(PREFIX), send)
        return await self._app(scope, receive, send)

    async def _close_on_shutdown(self, send: Send, message: Message) -> None:
        if message["type"] == "lifespan.shutdown.complete":
            await self._session.close()
            await self._coordinator.close()
        await send(message)

    async def _answer(self, request: Request, route: str, send: Send) -> None:
        reply = Reply(route, send)
        scheme, _, secret = request.headers.get("authorization", "").partition(" ")
        secret = secret.strip() if scheme.lower() == "bearer" else ""
        try:
            if request.method == "POST" and route in apis.INFERENCE_ROUTES:
                call = await self._read_call(request, route, secret)
                try:
                    await self._forward(request, call, secret, reply)
                except NeverDelivered:
                    await self._forward(request, call, secret, reply)
            elif request.method == "GET" and route in apis.LISTING_ROUTES:
                await self._authenticate(secret)
                listing = apis.list_models(route, await self._backend.read("models"))
                await listing(request.scope, request.receive, send)
            else:
                asked = f"{request.method} {PREFIX}{route}"[:200]
                hint = f"the base URL ends in {PREFIX}/v1, or for Ollama's clients in {PREFIX}"
                raise ApiError(404, "unknown_route", f"{asked} is no inference route; {hint}")
        except (ClientDisconnect, TimeoutError):  # the caller has gone, or does not read
            pass
        except _Aborted as aborted:
            if aborted.error:
                await reply.fail(aborted.error)
        except (ApiError, CoordinatorError) as error:
            await reply.fail(apis.api_error_for(error))

    async def _authenticate(self, secret: str) -> None:
        await authenticate(self._backend, secret, frozenset({"client", "operator"}))

    async def _read_call(self, request: Request, route: str, secret: str) -> ModelCall:
        """A small body is read at once: asking for its ticket checks the token too."""
        length = request.headers.get("content-length")
        if length is None or int(length) > _UNAUTHENTICATED_BODY_LIMIT:
            await self._authenticate(secret)
        try:
            return ModelCall.read(route, await read_body(request, apis.BODY_LIMIT))
        except CoordinatorError:
            await self._authenticate(secret)  # a bad token is reported first
            raise

    async def _forward(self, request: Request, call: ModelCall, secret: str, reply: Reply) -> None:
        ticket = await self._get_ticket(call, secret, request.headers.get("x-priority"))
        reply.request_id = ticket.id
        relay: Relay | None = None
        lost = _Aborted("interrupted", "the gateway lost the call's lease", 503, "lease_lost")
        cancelled = _Aborted("cancelled", "the call was cancelled", 409, "cancelled")
        ending: tuple[EndState, str | None] = "interrupted", "the gateway stopped"
        try:
            try:
                async with _abortable(request) as abort:
                    lease = await self._get_lease(ticket, abort)
                    lease.on_lost(lambda: abort(lost))
                    lease.on_cancel(lambda: abort(cancelled))
                    relay = Relay(self._coordinator, lease, call, reply)
                    await relay.run(self._session, request.headers)
            except _Aborted as aborted:
                # Clients hang up as soon as they have read a stream's last event.
                if not (relay and relay.is_answered):
                    ending = aborted.state, str(aborted)
                    raise
            ending = ("failed", relay.failure) if relay.failure else ("completed", None)
        except ApiError as error:
            ending = "failed", str(error)
            raise
        finally:
            await _release(ticket, reply, *ending)
        assert reply.scanner
        await reply.write(reply.scanner.partial_event, last=True)

    async def _get_lease(
        self, ticket: AsyncTicket, abort: Callable[[_Aborted], None]
    ) -> AsyncLease:
        """If this server begins to shut down, the caller gets a 503 and can try another."""

        async def abort_on_shutdown() -> None:
            with self._backend.long_polls.waiting(None, "inference", seconds=math.inf) as waiter:
                while await waiter.wait():
                    pass
            abort(_Aborted("cancelled", "the gateway is stopping", 503, "stopping"))

        queued = ticket._waiter.answer is None
        watcher = asyncio.create_task(abort_on_shutdown()) if queued else None
        try:
            lease = await ticket.wait()
        finally:
            if watcher:
                watcher.cancel()
        assert lease
        return lease

    async def _get_ticket(self, call: ModelCall, secret: str, priority: str | None) -> AsyncTicket:
        options = {
            "default_lease_ttl": _LEASE_TTL,
            "brief": True,
            "keep_alive": call.keep_alive,
            "metadata": {"route": call.route},
        }
        arguments = {
            "hash": hash_of(secret),
            "model": call.model,
            "api": apis.api_of(call.route),
            "priority": priority,
            "options": options_json(options),
        }
        core = self._coordinator._core
        try:
            return await core.adrive(
                tickets.submit(core, AsyncTicket, "inference", "acquire_inference", arguments)
            )
        except NotAuthorized:
            await self._authenticate(secret)  # it says what is wrong, if anything
            raise


@contextlib.asynccontextmanager
async def _abortable(request: Request) -> AsyncIterator[Callable[[_Aborted], None]]:
    """Breaks off its block when the caller hangs up or stops reading, or on `abort(reason)`."""
    reasons: list[_Aborted] = []

    def abort(reason: _Aborted) -> None:
        if not reasons:
            reasons.append(reason)
            scope.reschedule(0)

    async def abort_on_disconnect() -> None:
        await until_disconnected(request)
        abort(_Aborted("cancelled", "the caller hung up"))

    watcher = asyncio.create_task(abort_on_disconnect())
    try:
        async with asyncio.timeout(None) as scope:
            try:
                yield abort
            finally:
                # The reason if a write timed out. It also makes any later `abort` do nothing.
                reasons.append(_Aborted("cancelled", "the caller stopped reading"))
    except TimeoutError:
        raise reasons[0] from None
    finally:
        watcher.cancel()


async def _release(ticket: AsyncTicket, reply: Reply, state: EndState, error: str | None) -> None:
    """The caller gets its answer even if this fails: the client library goes on trying."""
    try:
        if not (lease := ticket._lease):
            return await ticket.cancel()
        if reply.scanner:
            lease.record_usage(**reply.scanner.usage())
        await lease.release(state, error=error)
    except CoordinatorError as problem:
        log.warning("the end of call %s was not recorded: %s", ticket.id, problem)
