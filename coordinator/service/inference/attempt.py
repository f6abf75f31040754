"""A call's attempt on one model, from its ticket to its release, however it ends."""

import asyncio
import logging
import math
from typing import Any

from starlette.datastructures import Headers

from coordinator import AsyncLease, AsyncTicket, BudgetExhausted, CoordinatorError, NotAuthorized
from coordinator.client import tickets
from coordinator.client.leases import EndState
from coordinator.client.options import options_json
from coordinator.service.auth import hash_of
from coordinator.service.errors import ApiError
from coordinator.service.inference.apis import api_of
from coordinator.service.inference.meter import Meter
from coordinator.service.inference.model_call import ModelCall
from coordinator.service.inference.relay import Relay
from coordinator.service.inference.reply import Reply
from coordinator.service.inference.shared import Shared

log = logging.getLogger("coordinator")

_LEASE_TTL = 30
# How long an answer is read after its caller has gone: runtimes send their counts last.
_READ_ON, _READ_ON_FOR_COUNTS = 0.3, 2.0


class Aborted(Exception):
    """A call was broken off. With a status and a code, its caller is still there to be told."""

    def __init__(self, state: EndState, why: str, status: int = 0, code: str = "") -> None:
        super().__init__(why)
        self.state = state
        self.error = ApiError(status, code, why) if status else None


class Attempt:
    def __init__(
        self, shared: Shared, call: ModelCall, secret: str, headers: Headers, reply: Reply
    ) -> None:
        self._shared, self._call, self._headers, self._reply = shared, call, headers, reply
        self._secret, self._caller = secret, hash_of(secret)
        self._relay: Relay | None = None
        self._scope: asyncio.Timeout | None = None
        self._aborted: Aborted | None = None
        self._hung_up: Aborted | None = None
        """Set if the caller left before the end of the answer."""

    async def run(self, model: str, **options: Any) -> None:
        """Raises Aborted, or the error of the admission or of the runtime."""
        try:
            await self._run(model, options, with_margin=True)
        except BudgetExhausted:  # our margin alone is no reason to refuse a call
            await self._run(model, options, with_margin=False)

    async def _run(self, model: str, options: dict[str, Any], *, with_margin: bool) -> None:
        reply = self._reply
        reply.request_id = reply.model = None
        if reply.gone:
            raise Aborted("cancelled", reply.gone)
        meter = Meter(self._shared.calibration, self._call, model, self._caller)
        charge = meter.admission_options(with_margin=with_margin)
        charge = {"control": True} if self._call.verb else charge
        ticket = await self._get_ticket(model, options | charge)
        reply.request_id = ticket.id
        ending: tuple[EndState, str | None] = "interrupted", "the gateway stopped"
        try:
            await self._use(ticket, meter)
            failure = self._relay and self._relay.failure
            ending = ("failed", failure) if failure else ("completed", None)
        except Aborted as aborted:
            ending = aborted.state, str(aborted)
            raise
        except ApiError as error:
            ending = "failed", str(error)
            raise
        finally:
            await self._release(ticket, meter, *ending)
        if self._relay:
            await reply.write(self._relay.rest, last=True)

    async def _use(self, ticket: AsyncTicket, meter: Meter) -> None:
        lost = Aborted("interrupted", "the gateway lost the call's lease", 503, "lease_lost")
        cancelled = Aborted("cancelled", "the call was cancelled", 409, "cancelled")
        try:
            async with asyncio.timeout(None) as self._scope:
                self._reply.on_gone = self._on_gone
                lease = await self._get_lease(ticket)
                assert lease.placement
                self._reply.model = lease.placement.model
                if self._call.verb:
                    return
                lease.on_lost(lambda: self._abort(lost))
                lease.on_cancel(lambda: self._abort(cancelled))
                self._relay = Relay(self._shared, lease, self._call, meter, self._reply)
                await self._relay.run(self._headers)
        except TimeoutError:
            assert self._aborted
            if not (self._relay and self._relay.is_answered):
                raise self._aborted from None
        except ApiError as error:
            raise self._aborted or error from None  # so that a cancelled call does not fall back
        finally:
            self._scope = self._reply.on_gone = None
        if self._hung_up:
            raise self._hung_up

    def _abort(self, reason: Aborted) -> None:
        if self._scope and not self._aborted:
            self._aborted = reason
            self._scope.reschedule(0)

    def _on_gone(self) -> None:
        reason, relay = Aborted("cancelled", self._reply.gone or ""), self._relay
        if not relay:
            return self._abort(reason)
        # Clients hang up as soon as they have read a stream's last event.
        self._hung_up = None if relay.is_answered else reason
        streams = relay.scanner.streaming if relay.scanner else self._call.streams
        if relay.placement.kind == "remote" and not streams:
            return None  # the provider bills it anyway, so its counts are worth the wait

        def stop_unless_counts_are_due() -> None:
            if relay.scanner and relay.scanner.awaits_counts and not relay.is_answered:
                loop.call_later(_READ_ON_FOR_COUNTS - _READ_ON, self._abort, reason)
            else:
                self._abort(reason)

        loop = asyncio.get_running_loop()
        loop.call_later(_READ_ON, stop_unless_counts_are_due)
        return None

    async def _get_ticket(self, model: str, options: dict[str, Any]) -> AsyncTicket:
        usual = {
            "default_lease_ttl": _LEASE_TTL,
            "brief": True,
            "keep_alive": self._call.keep_alive,
            "metadata": {"route": self._call.route},
        }
        arguments = {
            "hash": self._caller,
            "model": model,
            "api": api_of(self._call.route),
            "priority": self._headers.get("x-priority"),
            "options": options_json(usual | options),
        }
        core = self._shared.coordinator._core
        try:
            return await core.adrive(
                tickets.submit(core, AsyncTicket, "inference", "acquire_inference", arguments)
            )
        except NotAuthorized:
            await self._shared.authenticate(self._secret)  # it says what is wrong, if anything
            raise

    async def _get_lease(self, ticket: AsyncTicket) -> AsyncLease:
        """If this server begins to shut down, the caller gets a 503 and can try another."""

        async def abort_on_shutdown() -> None:
            long_polls = self._shared.backend.long_polls
            with long_polls.waiting(None, "inference", seconds=math.inf) as waiter:
                while await waiter.wait():
                    pass
            self._abort(Aborted("cancelled", "the gateway is stopping", 503, "stopping"))

        if self._reply.gone:
            raise Aborted("cancelled", self._reply.gone)
        queued = ticket._waiter.answer is None
        watcher = asyncio.create_task(abort_on_shutdown()) if queued else None
        try:
            lease = await ticket.wait()
        finally:
            if watcher:
                watcher.cancel()
        assert lease
        return lease

    async def _release(
        self, ticket: AsyncTicket, meter: Meter, state: EndState, error: str | None
    ) -> None:
        """The caller gets its answer even if this fails: the client library goes on trying."""
        try:
            if not (lease := ticket._lease):
                return await ticket.cancel()
            try:
                if relay := self._relay:
                    stopped = state in ("cancelled", "interrupted")
                    usage = meter.usage(relay.scanner, relay.placement.kind, stopped=stopped)
                    lease.record_usage(**usage)
                    await relay.finish()
            finally:
                await lease.release(state, error=error)
        except CoordinatorError as problem:
            log.warning("the end of call %s was not recorded: %s", ticket.id, problem)
