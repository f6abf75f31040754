"""What an operator can change. Each answers with a sentence for the page to show."""

import math
from typing import Annotated

from fastapi import APIRouter, Depends
from pydantic import BaseModel, Field

from coordinator.db.operations import Call
from coordinator.db.payloads import stored_result
from coordinator.errors import AlreadyEnded, UnknownRequest
from coordinator.jsoninput import parse_json
from coordinator.service.auth import InstallationOperator
from coordinator.service.backend import Db, Queries, Reports
from coordinator.service.errors import ApiError
from coordinator.service.monitoring import find_resource, usable_slots


async def _may_act(principal: InstallationOperator) -> None:
    principal.require("admin-operator")


router = APIRouter(prefix="/dashboard/actions", dependencies=[Depends(_may_act)])

Slots = Annotated[int | None, Field(ge=1, lt=2**31)]


class OneRequest(BaseModel):
    id: int = Field(ge=0, lt=2**63)


class Signal(OneRequest):
    name: str
    payload: str = "null"


class OneResource(BaseModel):
    resource: str


class Size(OneResource):
    capacity: Slots = None
    per_host: Slots = None
    confirmed: bool = False


class Hold(BaseModel):
    resource: str | None = None
    budget: str | None = None
    tenant: str | None = None


class Done(BaseModel):
    message: str
    is_warning: bool = False


@router.post("/cancel")
async def cancel(db: Db, body: OneRequest) -> Done:
    match (await db.row("cancel", id=body.id))["status"]:
        case "cancelled":
            return Done(message=f"Cancelled {body.id}.")
        case "running":
            return Done(message=f"Told {body.id} to stop. It keeps its slot until it does.")
    raise ApiError(409, "conflict", f"{body.id} is not waiting or running.")


@router.post("/retry")
async def retry(caller: InstallationOperator, db: Db, body: OneRequest) -> Done:
    await db.value("check_charged", by_token=caller.token_id, job=body.id)
    answer = await db.row("retry", id=body.id)
    match answer["status"]:
        case "queued":
            return Done(message=f"{body.id} is queued again.")
        case "not_ended":
            raise ApiError(409, "conflict", f"{body.id} is already waiting or running.")
        case "not_retryable" if answer["details"]["state"] == "completed":
            raise ApiError(409, "conflict", f"{body.id} has completed, and was not run again.")
    raise ApiError(409, "conflict", f"{body.id} is not a failed, interrupted or cancelled job.")


@router.post("/signal")
async def signal(db: Db, body: Signal) -> Done:
    try:
        payload = stored_result(parse_json(body.payload), "the payload")
        answer = await db.row("signal", id=body.id, name=body.name, payload=payload)
    except (AlreadyEnded, UnknownRequest) as error:
        raise ApiError(409, "conflict", str(error)) from None
    except ValueError as error:
        raise ApiError(400, "validation-error", str(error)) from None
    if answer["status"] == "repeated":
        return Done(message=f"{body.id} already had this signal.")
    return Done(message=f"Sent {body.id} the signal.")


@router.post("/pause")
async def pause(db: Db, body: OneResource) -> Done:
    await db.row("pause", resource=body.resource)
    return Done(message=f"Paused {body.resource}. What is running will finish.")


@router.post("/resume")
async def resume(db: Db, body: OneResource) -> Done:
    await db.row("resume", resource=body.resource)
    return Done(message=f"Resumed {body.resource}.")


@router.post("/resize")
async def resize(db: Db, reports: Reports, body: Size) -> Done:
    sizes = body.model_dump(exclude={"resource", "confirmed"}, exclude_none=True)
    if not sizes:
        raise ApiError(400, "validation-error", "Give a number of slots.")
    before = await find_resource(db, body.resource)  # or a mistaken name would make one
    if body.capacity and before["capacity"] is None and not body.confirmed:
        scope = " in all" if before["per_host"] else ""
        question = f"{body.resource} has no limit{scope}. Cap it at {_slots(body.capacity)}?"
        raise ApiError(409, "unconfirmed", question)
    await db.row("register_resource", name=body.resource, **sizes)
    told = [_slots(body.capacity)] if body.capacity else []
    told += [f"{_slots(body.per_host)} per host"] if body.per_host else []
    return await _resized(reports, body, " and ".join(told))


@router.post("/unlimit")
async def unlimit(db: Db, reports: Reports, body: OneResource) -> Done:
    await find_resource(db, body.resource)
    await db.row("register_resource", name=body.resource, unlimited=True)
    return await _resized(reports, Size(resource=body.resource), "no limit")


async def _resized(db: Queries, asked: Size, size: str) -> Done:
    """Says what else binds: the other settings, and whatever holds the first requests now."""
    resource = await find_resource(db, asked.resource)
    capacity, per_host = resource["capacity"], resource["per_host"]
    hosts = await db.read("hosts", "host", resource=asked.resource) if per_host else []
    on_hosts = sum(map(usable_slots, hosts))
    caveats = []
    if asked.per_host:
        if capacity and capacity < max(on_hosts, per_host):
            caveats.append(f"it still has only {_slots(capacity)} in all")
        own = [host for host in hosts if host["capacity"] not in (0, per_host)]
        caveats += [f"{host['host']} keeps its own {host['capacity']}" for host in own[:3]]
        caveats += [f"so do {len(own) - 3} more"] if own[3:] else []
    elif per_host and not hosts:
        caveats.append(f"each host still has only {_slots(per_host)}")
    elif per_host and on_hosts < (capacity or math.inf):
        caveats.append(f"its hosts still have only {_slots(on_hosts)}")
    if (resource["tenant_limit"] or math.inf) < (asked.per_host or capacity or math.inf):
        caveats.append(f"a tenant still gets only {resource['tenant_limit']}")
    expected = ("order", "host_slots" if asked.per_host else "slots")
    for row in await db.run(Call("queue_head", {"resource": asked.resource, "max_rows": 10})):
        if row["gate"] not in expected:
            caveats.append(f"request {row['id']} still waits: {row['reason']}")
            break
    but = f", but {'; '.join(caveats)}" if caveats else ""
    return Done(message=f"{asked.resource} now has {size}{but}.", is_warning=bool(caveats))


def _slots(count: int) -> str:
    return "1 slot" if count == 1 else f"{count:,} slots"


@router.post("/clear")
async def clear(caller: InstallationOperator, db: Db, body: Hold) -> Done:
    if body.budget and caller.budgeted_id:
        raise ApiError(403, "forbidden", "A token that carries a budget cannot clear a debt.")
    if body.budget:
        await db.row("clear_debt", budget=body.budget, tenant=body.tenant or None)
    else:
        await db.row("clear_hold", resource=body.resource or "", tenant=body.tenant or None)
    return Done(message=f"Cleared {body.budget or body.resource} for {body.tenant or 'everybody'}.")
