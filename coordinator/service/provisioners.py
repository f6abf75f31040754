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
from coordinator.service.errors import unless_refused
from coordinator.service.protocol import DEMAND_TOPIC, LONGEST_WAIT, PathId, ProtocolRoute, as_json

router = APIRouter(prefix="/provisioners", tags=["provisioners"], route_class=ProtocolRoute)

Provisioner = Annotated[Principal, Depends(Allow("provisioner"))]
FormerProvisioner = Annotated[Principal, Depends(Allow("provisioner", lapsed=True))]

_ADVANCE_EVERY = 5.0
_ADVANCE_PAUSE = 0.1


class DemandFilter:
    """Which notifications about demand could change a waiter's answer."""

    def __init__(self, caller: Principal, label_sets: list[list[str]] | None) -> None:
        self.label_sets = label_sets
        self.held_back = True  # until the database says otherwise
        self._caller = caller

    def __call__(self, message: Message) -> bool:
        if "provisioner" in message:
            return bool(message["provisioner"] == str(self._caller.token_id))
        if "room" in message:
            return self.held_back
        if "workspace" in message and self._caller.workspace not in (None, message["workspace"]):
            return False
        needed = set(message.get("labels") or ())
        return self.label_sets is None or any(map(needed.issubset, self.label_sets))


@router.get("/me", response_model=dto.ProvisionerIdentityResponse)
async def identify_provisioner(caller: Provisioner) -> Any:
    """The token's id and scope."""
    identity = {"id": str(caller.token_id), "scope": "installation"}
    if caller.workspace_id:
        identity |= {"scope": "workspace", "workspace_id": str(caller.workspace_id)}
    return identity


@router.post("/demand/poll", response_model=dto.PollDemandResponse)
async def poll_demand(
    caller: Provisioner, body: dto.PollDemandBody, request: Request, db: Db
) -> Any:
    """Reserve runners for the jobs that could start. Waits until there is something to do.

    It waits up to 30 s, and also adopts idle runners and lists machines to stop. A reservation
    lasts 60 s, or up to 600 s on request. An installation provisioner gets 403 until it may serve a
    workspace. Labels that are reserved for those are dropped from everyone else's templates.
    """
    arguments = {
        "provisioner": caller.token_id,
        "templates": as_json("templates", body.templates),
        "max_reservations": body.max_reservations,
        "reservation_ttl_seconds": body.reservation_ttl_seconds,
        "release_unfilled": body.release_unfilled,
    }
    seconds = LONGEST_WAIT if body.wait_seconds is None else min(body.wait_seconds, LONGEST_WAIT)
    wanted = DemandFilter(caller, [list(map(str.lower, each.labels)) for each in body.templates])
    with db.long_polls.waiting(request, DEMAND_TOPIC, seconds=seconds, wanted=wanted) as waiter:
        answer = await db.answer("poll_demand", **arguments)
        while not answer["ready"]:
            wanted.held_back = answer["held_back"]
            if not await waiter.wait(answer.get("wake_in")):
                break
            wanted.held_back = True
            async with db.repoll_limit:
                answer = await db.answer("poll_demand", **arguments)
        if waiter.client_left and answer["reservations"]:
            ids = [each["reservation_id"] for each in answer["reservations"]]
            await db.row("withdraw_reservations", provisioner=caller.token_id, ids=ids)
    return answer


@router.post("/runner-instances/batch", response_model=dto.CreateRunnerInstancesResponse)
async def create_instances(caller: Provisioner, body: dto.CreateRunnerInstancesBody, db: Db) -> Any:
    """Record machines that are about to start, and get their bootstrap tokens.

    A token works once, within 300 s. With `boot`, it lasts for that timeout, and the machine can be
    promised to a job before it has enrolled.
    """
    arguments = {
        "provisioner": caller.token_id,
        "instances": as_json("runner_instances", body.runner_instances),
        "provider_kind": body.provider_kind,
    }
    [row] = await db.run(Call("create_instances", arguments, repeatable=False))
    return unless_refused(row["create_instances"])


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
    await db.answer(
        "assign_instances",
        provisioner=caller.token_id,
        reservation=body.reservation_id,
        instances=body.runner_instance_ids,
    )
    return {"runner_instance_ids": body.runner_instance_ids}  # as they were spelled


@router.post("/runner-instances/report", response_model=dto.ReportRunnerInstancesResponse)
async def report_instances(caller: Provisioner, body: dto.ReportRunnerInstancesBody, db: Db) -> Any:
    """Say what state machines are in.

    A state never goes backwards. A machine's end also ends its job's attempt. For a job that came
    as an event, `job-ended` has 30 s to come first after `stopped`, and 5 s after `terminated`.
    """
    events = as_json("events", body.events)
    return await db.answer("report_instances", provisioner=caller.token_id, events=events)


@router.post("/runner-instances/reconcile", response_model=dto.ReconcileRunnerInstancesResponse)
async def reconcile_instances(
    caller: Provisioner,
    body: dto.ReconcileRunnerInstancesBody,
    db: Db,
    intents: Annotated[str | None, Header(alias=dto.INTENT_HEADER)] = None,
) -> Any:
    """List the machines that exist, and learn which to keep.

    One that is unlisted and unreported for 120 s is ended, if its runner is silent.
    """
    return await db.value(
        "reconcile_instances",
        provisioner=caller.token_id,
        observed=body.observed_provider_runner_ids,
        with_intents=intents == "1",
    )


@router.post("/runner-instances/survey", include_in_schema=False)
async def survey_instances(caller: Provisioner, body: dto.SurveyBody, db: Db) -> Any:
    """Also names machines that the caller does not, so it needs no record across a restart."""
    known = await db.answer(
        "survey_instances",
        provisioner=caller.token_id,
        ended=as_json("ended", body.ended),
        unwanted=body.unwanted,
        leaving=body.leaving,
    )
    names = list({*known["machines"], *body.machines})
    return await db.value("machine_statuses", provisioner=caller.token_id, machines=names)


@router.post("/runner-instances/statuses", include_in_schema=False)
async def machine_statuses(caller: FormerProvisioner, body: dto.StatusesBody, db: Db) -> Any:
    """The one call that a lapsed token may make, or it could not tell which machines to stop."""
    return await db.value("machine_statuses", provisioner=caller.token_id, machines=body.machines)


async def advance_runner_jobs(db: Backend) -> None:
    """No worker serves runner jobs, so the server expires their leases and delays."""
    while True:
        with db.long_polls.waiting(
            None, DEMAND_TOPIC, "http:events", seconds=_ADVANCE_EVERY, wanted=_may_bring_a_deadline
        ) as waiter:
            wake_in = None
            with contextlib.suppress(CoordinatorError):  # maintenance logs an outage
                wake_in = (await db.row("advance_runner_jobs"))["wake_in"]
            await waiter.wait(wake_in)
        # Lets the polls go first, and the next call take a whole burst of jobs.
        await asyncio.sleep(_ADVANCE_PAUSE)


def _may_bring_a_deadline(message: Message) -> bool:
    """A job that arrives may be delayed, and an event tells of a new lease."""
    return "workspace" in message or "workspace_id" in message
