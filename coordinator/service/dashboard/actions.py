"""What an operator can change. Each answers with a sentence for the page to show."""

from typing import Annotated

from fastapi import APIRouter, Depends
from pydantic import BaseModel, Field

from coordinator.db.payloads import stored_result
from coordinator.errors import AlreadyEnded, UnknownRequest
from coordinator.jsoninput import parse_json
from coordinator.service.auth import InstallationOperator
from coordinator.service.backend import Db
from coordinator.service.errors import ApiError
from coordinator.service.monitoring import find_resource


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


class Hold(BaseModel):
    resource: str | None = None
    budget: str | None = None
    tenant: str | None = None


class Done(BaseModel):
    message: str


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
    match (await db.row("retry", id=body.id))["status"]:
        case "queued":
            return Done(message=f"{body.id} is queued again.")
        case "not_ended":
            raise ApiError(409, "conflict", f"{body.id} is already waiting or running.")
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
async def resize(db: Db, body: Size) -> Done:
    sizes = body.model_dump(exclude={"resource"}, exclude_none=True)
    if not sizes:
        raise ApiError(400, "validation-error", "Give a number of slots.")
    await find_resource(db, body.resource)  # or a mistaken name would make one
    await db.row("register_resource", name=body.resource, **sizes)
    return Done(message=f"Resized {body.resource}.")


@router.post("/clear")
async def clear(caller: InstallationOperator, db: Db, body: Hold) -> Done:
    if body.budget and caller.budgeted_id:
        raise ApiError(403, "forbidden", "A token that carries a budget cannot clear a debt.")
    if body.budget:
        await db.row("clear_debt", budget=body.budget, tenant=body.tenant or None)
    else:
        await db.row("clear_hold", resource=body.resource or "", tenant=body.tenant or None)
    return Done(message=f"Cleared {body.budget or body.resource} for {body.tenant or 'everybody'}.")
