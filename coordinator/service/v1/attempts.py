"""What a running attempt records under its lease: steps, receipts, progress and children."""

from datetime import datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Path, Request
from pydantic import BaseModel, Field

from coordinator.db.jsontext import encode
from coordinator.db.operations import Call, Filter, Row
from coordinator.db.payloads import encode_arguments, stored_result
from coordinator.service.v1.access import call, perform
from coordinator.service.v1.authority import Fenced
from coordinator.service.v1.caller import AnyCaller, ClientCaller
from coordinator.service.v1.common import (
    CallId,
    Id,
    Interval,
    Name,
    Outcome,
    RequestId,
    WaitSeconds,
)
from coordinator.service.v1.reports import NameFilter, Page, ViewRow

router = APIRouter(tags=["attempts"])

ReceiptId = Annotated[str, Path(pattern="^[0-9a-f]{64}$")]


class StepBody(Fenced):
    name: Name
    result: Any = None


class StepQuery(Fenced):
    step: Name | None = Field(None, description="Only the step of this name.")


class Step(BaseModel):
    name: str
    result: Any


class RecordedStep(Step):
    details: dict[str, Any] = Field(description="`left_out`: too much to send, so ask by name.")


class ProgressBody(Fenced):
    done: float | None = None
    total: float | None = None
    message: str | None = None


class ChildBody(Fenced):
    key: Name = Field(description="The same key finds the same child, in any attempt.")
    task: Name
    args: dict[str, Any] = Field({})
    resource: Name | None = None
    options: dict[str, Any] = Field({})


class Child(BaseModel):
    id: int


class ClaimBody(Fenced):
    operation: Name
    key: Any = Field(description="Any JSON that identifies the work.")
    scope: Name | None = Field(None, description="Names the credential that the work uses.")
    force: bool = False
    stale_after: Interval | None = None
    lease_ttl: Interval | None = None


class Claim(Outcome):
    status: Literal["claimed", "completed", "failed", "busy"]
    receipt: str
    lease: int | None = Field(description="With `claimed`: give it in the calls that follow.")
    expires_at: datetime | None
    output: Any


class Claimed(Fenced):
    lease: Id


class CompletionBody(Claimed):
    output: Any = None


class FailureBody(Claimed):
    error: str | None = None
    kind: Name = "error"
    retryable: bool = True


class Receipt(ViewRow):
    receipt: str
    operation: str
    key: str
    state: str
    output: Any


@router.post("/steps", status_code=204)
async def record_step(caller: AnyCaller, body: StepBody) -> None:
    """Record a step's result, for this and later attempts of the job."""
    result = stored_result(body.result)
    await call(caller, "record_step", **body.under_lease(caller) | {"result": result})


@router.post("/steps/recorded", response_model=list[RecordedStep])
async def recorded_steps(caller: AnyCaller, body: StepQuery) -> list[Row]:
    """The steps that the running job has recorded, in any attempt."""
    return await perform(caller, Call("recorded_steps", body.under_lease(caller)))


@router.get("/jobs/{id}/steps", response_model=list[Step])
async def steps_of(caller: ClientCaller, id: RequestId, page: Page) -> list[Row]:
    """A job's steps, oldest first."""
    return await page(caller, "steps", [("id", "=", id)], ["recorded_at", "name"])


@router.post("/progress", response_model=Outcome)
async def report_progress(caller: AnyCaller, body: ProgressBody) -> Row:
    """Replace the running job's progress report: `recorded` or `lease_lost`."""
    return await call(caller, "report_progress", **body.under_lease(caller))


@router.post("/children", status_code=201)
async def spawn(caller: AnyCaller, body: ChildBody) -> Child:
    """Start a child of the running job. It never has more authority than its parent."""
    args = encode_arguments(body.args, "the arguments").stored
    row = await call(caller, "spawn", **body.under_lease(caller) | {"args": args})
    return Child(id=row["child"])


@router.post("/receipts/claim", response_model=Claim)
async def claim_receipt(
    caller: AnyCaller,
    body: ClaimBody,
    call_id: CallId,
    request: Request,
    wait_seconds: WaitSeconds = 0,
) -> Row:
    """Ask for the work under a key. With `wait_seconds`, waits while another job is doing it."""
    asked = body.under_lease(caller)
    asked |= {"key": encode(body.key, "the key"), "call_id": call_id}
    owner = f"receipts-{asked['id']}"
    with caller.db.long_polls.waiting(request, caller.owner(owner), seconds=wait_seconds) as waiter:
        while True:
            claim = await call(caller, "claim_receipt", **asked, owner=owner)
            if claim["status"] != "busy" or not await waiter.wait(claim["details"]["wake_in"]):
                return claim


@router.post("/receipts/{receipt}/heartbeat", response_model=Outcome)
async def heartbeat_receipt(caller: AnyCaller, receipt: ReceiptId, body: Claimed) -> Row:
    """Extend a claim: `renewed`, or `lease_lost`, which means stop."""
    return await call(caller, "heartbeat_receipt", receipt=receipt, **body.under_lease(caller))


@router.post("/receipts/{receipt}/complete", response_model=Outcome)
async def complete_receipt(caller: AnyCaller, receipt: ReceiptId, body: CompletionBody) -> Row:
    """Store the work's output: `completed` or `lease_lost`."""
    output = None if body.output is None else encode(body.output, "the output")
    asked = body.under_lease(caller) | {"output": output}
    return await call(caller, "complete_receipt", receipt=receipt, **asked)


@router.post("/receipts/{receipt}/fail", response_model=Outcome)
async def fail_receipt(caller: AnyCaller, receipt: ReceiptId, body: FailureBody) -> Row:
    """Store the work's error: `failed` or `lease_lost`."""
    return await call(caller, "fail_receipt", receipt=receipt, **body.under_lease(caller))


@router.post("/receipts/{receipt}/skip", response_model=Outcome)
async def skip_receipt(caller: AnyCaller, receipt: ReceiptId, body: Claimed) -> Row:
    """Give the claim up, with neither output nor error: `skipped` or `lease_lost`."""
    return await call(caller, "skip_receipt", receipt=receipt, **body.under_lease(caller))


@router.get("/receipts", response_model=list[Receipt])
async def receipts(caller: ClientCaller, page: Page, operation: NameFilter = None) -> list[Row]:
    """Shared work, the latest claim first."""
    where: list[Filter] = [("operation", "=", operation)]
    return await page(caller, "receipts", where, ["-claimed_at", "receipt"])
