"""A host application's routes: the events that it sends and follows, and what it may ask."""

from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Request

from coordinator.db.postgres.statements import hiding_payloads
from coordinator.db.transport import Message
from coordinator.runners import management_dto as dto
from coordinator.service.auth import ClientOrOperator, Operator
from coordinator.service.backend import Db
from coordinator.service.errors import ApiError
from coordinator.service.protocol import LONGEST_WAIT, PathId, ProtocolRoute, as_json
from coordinator.service.redaction import payloads_forbidden

router = APIRouter(tags=["events and queries"], route_class=ProtocolRoute)


@router.post("/events/job-queued", response_model=dto.EventReceipt)
async def job_queued(caller: Operator, body: dto.JobQueuedEvent, db: Db) -> Any:
    """Queue a job execution. It gets one attempt.

    Its task is `runner:execution`. `queuedAt` counts from at most a minute back. From an
    installation operator, an unknown `workspaceId` creates the workspace.
    """
    caller.require("admin-operator")
    event = as_json("the event", body)
    return await db.answer(
        "job_queued", event=event, workspace=caller.workspace_id, by_token=caller.budgeted_id
    )


@router.post("/events/job-ended", response_model=dto.EventReceipt)
async def job_ended(caller: Operator, body: dto.JobEndedEvent, db: Db) -> Any:
    """End a job execution, whether it waits, runs or has yet to be queued.

    A cancelled job keeps its slot until its runner reports, its machine ends or its lease expires.
    """
    caller.require("admin-operator")
    event = as_json("the event", body)
    return await db.answer("job_ended", event=event, workspace=caller.workspace_id)


@router.get("/events", response_model=dto.EventsResponse)
async def follow_events(
    caller: Operator, query: Annotated[dto.EventsQuery, Query()], request: Request, db: Db
) -> Any:
    """The outbox, in order. Pass the answer's `cursor` as the next call's `after`.

    It has `runners.job.claimed`, `runners.job.lease_expired` and `administration.action.performed`.
    If events after the cursor have been pruned, the answer is 410 `cursor-expired`.
    """

    def visible(message: Message) -> bool:
        return not caller.workspace_id or message.get("workspace_id") == str(caller.workspace_id)

    arguments = {"after": query.after, "max_events": query.limit, "workspace": caller.workspace_id}
    seconds = min(query.wait_seconds, LONGEST_WAIT)
    with db.long_polls.waiting(request, "http:events", seconds=seconds, wanted=visible) as waiter:
        while True:
            page = await db.answer("read_events", **arguments)
            if page["events"] or not await waiter.wait():
                return page


@router.get("/job-executions/{job_execution_id}/lease", response_model=dto.LeaseStateResponse)
async def lease_state(caller: Operator, job_execution_id: str, db: Db) -> Any:
    """Whether a runner holds the job execution."""
    return await db.value(
        "lease_state", job_execution_id=job_execution_id, workspace=caller.workspace_id
    )


@router.post("/workspaces/job-counts", response_model=dto.JobCountsResponse)
async def count_jobs(caller: Operator, body: dto.JobCountsBody, db: Db) -> Any:
    """Queued and running runner jobs, for each workspace in the order asked."""
    if caller.workspace_id and {*map(str.lower, body.workspace_ids)} != {str(caller.workspace_id)}:
        raise ApiError(403, "forbidden")
    return await db.value("job_counts", workspace_ids=body.workspace_ids)


@router.get("/runner-sessions/{session_id}/capabilities", response_model=dto.CapabilitiesResponse)
async def runner_capabilities(caller: Operator, session_id: PathId, db: Db) -> Any:
    """A runner's tools, and whether it last named them over 60 s ago."""
    return await db.answer("runner_capabilities", session=session_id, workspace=caller.workspace_id)


@router.get("/runner-jobs/{id}/output", response_model=dto.OutputResponse)
async def read_output(
    caller: ClientOrOperator,
    id: Annotated[int, Path(ge=0, lt=2**63)],
    query: Annotated[dto.OutputQuery, Query()],
    db: Db,
) -> Any:
    """What a runner job has printed. The id is the one that enqueue gave."""
    if hiding_payloads.get():
        raise ApiError(403, "forbidden", str(payloads_forbidden("read output")))
    return await db.answer(
        "read_output", id=id, workspace=caller.workspace_id, **query.model_dump()
    )
