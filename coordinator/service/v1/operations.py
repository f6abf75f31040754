"""The routes of the Python library, which sends its operations as they are, and its wake-ups."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from coordinator.db import coalescing
from coordinator.db.http import wire
from coordinator.db.operations import Call, Read, Row
from coordinator.db.transport import READ_TIMEOUT, RESYNC
from coordinator.errors import InvalidArgument
from coordinator.service.errors import ApiError
from coordinator.service.v1.access import MAX_BYTES, perform
from coordinator.service.v1.caller import AnyCaller, Caller
from coordinator.service.v1.common import Body, WaitSeconds
from coordinator.service.v1.rules import FUNCTIONS

router = APIRouter(tags=["sql"])

_KEEPALIVE_SECONDS = 5.0
_SHAREABLE = sorted(coalescing.ARGUMENTS.keys() & FUNCTIONS.keys())

Identifier = Annotated[str, Field(pattern=r"^-?[a-z][a-z0-9_]{0,62}$")]
Value = int | bool | str | list[int | str | None] | None


class FunctionCall(Body):
    arguments: dict[Identifier, Value] = Field(
        {}, max_length=100, description="By name. JSON, times and fractions are given as text."
    )


class SharedCall(FunctionCall):
    function: Annotated[str, Field(pattern=f"^({'|'.join(_SHAREABLE)})$")]


_SHARED_CALLS: TypeAdapter[list[SharedCall]] = TypeAdapter(
    Annotated[list[SharedCall], Field(min_length=1, max_length=coalescing.MAX_CALLS)]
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
async def call_function(caller: AnyCaller, function: str, body: FunctionCall) -> Response:
    """Call a public SQL function, within the token's reach."""
    if function == coalescing.FUNCTION:
        return _answer(await _perform_each(caller, body.arguments.get("calls")))
    return _answer(await _perform(caller, function, body))


async def _perform(caller: Caller, function: str, body: FunctionCall) -> list[Row]:
    # The caller keeps its own time limit, and repeats the call itself if that is safe.
    call = Call(function, body.arguments, repeatable=False, timeout=READ_TIMEOUT)
    return await perform(caller, call)


async def _perform_each(caller: Caller, text: Value) -> list[Row]:
    """Takes a shared call apart, so that each of its calls meets the rules as it would alone."""
    try:
        calls = _SHARED_CALLS.validate_json(str(text))
    except ValidationError as error:
        raise InvalidArgument(f"calls: {error.errors()[0]['msg']}") from None

    async def answer(call: SharedCall) -> Row | ApiError:
        try:
            return (await _perform(caller, call.function, call))[0]
        except ApiError as refusal:
            return refusal

    answers = await asyncio.gather(*map(answer, calls))
    refusals = [each for each in answers if isinstance(each, ApiError)]
    if sum(each.code == "resource-locked" for each in refusals) == len(calls):
        raise refusals[0]
    return [
        {"n": n, "expires_at": None} | each
        for n, each in enumerate(answers, 1)
        if not isinstance(each, ApiError)
    ]


@router.post("/sql/views/{view}", response_model=Rows)
async def read_view(caller: AnyCaller, view: str, body: ViewQuery) -> Response:
    """Read a public view, within the token's reach."""
    where = [(each.column, each.comparison, each.value) for each in body.where]
    return _answer(await perform(caller, Read(view, where, **body.model_dump(exclude={"where"}))))


def _answer(rows: list[Row]) -> Response:
    return Response(json.dumps(wire.pack(rows), default=str), media_type="application/json")


@router.get(
    "/notifications",
    response_class=StreamingResponse,
    responses={200: {"content": {"text/event-stream": {}}}},
)
async def notifications(
    caller: AnyCaller,
    owner: Annotated[str, Query(min_length=1, max_length=255)],
    wait_seconds: WaitSeconds = 0,
) -> StreamingResponse:
    """Server-sent events for one owner's tickets, watches and worker, for `wait_seconds`.

    One with `resync` says that others may have been missed. The first always does.
    """
    events = _events(caller, caller.owner(owner), wait_seconds)
    headers = {"cache-control": "no-store", "x-accel-buffering": "no"}
    return StreamingResponse(events, headers=headers, media_type="text/event-stream")


async def _events(caller: Caller, topic: str, seconds: float) -> AsyncIterator[str]:
    resync = _event(RESYNC)
    with caller.db.long_polls.waiting(None, topic, seconds=seconds) as waiter:
        yield resync
        said_at = time.monotonic()
        while await waiter.wait(_KEEPALIVE_SECONDS):
            messages = [waiter.messages.popleft() for _ in range(len(waiter.messages))]
            if len(messages) == waiter.messages.maxlen or not caller.db.long_polls.listening():
                yield resync
            elif messages or time.monotonic() - said_at > _KEEPALIVE_SECONDS / 2:
                yield "".join(map(_event, messages)) or ":\n\n"
                said_at = time.monotonic()


def _event(message: dict[str, Any]) -> str:
    return f"data: {json.dumps({k: v for k, v in message.items() if k != 'to'})}\n\n"
