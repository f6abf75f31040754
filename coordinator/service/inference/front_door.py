"""Takes calls under /inference, and sees each from its ticket to its release.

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
from coordinator.service.bodies import MIB, read_body
from coordinator.service.errors import ApiError
from coordinator.service.inference import dialects
from coordinator.service.inference.relay import NeverDelivered, Relay, Reply, upstream_session
from coordinator.service.inference.request import ModelCall

log = logging.getLogger("coordinator")

PREFIX = "/inference"
BODY_LIMIT = 32 * MIB
_READ_FROM_ANYONE = 64 * 1024
_KINDS = frozenset({"client", "operator"})
_LEASE_TTL = 30
_PATIENCE = 5.0


class _Stopped(Exception):
    def __init__(self, state: EndState, why: str, answer: ApiError | None = None) -> None:
        super().__init__(why)
        self.state = state
        self.answer = answer


class InferenceGateway:
    def __init__(self, app: ASGIApp, backend: Backend, dsn: str | None, schema: str | None) -> None:
        self._app = app
        self._backend = backend
        # Connects at the first call. It renews all leases and waits for all tickets at once.
        self._coordinator = AsyncCoordinator(
            dsn, schema=schema, reconnect_timeout=_PATIENCE, max_connections=4
        )

    @functools.cached_property
    def _session(self) -> aiohttp.ClientSession:
        return upstream_session()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, functools.partial(self._close_first, send))
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        if scope["type"] == "http" and path.startswith(f"{PREFIX}/"):
            return await self._answer(Request(scope, receive), path.removeprefix(PREFIX), send)
        return await self._app(scope, receive, send)

    async def _close_first(self, send: Send, message: Message) -> None:
        if message["type"] == "lifespan.shutdown.complete":
            if "_session" in vars(self):
                await self._session.close()
            await self._coordinator.close()
        await send(message)

    async def _answer(self, request: Request, route: str, send: Send) -> None:
        reply = Reply(route, send)
        scheme, _, secret = request.headers.get("authorization", "").partition(" ")
        secret = secret.strip() if scheme.lower() == "bearer" else ""
        try:
            if request.method == "POST" and route in dialects.INFERENCE_ROUTES:
                await self._serve(request, await self._read(request, route, secret), secret, reply)
            elif request.method == "GET" and route in dialects.LISTING_ROUTES:
                await authenticate(self._backend, secret, _KINDS)
                listing = dialects.listing(route, await self._backend.read("models"))
                await listing(request.scope, request.receive, send)
            else:
                asked = f"{request.method} {PREFIX}{route}"[:200]
                hint = f"the base URL ends in {PREFIX}/v1, or for Ollama's clients in {PREFIX}"
                raise ApiError(404, "unknown_route", f"{asked} is no inference route; {hint}")
        except (ClientDisconnect, TimeoutError):  # the caller has gone, or does not read
            pass
        except _Stopped as stopped:
            if stopped.answer:
                await reply.fail(stopped.answer)
        except (ApiError, CoordinatorError) as error:
            await reply.fail(dialects.refusal_for(error))

    async def _read(self, request: Request, route: str, secret: str) -> ModelCall:
        """A small body is read at once: asking for its ticket checks the token too."""
        length = request.headers.get("content-length")
        if length is None or int(length) > _READ_FROM_ANYONE:
            await authenticate(self._backend, secret, _KINDS)
        try:
            return ModelCall.read(route, await read_body(request, BODY_LIMIT))
        except ApiError as error:
            error.message = (
                error.message or f"the body is over the limit of {BODY_LIMIT // MIB} MiB"
            )
            raise
        except CoordinatorError:
            await authenticate(self._backend, secret, _KINDS)
            raise

    async def _serve(self, request: Request, call: ModelCall, secret: str, reply: Reply) -> None:
        try:
            await self._attempt(request, call, secret, reply)
        except NeverDelivered:
            await self._attempt(request, call, secret, reply)

    async def _attempt(self, request: Request, call: ModelCall, secret: str, reply: Reply) -> None:
        ticket = await self._ask(call, secret, request.headers.get("x-priority"))
        reply.request_id = ticket.id
        relay: Relay | None = None
        ending: tuple[EndState, str | None] = "interrupted", "the gateway stopped"
        try:
            try:
                async with _while_wanted(request) as stop:
                    lease = await self._wait(ticket, stop)
                    lease.on_lost(lambda: stop(_lost()))
                    lease.on_cancel(lambda: stop(_cancelled()))
                    relay = Relay(self._coordinator, lease, call, reply)
                    await relay.run(self._session, request.headers)
            except _Stopped as stopped:
                # Clients hang up as soon as they have read a stream's last event.
                if not (relay and relay.is_answered):
                    ending = stopped.state, str(stopped)
                    raise
            ending = ("failed", relay.failure) if relay.failure else ("completed", None)
        except ApiError as error:
            ending = "failed", str(error)
            raise
        finally:
            await _end(ticket, reply, *ending)
        assert reply.meter
        await reply.write(reply.meter.rest, last=True)

    async def _wait(self, ticket: AsyncTicket, stop: Callable[[_Stopped], None]) -> AsyncLease:
        """A server that is stopping sends its waiting callers to another."""

        async def until_stopping() -> None:
            with self._backend.hints.waiting(None, "inference", seconds=math.inf) as waiter:
                while await waiter.again():
                    pass
            why = "the gateway is stopping"
            stop(_Stopped("cancelled", why, ApiError(503, "stopping", why)))

        watcher = asyncio.create_task(until_stopping()) if ticket._waiter.answer is None else None
        try:
            lease = await ticket.wait()
        finally:
            if watcher:
                watcher.cancel()
        assert lease
        return lease

    async def _ask(self, call: ModelCall, secret: str, priority: str | None) -> AsyncTicket:
        options = {
            "default_lease_ttl": _LEASE_TTL,
            "brief": True,
            "keep_alive": call.keep_alive,
            "metadata": {"route": call.route},
        }
        arguments = {
            "hash": hash_of(secret),
            "model": call.model,
            "api": dialects.dialect_of(call.route),
            "priority": priority,
            "options": options_json(options),
        }
        core = self._coordinator._core
        try:
            return await core.adrive(
                tickets.submit(core, AsyncTicket, "inference", "acquire_inference", arguments)
            )
        except NotAuthorized:
            await authenticate(self._backend, secret, _KINDS)  # it says what is wrong, if anything
            raise


def _lost() -> _Stopped:
    why = "the gateway lost the call's lease"
    return _Stopped("interrupted", why, ApiError(503, "lease_lost", why))


def _cancelled() -> _Stopped:
    why = "the call was cancelled"
    return _Stopped("cancelled", why, ApiError(409, "cancelled", why))


@contextlib.asynccontextmanager
async def _while_wanted(request: Request) -> AsyncIterator[Callable[[_Stopped], None]]:
    """Breaks off its block when the caller hangs up or stops reading, or when it is told to."""
    reasons: list[_Stopped] = []

    def stop(reason: _Stopped) -> None:
        if not reasons:
            reasons.append(reason)
            scope.reschedule(0)

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        stop(_Stopped("cancelled", "the caller hung up"))

    watcher = asyncio.create_task(watch())
    try:
        async with asyncio.timeout(None) as scope:
            try:
                yield stop
            finally:
                reasons.append(_Stopped("cancelled", "the caller stopped reading"))
    except TimeoutError:
        raise reasons[0] from None
    finally:
        watcher.cancel()


async def _end(ticket: AsyncTicket, reply: Reply, state: EndState, error: str | None) -> None:
    """The caller gets its answer even if this fails: the client library goes on trying."""
    try:
        if not (lease := ticket._lease):
            return await ticket.cancel()
        if reply.meter:
            lease.record_usage(**reply.meter.usage())
        await lease.release(state, error=error)
    except CoordinatorError as problem:
        log.warning("the end of call %s was not recorded: %s", ticket.id, problem)
