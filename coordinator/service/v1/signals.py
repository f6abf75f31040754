"""Signals: sending one to a job, and a running attempt's wait for one."""

from typing import Any, Literal

from fastapi import APIRouter
from pydantic import Field

from coordinator.db.operations import Row
from coordinator.db.payloads import restore_payload, stored_result
from coordinator.service.v1.access import call
from coordinator.service.v1.authority import Fenced
from coordinator.service.v1.caller import AnyCaller
from coordinator.service.v1.common import Body, Interval, Name, Outcome, RequestId

router = APIRouter(tags=["signals"])


class SignalBody(Body):
    name: Name
    payload: Any = None
    idempotency_key: Name | None = Field(None, description="Tells equal payloads apart.")


class Sent(Outcome):
    status: Literal["sent", "repeated"]


class WaitBody(Fenced):
    name: Name
    timeout: Interval | None = None
    key: Name | None = Field(None, description="Tells a job's waits for one name apart.")


class Answer(Outcome):
    status: Literal["ready", "timeout", "suspend"] = Field(
        description="`ready`: see `details.payload`. `suspend`: end the attempt as `suspended`."
    )


@router.post("/jobs/{id}/signals", response_model=Sent)
async def signal(caller: AnyCaller, id: RequestId, body: SignalBody) -> Row:
    """Send a job a signal, which is kept until it waits for that name. Safe to repeat."""
    payload = stored_result(body.payload, "the payload")
    return await call(caller, "signal", id=id, **body.model_dump() | {"payload": payload})


@router.post("/signals/wait", response_model=Answer)
async def wait_for_signal(caller: AnyCaller, body: WaitBody) -> Row:
    """Take the running job's oldest signal of a name. Each repeat gets the same answer."""
    answer = await call(caller, "wait_for_signal", **body.under_lease(caller))
    restore_payload(answer["details"], "payload")
    return answer
