"""The routes of the Python library, which sends its operations as they are, and its wake-ups."""

import json
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from coordinator.db.http import wire
from coordinator.db.operations import Call, Operation, Read
from coordinator.service.v1.caller import Anybody, Caller
from coordinator.service.v1.gateway import MAX_BYTES, perform
from coordinator.service.v1.shapes import Body, WaitSeconds

router = APIRouter(tags=["sql"])

_BEAT_SECONDS = 5.0
_SILENCE = 600.0  # the caller keeps its own time limit

Identifier = Annotated[str, Field(pattern=r"^-?[a-z][a-z0-9_]{0,62}$")]
Value = int | bool | str | list[int | str | None] | None


class FunctionCall(Body):
    arguments: dict[Identifier, Value] = Field(
        {}, max_length=100, description="By name. JSON, times and fractions are given as text."
    )


class Condition(Body):
    column: Identifier
    comparison: Literal["=", "<", "<=", ">", ">=", "in", "contains"] = "="
    value: Value


class ViewQuery(Body):
    where: list[Condition] = Field([], max_length=50)
    order_by: list[Identifier] = Field([], max_length=10, description="`-name` sorts downwards.")
    limit: int | None = Field(None, ge=0, le=2**53)
    offset: int = Field(0, ge=0, le=2**53)
    columns: list[Identifier] = Field([], max_length=100)
    start: list[Value] = Field([], max_length=10, description="The first `order_by` values.")
    max_bytes: int | None = Field(
        None,
        ge=1,
        le=MAX_BYTES,
        description="Stop once the rows hold this much. The last then has `_page_is_full` true.",
    )


class Rows(BaseModel):
    rows: list[dict[str, Any]]
    types: dict[str, str] = Field(description="The SQL type of each column that JSON has none for.")


@router.post("/sql/functions/{function}", response_model=Rows)
async def call_function(caller: Anybody, function: str, body: FunctionCall) -> Response:
    """Call a public SQL function, within the token's reach."""
    # The caller knows whether it is safe to repeat, and does that itself.
    call = Call(function, body.arguments, repeatable=False, silence=_SILENCE)
    return await _answer(caller, call)


@router.post("/sql/views/{view}", response_model=Rows)
async def read_view(caller: Anybody, view: str, body: ViewQuery) -> Response:
    """Read a public view, within the token's reach."""
    where = [(each.column, each.comparison, each.value) for each in body.where]
    read = Read(view, where, body.order_by, body.limit, body.offset, body.columns, body.start)
    read.max_bytes = body.max_bytes
    return await _answer(caller, read)


async def _answer(caller: Caller, operation: Operation) -> Response:
    packed = wire.pack(await perform(caller, operation))
    return Response(json.dumps(packed, default=str), media_type="application/json")


@router.get(
    "/notifications",
    response_class=StreamingResponse,
    responses={200: {"content": {"text/event-stream": {}}}},
)
async def notifications(
    caller: Anybody,
    owner: Annotated[str, Query(min_length=1, max_length=255)],
    wait_seconds: WaitSeconds = 0,
) -> StreamingResponse:
    """Server-sent hints for one owner's tickets, watches and worker, for `wait_seconds`.

    One with `resync` says that others may have been missed. The first always does.
    """
    events = _events(caller, caller.owner(owner), wait_seconds)
    headers = {"cache-control": "no-store", "x-accel-buffering": "no"}
    return StreamingResponse(events, headers=headers, media_type="text/event-stream")


async def _events(caller: Caller, topic: str, seconds: float) -> AsyncIterator[str]:
    resync = _event({"work": True, "resync": True})
    with caller.db.hints.waiting(None, topic, seconds=seconds) as waiter:
        yield resync
        said_at = time.monotonic()
        while await waiter.again(_BEAT_SECONDS):
            messages = [waiter.messages.popleft() for _ in range(len(waiter.messages))]
            if len(messages) == waiter.messages.maxlen or not caller.db.hints.listening():
                yield resync
            elif messages or time.monotonic() - said_at > _BEAT_SECONDS / 2:
                yield "".join(map(_event, messages)) or ":\n\n"
                said_at = time.monotonic()


def _event(message: dict[str, Any]) -> str:
    return f"data: {json.dumps({k: v for k, v in message.items() if k != 'to'})}\n\n"
