"""Asking for slots, and holding them."""

import math
from datetime import datetime
from typing import Any, Literal

from fastapi import APIRouter, Request
from pydantic import Field

from coordinator.client.features.locks import LOCKS
from coordinator.db.operations import Row
from coordinator.db.payloads import restore_payload, stored_result
from coordinator.service.errors import ApiError
from coordinator.service.v1.access import call
from coordinator.service.v1.caller import AnyCaller, Caller, ClientCaller
from coordinator.service.v1.common import (
    Admission,
    Amounts,
    Body,
    CallId,
    Changes,
    Id,
    Name,
    Outcome,
    RequestBody,
    RequestId,
    Seconds,
    WaitSeconds,
)

router = APIRouter(prefix="/tickets", tags=["tickets"])
locks = APIRouter(prefix="/locks", tags=["tickets"])

_LEASE_TTL = 30


class TicketBody(RequestBody):
    resource: Name
    host: Name | None = Field(None, description="Needed by a resource with slots per host.")
    time_limit: Seconds | None = Field(None, description="How long it may hold its slots.")
    idempotency_key: Name | None = None


class LockBody(Body):
    name: Name
    tenant: Name | None = Field(None, description="Each tenant has its own locks.")
    lease_ttl: Seconds | None = None
    queue_timeout: Seconds | None = None
    metadata: dict[str, Any] | None = None


class Fence(Body):
    token: Id


class ReleaseBody(Fence):
    state: Literal["completed", "failed", "cancelled", "interrupted", "suspended"] = "completed"
    error: str | None = None
    result: Any = None
    usage: Amounts | None = None


class Renewal(Outcome):
    status: Literal["renewed", "lease_lost"]
    expires_at: datetime | None
    cancel_requested: bool = Field(
        description="Stop, then release. `details.stop` may say why: `preempted` or `timeout`."
    )


class Release(Outcome):
    status: Literal["released", "busy", "lease_lost"] = Field(
        description="`busy`: a fenced transaction is open, so try again."
    )


@router.post("", response_model=Admission)
async def acquire(
    caller: AnyCaller,
    body: TicketBody,
    call_id: CallId,
    request: Request,
    wait_seconds: WaitSeconds = 0,
) -> Row:
    """Ask for slots. If the answer is `queued`, poll the ticket before it expires.

    The lease time is 30 s unless the body or the resource sets one. If the caller hangs up while it
    waits, and gave no key, the ticket is withdrawn.
    """
    options = body.all_options("resource", "idempotency_key")
    if wait_seconds:
        options["brief"] = True  # if it is queued, the answer comes from a later look
    ticket = await call(
        caller,
        "acquire",
        resource=body.resource,
        idempotency_key=body.idempotency_key,
        owner="tickets",
        options={"default_lease_ttl": _LEASE_TTL} | options,
        call_id=call_id,
    )
    if ticket["status"] != "queued" or not wait_seconds:
        return ticket
    ticket, client_left = await _await_grant(caller, request, ticket["id"], wait_seconds)
    if client_left and not (body.idempotency_key or "idempotency-key" in request.headers):
        await _withdraw(caller, ticket["id"])  # nobody will ever learn its id
    return ticket


@locks.post("", response_model=Admission)
async def lock(
    caller: AnyCaller,
    body: LockBody,
    call_id: CallId,
    request: Request,
    wait_seconds: WaitSeconds = 0,
) -> Row:
    """Ask for the lock of a name. The answer is a ticket to poll, renew and release."""
    ticket = TicketBody(resource=LOCKS, serial_key=body.name, **body.model_dump(exclude={"name"}))
    return await acquire(caller, ticket, call_id, request, wait_seconds)


@router.get("/{id}", response_model=Admission)
async def ticket_status(
    caller: AnyCaller, id: RequestId, request: Request, wait_seconds: WaitSeconds = 0
) -> Row:
    """Where a ticket stands. Asking keeps it in the queue."""
    return (await _await_grant(caller, request, id, wait_seconds))[0]


@router.post("/{id}/renew", response_model=Renewal)
async def renew(caller: AnyCaller, id: RequestId, body: Fence) -> Row:
    """Extend a lease. Do so about three times in each `lease_ttl`."""
    return await call(caller, "renew", id=id, token=body.token)


@router.post("/{id}/release", response_model=Release)
async def release(caller: AnyCaller, id: RequestId, body: ReleaseBody) -> Row:
    """Give the slots back. Safe to repeat."""
    fields = body.model_dump() | {"result": stored_result(body.result)}
    return await call(caller, "release", id=id, **fields)


@router.post("/{id}/cancel", response_model=Outcome)
async def cancel_ticket(caller: AnyCaller, id: RequestId) -> Row:
    """`cancelled`; `running`, if it holds slots and has been asked to stop; or `not_found`."""
    return await call(caller, "cancel", id=id)


@router.post("/{id}/update", response_model=Outcome)
async def update_ticket(caller: ClientCaller, id: RequestId, body: Changes) -> Row:
    """Change a ticket that waits: `updated`, `running`, `ended` or `not_found`."""
    return await call(caller, "update", id=id, changes=body.model_dump())


def admission_or_404(admission: Row) -> Row:
    if admission["status"] == "unknown":
        raise ApiError(404, "unknown-request", f"unknown request {admission['id']}")
    restore_payload(admission["details"], "result")
    return admission


async def _await_grant(
    caller: Caller, request: Request, id: int, seconds: float
) -> tuple[Row, bool]:
    def concerns_it(message: Row) -> bool:
        ended = message.get("ended") or [id]
        return bool(message.get("granted", id) == id and id in ended and "cancel" not in message)

    long_polls, topic = caller.db.long_polls, caller.owner("tickets")
    with long_polls.waiting(request, topic, seconds=seconds, wanted=concerns_it) as waiter:
        while True:
            ticket = admission_or_404(await call(caller, "admission_status", id=id))
            if ticket["status"] != "queued":
                break
            details = ticket["details"]
            soon = min(details.get("lease_ttl", math.inf) / 4, details.get("wake_in", math.inf))
            if not await waiter.wait(soon):
                break
        return ticket, waiter.client_left


async def _withdraw(caller: Caller, id: int) -> None:
    outcome = await call(caller, "cancel", id=id)
    if outcome["status"] == "running":
        await call(caller, "release", id=id, token=outcome["details"]["token"], state="cancelled")
