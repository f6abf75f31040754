"""Asking for slots: the ticket, its wait, and its withdrawal."""

import functools
import math
import os
import time
import weakref
from collections.abc import Coroutine, Generator
from typing import Any, ClassVar, Generic, Self, TypeVar, Unpack
from uuid import uuid4

from coordinator.client import jobs
from coordinator.client.core import Core
from coordinator.client.failures import ticket_error
from coordinator.client.leases import AsyncLease, BaseLease, Lease, LeaseState
from coordinator.client.options import (
    Changes,
    Duration,
    TicketOptions,
    as_name,
    deadline_after,
    options_json,
    time_left,
)
from coordinator.client.plans import Plan, one, sleep
from coordinator.client.polling import Waiter
from coordinator.client.renewal import stop_reason_in
from coordinator.db.operations import Call, Row
from coordinator.db.waiting import Wait
from coordinator.errors import (
    ClientClosed,
    CoordinatorError,
    DatabaseUnavailable,
    QueueTimeout,
    RequestCancelled,
    RequestEnded,
    ResourceLocked,
    TicketLapsed,
)
from coordinator.records import Admission, CallOutcome

L = TypeVar("L", bound=BaseLease)
TicketT = TypeVar("TicketT", bound="BaseTicket[Any]")


class BaseTicket(Generic[L]):
    id: int
    resource: str
    position: int | None
    """Its place in the queue when last asked, from 1. None once it has left the queue."""

    _lease_type: ClassVar[type[Any]]

    def __init__(
        self, core: Core, resource: str, row: Row, asked_at: float, attached: bool, keyed: bool
    ) -> None:
        details = row["details"] or {}
        self.id, self.resource, self.position = row["id"], resource, row["position"]
        self._core = core
        self._pid = os.getpid()
        self._poller = core.client_state.ticket_poller
        self._lease: L | None = None
        self._withdrawn = False
        ours = details.get("owner", core.client_state.owner) == core.client_state.owner
        self._waiter = Waiter(
            self.id, details.get("lease_ttl", core.lease_ttl), asked_at, ours=ours, keyed=keyed
        )
        # A key may have found a lease that was granted at any time.
        self._waiter.since_is_valid = not keyed or row["status"] == "queued"
        self._waiter.update(row, asked_at)
        if self._waiter.answer is None or (keyed and row["status"] == "admitted"):
            self._poller.add(self._waiter, details.get("wake_in"), attached=attached)
        self._finalizer: Any = None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} for {self.resource!r}>"

    def _withdraw_when_collected(self) -> None:
        self._finalizer = weakref.finalize(
            self, _on_collected, self._core, self._waiter, self._poller.remove, self._pid
        )

    def _stop_polling(self) -> None:
        self._poller.remove(self._waiter)
        self.position = None
        if self._finalizer:
            self._finalizer.detach()

    def _status(self) -> Plan[Admission]:
        asked_at = time.monotonic()
        row = yield from one(Call("admission_status", {"id": self.id}, group=self.resource))
        self._waiter.update(row, asked_at)
        self.position = row["position"]
        return Admission(row)

    def _poll(self) -> Plan[L | None]:
        if self._waiter.answer is None and not self._withdrawn:
            yield from self._status()
        return (yield from self._take_lease())

    def _wait(self, deadline: float) -> Plan[L | None]:
        if not self._waiter.flag.is_set:
            yield Wait(self._waiter.flag, time_left(deadline))
        return (yield from self._take_lease())

    def _take_lease(self) -> Plan[L | None]:
        """Turn a grant into a lease. Gives None while the ticket waits, and raises if it ended."""
        if self._lease:
            return self._lease
        if self._withdrawn:
            raise RequestCancelled(f"ticket {self.id} was cancelled", id=self.id, state="cancelled")
        if self._poller.closed:
            raise ClientClosed(f"the client was closed while ticket {self.id} waited")
        answer = self._waiter.answer
        if answer is None:
            return None
        if answer["status"] != "admitted":
            self._stop_polling()
            raise ticket_error(answer)

        details = answer["details"]
        ttl = details.get("lease_ttl", self._waiter.ttl)
        held = LeaseState(self.id, answer["token"], ttl, self._waiter.since)
        held.stop_at = self._waiter.answered_at + details.get("time_limit", math.inf)
        is_old = time.monotonic() > self._waiter.since + ttl / 2 or not self._waiter.since_is_valid
        if is_old or details.get("cancel_requested"):
            yield from self._confirm(held)
        if held.stop_reason:
            held.on_stop()
        self._lease = lease = self._lease_type(self._core, self.resource, held, details)
        self._stop_polling()
        return lease  # type: ignore[no-any-return]

    def _confirm(self, held: LeaseState) -> Plan[None]:
        """The grant is too old to be trusted, so renew it before anyone uses it."""
        while True:
            asked_at = time.monotonic()
            renewal = yield from one(Call("renew", {"id": self.id, "token": held.token}))
            if renewal["status"] != "renewed":
                self._stop_polling()
                raise TicketLapsed(
                    f"the grant for ticket {self.id} expired before it was taken up",
                    id=self.id,
                    state="interrupted",
                    cause="lease_expired",
                )
            held.extend(asked_at, renewal)
            held.stop_reason = stop_reason_in(renewal)
            if not held.lost:
                return

    def _cancel(self) -> Plan[None]:
        if self._lease or self._withdrawn or self._pid != os.getpid():
            return
        self._withdrawn = True
        self._stop_polling()
        self._waiter.flag.set()
        answer = self._waiter.answer
        if (
            _is_last_user(self._core, self._waiter)
            and not self._poller.closed
            and not (answer and answer["status"] != "admitted")
        ):
            yield from _now_or_later(self._core, functools.partial(withdraw, self.id))

    def _exit(self, error: BaseException | None) -> Plan[None]:
        yield from (self._lease._exit(error) if self._lease else self._cancel())


