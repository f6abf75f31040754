"""Enqueueing jobs, and following them to their results."""

from datetime import datetime
from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from coordinator.db.jsontext import Json
from coordinator.db.operations import Call, Row
from coordinator.db.payloads import encode_arguments
from coordinator.service.v1.access import call, perform
from coordinator.service.v1.caller import AnyCaller, ClientCaller
from coordinator.service.v1.common import (
    Admission,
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
from coordinator.service.v1.tickets import admission_or_404

router = APIRouter(prefix="/jobs", tags=["jobs"])


class JobSettings(RequestBody):
    resource: Name = "default"
    labels: list[str] | None = Field(None, description="Only a runner with all of them may run it.")
    depends_on: list[Id] | None = Field(None, description="Jobs that must complete first.")
    max_attempts: int | None = None
    timeout: Seconds | None = None
    hosts: int | None = Field(None, description="Run it on this many hosts together.")
    delay: Seconds | None = None
    on_failure: Name | dict[str, Any] | None = Field(
        None, description="A task to enqueue if it fails for good."
    )
    capabilities: list[str] | None = None
    secrets: list[str] | None = None


class JobBody(JobSettings):
    task: Name
    args: dict[str, Any] = Field({})
    idempotency_key: Name | None = None
    unique_key: Name | None = Field(None, description="While such a job waits, this is that job.")
    debounce: Seconds | None = None
    max_debounce: Seconds | None = None


class JobsBody(JobSettings):
    task: Name
    args: list[dict[str, Any]] = Field(max_length=10_000, description="One object for each job.")
    idempotency_keys: list[Name | None] | None = None


class Enqueued(BaseModel):
    id: int


class ManyEnqueued(BaseModel):
    ids: list[int]


class Explanation(Outcome):
    id: int
    gate: str | None
    reason: str | None
    position: int | None
    estimated_start: datetime | None


@router.post("", status_code=201)
async def enqueue(caller: AnyCaller, body: JobBody, call_id: CallId) -> Enqueued:
    """Add a job."""
    row = await call(
        caller,
        "enqueue",
        task=body.task,
        args=encode_arguments(body.args, "the arguments").stored,
        resource=body.resource,
        idempotency_key=body.idempotency_key,
        options=body.all_options("task", "args", "resource", "idempotency_key"),
        call_id=call_id,
    )
    return Enqueued(id=row["enqueue"])


@router.post("/batch", status_code=201)
async def enqueue_many(caller: AnyCaller, body: JobsBody, call_id: CallId) -> ManyEnqueued:
    """Add jobs of one task: all, or none."""
    stored = [
        encode_arguments(args, f"the arguments of job {number}").stored
        for number, args in enumerate(body.args, 1)
    ]
    row = await call(
        caller,
        "enqueue_many",
        task=body.task,
        args=Json(f"[{','.join(stored)}]"),
        resource=body.resource,
        idempotency_keys=body.idempotency_keys,
        options=body.all_options("task", "args", "resource", "idempotency_keys"),
        call_id=call_id,
    )
    return ManyEnqueued(ids=row["enqueue_many"])


@router.get("/{id}", response_model=Admission)
async def job_status(
    caller: AnyCaller, id: RequestId, request: Request, wait_seconds: WaitSeconds = 0
) -> Row:
    """Where a job stands, or its result. With `wait_seconds`, waits for it to end for good."""
    if wait_seconds:
        owner = f"job-{id}"
        watch = Call("watch", {"owner": owner, "ids": [id]})
        with caller.db.long_polls.waiting(
            request, caller.owner(owner), seconds=wait_seconds
        ) as waiter:
            while not (ended := await perform(caller, watch)) and await waiter.wait():
                pass
        if ended:
            return admission_or_404(ended[0])
    return admission_or_404(await call(caller, "inspect", id=id))


@router.get("/{id}/why", response_model=Explanation)
async def why(caller: AnyCaller, id: RequestId) -> Row:
    """What holds a job or a ticket back, and when it may start."""
    return await call(caller, "why", id=id)


@router.post("/{id}/cancel", response_model=Outcome)
async def cancel_job(caller: AnyCaller, id: RequestId) -> Row:
    """`cancelled`; `running`, if it has been asked to stop; or `not_found`."""
    return await call(caller, "cancel", id=id)


@router.post("/{id}/retry", response_model=Outcome)
async def retry(caller: ClientCaller, id: RequestId) -> Row:
    """Run an ended job again: `queued`, `not_ended`, `not_retryable` or `not_found`."""
    return await call(caller, "retry", id=id)


@router.post("/{id}/update", response_model=Outcome)
async def update_job(caller: ClientCaller, id: RequestId, body: Changes) -> Row:
    """Change a job that waits: `updated`, `running`, `ended` or `not_found`."""
    return await call(caller, "update", id=id, changes=body.model_dump())
