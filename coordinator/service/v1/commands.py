"""Submitting a command, and reading what a job has printed."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field

from coordinator.client.features.commands import ChunkReader
from coordinator.db.operations import Row
from coordinator.service.v1.access import call
from coordinator.service.v1.caller import AnyCaller
from coordinator.service.v1.common import CallId, Name, RequestId, WaitSeconds
from coordinator.service.v1.jobs import Enqueued, JobSettings

router = APIRouter(tags=["jobs"])

_POLL_SECONDS = 0.4
_ARGUMENTS = (
    *("resource", "command", "directory", "env", "name", "retries", "slots_variable"),
    "idempotency_key",
)


class CommandBody(JobSettings):
    command: list[str] = Field(description="The program, and then its arguments.")
    directory: str | None = Field(None, description="Absolute. Default: the worker's own.")
    env: dict[str, str] | None = Field(None, description="Set over the worker's environment.")
    name: Name | None = None
    retries: int | None = Field(None, description="How often it is run again if it fails.")
    slots_variable: Name | None = Field(None, description="Such as CUDA_VISIBLE_DEVICES.")
    submitted_by: Name | None = Field(None, description="Default: the token.")
    idempotency_key: Name | None = None


class Chunk(BaseModel):
    attempt: int
    rank: int | None = Field(description="Which member of a gang printed it.")
    stream: Literal["stdout", "stderr"]
    start: int = Field(description="The bytes of its stream before it, dropped ones included.")
    text: str = Field(description="With bytes that are not UTF-8 spelled out.")
    data: str = Field(description="Exactly what was printed, in base64.")


class Logs(BaseModel):
    status: Literal["queued", "running", "ended"]
    more: bool = Field(description="Whether further chunks are stored already.")
    cursor: str = Field(description="The next call's `after`.")
    chunks: list[Chunk]


@router.post("/commands", status_code=201)
async def submit(caller: AnyCaller, body: CommandBody, call_id: CallId) -> Enqueued:
    """Add a job that runs one command, on a worker or a runner with `--shell`."""
    arguments = {name: getattr(body, name) for name in _ARGUMENTS}
    options = body.all_options(*_ARGUMENTS)
    row = await call(caller, "submit", **arguments, options=options, call_id=call_id)
    return Enqueued(id=row["submit"])


@router.get("/jobs/{id}/logs", response_model=Logs)
async def logs(
    caller: AnyCaller,
    id: RequestId,
    request: Request,
    attempt: Annotated[int | None, Query(ge=1, le=2**53)] = None,
    rank: Annotated[int | None, Query(ge=0, lt=2**31)] = None,
    after: Annotated[str | None, Query(max_length=20_000)] = None,
    wait_seconds: WaitSeconds = 0,
) -> Row:
    """A page of a job's output. With `wait_seconds`, waits for some, or for the job's end."""
    asked = {"id": id, "attempt": attempt, "rank": rank, "after": after}
    topic = caller.owner(f"logs-{id}")
    with caller.db.long_polls.waiting(request, topic, seconds=wait_seconds) as waiter:
        while True:
            page = await call(caller, "poll_logs", **asked)
            if page["chunks"] or page["status"] == "ended" or not await waiter.wait(_POLL_SECONDS):
                break
    reader = ChunkReader()
    return page | {"chunks": [each | {"text": str(reader.read(each))} for each in page["chunks"]]}