class Ticket(BaseTicket[Lease]):
    """A place in a queue, kept in the background for as long as this object lives.

    Leaving a `with` block withdraws it, or releases the lease that it became.
    """

    _lease_type = Lease

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._core.drive(self._exit(error))

    def poll(self) -> Lease | None:
        """The lease, or None while the ticket waits. Raises RequestEnded if it has ended."""
        return self._core.drive(self._poll())

    def wait(self, timeout: Duration | None = None) -> Lease | None:
        """Like `poll`, but waits. After a timeout the ticket keeps its place."""
        return self._core.drive(self._wait(deadline_after(timeout)))

    def status(self) -> Admission:
        """Where the ticket stands, with its position and why it waits."""
        return self._core.drive(self._status())

    def update(self, **changes: Unpack[Changes]) -> CallOutcome:
        """Change the ticket's priority or time limit, if it still waits."""
        return self._core.drive(jobs.update(self._core, self.id, **changes))

    def cancel(self) -> None:
        """Leave the queue, and give back a grant that has not been taken up."""
        self._core.drive(self._cancel())


class AsyncTicket(BaseTicket[AsyncLease]):
    """A `Ticket` for async callers."""

    _lease_type = AsyncLease

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._core.adrive(self._exit(error))

    async def poll(self) -> AsyncLease | None:
        """The lease, or None while the ticket waits. Raises RequestEnded if it has ended."""
        return await self._core.adrive(self._poll())

    async def wait(self, timeout: Duration | None = None) -> AsyncLease | None:
        """Like `poll`, but waits. After a timeout the ticket keeps its place."""
        return await self._core.adrive(self._wait(deadline_after(timeout)))

    async def status(self) -> Admission:
        """Where the ticket stands, with its position and why it waits."""
        return await self._core.adrive(self._status())

    async def update(self, **changes: Unpack[Changes]) -> CallOutcome:
        """Change the ticket's priority or time limit, if it still waits."""
        return await self._core.adrive(jobs.update(self._core, self.id, **changes))

    async def cancel(self) -> None:
        """Leave the queue, and give back a grant that has not been taken up."""
        await self._core.adrive(self._cancel())


A = TypeVar("A", AsyncLease, AsyncTicket)


class AwaitableContext(Coroutine[Any, Any, A]):
    """A coroutine whose result can also be entered directly, with `async with`."""

    def __init__(self, coroutine: Coroutine[Any, Any, A]) -> None:
        self._coroutine: Coroutine[Any, Any, A] = coroutine

    def __await__(self) -> Generator[Any, None, A]:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    async def __aenter__(self) -> A:
        self._entered: A = await self._coroutine
        return self._entered

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._entered.__aexit__(kind, error, traceback)


def request(
    core: Core, kind: type[TicketT], resource: str, options: TicketOptions
) -> Plan[TicketT]:
    ticket = yield from _ask(core, kind, resource, options, math.inf)
    ticket._withdraw_when_collected()
    return ticket


