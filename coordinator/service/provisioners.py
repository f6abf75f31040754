"""A provisioner's routes: its demand poll, and the record of its machines."""

import asyncio
import contextlib
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Request

from coordinator.db.operations import Call
from coordinator.db.transport import Message
from coordinator.errors import CoordinatorError
from coordinator.runners import dto
from coordinator.service.auth import Allow, Principal
from coordinator.service.backend import Backend, Db
from coordinator.service.protocol import (
    DEMAND,
    LONGEST_WAIT,
    PathId,
    ProtocolRoute,
    accepted,
    as_json,
)

router = APIRouter(prefix="/provisioners", tags=["provisioners"], route_class=ProtocolRoute)

Provisioner = Annotated[Principal, Depends(Allow("provisioner"))]

_ALARM_BACKSTOP = 5.0
_ALARM_REST = 0.1


class Interest:
    """Which hints about demand could change a waiter's answer."""

    def __init__(self, caller: Principal, label_sets: list[list[str]] | None) -> None:
        self.label_sets = label_sets
        self.held_back = True  # until the database says otherwise
        self._caller = caller

    def __call__(self, hint: Message) -> bool:
        if "provisioner" in hint:
            return bool(hint["provisioner"] == str(self._caller.token_id))
        if "room" in hint:
            return self.held_back
        if "workspace" in hint and self._caller.workspace not in (None, hint["workspace"]):
            return False
        needed = set(hint.get("labels") or ())
        return self.label_sets is None or any(map(needed.issubset, self.label_sets))


@router.get("/me", response_model=dto.ProvisionerIdentityResponse)
async def identify_provisioner(caller: Provisioner) -> Any:
    identity = {"id": str(caller.token_id), "scope": "installation"}
    if caller.workspace_id:
        identity |= {"scope": "workspace", "workspace_id": str(caller.workspace_id)}
    return identity


@router.post("/demand/poll", response_model=dto.PollDemandResponse)
async def poll_demand(
    caller: Provisioner, body: dto.PollDemandBody, request: Request, db: Db
) -> Any:
    """Reserve runners for the jobs that could start. Waits until there is something to do."""
    arguments = {
        "provisioner": caller.token_id,
        "templates": as_json("templates", body.templates),
        "max_reservations": body.max_reservations,
        "reservation_ttl_seconds": body.reservation_ttl_seconds,
    }
    seconds = LONGEST_WAIT if body.wait_seconds is None else min(body.wait_seconds, LONGEST_WAIT)
    interest = Interest(caller, [list(map(str.lower, each.labels)) for each in body.templates])
    with db.hints.waiting(request, DEMAND, seconds=seconds, wanted=interest) as waiter:
        answer = accepted(await db.value("poll_demand", **arguments))
        while not answer["ready"]:
            interest.held_back = answer["held_back"]
            if not await waiter.again(answer.get("wake_in")):
                break
            interest.held_back = True
            async with db.second_looks:
                answer = accepted(await db.value("poll_demand", **arguments))
        if waiter.client_left and answer["reservations"]:
            ids = [each["reservation_id"] for each in answer["reservations"]]
            await db.run(
                Call("withdraw_reservations", {"provisioner": caller.token_id, "ids": ids})
            )
    return answer


@router.post("/runner-instances/batch", response_model=dto.CreateRunnerInstancesResponse)
async def create_instances(caller: Provisioner, body: dto.CreateRunnerInstancesBody, db: Db) -> Any:
    """Record machines that are about to start, and get their bootstrap tokens."""
    arguments = {
        "provisioner": caller.token_id,
        "instances": as_json("runner_instances", body.runner_instances),
        "provider_kind": body.provider_kind,
    }
    [row] = await db.run(Call("create_instances", arguments, repeatable=False))
    return accepted(row["create_instances"])


@router.post(
    "/runner-instances/{runner_instance_id}/provider-runner", response_model=dto.AttachResponse
)
async def attach_instance(
    caller: Provisioner,
    runner_instance_id: PathId,
    body: dto.AttachRunnerControlProviderIdBody,
    db: Db,
) -> Any:
    """Give an instance the provisioner's own name for it."""
    return await db.value(
        "attach_instance",
        instance=runner_instance_id,
        provider_runner_id=body.provider_runner_id,
        provisioner=caller.token_id,
    )


@router.post("/runner-instances/assignments", response_model=dto.AssignRunnerInstancesResponse)
async def assign_instances(caller: Provisioner, body: dto.AssignRunnerInstancesBody, db: Db) -> Any:
    """Assign enrolled instances to a reservation: all, or none."""
    accepted(
        await db.value(
            "assign_instances",
            provisioner=caller.token_id,
            reservation=body.reservation_id,
            instances=body.runner_instance_ids,
        )
    )
    return {"runner_instance_ids": body.runner_instance_ids}  # as they were spelled


@router.post("/runner-instances/report", response_model=dto.ReportRunnerInstancesResponse)
async def report_instances(caller: Provisioner, body: dto.ReportRunnerInstancesBody, db: Db) -> Any:
    """Say what state machines are in."""
    events = as_json("events", body.events)
    return accepted(await db.value("report_instances", provisioner=caller.token_id, events=events))


@router.post("/runner-instances/reconcile", response_model=dto.ReconcileRunnerInstancesResponse)
async def reconcile_instances(
    caller: Provisioner,
    body: dto.ReconcileRunnerInstancesBody,
    db: Db,
    intents: Annotated[str | None, Header(alias=dto.INTENT_HEADER)] = None,
) -> Any:
    """List the machines that exist, and learn which to keep."""
    return await db.value(
        "reconcile_instances",
        provisioner=caller.token_id,
        observed=body.observed_provider_runner_ids,
        with_intents=intents == "1",
    )


async def keep_time(db: Backend) -> None:
    """No worker attends to runner jobs, so the server expires their leases and delays."""
    while True:
        with db.hints.waiting(
            None, DEMAND, "http:events", seconds=_ALARM_BACKSTOP, wanted=_may_set_an_alarm
        ) as waiter:
            wake_in = None
            with contextlib.suppress(CoordinatorError):  # maintenance logs an outage
                wake_in = (await db.row("advance_runner_jobs"))["wake_in"]
            await waiter.again(wake_in)
        await asyncio.sleep(_ALARM_REST)  # lets the polls go first, and a burst be folded at once


def _may_set_an_alarm(hint: Message) -> bool:
    """A job that arrives may be delayed, and an event tells of a new lease."""
    return "workspace" in hint or "workspace_id" in hint