def acquire(
    core: Core,
    kind: type[BaseTicket[L]],
    resource: str,
    timeout: Duration | None,
    options: TicketOptions,
) -> Plan[L]:
    started, deadline = time.monotonic(), deadline_after(timeout)
    while True:
        try:
            ticket = yield from _ask(core, kind, resource, options, deadline, brief=True)
        except ResourceLocked:
            if time.monotonic() >= deadline:
                raise
            continue
        try:
            if lease := (yield from ticket._wait(deadline)):
                return lease
        except TicketLapsed:
            # We were frozen or cut off, and still want the slot. A key would find the same end.
            if options.get("idempotency_key") is not None:
                raise
            if time.monotonic() < deadline:
                continue
        except (GeneratorExit, RequestEnded):
            ticket._stop_polling()
            raise
        except BaseException:
            yield from ticket._cancel()
            raise
        else:
            yield from ticket._cancel()
        waited = time.monotonic() - started
        raise QueueTimeout(f"no slot of {resource!r} came in {waited:.3g} s", waited=waited)


def _ask(
    core: Core,
    kind: type[TicketT],
    resource: str,
    options: TicketOptions,
    deadline: float,
    brief: bool | None = None,
) -> Plan[TicketT]:
    """`brief` spares the database the ticket's position, where nobody will see the ticket."""
    rest: dict[str, Any] = {**options, "default_lease_ttl": core.lease_ttl, "brief": brief}
    key = rest.pop("idempotency_key", None)
    arguments = {
        "resource": as_name("resource", resource),
        "idempotency_key": key,
        "host": rest.pop("host", None) or core.host,
        "options": options_json(rest),
    }
    return (yield from submit(core, kind, resource, "acquire", arguments, deadline))


def submit(
    core: Core,
    kind: type[TicketT],
    resource: str,
    function: str,
    arguments: dict[str, Any],
    deadline: float = math.inf,
) -> Plan[TicketT]:
    """Ask for a ticket through `acquire`, or a SQL function that answers as it does."""
    client = core.client_state
    attached, asked_at = client.listener.attached, time.monotonic()
    caller = {"owner": client.owner, "host": core.host, "attached": attached, "call_id": uuid4()}
    call = Call(function, caller | arguments, retry_for=time_left(deadline), group=resource)
    keyed = arguments.get("idempotency_key") is not None
    try:
        [row] = yield call
        client.start_listening()  # slow the first time, so Ctrl-C often comes here
        return kind(core, resource, row, asked_at, attached, keyed)
    except GeneratorExit:
        raise
    except BaseException as error:
        # With a key, the caller's next try finds the ticket, and must not find it withdrawn.
        if call.sent and isinstance(error, DatabaseUnavailable) and not keyed:
            core.run_later(_withdraw_unanswered(call))
        elif call.sent and not isinstance(error, CoordinatorError):
            yield from _now_or_later(core, functools.partial(_withdraw_unanswered, call))
        raise


def withdraw(id: int, retry_for: float | None = None) -> Plan[None]:
    """Cancel a ticket. If its grant won the race, give the slots back."""
    while True:
        try:
            outcome = yield from one(Call("cancel", {"id": id}, retry_for=retry_for))
            if outcome["status"] == "running":
                lease = {"id": id, "token": outcome["details"]["token"], "state": "cancelled"}
                yield Call("release", lease, retry_for=retry_for)
        except ResourceLocked:
            if retry_for is not None:
                raise
            yield sleep(0.1)
        else:
            return


def _withdraw_unanswered(call: Call, retry_for: float | None = None) -> Plan[None]:
    """The call may have made a ticket. Repeating it, with its `call_id`, tells which."""
    row = yield from one(Call(call.function, call.arguments, retry_for=retry_for))
    owner = call.arguments["owner"]
    if row["status"] in ("queued", "admitted") and row["details"].get("owner", owner) == owner:
        yield from withdraw(row["id"], retry_for)


def _now_or_later(core: Core, clean_up: "functools.partial[Plan[None]]") -> Plan[None]:
    """Clean up before the caller goes on, unless the database or the caller will not wait."""
    try:
        yield from clean_up(retry_for=0)
    except GeneratorExit:
        raise
    except BaseException as error:
        core.run_later(clean_up())
        if not isinstance(error, CoordinatorError):
            raise


def _is_last_user(core: Core, waiter: Waiter) -> bool:
    """One key can give many tickets the same request, which none may take from the others."""
    shared = waiter.keyed and (
        waiter.id in core.client_state.ticket_poller or core.renewer.holds(waiter.id)
    )
    return waiter.ours and not shared


def _on_collected(core: Core, waiter: Waiter, remove: Any, pid: int) -> None:
    remove(waiter)
    if pid == os.getpid() and core.client_state.started and _is_last_user(core, waiter):
        core.run_later(withdraw(waiter.id))
